"""The record of steps that the monitor and `SkipSpikes` share: a row for each batch, and the layers."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward.graph import nodes_of
from lightning_stable_opt.kernels.spec import COLUMNS, SQUARES
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.parameters import plain_name
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import Wanted, is_releasing, stepper_of
from lightning_stable_opt.plugin import compat, scaling
from lightning_stable_opt.plugin.monitor import nans
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size, tensors_in, token_counts
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline
from lightning_stable_opt.plugin.user_hooks import When, hooks_around
from lightning_stable_opt.torch_private import creation_number, unscales_in_its_step

_T = TypeVar("_T")


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


class Layers:
    """A layer is a module with parameters of its own. They are numbered as they are met."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.numbers: dict[str, int] = {}
        self._model = model
        self._names: dict[int, str] = {}  # by a parameter's id
        self._layer_numbers: dict[int, int] = {}  # likewise
        self.parameters: list[str] = []  # their names, in the model's order
        self._used_at: dict[str, int] = {}  # each parameter's place in the forward, where a graph showed it
        self._read_names()

    def _read_names(self) -> None:
        named = {id(param): plain_name(name) for name, param in self._model.named_parameters()}
        self._names |= named  # what is known stays: during a step, FSDP2 shows other tensors
        self.parameters = list(named.values())

    def name(self, param: Tensor) -> str:
        if id(param) not in self._names:
            self._read_names()
        return self._names.setdefault(id(param), "unnamed")

    def numbered(self, layers: Iterable[str]) -> np.ndarray:
        return np.array([self.numbers.setdefault(layer, len(self.numbers)) for layer in layers], np.intp)

    def of(self, params: list[Tensor]) -> np.ndarray:
        """The number of each one's layer."""
        if new := [param for param in params if id(param) not in self._layer_numbers]:
            numbers = self.numbered(layer_of(self.name(param)) for param in new)
            self._layer_numbers.update(zip(map(id, new), numbers.tolist(), strict=True))
        return np.array([self._layer_numbers[id(param)] for param in params], np.intp)

    def norms(self, gradients: Report) -> np.ndarray:
        """Each layer's L2 norm. This waits for the device."""
        squares = gradients.stats.cpu().numpy()[:, SQUARES]
        return np.sqrt(np.bincount(self.of(gradients.params), squares, len(self.numbers)))

    def learn_order(self, loss: Tensor) -> None:
        """Autograd runs nodes from the last created to the first, so a parameter's first use comes last."""
        self._read_names()
        used_at: dict[str, int] = {}
        for node in nodes_of(loss):
            for child, _ in node.next_functions:
                if name := self._names.get(id(getattr(child, "variable", None))):
                    used_at[name] = min(number := creation_number(node), used_at.get(name, number))
        self._used_at |= used_at

    def first_in_backward(self, params: Iterable[Tensor]) -> str:
        """A parameter that no graph showed, as under FSDP2, is taken to follow the one before it."""
        order, used_at = {}, -1
        for place, name in enumerate(self.parameters):
            used_at = self._used_at.get(name, used_at)
            order[name] = used_at, place
        return max(map(self.name, params), key=lambda name: order.get(name, (-2, 0)))


class Batch(NamedTuple):
    step: int  # as the loggers count
    epoch: int
    batch_idx: int
    micro_batches: int  # in a full step; Lightning has divided the loss by this


class Loss(NamedTuple):
    """That of one backward, still on the device."""

    numbers: Tensor  # the loss, then those that `training_step` gave, then any counts of tokens
    given: list[str]  # their keys
    ignored: set[str]  # the keys that have held something else in this fit
    size: Size  # its tokens are those to assume if no count is above 0
    dropped: bool
    origin: nans.Origin = "", None  # of a NaN, if the host knew of it while the graph was there

    def sample(self) -> Sample:
        """This waits for the device."""
        loss, *numbers = self.numbers.tolist()
        given, tokens = dict(zip(self.given, numbers, strict=False)), numbers[len(self.given) :]
        if not 0 <= given.get("count", 0) < math.inf:
            _ignore("count", self.ignored)
        given = {key: value for key, value in given.items() if key not in self.ignored}
        count = given.get("count", min(filter(None, tokens), default=self.size.tokens))
        value = given.get("mean_loss", loss) if count and math.isfinite(loss) else loss
        return Sample(value, self.size._replace(tokens=count, items=count), "mean_loss" in given)


class Reading(NamedTuple):
    """One step of one optimizer."""

    optimizer: int  # its place in the Trainer
    gradients: Report  # unscaled, and from before any clipping
    update: Report | None  # None for another project's optimizer
    ratio: str | None  # what the update's RATIO column holds: "rms" or "trust_ratio"
    scaled: bool  # whether a gradient scaler is at work, under which overflow is routine


