"""Resuming where the file and the checkpoint may disagree: the checkpoint wins, unless `restart_override`."""

import copy
import warnings
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config import ConfigError
from lightning_stable_opt.config.curves import Curve, CurveScheduler
from lightning_stable_opt.config.scheduler_classes import in_proportion, instantiate
from lightning_stable_opt.config.schema import (
    ClassSchedule,
    Config,
    Entry,
    NamedSchedule,
    RunLength,
    Schedule,
)
from lightning_stable_opt.optim.combined import ENTRY
from lightning_stable_opt.plugin.compat import forget_train_data
from lightning_stable_opt.plugin.mixin import assembly, record
from lightning_stable_opt.plugin.mixin.built import Built
from lightning_stable_opt.plugin.mixin.differences import differences
from lightning_stable_opt.plugin.mixin.run_length import Start, describe_run, steps_per_update


class Resume:
    """One resume. `config` is the side that wins; `built` is given where the optimizer already exists."""

    def __init__(
        self, current: Config, checkpoint: dict[str, Any], built: Built | None, manual: bool
    ) -> None:
        self._record: record.Record = checkpoint.get(record.KEY, {})
        timing: record.Timing | None = checkpoint.get(record.TIMING_KEY)
        saved = record.config_in(self._record) if "config" in self._record else None
        if saved and not (timing and timing["dur_of_max_duration"]):
            saved = _with_dur_of_t_max(saved)
            if _schedules(_with_dur_of_t_max(current)) == _schedules(saved) != _schedules(current):
                current = _with_dur_of_t_max(current)
                inform("In this run 'dur' stays a share of t_max, as it was when the run began.")
        changes = ", ".join(differences(saved, current)) if saved else ""
        is_new = saved is None or bool(changes)
        # The file of a second phase also resumes that phase's own checkpoints, and must not restart them.
        self._resets = current.reset_time and (is_new or bool(timing and saved and not saved.reset_time))
        # With nothing changed there is nothing to override, and a scheduler keeps what it has learned.
        self._restarts = self._resets or (current.restart_override and is_new)
        if saved and (self._restarts or manual):
            _check_order(saved, current)
        if saved and self._restarts:
            _check_intervals(saved, current)
        self._saved = saved
        self.config = saved if saved and changes and not self._restarts else current
        self.start = Start(timing["global_step"], timing["epoch"]) if timing else Start()
        if self._resets:
            self.start = Start(checkpoint.get("global_step", 0), checkpoint.get("epoch", 0))
        self._scheduler_states = _states_by_entry(checkpoint.get("lr_schedulers", []), saved or current)
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        self._has_loader_state = "combined_loader" in loop.get("state_dict", {})
        # Lightning is yet to restore from these two lists, so `fit_state_to` edits them in place.
        self._pending = [checkpoint.get(key, []) for key in ("optimizer_states", "lr_schedulers")]

        self._announce(current, changes, knows_reset_time=timing is not None)
        if built is not None:
            self._check_structure(built)
            self.fit_state_to(built)

    def _announce(self, current: Config, changes: str, knows_reset_time: bool) -> None:
        source, step = current.source, self.start.global_step
        if self._resets:
            inform(
                f"reset_time: the schedule in {source} starts at step {step:,} ({changes or 'from the top'})."
            )
        elif self._restarts:
            inform(
                f"restart_override: {source} replaces the checkpoint's hyperparameters ({changes or 'all'})."
            )
        elif changes or self._saved is None:
            found = (
                f"differs from the checkpoint ({changes})" if changes else "was not saved in the checkpoint"
            )
            warn(
                f"{source} {found}. The checkpoint's hyperparameters win. "
                "Set restart_override: true to use the file's and keep the moments."
            )
        elif current.reset_time and knows_reset_time:
            inform(f"reset_time: the checkpoint already follows {source}, from step {step:,}, and goes on.")
        elif current.reset_time:
            warn(
                f"reset_time: the checkpoint has the settings of {source} and is from a release that did not "
                "read this key, so it keeps its curve. To restart the schedule, change it, as with t_max."
            )

    @property
    def saved_class(self) -> str | None:
        return self._record.get("optimizer")

    def keep_loader_position(self, trainer: Trainer) -> None:
        """Asking for the run's length has started the loaders, before Lightning could restore their state."""
        if self._has_loader_state:
            forget_train_data(trainer)

    def expect_saved_precision(self, optimizer: Optimizer) -> None:
        """`finish` will put the file's back, so the optimizer need not warn that the checkpoint's wins."""
        for group in optimizer.param_groups if self._restarts else ():
            group.update({"state_dtype": None} if "state_dtype" in group else {})

    def fit_state_to(self, built: Built) -> None:
        """Check that the saved state can go into this optimizer, and drop what the file overrides."""
        self._check_class(built)
        (optimizer_states, scheduler_states), self._pending = self._pending, [[], []]
        if not self._restarts:
            return
        scheduler_states.clear()
        before = self._record.get("groups")
        if optimizer_states and before is not None and before != built.groups:
            built.regroup(optimizer_states, before)

    def finish(self, trainer: Trainer, built: Built) -> None:
        """Put right what Lightning has restored."""
        if self._resets:
            self.start = Start(trainer.global_step, trainer.current_epoch)
        run = describe_run(trainer, self.config, self.start, has_data=True)
        parts = assembly.parts_of(trainer.optimizers)
        for entry, part, rates in zip(self.config.entries, parts, built.rates, strict=False):
            own = [settings for settings in built.settings if settings.get(ENTRY, "") == entry.name]
            for group, settings in zip(part.param_groups, own if self._restarts else (), strict=False):
                group.pop("initial_lr", None)
                group.update(copy.deepcopy(settings))
            scheduler, schedule = assembly.scheduler_of(trainer, part), entry.scheduler
            if isinstance(scheduler, CurveScheduler) and isinstance(schedule, NamedSchedule):
                scheduler.curve = Curve.fit(schedule, run)
                scheduler.move_to(self._position(trainer, entry, run))
                self._compare_lengths(entry, scheduler.curve)
            elif scheduler is not None and isinstance(schedule, ClassSchedule) and self._restarts:
                _replay(
                    scheduler, in_proportion(schedule, part, rates), run, self._position(trainer, entry, run)
                )
            elif isinstance(schedule, ClassSchedule):
                self._compare_class_lengths(entry, schedule, run)

    def check_room(self, trainer: Trainer) -> None:
        """ModernBERT's `reset_time` also sets the step count to 0, but Lightning's goes on."""
        if self._resets and 0 <= trainer.max_steps <= self.start.global_step:
            raise ConfigError(
                f"{self.config.source}: reset_time restarts the schedule at step {self.start.global_step:,}, "
                f"but the Trainer counts on from there and stops at max_steps={trainer.max_steps}. "
                "Add the checkpoint's steps to max_steps."
            )

    def _compare_lengths(self, entry: Entry, curve: Curve) -> None:
        before, now = self._scheduler_states.get(entry.name, {}).get("total"), curve.total
        if not self._restarts and None not in (before, now) and before != now:
            warn(
                f"The schedule lasted {before} {curve.schedule.interval}s in the checkpoint, and with this "
                f"Trainer it lasts {now}, so the rate may jump. Set scheduler.t_max to fix its length."
            )

    def _compare_class_lengths(self, entry: Entry, schedule: ClassSchedule, run: RunLength) -> None:
        before = self._scheduler_states.get(entry.name, {}).get(schedule.length_key)
        now = run.scheduler_steps(schedule.interval, schedule.frequency)
        if not before or not now or (now > before and issubclass(schedule.target, OneCycleLR)):
            return  # `overrun` refuses the latter.
        if abs(now - before) > bool(self.start.epoch):
            warn(
                f"{schedule.target.__name__} keeps the checkpoint's {schedule.length_key} of {before}, but "
                f"this Trainer would give it {now}. To change it, set '{schedule.length_key}: {now}' and "
                f"'interval: {schedule.interval}' in the file, with restart_override: true."
            )

    def _position(self, trainer: Trainer, entry: Entry, run: RunLength) -> int:
        """How many times the scheduler would have stepped by now."""
        interval, frequency = _pace(entry.scheduler)
        state = {} if self._resets else self._scheduler_states.get(entry.name, {})
        before = _schedules(self._saved).get(entry.name) if self._saved else None
        if _pace(before) == (interval, frequency) and "last_epoch" in state:
            return state["last_epoch"]
        steps = (trainer.global_step - self.start.global_step) // steps_per_update(trainer, self.config)
        span = steps if interval == "step" else trainer.current_epoch - self.start.epoch
        return run.scheduler_steps(interval, frequency, span) or 0

    def _check_class(self, built: Built) -> None:
        before = self._record.get("optimizer")
        if before not in (None, built.optimizer):
            raise ConfigError(
                f"{built.config.optimizer.where}: the checkpoint holds the state of {before}, which "
                f"{built.optimizer} cannot continue from. To take only the weights, use load_from_checkpoint."
            )

    def _check_structure(self, built: Built) -> None:
        """Once the optimizer exists, values can be exchanged, but not groups or the kind of scheduler."""
        if self._record.get("groups") not in (None, built.groups):
            raise ConfigError(
                f"{built.config.optimizer.where}: the parameter groups differ from the checkpoint's, and "
                "this strategy builds them before the checkpoint is read. Put the old groups back."
            )
        kinds = [
            [(type(s), getattr(s, "target", None), _pace(s)) for s in _schedules(config).values()]
            for config in (self.config, built.config)
        ]
        if kinds[0] != kinds[1]:
            raise ConfigError(
                f"{built.config.source} has another kind of scheduler than the checkpoint, and this "
                "strategy builds it before the checkpoint is read. Put the old one back, "
                "or set restart_override: true."
            )


