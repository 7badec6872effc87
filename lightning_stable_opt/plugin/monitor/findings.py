"""From the losses and gradient norms of some steps to their spikes, each with its batch and its layer."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from lightning_stable_opt.plugin.monitor.batches import Batch
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories, NormHistory
from lightning_stable_opt.plugin.monitor.layers import Layers, Layout, layer_of
from lightning_stable_opt.plugin.monitor.spikes import Finding, Spike

# A fault passes its growth on to the layers that backward reaches later. So of those whose growth is within
# this power of the largest, the first is named.
_AS_MUCH = 0.9


class Loss(NamedTuple):
    batch: Batch
    number: int  # among the batch's backwards
    rank: int
    value: float = math.nan
    dropped: bool = False  # by SkipSpikes


class Gradient(NamedTuple):
    batch: Batch
    optimizer: int
    layout: Layout
    values: np.ndarray  # each tensor's sum of squares
    scaled: bool  # whether a gradient scaler is at work, under which overflow is routine
    are_skips: bool = False  # the values instead say which tensors the optimizer skipped


class _Blame(NamedTuple):
    is_spike: bool
    growth: float
    layer: str | None
    what: str


_NO_BLAME = _Blame(False, 0, None, "")


def find_spikes(
    histories: Histories, layers: Layers, losses: list[Loss], gradients: list[Gradient]
) -> list[Finding]:
    """This also adds the steps to the histories."""
    steps: dict[int, tuple[list[Loss], list[Gradient]]] = defaultdict(lambda: ([], []))
    for loss in losses:
        steps[loss.batch.step][0].append(loss)
    for gradient in gradients:
        steps[gradient.batch.step][1].append(gradient)
    with np.errstate(over="ignore", invalid="ignore"):
        return [each for step in sorted(steps) for each in _of_step(histories, layers, *steps[step])]


def _of_step(
    histories: Histories, layers: Layers, losses: list[Loss], gradients: list[Gradient]
) -> Iterator[Finding]:
    bad = _bad_losses(histories, losses)
    is_explained = any(not loss.dropped for loss in bad)
    blames = [_blame(histories.norms[each.optimizer], layers, each, is_explained) for each in gradients]
    blame = max(blames, key=lambda each: (each.is_spike, each.growth), default=_NO_BLAME)
    if not (bad or blame.is_spike):
        return
    squares = [each.values.sum() for each in gradients if not each.are_skips]
    norm = math.sqrt(sum(squares)) if squares else None
    for loss, usual in bad.items():
        what = f"The loss was {loss.value:.4g}" + ("." if usual is None else f", where {usual:.4g} is usual.")
        if loss.dropped:
            yield Finding(
                _spike(loss.batch, loss.rank, None, loss.value, None), f"{what} It was left out.", True
            )
        else:
            spike = _spike(loss.batch, loss.rank, blame.layer, loss.value, norm)
            yield Finding(spike, f"{what} {blame.what}".rstrip(), True)
    if blame.is_spike and not is_explained:
        kept = [loss for loss in losses if not loss.dropped] or [Loss(gradients[0].batch, 0, 0)]
        highest = max(kept, key=lambda loss: loss.value)
        what = f"The gradient's norm was {norm:.4g}. {blame.what}"
        if len({(loss.batch.batch_idx, loss.rank) for loss in kept}) > 1:
            what += " No batch's loss stands out; the one named had the step's highest."
        value = highest.value if losses else None
        yield Finding(_spike(highest.batch, highest.rank, blame.layer, value, norm), what, False)


def _spike(batch: Batch, rank: int, layer: str | None, loss: float | None, norm: float | None) -> Spike:
    return Spike(batch.step, batch.batch_idx, batch.epoch, rank, layer, loss, norm)


def _bad_losses(histories: Histories, losses: list[Loss]) -> dict[Loss, float | None]:
    """Each with the usual loss. A history holds the highest over the ranks, so it fits any number of them."""
    on_ranks: dict[tuple[int, int, int], list[Loss]] = defaultdict(list)
    for loss in losses:
        on_ranks[loss.batch.epoch, loss.batch.batch_idx, loss.number].append(loss)
    bad: dict[Loss, float | None] = {}
    for (*_, number), group in on_ranks.items():
        history, batch = histories.losses[number], group[0].batch
        spikes = [loss for loss in group if history.is_spike(loss.value, batch.slack)]
        # A run that stays at NaN must not fill the memory with records.
        if spikes and history.in_a_row < IN_A_ROW * batch.micro_batches:
            bad |= dict.fromkeys(spikes, history.level())
        highest = max(loss.value if math.isfinite(loss.value) else math.inf for loss in group)
        history.note(highest, bool(spikes), batch.micro_batches)
    return bad


def _blame(history: NormHistory, layers: Layers, gradient: Gradient, wanted: bool) -> _Blame:
    """Unless it is `wanted`, a layer is looked for only in a spike."""
    names = gradient.layout.names
    faulty = gradient.values > 0 if gradient.are_skips else ~np.isfinite(gradient.values)
    norms = layers.norms(gradient.layout, gradient.values)
    if faulty.any():
        is_spike = gradient.are_skips or not gradient.scaled
        if is_spike and not gradient.are_skips:
            history.note(norms, True)
        name = layers.first_in_backward(compress(names, faulty))
        what = f"Backward first gave a NaN or infinite gradient to {name!r}."
        # What was measured counts for more than what was skipped: clipping spreads a NaN over all tensors.
        weight = sys.float_info.max if gradient.are_skips else math.inf
        return _Blame(is_spike and history.in_a_row <= IN_A_ROW, weight, layer_of(name), what)
    if gradient.are_skips:
        return _NO_BLAME
    is_spike = history.is_spike(norms, gradient.batch.slack)
    growth = history.growth(norms)[gradient.layout.layers] if is_spike or wanted else None
    history.note(norms, is_spike)
    if growth is None or (most := growth.max()) == 0:
        return _NO_BLAME
    name = layers.first_in_backward(compress(names, growth >= min(most, most**_AS_MUCH)))
    layer, factor = layer_of(name), growth[names.index(name)]
    return _Blame(
        is_spike, most, layer, f"The gradient grew most in {layer!r}, to {factor:.3g} times the usual."
    )