class Row(NamedTuple):
    batch: Batch
    losses: list[Loss]  # a GAN has two
    readings: list[Reading]
    unstepped: set[Optimizer]  # those due to step; at the batch's end, those that the scaler skipped
    left_out: set[int]  # places of the optimizers whose gradient `SkipSpikes` has held back, and said so


def on_host(rows: list[Row]) -> list[Row]:
    """Copies of the rows, for which the host waits only once."""
    tensors = [loss.numbers for row in rows for loss in row.losses]
    tensors += [r.stats for row in rows for each in row.readings for r in (each.gradients, each.update) if r]
    if all(each.is_cpu for each in tensors):
        return list(rows)
    joined = torch.cat([each.flatten().to(tensors[0].device) for each in tensors]).cpu()
    parts = dict(zip(map(id, tensors), joined.split([each.numel() for each in tensors]), strict=True))

    def report(each: Report) -> Report:
        return Report(each.params, parts[id(each.stats)].view(each.stats.shape))

    def copy(row: Row) -> Row:
        losses = [each._replace(numbers=parts[id(each.numbers)]) for each in row.losses]
        readings = [
            r._replace(gradients=report(r.gradients), update=r.update and report(r.update))
            for r in row.readings
        ]
        return row._replace(losses=losses, readings=readings)

    return list(map(copy, rows))


def _number(value: Tensor | float, device: torch.device) -> Tensor:
    """In float32 on that device. A number on the host is not copied there, which would make the host wait."""
    if isinstance(value, Tensor) and (value := shards.whole(value.detach())).device == device:
        return value.float().mean() if value.ndim else value.float()
    return torch.zeros((), dtype=torch.float32, device=device) + float(value)  # `full` refuses 1e39


def _ignore(key: str, ignored: set[str]) -> None:
    if key not in ignored:
        ignored.add(key)
        warn(
            f"The {key!r} that training_step returns is not one number{' from 0 up' * (key == 'count')}, so "
            "spikes are judged without it. If it means something else, rename the key to end this warning.",
            on_any_rank=True,
        )


