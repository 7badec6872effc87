"""The work of `SkipSpikes` during one fit: it judges each loss, and each gradient that is known in time."""

import math

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.kernels.spec import SQUARES
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin import scaling, strategies
from lightning_stable_opt.plugin.monitor.batches import Batches, as_number
from lightning_stable_opt.plugin.monitor.history import IN_A_ROW, Histories, LossHistory, NormHistory
from lightning_stable_opt.plugin.monitor.layers import Layers
from lightning_stable_opt.plugin.skip import undoing
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline


class Skipper(Subscriber):
    ROLE = Role.SKIP

    def __init__(self, trainer: Trainer, saved: dict) -> None:
        self.count: int = saved.get("count", 0)
        self._trainer, self._timeline = trainer, Timeline.of(trainer)
        self._batches = Batches(trainer)
        self._histories = Histories(saved)
        self._layers = Layers(trainer.lightning_module, saved.get("layers", ()))
        self._statistics = undoing.RunningStatistics(trainer.lightning_module)
        self._timeline.subscribe(self)

    def batch_start(self, batch: object) -> None:
        self._batches.begin(batch, self._timeline.batch_idx)
        self._statistics.save()

    def close(self) -> None:
        self._timeline.unsubscribe(self)

    def state(self) -> dict[str, object]:
        layers = list(self._layers.numbers)
        return {"version": 1, "count": self.count, "layers": layers, **self._histories.state()}

    def rejects_loss(self, loss: Tensor) -> bool:
        # An optimizer that tries other weights on the same batch is judged at its start only.
        number = None if self._timeline.window.evaluations else self._batches.number_loss()
        return number is not None and self._is_bad_loss(self._histories.losses[number], loss)

    def drop_backward(self, run: Run) -> None:
        model = self._trainer.lightning_module
        if strategies.has_ddp_wrapper(self._trainer.strategy):
            # Its reducer has been told to expect this backward, in which it also averages the earlier ones.
            with undoing.zero_gradients(model):
                run()
        else:
            undoing.reshard(model)
        self._statistics.restore()

    def step_left_out(self, optimizer: Optimizer, gradients: Report | None) -> None:
        if gradients is not None:
            self._statistics.restore()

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

    def rejects_gradients(self, optimizer: Optimizer, gradients: Report) -> bool:
        report, scaler = gradients, scaling.scaler_of(self._trainer)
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
            return False
        history.note(norms, is_bad)
        if is_bad:
            what = f"step {batch.step}: its gradient's norm was {math.sqrt(squares.sum()):.4g}"
            self._count(what, "gradient", history, IN_A_ROW)
        return is_bad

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
