"""The largest norm that each tensor's gradient may have where it is stepped before the others are known."""

import numpy as np

from lightning_stable_opt.plugin.monitor.history import NormHistory
from lightning_stable_opt.plugin.monitor.sizes import Size

_RECENT, _FACTOR = 9, 10


def layer_limits(history: NormHistory, layers: int, size: Size) -> np.ndarray:
    """The thresholds of a layer's spike, but never less than the usual norm of the whole gradient.

    Small gradients may rightly jump, as those of an idle expert or of LoRA's first matrix do. Below that
    norm they move the weights no further than any step. A layer with a short history has no limit.
    """
    past = history.table(layers)
    if len(past) < _RECENT:
        return np.full(layers, np.inf)
    recent = past[-_RECENT:]
    level, whole = np.median(recent, 0), np.median(np.linalg.norm(recent, axis=1))
    spread = np.partition(np.abs(np.diff(past, axis=0)), -3, 0)[-3]
    limits = np.maximum(_FACTOR * level, level + _FACTOR * spread).clip(whole) * history.allowance(size)
    return np.where((past > 0).sum(0) >= _RECENT, limits, np.inf)
