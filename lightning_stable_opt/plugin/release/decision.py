"""How a step is taken: its mode, and every cause that keeps it from release. Nothing here has an effect."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from torch import Tensor

from lightning_stable_opt._messages import qualified_name
from lightning_stable_opt.backward import collectors
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.parameters import innermost
from lightning_stable_opt.plugin import compat, strategies, user_hooks
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.observations import Problem
from lightning_stable_opt.torch_private import is_compiled

SMALL = 16 * 2**20  # bytes of gradients that any run has room for
MOST = 0.75  # where this share of the gradients arrives at once, the saving counts as lost


class Decision(NamedTuple):
    mode: Literal["ordinary", "released", "compressed"]
    reasons: tuple[str, ...] = ()  # for an ordinary step, each with its remedy
    watches: bool = False  # whether every operator of the backward is watched
    has_room: bool = False  # for all of a watched backward's gradients


class Cause(NamedTuple):
    applies: Callable[[StepContext], object]  # true, or a text for the {} in `message`
    message: str  # the cause, then the remedy; {inexact} stands for `inexact_remedy`


def _name(thing: object) -> str:
    return qualified_name(type(thing))


def _listed(hooks: Iterable[user_hooks.Hook]) -> str:
    return ", ".join(dict.fromkeys(map(str, hooks)))


def _wrapped(c: StepContext) -> bool:
    return strategies.has_ddp_wrapper(c.trainer.strategy)


def _obstacle_to_two_passes(c: StepContext) -> str:
    if not (c.options.two_pass and c.needs_two_passes) or c.accumulates_in_moments:
        return ""
    obstacles = {
        "gradient accumulation": c.accumulates or (c.graph and any(p.grad is not None for p in c.params)),
        "manual optimization": c.manual,
        "torch.compile": c.graph and c.graph.compiled,
        "sharded parameters": c.sharded,
        "a backward method of the module's own": c.unvouched("backward"),
        "code that does not give the same gradients twice": Problem.UNREPEATABLE in c.observations.problems,
    }
    return " and ".join(name for name, applies in obstacles.items() if applies)


def calls_closure(c: StepContext) -> str:
    return "" if c.inside_step or c.manual else _listed(c.unvouched("optimizer_step"))


def arrives_at_once(c: StepContext) -> str:
    """Why nearly all gradients of a backward are alive together, whatever is done with them then."""
    if c.graph and c.graph.burst_bytes > MOST * c.gradient_bytes:
        is_ddp = isinstance(c.trainer.strategy, compat.both("strategies", "DDPStrategy"))
        remedy = "Compile each block instead" + (", or lower DDPStrategy's bucket_cap_mb." if is_ddp else ".")
        return f"torch.compile of the whole model delivers all gradients at once. {remedy}"
    if c.observations.units and any(map(_is_hybrid, c.params)):
        return "HSDP holds gradients until backward ends. Use FSDP2 on a 1-D mesh."
    if c.unit_bytes > MOST * c.gradient_bytes:
        return "fully_shard on the root alone delivers all gradients at once. Apply it to each block as well."
    return ""


def _is_hybrid(param: Tensor) -> bool:
    if not shards.is_distributed(param) or param.device_mesh.ndim == 1:
        return False
    return param.placements[0].is_replicate() and param.device_mesh.size(0) > 1


UNMARKED = Cause(
    lambda c: c.manual and _wrapped(c) and not c.training_step_names("releasing"),
    "with manual optimization it cannot know which backward is a step's last. Mark that one: "
    "`with GradientRelease.releasing(optimizer): self.manual_backward(loss)`.",
)
BYPASSED = (
    "training_step calls backward() itself, where the callback cannot see it. Call self.manual_backward."
)
STILL_WRAPPED = Cause(
    lambda c: False,  # given only where no other cause is left to explain it
    "DDP's wrapper is still in place, because another cause held at the start. Call fit again.",
)
_STOP_BOTH = (
    Cause(
        lambda c: not strategies.is_supported(c.trainer.strategy) and _name(c.trainer.strategy),
        'the strategy ({}) is unknown to it. Use one device, strategy="ddp" or ModelParallelStrategy.',
    ),
    Cause(
        lambda c: user_hooks.is_custom_precision(plugin := c.trainer.precision_plugin) and _name(plugin),
        "the precision plugin ({}) has its own backward, clipping or step. Use Trainer(precision=...).",
    ),
    Cause(
        lambda c: strategies.needs_ddp_wrapper(c.trainer.strategy),
        "DDP has a communication hook (ddp_comm_hook), ignored parameters or mixed precision of its own. "
        "Use DDP without them.",
    ),
    Cause(
        lambda c: _wrapped(c) and c.has_sparse_gradients,
        "only DDP's wrapper can average sparse gradients. Build the embeddings with sparse=False.",
    ),
    Cause(
        lambda c: _wrapped(c) and c.training_step_names("no_sync"),
        "training_step calls no_sync() on DDP's wrapper. Use self.trainer.strategy.block_backward_sync().",
    ),
    Cause(lambda c: c.sharded and collectors.arrives_too_late(c.trainable), collectors.LATE_ARRIVAL),
    Cause(lambda c: c.observations.problems.get(Problem.UNKNOWN_FSDP), collectors.UNKNOWN_FSDP),
    STILL_WRAPPED,
)
_STOP_COMPRESSION = (Cause(lambda c: c.may_compress and not c.accumulates and arrives_at_once(c), "{}"),)
# These leave compression possible, since no weight then moves before the step.
_STOP_RELEASE = (
    Cause(
        lambda c: c.stepper.obstacle and f"{_name(c.optimizer)} {c.stepper.obstacle}",
        "the optimizer {}. {inexact}",
    ),
    Cause(
        lambda c: is_compiled(innermost(c.optimizer).step),
        "optimizer.step is compiled, and release would step uncompiled, which rounds otherwise. Leave the "
        "step uncompiled; torch's optimizers take fused=True in its place.",
    ),
    UNMARKED,
    Cause(
        lambda c: _listed(c.checker.suspects(c.hooks)),
        "code in {0} may use gradients, or act between backward and the step, when release has already moved "
        "the weights. If it does neither in this run, pass GradientRelease(harmless_hooks={hooks}). A later "
        "use of a gradient is still reported. Otherwise: {inexact}",
    ),
    Cause(
        lambda c: c.observations.problems.get(Problem.CALLS_CLOSURE) or calls_closure(c),
        "{} calls the closure itself, and may then change or skip the step. Do your work before or after "
        "optimizer.step(closure=closure). To skip a step, return None from training_step.",
    ),
    Cause(
        lambda c: c.observations.problems.get(Problem.GRADIENT_USE),
        "code in {} uses a gradient that release would have freed. {inexact}",
    ),
    Cause(
        lambda c: c.observations.problems.get(Problem.EARLY_USE),
        "{} between backward and the step, when release has already moved the weights. Do that before "
        "backward or after the step, as in on_train_batch_start or on_train_batch_end.",
    ),
    Cause(
        lambda c: c.observations.problems.get(Problem.IN_PARTS),
        "the gradient of {} arrives in several parts, or with create_graph=True. Call backward once, on "
        "the sum of the losses; under manual optimization, mark the last one.",
    ),
    Cause(
        lambda c: c.weights.overlap(),
        "two parameters share their memory, so stepping one would change the other's gradient. Tie them as "
        "one parameter (b.weight = a.weight), not through .data.",
    ),
    Cause(
        lambda c: c.accumulates_in_moments and (c.clip or c.scaled or not c.stepper.can_step_moments_only),
        "optimizer_accumulation=True needs StableAdamW, and never holds the whole gradient, which clipping "
        "and a gradient scaler need. {inexact}",
    ),
    Cause(
        _obstacle_to_two_passes,
        "{needs} must see every gradient before any step, and two_pass=True cannot repeat a backward "
        "with {}. {inexact}",
    ),
    Cause(
        lambda c: c.needs_two_passes and not (c.options.two_pass or c.accumulates_in_moments),
        "{needs} must see every gradient before any step. {inexact}",
    ),
    Cause(
        lambda c: c.graph is not None and c.graph.reentrant,
        "reentrant activation checkpointing may deliver a shared weight's gradient in parts. Pass "
        "use_reentrant=False to checkpoint().",
    ),
)
CAUSES = _STOP_BOTH + _STOP_COMPRESSION + _STOP_RELEASE


def flags(context: StepContext) -> list[int]:
    """1 for each cause that applies. Ranks combine theirs, so that they decide alike."""
    return [int(bool(cause.applies(context))) for cause in CAUSES]


def decide(context: StepContext, flags: list[int]) -> Decision:
    """`flags` are those of all ranks."""
    found = [cause for flag, cause in zip(flags, CAUSES, strict=True) if flag]
    causes = [cause for cause in found if cause not in _STOP_COMPRESSION]
    if context.must_compress or (causes and context.may_compress):
        causes = [cause for cause in found if cause not in _STOP_RELEASE]
        if not causes:
            return Decision("compressed")
    if causes:
        return Decision("ordinary", explain(causes, context))
    # Shards are stepped with collectives, so no rank can wait and see by itself.
    graph = None if context.sharded else context.graph
    if graph is None or not context.observations.needs_watching(context.optimizer, graph):
        return Decision("released")
    return Decision("released", watches=True, has_room=may_hold_gradients(context))


def may_hold_gradients(context: StepContext) -> bool:
    """Whether a step can keep all its gradients without raising the run's peak of memory."""
    return (
        context.gradient_bytes <= SMALL
        or (context.accumulates and not context.frees_micro_batches)
        or context.observations.had_all_gradients
        or context.stepper.state_to_come() >= 1
    )


