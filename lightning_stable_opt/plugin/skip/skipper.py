"""The work of `SkipSpikes` during one fit: it stands around Lightning's backward and optimizer step.

Lightning's own way to skip, a loss of None, is refused with several ranks, and still steps the optimizer.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.kernels.spec import ABS, SQUARES
from lightning_stable_opt.optim import adapter
from lightning_stable_opt.optim.norms import measure_gradients
from lightning_stable_opt.optim.parameters import parameters_in, unwrapped
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import is_releasing
from lightning_stable_opt.plugin import compat, scaling, strategies
from lightning_stable_opt.plugin.monitor.batches import Batches, as_number
from lightning_stable_opt.plugin.monitor.callback import recorders_of
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories, LossHistory, NormHistory
from lightning_stable_opt.plugin.monitor.layers import Layers
from lightning_stable_opt.plugin.patches import Patches
from lightning_stable_opt.plugin.skip import undoing


class _LeaveOut(Exception):
    """Raised from the closure, it ends any optimizer's step before that has counted or changed anything."""

    def __init__(self, loss: object, gradients: Report | None) -> None:
        self.loss, self.gradients = loss, gradients


class Skipper:
    def __init__(self, trainer: Trainer, saved: dict) -> None:
        self.count: int = saved.get("count", 0)
        self._trainer = trainer
        self._batches = Batches(trainer)
        self._histories = Histories(saved)
        self._layers = Layers(trainer.lightning_module, saved.get("layers", ()))
        self._statistics = undoing.RunningStatistics(trainer.lightning_module)
        self._kept = self._dropped = 0  # backwards for the coming step
        self._stepped = False  # whether the next backward begins another step
        self._searching = False  # whether an optimizer is trying other weights on the same batch
        self._patches = Patches()
        # Innermost, so that the monitor sees every loss, and release sees a step that ended without moving.
        self._patches.wrap_innermost(trainer.strategy, "backward", self._backward)
        self._patches.wrap_innermost(trainer.precision_plugin, "optimizer_step", self._optimizer_step)

    def begin_batch(self, batch: object, batch_idx: int) -> None:
        self._batches.begin(batch, batch_idx)
        self._statistics.save()
        self._forget_last_step()

    def close(self) -> None:
        self._patches.remove()

    def state(self) -> dict[str, object]:
        layers = list(self._layers.numbers)
        return {"version": 1, "count": self.count, "layers": layers, **self._histories.state()}

    def _forget_last_step(self) -> None:
        if self._stepped:
            self._kept, self._dropped, self._stepped = 0, 0, False

    def _backward(
        self,
        original: Callable[..., Tensor],
        loss: Tensor,
        optimizer: Optimizer | None,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        self._forget_last_step()
        for each in self._trainer.optimizers:
            adapter.skip_nonfinite(each)
        number = None if self._searching else self._batches.number_loss()
        if number is None or not self._is_bad_loss(self._histories.losses[number], loss):
            self._kept += 1
            return original(loss, optimizer, *args, **kwargs)
        self._dropped += 1
        trainer, model = self._trainer, self._trainer.lightning_module
        for recorder in recorders_of(trainer):
            recorder.detector.drop_latest_loss()
        if strategies.has_ddp_wrapper(trainer.strategy):
            # Its reducer has been told to expect this backward, in which it also averages the earlier ones.
            with undoing.zero_gradients(model):
                original(loss, optimizer, *args, **kwargs)
        else:
            undoing.reshard(model)
            if self._kept and not compat.is_accumulating(trainer):
                # Release averages and steps the earlier micro-batches in the last backward, so give it one.
                original(torch.zeros((), device=loss.device, requires_grad=True), optimizer)
        self._statistics.restore()
        return loss.detach()

    def _optimizer_step(
        self,
        original: Callable[..., object],
        optimizer: Optimizer,
        *,
        closure: Callable[[], object],
        **kwargs: object,
    ) -> object:
        optimizer_itself = unwrapped(optimizer)

        def judged_closure() -> object:
            loss = closure()
            if not self._searching:
                self._searching = True
                if self._dropped and not self._kept:
                    raise _LeaveOut(loss, None)
                if (gradients := self._bad_gradients(optimizer_itself)) is not None:
                    self._statistics.restore()
                    raise _LeaveOut(loss, gradients)
            return loss

        try:
            return original(optimizer, closure=judged_closure, **kwargs)
        except _LeaveOut as left_out:
            for recorder in recorders_of(self._trainer):
                recorder.readings.leave_out(optimizer_itself, left_out.gradients)
            return left_out.loss
        finally:
            self._searching, self._stepped = False, True

    def _is_bad_loss(self, history: LossHistory, loss: Tensor) -> bool:
        batch = self._batches.current
        value, slack = float(as_number(loss)) * batch.micro_batches, batch.slack
        highest, slack = self._largest_over_ranks(value if math.isfinite(value) else math.inf, slack)
        history.note(highest, is_bad := history.is_spike(highest, slack), batch.micro_batches)
        if history.changed:
            self._histories.norms.clear()  # or the new data's gradients would be left out next
        if is_bad:
            shown = f"{highest:.4g}" if math.isfinite(highest) else "not finite"
            what = (
                f"batch {batch.batch_idx} of epoch {batch.epoch}, at step {batch.step}: its loss was {shown}"
            )
            self._count(what, "loss", history, IN_A_ROW * batch.micro_batches)
        return is_bad

    def _bad_gradients(self, optimizer: Optimizer) -> Report | None:
        """Their unscaled norms, if the gradients are still held and are a spike."""
        if is_releasing(optimizer):
            return None
        report = measure_gradients(parameters_in(optimizer))
        if not report.params:
            return None
        if (scaler := scaling.scaler_of(self._trainer)) is not None:
            report.stats[:, ABS] *= (factor := scaling.unscale_factor(scaler))
            report.stats[:, SQUARES] *= factor**2
        squares = report.stats[:, SQUARES].cpu().double().numpy()
        norms = self._layers.norms(self._layers.layout(report.params), squares)
        history, batch = (
            self._histories.norms[self._trainer.optimizers.index(optimizer)],
            self._batches.current,
        )
        # The scaler must see an overflow, to lower its scale. It leaves that step out itself.
        overflowed = scaler is not None and not math.isfinite(squares.sum())
        is_bad = self._largest_over_ranks(not overflowed and history.is_spike(norms, batch.slack))[0] > 0
        if overflowed and not is_bad:
            return None
        history.note(norms, is_bad)
        if is_bad:
            what = f"step {batch.step}: its gradient's norm was {math.sqrt(squares.sum()):.4g}"
            self._count(what, "gradient", history, IN_A_ROW)
        return report if is_bad else None

    def _largest_over_ranks(self, *values: float) -> list[float]:
        if self._trainer.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float32, device=self._trainer.strategy.root_device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def _count(self, what: str, cause: str, history: LossHistory | NormHistory, most_in_a_row: int) -> None:
        self.count += 1
        if history.in_a_row <= most_in_a_row:
            inform(f"SkipSpikes left out {what}.")
        step = self._batches.current.step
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
