"""Clipping by norm in one pass: each tensor gets a share of the squared limit.

The shares add up to at most 1, so the clipped norm never exceeds the limit. They follow each tensor's share
of the unclipped squared norm. Where all gradients grow together, this is therefore clipping by norm.
"""

import torch
from torch import Tensor

_RATE = 0.1  # at which a share follows, after its first ten gradients
# This much of the squared limit is dealt out by size alone. A tensor that has had only tiny gradients, as
# LoRA's first matrix or an idle expert, can then still take a step.
_FIXED = 0.05


class Shares:
    """Every tensor here is a vector with an entry for each parameter."""

    def __init__(self, sizes: Tensor) -> None:
        self.learned = sizes / sizes.sum().clamp_min(1)
        self.counts = torch.zeros_like(sizes)
        self._sizes = sizes

    def limits(self, limit: float, trainable: Tensor, reached: Tensor) -> Tensor:
        """The largest norm for each. Parameters that are not `reached` lend their shares to the rest."""
        fixed = (_normalised(self._sizes * trainable) + _normalised(trainable)) / 2
        return limit * (_FIXED * fixed + (1 - _FIXED) * _normalised(self.learned * reached)).sqrt()

    def follow(self, squares: Tensor, present: Tensor) -> None:
        """Tensors without a gradient keep their shares, and so do all if any gradient is not finite."""
        total = squares.sum()
        moves = (present > 0) & total.isfinite() & (total > 0)
        self.counts += moves
        target = squares / total * (self.learned * present).sum()
        moved = self.learned.lerp(target, (1 / self.counts).clamp_min(_RATE))
        self.learned = _normalised(torch.where(moves, moved, self.learned))


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum().clamp_min(torch.finfo(weights.dtype).tiny)
