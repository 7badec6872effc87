"""What counts as a spike: a value far above the run's own recent ones. Spikes are kept out of the history."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lightning_stable_opt.plugin.monitor.sizes import Sample, Size, SizeEffect
from lightning_stable_opt.plugin.monitor.steps import Layers

IN_A_ROW = 5  # steps of spikes, after which they are taken for the new level
_WINDOW = 128  # values that give the spread
_RECENT = 2 * IN_A_ROW - 1  # values whose median is the level; a lasting change makes up most of them

_Value = TypeVar("_Value")


class _Threshold(NamedTuple):
    """How far above the level a spike lies, at least: so many levels, and also so many spreads."""

    levels: float
    spreads: tuple[float, float, float]  # at each _UNEVENNESS


# The spread over the median change. It is 3.4 for Gaussian noise, and above 15 for a good classifier's loss.
_UNEVENNESS = 4, 5, 15
# Healthy gradients have bursts that the loss has not, and single layers larger ones.
_LOSS, _NORM, _LAYER = _Threshold(0.1, (2, 3, 9)), _Threshold(2, (6, 6, 6)), _Threshold(9, (10, 10, 10))


def _is_far_above(
    value: float, past: np.ndarray, noise: np.ndarray, threshold: _Threshold, slack: float, per_step: int = 1
) -> bool:
    """`noise` says how many times noisier than usual each past value was, and `slack` scales the threshold.

    The spread is a large change between neighbours. Unlike a standard deviation it is hardly widened by a
    falling loss, and allows for rare high values, which a good classifier's loss has.
    """
    # Also over whole steps: one long document lowers the weights of all others in its step.
    level = max(median(past[-_RECENT * n :].tolist()) for n in {1, per_step})
    if value - level <= threshold.levels * slack * abs(level):
        return False
    moves = np.diff(past) / np.sqrt((noise[1:] ** 2 + noise[:-1] ** 2) / 2)
    if moves[1:] @ moves[:-1] > 0:  # it moves in smooth waves, as a GAN's loss does, and the median lags
        level = max(level, past[-1])
    # The two largest may be the way up to one outlier, from before there was a history, and down again.
    changes = np.sort(np.abs(moves))
    spread, typical = changes[-3], changes[len(changes) // 2]
    unevenness = spread / typical if typical and len(past) >= _WINDOW // 2 else _UNEVENNESS[1]
    spreads = np.interp(unevenness, _UNEVENNESS, threshold.spreads)
    caution = 1 + _RECENT / len(past)  # a short history has not shown its largest changes yet
    return bool(value - level > spreads * slack * caution * spread)


def _noisiness(recent: np.ndarray) -> float:
    """A factor on the thresholds, up to 10, while a layer's gradient jumps over fivefold between steps.

    In a transformer's first steps, those of attention can jump a hundredfold and do no harm.
    """
    logs = np.log(np.where(recent > 0, recent, np.nan))
    jump = np.exp(np.nan_to_num(np.abs(np.diff(logs, axis=0))).max())
    return float(np.clip(jump / 5, 1, 10))


class _History(Generic[_Value]):
    def __init__(self, tolerance: float = 1.0) -> None:
        self.values: deque[_Value] = deque(maxlen=_WINDOW)
        self.in_a_row = 0  # spikes up to now, finite or not
        self.changed = False  # whether the latest value completed a lasting change
        self._spikes: list[_Value] = []  # the finite ones of those in a row
        self._sizes: list[Size] = []  # of the values, then of those spikes
        self._tolerance = tolerance

    def state(self) -> tuple[list[object], int, list[object], list[list[float]]]:
        past, spikes = ([np.asarray(x).tolist() for x in each] for each in (self.values, self._spikes))
        return past, self.in_a_row, spikes, list(map(list, self._sizes))

    def load(self, past: list[_Value], in_a_row: int, spikes: list[_Value], sizes: Iterable = ()) -> None:
        self.values.extend(past)
        self.in_a_row, self._spikes, self._sizes = in_a_row, list(spikes), [Size(*each) for each in sizes]

    def _past_sizes(self, size: Size) -> list[Size]:
        """A record of version 1 has none. Its values are taken to have had the first `size` since."""
        self._sizes = self._sizes or [size] * (len(self.values) + len(self._spikes))
        return self._sizes[: len(self.values)]

    def _note(self, value: _Value, size: Size, finite: bool, spike: bool, most_in_a_row: int) -> None:
        self.in_a_row = self.in_a_row + 1 if spike else 0
        if finite:
            past_sizes = self._past_sizes(size)
            if not spike:
                self._sizes, self._spikes = past_sizes, []
            self._sizes.append(size)
            self._spikes.append(value)
        self.changed = spike and len(self._spikes) >= most_in_a_row
        if self.changed or not spike:
            self.values.extend(self._spikes)
            self._sizes, self._spikes, self.in_a_row = self._sizes[-_WINDOW:], [], 0


class LossHistory(_History[float]):
    def judge(self, samples: Sequence[Sample]) -> list[bool]:
        """Whether each rank's loss is a spike. It notes the highest, so it fits any number of ranks."""
        counted = [each for each in samples if each.size.items or not math.isfinite(each.value)]
        spikes = [each in counted and self._is_spike(each) for each in samples]
        self.changed = False
        if counted:
            top = max(counted, key=lambda each: each.value if math.isfinite(each.value) else math.inf)
            most_in_a_row = IN_A_ROW * int(top.size.micro_batches)
            self._note(top.value, top.size_of_value, math.isfinite(top.value), any(spikes), most_in_a_row)
        return spikes

    def _is_spike(self, sample: Sample) -> bool:
        if not math.isfinite(sample.value) or len(self.values) < _RECENT:
            return not math.isfinite(sample.value)
        if sample.value - (level := self.level() or 0) <= _LOSS.levels * self._tolerance * abs(level):
            return False  # most losses end here, at little cost
        size, values, per_step = sample.size_of_value, np.array(self.values), int(sample.size.micro_batches)
        effect = SizeEffect(values, self._past_sizes(size))
        factor, noise = effect.allowance(size, math.copysign(1, sample.value))
        # A share of the step also depends on sizes yet to come. A short history has not shown by how much.
        noise *= 1 + (per_step > 1) * effect.weighting / 2
        factor *= per_step**effect.weighting if len(values) < _WINDOW // 2 else 1
        past, slack = values / effect.factors, noise * self._tolerance
        return _is_far_above(sample.value / factor, past, effect.noise, _LOSS, slack, per_step)

    def level(self) -> float | None:
        return median(list(self.values)[-_RECENT:]) if self.values else None


