"""From the losses and gradient norms of some steps to their spikes, each with its batch and its layer."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from lightning_stable_opt.kernels.spec import SKIPPED, SQUARES
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories, NormHistory
from lightning_stable_opt.plugin.monitor.nans import Origin
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size
from lightning_stable_opt.plugin.monitor.steps import Batch, Layers, Reading, Row, layer_of

# A fault passes its growth on to the layers that backward reaches later. So of the layers whose growth is
# at least the largest growth to this power, the one that backward reaches first is named.
_NEARLY_AS_MUCH = 0.7


@dataclass(frozen=True)
class Spike:
    """Steps, batches and epochs count from 0."""

    step: int  # as the loggers count
    batch_idx: int
    epoch: int
    rank: int
    layer: str | None  # None if it is not known, or the batch itself is at fault
    loss: float | None  # of that batch on that rank
    norm: float | None  # of the step's whole gradient, before clipping


class Finding(NamedTuple):
    spike: Spike
    what: str  # the sentences of the warning that follow the place
    of_loss: bool  # else only the gradient shows it, which is the same on all ranks
    is_told: bool  # by `SkipSpikes`, which has left it out


class _RankLoss(NamedTuple):
    batch: Batch
    number: int  # among the batch's backwards
    rank: int
    sample: Sample
    dropped: bool
    origin: Origin


class Blame(NamedTuple):
    is_spike: bool = False
    growth: float = 0
    layer: str | None = None
    what: str = ""


def find_spikes(histories: Histories, rows: list[Row], rank: int, pooled: bool) -> list[Finding]:
    """This also adds the rows to the histories. If it is `pooled`, all ranks' losses are gathered."""
    losses = [
        _RankLoss(row.batch, number, rank, loss.sample(), loss.dropped, loss.origin)
        for row in rows
        for number, loss in enumerate(row.losses)
    ]
    by_rank = [losses]
    if pooled and dist.is_initialized():
        dist.all_gather_object(by_rank := by_rank * dist.get_world_size(), losses)
    steps: dict[int, tuple[list[_RankLoss], list[Row]]] = defaultdict(lambda: ([], []))
    for loss in (loss for each in by_rank for loss in each):
        steps[loss.batch.step][0].append(loss)
    for row in rows:
        steps[row.batch.step][1].append(row)
    with np.errstate(over="ignore", invalid="ignore"):
        return [each for step in sorted(steps) for each in _of_step(histories, *steps[step])]


def _of_step(histories: Histories, losses: list[_RankLoss], rows: list[Row]) -> Iterator[Finding]:
    bad = _bad_losses(histories, losses)
    is_explained = any(not loss.dropped for loss in bad)
    readings = [(row, each) for row in rows for each in row.readings if each.gradients.params]
    size = Size.of_step([loss.sample for loss in losses if not loss.dropped])
    blames = [blame for row, each in readings for blame in _blames(histories, size, row, each, is_explained)]
    blame = max(blames, key=lambda each: (each.is_spike, each.growth), default=Blame())
    if not (bad or blame.is_spike):
        return
    squares = [each.gradients.stats[:, SQUARES].double().sum() for _, each in readings]
    norm, is_told = math.sqrt(sum(squares)) if squares else None, any(row.left_out for row in rows)
    for (batch, _, rank, (value, *_), dropped, origin), usual in bad.items():
        # Backward meets a NaN loss at once, in a layer that may well be sound.
        why, layer = origin if dropped or not math.isfinite(value) else (blame.what, blame.layer)
        spike = Spike(batch.step, batch.batch_idx, batch.epoch, rank, layer, value, None if dropped else norm)
        what = describe_loss(value, usual, why) + " It was left out." * dropped
        yield Finding(spike, what, True, dropped or is_told)
    if blame.is_spike and not is_explained:
        kept = [loss for loss in losses if not loss.dropped]
        top = max(kept, key=lambda loss: loss.sample.value, default=None)
        what = f"The gradient's norm was {norm:.4g}. {blame.what}"
        if len({(loss.batch.batch_idx, loss.rank) for loss in kept}) > 1:
            what += " No batch's loss stands out; the one named had the step's highest."
        batch, rank, highest = (top.batch, top.rank, top.sample.value) if top else (rows[0].batch, 0, None)
        spike = Spike(batch.step, batch.batch_idx, batch.epoch, rank, blame.layer, highest, norm)
        yield Finding(spike, what, False, is_told)


