"""What the user is told about release: one line at the start, one warning a cause, and `status`."""

from dataclasses import dataclass, replace

from torch import Tensor

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.backward.collectors import gradient_bytes
from lightning_stable_opt.plugin.release import savings
from lightning_stable_opt.plugin.release.deferral import Situation
from lightning_stable_opt.plugin.strategies import Unwrapped


@dataclass(frozen=True)
class ReleaseStatus:
    """What `GradientRelease.status` holds. Bytes are those of this rank."""

    active: bool = False  # whether the latest step was released; before the first, whether it will be
    reason: str | None = "training has not started."  # why not, or why nothing is saved; and the remedy
    backend: str | None = None
    gradient_bytes: int = 0  # of all trainable parameters
    saved_bytes: int = 0  # an estimate
    peak_gradient_bytes: int = 0  # the most that were alive at once in this fit


class Reporter:
    def __init__(self) -> None:
        self.status = ReleaseStatus()
        self._said: set[str] = set()
        self._estimated_for: tuple = ()
        self._estimate = savings.Estimate(0, 0, None)

    def uses(self, backend: str) -> None:
        self.status = replace(self.status, backend=backend)

    def announce(self, manual: bool) -> None:
        if self.status.reason is None:  # else a warning has said it all
            scope = " for marked backwards" if manual else ""
            inform(
                f"Gradient release is on{scope} ({self.status.backend} back end), saving about "
                f"{_human(self.status.saved_bytes)}."
            )

    def deferred(self, situation: Situation, reason: str) -> None:
        total = sum(map(gradient_bytes, situation.trainable))
        self.status = replace(self.status, active=False, reason=reason, gradient_bytes=total, saved_bytes=0)
        if situation.options.strict:
            raise RuntimeError(f"Gradient release is not possible, and strict=True: {reason}")
        self._warn_once(f"Gradient release is off, and the ordinary step is used: {reason}")

    def released(self, situation: Situation, ddp: Unwrapped | None) -> None:
        burst = 0 if situation.graph is None else situation.graph.burst_bytes
        started = situation.graph is not None  # lazy modules have their sizes from then on
        facts = situation.accumulates, burst, list(map(id, situation.trainable)), started
        if facts != self._estimated_for:  # an estimate walks the whole model
            self._estimated_for, self._estimate = facts, savings.estimate(situation, ddp is not None)
        total, at_once, obstacle = self._estimate
        saved = total - at_once + (total if ddp is not None and ddp.had_second_copy else 0)
        self.status = replace(
            self.status, active=True, reason=obstacle, gradient_bytes=total, saved_bytes=saved
        )
        self.saw(burst)  # hooks meet these gradients one by one, but they were made together
        if obstacle is not None:
            self._warn_once(f"Gradient release is exact here, but saves no memory on gradients: {obstacle}")

    def saw(self, live_bytes: int) -> None:
        if live_bytes > self.status.peak_gradient_bytes:
            self.status = replace(self.status, peak_gradient_bytes=live_bytes)

    def saw_gradients_on(self, params: list[Tensor]) -> None:
        self.saw(sum(gradient_bytes(param) for param in params if param.grad is not None))

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


def _human(size: int) -> str:
    unit = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size} bytes" if unit == 0 else f"{size / 1024**unit:.1f} {' KMG'[unit]}iB"
