"""Noticing code that reaches for a gradient which has been taken off its parameter, or is about to be.

While a guard exists, `.grad` of its parameters' classes is a property that tells the guard. Unlike a
TorchFunctionMode this works inside backward, and costs other operations nothing.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.torch_private import GRADIENT_ATTRIBUTES

# These look at `.grad` in order to describe or reduce a parameter, and do not mind what they find.
_INDIFFERENT = (
    "torch._",
    "torch.fx.",
    "torch.distributed.",
    "torch.nn.parallel.",
    "torch.autograd",
    "lightning_stable_opt.",
)
_ZERO_GRAD = inspect.unwrap(Optimizer.zero_grad).__code__
_guards: dict[int, "Guard"] = {}  # by the id of each parameter that is guarded now
_own_attributes: dict[type, dict[str, object]] = {}  # that the properties have replaced, or None


class Use(NamedTuple):
    """One read or write of a guarded gradient."""

    param: Tensor
    frame: FrameType
    assigns_none: bool

    @property
    def clears(self) -> bool:
        is_zero_grad = self.frame.f_code.co_name == "zero_grad"
        return self.assigns_none or (is_zero_grad and self.frame.f_locals.get("set_to_none", True))

    @property
    def params(self) -> list[Tensor]:
        """torch's `zero_grad` goes on to all of its optimizer's, which is cheaper to know at the first."""
        if self.frame.f_code is _ZERO_GRAD:
            return parameters_in(self.frame.f_locals["self"])
        return [self.param]

    @property
    def moves(self) -> bool:
        """Whether `Module.to` or one of its relatives is at work."""
        return self.frame.f_code.co_name == "_apply"

    @property
    def place(self) -> str:
        """The nearest named function that is not torch's or Lightning's."""
        frame = self.frame
        while frame.f_back is not None and (
            (frame.f_code.co_name.startswith("<") and frame.f_code.co_name not in ("<lambda>", "<module>"))
            or frame.f_globals.get("__name__", "").startswith(("torch.", "lightning.", "pytorch_lightning."))
        ):
            frame = frame.f_back
        return f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})"


class Guard:
    """`on_use` is called just before a guarded gradient is used, unless `is_paused()`.

    Only `if_present` does it count to read a gradient that is on its parameter, or to move the module.
    """

    def __init__(
        self, on_use: Callable[[Use], None], is_paused: Callable[[], bool], if_present: bool = False
    ) -> None:
        self.if_present = if_present
        self._on_use, self._is_paused = on_use, is_paused

    def add(self, param: Tensor) -> None:
        if (kind := type(param)) not in _own_attributes:
            _own_attributes[kind] = {name: vars(kind).get(name) for name in GRADIENT_ATTRIBUTES}
            for name in GRADIENT_ATTRIBUTES:
                setattr(kind, name, _reporting(inspect.getattr_static(kind, name)))
        _guards[id(param)] = self

    def discard(self, params: Iterable[Tensor]) -> bool:
        """Returns whether any was still guarded, so that nobody has cleared its gradient."""
        ours = [key for key in map(id, params) if _guards.get(key) is self]
        for key in ours:
            del _guards[key]
        return bool(ours)

    def close(self) -> None:
        for key in [key for key, guard in _guards.items() if guard is self]:
            del _guards[key]
        while _own_attributes and not _guards:
            kind, attributes = _own_attributes.popitem()
            for name, own in attributes.items():
                delattr(kind, name) if own is None else setattr(kind, name, own)

    def note(self, param: Tensor, assigns_none: bool) -> None:
        if not self._is_paused():
            use = Use(param, sys._getframe(2), assigns_none)
            is_indifferent = use.frame.f_globals.get("__name__", "").startswith(_INDIFFERENT)
            if not is_indifferent and (self.if_present or not use.moves):
                self._on_use(use)


def _reporting(attribute: property) -> property:
    get, put = attribute.__get__, attribute.__set__

    def read(param: Tensor) -> Tensor | None:
        if (guard := _guards.get(id(param))) is not None and (guard.if_present or get(param) is None):
            guard.note(param, False)
        return get(param)

    def write(param: Tensor, value: Tensor | None = None) -> None:
        if (guard := _guards.get(id(param))) is not None:
            guard.note(param, value is None)
        put(param, value)

    return property(read, write, write, attribute.__doc__)
