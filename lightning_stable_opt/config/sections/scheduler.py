"""The `scheduler` or `lr_scheduler` section."""

import warnings
from dataclasses import replace
from functools import partial

import torch
from torch.optim import lr_scheduler

from lightning_stable_opt.config import classes, dialects
from lightning_stable_opt.config.dialects import solo_learn
from lightning_stable_opt.config.schedulers import LENGTH_KEYS, instantiate
from lightning_stable_opt.config.schedules import RAMPS, SHAPES
from lightning_stable_opt.config.schema import (
    ClassSchedule,
    Duration,
    NamedSchedule,
    OptimizerConfig,
    RunLength,
    Schedule,
)
from lightning_stable_opt.config.sections.durations import read_duration, read_max_duration
from lightning_stable_opt.config.sections.schedule_functions import as_function, is_function, read_function
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section

_LIGHTNING_KEYS = ("interval", "frequency", "monitor")
# Lightning's dictionary has these too. Whether a scheduler waits for a plateau shows in its class.
_DICTIONARY_KEYS = (*_LIGHTNING_KEYS, "scheduler", "name", "strict", "reduce_on_plateau")
_COMBINERS = (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)
_DEFAULT_SHARES = {"t_decay": 0.1, "t_cosine": 0.25, "t_cooldown": 0}
_ANY_RUN = RunLength(10**9, (1000,), epochs=10**6)


def scheduler_key(holder: Section) -> str:
    if "scheduler" in holder and "lr_scheduler" in holder:
        raise holder.error("lr_scheduler", "give either scheduler or lr_scheduler, not both.")
    return "lr_scheduler" if "lr_scheduler" in holder or "scheduler" not in holder.values else "scheduler"


def read_scheduler(holder: Section, optimizer: OptimizerConfig, document: Document) -> Schedule | None:
    """`holder` is the section that has the key."""
    key = scheduler_key(holder)
    if isinstance(holder.get(key) if key in holder else None, str):
        raise holder.expected(key, "a section, such as {name: cosine_with_warmup, t_warmup: 100}")
    outer = whole = holder.section(key)
    if "scheduler" in outer.values and dialects.selector_of(outer.without("name").values) is None:
        outer.allow_only(_DICTIONARY_KEYS)
        whole = outer.section("scheduler")
        whole = whole.joined(outer, _LIGHTNING_KEYS) if whole.values else whole
    if not whole.values or ("name" in whole.values and "name" not in whole):
        return None
    whole = as_function(whole)
    selector, section = dialects.split_selector(whole)
    schedule = _read_any(whole, selector, section, optimizer, document)
    if isinstance(schedule, ClassSchedule):
        keys = (*classes.parameters_of(schedule.target)[0], *_LIGHTNING_KEYS)
    else:
        keys = _named_keys(schedule.name) if schedule.name in SHAPES else solo_learn.SCHEDULE_KEYS
    document.warn_of_strays(outer.path, keys - section.values.keys())
    if whole.path != outer.path and "name" in outer:
        schedule = replace(schedule, label=outer.text("name"))
    if whole.path != outer.path and isinstance(schedule, ClassSchedule):
        schedule = replace(schedule, strict=outer.flag("strict", True))
    return schedule


def _read_any(
    whole: Section, selector: str, section: Section, optimizer: OptimizerConfig, document: Document
) -> Schedule:
    if is_function(path := whole.text(selector)):
        return read_function(path, _without_pace(section), optimizer, document)
    if dialects.is_name(whole, selector):
        from_torch = classes.classes_in(lr_scheduler, lr_scheduler.LRScheduler)
        name = whole.choice(selector, [*SHAPES, *solo_learn.SCHEDULES, *from_torch])
        if name in solo_learn.SCHEDULES:
            return solo_learn.read_schedule(name, section)
        if name in SHAPES:
            return _read_named(name, _without_pace(section), document)

    schedule = _read_class(whole, _LIGHTNING_KEYS)
    counts_steps = "steps" in (schedule.length_key or "")
    schedule = replace(
        schedule,
        interval=section.choice("interval", ("step", "epoch"), "step" if counts_steps else "epoch"),
        interval_stated="interval" in section,
        frequency=section.count("frequency", 1),
        monitor=section.text("monitor") if "monitor" in section else None,
    )
    if issubclass(schedule.target, lr_scheduler.ReduceLROnPlateau) and schedule.monitor is None:
        nested = ("init_args",) if selector == "class_path" else ()
        raise section.error(
            None,
            f"{schedule.target.__name__} needs the name of a logged metric to watch. "
            f"Set {'.'.join(map(str, whole.path + nested))}.monitor, for example to val/loss.",
        )
    return schedule


