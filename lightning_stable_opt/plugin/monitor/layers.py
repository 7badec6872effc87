"""Each layer's numbers, under names that every logger accepts."""

import math
import re
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import ABS, RATIO, SKIPPED, SQUARES
from lightning_stable_opt.optim.parameters import plain_name
from lightning_stable_opt.plugin.monitor.readings import Reading

_LONGEST = 150  # MLflow allows a whole key 250 characters


class Layers:
    def __init__(self, model: torch.nn.Module, depth: int | None) -> None:
        self._model = model
        self._depth = depth
        self._names: dict[int, str] = {}
        self._labels: dict[str, str] = {}

    def parameter_name(self, param: Tensor) -> str:
        if id(param) not in self._names:
            named = self._model.named_parameters()
            self._names = {id(each): plain_name(name) for name, each in named}
        return self._names.setdefault(id(param), "unnamed")

    def _label(self, param: Tensor) -> str:
        *modules, leaf = self.parameter_name(param).split(".")
        layer = ".".join(modules[: self._depth]) or leaf
        if layer not in self._labels:
            label = plain = re.sub(r"[^A-Za-z0-9_.-]", "_", layer)[-_LONGEST:]
            copies = 1
            while label in self._labels.values():
                copies += 1
                label = f"{plain}_{copies}"
            self._labels[layer] = label
        return self._labels[layer]

    def values(self, readings: Iterable[Reading]) -> dict[str, float]:
        """Norms over each layer's tensors, and their largest RMS or smallest trust ratio. This reads back."""
        sums: dict[str, list[float]] = {}
        values: dict[str, float] = {}
        for reading in readings:
            for param, row in zip(reading.gradients.params, reading.gradients.stats.tolist(), strict=True):
                total = sums.setdefault(self._label(param), [0.0, 0.0])
                total[0] += row[ABS]
                total[1] += row[SQUARES]
            if reading.update is None or reading.ratio is None:
                continue
            worst = max if reading.ratio == "rms" else min
            for param, row in zip(reading.update.params, reading.update.stats.tolist(), strict=True):
                if not row[SKIPPED] and not math.isnan(row[RATIO]):
                    key = f"{self._label(param)}/{reading.ratio}"
                    values[key] = worst(row[RATIO], values.get(key, row[RATIO]))
        for label, (absolute, squares) in sums.items():
            values[f"{label}/l1_norm"], values[f"{label}/l2_norm"] = absolute, math.sqrt(squares)
        return values
