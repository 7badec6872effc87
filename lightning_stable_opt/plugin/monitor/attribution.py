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
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size
from lightning_stable_opt.plugin.monitor.steps import Batch, Reading, Row, layer_of

# A fault passes its growth on to the layers that backward reaches later. So of the layers whose growth is
# at least the largest growth to this power, the one that backward reaches first is named.
_NEARLY_AS_MUCH = 0.9


@dataclass(frozen=True)
class Spike:
    """Steps, batches and epochs count from 0."""

    step: int  # as the loggers count
    batch_idx: int
    epoch: int
    rank: int
    layer: str | None  # None if the batch gave no gradient, or none with a history
    loss: float | None  # of that batch on that rank
    norm: float | None  # of the step's whole gradient, before clipping


class Finding(NamedTuple):
    spike: Spike
    what: str  # the sentences of the warning that follow the place
    of_loss: bool  # else only the gradient shows it, which is the same on all ranks


class _RankLoss(NamedTuple):
    batch: Batch
    number: int  # among the batch's backwards
    rank: int
    sample: Sample
    dropped: bool


class _Blame(NamedTuple):
    is_spike: bool = False
    growth: float = 0
    layer: str | None = None
    what: str = ""


def find_spikes(histories: Histories, rows: list[Row], rank: int, pooled: bool) -> list[Finding]:
    """This also adds the rows to the histories. If it is `pooled`, all ranks' losses are gathered."""
    losses = [
        _RankLoss(row.batch, number, rank, loss.sample(), loss.dropped)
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
    readings = [(row.batch, each) for row in rows for each in row.readings if each.gradients.params]
    step_size = Size.of_step([loss.sample for loss in losses if not loss.dropped])
    blames = [blame for _, each in readings for blame in _blames(histories, step_size, each, is_explained)]
    blame = max(blames, key=lambda each: (each.is_spike, each.growth), default=_Blame())
    if not (bad or blame.is_spike):
        return
    squares = [each.gradients.stats[:, SQUARES].double().sum() for _, each in readings]
    norm = math.sqrt(sum(squares)) if squares else None

    def spike(batch: Batch, rank: int, loss: float | None, dropped: bool = False) -> Spike:
        layer, size = (None, None) if dropped else (blame.layer, norm)
        return Spike(batch.step, batch.batch_idx, batch.epoch, rank, layer, loss, size)

    for loss, usual in bad.items():
        value = loss.sample.value
        what = f"The loss was {value:.4g}" + ("." if usual is None else f", where {usual:.4g} is usual.")
        what += " It was left out." if loss.dropped else f" {blame.what}"
        yield Finding(spike(loss.batch, loss.rank, value, loss.dropped), what.rstrip(), True)
    if blame.is_spike and not is_explained:
        kept = [loss for loss in losses if not loss.dropped]
        top = max(kept, key=lambda loss: loss.sample.value, default=None)
        what = f"The gradient's norm was {norm:.4g}. {blame.what}"
        if len({(loss.batch.batch_idx, loss.rank) for loss in kept}) > 1:
            what += " No batch's loss stands out; the one named had the step's highest."
        found = spike(top.batch, top.rank, top.sample.value) if top else spike(readings[0][0], 0, None)
        yield Finding(found, what, False)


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


def _blames(histories: Histories, size: Size, reading: Reading, loss_spiked: bool) -> Iterator[_Blame]:
    """A layer is looked for only if the gradient or the loss spiked."""
    history, layers, (params, stats) = histories.norms[reading.optimizer], histories.layers, reading.gradients

    def not_finite(name: str, is_spike: bool, growth: float) -> _Blame:
        what = f"Backward first gave a NaN or infinite gradient to {name!r}."
        return _Blame(is_spike and history.in_a_row <= IN_A_ROW, growth, layer_of(name), what)

    norms = layers.norms(reading.gradients)
    if (faulty := ~np.isfinite(stats.numpy()[:, SQUARES])).any():
        if not reading.scaled:
            history.note(norms, True, size)
        yield not_finite(layers.first_in_backward(compress(params, faulty)), not reading.scaled, math.inf)
    else:
        is_spike = history.is_spike(norms, size)
        growth = history.growth(norms) if is_spike or loss_spiked else None
        history.note(norms, is_spike, size)
        if growth is not None and (most := growth.max()) != 0:
            suspects = compress(params, growth[layers.of(params)] >= min(most, most**_NEARLY_AS_MUCH))
            layer = layer_of(layers.first_in_backward(suspects))
            factor = f"{growth[layers.numbers[layer]]:.3g} times the usual"
            yield _Blame(is_spike, most, layer, f"The gradient grew most in {layer!r}, to {factor}.")
    # A hook of the user's can spoil a gradient after it was measured, and then the optimizer skips it. That
    # ranks below a measured NaN, because clipping spreads one NaN over all tensors.
    if (update := reading.update) and (skipped := update.stats.numpy()[:, SKIPPED]).any():
        yield not_finite(layers.first_in_backward(compress(update.params, skipped)), True, sys.float_info.max)
