"""Noticing code that reaches for a gradient which release has taken, or is about to take.

While a guard exists, `.grad` of its parameters' classes is a property that tells the guard. Unlike a
TorchFunctionMode this works inside backward, and costs other operations nothing.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from torch import Tensor

from lightning_stable_opt.torch_private import GRADIENT_ATTRIBUTES, gradient_of

# These look at `.grad` in order to describe, move or reduce a parameter, and do not mind what they find.
_INDIFFERENT = (
    "torch._",
    "torch.fx.",
    "torch.distributed.",
    "torch.nn.parallel.",
    "torch.autograd",
    "lightning_stable_opt.",
)
_guards: dict[int, "Guard"] = {}  # by the id of each parameter that is guarded now
_users: dict[type, set["Guard"]] = {}


class Guard:
    """`report(param, place)` is called when a guarded gradient is used. `place` names the code."""

    def __init__(self, report: Callable[[Tensor, str], None]) -> None:
        self.before_step = False  # clearing a gradient now would cancel its update
        self.present_too = False  # whether a gradient counts that has not been taken yet
        self._report = report
        self._paused = False

    def add(self, param: Tensor) -> None:
        if self not in _users.get(kind := type(param), ()):
            if not _users.setdefault(kind, set()):
                for name, attribute in GRADIENT_ATTRIBUTES.items():
                    setattr(kind, name, _reporting(attribute))
            _users[kind].add(self)
        _guards[id(param)] = self

    def discard(self, params: Iterable[Tensor]) -> bool:
        """Returns whether any was still guarded, so that nobody has cleared its gradient."""
        return [_guards.pop(id(param), None) for param in params].count(self) > 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def pause(self, paused: bool) -> None:
        self._paused = paused

    def close(self) -> None:
        for key in [key for key, guard in _guards.items() if guard is self]:
            del _guards[key]
        for kind, users in _users.items():
            if users == {self}:
                for name in GRADIENT_ATTRIBUTES:
                    delattr(kind, name)
            users.discard(self)

    def note(self, param: Tensor, caller: FrameType, clears: bool) -> None:
        matters = self.present_too or gradient_of(param) is None
        if self._paused or (self.before_step and not matters):
            return
        name = caller.f_code.co_name
        if name == "_apply" or caller.f_globals.get("__name__", "").startswith(_INDIFFERENT):
            return
        clears = clears or (name == "zero_grad" and caller.f_locals.get("set_to_none", True))
        if clears or matters:
            del _guards[id(param)]
        if matters and (self.before_step or not clears):
            self._report(param, _place(caller))


def _reporting(attribute: property) -> property:
    def read(param: Tensor) -> Tensor | None:
        if (guard := _guards.get(id(param))) is not None:
            guard.note(param, sys._getframe(1), clears=False)
        return attribute.__get__(param)

    def write(param: Tensor, value: Tensor | None) -> None:
        if (guard := _guards.get(id(param))) is not None:
            guard.note(param, sys._getframe(1), clears=value is None)
        attribute.__set__(param, value)

    return property(read, write, lambda param: write(param, None), attribute.__doc__)


def _place(frame: FrameType) -> str:
    """The nearest named function that is not torch's or Lightning's."""
    while frame.f_back is not None and (
        (frame.f_code.co_name.startswith("<") and frame.f_code.co_name not in ("<lambda>", "<module>"))
        or frame.f_globals.get("__name__", "").startswith(("torch.", "lightning.", "pytorch_lightning."))
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})"
