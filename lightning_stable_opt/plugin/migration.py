"""The mixin's part of a checkpoint, in today's form. Only this file knows what version 0.1.0 did otherwise.

A run that began under that version keeps its rules, also through later checkpoints:

- `dur` was a share of `t_max`, even beside `max_duration`.
- `reset_time` was not read, and schedules began at step 0.
- Our equal modes were built in place of torch's AdamW and SGD.
"""

from dataclasses import replace
from inspect import signature
from typing import Any

import torch

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config.classes import NAMED_OPTIMIZERS
from lightning_stable_opt.config.schema import Config, Entry, NamedSchedule
from lightning_stable_opt.plugin.mixin import record
from lightning_stable_opt.plugin.mixin.optimizers import Start
from lightning_stable_opt.plugin.mixin.resume import SavedRun, schedules

_EQUAL_MODES: dict[type, str] = {torch.optim.AdamW: "adamw", torch.optim.SGD: "sgd"}


def migrate(checkpoint: dict[str, Any], current: Config) -> tuple[SavedRun, Config]:
    """The run in the checkpoint, and what the `current` file means for that run."""
    own: record.Record = checkpoint.get(record.KEY, {})
    timing: record.Timing | None = checkpoint.get(record.TIMING_KEY)
    saved = record.config_in(own) if "config" in own else None
    if saved and not (timing and timing["dur_of_max_duration"]):
        saved, as_before = saved.with_entries(_with_dur_of_t_max), current.with_entries(_with_dur_of_t_max)
        if schedules(as_before) == schedules(saved) != schedules(current):
            current = as_before
            inform("In this run 'dur' stays a share of t_max, as it was when the run began.")
    if saved and not timing and current.reset_time and not record.differences(saved, current):
        current = replace(current, reset_time=False)
        warn(
            f"reset_time: the checkpoint has the settings of {current.source} and is from a release that did "
            "not read this key, so it keeps its curve. To restart the schedule, change it, as with t_max."
        )
    states = checkpoint.get("lr_schedulers", [])
    joint = {name: each for state in states for name, each in state.get("entries", {}).items()}
    scheduled = (name for name, schedule in schedules(saved or current).items() if schedule is not None)
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    run = SavedRun(
        config=saved,
        classes=own.get("optimizer"),
        groups=own.get("groups"),
        start=Start(timing["global_step"], timing["epoch"]) if timing else Start(),
        reached=Start(checkpoint.get("global_step", 0), checkpoint.get("epoch", 0)),
        scheduler_states=joint or dict(zip(scheduled, states, strict=False)),
        has_loader_state="combined_loader" in loop.get("state_dict", {}),
    )
    return run, current


def with_saved_class(config: Config, saved: SavedRun) -> Config:
    """The configuration to build, so that the optimizer can take the saved state."""
    optimizer = config.optimizer
    name = _EQUAL_MODES.get(optimizer.target)
    if not name or saved.classes != NAMED_OPTIMIZERS[name][0].__name__:
        return config
    target, defaults = NAMED_OPTIMIZERS[name]

    def carry(arguments: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in arguments.items() if key in signature(target).parameters}

    inform(f"Resuming with {saved.classes} in place of {optimizer.target.__name__}, as saved.")
    groups = tuple(replace(group, arguments=carry(group.arguments)) for group in optimizer.groups)
    arguments = {**defaults, **carry(optimizer.arguments)}
    return replace(config, optimizer=replace(optimizer, target=target, arguments=arguments, groups=groups))


def _with_dur_of_t_max(entry: Entry) -> Entry:
    if not isinstance(entry.scheduler, NamedSchedule):
        return entry
    return replace(entry, scheduler=replace(entry.scheduler, one_dur=None))
