"""What the user is told about release: one message once a step has shown how things stand, and `status`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.backward.collectors import bundle_bytes, bytes_on, gradient_bytes
from lightning_stable_opt.optim import shards
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.decision import inexact_remedy
from lightning_stable_opt.plugin.release.observations import Observations, Problem
from lightning_stable_opt.plugin.strategies import DDPReplacement
from lightning_stable_opt.torch_private import fsdp_units

_MOST = 0.75  # where this share of the gradients arrives at once, the saving counts as lost
_NOT_STARTED = "training has not started."


@dataclass(frozen=True)
class ReleaseStatus:
    """What `GradientRelease.status` holds. Bytes are those of this rank."""

    active: bool = False  # whether the latest step was released; before the first, whether it is likely to be
    reason: str | None = _NOT_STARTED  # the first of `reasons`
    backend: str | None = None
    gradient_bytes: int = 0  # of all trainable parameters
    saved_bytes: int = 0  # an estimate of the gradient bytes that are no longer held
    peak_gradient_bytes: int = 0  # the most that were alive at once, outside the steps that were watched
    reasons: tuple[str, ...] = (_NOT_STARTED,)  # why not, or why nothing is saved; each with its remedy


class _Estimate(NamedTuple):
    total: int
    at_once: int  # gradient bytes that are alive together under release
    obstacles: tuple[str, ...]  # why nothing is saved, each with its remedy


class Reporter:
    def __init__(self, strict: bool, observations: Observations) -> None:
        self._strict, self._observations = strict, observations
        self.status = ReleaseStatus()
        self._said: set[str] = set()
        self._estimated_for: tuple = ()
        self._estimate = _Estimate(0, 0, ())

    def too_late(self, what: str, then: str = "from now on gradients are kept") -> None:
        if self._strict:
            raise RuntimeError(f"{what} With strict=True that is an error.")
        if what not in self._said:
            self._said.add(what)
            warn(f"{what} This one step differs from an ordinary one; {then}.", on_any_rank=True)

    def used_freed_gradient(self, place: str) -> None:
        self._observations.note(Problem.READS_LAST_GRADIENTS, place)
        if self._observations.note(Problem.GRADIENT_USE, place):
            self.too_late(f"Code in {place} reached for a gradient that gradient release had freed.")

    def defer(self, context: StepContext, causes: tuple[str, ...]) -> None:
        self.deferred(context, causes)
        self.speak(context)

    def deferred(self, context: StepContext, causes: tuple[str, ...]) -> None:
        total, _, obstacles = self._estimated(context, None)
        self._set(context, False, (*causes, *obstacles), total, 0)

    def released(self, context: StepContext, ddp: DDPReplacement | None) -> None:
        total, at_once, obstacles = self._estimated(context, None if ddp is None else ddp.bucket_bytes)
        saved = total - at_once + (total if ddp is not None and ddp.had_second_copy else 0)
        self._set(context, True, obstacles, total, saved)
        if context.graph is not None:
            self.saw(context.graph.burst_bytes)  # hooks meet these one by one, but they were made together

    def _estimated(self, context: StepContext, bucket_bytes: int | None) -> _Estimate:
        graph = context.graph  # lazy modules have their sizes once there is one
        facts = (
            context.accumulates,
            context.obstacle_to_accumulating,
            graph and graph.burst_bytes,
            list(map(id, context.trainable)),
            context.held,
            bucket_bytes,
        )
        if facts != self._estimated_for:  # an estimate walks the whole model
            self._estimated_for, self._estimate = facts, _estimate(context, bucket_bytes)
        return self._estimate

    def _set(
        self, context: StepContext, active: bool, reasons: tuple[str, ...], total: int, saved: int
    ) -> None:
        backend = self.status.backend or context.stepper.backend_name()
        peak = self.status.peak_gradient_bytes
        self.status = ReleaseStatus(active, next(iter(reasons), None), backend, total, saved, peak, reasons)

    def speak(self, context: StepContext) -> None:
        """Say how things stand, if that is news. Call this only once a step has shown it."""
        status = self.status
        reasons = status.reasons
        remedy = inexact_remedy(context)  # long, and often shared
        first = next((each for each in reasons if remedy in each), None)
        short = [
            each if each is first else each.replace(remedy, "Or use the remedy above.") for each in reasons
        ]
        listed = (
            "".join(f"\n  {n}. {each}" for n, each in enumerate(short, 1))
            if len(reasons) > 1
            else f" {status.reason}"
        )
        if not status.active and self._strict:
            raise RuntimeError(f"Gradient release is not possible, and strict=True:{listed}")
        if not self._said.issuperset(reasons):
            self._said.update(reasons)
            outcome = (
                "is on, but saves no memory on gradients"
                if status.active
                else "is off, and the ordinary step is used"
            )
            warn(f"Gradient release {outcome}:{listed}")
        elif not reasons and (mode := f"exact=False: {', '.join(context.approximations)}") not in self._said:
            self._said.add(mode)
            scope = " for marked backwards" if context.manual else ""
            means = (
                f"{status.backend} back end"
                if context.stepper.reports_updates
                else f"{status.backend}'s own step"
            )
            inform(
                f"Gradient release is on{scope} ({means}): about {_human(status.saved_bytes)} of gradients "
                f"are no longer held.{f' With {mode}.' if context.approximations else ''}"
            )

    def saw(self, live_bytes: int) -> None:
        if live_bytes > self.status.peak_gradient_bytes:
            self.status = replace(self.status, peak_gradient_bytes=live_bytes)

    def saw_gradients_on(self, params: list[Tensor]) -> None:
        self.saw(bytes_on(params))


def _human(size: int) -> str:
    unit = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size} bytes" if unit == 0 else f"{size / 1024**unit:.1f} {' KMG'[unit]}iB"


def _estimate(context: StepContext, bucket_bytes: int | None) -> _Estimate:
    """`bucket_bytes` is None unless gradients are averaged in buckets."""
    sizes = list(map(gradient_bytes, context.trainable))
    total, burst = sum(sizes), context.graph.burst_bytes if context.graph else 0
    units = [
        sum(gradient_bytes(param) for param in unit if param.requires_grad)
        for unit in fsdp_units(context.trainer.lightning_module)
    ]
    or_cut = "" if bucket_bytes is None else ", or lower DDPStrategy's bucket_cap_mb"
    obstacles = {
        "with gradient accumulation, gradients must persist between micro-batches. "
        f"{inexact_remedy(context)}": (context.accumulates and not context.frees_micro_batches),
        "torch.compile of the whole model delivers all gradients at once. "
        f"Compile each block instead{or_cut}.": burst > _MOST * total,
        "HSDP holds gradients until backward ends. Use FSDP2 on a 1-D mesh.": (
            units and any(map(_is_hybrid, context.params))
        ),
        "fully_shard on the root alone delivers all gradients at once. Apply it to each block as well.": (
            units and max(units) > _MOST * total
        ),
    }
    if any(obstacles.values()):
        return _Estimate(total, total, tuple(text for text, applies in obstacles.items() if applies))
    at_once = max([0, *sizes, *units, burst])
    if bucket_bytes is None and sizes and not units:
        at_once += bundle_bytes(context.trainable[0], total, total, len(sizes))  # which the largest may join
    if bucket_bytes is not None:
        at_once = 3 * max(at_once, bucket_bytes)  # the largest bucket's size twice in flight, and one filling
    at_once += sum(gradient_bytes(param) for param in context.trainable if id(param) in context.held)
    return _Estimate(total, min(at_once, total), ())


def _is_hybrid(param: Tensor) -> bool:
    return (
        shards.is_distributed(param)
        and param.device_mesh.ndim > 1
        and param.placements[0].is_replicate()
        and param.device_mesh.size(0) > 1
    )
