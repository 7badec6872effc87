"""The numbers that `per_layer` logs."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lightning_stable_opt.kernels.spec import ABS, RATIO, SKIPPED, SQUARES
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin.monitor.findings import Gradient
from lightning_stable_opt.plugin.monitor.layers import Layers, layer_of
from lightning_stable_opt.plugin.monitor.readings import Reading
from lightning_stable_opt.plugin.monitor.sizes import Size, size_values

_Rows = dict[str, list[list[float]]]


class LayerPeaks:
    """Each layer's largest norm since the last row. Most spikes fall between rows."""

    def __init__(self, layers: Layers, depth: int | None) -> None:
        self._layers, self._depth = layers, depth
        self._peaks: dict[str, float] = {}

    def add(self, gradients: list[Gradient]) -> None:
        by_step: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(self._layers.numbers)))
        seen = np.zeros(len(self._layers.numbers), dtype=bool)
        for each in gradients:
            if not each.are_skips:
                np.add.at(by_step[each.batch.step], each.layout.layers, each.values)
                seen[each.layout.layers] = True
        squares = np.array(list(by_step.values()))
        members: dict[str, list[int]] = defaultdict(list)
        for layer, number in self._layers.numbers.items():
            if seen[number]:
                members[self._layers.label(".".join(layer.split(".")[: self._depth]))].append(number)
        for label, numbers in members.items():
            peak = math.sqrt(squares[:, numbers].sum(1).max())
            self._peaks[label] = max(math.inf if math.isnan(peak) else peak, self._peaks.get(label, 0.0))

    def take(self) -> dict[str, float]:
        peaks, self._peaks = self._peaks, {}
        return {f"{label}/l2_norm_max": peak for label, peak in peaks.items()}


def layer_values(
    layers: Layers, depth: int | None, readings: list[Reading], sizes: list[Size]
) -> dict[str, float]:
    """Norms over each layer's tensors, and their largest RMS or smallest trust ratio. This reads back."""

    def labelled(report: Report) -> Iterator[tuple[str, list[float]]]:
        names = layers.layout(report.params).names
        labels = (layers.label(layer_of(name, depth)) for name in names)
        return zip(labels, report.stats.tolist(), strict=True)

    gradients: _Rows = defaultdict(list)
    values: dict[str, float] = {}
    for reading in readings:
        for label, row in labelled(reading.gradients):
            gradients[label].append(row)
        if reading.update is None or reading.ratio is None:
            continue
        worst = max if reading.ratio == "rms" else min
        for label, row in labelled(reading.update):
            if not row[SKIPPED] and not math.isnan(row[RATIO]):
                key = f"{label}/{reading.ratio}"
                values[key] = worst(row[RATIO], values.get(key, row[RATIO]))
    for label, rows in gradients.items():
        values[f"{label}/l1_norm"] = sum(row[ABS] for row in rows)
        values[f"{label}/l2_norm"] = math.sqrt(sum(row[SQUARES] for row in rows))
    weights: dict[str, list[Size]] = defaultdict(list)
    for size in sizes:
        weights[layers.label(layer_of(layers.name(size.param), depth))].append(size)
    for label, own in weights.items():
        values |= {f"{label}/{key}": value for key, value in size_values(own).items()}
    return values
