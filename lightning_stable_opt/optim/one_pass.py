"""What `exact=False` adds to an optimizer's updates: clipping, unscaling and accumulation, tensor by tensor.

All numbers stay on the device, in vectors with an entry for each parameter.
"""

import math
from array import array
from collections.abc import Container, Sequence
from functools import lru_cache
from operator import is_

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import (
    ABS,
    OWN_SUM,
    SKIPPED,
    SQUARES,
    Algorithm,
    MicroBatch,
    stats_dtype,
)
from lightning_stable_opt.optim import norms
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.shares import Shares
from lightning_stable_opt.optim.window import Window


@lru_cache(maxsize=4096)
def indices(places: tuple[int, ...], device: torch.device) -> Tensor:
    """Indexing with a list would wait for the device."""
    return torch.tensor(places, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda").to(
        device, non_blocking=True
    )


class OnePass:
    """It lasts for a fit. Each backward goes from `begin` through `factors` to `end`."""

    def __init__(self, params: list[Tensor], backend: str = "auto") -> None:
        self.params = params
        self.window: Window | None = None
        self._backend = backend
        self._device = params[0].device
        self._places = {id(param): place for place, param in enumerate(params)}
        self._zeros = torch.zeros(len(params), dtype=stats_dtype(self._device), device=self._device)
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
        self.overflowed = self._zeros.sum() > 0  # whether a gradient of this step was not finite

    def state(self) -> list[list[float]]:
        """Three numbers for each parameter. This waits for the device."""
        return torch.stack([self._shares.learned, self._shares.counts, self._coherence], 1).tolist()

    def load(self, rows: Sequence[Sequence[float] | None]) -> None:
        """A parameter without a row keeps what it has."""
        merged = [row or own for row, own in zip(rows, self.state(), strict=True)]
        self._shares.learned, self._shares.counts, self._coherence = self._zeros.new_tensor(
            merged
        ).T.contiguous()

    def begin(
        self, limit: float | None, reached: Container[int], unscale: Tensor | None, last: bool, size: int
    ) -> None:
        """`size` counts this step's micro-batches. `reached` holds the ids of those that get a gradient."""
        if self.window is None:
            self.overflowed = torch.zeros_like(self.overflowed)
            self.window = None if last else Window(self.params, self._zeros)
        self._last, self._size, self._unscale, self._measured = last, size, unscale, []
        self._without_gradient, self._limits = set(), None
        if limit is not None:
            trainable = [param for param in self.params if param.requires_grad]
            expected = self._mask([param for param in trainable if id(param) in reached])
            # Parts of limit / size cannot add up to more than the limit.
            self._limits = self._shares.limits(limit / size, self._mask(trainable), expected) * self._margins
            if unscale is not None:
                self._limits = self._limits / unscale
            self._limits_on_cpu = self._limits.tolist() if self._limits.is_cpu else []

    def measure(self, params: list[Tensor], grads: list[Tensor]) -> tuple[Report, Tensor | None]:
        """The gradients' norms, and what to multiply each by, both in the order of `params`."""
        report = norms.measure(params, grads, self._backend)
        if not all(map(is_, report.params, params)):
            rows = {id(param): row for row, param in enumerate(report.params)}
            report = Report(
                params, report.stats[indices(tuple(rows[id(p)] for p in params), report.stats.device)]
            )
        self._measured.append(report)
        if self.window is not None:
            for param, grad in zip(params, grads, strict=True):
                self.window.sample(self._places[id(param)], grad)
        if self._limits is None and self._unscale is None and self.window is None:
            return report, None
        if report.stats.is_cpu and self._device.type == "cpu":
            factors = self._factors_on_cpu(params, report.stats)
        else:
            squares = report.stats[:, SQUARES]
            factors = torch.ones_like(squares)
            if self._limits is not None:
                factors = (self._limits[self._at(params)].to(squares.device) / squares.sqrt()).clamp_max_(1)
            factors = torch.where(squares.isfinite(), factors, self._if_not_finite)
        return report, factors if self._unscale is None else factors.mul_(self._unscale)

    @property
    def _if_not_finite(self) -> float:
        """A bad micro-batch counts as zero, so that the others still count. A bad whole step is skipped."""
        return math.nan if self.window is None else -1.0

    def _factors_on_cpu(self, params: list[Tensor], stats: Tensor) -> Tensor:
        """Between two matrix products, each of torch's operators would cost tens of microseconds."""
        factors = array("d")
        for param, row in zip(params, stats.tolist(), strict=True):
            limit = math.inf if self._limits is None else self._limits_on_cpu[self._places[id(param)]]
            norm = math.sqrt(row[SQUARES])
            factors.append(
                (1.0 if norm <= limit else limit / norm) if math.isfinite(norm) else self._if_not_finite
            )
        return torch.frombuffer(factors, dtype=torch.float64)

    def micro_batch(self, param: Tensor) -> MicroBatch | None:
        if self.window is None:
            return None
        earlier = self.window.counts[self._places[id(param)]]
        return MicroBatch(earlier, self._last, self._size, id(param) not in self._without_gradient)

    def adjust(self, algorithm: Algorithm, report: Report) -> None:
        """Between the passes, turn a micro-batch's sums into those that stand for the whole step."""
        assert self.window is not None
        at, stats = self._at(report.params), report.stats
        earlier = self.window.own_sums[at].clone()
        self.window.own_sums[at] = earlier + stats[:, OWN_SUM].nan_to_num(0, 0).to(earlier.device)
        algorithm.adjust_sums(stats, earlier.to(stats.device), self._coherence[at].to(stats.device))

    def left_out(self) -> list[Tensor]:
        """At a step's last micro-batch: the parameters that only earlier ones reached. They still move."""
        if self.window is None or not self._last:
            return []
        arrived = {id(param) for report in self._measured for param in report.params}
        params = [
            self.params[place]
            for place in sorted(self.window.counts)
            if id(self.params[place]) not in arrived
        ]
        self._without_gradient = set(map(id, params))
        return params

    @torch.no_grad()
    def end(self, report: Report) -> None:
        """After a backward. This puts the unscaled norms of the whole step into the update's `report`."""
        measured, self._measured = Report.join(self._measured), []
        at = indices(tuple(self._places[id(param)] for param in measured.params), self._device)
        absolute, squares = (
            self._zeros.index_copy(0, at, measured.stats[:, column].to(self._zeros))
            for column in (ABS, SQUARES)
        )
        if self._unscale is not None:
            absolute, squares = absolute * self._unscale, squares * self._unscale.to(squares).square()
        self.overflowed = self.overflowed | ~squares.sum().isfinite()
        present = [param for param in measured.params if id(param) not in self._without_gradient]
        if self._limits is not None:
            self._shares.follow(squares, self._mask(present))
        if self.window is not None:
            self.window.end_micro_batch(
                [self._places[id(p)] for p in present], absolute, squares, self._unscale
            )
            if not self._last:
                return
            absolute, squares, coherence = self.window.estimates()
            if report.params:
                report.stats[:, SKIPPED] += self.window.non_finite[self._at(report.params)].to(report.stats)
            # Independent parts give 1/√size. Less is chance, and would make the next step too large.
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
        return indices(tuple(self._places[id(param)] for param in params), self._device)

    def _mask(self, params: list[Tensor]) -> Tensor:
        return self._zeros.index_fill(
            0, indices(tuple(sorted(self._places[id(p)] for p in params)), self._device), 1
        )
