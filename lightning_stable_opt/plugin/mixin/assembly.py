"""The entries' optimizers and schedulers in the form that Lightning takes, and found again in a Trainer."""

from itertools import count

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config import scheduler_classes
from lightning_stable_opt.config.build import build_scheduler
from lightning_stable_opt.config.scheduler_classes import JointScheduler
from lightning_stable_opt.config.schema import ClassSchedule, Config, RunLength, Schedule
from lightning_stable_opt.optim.combined import Combined

_PATIENCE = 20  # optimizer steps, after which a schedule that has not moved is taken to be forgotten


def parts_of(optimizers: list[Optimizer]) -> list[Optimizer]:
    """One for each entry."""
    return [
        part
        for each in optimizers
        for part in (each.parts.values() if isinstance(each, Combined) else [each])
    ]


def scheduler_of(trainer: Trainer, part: Optimizer) -> LRScheduler | None:
    given = [config.scheduler for config in trainer.lr_scheduler_configs]
    own = (s for each in given for s in (each.parts.values() if isinstance(each, JointScheduler) else [each]))
    return next((scheduler for scheduler in own if scheduler.optimizer is part), None)


def with_schedulers(config: Config, optimizers: list[Optimizer], run: RunLength, manual: bool) -> object:
    """What `configure_optimizers` returns."""
    by_entry = {}
    by_place: dict[str, tuple[ClassSchedule, list[tuple[LRScheduler, list[float]]]]] = {}
    for entry, part in zip(config.entries, parts_of(optimizers), strict=True):
        if entry.scheduler is not None:
            rates = scheduler_classes.rates_of(part)
            scheduler = build_scheduler(entry.scheduler, part, run)
            if isinstance(entry.scheduler, ClassSchedule):
                by_place.setdefault(entry.scheduler.where, (entry.scheduler, []))[1].append(
                    (scheduler, rates)
                )
            by_entry[entry.name] = scheduler, _pace(entry.scheduler, manual)
            if manual and entry.scheduler.interval == "step":
                _warn_if_forgotten(scheduler, entry.scheduler)
    for schedule, built in by_place.values():
        scheduler_classes.warn_if_erased(schedule, built)
    listed = [{"scheduler": scheduler, **pace} for scheduler, pace in by_entry.values()]
    if isinstance(combined := optimizers[0], Combined):
        listed = []
        for pace in {str(pace): pace for _, pace in by_entry.values()}.values():
            alike = {name: scheduler for name, (scheduler, own) in by_entry.items() if own == pace}
            # Under one name, `LearningRateMonitor` logs each group once.
            listed.append({"scheduler": JointScheduler(combined, alike), "name": "lr-Combined", **pace})
    if len(optimizers) > 1 or len(listed) > 1:
        return optimizers, listed
    return {"optimizer": optimizers[0], **({"lr_scheduler": listed[0]} if listed else {})}


def _pace(schedule: Schedule, manual: bool) -> dict[str, object]:
    """The keys of Lightning's dictionary."""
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
