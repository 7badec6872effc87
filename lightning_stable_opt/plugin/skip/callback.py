"""The callback that leaves spikes out. It judges each loss, and each gradient that is known in time."""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.kernels.spec import SKIPPED
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import is_releasing, stepper_of
from lightning_stable_opt.plugin import compat, scaling, strategies
from lightning_stable_opt.plugin.monitor import nans
from lightning_stable_opt.plugin.monitor.attribution import blame_layer, loss_sentence
from lightning_stable_opt.plugin.monitor.callback import HistoryCallback, Work, log
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories, LossHistory, NormHistory
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size
from lightning_stable_opt.plugin.monitor.steps import Batch, Row, StepRecord
from lightning_stable_opt.plugin.skip.buffers import Buffers, sent_to_host
from lightning_stable_opt.plugin.skip.limits import layer_limits
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline

_T = TypeVar("_T")
_ADVICE = (
    " Gradient release steps each tensor before the others' gradients are known, so it stepped {} all the "
    "same. GradientRelease(exact=False, compress=True) would skip the whole step. This is said once."
)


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

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        if sum(isinstance(callback, SkipSpikes) for callback in compat.callbacks_of(trainer)) > 1:
            raise ValueError("The Trainer has more than one SkipSpikes callback. Keep one.")
        Timeline.of(trainer)

    def _begin(self, trainer: Trainer, saved: dict) -> Work:
        return _Skipper(trainer, saved, self._tolerance)

    def _place_in(self, checkpoint: dict) -> tuple[dict, str]:
        return checkpoint, "lightning_stable_opt_skips"


