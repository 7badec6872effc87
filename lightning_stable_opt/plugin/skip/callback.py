"""The callback that leaves spikes out. It judges each loss, and each gradient that is known in time."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, compress
from operator import not_
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import first_few, inform, warn
from lightning_stable_opt.kernels.spec import SKIPPED
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import is_releasing, stepper_of
from lightning_stable_opt.plugin import compat, scaling, strategies
from lightning_stable_opt.plugin.monitor import nans
from lightning_stable_opt.plugin.monitor.attribution import blame_layer, describe_loss
from lightning_stable_opt.plugin.monitor.callback import HistoryCallback, Work, log
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories, LossHistory, NormHistory
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size
from lightning_stable_opt.plugin.monitor.steps import Row, StepRecord
from lightning_stable_opt.plugin.skip.buffers import Buffers, Snapshot, restore, sent_to_host
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline

_T = TypeVar("_T")
_IF_SOUND = " If the data was sound, raise `tolerance`, or return 'mean_loss' beside a weighted loss."


class SkipSpikes(HistoryCallback):
    """Leave out a batch whose loss is not finite, or is far above the run's recent ones, on all ranks.

    The loss is judged before backward, so this works under gradient release. Where the gradients are held
    until the step, a step whose gradient norm spikes is left out too. Weights, optimizer state and buffers
    stay as they were; the schedule and `global_step` go on. Under accumulation only the bad micro-batch is
    dropped. Where gradients are released, each tensor whose own gradient spikes is left out.

    After five steps of spikes in a row, the data is taken to have changed, and training goes on at the new
    level. The count so far is logged as `skipped_spikes`. On a GPU, each micro-batch waits for its loss.

    Args:
        tolerance: A factor on how far above the usual a spike must be.
    """

    def _begin(self, trainer: Trainer, saved: dict) -> Work:
        return _Skipper(trainer, saved, self._tolerance)

    def _place_in(self, checkpoint: dict) -> tuple[dict, str]:
        return checkpoint, "lightning_stable_opt_skips"


class _Skipper(Subscriber):
    """The work of `SkipSpikes` during one fit."""

    ROLE = Role.SKIP

    def __init__(self, trainer: Trainer, saved: dict, tolerance: float) -> None:
        self.count: int = saved.get("count", 0)
        self._trainer, self._timeline = trainer, Timeline.of(trainer)
        self._record = self._timeline.shared(StepRecord)
        self._histories = Histories(saved, self._record.layers, tolerance)
        self._buffers = Buffers(trainer.lightning_module, not strategies.has_ddp_wrapper(trainer.strategy))
        self._kept: list[Sample] = []  # this step's losses, of all ranks
        self._spikes: list[float] = []  # the ranks' bad losses, of the latest backward
        self._before_step: Snapshot = {}
        self._has_limits: dict[Optimizer, bool] = {}  # in this step; False once its whole gradient is judged
        self._later: list[Run] = []  # what reads numbers that are on their way to the host
        self._has_advised = False
        self._timeline.subscribe(self)

    def end_batch(self, had_loss: bool) -> None:
        log(self._trainer.lightning_module, {"skipped_spikes": self.count})

    def close(self, together: bool) -> None:
        self._timeline.unsubscribe(self)

    def state(self) -> dict[str, object]:
        self._catch_up(wait=True)
        return self._histories.state() | {"count": self.count}

    def around_forward(self, run: Callable[[], _T]) -> _T:
        window, manual = self._timeline.window, not self._trainer.lightning_module.automatic_optimization
        if window.evaluations:  # in a line search
            return run()
        self._buffers.save()
        if manual or not (window.kept or window.dropped):
            self._before_step = self._buffers.saved
        self._spikes, result = [], run()
        if self._buffers.saved:
            self._buffers.watch()
            self._later.append(self._undo_nans)
        if any(each.dropped for each in self._record.row.losses):  # and manual code has gone on after it
            restore(self._buffers.saved)
        if manual or result is None:  # no loss follows
            self._catch_up(wait=True)
        return result

    def _undo_nans(self) -> None:
        """Also those of a batch that is kept. A NaN in batch norm's statistics shows only in validation."""
        if (spoilt := self._buffers.find_nans()) and not self._spikes:
            restore(spoilt)
            names = (f"{type(module).__name__}.{name}" for module, name in spoilt)
            warn(f"SkipSpikes took a NaN or an infinity out of {first_few(names, 3)}. Check the data.", True)

    def _catch_up(self, wait: bool) -> None:
        if wait and self._later:
            torch.zeros((), device=self._trainer.strategy.root_device).item()
        while self._later:
            self._later.pop(0)()

    def rejects_loss(self, loss: Tensor) -> bool:
        if (number := self._record.next_loss_number()) is None:
            return False
        history, own = self._histories.losses[number], self._record.read(loss).sample()
        rows = self._gather(own.value, own.is_mean, *own.size)
        samples = [Sample(value, Size(*size), bool(is_mean)) for value, is_mean, *size in rows]
        self._spikes = [each.value for each in compress(samples, history.judge(samples))]
        self._catch_up(wait=False)
        self._kept = (self._kept if self._timeline.window.kept else []) + ([] if self._spikes else samples)
        if history.changed:
            self._histories.norms.clear()  # or the new data's gradients would be left out next
        return bool(self._spikes)

    def drop_backward(self, run: Run) -> None:
        model, (batch, losses, *_) = self._trainer.lightning_module, self._record.row
        if strategies.has_ddp_wrapper(self._trainer.strategy):
            # Its reducer expects this backward, in which it also averages the earlier ones. So it runs with
            # zeros for gradients. Scaling the loss by 0 would leave NaN as it is.
            with ExitStack() as hooks:
                for each in (param for param in model.parameters() if param.requires_grad):
                    hooks.enter_context(each.register_hook(lambda g: g if g is None else torch.zeros_like(g)))
                run()
        elif (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
            # FSDP2 keeps some weights gathered until backward, and would go on using them after a step.
            for module in model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()
        restore(self._buffers.saved)
        history, causes = self._histories.losses[len(losses) - 1], [losses[-1].origin[0]]
        worst = max(self._spikes, key=lambda each: each if math.isfinite(each) else math.inf)
        if self._trainer.world_size > 1 and not math.isfinite(worst):
            dist.all_gather_object(causes := causes * self._trainer.world_size, causes[0])
        what = f"batch {batch.batch_idx} of epoch {batch.epoch}, at step {batch.step}. "
        self._count(self._record.row, what + describe_loss(worst, history.level(), max(causes)), history)

    def rejects_gradients(self, optimizer: Optimizer, gradients: Report) -> bool:
        self._has_limits[optimizer], gradients = False, gradients._replace(stats=gradients.stats.cpu())
        number, norms = self._trainer.optimizers.index(optimizer), self._record.layers.norms(gradients)
        size, history = Size.of_step(self._kept), self._histories.norms[number]
        is_spike = not self._overflowed(norms) and history.is_spike(norms, size)
        is_bad = any(each for (each,) in self._gather(is_spike))
        if is_bad:
            restore(self._before_step)
        self._note_step(self._record.row, number, size, gradients, [is_bad] * len(gradients.params))
        return is_bad

    def around_backward(self, run: Run, loss: Tensor) -> None:
        """Release has begun its update by now, and has not yet stepped a tensor."""
        layers, size = self._record.layers, Size.of_step(self._kept)
        for number, each in enumerate(self._trainer.optimizers):
            stepper = stepper_of(each)
            if stepper and is_releasing(each) and self._has_limits.setdefault(each, True):
                columns = layers.of(params := parameters_in(each))
                limits = self._histories.norms[number].limits(len(layers.numbers), size)[columns].tolist()
                stepper.latest.policy.norm_limits = dict(zip(map(id, params), limits, strict=True))
                stepper.skips.expect()
        run()

    def step_end(self, optimizer: Optimizer) -> None:
        if self._has_limits.pop(optimizer, False) and (stepper := stepper_of(optimizer)):
            (params, stats), number = stepper.latest.report(), self._trainer.optimizers.index(optimizer)
            step = self._record.row, number, Size.of_step(self._kept), Report(params, sent_to_host(stats))
            self._later.append(partial(self._note_step, *step))
            is_last = self._trainer.is_last_batch or self._trainer.global_step + 1 == self._trainer.max_steps
            if stats.is_cpu or is_last or compat.writes_row(self._trainer):  # else with the next loss
                self._catch_up(wait=not stats.is_cpu)

    def _note_step(self, row: Row, place: int, size: Size, report: Report, bad: Sequence[bool] = ()) -> None:
        """`bad` says which tensors were left out, unless the report of a released step does."""
        layers, history = self._record.layers, self._histories.norms[place]
        bad = bad or ((report.stats[:, SKIPPED] > 0) | ~report.usable()).tolist()
        if self._overflowed(norms := layers.norms(report)):
            return
        why = blame_layer(history, layers, report).what if any(bad) else ""
        history.note(norms, any(bad), size)
        if any(bad):
            row.left_out.add(place)
            names = [repr(layers.name(each)) for each in report.params]
            out, rest = (first_few(compress(names, each), 4) for each in (bad, map(not_, bad)))
            self._count(row, f"{out + ' at ' if rest else ''}step {row.batch.step}. {why}", history, rest)

    def _overflowed(self, norms: np.ndarray) -> bool:
        """The scaler must see one, to lower its scale. It leaves that step out itself."""
        return scaling.scaler_of(self._trainer) is not None and not math.isfinite(norms.sum())

    def _gather(self, *values: float) -> list[list[float]]:
        """A row for each rank."""
        if (ranks := self._trainer.world_size) == 1:
            return [list(values)]
        own = torch.tensor(values, dtype=torch.float32, device=self._trainer.strategy.root_device)
        dist.all_gather(rows := [torch.empty_like(own) for _ in range(ranks)], own)
        return torch.stack(rows).tolist()

    def _count(self, row: Row, what: str, history: LossHistory | NormHistory, stepped: str = "") -> None:
        self.count += 1
        cause = "loss" if isinstance(history, LossHistory) else "gradient"
        most = IN_A_ROW * (row.batch.micro_batches if cause == "loss" else 1)
        if stepped and not self._has_advised:
            self._has_advised = True
            warn(
                f"SkipSpikes left out {what} Gradient release steps each tensor before the others' gradients "
                f"are known, so it stepped {stepped} all the same. GradientRelease(exact=False, "
                "compress=True) would skip the whole step. This is said once."
            )
        elif history.in_a_row <= most:
            inform(f"SkipSpikes left out {what}" + _IF_SOUND * (self.count == 1))
        start = f"SkipSpikes has left out {IN_A_ROW} steps in a row, up to step {row.batch.step}"
        if history.changed:
            warn(
                f"{start}, so the data may have changed for good. It now lets steps through, and takes this "
                f"{cause} as the usual one."
            )
        elif history.in_a_row == most:
            model = self._trainer.lightning_module
            found = nans.holder(chain(model.named_parameters(), model.named_buffers()))
            remedy = f"{found} Resume from an earlier checkpoint." if found else "Check the data."
            warn(f"{start}. It never lets a NaN {cause} through, so nothing is learnt from it. {remedy}")


torch.serialization.add_safe_globals([SkipSpikes])
