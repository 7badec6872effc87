"""The course of a training step, and the only code that wraps Lightning's methods.

Callback hooks cannot bracket backward with a `finally`, run in an order that the user chooses, and are taken
away by the Tuner. So each Trainer has one `Timeline`, which wraps each method once, on its instance, and
tells its subscribers in a fixed order.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import partial
from typing import ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.kernels.selection import LIGHT
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.norms import measure_gradients
from lightning_stable_opt.optim.parameters import innermost, parameters_in, unwrapped
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import is_releasing
from lightning_stable_opt.plugin import compat, scaling
from lightning_stable_opt.torch_private import never_compiled, takes_step_hooks

_T = TypeVar("_T")
_S = TypeVar("_S", bound="Subscriber")
Run = Callable[[], object]


class Phase(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    BEFORE_STEP = auto()  # from a backward's end; the user's hooks run here
    STEPPING = auto()  # Lightning unscales or clips, or the optimizer does its arithmetic
    BETWEEN_STEPS = auto()


class Role(IntEnum):
    """Subscribers are told in this order. A later one's `around_` methods enclose an earlier one's."""

    SKIP = auto()
    RELEASE = auto()
    COMPRESSION = auto()
    REPLICATION = auto()
    MONITOR = auto()
    MEMORY = auto()


class Subscriber:
    """The events of a step, in their order. An `around_` method does the work by calling `run`."""

    ROLE: ClassVar[Role]

    def batch_start(self, batch: object) -> None:
        """After the user's `on_train_batch_start`."""

    def around_step(self, run: Callable[[], _T]) -> _T:
        """Lightning's step, whose closure runs the last micro-batch under automatic optimization."""
        return run()

    def around_forward(self, run: Callable[[], _T]) -> _T:
        return run()

    def rejects_loss(self, loss: Tensor) -> bool:
        return False

    def note_loss(self, loss: Tensor, rejected: bool) -> None:
        """The loss is not yet scaled, but is divided by the number of micro-batches."""

    def drop_backward(self, run: Run) -> None:
        """In place of a rejected loss's backward."""

    def around_backward(self, run: Run, loss: Tensor) -> None:
        run()

    def close_window(self) -> None:
        """A step's last micro-batch has no backward, but an earlier one had."""

    def around_measure(self, run: Callable[[], Report], optimizer: Optimizer) -> Report:
        """`run` measures the gradients that are on the parameters."""
        return run()

    def rejects_gradients(self, optimizer: Optimizer, gradients: Report) -> bool:
        """Asked where the whole gradient is known before any weight moves. The norms are unscaled."""
        return False

    def step_left_out(self, optimizer: Optimizer, gradients: Report | None) -> None:
        """There are no `gradients` if every loss of the step was rejected."""

    def step_accepted(self, optimizer: Optimizer, gradients: Report | None) -> None:
        """Before unscaling and `on_before_optimizer_step`. It has `gradients` if they were just judged."""

    def around_unscale(self, run: Run, optimizer: Optimizer) -> None:
        run()

    def around_clip(self, run: Run, optimizer: Optimizer, algorithm: str, limit: float) -> None:
        run()

    def before_scaled_step(self, optimizer: Optimizer) -> None:
        """The gradient scaler is about to step the optimizer, or to skip it."""

    def before_arithmetic(self, optimizer: Optimizer) -> None:
        """The last moment before the optimizer's own work. A subclass's step may give this twice."""

    def after_arithmetic(self, optimizer: Optimizer) -> None:
        """Likewise the first moment after it."""

    def step_end(self, optimizer: Optimizer) -> None:
        """Lightning's step is over, whether it was taken, skipped by the scaler or left out."""

    def around_validation(self, run: Callable[[], _T]) -> _T:
        return run()

    def loop_end(self) -> None:
        """The training loop has ended, however it did. The Tuner runs several, and `close` repeats this."""