class _Released(NamedTuple):
    """A step whose tensors had limits."""

    row: Row
    optimizer: int  # its place in the Trainer
    gradients: Report  # on the host, or on its way there
    size: Size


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
        self._has_limits: dict[Optimizer, bool] = {}  # in this step; False once its whole gradient is judged
        self._unread: list[_Released] = []
        self._has_advised = False
        self._timeline.subscribe(self)

    def end_batch(self, had_loss: bool) -> None:
        log(self._trainer.lightning_module, {"skipped_spikes": self.count})

    def close(self, together: bool) -> None:
        self._timeline.unsubscribe(self)

    def state(self) -> dict[str, object]:
        if self._unread:
            self._read_results(wait=True)
        return self._histories.state() | {"count": self.count}

    def around_forward(self, run: Callable[[], _T]) -> _T:
        window, manual = self._timeline.window, not self._trainer.lightning_module.automatic_optimization
        if window.evaluations:  # in a line search
            return run()
        result = self._buffers.around_forward(run, begins_step=manual or not (window.kept or window.dropped))
        if (manual or result is None) and self._buffers.before_batch:  # no loss follows
            self._read_results(wait=True)
            self._buffers.settle(is_kept=not self._buffers.was_restored)
        return result

    def rejects_loss(self, loss: Tensor) -> bool:
        if (number := self._record.next_loss_number()) is None:
            return False
        history, samples = (
            self._histories.losses[number],
            self._of_all_ranks(self._record.read(loss).sample()),
        )
        self._read_results(wait=False)
        self._spikes = [each.value for each in compress(samples, history.judge(samples))]
        self._kept = (self._kept if self._timeline.window.kept else []) + ([] if self._spikes else samples)
        if history.changed:
            self._histories.norms.clear()  # or the new data's gradients would be left out next
        if not self._spikes:
            self._buffers.settle(is_kept=True)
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
        self._buffers.settle(is_kept=False)
        history, origins = self._histories.losses[len(losses) - 1], [losses[-1].origin]
        worst = max(self._spikes, key=lambda each: each if math.isfinite(each) else math.inf)
        if self._trainer.world_size > 1 and not math.isfinite(worst):
            dist.all_gather_object(origins := origins * self._trainer.world_size, losses[-1].origin)
        why = [loss_sentence(worst, history.level()), *(each.what for each in origins if each)][:2]
        place = f"batch {batch.batch_idx} of epoch {batch.epoch}, at step {batch.step}"
        self._count(batch, f"{place}. {' '.join(why)}", history, batch.micro_batches)

    def rejects_gradients(self, optimizer: Optimizer, gradients: Report) -> bool:
        self._has_limits[optimizer], gradients = False, gradients._replace(stats=gradients.stats.cpu())
        number, row, layers = self._trainer.optimizers.index(optimizer), self._record.row, self._record.layers
        history, norms, size = (
            self._histories.norms[number],
            layers.norms(gradients),
            Size.of_step(self._kept),
        )
        overflowed = self._is_overflow(norms.sum())
        is_bad = any(each for (each,) in self._gather(not overflowed and history.is_spike(norms, size)))
        if is_bad:
            why = f"The gradient's norm was {math.hypot(*norms):.4g}. "
            why += blame_layer(history, layers, gradients).what
            history.note(norms, True, size)
            row.left_out.add(number)
            self._buffers.restore_step()
            self._count(row.batch, f"step {row.batch.step}. {why}", history)
        elif not overflowed:
            history.note(norms, False, size)
        return is_bad

    def around_backward(self, run: Run, loss: Tensor) -> None:
        """Release has begun its update by now, and has not yet stepped a tensor."""
        layers = self._record.layers
        for number, optimizer in enumerate(self._trainer.optimizers):
            if (
                (stepper := stepper_of(optimizer))
                and is_releasing(optimizer)
                and self._has_limits.setdefault(optimizer, True)
            ):
                columns = layers.of(params := parameters_in(optimizer))
                limits = layer_limits(
                    self._histories.norms[number], len(layers.numbers), Size.of_step(self._kept)
                )
                stepper.latest.policy.norm_limits = dict(
                    zip(map(id, params), limits[columns].tolist(), strict=True)
                )
                stepper.skips.expect()
        run()

    def step_end(self, optimizer: Optimizer) -> None:
        if self._has_limits.pop(optimizer, False) and (stepper := stepper_of(optimizer)):
            params, stats = stepper.latest.report()
            report, number = (
                Report(params, sent_to_host(stats)),
                self._trainer.optimizers.index(optimizer),
            )
            self._unread.append(_Released(self._record.row, number, report, Size.of_step(self._kept)))
            # Otherwise the next loss is waited for anyway. On a logged step, so is the monitor's row.
            if stats.is_cpu or compat.writes_row(self._trainer):
                self._read_results(wait=not stats.is_cpu)

    def _read_results(self, wait: bool) -> None:
        """Learn from the released steps, and say what they left out."""
        if wait:
            torch.zeros((), device=self._trainer.strategy.root_device).item()
        unread, self._unread, layers = self._unread, [], self._record.layers
        for row, number, gradients, size in unread:
            history, norms = self._histories.norms[number], layers.norms(gradients)
            if self._is_overflow(norms.sum()):
                continue
            left_out = (gradients.stats[:, SKIPPED] > 0) | ~gradients.usable()
            why = blame_layer(history, layers, gradients).what if (is_bad := bool(left_out.any())) else ""
            history.note(norms, is_bad, size)
            if is_bad:
                row.left_out.add(number)
                out, rest = (
                    [*map(layers.name, compress(gradients.params, each))] for each in (left_out, ~left_out)
                )
                what = f"{_listed(out)} at step {row.batch.step}. {why}"
                advice = "" if self._has_advised or not rest else _ADVICE.format(_listed(rest))
                self._has_advised |= bool(advice)
                self._count(row.batch, what, history, advice=advice)

    def _is_overflow(self, norm: float) -> bool:
        """The scaler must see one, to lower its scale. It leaves that step out itself."""
        return scaling.scaler_of(self._trainer) is not None and not math.isfinite(norm)

    def _of_all_ranks(self, own: Sample) -> list[Sample]:
        rows = self._gather(own.value, own.is_mean, *own.size)
        return [Sample(value, Size(*size), bool(is_mean)) for value, is_mean, *size in rows]

    def _gather(self, *values: float) -> list[list[float]]:
        """A row for each rank."""
        if (ranks := self._trainer.world_size) == 1:
            return [list(values)]
        own = torch.tensor(values, dtype=torch.float32, device=self._trainer.strategy.root_device)
        dist.all_gather(rows := [torch.empty_like(own) for _ in range(ranks)], own)
        return torch.stack(rows).tolist()

    def _count(
        self,
        batch: Batch,
        what: str,
        history: LossHistory | NormHistory,
        in_a_step: int = 1,
        advice: str = "",
    ) -> None:
        self.count += 1
        if history.in_a_row <= IN_A_ROW * in_a_step:
            (warn if advice else inform)(f"SkipSpikes left out {what}{advice}")
        start = f"SkipSpikes has left out {IN_A_ROW} steps in a row, up to step {batch.step}"
        cause = "loss" if isinstance(history, LossHistory) else "gradient"
        if history.changed:
            warn(
                f"{start}, so the data may have changed for good. It now lets steps through, and takes this "
                f"{cause} as the usual one."
            )
        elif history.in_a_row == IN_A_ROW * in_a_step:
            found = nans.in_weights(self._trainer.lightning_module, buffers=True)
            remedy = f"{found.what} Resume from an earlier checkpoint." if found else "Check the data."
            warn(
                f"{start}. It never lets a NaN or infinite {cause} through, so nothing is learnt from it "
                f"while this lasts. {remedy}"
            )


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more tensors" if names[4:] else "")


torch.serialization.add_safe_globals([SkipSpikes])
