"""What is kept of the micro-batches of one step, whose gradients go straight into the optimizer's state.

The norms of their sum cannot be known. A fixed sample of each tensor's elements is summed instead, and tells
how much the micro-batches cancel. That factor is applied to their exact norms.
"""

from collections import Counter
from functools import lru_cache

import torch
from torch import Tensor

from lightning_stable_opt.optim import shards
from lightning_stable_opt.torch_private import local_shard

_SAMPLE = 1024  # elements
_SPREAD = 2654435761  # a prime, so that its multiples visit every row and column


class Window:
    """Vectors have an entry for each of `params`."""

    def __init__(self, params: list[Tensor], like: Tensor) -> None:
        self.counts: Counter[int] = Counter()  # of each parameter's gradients so far, by its place
        self.own_sums = torch.zeros_like(like)
        self.non_finite = torch.zeros_like(like)  # how many of its gradients were
        self._params = params
        self._absolute, self._squares, self._norms = (torch.zeros_like(like) for _ in range(3))
        self._latest, self._sum = (
            like.new_zeros(len(params), _SAMPLE, dtype=torch.float32) for _ in range(2)
        )
        self._sampled = like.new_zeros(
            len(params), 2
        )  # the samples' Σ|g| and Σg², added over the micro-batches

    @torch.no_grad()
    def sample(self, place: int, grad: Tensor) -> None:
        grad = local_shard(shards.placed_like(grad, self._params[place]))
        positions = _positions(grad.numel(), grad.device)
        self._latest[place, : len(positions)] = grad.take(positions)

    def end_micro_batch(
        self, places: list[int], absolute: Tensor, squares: Tensor, unscale: Tensor | None
    ) -> None:
        self.counts.update(places)
        self.non_finite += ~squares.isfinite()
        self._absolute += absolute
        self._squares += squares
        self._norms += squares.sqrt()
        latest = self._latest if unscale is None else self._latest * unscale
        self._sum += latest
        self._sampled += _sums(latest)
        self._latest.zero_()

    def estimates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Σ|g| and Σg² of each accumulated gradient, and its coherence.

        That is its norm as a share of the sum of its parts' norms.
        """
        sums = torch.cat([_sums(self._sum), self._sampled], 1).to(self._norms)
        shards.add_up(self._params, sums)
        # A sample of zeros, as in a large embedding, stands for parts that do not meet.
        factors = (sums[:, :2] / sums[:, 2:]).nan_to_num(1, 1)
        squares = self._squares * factors[:, 1]
        return self._absolute * factors[:, 0], squares, squares.sqrt() / self._norms


def _sums(samples: Tensor) -> Tensor:
    return torch.stack([samples.abs().sum(1), samples.square().sum(1)], 1)


@lru_cache(maxsize=256)
def _positions(elements: int, device: torch.device) -> Tensor:
    return (torch.arange(min(elements, _SAMPLE), device=device) * _SPREAD % max(elements, 1)).sort().values
