"""The warning that an update RMS has passed `spike_threshold`. Healthy runs do that too, so it comes once."""

import torch
from torch import Tensor

from lightning_stable_opt._messages import warn
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin.monitor.aggregates import ratios
from lightning_stable_opt.plugin.monitor.layers import Layers
from lightning_stable_opt.plugin.monitor.readings import Reading

_MOST_WAITING = 16  # groups of steps; where rows are logged seldom or never, this many are read anyway


class RmsWarning:
    def __init__(self, threshold: float | None, layers: Layers) -> None:
        self._threshold = threshold
        self._layers = layers
        self._waiting: list[tuple[list[tuple[int, list[str]]], Tensor]] = []

    def add(self, readings: list[Reading]) -> None:
        updates = [(each.step, each.update) for each in readings if each.update and each.ratio == "rms"]
        if updates and self._threshold is not None:
            names = [(step, self._layers.layout(update.params).names) for step, update in updates]
            self._waiting.append((names, ratios(Report.join([update for _, update in updates]).stats, 0.0)))
        if len(self._waiting) >= _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting or self._threshold is None:
            return
        values = torch.cat([rms.to(waiting[0][1].device) for _, rms in waiting]).tolist()
        if max(values) <= self._threshold:
            return
        remaining = iter(values)
        for step, names in (each for steps, _ in waiting for each in steps):
            value, name = max((next(remaining), name) for name in names)
            if value > self._threshold:
                warn(
                    f"The update RMS of {name!r} was {value:.2f} at step {step}, above the threshold of "
                    f"{self._threshold:g}. Alone, that is harmless. If the loss is unsteady too, lower the "
                    "learning rate or the second beta. This is said once; rms_max logs the rest."
                )
                self._threshold = None
                return