def describe_loss(loss: float, usual: float | None, why: str) -> str:
    comparison = "" if usual is None else f", where {usual:.4g} is usual"
    return f"The loss was {loss:.4g}{comparison}. {why}".rstrip()


def _bad_losses(histories: Histories, losses: list[_RankLoss]) -> dict[_RankLoss, float | None]:
    """Each with the usual loss."""
    on_ranks: dict[tuple[int, int, int], list[_RankLoss]] = defaultdict(list)
    for loss in losses:
        on_ranks[loss.batch.epoch, loss.batch.batch_idx, loss.number].append(loss)
    bad: dict[_RankLoss, float | None] = {}
    for (*_, number), group in on_ranks.items():
        history, batch = histories.losses[number], group[0].batch
        # A run that stays at NaN must not fill the memory with records.
        is_recorded, usual = history.in_a_row < IN_A_ROW * batch.micro_batches, history.level()
        spikes = history.judge([loss.sample for loss in group])
        bad |= dict.fromkeys(compress(group, spikes) if is_recorded else (), usual)
    return bad


def _blames(histories: Histories, size: Size, row: Row, reading: Reading, bad_loss: bool) -> Iterator[Blame]:
    """A layer is looked for only if the gradient or the loss spiked."""
    history, layers = histories.norms[reading.optimizer], histories.layers
    norms = layers.norms(reading.gradients)
    overflowed = reading.scaled and not math.isfinite(norms.sum())
    is_spike = not overflowed and (reading.optimizer in row.left_out or history.is_spike(norms, size))
    blame = blame_layer(history, layers, reading.gradients) if is_spike or bad_loss else Blame()
    if not overflowed:
        history.note(norms, is_spike, size)
    # A run that stays at NaN must not fill the memory with records.
    yield blame._replace(is_spike=is_spike and history.in_a_row <= IN_A_ROW)
    # A hook of the user's can spoil a gradient after it was measured, and then the optimizer skips it. That
    # ranks below a measured NaN, because clipping spreads one NaN over all tensors.
    if update := reading.update:
        stats = update.stats.numpy()
        if (skipped := (stats[:, SKIPPED] > 0) & ~(is_spike & np.isfinite(stats[:, SQUARES]))).any():
            name = layers.first_in_backward(compress(update.params, skipped))
            yield _not_finite(name)._replace(is_spike=history.in_a_row <= IN_A_ROW, growth=sys.float_info.max)


def blame_layer(history: NormHistory, layers: Layers, gradients: Report) -> Blame:
    """For a gradient on the host that the history has not yet noted."""
    if (faulty := ~np.isfinite(gradients.stats.numpy()[:, SQUARES])).any():
        return _not_finite(layers.first_in_backward(compress(gradients.params, faulty)))
    growth = history.growth(layers.norms(gradients))
    if (most := growth.max()) == 0:
        return Blame()
    is_suspect = growth[layers.of(gradients.params)] >= min(most, most**_NEARLY_AS_MUCH)
    layer = layer_of(layers.first_in_backward(compress(gradients.params, is_suspect)))
    factor = f"{growth[layers.numbers[layer]]:.3g} times the usual"
    return Blame(True, most, layer, f"The gradient grew most in {layer!r}, to {factor}.")


def _not_finite(name: str) -> Blame:
    what = f"Backward first gave a NaN or infinite gradient to {name!r}."
    return Blame(True, math.inf, layer_of(name), what)
