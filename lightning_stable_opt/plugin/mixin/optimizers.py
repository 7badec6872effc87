"""The optimizers and schedulers of a configuration, built for one Trainer and found again in it."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from lightning_stable_opt import torch_private
from lightning_stable_opt._messages import first_few, inform, warn
from lightning_stable_opt.config import schedulers
from lightning_stable_opt.config.build import build_optimizers, names_by_parameter, with_rate
from lightning_stable_opt.config.check import in_effect
from lightning_stable_opt.config.errors import ConfigError
from lightning_stable_opt.config.schedulers import JointScheduler, build_scheduler
from lightning_stable_opt.config.schema import ClassSchedule, Config, Entry, RunLength, Schedule
from lightning_stable_opt.optim.combined import Combined
from lightning_stable_opt.optim.update import stepper_of
from lightning_stable_opt.plugin.compat import attached_trainer, callbacks_of

_PATIENCE = 20  # optimizer steps, after which a schedule that has not moved is taken to be forgotten


class Start(NamedTuple):
    """Where the schedules begin, as the Trainer counts. Only `reset_time` moves it."""

    global_step: int = 0
    epoch: int = 0


@dataclass(frozen=True)
class BuiltOptimizers:
    """The optimizers before Lightning loads a checkpoint. Lists have the groups of all entries, in order."""

    config: Config
    classes: str
    groups: list[list[str]]  # the parameters' names
    settings: list[dict[str, object]]
    rates: list[list[float]]  # of each entry's groups, before its scheduler changed them


def build(
    config: Config, module: LightningModule, start: Start
) -> tuple[object, list[Optimizer], BuiltOptimizers]:
    """What `configure_optimizers` returns, the optimizers in it, and a description of them."""
    run, manual = describe_run(attached_trainer(module), config, start), not module.automatic_optimization
    optimizers = build_optimizers(config, module, run, as_one=not manual)
    for optimizer in optimizers:
        if stepper := stepper_of(optimizer):
            stepper.names.add(module.named_parameters())
    by_entry = dict(zip((entry.name for entry in config.entries), _parts_of(optimizers), strict=True))
    rates = [schedulers.rates_of(optimizer) for optimizer in by_entry.values()]
    result = _with_schedulers(config, optimizers, run, manual)

    names = names_by_parameter(module)
    groups = [group for optimizer in by_entry.values() for group in optimizer.param_groups]
    built = BuiltOptimizers(
        config,
        ", ".join(type(each).__name__ + (f" as {name}" if name else "") for name, each in by_entry.items()),
        [[names[parameter][0] for parameter in group["params"]] for group in groups],
        [copy.deepcopy({key: group[key] for key in group if key != "params"}) for group in groups],
        rates,
    )
    return result, optimizers, built


def entries_in(trainer: Trainer, config: Config) -> Iterator[tuple[Entry, Optimizer, LRScheduler | None]]:
    """Each entry with its own optimizer and scheduler, also where several step as one."""
    own = list(_parts_of(each.scheduler for each in trainer.lr_scheduler_configs))
    for entry, optimizer in zip(config.entries, _parts_of(trainer.optimizers), strict=False):
        yield entry, optimizer, next((each for each in own if each.optimizer is optimizer), None)


def _parts_of(given: Iterable[object]) -> Iterator[Any]:
    for each in given:
        yield from each.parts.values() if isinstance(each, Combined | JointScheduler) else [each]


def _with_schedulers(config: Config, optimizers: list[Optimizer], run: RunLength, manual: bool) -> object:
    by_entry = {}
    for entry, optimizer in zip(config.entries, _parts_of(optimizers), strict=True):
        if entry.scheduler is not None:
            scheduler = build_scheduler(entry.scheduler, optimizer, run)
            by_entry[entry.name] = scheduler, _lightning_keys(entry.scheduler, manual)
            if manual and entry.scheduler.interval == "step":
                _warn_if_forgotten(scheduler, entry.scheduler)
    listed = [{"scheduler": scheduler, **keys} for scheduler, keys in by_entry.values()]
    if isinstance(combined := optimizers[0], Combined):
        listed = []
        for keys in {str(keys): keys for _, keys in by_entry.values()}.values():
            alike = {name: scheduler for name, (scheduler, own) in by_entry.items() if own == keys}
            # Under one name, `LearningRateMonitor` logs each group once.
            listed.append({"scheduler": JointScheduler(combined, alike), "name": "lr-Combined", **keys})
    if len(optimizers) > 1 or len(listed) > 1:
        return optimizers, listed
    return {"optimizer": optimizers[0], **({"lr_scheduler": listed[0]} if listed else {})}


def _lightning_keys(schedule: Schedule, manual: bool) -> dict[str, object]:
    """When Lightning steps the scheduler, and under which name it logs the rate."""
    keys: dict[str, object] = {"interval": schedule.interval}
    if isinstance(schedule, ClassSchedule):
        keys |= {"frequency": schedule.frequency} if schedule.frequency != 1 else {}
        if not manual and schedule.monitor is not None:
            plateau = issubclass(schedule.target, ReduceLROnPlateau)
            keys |= {"monitor": schedule.monitor, "strict": schedule.strict, "reduce_on_plateau": plateau}
    return keys | ({"name": schedule.label} if schedule.label else {})


def _warn_if_forgotten(scheduler: LRScheduler, schedule: Schedule) -> None:
    """Under manual optimization Lightning steps no scheduler, so a warm-up would stay at a rate of 0."""
    steps, positions = count(1), set()

    def after_step(*_: object) -> None:
        if (step := next(steps)) <= _PATIENCE:
            positions.add(scheduler.last_epoch)
        if step == _PATIENCE and len(positions) == 1 and getattr(schedule, "frequency", 1) == 1:
            warn(
                f"{schedule.where}: this schedule has not advanced in {_PATIENCE} steps. Under manual "
                "optimization, call step() on each of self.lr_schedulers() after its optimizer's."
            )

    scheduler.optimizer.register_step_post_hook(after_step)


def report_rates(trainer: Trainer, built: BuiltOptimizers, run: RunLength) -> None:
    """Log the settings in effect, and warn where the rates will not be what the file says."""
    by_place: dict[str, tuple[ClassSchedule, list[tuple[Optimizer, list[float]]]]] = {}
    for (entry, optimizer, _), rates in zip(entries_in(trainer, built.config), built.rates, strict=False):
        inform(in_effect(entry, optimizer))
        if isinstance(schedule := entry.scheduler, ClassSchedule):
            by_place.setdefault(schedule.where, (schedule, []))[1].append((optimizer, rates))
        # `finetune_function` marks `BaseFinetuning`, from either of Lightning's namespaces.
        unfreezes = any(hasattr(callback, "finetune_function") for callback in callbacks_of(trainer))
        has_blocks = any("/block_" in group.get("name", "") for group in optimizer.param_groups)
        frozen = [name for name, p in trainer.lightning_module.named_parameters() if not p.requires_grad]
        if entry.optimizer.layer_decay != 1 and frozen and (unfreezes or not has_blocks):
            warn(
                f"{entry.optimizer.where}: layer_decay does not reach what is frozen now and added later: "
                f"{first_few(frozen, 3)}. Remove the key, and add each block as a group with its own lr."
            )
    for schedule, sharing in by_place.values():
        schedulers.warn_if_erased(schedule, sharing, run)


def check_cycle_lengths(trainer: Trainer, config: Config, run: RunLength, resumes: bool) -> None:
    """`OneCycleLR` raises an error once it is stepped past its end, which may be days into a run.

    A length that the file states only gets a warning, since a callback may stop the run in time.
    """
    for entry, _, scheduler in entries_in(trainer, config):
        if scheduler is None or not isinstance(schedule := entry.scheduler, ClassSchedule):
            continue
        if not (schedule.needs_length or trainer.lightning_module.automatic_optimization):
            continue  # Only the module knows how often it will step this one.
        for cycle, begins, length in _cycles(schedule, scheduler.state_dict()):
            needed = (run.scheduler_steps(schedule.interval, schedule.frequency) or 0) - begins
            if needed <= length:
                continue
            message = (
                f"{cycle.where}: {cycle.target.__name__} fails once it is past its {length} steps, and this "
                f"Trainer would take it to {needed}. Shorten the run, or set 'total_steps: {needed}' and "
                f"'interval: {schedule.interval}'{', with restart_override: true' if resumes else ''}."
            )
            if resumes and cycle.needs_length:
                raise ConfigError(message)
            warn(message)


def _cycles(schedule: ClassSchedule, state: dict) -> list[tuple[ClassSchedule, int, int]]:
    """Each `OneCycleLR` that runs until the end, with the step at which it begins, and its length."""
    if issubclass(schedule.target, OneCycleLR):
        return [(schedule, 0, state["total_steps"])] if "total_steps" in state else []
    children, offset = list(zip(schedule.children, torch_private.child_states(state), strict=False)), 0
    if isinstance(milestones := schedule.arguments.get("milestones"), list) and milestones:
        children, offset = children[-1:], milestones[-1]
    return [(cycle, offset + begins, length) for each in children for cycle, begins, length in _cycles(*each)]


def steps_per_update(trainer: Trainer, config: Config) -> int:
    """Under manual optimization, `global_step` counts the step of each optimizer."""
    return 1 if trainer.lightning_module.automatic_optimization else len(config.entries)


def describe_run(trainer: Trainer | None, config: Config, start: Start, has_data: bool = False) -> RunLength:
    """The part of the run that follows `start`. With `has_data`, the training data is already set up."""
    if trainer is None:
        return RunLength()
    schedules = [entry.scheduler for entry in config.entries if entry.scheduler is not None]
    durations = [d for each in schedules if not isinstance(each, ClassSchedule) for d in each.durations]
    lengthless = any(each.needs_length for each in schedules if isinstance(each, ClassSchedule))
    sizes = trainer.world_size, trainer.accumulate_grad_batches
    if not (durations or lengthless or has_data):
        # Asking for the length makes Lightning set the data up early, so it is not done needlessly.
        return RunLength(None, (), *sizes)

    in_epochs = lengthless or any(duration.unit == "ep" for duration in durations)
    epochs = trainer.max_epochs if trainer.max_epochs is not None and trainer.max_epochs >= 0 else None
    if trainer.train_dataloader is None and (in_epochs or epochs is not None):
        trainer.fit_loop.setup_data()
    batches, by_epoch = trainer.num_training_batches, tuple(accumulation_by_epoch(trainer))
    has_length = trainer.train_dataloader is not None and batches < math.inf
    epoch_steps = tuple(math.ceil(batches / size) for size in by_epoch if has_length)

    # Lightning's own estimate assumes one optimizer, and that accumulation never changes.
    per_update = steps_per_update(trainer, config)
    first_step = start.global_step // per_update
    limits = [] if trainer.max_steps == -1 else [math.ceil(trainer.max_steps / per_update)]
    if epochs is not None and epoch_steps:
        limits.append(RunLength(epoch_steps=epoch_steps).steps_in(max(epochs, 1)))
    total = max(0, min(limits) - first_step) if limits else None
    epoch_steps = epoch_steps[min(start.epoch, len(epoch_steps) - 1) :] if any(epoch_steps) else ()
    epochs = None if epochs is None else max(0, epochs - start.epoch)
    if total is not None and epoch_steps and trainer.max_steps != -1:
        until_max_steps = math.ceil(total / epoch_steps[-1])
        epochs = until_max_steps if epochs is None else min(epochs, until_max_steps)
    counted = int(batches) if epoch_steps and trainer.lightning_module.automatic_optimization else None
    return RunLength(total, epoch_steps, *sizes, epochs, first_step, start.epoch, counted, by_epoch)


def accumulation_by_epoch(trainer: Trainer) -> list[int]:
    for callback in callbacks_of(trainer):
        # `GradientAccumulationScheduler`, from either of Lightning's namespaces.
        if hasattr(callback, "get_accumulate_grad_batches") and hasattr(callback, "epochs"):
            return [callback.get_accumulate_grad_batches(epoch) for epoch in range(max(callback.epochs) + 1)]
    return [trainer.accumulate_grad_batches]


@dataclass(frozen=True)
class RateSearch:
    """Lightning's finder only sets an attribute, such as `module.lr`. Ignore it unless it has changed."""

    before: dict[str, float | None]

    def result(self, module: LightningModule) -> float | None:
        """Also where the user has read the finder's plot and set the attribute by hand."""
        rates = (rate for name, old in self.before.items() if (rate := rate_in(module, name)) != old)
        return next(rates, None)


def rate_in(module: LightningModule, name: str) -> float | None:
    value = lightning_getattr(module, name) if lightning_hasattr(module, name) else None
    return float(value) if isinstance(value, int | float) else None


def with_found_rate(config: Config, rate: float) -> Config:
    entry, *others = config.entries
    if others:
        warn(
            f"The finder's rate of {rate:g} is not used: it tried one rate for all entries of 'optimizers', "
            f"and each has its own. Set them in {config.source}."
        )
        return config
    inform(f"Training at the finder's rate of {rate:g}. To keep it, set optimizer.lr in {config.source}.")
    schedule = entry.scheduler
    if isinstance(schedule, ClassSchedule):
        schedule = schedulers.with_peak(schedule, rate)  # `max_lr` replaces `lr`.
    changed = replace(entry, optimizer=with_rate(entry.optimizer, rate), scheduler=schedule)
    return config.with_entries(lambda _: changed)
