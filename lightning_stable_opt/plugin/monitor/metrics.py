"""The numbers that the monitor logs, as functions of the record's rows."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.norms import measure
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin.monitor.steps import Layers, Reading, Row, layer_of

_LONGEST_LABEL = 150  # MLflow allows a whole key 250 characters
# Each weight's sum of squares, and its update's; None under an optimizer that does not report that.
Sizes = dict[Tensor, tuple[float, float | None]]


def norms(row: Row, optimizers: list[Optimizer], unstepped: float) -> dict[str, Tensor | float]:
    """`unstepped` is the norm of a step that the gradient scaler left out."""
    latest = {each.optimizer: each.gradients for each in row.readings}
    pairs = {"": (unstepped, unstepped) if row.unstepped else Report.join(list(latest.values())).norms()}
    for number, each in enumerate(optimizers if len(optimizers) > 1 else ()):
        if each in row.unstepped or number in latest:
            pair = (unstepped, unstepped) if each in row.unstepped else latest[number].norms()
            pairs[f"optimizer_{number}/"] = pair
    return {f"{owner}l{order}_norm": pair[order - 1] for owner, pair in pairs.items() for order in (1, 2)}


def ratios(stats: Tensor, otherwise: float) -> Tensor:
    """The RATIO column, with `otherwise` for tensors that were skipped or have no ratio."""
    column = stats[:, spec.RATIO]
    return torch.where((stats[:, spec.SKIPPED] == 0) & column.isfinite(), column, otherwise)


class Totals:
    """Extremes and counts over several steps. Nothing here waits for a device."""

    def __init__(self) -> None:
        self._values: dict[str, Tensor | float] = {}
        self._updates = 0

    def add(self, rows: list[Row]) -> "Totals":
        gradients = []
        for readings in (row.readings for row in rows if row.readings):
            # A batch's optimizers make one gradient together. Earlier readings matter if one stepped twice.
            latest = {each.optimizer: each.gradients for each in readings}
            gradients += [Report.join(list(latest.values())), *(each.gradients for each in readings[:-1])]
        if gradients:
            squares = torch.stack([each.stats[:, spec.SQUARES].sum() for each in gradients])
            self._fold("l2_norm_max", torch.maximum, squares.max().sqrt().nan_to_num(math.inf, math.inf))
        for ratio in ("rms", "trust_ratio", None):
            if updates := [r.update for row in rows for r in row.readings if r.update and r.ratio == ratio]:
                stats = Report.join(updates).stats
                self._updates += len(stats)
                self._fold("skipped_tensors", torch.add, stats[:, spec.SKIPPED].sum())
                self._fold("clipped_share", torch.add, stats[:, spec.CLIPPED].sum())
                if ratio is not None:
                    self._fold(f"{ratio}_max", torch.maximum, ratios(stats, 0.0).max())
                if ratio == "trust_ratio":
                    self._fold("trust_ratio_min", torch.minimum, ratios(stats, math.inf).min())
        return self

    def _fold(self, name: str, combine: Callable[[Tensor, Tensor], Tensor], value: Tensor) -> None:
        earlier = self._values.get(name)
        self._values[name] = (combine(earlier, value) if isinstance(earlier, Tensor) else value).float()

    def take(self, spikes: int) -> dict[str, Tensor | float]:
        """Start anew. If no step follows, as when a scaler skips them all, extremes are NaN and counts 0."""
        values = self._values | {"spikes": spikes}
        if self._updates:
            values["clipped_share"] /= self._updates
        self._values = {name: math.nan if name.endswith(("_max", "_min")) else 0 for name in self._values}
        self._updates = 0
        return values


def _rows(report: Report | None) -> Iterable[tuple[Tensor, list[float]]]:
    return zip(report.params, report.stats.tolist(), strict=True) if report else ()


def sizes_of(optimizers: list[Optimizer], readings: list[Reading]) -> Sizes:
    """Of every trainable parameter. Call it on all ranks. This waits for the device."""
    rows = (each for reading in readings for each in _rows(reading.update))
    sizes: Sizes = {param: (row[spec.WEIGHT_SQUARES], row[spec.UPDATE_SQUARES]) for param, row in rows}
    for optimizer in optimizers:
        # Those that no step of ours has measured cost a read of their own.
        trainable = (each for each in parameters_in(optimizer) if each.requires_grad and not is_lazy(each))
        if params := [param for param in trainable if not any(sizes.get(param, ()))]:
            update = 0.0 if isinstance(optimizer, FusedOptimizer) else None
            weights = measure(params, [param.detach() for param in params])
            sizes |= {param: (row[spec.SQUARES], update) for param, row in _rows(weights)}
    return sizes


def size_values(sizes: Collection[tuple[float, float | None]]) -> dict[str, float]:
    """Weights that are all zero, as some are at the start, have no ratio."""
    values = {"weight_norm": math.sqrt(sum(weight for weight, _ in sizes))}
    if reported := sum(weight for weight, update in sizes if update is not None):
        values["update_ratio"] = math.sqrt(sum(update or 0 for _, update in sizes) / reported)
    return values


class LayerMetrics:
    """The numbers that `per_layer` logs."""

    def __init__(self, layers: Layers, per_layer: bool | int) -> None:
        self._layers, self._depth = layers, None if per_layer is True else per_layer
        self._labels: dict[str, str] = {}
        self._peaks: dict[str, float] = {}

    def labels(self) -> dict[str, str]:
        """The label that each layer is logged under, in the model's order."""
        return {layer: self._label(layer) for layer in map(layer_of, self._layers.parameters)}

    def _label(self, layer: str) -> str:
        """A name that every logger accepts, and that no other layer has."""
        if (layer := ".".join(layer.split(".")[: self._depth])) not in self._labels:
            label = plain = re.sub(r"[^A-Za-z0-9_.-]", "_", layer)[-_LONGEST_LABEL:]
            copies = 1
            while label in self._labels.values():
                copies += 1
                label = f"{plain}_{copies}"
            self._labels[layer] = label
        return self._labels[layer]

    def _key(self, param: Tensor) -> str:
        return f"layers/{self._label(layer_of(self._layers.name(param)))}"

    def add_peaks(self, rows: list[Row]) -> None:
        """Each layer's largest norm since the last logged step. Most spikes fall between those."""
        steps = [Report.join([each.gradients for each in row.readings]) for row in rows if row.readings]
        seen = {number for each in steps for number in self._layers.of(each.params).tolist()}
        squares, columns = np.array([self._layers.norms(each) for each in steps]) ** 2, defaultdict(list)
        for layer, number in self._layers.numbers.items():
            if number in seen:
                columns[f"layers/{self._label(layer)}/l2_norm_max"].append(number)
        for key, numbers in columns.items():
            peak = math.sqrt(squares[:, numbers].sum(1).max())
            self._peaks[key] = max(math.inf if math.isnan(peak) else peak, self._peaks.get(key, 0.0))

    def take(self, readings: list[Reading], sizes: Sizes) -> dict[str, float]:
        """The peaks, which start anew, and each layer's norms and largest RMS or smallest trust ratio."""
        values, self._peaks = defaultdict(float, self._peaks), {}
        for _, gradients, update, ratio, _ in readings:
            for param, row in _rows(gradients):
                layer = self._key(param)
                values[f"{layer}/l1_norm"] += row[spec.ABS]
                values[f"{layer}/l2_norm"] = math.sqrt(values[f"{layer}/l2_norm"] ** 2 + row[spec.SQUARES])
            for param, row in _rows(update if ratio else None):
                if not row[spec.SKIPPED] and not math.isnan(row[spec.RATIO]):
                    key, worst = f"{self._key(param)}/{ratio}", max if ratio == "rms" else min
                    values[key] = worst(row[spec.RATIO], values.get(key, row[spec.RATIO]))
        by_layer = defaultdict(list)
        for param, size in sizes.items():
            by_layer[self._key(param)].append(size)
        for layer, own in by_layer.items():
            values |= {f"{layer}/{name}": value for name, value in size_values(own).items()}
        return values