class StepRecord(Subscriber):
    """Get it from `Timeline.shared`. It measures gradients only where no one else's numbers serve."""

    ROLE = Role.MONITOR

    def __init__(self, trainer: Trainer) -> None:
        self.layers = Layers(trainer.lightning_module)
        self.row = Row(Batch(0, 0, 0, 1), [], [], set(), set())
        self._trainer, self._timeline = trainer, Timeline.of(trainer)
        self._scaled = scaling.scaler_of(trainer) is not None
        self._queues: list[list[Row]] = []
        self._early: dict[Optimizer, Report] = {}  # measured before something could change the gradients
        self._graphs_seen = 0
        self._batch: object = None  # until its first loss
        self._size, self._token_counts = Size(), list[Tensor]()  # the batch's
        self._given: dict[str, Tensor | float] = {}  # by `training_step`
        self._ignored: set[str] = set()

    def new_queue(self) -> list[Row]:
        """A list that gets each row as its batch starts. Without one, rows have no readings."""
        self._queues.append([])
        return self._queues[-1]

    @property
    def wanted(self) -> Wanted:
        return Wanted.SIZES if compat.writes_row(self._trainer) else Wanted.NORMS

    def next_loss_number(self) -> int | None:
        """Its place in the row. None where an optimizer evaluates the batch again, as in a line search."""
        again = self.row.losses and self._trainer.lightning_module.automatic_optimization
        return None if again or self._timeline.window.evaluations else len(self.row.losses)

    def batch_start(self, batch: object) -> None:
        trainer, batch_idx, tensors = self._trainer, self._timeline.batch_idx, list(tensors_in(batch))
        full, end = trainer.accumulate_grad_batches, trainer.num_training_batches
        left = (batch_idx + 1 if trainer.is_last_batch else end) - batch_idx // full * full
        # An epoch's last batch may hold next to nothing, which does not show before it comes.
        shortfall = full / max(left - 1, 1) if left <= full else 1
        rows, elements = tensors[0].size(0) if tensors else 1, sum(map(Tensor.numel, tensors)) or 1
        self._size = Size(rows, elements, elements, elements, full, shortfall)
        self._token_counts, self._given, self._early, self._batch = token_counts(tensors), {}, {}, batch
        place = Batch(compat.logged_step(trainer), trainer.current_epoch, batch_idx, full)
        self.row = Row(place, [], [], set(), set())
        for queue in self._queues:
            queue.append(self.row)

    def around_forward(self, run: Callable[[], _T]) -> _T:
        result = run()
        # Under manual optimization the result comes after backward, which is too late.
        if isinstance(result, Mapping) and self._trainer.lightning_module.automatic_optimization:
            for key in (key for key in ("mean_loss", "count") if result.get(key) is not None):
                if isinstance(value := result[key], Tensor) and value.numel() == 1 and not value.is_complex():
                    self._given[key] = value.detach()
                elif isinstance(value, Real) and not isinstance(value, bool):
                    self._given[key] = float(value)
                else:
                    _ignore(key, self._ignored)
        return result

    def read(self, loss: Tensor, dropped: bool = False) -> Loss:
        """Without a wait for the device."""
        whole = _number(loss, loss.device) * self.row.batch.micro_batches
        others = [_number(each, whole.device) for each in (*self._given.values(), *self._token_counts)]
        return Loss(torch.stack([whole, *others]), list(self._given), self._ignored, self._size, dropped)

    def note_loss(self, loss: Tensor, rejected: bool) -> None:
        if (number := self.next_loss_number()) is not None:
            read = self.read(loss, rejected)
            if (rejected or loss.is_cpu) and not math.isfinite(read.numbers.numpy(force=True)[0]):
                model = self._trainer.lightning_module
                read = read._replace(origin=nans.origin_of(loss, self._batch, model))
            self.row.losses.append(read)
        self._batch = None
        if number == self._graphs_seen:
            self._graphs_seen += 1
            self.layers.learn_order(loss)
        if self._queues:
            for stepper in filter(None, map(stepper_of, self._trainer.optimizers)):  # which may be swapped
                stepper.readers.add(self)

    def step_left_out(self, optimizer: Optimizer, gradients: Report | None) -> None:
        self._add_reading(optimizer, gradients or Report.join([]), None)

    def step_accepted(self, optimizer: Optimizer, gradients: Report | None) -> None:
        self.row.unstepped.add(optimizer)
        if gradients is not None:
            self._early.setdefault(optimizer, gradients)
        elif not self._scaled or unscales_in_its_step(optimizer):
            self._measure_early(optimizer)

    def around_unscale(self, run: Run, optimizer: Optimizer) -> None:
        run()
        self._measure_early(optimizer)

    def around_clip(self, run: Run, optimizer: Optimizer, algorithm: str, limit: float) -> None:
        self._measure_early(optimizer, clips=True)
        run()

    def _measure_early(self, optimizer: Optimizer, clips: bool = False) -> None:
        """Not if the step itself will report on the gradients as they are now."""
        if self._queues and optimizer not in self._early and not is_releasing(optimizer):
            hooks = hooks_around(self._trainer, optimizer)
            edits = (each.when is When.BEFORE_STEP or each.name == "optimizer_step" for each in hooks)
            if clips or not isinstance(optimizer, FusedOptimizer) or any(edits):
                self._early[optimizer] = self._measure(optimizer)

    def _measure(self, optimizer: Optimizer) -> Report:
        report = self._timeline.measure(optimizer)
        return scaling.unscaled(report, self._trainer) if unscales_in_its_step(optimizer) else report

    def after_arithmetic(self, optimizer: Optimizer) -> None:
        is_due = optimizer in self.row.unstepped  # a subclass's step gives this event twice
        if not self._queues or (not is_due and self._trainer.lightning_module.automatic_optimization):
            return
        stepper, early = stepper_of(optimizer), self._early.get(optimizer)
        update = stepper.latest.report() if stepper and stepper.reports_updates else None
        released = stepper.latest.report() if stepper and is_due and not (early or update) else None
        gradients = early or update or released or self._measure(optimizer)
        if self._scaled and unscales_in_its_step(optimizer):  # its step is called even after an overflow
            if released is None:
                gradients.stats.nan_to_num_(math.inf, math.inf)
            elif not released.params:
                return
        self._add_reading(optimizer, gradients, update)

    def _add_reading(self, optimizer: Optimizer, gradients: Report, update: Report | None) -> None:
        self.row.unstepped.discard(optimizer)
        self._early.pop(optimizer, None)
        if not gradients.params:
            device = self._trainer.strategy.root_device
            gradients, update = Report([], torch.zeros(0, COLUMNS, dtype=torch.float32, device=device)), None
        number, stepper = self._trainer.optimizers.index(optimizer), stepper_of(optimizer)
        ratio = stepper.ratio_name() if stepper else None
        self.row.readings.append(Reading(number, gradients, update, ratio, self._scaled))

    def loop_end(self) -> None:
        self._timeline.unsubscribe(self)
        for stepper in filter(None, map(stepper_of, self._trainer.optimizers)):
            stepper.readers.discard(self)
