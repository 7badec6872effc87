"""What counts as a spike: a value far above the run's own recent ones. Spikes are kept out of the history."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lightning_stable_opt.plugin.monitor.steps import Layers

IN_A_ROW = 5  # steps of spikes, after which they are taken for the new level
_WINDOW = 128  # values that give the spread
_RECENT = 2 * IN_A_ROW - 1  # values whose median is the level; a lasting change makes up most of them

_Value = TypeVar("_Value")


class _Threshold(NamedTuple):
    """How far above the level a spike lies, at least: so many levels, and also so many spreads."""

    levels: float
    spreads: float
    uneven_spreads: float  # in place of `spreads`, where most changes are small and a few are large


# Healthy gradients have bursts that the loss has not, and single layers larger ones.
_LOSS, _NORM, _LAYER = _Threshold(0.1, 2, 3), _Threshold(2, 6, 6), _Threshold(9, 10, 10)


def _is_far_above(value: float, past: Sequence[float], threshold: _Threshold, slack: float) -> bool:
    """`slack` says how many times noisier than the others this value is expected to be.

    The spread is a large change between neighbours. Unlike a standard deviation it is hardly widened by a
    falling loss, and allows for rare high values, which a good classifier's loss has.
    """
    if len(past) < _RECENT:
        return False
    level = median(past[-_RECENT:])
    if value - level <= threshold.levels * slack * abs(level):
        return False
    moves = np.diff(past)
    if moves[1:] @ moves[:-1] > 0:  # it moves in smooth waves, as a GAN's loss does, and the median lags
        level = max(level, past[-1])
    # The two largest may be the way up to one outlier, from before there was a history, and down again.
    changes = np.sort(np.abs(moves))
    spread, typical = changes[-3], changes[len(changes) // 2]
    # Gaussian noise has an unevenness of about 3.4. A short history is taken to be uneven.
    unevenness = spread / typical if typical and len(past) >= _WINDOW // 2 else math.inf
    spreads = np.interp(unevenness, (4, 5), (threshold.spreads, threshold.uneven_spreads))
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
    def __init__(self, past: Iterable[_Value] = (), in_a_row: int = 0, spikes: Iterable[_Value] = ()) -> None:
        self.values = deque(past, maxlen=_WINDOW)
        self.in_a_row = in_a_row  # spikes up to now, finite or not
        self._spikes = list(spikes)  # the finite ones of those
        self.changed = False  # whether the latest value completed a lasting change

    def state(self) -> tuple[list[object], int, list[object]]:
        past, spikes = ([np.asarray(x).tolist() for x in each] for each in (self.values, self._spikes))
        return past, self.in_a_row, spikes

    def _note(self, value: _Value, finite: bool, spike: bool, most_in_a_row: int) -> None:
        self.in_a_row = self.in_a_row + 1 if spike else 0
        if not spike:
            self.values.append(value)
            self._spikes.clear()
        elif finite:
            self._spikes.append(value)
        self.changed = len(self._spikes) >= most_in_a_row
        if self.changed:
            self.values.extend(self._spikes)
            self._spikes.clear()
            self.in_a_row = 0


class LossHistory(_History[float]):
    def is_spike(self, loss: float, slack: float) -> bool:
        return not math.isfinite(loss) or _is_far_above(loss, list(self.values), _LOSS, slack)

    def note(self, loss: float, spike: bool, micro_batches: int) -> None:
        """A step has `micro_batches` losses."""
        self._note(loss, math.isfinite(loss), spike, IN_A_ROW * micro_batches)

    def level(self) -> float | None:
        return median(list(self.values)[-_RECENT:]) if self.values else None


class NormHistory(_History[np.ndarray]):
    """A value holds each layer's norm, or 0 without a gradient. Later values may have more layers."""

    def note(self, norms: np.ndarray, spike: bool) -> None:
        if (total := norms.sum()) != 0:
            self._note(norms, math.isfinite(total), spike, IN_A_ROW)

    def table(self, layers: int, steps: int = _WINDOW) -> np.ndarray:
        """A row for each of the last steps."""
        rows = list(self.values)[-steps:]
        if rows and len(rows[0]) == layers:
            return np.array(rows)
        return np.array([np.pad(row, (0, layers - len(row))) for row in rows]).reshape(len(rows), layers)

    def growth(self, norms: np.ndarray) -> np.ndarray:
        """Each layer's norm over its recent level, and 0 for one that has no history."""
        columns = (column[column > 0][-_RECENT:] for column in self.table(len(norms)).T)
        return norms / [np.median(column) if len(column) else math.inf for column in columns]

    def is_spike(self, norms: np.ndarray, slack: float) -> bool:
        if not math.isfinite(norms.sum()):
            return True
        if len(self.values) < _RECENT:
            return False
        # Most steps end here, at little cost: no layer has risen enough for it or for the whole.
        lowest = self.table(len(norms), _RECENT).min(0)
        suspects = norms > (1 + _LAYER.levels) * lowest
        if not suspects.any() and norms @ norms <= (1 + _NORM.levels) ** 2 * (lowest @ lowest):
            return False
        past = self.table(len(norms))
        if len(past) < _WINDOW:
            slack *= _noisiness(past[-2 * _RECENT :])
        known = (past > 0).sum(0) >= _RECENT  # a layer that was just unfrozen is no spike
        totals = np.linalg.norm(past[:, known], axis=1)
        return _is_far_above(float(np.linalg.norm(norms[known])), totals.tolist(), _NORM, slack) or any(
            _is_far_above(norm, column[column > 0].tolist(), _LAYER, slack)
            for norm, column in zip(norms[suspects], past.T[suspects], strict=True)
        )


class Histories:
    """Those of each of a batch's losses, and of each optimizer's gradients."""

    def __init__(self, saved: dict, layers: Layers) -> None:
        self.losses: dict[int, LossHistory] = defaultdict(LossHistory)
        self.norms: dict[int, NormHistory] = defaultdict(NormHistory)
        self.layers = layers
        columns = layers.numbered(saved.get("layers", ()))  # another history may have set their order

        def reordered(norms: list[float]) -> np.ndarray:
            return np.bincount(columns[: len(norms)], norms)

        for number, (past, in_a_row, spikes) in saved.get("norms", {}).items():
            self.norms[number] = NormHistory(map(reordered, past), in_a_row, map(reordered, spikes))
        self.losses |= {number: LossHistory(*state) for number, state in saved.get("losses", {}).items()}

    def state(self) -> dict[str, object]:
        """Plain values, which load with `weights_only`."""
        return {
            "version": 1,
            "layers": list(self.layers.numbers),
            "losses": {number: each.state() for number, each in self.losses.items()},
            "norms": {number: each.state() for number, each in self.norms.items()},
        }
