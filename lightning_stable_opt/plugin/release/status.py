"""What the user is told about release: one message once a step has shown how things stand, and `status`."""

from dataclasses import dataclass, replace

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.backward.collectors import bundle_bytes, gradient_bytes
from lightning_stable_opt.optim.compressed import stored_bytes
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.decision import MOST, Decision, arrives_at_once, inexact_remedy
from lightning_stable_opt.plugin.strategies import DDPReplacement

_NOT_STARTED = "training has not started."


@dataclass(frozen=True)
class ReleaseStatus:
    """What `GradientRelease.status` holds. Bytes are those of this rank."""

    active: bool = False  # whether `mode` is not "ordinary"; before the first step, both are a forecast
    reason: str | None = _NOT_STARTED  # the first of `reasons`
    backend: str | None = None
    gradient_bytes: int = 0  # of all trainable parameters
    saved_bytes: int = 0  # an estimate of the gradient bytes that are no longer held
    peak_gradient_bytes: int = 0  # the most that were alive at once, outside the steps that were watched
    reasons: tuple[str, ...] = (_NOT_STARTED,)  # why not, or why nothing is saved; each with its remedy
    mode: str = "ordinary"  # of the latest step: "released", "compressed" or "ordinary"

    def __setstate__(self, saved: dict[str, object]) -> None:
        """Version 0.1.0 had no `reasons`, and version 0.2.0 no `mode`."""
        mode, reasons = "released" if saved["active"] else "ordinary", tuple(filter(None, [saved["reason"]]))
        vars(self).update({"mode": mode, "reasons": reasons} | saved)


class Reporter:
    def __init__(self, strict: bool) -> None:
        self.status = ReleaseStatus()
        self._strict = strict
        self._said: set[str] = set()
        self._estimated_for: tuple = ()
        self._estimate: tuple[int, tuple[str, ...]] = 0, ()

    def too_late(self, what: str, then: str = "from now on gradients are kept until the step") -> None:
        if self._strict:
            raise RuntimeError(f"{what} With strict=True that is an error.")
        if what not in self._said:
            self._said.add(what)
            warn(f"{what} This one step differs from an ordinary one; {then}.", on_any_rank=True)

    def defer(self, context: StepContext, causes: tuple[str, ...]) -> None:
        self.note(context, Decision("ordinary", causes))
        self.speak(context)

    def note(self, context: StepContext, decision: Decision, ddp: DDPReplacement | None = None) -> None:
        """Put a decision into `status`. Nothing is said yet."""
        mode, active = decision.mode, decision.mode != "ordinary"
        graph, total = context.graph, context.gradient_bytes  # with a graph, lazy modules have their sizes
        way = ddp.bucket_bytes if ddp else None, mode == "compressed"
        model = graph and graph.burst_bytes, list(map(id, context.trainable)), context.held
        facts = context.accumulates, context.obstacle_to_accumulating, model, way
        if facts != self._estimated_for:  # an estimate walks the whole model
            self._estimated_for, self._estimate = facts, _estimate(context, *way)
        at_once, obstacles = self._estimate
        saved = total - at_once + (total if ddp and ddp.had_second_copy else 0) if active else 0
        reasons = tuple(dict.fromkeys(decision.reasons + obstacles))
        backend = self.status.backend or context.stepper.backend_name()
        first, peak = next(iter(reasons), None), self.status.peak_gradient_bytes
        self.status = ReleaseStatus(active, first, backend, total, saved, peak, reasons, mode)
        self.saw(graph.burst_bytes if graph else 0)  # hooks meet these one by one, but they are made together

    def speak(self, context: StepContext) -> None:
        """Say how things stand, if that is news. Call this only once a step has shown it."""
        status = self.status
        if status.reasons:
            self._warn(inexact_remedy(context))
            return
        compresses = status.mode == "compressed"
        ways = ["gradients kept in 8 bits until the step"] if compresses else [*context.approximations]
        if compresses and status.peak_gradient_bytes > MOST * status.gradient_bytes:
            ways += [
                "but nearly all are whole at some point, so this lowers only a peak that activations set"
            ]
        if (how := f" With exact=False: {', '.join(ways)}." if ways else "") not in self._said:
            self._said.add(how)
            scope = " for marked backwards" if context.manual and not compresses else ""
            means = " back end" if context.stepper.reports_updates else "'s own step"
            saving = f"about {_human(status.saved_bytes)} of gradients are no longer held"
            inform(f"Gradient release is on{scope} ({status.backend}{means}): {saving}.{how}")

    def _warn(self, remedy: str) -> None:
        """Several reasons may share this `remedy`, which is spelt out once."""
        active, reasons = self.status.active, self.status.reasons
        listed = "".join(f"\n  {number}. {each}" for number, each in enumerate(reasons, 1))
        before, first, rest = (listed if len(reasons) > 1 else f" {reasons[0]}").partition(remedy)
        listed = before + first + rest.replace(remedy, "The same remedy helps.")
        if self._strict and not active:
            raise RuntimeError(f"Gradient release is not possible, and strict=True:{listed}")
        if not self._said.issuperset(reasons):
            self._said.update(reasons)
            outcome = (
                "on, but saves no memory on gradients" if active else "off, and the ordinary step is used"
            )
            warn(f"Gradient release is {outcome}:{listed}")

    def saw(self, live_bytes: int) -> None:
        peak, total = max(live_bytes, self.status.peak_gradient_bytes), self.status.gradient_bytes
        if self.status.mode == "compressed" and peak > MOST * total:
            # The estimate cannot know how many gradients the user's code or the optimizer decodes.
            self.status = replace(self.status, peak_gradient_bytes=peak, saved_bytes=max(total - peak, 0))
        elif peak > self.status.peak_gradient_bytes:
            self.status = replace(self.status, peak_gradient_bytes=peak)


def _human(size: int) -> str:
    unit = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size} bytes" if unit == 0 else f"{size / 1024**unit:.1f} {' KMG'[unit]}iB"


def _estimate(
    context: StepContext, bucket_bytes: int | None, compresses: bool
) -> tuple[int, tuple[str, ...]]:
    """The gradient bytes that are alive together, and why nothing is saved. Only DDP has `bucket_bytes`."""
    params, total = context.trainable, context.gradient_bytes
    obstacles = () if compresses and context.accumulates else tuple(filter(None, [arrives_at_once(context)]))
    if context.accumulates and not (context.frees_micro_batches or context.may_compress):
        persist = "with gradient accumulation, gradients must persist between micro-batches."
        obstacles = (f"{persist} {inexact_remedy(context)}", *obstacles)
    if obstacles or not params:
        return total, obstacles
    at_once = max(*map(gradient_bytes, params), context.unit_bytes)
    if context.graph is not None:
        at_once = max(at_once, context.graph.burst_bytes, context.graph.peak_bytes(context.ids, keeps=False))
    if bucket_bytes is not None:
        at_once = 3 * max(at_once, bucket_bytes)  # the largest bucket's size twice in flight, and one filling
    elif not context.sharded:
        at_once += bundle_bytes(params[0], total, total, len(params))  # which the largest may join
    if compresses:
        at_once += sum(map(stored_bytes, params))
    else:
        at_once += sum(gradient_bytes(param) for param in params if id(param) in context.held)
    return min(at_once, total), ()
