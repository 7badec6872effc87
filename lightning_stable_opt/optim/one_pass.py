"""What `exact=False` adds to an optimizer's updates: clipping, unscaling and accumulation, tensor by tensor.

All numbers stay on the device, in vectors with an entry for each parameter.
"""

import math
from array import array
from collections import Counter
from collections.abc import Container, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.spec import ABS, OWN_SUM, SKIPPED, SQUARES, Algorithm, Clipping, MicroBatch
from lightning_stable_opt.optim import norms, shards
from lightning_stable_opt.optim.report import Report, indices
from lightning_stable_opt.optim.update import Policy, Update
from lightning_stable_opt.torch_private import local_shard

_ENOUGH = 8  # micro-batches, to tell how often they are clipped
_RATE = 0.1  # at which a share follows, after its first ten gradients
# This much of the squared limit is dealt out by size alone. A tensor that has had only tiny gradients, as
# LoRA's first matrix or an idle expert, can then still take a step.
_FIXED = 0.05
_SAMPLE = 1024  # elements
_SPREAD = 2654435761  # a prime, so that its multiples visit every row and column


class OnePass(Policy):
    """It lasts for a fit. Each backward goes from `begin` through `measure` to `end_backward`."""

    def __init__(self, params: list[Tensor], backend: str = "auto") -> None:
        # Nothing else keeps an overflow or a bad micro-batch out of the moments.
        super().__init__(skips_nonfinite=True)
        self.params = params
        self.window: Window | None = None
        self._backend = backend
        self._device = params[0].device
        self._places = {id(param): place for place, param in enumerate(params)}
        self._zeros = torch.zeros(len(params), dtype=spec.stats_dtype(self._device), device=self._device)
        self._shares = Shares(self._zeros.new_tensor([param.numel() for param in params]))
        # See `Window.estimates`. 1 gives the smallest step.
        self._coherence = self._zeros + 1
        # Rounding a clipped gradient to its dtype must not lift it over its limit.
        self._margins = self._zeros.new_tensor(
            [1 - 2 * torch.finfo(p.dtype).eps - 1e-6 if p.is_floating_point() else 1 for p in params]
        )
        self._limits: Tensor | None = None
        self._limits_on_cpu: list[float] = []
        self._unscale: Tensor | None = None
        self._last, self._size = True, 1
        self._measured: list[Report] = []
        self._without_gradient: set[int] = set()
        self._micro_batches, self._clipped = 0, self._zeros.sum()  # under clipping by norm
        self._limit = math.inf  # of one micro-batch
        self.overflowed = self._zeros.sum() > 0  # whether a gradient of this step was not finite

    def clips_most_micro_batches(self) -> bool:
        """This waits for the device."""
        return self._micro_batches >= _ENOUGH and bool(self._clipped > self._micro_batches / 2)

    def state(self) -> list[list[float]]:
        """Three numbers for each parameter. This waits for the device."""
        return torch.stack([self._shares.learned, self._shares.counts, self._coherence], 1).tolist()

    def load(self, rows: Sequence[Sequence[float] | None]) -> None:
        """A parameter without a row keeps what it has."""
        merged = self._zeros.new_tensor([row or own for row, own in zip(rows, self.state(), strict=True)])
        self._shares.learned, self._shares.counts, self._coherence = merged.T.contiguous()

    def begin(
        self,
        limit: float | None,
        reached: Container[int],
        unscale: Tensor | None,
        last: bool,
        size: int,
        by_value: Clipping | None = None,
    ) -> None:
        """`size` counts this step's micro-batches. `reached` holds the ids of those that get a gradient."""
        if self.window is None:
            self.overflowed = torch.zeros_like(self.overflowed)
            self.window = None if last else Window(self.params, self._zeros)
        self._last, self._size, self._unscale, self._measured = last, size, unscale, []
        self._without_gradient, self._limits, self.clipping = set(), None, by_value
        if limit is not None:
            self._limit = limit / size
            trainable = [param for param in self.params if param.requires_grad]
            expected = self._mask([param for param in trainable if id(param) in reached])
            # Micro-batches of limit / size cannot add up to more than the limit.
            self._limits = self._shares.limits(limit / size, self._mask(trainable), expected) * self._margins
            if unscale is not None:
                self._limits = self._limits / unscale
            self._limits_on_cpu = self._limits.tolist() if self._limits.is_cpu else []

    def measure(self, params: list[Tensor], grads: list[Tensor]) -> tuple[Report, Tensor | None]:
        report = norms.measure(params, grads, self._backend).in_order_of(params)
        report.mark_above(self.norm_limits, self._unscale)
        self._measured.append(report)
        if self.window is not None:
            for param, grad in zip(params, grads, strict=True):
                self.window.sample(self._places[id(param)], grad)
        if self._limits is None and self._unscale is None and self.window is None and not self.norm_limits:
            return report, None
        # A bad micro-batch counts as zero, so that the others still count. A bad whole step is skipped.
        if_bad = math.nan if self.window is None else -1.0
        if report.stats.is_cpu and self._device.type == "cpu":
            factors = self._factors_on_cpu(params, report.stats, if_bad)
        else:
            squares = report.stats[:, SQUARES]
            factors = torch.ones_like(squares)
            if self._limits is not None:
                factors = (self._limits[self._at(params)].to(squares.device) / squares.sqrt()).clamp_max_(1)
            factors = torch.where(report.usable(), factors, if_bad)
        return report, factors if self._unscale is None else factors.mul_(self._unscale)

    def _factors_on_cpu(self, params: list[Tensor], stats: Tensor, if_bad: float) -> Tensor:
        """Between two matrix products, each of torch's operators would cost tens of microseconds."""
        factors = array("d")
        for param, row in zip(params, stats.tolist(), strict=True):
            limit = math.inf if self._limits is None else self._limits_on_cpu[self._places[id(param)]]
            norm = math.sqrt(row[SQUARES] + row[OWN_SUM])
            factors.append((1.0 if norm <= limit else limit / norm) if math.isfinite(norm) else if_bad)
        return torch.frombuffer(factors, dtype=torch.float64)

    def micro_batch(self, param: Tensor) -> MicroBatch | None:
        if self.window is None:
            return None
        earlier = self.window.counts[self._places[id(param)]]
        return MicroBatch(earlier, self._last, self._size, id(param) not in self._without_gradient)

    @property
    def adjusts_sums(self) -> bool:
        return self.window is not None

    def adjust_sums(self, algorithm: Algorithm, report: Report) -> None:
        """Turn a micro-batch's sums into those that stand for the whole step."""
        assert self.window is not None
        at, stats = self._at(report.params), report.stats
        earlier = self.window.own_sums[at].clone()
        self.window.own_sums[at] = earlier + stats[:, OWN_SUM].nan_to_num(0, 0).to(earlier.device)
        algorithm.adjust_sums(stats, earlier.to(stats.device), self._coherence[at].to(stats.device))

    def end_backward(self, update: Update) -> None:
        if self.window is not None and self._last:  # what only earlier micro-batches reached must still move
            arrived = {id(param) for report in self._measured for param in report.params}
            for param in (self.params[place] for place in sorted(self.window.counts)):
                if id(param) not in arrived:
                    self._without_gradient.add(id(param))
                    update.step([param], [torch.zeros_like(param)])
        update.revise(self._end)

    @torch.no_grad()
    def _end(self, report: Report) -> None:
        """This puts the unscaled norms of the whole step into the update's `report`."""
        measured, self._measured = Report.join(self._measured), []
        at = indices(self._places_of(measured.params), self._device)
        absolute, squares, marks = (
            self._zeros.index_copy(0, at, measured.stats[:, column].to(self._zeros))
            for column in (ABS, SQUARES, OWN_SUM)  # the last is 0, or NaN for a norm above its limit
        )
        if self._unscale is not None:
            absolute, squares = absolute * self._unscale, squares * self._unscale.to(squares).square()
        self.overflowed = self.overflowed | ~squares.sum().isfinite()
        present = [param for param in measured.params if id(param) not in self._without_gradient]
        if self._limits is not None and self._size > 1:
            self._micro_batches += 1
            self._clipped += (squares + marks).sum() > self._limit**2
        if self._limits is not None:
            self._shares.follow(squares + marks, self._mask(present))
        if self.window is not None:
            self.window.end_micro_batch(self._places_of(present), absolute, squares, marks, self._unscale)
            if not self._last:
                return
            absolute, squares, coherence = self.window.estimates()
            if report.params:
                report.stats[:, SKIPPED] += self.window.non_finite[self._at(report.params)].to(report.stats)
            # Independent micro-batches give 1/√size. Less is chance, and would make the next step too large.
            self._coherence = torch.where(
                coherence.isfinite(), coherence.clamp(self._size**-0.5, 1), self._coherence
            )
            self.window = None
        if report.params:
            rows = self._at(report.params)
            report.stats[:, ABS], report.stats[:, SQUARES] = absolute[rows], squares[rows]

    def _at(self, params: list[Tensor]) -> Tensor | slice:
        if len(params) == 1:
            return slice(place := self._places[id(params[0])], place + 1)
        return indices(self._places_of(params), self._device)

    def _mask(self, params: list[Tensor]) -> Tensor:
        return self._zeros.index_fill(0, indices(tuple(sorted(self._places_of(params))), self._device), 1)

    def _places_of(self, params: list[Tensor]) -> tuple[int, ...]:
        return tuple(self._places[id(param)] for param in params)