def _check_order(saved: Config, current: Config) -> None:
    """Saved state goes to the optimizers by position, and so does `self.optimizers()`."""
    before, now = list(_schedules(saved)), list(_schedules(current))
    if before != now and set(before) == set(now):
        raise ConfigError(
            f"{current.source}: optimizers: the entries are in the order {', '.join(now)}, but the "
            f"checkpoint has {', '.join(before)}. Put them back in the checkpoint's order."
        )


def _check_intervals(saved: Config, current: Config) -> None:
    """Writing a class's length into the file changes the default of `interval` from step to epoch."""
    for name, now in _schedules(current).items():
        before = _schedules(saved).get(name)
        if (
            isinstance(before, ClassSchedule)
            and isinstance(now, ClassSchedule)
            and (before.target, before.interval, now.interval) == (now.target, "step", "epoch")
            and not (before.interval_stated or now.interval_stated)
        ):
            raise ConfigError(
                f"{now.where}: in the checkpoint {now.target.__name__} advances with each step, but with its "
                "length in the file it would advance once an epoch. Add 'interval: step'."
            )


def _replay(scheduler: LRScheduler, schedule: ClassSchedule, run: RunLength, position: int) -> None:
    """Most of torch's schedulers derive each rate from the one before, so they are stepped to their place."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        if schedule.needs_length:  # Only now is it known how much of the run is left.
            for group in scheduler.optimizer.param_groups:
                group["lr"] = group.get("initial_lr", group["lr"])
            vars(scheduler).update(vars(instantiate(schedule, scheduler.optimizer, run)))
        for _ in range(0 if isinstance(scheduler, ReduceLROnPlateau) else position):
            scheduler.step()


def _schedules(config: Config) -> dict[str, Schedule | None]:
    return {entry.name: entry.scheduler for entry in config.entries}


def _with_dur_of_t_max(config: Config) -> Config:
    """What `dur` meant up to version 0.1.0."""
    return config.with_entries(
        [
            replace(entry, scheduler=replace(entry.scheduler, one_dur=None))
            if isinstance(entry.scheduler, NamedSchedule)
            else entry
            for entry in config.entries
        ]
    )


def _states_by_entry(states: list[dict], config: Config) -> dict[str, dict]:
    joint = {name: own for state in states for name, own in state.get("entries", {}).items()}
    scheduled = (name for name, schedule in _schedules(config).items() if schedule is not None)
    return joint or dict(zip(scheduled, states, strict=False))


def _pace(schedule: Schedule | None) -> tuple[str | None, int]:
    return getattr(schedule, "interval", None), getattr(schedule, "frequency", 1)
