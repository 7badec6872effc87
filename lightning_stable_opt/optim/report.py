"""What the passes found, and the count of tensors that they skipped."""

import math
from collections.abc import Mapping, Sized
from functools import lru_cache
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels.spec import ABS, COLUMNS, OWN_SUM, SKIPPED, SQUARES
from lightning_stable_opt.optim.parameters import Names


@lru_cache(maxsize=4096)
def _copied(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The source is kept too: MPS may read it after the call has returned."""
    source = torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return source.to(device, non_blocking=True), source


def indices(places: tuple[int, ...], device: torch.device) -> Tensor:
    """Indexing with a list would wait for the device."""
    return _copied(places, torch.int64, device)[0]


class Report(NamedTuple):
    """A row of `stats` for each parameter, of the whole tensor if it is sharded."""

    params: list[Tensor]
    stats: Tensor

    @staticmethod
    def join(reports: "list[Report]") -> "Report":
        if len(reports) == 1:
            return reports[0]
        if not reports:
            return Report([], torch.zeros(0, COLUMNS, device="cpu"))
        stats = [report.stats for report in reports]
        if len({each.device for each in stats}) > 1:
            stats = [each.to(stats[0].device) for each in stats]
        return Report([param for report in reports for param in report.params], torch.cat(stats))

    def in_order_of(self, params: list[Tensor]) -> "Report":
        if all(map(is_, self.params, params)):
            return self
        rows = {id(param): row for row, param in enumerate(self.params)}
        return Report(params, self.stats[indices(tuple(rows[id(p)] for p in params), self.stats.device)])

    def mark_above(self, norm_limits: Mapping[int, float], unscale: Tensor | None = None) -> None:
        """Make OWN_SUM NaN where a norm is above its limit. A step then treats that gradient as a NaN."""
        if not norm_limits:
            return
        stats, limits = self.stats, tuple(norm_limits.get(id(param), math.inf) for param in self.params)
        if stats.is_cpu and unscale is None and (stats.numpy()[:, SQUARES] ** 0.5 <= limits).all():
            return  # torch's operators would take longer than a small tensor's step
        norms = stats[:, SQUARES].sqrt() * (1 if unscale is None else unscale)
        stats[:, OWN_SUM].masked_fill_(norms > _copied(limits, stats.dtype, stats.device)[0], math.nan)

    def usable(self) -> Tensor:
        """Whether each gradient is finite, and not marked."""
        return (self.stats[:, SQUARES] + self.stats[:, OWN_SUM]).isfinite()

    def norms(self) -> tuple[Tensor, Tensor]:
        """The L1 and L2 norms of all the gradients together."""
        totals = self.stats.sum(0)
        dtype = torch.float64 if self.params and self.params[0].dtype is torch.float64 else torch.float32
        return totals[ABS].to(dtype), totals[SQUARES].sqrt().to(dtype)


class Skips:
    """How often a non-finite gradient has left a tensor alone. Only `read` waits for a device."""

    def __init__(self, names: Names, readers: Sized = ()) -> None:
        """It warns only while there are no `readers` of the reports, who do that themselves."""
        self._names, self._readers = names, readers
        self._counts: dict[torch.device, Tensor] = {}
        self._known = 0
        self._warned = False

    def add(self, report: Report) -> None:
        params, stats = report
        if not stats.is_cpu:
            self._counts[stats.device] = stats[:, SKIPPED].sum() + self._counts.get(stats.device, 0)
        elif (flags := stats.numpy()[:, SKIPPED]).any():
            self._known += int(flags.sum())
            self._warn(self._names.describe(params[flags.argmax()]))

    def read(self) -> int:
        while self._counts:
            self._known += int(self._counts.popitem()[1])
        if self._known:
            self._warn("at least one parameter")
        return self._known

    def expect(self) -> None:
        """Under a gradient scaler they are routine, and need no warning."""
        self._warned = True

    def _warn(self, subject: str) -> None:
        if not (self._warned or self._readers):
            self._warned = True
            warn(
                f"The gradient of {subject} was NaN, infinite or too large to square, so that tensor and its "
                "moments were left as they were. Check the loss and the data. This is said once; "
                "optimizer.skipped_tensors keeps count."
            )