def inexact_remedy(context: StepContext) -> str:
    """How to save memory whatever the optimizer, the clipping, the scaling and the accumulation."""
    options = context.options
    if options.exact:
        other = "two_pass" if options.two_pass else "optimizer_accumulation" * options.optimizer_accumulation
        switch = "GradientRelease(exact=False)" + (f" in place of {other}" if other else "")
        return f"Use {switch}, which trains about as well, though not bit for bit."
    if options.compress is None:
        return "This run began under version 0.2.0. Pass compress=True to keep its gradients in 8 bits."
    if obstacle := context.obstacle_to_accumulating:
        return f"compress=False would accumulate in the optimizer's state, but {obstacle}."
    return "Leave out compress=False, to keep gradients in 8 bits until the step."


def explain(causes: Iterable[Cause], context: StepContext) -> tuple[str, ...]:
    clipping, scaler = "clipping by norm (gradient_clip_val)", "the gradient scaler of 16-mixed precision"
    words = {
        "inexact": inexact_remedy(context),
        "hooks": list(dict.fromkeys(map(str, context.checker.suspects(context.hooks)))) or "[...]",
        "needs": " and ".join([scaler] * context.scaled + [clipping] * context.clips_by_norm),
    }
    return tuple(
        each.message.format(each.applies(context) or "that of another rank", **words) for each in causes
    )
