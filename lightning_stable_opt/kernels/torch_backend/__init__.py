"""The plain torch back end: it takes any tensor on any device, and is the statement of the mathematics.

An update rule's file holds `own_sum(scalars, values)` and `update(scalars, values, sums)`.
"""

import torch
from torch import Tensor

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.spec import COMPENSATION, OWN_SUM, WEIGHT_SQUARES, Backend, Batch, Clipping
from lightning_stable_opt.kernels.torch_backend.pieces import Result, Values, pieces


class TorchBackend(Backend):
    name = "torch"

    @torch.no_grad()
    def measure(self, batch: Batch) -> Tensor:
        device, algorithm = self.kind.device, self.kind.algorithm
        stats = torch.zeros(len(batch.seeds), spec.COLUMNS, dtype=spec.stats_dtype(device), device=device)
        for item, clipping, row in zip(batch.items, _clippings(batch), stats, strict=True):
            for piece in pieces(item, self.kind.slots, writes=False):
                values = Values(self, piece, clipping)
                grad, used = values.unclipped, values.grad
                if self.kind.keeps_sum:
                    grad = used = _pass_over_sum(values, adds="grad" in algorithm.measured)
                squares = grad.square().sum()
                used_squares = squares if used is grad else used.square().sum()
                row[:OWN_SUM] += torch.stack([grad.abs().sum(), squares, used_squares])
                if algorithm.updates:
                    row[OWN_SUM] += self.file_for(algorithm).own_sum(item.scalars, values)
        return stats

    @torch.no_grad()
    def apply(self, batch: Batch, stats: Tensor) -> None:
        algorithm = self.kind.algorithm
        for item, clipping, row in zip(batch.items, _clippings(batch), stats, strict=True):
            skips = bool(item.scalars[algorithm.fields.index("skip_nonfinite")])
            skip = ~(row[spec.USED_SQUARES] + row[OWN_SUM]).isfinite() & skips
            for piece in pieces(item, self.kind.slots, writes=True):
                values = Values(self, piece, clipping)
                result: Result = self.file_for(algorithm).update(item.scalars, values, row)
                values.store_all(result.state, skip)
                if batch.sizes:
                    row[WEIGHT_SQUARES:] += torch.where(skip, 0, _sizes(values, result.change))
                _move_weight(values, result.change, skip)
            row[spec.SUMS : WEIGHT_SQUARES] = torch.stack([result.ratio, result.clipped & ~skip, skip])


def _clippings(batch: Batch) -> list[Clipping | None]:
    if batch.factors is None:
        return [batch.clipping] * len(batch.seeds)
    # A number on the device multiplies as one on the host does.
    return [(batch.clipping or Clipping())._replace(factor=factor) for factor in batch.factors]


def _pass_over_sum(values: Values, adds: bool) -> Tensor:
    total = values["sum"] + values.grad if adds else values["sum"]
    if values.item.tensors["grad"].dtype is torch.float16:  # the norms must show that it will not fit
        total = torch.where(total.abs() > 65504, total * torch.inf, total)
    values.store("sum" if adds else "weight", total, skip=total.new_zeros((), dtype=torch.bool))
    return total


def _sizes(values: Values, change: Tensor) -> Tensor:
    weight = values["weight"]
    old = values[COMPENSATION.key] if COMPENSATION.key in values.slots else weight
    return torch.stack([weight.square().sum(), (old + change).sub_(old).square_().sum()])


def _move_weight(values: Values, change: Tensor, skip: Tensor) -> None:
    weight = values["weight"]
    if COMPENSATION.key not in values.slots:
        values.store("weight", weight + change, skip)
        return
    owed = values[COMPENSATION.key] + change
    target = values.item.tensors["weight"]
    nearest = (weight + owed).to(target.dtype)
    lost = (weight - nearest.to(weight.dtype)) + owed
    target.copy_(torch.where(skip, target, nearest))
    values.store(COMPENSATION.key, lost, skip)
