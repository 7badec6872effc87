"""The stepper of our own optimizers: from their groups and state to the `Work` of a step."""

import math
import weakref
from collections.abc import Iterator
from itertools import compress, count, repeat
from operator import attrgetter, is_not

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels import selection
from lightning_stable_opt.kernels.spec import Algorithm, Int8, Kind, MicroBatch, Slot
from lightning_stable_opt.optim import checks, state
from lightning_stable_opt.optim.checks import Checks
from lightning_stable_opt.optim.parameters import Names
from lightning_stable_opt.optim.plan import Planner, Settings, Work
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import Phase, Policy, Stepper, Update, Wanted
from lightning_stable_opt.torch_private import never_compiled

_WORTH_A_WORD = 2**20  # elements
_grad = attrgetter("grad")


class FusedStepper(Stepper):
    def __init__(self, optimizer: Optimizer, algorithm: Algorithm, options: Checks) -> None:
        super().__init__()
        self._optimizer = weakref.proxy(optimizer)  # a cycle would keep a deleted optimizer's memory
        self._algorithm = algorithm
        self.can_step_moments_only = algorithm.can_step_moments_only
        # A schedule that ends at 0 may overshoot it by a rounding error.
        self._checks = {**options, **dict.fromkeys(("lr", "weight_decay"), checks.number(low=-math.inf))}
        self._planner = Planner(_prepare)
        # By group, read once for each update.
        self._settings: dict[tuple[int, MicroBatch | None], Settings] = {}

    @property
    def skips_nonfinite(self) -> bool:
        return all(group["skip_nonfinite"] for group in self._optimizer.param_groups)

    def begin_update(self, policy: Policy | None = None) -> Update:
        self._settings.clear()
        return super().begin_update(policy)

    def apply(self, params: list[Tensor], grads: list[Tensor], update: Update) -> list[Report]:
        states, groups, policy = self._optimizer.state, self._optimizer.param_groups, update.policy
        _, factors = policy.measure(params, grads)
        sizes = update.wanted is Wanted.SIZES
        work = Work(params, params, grads, [], [], [], self.names, policy.clipping, factors, sizes)
        for param in params:
            number, place = self._place_of(param, groups)
            micro_batch = policy.micro_batch(param)
            if (key := (number, micro_batch)) not in self._settings:
                self._settings[key] = self._read(number, policy, micro_batch)
            work.states.append(states[param])
            work.settings.append(self._settings[key])
            work.numbers.append((micro_batch.earlier << 48 if micro_batch else 0) | number << 32 | place)
        return self._planner.step(work, policy.adjust_sums if policy.adjusts_sums else None)

    @never_compiled
    def step(self, only: Tensor | None = None) -> None:
        """Step `only`, or else every parameter that has a gradient, which completes the update."""
        params: list[Tensor] = []
        work = Work(params, params, [], [], [], [], self.names, None, None, self.wanted is Wanted.SIZES)
        groups = self._optimizer.param_groups
        if only is None:
            for number, group in enumerate(groups):
                self._add(work, number, 0, group["params"])
        else:
            self._add(work, *self._place_of(only, groups), [only])
            if not params:
                return
        update = self.latest if self.latest.can_take(params) else Update(self, Phase.AWAITING_STEP)
        update.refuse_repeats(params)
        update.record(self._planner.step(work), [] if only is None else params)
        if update is not self.latest:
            self.latest.finish()
            self.latest = update
        if only is None:
            update.finish()
        elif only.is_cpu:
            update.count_skips()

    def _add(self, work: Work, number: int, place: int, params: list[Tensor]) -> None:
        """Add those with a gradient, of a group's parameters from `place` on."""
        grads = list(map(_grad, params))
        present = list(map(is_not, grads, repeat(None)))
        if params := list(compress(params, present)):
            work.params.extend(params)
            work.grads.extend(compress(grads, present))
            work.states.extend(map(self._optimizer.state.__getitem__, params))
            work.settings.extend(repeat(self._read(number), len(params)))
            work.numbers.extend(compress(count(number << 32 | place), present))

    def _read(self, number: int, policy: Policy | None = None, part: MicroBatch | None = None) -> Settings:
        try:
            options = checks.checked(self._optimizer.param_groups[number], self._checks)
        except ValueError as error:
            raise ValueError(
                f"{error}, in group {number}. Check the scheduler, or what else changed it."
            ) from None
        if policy is not None:
            options["lr"] = 0.0 if policy.moments_only else options["lr"]
            options["skip_nonfinite"] |= policy.skips_nonfinite
        return Settings(self._algorithm, options, self._optimizer.backend, part)

    def _trainable(self) -> Iterator[tuple[Tensor, Settings]]:
        for number, group in enumerate(self._optimizer.param_groups):
            settings = self._read(number)
            yield from ((param, settings) for param in group["params"] if param.requires_grad)

    @torch.no_grad()
    def create_state(self) -> None:
        for param, settings in self._trainable():
            _prepare(param, self._optimizer.state[param], settings, self.names)

    def backend_name(self) -> str:
        algorithm = self._algorithm
        kinds = {
            Kind(algorithm, param.device, param.dtype, state.slots_of(algorithm, settings.options, param))
            for param, settings in self._trainable()
        }
        return " and ".join(sorted({selection.choose(self._optimizer.backend, kind).name for kind in kinds}))

    def state_to_come(self) -> float:
        coming = gradients = 0
        for param, settings in self._trainable():
            gradients += param.nbytes
            if not self._optimizer.state.get(param):
                slots = state.slots_of(self._algorithm, settings.options, param)
                coming += param.numel() * sum(s.encoding.dtype.itemsize for s in slots if s.per == "element")
        return coming / max(gradients, 1)

    def obstacle_to_accumulating(self) -> str | None:
        obstacles = map(self._algorithm.obstacle_to_accumulating, self._optimizer.param_groups)
        return next(filter(None, obstacles), None)

    def ratio_name(self) -> str | None:
        return next(filter(None, map(self._algorithm.ratio_name, self._optimizer.param_groups)), None)


def _prepare(
    param: Tensor, own: state.State, settings: Settings, names: Names
) -> tuple[tuple[Slot, ...], bool]:
    checks.parameter(param, names.describe, stepped=True)
    slots = state.slots_of(settings.algorithm, settings.options, param)
    wants_codes = settings.options["state_dtype"] is Int8.dtype
    if wants_codes and param.numel() >= _WORTH_A_WORD and not state.tiling_of(param):
        warn(
            f"{names.describe(param)} keeps full state in spite of state_dtype=int8. A sharded tensor needs "
            f"to be contiguous, with rows of at least {state.SHORTEST_ROW} elements, and "
            "to be sharded only along dimension 0 and once along dimension 1."
        )
    return slots, state.conform(own, param, slots, names.describe(param))
