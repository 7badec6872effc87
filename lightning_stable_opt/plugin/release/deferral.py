"""The reasons to leave a step's gradients to the ordinary `step()`. The first cause that applies is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import qualified_name
from lightning_stable_opt.backward.graph import Survey
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.update import stepper_of
from lightning_stable_opt.plugin import scaling, strategies, user_hooks


class Options(NamedTuple):
    """The arguments of `GradientRelease` that bear on a step."""

    strict: bool
    two_pass: bool
    optimizer_accumulation: bool
    harmless_hooks: tuple[str, ...]


@dataclass
class Situation:
    """What the causes look at. It is made anew for each step, since callbacks change a running Trainer."""

    trainer: Trainer
    optimizer: Optimizer
    options: Options
    graph: Survey | None = None  # None before training starts

    @property
    def manual(self) -> bool:
        return not self.trainer.lightning_module.automatic_optimization

    @property
    def clip(self) -> tuple[str, float] | None:
        """The Trainer's clipping: "norm" or "value", and the limit."""
        if (self.trainer.gradient_clip_val or 0) <= 0:
            return None
        by_value = self.trainer.gradient_clip_algorithm == "value"
        return "value" if by_value else "norm", float(self.trainer.gradient_clip_val or 0)

    @property
    def clips_by_norm(self) -> bool:
        return self.clip is not None and self.clip[0] == "norm"

    @property
    def scaled(self) -> bool:
        return scaling.scaler_of(self.trainer) is not None

    @property
    def needs_two_passes(self) -> bool:
        """Whether no tensor can be stepped until all gradients have been seen."""
        return self.clips_by_norm or self.scaled

    @property
    def accumulates(self) -> bool:
        return self.trainer.accumulate_grad_batches > 1

    @property
    def accumulates_in_moments(self) -> bool:
        return self.accumulates and self.options.optimizer_accumulation

    @property
    def can_step_moments_only(self) -> bool:
        stepper = stepper_of(self.optimizer)
        return stepper is not None and stepper.can_step_moments_only

    @cached_property
    def params(self) -> list[Tensor]:
        return parameters_in(self.optimizer)

    @cached_property
    def trainable(self) -> list[Tensor]:
        return [param for param in self.params if param.requires_grad]

    def unvouched_hooks(self) -> str:
        harmless = self.options.harmless_hooks
        hooks = user_hooks.gradient_hooks(self.trainer, self.optimizer)
        return ", ".join(
            hook for hook in hooks if hook not in harmless and hook.split(".")[-1] not in harmless
        )

    def has_aliases(self) -> bool:
        plain = [p for p in self.params if type(p) is torch.nn.Parameter and p.numel() and not p.is_meta]
        return len(set(map(Tensor.data_ptr, plain))) < len(plain)

    def obstacle_to_two_passes(self) -> str:
        if not self.needs_two_passes:
            return ""
        if self.accumulates or (self.graph is not None and any(p.grad is not None for p in self.params)):
            return "gradient accumulation"
        if self.manual:
            return "manual optimization"
        if self.graph is not None and self.graph.compiled:
            return "torch.compile"
        return "sharded parameters" if any(map(shards.is_distributed, self.params)) else ""


class Cause(NamedTuple):
    applies: Callable[[Situation], object]  # true, or a text for the {} in `message`
    message: str  # the cause, then the remedy


def _name(thing: object) -> str:
    return qualified_name(type(thing))


CAUSES = (
    Cause(
        lambda s: stepper_of(s.optimizer) is None and _name(s.optimizer),
        "the optimizer ({}) cannot step inside backward. Use StableAdamW or LARS from lightning_stable_opt; "
        "StableAdamW(update_clipping=False) is AdamW, and LARS(adapt=False) is SGD.",
    ),
    Cause(
        lambda s: not strategies.is_supported(s.trainer.strategy) and _name(s.trainer.strategy),
        'the strategy ({}) is unknown to it. Use one device, strategy="ddp" or ModelParallelStrategy.',
    ),
    Cause(
        lambda s: (
            user_hooks.is_custom_precision(s.trainer.precision_plugin) and _name(s.trainer.precision_plugin)
        ),
        "the precision plugin ({}) has its own backward, clipping or step. Use Trainer(precision=...).",
    ),
    Cause(
        lambda s: strategies.needs_ddp_wrapper(s.trainer.strategy),
        "DDP has a communication hook (ddp_comm_hook), ignored parameters or mixed precision of its own. "
        "Use DDP without them.",
    ),
    Cause(
        lambda s: s.manual and strategies.has_ddp_wrapper(s.trainer.strategy),
        "manual optimization under DDP needs DDP's own gradient buckets. Use automatic optimization.",
    ),
    Cause(
        Situation.unvouched_hooks,
        "code in {} may read or change gradients, and would find none. If it does neither, name it in "
        "GradientRelease(harmless_hooks=[...]). GradNormMonitor logs the norms without such code.",
    ),
    Cause(
        Situation.has_aliases,
        "two parameters share their memory, so stepping one would change the other's gradient. Tie them as "
        "one parameter (b.weight = a.weight), not through .data.",
    ),
    Cause(
        lambda s: s.accumulates_in_moments and not s.can_step_moments_only,
        "optimizer_accumulation=True needs StableAdamW, and LARS has no such cause. Set "
        "accumulate_grad_batches=1.",
    ),
    Cause(
        lambda s: s.accumulates_in_moments and (s.clip is not None or s.scaled),
        "optimizer_accumulation=True never holds the whole gradient, which clipping and a gradient scaler "
        "need. Remove gradient_clip_val, and use bf16-mixed in place of 16-mixed.",
    ),
    # Ahead of the two causes that advise two_pass, which would not help here.
    Cause(
        Situation.obstacle_to_two_passes,
        "clipping by norm and the gradient scaler of 16-mixed precision must see every gradient before any "
        "step, and two_pass=True cannot repeat a backward with {}. Do without that, or use "
        'gradient_clip_algorithm="value" and precision="bf16-mixed".',
    ),
    Cause(
        lambda s: s.scaled and not s.options.two_pass,
        "the gradient scaler of 16-mixed precision must see every gradient before any step. Use "
        'precision="bf16-mixed", or GradientRelease(two_pass=True), which costs a second backward.',
    ),
    Cause(
        lambda s: s.clips_by_norm and not s.options.two_pass,
        "clipping by norm (gradient_clip_val) must see every gradient before any step. Pass "
        'gradient_clip_algorithm="value", rely on StableAdamW\'s update clipping, or use '
        "GradientRelease(two_pass=True), which costs a second backward.",
    ),
    Cause(
        lambda s: s.graph is not None and s.graph.reentrant,
        "reentrant activation checkpointing may deliver a shared weight's gradient in parts. Pass "
        "use_reentrant=False to checkpoint().",
    ),
    Cause(
        lambda s: s.graph is not None and strategies.has_ddp_wrapper(s.trainer.strategy),
        "DDP's wrapper is still in place, as when another cause held at the start. Call fit again.",
    ),
)

UNMARKED = (
    "with manual optimization it cannot know which backward is a step's last. Mark that one: "
    "`with GradientRelease.releasing(optimizer): self.manual_backward(loss)`."
)


def first_cause(situation: Situation) -> int:
    """0 to release, else a number for the first cause that applies. Among ranks the highest wins."""
    return next((len(CAUSES) - index for index, cause in enumerate(CAUSES) if cause.applies(situation)), 0)


def explain(number: int, situation: Situation) -> str:
    cause = CAUSES[len(CAUSES) - number]
    return cause.message.format(cause.applies(situation) or "that of another rank")
