"""How large a batch or a step is, and how much of a high loss or gradient norm that explains."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Size(NamedTuple):
    """Whatever a loss may be weighted by, and what makes it noisy."""

    rows: float = 1
    elements: float = 1  # of all tensors, with padding
    tokens: float = 1
    items: float = 1  # how many the value averages over; fewer make it noisier
    micro_batches: float = 1  # in a full step
    shortfall: float = 1  # a full step over this one, which is above 1 at an epoch's end

    @staticmethod
    def of_step(samples: Sequence["Sample"]) -> "Size":
        """The mean over micro-batches and ranks. A mean of means is as noisy as its shortest ones make it."""
        sizes = np.array([each.size for each in samples if each.size.items] or [Size()], float)
        mean, counts = Size(*sizes.mean(0).tolist()), Size(*sizes.T).items
        return mean._replace(items=len(sizes) / float(np.mean(1 / counts)))


class Sample(NamedTuple):
    """The loss of one micro-batch on one rank."""

    value: float
    size: Size
    is_mean: bool = False  # the user gave it as `mean_loss`, so it has no weight

    @property
    def size_of_value(self) -> Size:
        return Size(items=self.size.items) if self.is_mean else self.size


def tensors_in(batch: object) -> Iterator[Tensor]:
    if dataclasses.is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name, None) for field in dataclasses.fields(batch)}
    if isinstance(batch, Mapping):  # beside these two, other masks and ids would only mislead
        batch = [batch[key] for key in ("attention_mask", "labels") if key in batch] or list(batch.values())
    if isinstance(batch, list | tuple):
        for part in batch:
            yield from tensors_in(part)
    elif isinstance(batch, Tensor) and batch.ndim and batch.numel():
        yield batch


def token_counts(tensors: list[Tensor]) -> list[Tensor]:
    """The positive entries of each table of integers: padding is 0 in a mask, and -100 in labels."""
    plain = (each for each in tensors if each.layout is torch.strided and not each.is_nested)
    integers = torch.bool, torch.uint8, torch.int32, torch.int64
    return [(each > 0).sum() for each in plain if each.ndim == 2 and each.dtype in integers]


class SizeEffect:
    """How a run's values depend on their sizes: a power of each measure, fitted with a wide prior.

    A size only ever excuses a high value: as far as the fit leaves possible, and at most in proportion. So a
    run that has not shown how it weights its losses gets the benefit of the doubt.
    """

    def __init__(self, values: np.ndarray, sizes: Sequence[Size]) -> None:
        logs = np.log(sizes)
        self._usual = np.median(logs, 0)
        offsets = logs - self._usual
        # Changes between neighbours, so that the run's trend plays no part.
        x, y = np.diff(offsets, axis=0), np.diff(np.log(np.abs(values) + 1e-30))
        variance = y @ y / len(y) + 1e-4
        self._covariance = np.linalg.inv(x.T @ x / variance + np.eye(len(Size._fields)))
        self._powers = self._covariance @ (x.T @ y) / variance
        self.factors = np.exp(offsets @ self._powers)  # each value's level, over that of the usual size
        self.weighting = float(np.clip(self._powers[:3].sum(), 0, 1))  # 0 for a mean, 1 for a sum
        self.noise = _noise(Size(*offsets.T).items, self.factors)

    def allowance(self, size: Size, sign: float = 1) -> tuple[float, float]:
        """How many times the usual level this size may give, and then how many times the usual noise.

        For a negative value, `sign` is -1: it is high where its weight is small.
        """
        offset = np.log(size) - self._usual
        # Half as much again, since the truth is no exact power, and two standard errors.
        fitted = 1.5 * sign * offset @ self._powers + 2 * np.sqrt(offset @ self._covariance @ offset)
        rows, elements, tokens, items, micro_batches, shortfall = sign * offset
        most = max(0, rows, elements, tokens, -items / 2) + abs(micro_batches) + max(0, shortfall)
        factor = float(np.exp(sign * np.clip(fitted, 0, most)))
        return factor, float(_noise(sign * items, factor))


def _noise(log_items: np.ndarray | float, factor: np.ndarray | float) -> np.ndarray:
    """A mean's noise grows with the root of how few its items are. A higher level covers a part of that."""
    return np.maximum(np.exp(-log_items / 2) / np.maximum(factor, 1), 1)
