"""An update that arrives a few tensors at a time, and what an optimizer must offer to take one.

This is all that the rest of the package sees of an optimizer, beyond torch's own interface.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.kernels.spec import Algorithm, Clipping, MicroBatch
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.parameters import Names
from lightning_stable_opt.optim.report import Report, Skips
from lightning_stable_opt.torch_private import never_compiled


class Phase(Enum):
    OPEN = auto()  # a backward is stepping tensors or has done so, and `optimizer.step()` must follow
    AWAITING_STEP = auto()  # some tensors are stepped, and `optimizer.step()` may follow with the rest
    DONE = auto()
    INTERRUPTED = auto()  # an error ended it while it was open, with some weights stepped


class Wanted(IntEnum):
    """What a step's report must hold. Our own optimizers give the norms in any case."""

    NOTHING = 0
    NORMS = 1
    SIZES = 2  # also the WEIGHT_SQUARES and UPDATE_SQUARES


class Reader(Protocol):
    """It reads a stepper's reports, and warns of non-finite gradients itself."""

    @property
    def wanted(self) -> Wanted: ...


@dataclass(eq=False)
class Policy:
    """How an update treats its gradients. `OnePass` is the policy of `exact=False`."""

    clipping: Clipping | None = None  # applied to each gradient as it is loaded
    moments_only: bool = False  # leave the weights where they are
    skips_nonfinite: bool = False  # keep a non-finite gradient from its tensor, whatever the optimizer does
    is_measured: bool = False  # the norms are known, so another project's optimizer need not report them
    # By parameter id. With `skips_nonfinite`, a gradient of a larger unscaled norm is treated as a NaN.
    norm_limits: Mapping[int, float] = field(default_factory=dict)

    @property
    def adjusts_sums(self) -> bool:
        return bool(self.norm_limits)

    def measure(self, params: list[Tensor], grads: list[Tensor]) -> tuple[Report | None, Tensor | None]:
        """If it has to look first: the norms, and what to multiply each gradient by, in their order."""
        return None, None

    def micro_batch(self, param: Tensor) -> MicroBatch | None:
        """None unless the gradient is one of several that are added up in the state."""
        return None

    def adjust_sums(self, algorithm: Algorithm, report: Report) -> None:
        """Between the two passes of our own optimizers, if `adjusts_sums`."""
        report.mark_above(self.norm_limits)

    def end_backward(self, update: "Update") -> None:
        pass


class Update:
    """One update of one optimizer."""

    def __init__(self, stepper: "Stepper", phase: Phase, policy: Policy | None = None) -> None:
        self.phase = phase
        self.policy = policy or Policy()
        self.wanted = stepper.wanted
        self._stepper: Stepper = weakref.proxy(stepper)  # a cycle would keep a deleted model's memory
        self._stepped: set[int] = set()
        self._reports: list[Report] = []
        self._uncounted: list[Report] = []  # not yet searched for skips

    @property
    def half_done(self) -> bool:
        """Whether some weights hold a step that the training loop has not completed."""
        return self.phase is Phase.INTERRUPTED or (self.phase is Phase.OPEN and bool(self._stepped))

    def can_take(self, params: list[Tensor]) -> bool:
        """Whether stepping `params` would be part of this update, and not the start of the next."""
        is_waiting = self.phase is Phase.AWAITING_STEP and self._stepped.isdisjoint(map(id, params))
        return is_waiting or self.phase is Phase.OPEN

    @never_compiled
    def step(self, params: list[Tensor], grads: list[Tensor]) -> None:
        self.refuse_repeats(params)
        self.record(self._stepper.apply(params, grads, self), params)

    def refuse_repeats(self, params: list[Tensor]) -> None:
        if self._stepped and not self._stepped.isdisjoint(map(id, params)):
            again = next(param for param in params if id(param) in self._stepped)
            raise RuntimeError(
                f"Gradient release has already stepped {self._stepper.names.describe(again)}, and now it has "
                "a second gradient for the same step. If it is shared between checkpointed blocks, pass "
                "use_reentrant=False to checkpoint(). Otherwise release only in a step's last backward."
            )

    def record(self, reports: list[Report], stepped: list[Tensor]) -> None:
        self._reports += reports
        self._uncounted += reports
        self._stepped.update(map(id, stepped))

    def report(self) -> Report:
        self._reports = [Report.join(self._reports)] if self._reports else []
        return Report.join(self._reports)

    def revise(self, change: Callable[[Report], None]) -> None:
        """Have `change` edit the whole report, before its skips are counted."""
        change(report := self.report())
        self._uncounted = [report]

    def count_skips(self) -> None:
        uncounted, self._uncounted = self._uncounted, []
        if uncounted:
            self._stepper.skips.add(Report.join(uncounted))

    def finish(self, phase: Phase = Phase.DONE) -> None:
        self.phase = phase
        self.count_skips()

    def pause(self) -> None:
        """The backward has done its part, in a loop that need not call `optimizer.step()`."""
        self.finish(Phase.AWAITING_STEP)

    def abort(self) -> None:
        """End the update, but remember if it is half done: a checkpoint may be saved next."""
        self.finish(Phase.INTERRUPTED if self.half_done else Phase.DONE)