@dataclass
class Window:
    """What has happened since the last step."""

    kept: int = 0  # losses
    dropped: int = 0
    rejected: Report | None = None  # gradients that must not reach the weights
    evaluations: int = 0  # completed runs of the step's closure; a line search makes several


class _LeaveOut(Exception):
    """Raised from the closure, it ends any optimizer's step before that has counted or changed anything.

    Lightning's own way to skip, a loss of None, is refused with several ranks, and still steps the optimizer.
    """


class Timeline:
    _open: ClassVar["WeakValueDictionary[int, Timeline]"] = WeakValueDictionary()  # its wrappers hold each

    @classmethod
    def of(cls, trainer: Trainer) -> "Timeline":
        """Call this first in `setup`, so that it is there when the training loop starts."""
        return cls._open.get(id(trainer)) or cls._open.setdefault(id(trainer), cls(trainer))

    def __init__(self, trainer: Trainer) -> None:
        self.phase = Phase.BETWEEN_STEPS
        self.window = Window()
        self.batch_idx = 0
        self.in_step = False  # whether the optimizer's step is what runs the closure
        self.syncs = True  # false inside the strategy's `block_backward_sync`
        self._trainer = trainer
        self._subscribers: list[Subscriber] = []
        self._followed: list[Optimizer] = []
        self._for_the_fit, self._step_hooks = ExitStack(), ExitStack()
        self.wrap(trainer.fit_loop, "run", self._loop)
        # Lightning skips our hooks and its teardown if an earlier hook raises. But after an error before the
        # stage, and after the Tuner, there is only the teardown.
        self.wrap(trainer, compat.RUN_STAGE, self._then_close)
        self.wrap(trainer.strategy, "teardown", self._then_close)

    def wrap(self, owner: object, name: str, around: Callable[..., object]) -> None:
        """Until the fit ends, have `owner.name(*args)` call `around(original, *args)`. The first wins."""
        if not isinstance(vars(owner).get(name), _Wrapper):
            self._for_the_fit.enter_context(_wrapped(owner, name, around))

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers = sorted([*self._subscribers, subscriber], key=operator.attrgetter("ROLE"))

    def shared(self, kind: Callable[[Trainer], _S]) -> _S:
        """The one subscriber of this class, which is made and subscribed for the first who asks."""
        found = next((each for each in self._subscribers if type(each) is kind), None)
        if found is None:
            self.subscribe(found := kind(self._trainer))
        return cast(_S, found)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._subscribers = [each for each in self._subscribers if each is not subscriber]

    def close(self) -> None:
        subscribers, self._subscribers = self._subscribers, []
        if self._open.get(id(self._trainer)) is self:
            del self._open[id(self._trainer)]
        self._for_the_fit.close()
        for each in subscribers:
            each.loop_end()

    @property
    def judges_gradients(self) -> bool:
        return any(each.ROLE is Role.SKIP for each in self._subscribers)

    def is_stepping(self) -> bool:
        return self.phase is Phase.STEPPING

    def measure(self, optimizer: Optimizer) -> Report:
        """The norms of the optimizer's gradients as they are now, wherever they are kept."""
        backend = optimizer.backend if isinstance(optimizer, FusedOptimizer) else LIGHT
        run = partial(measure_gradients, parameters_in(optimizer), backend)
        return self._around("around_measure", run, optimizer)

    def judge(self, optimizer: Optimizer, gradients: Report, rejected: bool = False) -> bool:
        """Returns whether the step will be left out, because of a subscriber or as already `rejected`."""
        if any(each.rejects_gradients(optimizer, gradients) for each in self._subscribers) or rejected:
            self.window.rejected = gradients
        return self.window.rejected is not None

    def _tell(self, event: str, *args: object) -> None:
        for each in self._subscribers:
            getattr(each, event)(*args)

    def _around(self, event: str, run: Callable[[], _T], *args: object) -> _T:
        for each in self._subscribers:
            run = partial(getattr(each, event), run, *args)
        return run()

    @contextmanager
    def _in(self, phase: Phase, then: Phase) -> Iterator[None]:
        self.phase = phase
        try:
            yield
        finally:
            self.phase = then

    def _then_close(self, original: Run) -> object:
        try:
            return original()
        finally:
            self.close()

    def _loop(self, original: Run) -> object:
        strategy, precision = self._trainer.strategy, self._trainer.precision_plugin
        methods: list[tuple[object, str, Callable[..., object]]] = [
            (strategy, "on_train_batch_start", self._batch_start),
            (strategy, "training_step", self._forward),
            (strategy, "backward", self._loss),
            (precision, "backward", self._backward),
            (precision, "optimizer_step", self._optimizer_step),
            (precision, "clip_gradients", self._clip),
            (strategy, "validation_step", self._validation),
        ]
        if hasattr(strategy, "block_backward_sync"):
            methods += [(strategy, "block_backward_sync", self._without_sync)]
        if (scaler := scaling.scaler_of(self._trainer)) is not None:
            methods += [(scaler, "unscale_", self._unscale), (scaler, "step", self._scaled_step)]
        self.phase, self.in_step, self._followed = Phase.BETWEEN_STEPS, False, []
        with ExitStack() as stack:
            stack.callback(self._tell, "loop_end")
            stack.push(self._step_hooks)
            for owner, name, around in methods:
                stack.enter_context(_wrapped(owner, name, around))
            return original()

    def _hook_steps(self, optimizer: Optimizer) -> None:
        """The hooks name `optimizer` themselves: if it wraps another, torch passes them that one."""

        def before_arithmetic() -> None:
            self.phase = Phase.STEPPING
            self._tell("before_arithmetic", optimizer)

        def step_begins(_: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
            self.in_step = True
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if closure is None:
                before_arithmetic()
                return None

            def closure_then_tell() -> object:
                loss = closure()
                before_arithmetic()
                return loss

            ours = partial(_uncompiled, closure_then_tell)
            if len(args) > 1:
                return (args[0], ours, *args[2:]), kwargs
            return args, kwargs | {"closure": ours}

        def step_ends(*_: object) -> None:
            self.phase, self.in_step = Phase.BETWEEN_STEPS, False
            self._tell("after_arithmetic", optimizer)

        self._step_hooks.enter_context(optimizer.register_step_pre_hook(never_compiled(step_begins)))
        self._step_hooks.enter_context(optimizer.register_step_post_hook(never_compiled(step_ends)))

    def _catch_up(self) -> None:
        if self._trainer.optimizers != self._followed:  # the user's code may swap them
            self._step_hooks.close()
            self._followed = list(self._trainer.optimizers)
            for optimizer in filter(takes_step_hooks, self._followed):
                self._hook_steps(optimizer)
        # Not at a step's end: under manual optimization, several optimizers may step after one backward.
        if self.phase is Phase.BETWEEN_STEPS:
            self.window = Window()

    def _batch_start(self, original: Callable[[object, int], None], batch: object, batch_idx: int) -> None:
        original(batch, batch_idx)
        self.batch_idx = batch_idx
        self._catch_up()
        self._tell("batch_start", batch)

    @contextmanager
    def _without_sync(self, original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        was, self.syncs = self.syncs, False
        try:
            with original():
                yield
        finally:
            self.syncs = was

    def _forward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        self.phase = Phase.FORWARD
        result = self._around("around_forward", partial(original, *args, **kwargs))
        if result is None and self._trainer.lightning_module.automatic_optimization:
            self._close_window()
        return result

    def _validation(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return self._around("around_validation", partial(original, *args, **kwargs))

    def _loss(self, original: Callable[..., Tensor], loss: Tensor, *args: object, **kwargs: object) -> Tensor:
        self._catch_up()
        rejected = any(each.rejects_loss(loss) for each in self._subscribers)
        self._tell("note_loss", loss, rejected)
        if not rejected:
            self.window.kept += 1
            return original(loss, *args, **kwargs)
        self.window.dropped += 1
        self._tell("drop_backward", partial(original, loss, *args, **kwargs))
        self._close_window()
        self.phase = Phase.BEFORE_STEP
        return loss.detach()

    def _close_window(self) -> None:
        if self.window.kept and not compat.is_accumulating(self._trainer):
            with self._in(Phase.BACKWARD, Phase.BEFORE_STEP):
                self._tell("close_window")

    def _backward(self, original: Callable[..., None], loss: Tensor, *args: object, **kwargs: object) -> None:
        with self._in(Phase.BACKWARD, Phase.BEFORE_STEP):
            self._around("around_backward", partial(original, loss, *args, **kwargs), loss)

    def _optimizer_step(
        self, original: Callable[..., object], given: Optimizer, *, closure: Run, **kwargs: object
    ) -> object:
        optimizer, loss = unwrapped(given), None

        def judged_closure() -> object:
            nonlocal loss
            loss = closure()
            self.window.evaluations += 1
            if self.window.evaluations == 1:
                self._accept_or_leave_out(optimizer)
            return loss

        # A wrapper's step is the user's code, which may run the closure before the inner optimizer's step.
        self.in_step = innermost(optimizer) is optimizer or scaling.scaler_of(self._trainer) is not None
        try:
            step = partial(original, given, closure=partial(_uncompiled, judged_closure), **kwargs)
            result = self._around("around_step", step)
            if not takes_step_hooks(optimizer):
                self._tell("after_arithmetic", optimizer)
        except _LeaveOut:
            result = loss
            self._tell("step_left_out", optimizer, self.window.rejected)
        finally:
            self.phase, self.in_step = Phase.BETWEEN_STEPS, False
            self.window.evaluations, self.window.rejected = 0, None
        self._tell("step_end", optimizer)
        return result

    def _accept_or_leave_out(self, optimizer: Optimizer) -> None:
        if self.window.rejected is not None or (self.window.dropped and not self.window.kept):
            raise _LeaveOut
        gradients = None
        if self.judges_gradients and not is_releasing(optimizer):
            gradients = scaling.unscaled(self.measure(optimizer), self._trainer)
            if gradients.params and self.judge(optimizer, gradients):
                raise _LeaveOut
        self._tell("step_accepted", optimizer, gradients)

    def _unscale(self, original: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        with self._in(Phase.STEPPING, self.phase):
            self._around("around_unscale", partial(original, optimizer), unwrapped(optimizer))

    def _clip(
        self,
        original: Callable[..., None],
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: str = "norm",
    ) -> None:
        run = partial(original, optimizer, clip_val, gradient_clip_algorithm)
        algorithm = "value" if gradient_clip_algorithm == "value" else "norm"
        with self._in(Phase.STEPPING, self.phase):
            if clip_val > 0:
                self._around("around_clip", run, unwrapped(optimizer), algorithm, clip_val)
            else:
                run()

    def _scaled_step(
        self, original: Callable[..., object], optimizer: Optimizer, *args: object, **kwargs: object
    ) -> object:
        with self._in(Phase.STEPPING, Phase.BETWEEN_STEPS):
            self._tell("before_scaled_step", unwrapped(optimizer))
            return original(optimizer, *args, **kwargs)


@never_compiled
def _uncompiled(run: Run) -> object:
    """For what is called from an optimizer's step, which the user may have compiled."""
    return run()


class _Wrapper:
    def __init__(self, original: Callable[..., object], around: Callable[..., object]) -> None:
        self.original = original
        self.call: Callable[..., object] = partial(around, original)

    @never_compiled
    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle or copy of the owner gets the original method, and so nothing of this package."""
        return operator.getitem, ([self.original], 0)


@contextmanager
def _wrapped(owner: object, name: str, around: Callable[..., object]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, wrapper := _Wrapper(getattr(owner, name), around))
    try:
        yield
    finally:
        wrapper.call = wrapper.original  # other code may have wrapped it in turn, and then it stays
        if vars(owner).get(name) is wrapper:
            delattr(owner, name) if own is None else setattr(owner, name, own)
