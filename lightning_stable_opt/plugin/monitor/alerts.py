"""Warnings of RMS spikes and non-finite gradients, which name the layer and the step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels.spec import SKIPPED, SQUARES
from lightning_stable_opt.plugin.monitor.aggregates import ratios
from lightning_stable_opt.plugin.monitor.readings import Reading

_QUIET_STEPS = 200  # after a warning, before the next of its kind
_MOST_WAITING = 2000  # where rows are logged seldom or never, this many findings are read anyway
_SPIKE = (
    "The update RMS of {name!r} was {value:.2f} at step {step}, above the threshold of {threshold:g}. A loss "
    "spike often follows; if these recur, lower the learning rate or the second beta."
)
_NON_FINITE = "The gradient of {name!r} was NaN or infinite at step {step}. Check the loss and the data."


class _Finding(NamedTuple):
    """A step's worst tensor by one measure, not yet read back."""

    message: str
    threshold: float
    step: int
    params: list[Tensor]
    value: Tensor
    row: Tensor


class Alerts:
    def __init__(self, spike_threshold: float | None, name: Callable[[Tensor], str]) -> None:
        self._spike_threshold = spike_threshold
        self._name = name
        self._waiting: list[_Finding] = []
        self._warned_at: dict[str, float] = {}
        self._passed_over: dict[str, int] = {}

    def add(self, reading: Reading) -> None:
        step, (params, stats) = reading.step, reading.gradients
        if params and not reading.scaled:
            bad = (~stats[:, SQUARES].isfinite()).to(stats.dtype)
            self._waiting.append(_Finding(_NON_FINITE, 0, step, params, *bad.max(0)))
        if reading.update is not None and (reading.update is not reading.gradients or reading.scaled):
            # A gradient can also go bad after it was measured, in a hook of the user's.
            params, stats = reading.update
            self._waiting.append(_Finding(_NON_FINITE, 0, step, params, *stats[:, SKIPPED].max(0)))
        if reading.update is not None and reading.ratio == "rms" and self._spike_threshold is not None:
            worst = ratios(reading.update.stats, 0.0).max(0)
            self._waiting.append(_Finding(_SPIKE, self._spike_threshold, step, reading.update.params, *worst))
        if len(self._waiting) >= _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        """Read the findings back, in one transfer, and warn."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        device = waiting[0].value.device
        values = torch.stack([finding.value.to(device) for finding in waiting]).tolist()
        events = set()
        for finding, value in zip(waiting, values, strict=True):
            if value > finding.threshold and (finding.message, finding.step) not in events:
                events.add((finding.message, finding.step))
                self._warn(finding, value)

    def _warn(self, finding: _Finding, value: float) -> None:
        kind = finding.message
        if finding.step < self._warned_at.get(kind, -math.inf) + _QUIET_STEPS:
            self._passed_over[kind] = self._passed_over.get(kind, 0) + 1
            return
        self._warned_at[kind] = finding.step
        name = self._name(finding.params[int(finding.row)])
        text = kind.format(name=name, value=value, step=finding.step, threshold=finding.threshold)
        more = self._passed_over.pop(kind, 0)
        warn(f"{text} It happened on {more} more steps since the last warning." if more else text)