class Stepper(ABC):
    """Steps the parameters of one optimizer as their gradients appear."""

    can_step_moments_only = False
    takes_sparse = False
    reports_updates = True  # whether reports say more than the gradients' norms
    obstacle: str | None = None  # why stepping tensors one by one would not give the optimizer's own result

    def __init__(self) -> None:
        self.names = Names()
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self.skips = Skips(self.names, self.readers)
        self.latest = Update(self, Phase.DONE)
        self.has_had_hooks = False
        self._places: dict[int, tuple[int, int]] = {}

    @property
    def wanted(self) -> Wanted:
        return max((reader.wanted for reader in self.readers), default=Wanted.NOTHING)

    @property
    def skips_nonfinite(self) -> bool:
        """Whether the optimizer's own step keeps a NaN or infinite gradient from its tensor."""
        return False

    def prepare_for_hooks(self, model: torch.nn.Module) -> None:
        self.names.add(model.named_parameters())
        self.has_had_hooks = True

    def begin_update(self, policy: Policy | None = None) -> Update:
        self.latest.finish()
        self.latest = Update(self, Phase.OPEN, policy)
        return self.latest

    def _place_of(self, param: Tensor, groups: list[Group]) -> tuple[int, int]:
        """Its group's number and its place there. Groups get replaced, so each answer is checked."""
        try:
            number, place = found = self._places[id(param)]
            if groups[number]["params"][place] is param:
                return found
        except LookupError:
            pass
        self._places = {
            id(each): (number, place)
            for number, group in enumerate(groups)
            for place, each in enumerate(group["params"])
        }
        if id(param) not in self._places:
            raise ValueError(f"This optimizer does not hold {self.names.describe(param)}")
        return self._places[id(param)]

    @abstractmethod
    def apply(self, params: list[Tensor], grads: list[Tensor], update: Update) -> list[Report]:
        """Step `params`, by the update's policy. This must not write to `grads`."""

    @abstractmethod
    def backend_name(self) -> str:
        """What does the arithmetic, for the user to read."""

    @abstractmethod
    def state_to_come(self) -> float:
        """The bytes of state that the next step will create, for each byte of gradient."""

    @abstractmethod
    def obstacle_to_accumulating(self) -> str | None:
        """Why micro-batches cannot be accumulated in the state, and what to change."""

    def ratio_name(self) -> str | None:
        """What the reports' RATIO column holds, as the logs call it."""
        return None


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    """Also through the proxies of Lightning and Fabric, which forward reads of attributes."""
    stepper = getattr(optimizer, "_stepper", None)
    return stepper if isinstance(stepper, Stepper) else None


def is_releasing(optimizer: Optimizer) -> bool:
    """Whether a backward has taken this step's gradients."""
    stepper = stepper_of(optimizer)
    return stepper is not None and stepper.latest.phase is Phase.OPEN
