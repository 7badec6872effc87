"""The callback that leaves spikes out. It judges each loss, and each gradient that is known in time."""

import math
import sys
from contextlib import ExitStack

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin import scaling, strategies
from lightning_stable_opt.plugin.compat import callbacks_of
from lightning_stable_opt.plugin.monitor.callback import HistoryCallback, Work, log
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories, LossHistory, NormHistory
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size
from lightning_stable_opt.plugin.monitor.steps import StepRecord
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline
from lightning_stable_opt.torch_private import copy_each


class SkipSpikes(HistoryCallback):
    """Leave out a batch whose loss is not finite, or is far above the run's recent ones, on all ranks.

    The loss is judged before backward, so this works under gradient release. Where the gradients are held
    until the step, a step whose gradient norm spikes is left out too. Weights, optimizer state and batch
    norm's statistics stay as they were; the schedule and `global_step` go on. Under accumulation only the
    bad micro-batch is dropped.

    After five steps of spikes in a row, the data is taken to have changed, and training goes on at the new
    level. The count so far is logged as `skipped_spikes`. On a GPU, each micro-batch waits for its loss.

    Args:
        tolerance: A factor on how far above the usual a spike must be.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        if sum(isinstance(callback, SkipSpikes) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The Trainer has more than one SkipSpikes callback. Keep one.")
        Timeline.of(trainer)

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
        self._kept: list[Sample] = []  # this step's losses, of all ranks
        self._statistics = _RunningStatistics(trainer.lightning_module)
        self._timeline.subscribe(self)

    def batch_start(self, batch: object) -> None:
        self._statistics.save()

    def end_batch(self, had_loss: bool) -> None:
        log(self._trainer.lightning_module, {"skipped_spikes": self.count})

    def close(self, together: bool) -> None:
        self._timeline.unsubscribe(self)

    def state(self) -> dict[str, object]:
        return self._histories.state() | {"count": self.count}

    def drop_backward(self, run: Run) -> None:
        model = self._trainer.lightning_module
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
        self._statistics.restore()

    def step_left_out(self, optimizer: Optimizer, gradients: Report | None) -> None:
        if gradients is not None:
            self._statistics.restore()

    def rejects_loss(self, loss: Tensor) -> bool:
        if (number := self._record.next_loss_number()) is None:
            return False
        history, batch = self._histories.losses[number], self._record.row.batch
        samples = self._of_all_ranks(self._record.read(loss).sample())
        spikes = [
            each.value for each, is_spike in zip(samples, history.judge(samples), strict=True) if is_spike
        ]
        self._kept = (self._kept if self._timeline.window.kept else []) + ([] if spikes else samples)
        if history.changed:
            self._histories.norms.clear()  # or the new data's gradients would be left out next
        if spikes:
            shown = f"{max(spikes):.4g}" if all(map(math.isfinite, spikes)) else "not finite"
            place = f"batch {batch.batch_idx} of epoch {batch.epoch}, at step {batch.step}"
            self._count(f"{place}: its loss was {shown}", "loss", history, IN_A_ROW * batch.micro_batches)
        return bool(spikes)

    def rejects_gradients(self, optimizer: Optimizer, gradients: Report) -> bool:
        norms, batch = self._record.layers.norms(gradients), self._record.row.batch
        history = self._histories.norms[self._trainer.optimizers.index(optimizer)]
        # The scaler must see an overflow, to lower its scale. It leaves that step out itself.
        overflowed = scaling.scaler_of(self._trainer) is not None and not math.isfinite(norms.sum())
        size = Size.of_step(self._kept)
        is_bad = any(each for (each,) in self._gather(not overflowed and history.is_spike(norms, size)))
        if overflowed and not is_bad:
            return False
        history.note(norms, is_bad, size)
        if is_bad:
            what = f"step {batch.step}: its gradient's norm was {math.hypot(*norms):.4g}"
            self._count(what, "gradient", history, IN_A_ROW)
        return is_bad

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

    def _count(self, what: str, cause: str, history: LossHistory | NormHistory, most_in_a_row: int) -> None:
        self.count += 1
        if history.in_a_row <= most_in_a_row:
            inform(f"SkipSpikes left out {what}.")
        step = self._record.row.batch.step
        if history.changed:
            warn(
                f"SkipSpikes has left out {IN_A_ROW} steps in a row, up to step {step}, so the data may have "
                f"changed for good. It now lets steps through, and takes this {cause} as the usual one."
            )
        elif history.in_a_row == most_in_a_row:
            warn(
                f"SkipSpikes has left out {IN_A_ROW} steps in a row, up to step {step}. It never lets a NaN "
                f"or infinite {cause} through, so nothing is learnt while this lasts. If the weights "
                "hold a NaN, resume from an earlier checkpoint. Otherwise check the data."
            )


class _RunningStatistics:
    """A copy of batch norm's statistics. One NaN in them would spoil every later validation."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [each for each in model.modules() if hasattr(each, "track_running_stats")]
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []

    @torch.no_grad()
    def save(self) -> None:
        buffers = [each for module in self._modules for each in module.buffers(False) if not is_lazy(each)]
        if list(map(id, buffers)) != list(map(id, self._buffers)):
            self._buffers, self._copies = buffers, list(map(torch.clone, buffers))
        elif buffers:
            copy_each(self._copies, buffers)

    def restore(self) -> None:
        # Through `data`, since the graph of another loss may hold them, and does not use them in training.
        for buffer, copy in zip(self._buffers, self._copies, strict=True):
            buffer.data.copy_(copy)


torch.serialization.add_safe_globals([SkipSpikes])