def _without_pace(section: Section) -> Section:
    """A curve may be given Lightning's keys, as long as they say what it does anyway."""
    if section.choice("interval", ("step", "epoch"), "step") != "step":
        raise section.expected("interval", "step: this schedule counts steps. For epochs, write 5ep")
    if section.count("frequency", 1) != 1:
        raise section.expected("frequency", "1: this schedule advances with every step")
    return section.without(*_LIGHTNING_KEYS)


def _named_keys(name: str) -> tuple[str, ...]:
    return "t_warmup", "t_max", *SHAPES[name].keys


def _read_named(name: str, section: Section, document: Document) -> NamedSchedule:
    keys = _named_keys(name)
    section.allow_only(keys)
    t_max = read_duration(section, "t_max", document)
    parts = {
        key: read_duration(section, key, document) or Duration(share, "dur", where=section.locate(key))
        for key, share in _DEFAULT_SHARES.items()
        if key in keys
    }
    t_warmup = read_duration(section, "t_warmup", document) or Duration(0)
    has_shares = any(part.unit == "dur" and part.amount for part in (t_warmup, *parts.values()))
    return NamedSchedule(
        name,
        t_warmup=t_warmup,
        t_decay=parts.get("t_decay"),
        t_cosine=parts.get("t_cosine"),
        t_cooldown=parts.get("t_cooldown"),
        t_max=t_max,
        max_duration=read_max_duration(document) if t_max is None or t_max.unit == "dur" else None,
        one_dur=read_max_duration(document) if t_max is not None and has_shares else None,
        alpha_f=section.number("alpha_f", 0, most=1),
        alpha_s=section.number("alpha_s", 0, most=1),
        power=section.number("power", 2),
        num_cycles=section.number("num_cycles", 1 if name == "cosine_with_restarts" else 0.5, most=1e6),
        warmup_schedule=section.choice("warmup_schedule", RAMPS, "linear"),
        cooldown_schedule=section.choice("cooldown_schedule", RAMPS, "linear"),
        where=section.locate(),
    )


def _read_class(whole: Section, other_keys: tuple[str, ...] = ()) -> ClassSchedule:
    selector, section = dialects.split_selector(whole)
    target = classes.find_class(whole, selector, lr_scheduler.LRScheduler, lr_scheduler)
    function = classes.parameters_of(target)[0].get("lr_lambda")
    if function is not None and function.default is function.empty:
        raise whole.error(
            selector,
            f"{target.__name__} needs a Python function, which a file cannot hold. Use a named schedule "
            f"({', '.join(SHAPES)}), or name a subclass of your own that takes plain values.",
        )
    children: tuple[ClassSchedule, ...] = ()
    if issubclass(target, _COMBINERS):
        section.raw("schedulers")
        children = tuple(_read_class(child) for child in section.sections("schedulers"))
        other_keys += ("schedulers",)
    length_key = _missing_length(section, target)
    arguments = classes.read_arguments(section.without(length_key or ""), target, other_keys)
    if "monitor" in classes.parameters_of(target)[0] and "monitor" in section:
        arguments["monitor"] = section.text("monitor")  # LightningCLI's own subclass takes it too.
    classes.require_arguments(section, target, [*arguments, *other_keys, length_key or ""])
    schedule = ClassSchedule(target, arguments, children, length_key=length_key, where=section.locate())
    if _is_from_torch(schedule) and not schedule.has_group_lists:
        classes.try_out(section, arguments, partial(_take_a_step, schedule))
    return schedule


def _missing_length(section: Section, target: type) -> str | None:
    """The argument that must be given the run's length, since the file leaves it open."""
    given = section.without_unset(*LENGTH_KEYS, "epochs", "steps_per_epoch").values
    if issubclass(target, lr_scheduler.OneCycleLR):
        if "total_steps" in given or given.keys() >= {"epochs", "steps_per_epoch"}:
            return None
        return "steps_per_epoch" if "epochs" in given else "total_steps"
    required = [key for key, each in classes.parameters_of(target)[0].items() if each.default is each.empty]
    return next((key for key in required if key in LENGTH_KEYS and key not in given), None)


def _is_from_torch(schedule: ClassSchedule) -> bool:
    return schedule.target.__module__ == lr_scheduler.__name__ and all(map(_is_from_torch, schedule.children))


def _take_a_step(schedule: ClassSchedule, /, **arguments: object) -> None:
    optimizer = torch.optim.SGD([classes.stand_in_parameter()], lr=1.0, momentum=0.9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scheduler = instantiate(replace(schedule, arguments=arguments), optimizer, _ANY_RUN)
        scheduler.step(*([0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []))
