"""The size of the weights, and of a logged step's update against them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_stable_opt.kernels.spec import SQUARES, UPDATE_SQUARES, WEIGHT_SQUARES
from lightning_stable_opt.optim import norms
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.plugin.monitor.readings import Reading


class Size(NamedTuple):
    """Sums of squares."""

    param: Tensor
    weight: float
    update: float | None  # None under an optimizer that does not report it


def sizes_of(optimizers: list[Optimizer], readings: Iterable[Reading]) -> list[Size]:
    """Of every trainable parameter. Call it on all ranks. This reads back."""
    sizes = {
        id(param): Size(param, row[WEIGHT_SQUARES], row[UPDATE_SQUARES])
        for reading in readings
        if reading.update is not None
        for param, row in zip(reading.update.params, reading.update.stats.tolist(), strict=True)
        if row[WEIGHT_SQUARES] or row[UPDATE_SQUARES]
    }
    for optimizer in optimizers:
        # Those that no step of ours has measured cost a read of their own.
        params = [
            p for p in parameters_in(optimizer) if p.requires_grad and id(p) not in sizes and not is_lazy(p)
        ]
        if params:
            update = 0.0 if isinstance(optimizer, FusedOptimizer) else None
            report = norms.measure(params, [param.detach() for param in params])
            for param, weight in zip(report.params, report.stats[:, SQUARES].tolist(), strict=True):
                sizes[id(param)] = Size(param, weight, update)
    return list(sizes.values())


def size_values(sizes: list[Size]) -> dict[str, float]:
    """Weights that are all zero, as some are at the start, have no ratio."""
    values = {"weight_norm": math.sqrt(sum(size.weight for size in sizes))}
    if weight := sum(size.weight for size in sizes if size.update is not None):
        values["update_ratio"] = math.sqrt(sum(size.update or 0 for size in sizes) / weight)
    return values
