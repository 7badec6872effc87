"""The causes to leave a step's gradients to the ordinary `step()`. The user is told all that apply."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from lightning_stable_opt._messages import qualified_name
from lightning_stable_opt.backward.collectors import LATE_ARRIVAL, arrives_too_late, sparse_embedding
from lightning_stable_opt.plugin import strategies, user_hooks
from lightning_stable_opt.plugin.release.situation import Situation


class Cause(NamedTuple):
    applies: Callable[[Situation], object]  # true, or a text for the {} in `message`
    message: str  # the cause, then the remedy; {inexact} stands for the advice about exact=False


def _name(thing: object) -> str:
    return qualified_name(type(thing))


def _listed(hooks: Iterable[user_hooks.Hook]) -> str:
    return ", ".join(dict.fromkeys(map(str, hooks)))


def _wrapped(s: Situation) -> bool:
    return strategies.has_ddp_wrapper(s.trainer.strategy)


def _obstacle_to_two_passes(s: Situation) -> str:
    if not s.needs_two_passes or s.accumulates_in_moments:
        return ""
    obstacles = {
        "gradient accumulation": s.accumulates or (s.graph and any(p.grad is not None for p in s.params)),
        "manual optimization": s.manual,
        "torch.compile": s.graph and s.graph.compiled,
        "sharded parameters": s.sharded,
        "a backward method of the module's own": s.unvouched("backward"),
        "code that does not give the same gradients twice": s.findings.unrepeatable,
    }
    return " and ".join(name for name, applies in obstacles.items() if applies)


def _lacks_two_passes(s: Situation) -> bool:
    return s.needs_two_passes and not (
        s.options.two_pass or s.accumulates_in_moments or _obstacle_to_two_passes(s)
    )


UNMARKED = Cause(
    lambda s: s.manual and _wrapped(s) and "releasing" not in s.names_in_training_step(),
    "with manual optimization it cannot know which backward is a step's last. Mark that one: "
    "`with GradientRelease.releasing(optimizer): self.manual_backward(loss)`.",
)
STILL_WRAPPED = Cause(
    lambda s: False,  # given only where no other cause is left to explain it
    "DDP's wrapper is still in place, because another cause held at the start. Call fit again.",
)
CAUSES = (
    Cause(
        lambda s: s.stepper.obstacle and f"{_name(s.optimizer)} {s.stepper.obstacle}",
        "the optimizer needs all gradients at once: {}. Release works with StableAdamW, LARS and every class "
        "of torch.optim but LBFGS.",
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
        lambda s: _wrapped(s) and sparse_embedding(s.trainer.lightning_module, s.optimizer) is not None,
        "only DDP's wrapper can average sparse gradients. Build the embeddings with sparse=False.",
    ),
    Cause(
        lambda s: _wrapped(s) and "no_sync" in s.names_in_training_step(),
        "training_step calls no_sync() on DDP's wrapper. Use self.trainer.strategy.block_backward_sync().",
    ),
    Cause(lambda s: s.sharded and arrives_too_late(s.trainable), LATE_ARRIVAL),
    UNMARKED,
    Cause(
        lambda s: _listed(s.judge.suspects(s.hooks)),
        "code in {0} may use gradients, or act between backward and the step, when release has already moved "
        "the weights. If it does neither in this run, pass GradientRelease(harmless_hooks={hooks}). A later "
        "use of a gradient is still reported. GradNormMonitor logs the norms without such code.",
    ),
    Cause(
        lambda s: not (s.inside_step or s.manual) and _listed(s.unvouched("optimizer_step")),
        "{} calls the closure itself, and may then change or skip the step. Do your work before or after "
        "optimizer.step(closure=closure). To skip a step, return None from training_step.",
    ),
    Cause(
        lambda s: s.findings.gradient_use,
        "code in {} uses a gradient that release would have freed. Remove that code; GradNormMonitor logs "
        "the norms without it.",
    ),
    Cause(
        lambda s: s.findings.early_use,
        "{} between backward and the step, when release has already moved the weights. Do that before "
        "backward or after the step, as in on_train_batch_start or on_train_batch_end.",
    ),
    Cause(
        lambda s: s.findings.in_parts,
        "the gradient of {} arrives in several parts, or with create_graph=True. Call backward once, on "
        "the sum of the losses; under manual optimization, mark the last one.",
    ),
    Cause(
        lambda s: s.weights.overlap(),
        "two parameters share their memory, so stepping one would change the other's gradient. Tie them as "
        "one parameter (b.weight = a.weight), not through .data.",
    ),
    Cause(
        lambda s: s.accumulates_in_moments and not s.stepper.can_step_moments_only,
        "optimizer_accumulation=True needs StableAdamW, and this optimizer has no such rule. {inexact}",
    ),
    Cause(
        lambda s: s.accumulates_in_moments and (s.clip is not None or s.scaled),
        "optimizer_accumulation=True never holds the whole gradient, which clipping and a gradient scaler "
        "need. {inexact}",
    ),
    Cause(
        _obstacle_to_two_passes,
        "{needs} must see every gradient before any step, and two_pass=True cannot repeat a backward "
        "with {}. {inexact}",
    ),
    Cause(
        lambda s: s.scaled and _lacks_two_passes(s),
        "the gradient scaler of 16-mixed precision must see every gradient before any step. Use "
        'precision="bf16-mixed", or GradientRelease(two_pass=True), which costs a second backward. {inexact}',
    ),
    Cause(
        lambda s: s.clips_by_norm and _lacks_two_passes(s),
        "clipping by norm (gradient_clip_val) must see every gradient before any step. Use "
        "GradientRelease(two_pass=True), which is exact and costs a second backward. {inexact}",
    ),
    Cause(
        lambda s: s.graph is not None and s.graph.reentrant,
        "reentrant activation checkpointing may deliver a shared weight's gradient in parts. Pass "
        "use_reentrant=False to checkpoint().",
    ),
    STILL_WRAPPED,
)


def flags(situation: Situation) -> list[int]:
    """1 for each cause that applies. Ranks combine theirs, so that they decide alike."""
    return [int(bool(cause.applies(situation))) for cause in CAUSES]


def also(flags: list[int], cause: Cause) -> list[int]:
    return [int(flag or each is cause) for flag, each in zip(flags, CAUSES, strict=True)]


def explain(flags: list[int], situation: Situation) -> list[str]:
    needs = "clipping by norm" if situation.clips_by_norm else "the gradient scaler of 16-mixed precision"
    hooks = list(dict.fromkeys(map(str, situation.judge.suspects(situation.hooks)))) or "[...]"
    causes = [cause for flag, cause in zip(flags, CAUSES, strict=True) if flag]
    return [
        cause.message.format(
            cause.applies(situation) or "that of another rank",
            inexact=situation.inexact_remedy,
            hooks=hooks,
            needs=needs,
        )
        for cause in causes
    ]
