"""Resuming where the file and the checkpoint may disagree: the checkpoint wins, unless `restart_override`.

`plan_resume` decides. The other functions carry its plan out, before and after Lightning restores the state.
"""

import copy
import warnings
from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau
from torch.optim.optimizer import StateDict

from lightning_stable_opt._messages import first_few, warn
from lightning_stable_opt._moved import forward_names
from lightning_stable_opt.config.errors import ConfigError
from lightning_stable_opt.config.schedulers import Curve, CurveScheduler, instantiate, set_rate
from lightning_stable_opt.config.schema import ClassSchedule, Config, NamedSchedule, RunLength, Schedule
from lightning_stable_opt.optim.combined import ENTRY
from lightning_stable_opt.plugin.mixin import record
from lightning_stable_opt.plugin.mixin.optimizers import BuiltOptimizers, Start, entries_in, steps_per_update

forward_names(__name__)

States = tuple[list[StateDict], list[StateDict]]  # of the optimizers and of the schedulers


@dataclass(frozen=True)
class SavedRun:
    """What a checkpoint says of its run. None stands for what it does not hold."""

    config: Config | None
    classes: str | None  # as in `BuiltOptimizers`
    groups: list[list[str]] | None
    start: Start  # of its schedules
    reached: Start
    scheduler_states: dict[str, StateDict]  # by entry
    has_loader_state: bool


@dataclass(frozen=True)
class ResumePlan:
    saved: SavedRun
    config: Config  # the one that wins
    start: Start
    overrides: bool  # whether the file's hyperparameters replace the checkpoint's
    resets: bool  # whether the schedules also begin again
    note: str  # for the user, if there is anything to say
    warns: bool


def plan_resume(saved: SavedRun, current: Config, manual: bool, max_steps: int) -> ResumePlan:
    """Which settings the run goes on with, and what to tell the user. This changes and prints nothing."""
    before, source = saved.config, current.source
    changes = ", ".join(record.differences(before, current)) if before else ""
    is_new = before is None or bool(changes)
    # The file of a second phase also resumes that phase's own checkpoints, and must not restart them.
    resets = current.reset_time and (is_new or not (before and before.reset_time))
    # With nothing changed there is nothing to override, and a scheduler keeps what it has learned.
    overrides = resets or (current.restart_override and is_new)
    if before and (overrides or manual):
        _refuse_hidden_changes(schedules(before), current, overrides)

    config, start, note = current, saved.reached if resets else saved.start, ""
    step = start.global_step
    if resets and 0 <= max_steps <= step:
        # ModernBERT's `reset_time` also sets the step count to 0, but Lightning's goes on.
        raise ConfigError(
            f"{source}: reset_time restarts the schedule at step {step:,}, but the Trainer counts on from "
            f"there and stops at max_steps={max_steps}. Add the checkpoint's steps to max_steps."
        )
    if resets:
        note = f"reset_time: the schedule in {source} starts at step {step:,} ({changes or 'from the top'})."
    elif overrides:
        note = f"restart_override: {source} replaces the checkpoint's hyperparameters ({changes or 'all'})."
    elif is_new:
        config = before or current
        found = f"differs from the checkpoint ({changes})" if changes else "was not saved in the checkpoint"
        note = (
            f"{source} {found}. The checkpoint's hyperparameters win. "
            "Set restart_override: true to use the file's and keep the moments."
        )
    elif current.reset_time:
        note = f"reset_time: the checkpoint already follows {source}, from step {step:,}, and goes on."
    return ResumePlan(saved, config, start, overrides, resets, note, warns=is_new and not overrides)


def _refuse_hidden_changes(before: dict[str, Schedule | None], current: Config, overrides: bool) -> None:
    now = schedules(current)
    # Saved state goes to the optimizers by position, and so does `self.optimizers()`.
    if list(before) != list(now) and before.keys() == now.keys():
        raise ConfigError(
            f"{current.source}: optimizers: the entries are in the order {', '.join(now)}, but the "
            f"checkpoint has {', '.join(before)}. Put them back in the checkpoint's order."
        )
    # Writing a class's length into the file changes the default of `interval` from step to epoch.
    for old, new in ((before.get(name), schedule) for name, schedule in now.items() if overrides):
        if (
            isinstance(old, ClassSchedule)
            and isinstance(new, ClassSchedule)
            and (old.target, old.interval, new.interval) == (new.target, "step", "epoch")
            and not (old.interval_stated or new.interval_stated)
        ):
            raise ConfigError(
                f"{new.where}: in the checkpoint {new.target.__name__} advances with each step, but with its "
                "length in the file it would advance once an epoch. Add 'interval: step'."
            )


def can_restore(plan: ResumePlan, built: BuiltOptimizers) -> bool:
    """Optimizers that exist can take other values, but not other groups, classes or kinds of scheduler."""
    planned, present = ([_kind(each) for each in schedules(c).values()] for c in (plan.config, built.config))
    has_groups = plan.overrides or plan.saved.groups in (None, built.groups)
    return has_groups and planned == present and plan.saved.classes in (None, built.classes)


def before_restoring(plan: ResumePlan, built: BuiltOptimizers, states: States, own: list[Optimizer]) -> None:
    """Check that the saved `states` can go into these optimizers, and drop what the file overrides."""
    if plan.saved.classes not in (None, built.classes):
        raise ConfigError(
            f"{built.config.optimizer.where}: the checkpoint holds the state of {plan.saved.classes}, which "
            f"{built.classes} cannot continue from. To take only the weights, use load_from_checkpoint."
        )
    if not plan.overrides:
        return
    optimizer_states, scheduler_states = states
    scheduler_states.clear()
    if optimizer_states and plan.saved.groups and plan.saved.groups != built.groups:
        _regroup(optimizer_states, plan.saved.groups, built)
    for optimizer, state in zip(own, optimizer_states, strict=False):
        for group, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
            # So that the state is converted as it is loaded, and never lies on the device in its old size.
            saved |= {key: group[key] for key in {"state_dtype", "kahan_sum"} & saved.keys() & group.keys()}