class NormHistory(_History[np.ndarray]):
    """A value holds each layer's norm, or 0 without a gradient. Later values may have more layers."""

    def note(self, norms: np.ndarray, spike: bool, size: Size) -> None:
        if (total := norms.sum()) != 0:
            self._note(norms, size, math.isfinite(total), spike, IN_A_ROW)

    def table(self, layers: int, steps: int = _WINDOW) -> np.ndarray:
        """A row for each of the last steps."""
        rows = list(self.values)[-steps:]
        if rows and len(rows[0]) == layers:
            return np.array(rows)
        return np.array([np.pad(row, (0, layers - len(row))) for row in rows]).reshape(len(rows), layers)

    def limits(self, layers: int, size: Size) -> np.ndarray:
        """Each layer's threshold, for where a gradient must be judged before the others are known.

        Small gradients may rightly jump, as an idle expert's or LoRA's do. So no limit is below the whole
        gradient's usual norm, up to which a tensor moves no further than the model does in any step.
        """
        if len(past := self.table(layers)) < _RECENT:
            return np.full(layers, np.inf)
        level, spread = np.median(past[-_RECENT:], 0), np.partition(np.abs(np.diff(past, axis=0)), -3, 0)[-3]
        limits = level + np.maximum(_LAYER.levels * level, _LAYER.spreads[0] * spread)
        factor, noise = SizeEffect(np.linalg.norm(past, axis=1), self._past_sizes(size)).allowance(size)
        limits = limits.clip(np.linalg.norm(level)) * (factor * noise * self._tolerance)
        return np.where((past > 0).sum(0) >= _RECENT, limits, np.inf)

    def growth(self, norms: np.ndarray) -> np.ndarray:
        """Each layer's norm over its recent level, and 0 for one that has no history."""
        columns = (column[column > 0][-_RECENT:] for column in self.table(len(norms)).T)
        return norms / [np.median(column) if len(column) else math.inf for column in columns]

    def is_spike(self, norms: np.ndarray, size: Size) -> bool:
        if not math.isfinite(norms.sum()) or len(self.values) < _RECENT:
            return not math.isfinite(norms.sum())
        # Most steps end here, at little cost: no layer has risen enough for it or for the whole.
        lowest, slack = self.table(len(norms), _RECENT).min(0), self._tolerance
        suspects = norms > (1 + _LAYER.levels * slack) * lowest
        if not suspects.any() and norms @ norms <= (1 + _NORM.levels * slack) ** 2 * (lowest @ lowest):
            return False
        past = self.table(len(norms))
        known = (past > 0).sum(0) >= _RECENT  # a layer that was just unfrozen is no spike
        totals = np.linalg.norm(past[:, known], axis=1)
        effect = SizeEffect(totals, self._past_sizes(size))
        factor, noise = effect.allowance(size)
        past = np.column_stack([totals, past]) / effect.factors[:, None]
        if len(past) < _WINDOW:
            slack *= _noisiness(past[-2 * _RECENT :, 1:])
        tests = [(np.linalg.norm(norms[known]), past[:, 0], _NORM)]
        tests += [(norms[layer], past[:, layer + 1], _LAYER) for layer in np.flatnonzero(suspects)]
        return any(
            _is_far_above(norm / factor, column[used], effect.noise[used], threshold, slack * noise)
            for norm, column, threshold in tests
            if (used := column > 0).sum() >= _RECENT
        )


class Histories:
    """Those of each of a batch's losses, and of each optimizer's gradients."""

    def __init__(self, saved: dict, layers: Layers, tolerance: float = 1.0) -> None:
        self.losses: dict[int, LossHistory] = defaultdict(partial(LossHistory, tolerance))
        self.norms: dict[int, NormHistory] = defaultdict(partial(NormHistory, tolerance))
        self.layers = layers
        columns = layers.numbered(saved.get("layers", ()))  # another history may have set their order

        def reordered(rows: list[list[float]]) -> list[np.ndarray]:
            return [np.bincount(columns[: len(norms)], norms) for norms in rows]

        for number, (past, in_a_row, spikes, *sizes) in saved.get("norms", {}).items():
            self.norms[number].load(reordered(past), in_a_row, reordered(spikes), *sizes)
        for number, state in saved.get("losses", {}).items():
            self.losses[number].load(*state)

    def state(self) -> dict[str, object]:
        """Plain values, which load with `weights_only`."""
        return {
            "version": 2,
            "layers": list(self.layers.numbers),
            "losses": {number: each.state() for number, each in self.losses.items()},
            "norms": {number: each.state() for number, each in self.norms.items()},
        }
