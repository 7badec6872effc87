"""What happened since the last logged row. It all stays on the device."""

import math

import torch
from torch import Tensor
from torchmetrics import MaxMetric, Metric, MinMetric, SumMetric

from lightning_stable_opt.kernels.spec import CLIPPED, RATIO, SKIPPED
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin.monitor.readings import Reading


def ratios(stats: Tensor, otherwise: float) -> Tensor:
    """The RATIO column, with `otherwise` for tensors that were skipped or have no ratio."""
    column = stats[:, RATIO]
    return torch.where((stats[:, SKIPPED] == 0) & column.isfinite(), column, otherwise)


class Aggregates:
    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self._fed: set[str] = set()
        self._tensors = 0

    def add(self, l2_norms: list[Tensor], readings: list[Reading]) -> None:
        """Take in several steps at once, which costs little more than one."""
        if l2_norms:
            self._feed("l2_norm_max", MaxMetric, torch.stack(l2_norms).nan_to_num(math.inf, math.inf))
        for ratio in ("rms", "trust_ratio", None):
            if updates := [
                each.update for each in readings if each.update is not None and each.ratio == ratio
            ]:
                self._add_updates(ratio, Report.join(updates).stats)

    def _add_updates(self, ratio: str | None, stats: Tensor) -> None:
        self._tensors += len(stats)
        self._feed("skipped_tensors", SumMetric, stats[:, SKIPPED])
        self._feed("clipped_share", SumMetric, stats[:, CLIPPED])
        if ratio == "rms":
            self._feed("rms_max", MaxMetric, ratios(stats, 0.0))
        elif ratio == "trust_ratio":
            self._feed("trust_ratio_min", MinMetric, ratios(stats, math.inf))
            self._feed("trust_ratio_max", MaxMetric, ratios(stats, 0.0))

    def _feed(self, name: str, kind: type, value: Tensor) -> None:
        if name not in self._metrics:
            # Looking for NaN would wait for the device, and every rank has the same values already.
            self._metrics[name] = kind(nan_strategy="disable", sync_on_compute=False).to(value.device)
        metric = self._metrics[name]
        metric.update(value.to(metric.device, metric.dtype))
        self._fed.add(name)

    def values(self) -> dict[str, Tensor]:
        """One with no input since the last row, as when a scaler skips each step, is NaN or a count of 0."""
        values = {}
        for name, metric in self._metrics.items():
            idle = 0.0 if isinstance(metric, SumMetric) else math.nan
            values[name] = (
                metric.compute() if name in self._fed else torch.full((), idle, device=metric.device)
            )
        if "clipped_share" in values:
            values["clipped_share"] = values["clipped_share"] / max(self._tensors, 1)
        return values

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()
        self._fed.clear()
        self._tensors = 0