def _regroup(states: list[StateDict], before: list[list[str]], built: BuiltOptimizers) -> None:
    """torch pairs saved moments with parameters by position, so new groups need them reordered."""
    saved = [(state, group) for state in states for group in state["param_groups"]]
    if len(saved) != len(before):
        raise ConfigError(
            f"{built.config.optimizer.where}: the groups cannot change on resume, "
            "because a callback has added groups of its own to the checkpoint's."
        )
    moments = {
        (group.get(ENTRY), name): state["state"][index]
        for names, (state, group) in zip(before, saved, strict=True)
        for name, index in zip(names, group["params"], strict=True)
        if index in state["state"]
    }
    for state in states:
        # Keys that only a saved group has, such as its format version, must stay.
        firsts = {group.get(ENTRY): group for group in reversed(state["param_groups"])}
        state["state"], state["param_groups"] = {}, []
        for settings, names in zip(built.settings, built.groups, strict=True):
            if (entry := settings.get(ENTRY)) in firsts:
                state["param_groups"].append({**firsts[entry], **settings, "params": names})
                state["state"] |= {n: moments.pop((entry, n)) for n in names if (entry, n) in moments}
    trained = {name for names in built.groups for name in names}
    if moved := [name for _, name in moments if name in trained]:
        warn(f"These have moved to another entry, and start without moments: {first_few(moved, 10)}.")


def after_restoring(plan: ResumePlan, built: BuiltOptimizers, trainer: Trainer, run: RunLength) -> None:
    """Set the planned hyperparameters, and move each scheduler to its place."""
    entries = entries_in(trainer, plan.config)
    for (entry, optimizer, scheduler), rates in zip(entries, built.rates, strict=False):
        if plan.overrides:
            own = [settings for settings in built.settings if settings.get(ENTRY, "") == entry.name]
            for group, settings in zip(optimizer.param_groups, own, strict=False):
                group.pop("initial_lr", None)
                group.update(copy.deepcopy(settings))
        schedule, saved = entry.scheduler, plan.saved.scheduler_states.get(entry.name, {})
        position = 0 if plan.resets else _position(plan, entry.name, run, trainer)
        if isinstance(scheduler, CurveScheduler) and isinstance(schedule, NamedSchedule):
            scheduler.curve = Curve.fit(schedule, run)
            scheduler.move_to(position)
            before, now = saved.get("total"), scheduler.curve.total
            if not plan.overrides and None not in (before, now) and before != now:
                warn(
                    f"The schedule lasted {before} {schedule.interval}s in the checkpoint, and with this "
                    f"Trainer it lasts {now}, so the rate may jump. Set scheduler.t_max to fix its length."
                )
        elif scheduler is not None and isinstance(schedule, ClassSchedule) and plan.overrides:
            _replay(scheduler, schedule, run, rates, position)
        elif isinstance(schedule, ClassSchedule) and schedule.length_key:
            _compare_class_lengths(schedule, saved.get(schedule.length_key), run)


def _compare_class_lengths(schedule: ClassSchedule, before: int | None, run: RunLength) -> None:
    now = run.scheduler_steps(schedule.interval, schedule.frequency)
    if not before or not now or (now > before and issubclass(schedule.target, OneCycleLR)):
        return  # `check_cycle_lengths` refuses the latter.
    if abs(now - before) > bool(run.first_epoch):
        warn(
            f"{schedule.target.__name__} keeps the checkpoint's {schedule.length_key} of {before}, but "
            f"this Trainer would give it {now}. To change it, set '{schedule.length_key}: {now}' and "
            f"'interval: {schedule.interval}' in the file, with restart_override: true."
        )


def _position(plan: ResumePlan, name: str, run: RunLength, trainer: Trainer) -> int:
    """How many times the scheduler would have stepped by now."""
    interval, frequency = _cadence(schedules(plan.config)[name])
    state = plan.saved.scheduler_states.get(name, {})
    before = schedules(plan.saved.config).get(name) if plan.saved.config else None
    if _cadence(before) == (interval, frequency) and "last_epoch" in state:
        return state["last_epoch"]
    steps = (trainer.global_step - plan.start.global_step) // steps_per_update(trainer, plan.config)
    span = steps if interval == "step" else trainer.current_epoch - plan.start.epoch
    return run.scheduler_steps(interval, frequency, span) or 0


def _replay(scheduler: LRScheduler, schedule: ClassSchedule, run: RunLength, rates: list, to: int) -> None:
    """Most of torch's schedulers derive each rate from the one before, so they are stepped to their place."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        if schedule.needs_length:  # Only now is it known how much of the run is left.
            for group in scheduler.optimizer.param_groups:
                set_rate(group, float(group.get("initial_lr", group["lr"])))
            vars(scheduler).update(vars(instantiate(schedule, scheduler.optimizer, run, rates)))
        for _ in range(0 if isinstance(scheduler, ReduceLROnPlateau) else to):
            scheduler.step()


def schedules(config: Config) -> dict[str, Schedule | None]:
    return {entry.name: entry.scheduler for entry in config.entries}


def _cadence(schedule: Schedule | None) -> tuple[str | None, int]:
    return getattr(schedule, "interval", None), getattr(schedule, "frequency", 1)


def _kind(schedule: Schedule | None) -> tuple[object, ...]:
    return type(schedule), getattr(schedule, "target", None), _cadence(schedule)