class Shares:
    """Clipping by norm in one pass: each tensor gets a share of the squared limit.

    The shares add up to at most 1, so the clipped norm never exceeds the limit. They follow each tensor's
    share of the unclipped squared norm. Where all gradients grow together, this is clipping by norm.
    """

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


class Window:
    """What is kept of the micro-batches of one step, whose gradients go straight into the state.

    The norms of their sum cannot be known. A fixed sample of each tensor's elements is summed instead, and
    tells how much the micro-batches cancel. That factor is applied to their exact norms.
    """

    def __init__(self, params: list[Tensor], like: Tensor) -> None:
        self.counts: Counter[int] = Counter()  # of each parameter's gradients so far, by its place
        self.own_sums = torch.zeros_like(like)
        self.non_finite = torch.zeros_like(like)  # how many of its gradients were
        self._params = params
        self._absolute, self._squares, self._norms = (torch.zeros_like(like) for _ in range(3))
        self._latest = like.new_zeros(len(params), _SAMPLE, dtype=torch.float32)
        self._sum = torch.zeros_like(self._latest)
        self._sampled = like.new_zeros(len(params), 2)  # the samples' Σ|g| and Σg² so far

    @torch.no_grad()
    def sample(self, place: int, grad: Tensor) -> None:
        grad = local_shard(shards.placed_like(grad, self._params[place]))
        positions = _positions(grad.numel(), grad.device)
        self._latest[place, : len(positions)] = grad.take(positions)

    def end_micro_batch(
        self, places: Sequence[int], absolute: Tensor, squares: Tensor, marks: Tensor, unscale: Tensor | None
    ) -> None:
        self.counts.update(places)
        self.non_finite += ~(squares + marks).isfinite()
        self._absolute += absolute
        self._squares += squares
        self._norms += squares.sqrt() + marks
        latest = self._latest if unscale is None else self._latest * unscale
        self._sum += latest
        self._sampled += _sums(latest)
        self._latest.zero_()

    def estimates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Σ|g| and Σg² of each accumulated gradient, and its coherence.

        That is its norm as a share of the sum of its micro-batches' norms.
        """
        sums = torch.cat([_sums(self._sum), self._sampled], 1).to(self._norms)
        shards.add_up(self._params, sums)
        # A sample of zeros, as in a large embedding, stands for micro-batches that do not meet.
        factors = (sums[:, :2] / sums[:, 2:]).nan_to_num(1, 1)
        squares = self._squares * factors[:, 1]
        return self._absolute * factors[:, 0], squares, squares.sqrt() / self._norms


def _sums(samples: Tensor) -> Tensor:
    return torch.stack([samples.abs().sum(1), samples.square().sum(1)], 1)


@lru_cache(maxsize=256)
def _positions(elements: int, device: torch.device) -> Tensor:
    return (torch.arange(min(elements, _SAMPLE), device=device) * _SPREAD % max(elements, 1)).sort().values
