"""The facts about one step that decide whether, and how, it is released."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_stable_opt.backward import repeating
from lightning_stable_opt.backward.aliasing import Extents
from lightning_stable_opt.backward.collectors import gradient_bytes, sparse_embedding
from lightning_stable_opt.backward.graph import Survey
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.update import Stepper
from lightning_stable_opt.plugin import compat, scaling, user_hooks
from lightning_stable_opt.plugin.release.observations import Observations


class Options(NamedTuple):
    """The arguments of `GradientRelease` that bear on a step."""

    strict: bool
    two_pass: bool
    optimizer_accumulation: bool
    harmless_hooks: tuple[str, ...]
    exact: bool = True
    compress: bool | None = None


@dataclass(frozen=True)
class StepContext:
    """It is made anew for each step, since callbacks change a running Trainer."""

    trainer: Trainer
    optimizer: Optimizer
    stepper: Stepper
    options: Options
    checker: user_hooks.HookChecker
    observations: Observations
    inside_step: bool = True  # whether the closure was left to the optimizer's step to call
    graph: Survey | None = None  # None outside backward

    @property
    def manual(self) -> bool:
        return not self.trainer.lightning_module.automatic_optimization

    @cached_property
    def clip(self) -> tuple[str, float] | None:
        """The Trainer's clipping: "norm" or "value", and the limit."""
        if (limit := self.trainer.gradient_clip_val or 0) <= 0:
            return None
        return "value" if self.trainer.gradient_clip_algorithm == "value" else "norm", float(limit)

    @property
    def clips_by_norm(self) -> bool:
        return self.clip is not None and self.clip[0] == "norm"

    @cached_property
    def scaled(self) -> bool:
        return scaling.scaler_of(self.trainer) is not None

    @property
    def needs_two_passes(self) -> bool:
        """Whether no tensor can be stepped until all gradients have been seen."""
        return (self.clips_by_norm or self.scaled) and not self.approximations

    @property
    def accumulates(self) -> bool:
        return self.trainer.accumulate_grad_batches > 1

    @cached_property
    def last(self) -> bool:
        """Whether a step follows this backward."""
        return not compat.is_accumulating(self.trainer)

    @property
    def accumulates_in_moments(self) -> bool:
        return self.accumulates and self.options.optimizer_accumulation

    @property
    def has_sparse_gradients(self) -> bool:
        return sparse_embedding(self.trainer.lightning_module, self.optimizer) is not None

    @cached_property
    def obstacle_to_accumulating(self) -> str | None:
        """Why `exact=False` cannot free the gradients of micro-batches."""
        if not self.accumulates:
            return None
        if (obstacle := self.stepper.obstacle_to_accumulating()) or not self.stepper.takes_sparse:
            return obstacle
        unusual = self.has_sparse_gradients or any(map(Tensor.is_complex, self.params))
        return "sparse and complex gradients have no rule for it" if unusual else None

    @property
    def may_compress(self) -> bool:
        if self.options.compress is None:
            return not (self.options.exact or self.observations.keeps_old_rule)
        return self.options.compress

    @cached_property
    def must_compress(self) -> bool:
        """Whether the settings alone rule out stepping inside backward. All ranks find the same."""
        if not self.may_compress or self.options.compress:
            return self.may_compress
        if self.manual:
            return not (self.observations.has_marks or self.training_step_names("releasing"))
        # Clipping each micro-batch alone would lose the weights that they have in the sum.
        return self.accumulates and bool(self.clips_by_norm or self.obstacle_to_accumulating)

    @cached_property
    def approximations(self) -> tuple[str, ...]:
        """What `exact=False` does to release this step, in words."""
        if self.options.exact or self.must_compress or self.obstacle_to_accumulating:
            return ()
        in_use = {
            "clipping by per-tensor shares of the limit": self.clips_by_norm,
            "clipping each micro-batch by value": self.accumulates and self.clip and not self.clips_by_norm,
            "accumulation in the optimizer's state": self.accumulates,
            "leaving out only the tensors that overflow": self.scaled,
        }
        return tuple(text for text, applies in in_use.items() if applies)

    @property
    def frees_micro_batches(self) -> bool:
        return self.accumulates and bool(self.approximations or self.options.optimizer_accumulation)

    def with_graph(self, graph: Survey | None) -> "StepContext":
        """A copy that keeps what has been worked out and does not depend on the graph."""
        context = copy.copy(self)
        vars(context).update(graph=graph)
        vars(context).pop("held", None)
        return context

    @cached_property
    def params(self) -> list[Tensor]:
        return parameters_in(self.optimizer)

    @cached_property
    def ids(self) -> set[int]:
        return set(map(id, self.params))

    @cached_property
    def sized(self) -> list[Tensor]:
        """Without those of lazy modules that have not run yet."""
        return [param for param in self.params if not is_lazy(param)]

    @cached_property
    def trainable(self) -> list[Tensor]:
        return [param for param in self.params if param.requires_grad]

    @cached_property
    def gradient_bytes(self) -> int:
        return sum(map(gradient_bytes, self.trainable))

    @cached_property
    def sharded(self) -> bool:
        return shards.any_distributed(self.params)

    @cached_property
    def weights(self) -> Extents:
        return self.observations.extents_of(self.trainable)

    @cached_property
    def hooks(self) -> list[user_hooks.Hook]:
        return user_hooks.hooks_around(self.trainer, self.optimizer)

    def unvouched(self, *names: str) -> list[user_hooks.Hook]:
        """The user's hooks of these names that are not declared harmless."""
        return [hook for hook in self.hooks if hook.name in names and not self.checker.is_vouched_for(hook)]

    @cached_property
    def held(self) -> set[int]:
        """The ids of the parameters whose gradients must wait until backward ends."""
        return self.observations.read_late | (self.graph.read_late if self.graph else set())

    def training_step_names(self, name: str) -> bool:
        steps = (hook for hook in self.hooks if hook.name == "training_step")
        return any(name in self.checker.reach(hook).attributes for hook in steps)

    @property
    def unit_bytes(self) -> int:
        """Of the largest unit that FSDP2 reduces together."""
        units = {id(unit): unit for unit in self.observations.units.values()}.values()
        return max((sum(gradient_bytes(p) for p in unit if p.requires_grad) for unit in units), default=0)

    def snapshot(self) -> Callable[[], None]:
        """Returns what undoes the side effects of the backward to come."""
        device = self.trainer.strategy.root_device
        return repeating.snapshot(self.trainer.lightning_module, device, self.observations.generators)
