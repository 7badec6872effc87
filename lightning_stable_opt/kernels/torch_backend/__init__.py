"""The plain torch back end: it takes any tensor on any device."""

import torch
from torch import Tensor

from lightning_stable_opt.kernels import formulas, spec
from lightning_stable_opt.kernels.spec import OWN_SUM, WEIGHT_SQUARES, Backend, Batch, Clipping
from lightning_stable_opt.kernels.torch_backend.pieces import Piece, pieces


class TorchBackend(Backend):
    name = "torch"

    @torch.no_grad()
    def measure(self, batch: Batch) -> Tensor:
        device, algorithm = self.kind.device, self.kind.algorithm
        stats = torch.zeros(len(batch.seeds), spec.COLUMNS, dtype=spec.stats_dtype(device), device=device)
        for item, clipping, row in zip(batch.items, _clippings(batch), stats, strict=True):
            for piece in pieces(item, self.kind.slots, writes=False):
                x = Piece(piece, self.kind.tensors)
                if self.kind.keeps_sum:
                    grad = used = formulas.pass_over_sum(algorithm, x)
                    x.flush()
                else:
                    grad, used = _gradient(x, clipping)
                squares = grad.square().sum()
                used_squares = squares if used is grad else used.square().sum()
                row[:OWN_SUM] += torch.stack([grad.abs().sum(), squares, used_squares])
                if algorithm.updates:
                    row[OWN_SUM] += algorithm.own_sum(item.scalars, x, used).sum()
        return stats

    @torch.no_grad()
    def apply(self, batch: Batch, stats: Tensor) -> None:
        algorithm, dtype = self.kind.algorithm, torch.promote_types(self.kind.weight_dtype, torch.float32)
        for item, clipping, row in zip(batch.items, _clippings(batch), stats, strict=True):
            s, squares, own = item.scalars, row[spec.USED_SQUARES], row[OWN_SUM]
            *factors, ratio, clipped, skip = formulas.decide(algorithm, s, squares, own, max(item.total, 1))
            factors = [each.to(dtype) if isinstance(each, Tensor) else each for each in factors]
            for piece in pieces(item, self.kind.slots, writes=True):
                x = Piece(piece, self.kind.tensors, skip)
                w = x["weight"]
                change = algorithm.update(s, x, _gradient(x, clipping)[1], w, *factors)
                x.flush()  # before the weight, so that fewer temporaries are held at once
                if sizes := formulas.move_weight(x, w, change, batch.sizes):
                    row[WEIGHT_SQUARES:] += torch.where(skip, 0, torch.stack(sizes))
                x.flush()
            row[spec.SUMS : WEIGHT_SQUARES] = torch.stack([ratio, clipped, skip])


def _clippings(batch: Batch) -> list[Clipping | None]:
    if batch.factors is None:
        return [batch.clipping] * len(batch.seeds)
    # A number on the device multiplies as one on the host does.
    return [(batch.clipping or Clipping())._replace(factor=factor) for factor in batch.factors]


def _gradient(x: Piece, clipping: Clipping | None) -> tuple[Tensor, Tensor]:
    """The unscaled gradient, before and after clipping."""
    grad = x["grad"]
    if clipping is None:
        return grad, grad
    grad, used = formulas.clip(clipping, grad)
    return grad, used.to(x.read("grad").dtype).to(x.dtype)
