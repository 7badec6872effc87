"""What the user is told about release: one message once a step has shown how things stand, and `status`."""

from dataclasses import dataclass, replace

from torch import Tensor

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.backward.collectors import gradient_bytes
from lightning_stable_opt.plugin.release import deferral, savings
from lightning_stable_opt.plugin.release.situation import Situation
from lightning_stable_opt.plugin.strategies import Unwrapped
from lightning_stable_opt.torch_private import gradient_of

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


class Reporter:
    def __init__(self) -> None:
        self.status = ReleaseStatus()
        self._said: set[str] = set()
        self._estimated_for: tuple = ()
        self._estimate = savings.Estimate(0, 0, ())

    def defer(self, situation: Situation, flags: list[int]) -> None:
        self.deferred(situation, deferral.explain(flags, situation))
        self.speak(situation)

    def deferred(self, situation: Situation, causes: list[str]) -> None:
        total, _, obstacles = self._estimated(situation, None)
        self._set(situation, False, (*causes, *obstacles), total, 0)

    def released(self, situation: Situation, ddp: Unwrapped | None) -> None:
        total, at_once, obstacles = self._estimated(situation, None if ddp is None else ddp.bucket_bytes)
        saved = total - at_once + (total if ddp is not None and ddp.had_second_copy else 0)
        self._set(situation, True, obstacles, total, saved)
        if situation.graph is not None:
            self.saw(situation.graph.burst_bytes)  # hooks meet these one by one, but they were made together

    def _estimated(self, situation: Situation, bucket_bytes: int | None) -> savings.Estimate:
        graph = situation.graph  # lazy modules have their sizes once there is one
        facts = (
            situation.accumulates,
            situation.obstacle_to_accumulating,
            graph and graph.burst_bytes,
            list(map(id, situation.trainable)),
            situation.held,
            bucket_bytes,
        )
        if facts != self._estimated_for:  # an estimate walks the whole model
            self._estimated_for, self._estimate = facts, savings.estimate(situation, bucket_bytes)
        return self._estimate

    def _set(
        self, situation: Situation, active: bool, reasons: tuple[str, ...], total: int, saved: int
    ) -> None:
        backend = self.status.backend or situation.stepper.backend_name()
        peak = self.status.peak_gradient_bytes
        self.status = ReleaseStatus(active, next(iter(reasons), None), backend, total, saved, peak, reasons)

    def speak(self, situation: Situation) -> None:
        """Say how things stand, if that is news. Call this only once a step has shown it."""
        status = self.status
        reasons = status.reasons
        remedy = situation.inexact_remedy  # long, and often shared
        first = next((each for each in reasons if remedy in each), None)
        short = [
            each if each is first else each.replace(remedy, "Or use the remedy above.") for each in reasons
        ]
        listed = (
            "".join(f"\n  {n}. {each}" for n, each in enumerate(short, 1))
            if len(reasons) > 1
            else f" {status.reason}"
        )
        if not status.active and situation.options.strict:
            raise RuntimeError(f"Gradient release is not possible, and strict=True:{listed}")
        if not self._said.issuperset(reasons):
            self._said.update(reasons)
            outcome = (
                "is on, but saves no memory on gradients"
                if status.active
                else "is off, and the ordinary step is used"
            )
            warn(f"Gradient release {outcome}:{listed}")
        elif (
            not reasons and (mode := f"exact=False: {', '.join(situation.approximations)}") not in self._said
        ):
            self._said.add(mode)
            scope = " for marked backwards" if situation.manual else ""
            means = (
                f"{status.backend} back end"
                if situation.stepper.reports_updates
                else f"{status.backend}'s own step"
            )
            inform(
                f"Gradient release is on{scope} ({means}): about {_human(status.saved_bytes)} of gradients "
                f"are no longer held.{f' With {mode}.' if situation.approximations else ''}"
            )

    def saw(self, live_bytes: int) -> None:
        if live_bytes > self.status.peak_gradient_bytes:
            self.status = replace(self.status, peak_gradient_bytes=live_bytes)

    def saw_gradients_on(self, params: list[Tensor]) -> None:
        self.saw(sum(gradient_bytes(param) for param in params if gradient_of(param) is not None))


def _human(size: int) -> str:
    unit = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size} bytes" if unit == 0 else f"{size / 1024**unit:.1f} {' KMG'[unit]}iB"
