"""The `scheduler` or `lr_scheduler` section."""

import math
import re
import warnings
from dataclasses import replace
from fractions import Fraction
from functools import partial

import torch
from torch.optim import lr_scheduler

from lightning_stable_opt.config import classes, dialects
from lightning_stable_opt.config.dialects import solo_learn
from lightning_stable_opt.config.schedules import SHAPES, instantiate
from lightning_stable_opt.config.schema import ClassSchedule, Duration, NamedSchedule, Schedule
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section, is_number
from lightning_stable_opt.config.source.yaml_text import scalar

_LIGHTNING_KEYS = ("interval", "frequency", "monitor")
_COMBINERS = (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)
_WITH_UNIT = re.compile(r"(.{1,60}?) ?(ba|ep|dur|sp|tok)", re.IGNORECASE)
_FORMS = "a duration: steps (100 or 100ba), 2ep, 0.05dur, 4096sp or 1_000_000tok"
_MOST = 10**18
# The top-level keys whose product is the amount that one optimizer step consumes.
_STEP_SIZE_KEYS = {"sp": ("global_train_batch_size",), "tok": ("global_train_batch_size", "max_seq_len")}


def read_scheduler(whole: Section, document: Document) -> Schedule | None:
    if not whole.values or ("name" in whole.values and "name" not in whole):
        return None
    selector, section = dialects.split_selector(whole)
    schedule = _read_any(whole, selector, section, document)
    if isinstance(schedule, ClassSchedule):
        keys = (*classes.parameters_of(schedule.target)[0], *_LIGHTNING_KEYS)
    else:
        keys = _named_keys(schedule.name) if schedule.name in SHAPES else solo_learn.SCHEDULE_KEYS
    document.warn_of_strays(str(whole.path[0]), keys - section.values.keys())
    return schedule


def _read_any(whole: Section, selector: str, section: Section, document: Document) -> Schedule:
    if dialects.is_cosine_function(whole, selector):
        return _read_cosine_function(section, document)
    if selector == "name":
        from_torch = classes.classes_in(lr_scheduler, lr_scheduler.LRScheduler)
        name = whole.choice("name", [*SHAPES, *solo_learn.SCHEDULES, *from_torch])
        if name in solo_learn.SCHEDULES:
            return solo_learn.read_schedule(name, section)
        if name in SHAPES:
            return _read_named(name, section, document)

    schedule = replace(
        _read_class(whole, _LIGHTNING_KEYS),
        interval=section.choice("interval", ("step", "epoch"), "epoch"),
        frequency=section.count("frequency", 1),
        monitor=section.text("monitor") if "monitor" in section else None,
    )
    if issubclass(schedule.target, lr_scheduler.ReduceLROnPlateau) and schedule.monitor is None:
        nested = "init_args." if selector == "class_path" else ""
        raise section.error(
            None,
            f"{schedule.target.__name__} needs the name of a logged metric to watch. "
            f"Set {whole.path[0]}.{nested}monitor, for example to val/loss.",
        )
    return schedule


def _named_keys(name: str) -> tuple[str, ...]:
    return "t_warmup", "t_max", *SHAPES[name].keys


def _read_named(name: str, section: Section, document: Document) -> NamedSchedule:
    keys = _named_keys(name)
    section.allow_only(keys)
    t_max = _read_duration(section, "t_max", document)
    max_duration = None
    if t_max is None or t_max.unit == "dur":
        top = document.read("max_duration")
        max_duration = _read_duration(top, "max_duration", document)
        if max_duration is not None and max_duration.unit == "dur":
            raise top.error("max_duration", "the length of the run cannot be a fraction of itself.")
    t_decay = _read_duration(section, "t_decay", document)
    if t_decay is None and "t_decay" in keys:
        t_decay = Duration(0.1, "dur", where=section.locate("t_decay"))
    return NamedSchedule(
        name,
        t_warmup=_read_duration(section, "t_warmup", document) or Duration(0),
        t_decay=t_decay,
        t_max=t_max,
        max_duration=max_duration,
        alpha_f=section.number("alpha_f", 0, most=1),
        power=section.number("power", 2),
        where=section.locate(),
    )


def _read_cosine_function(section: Section, document: Document) -> NamedSchedule:
    section.allow_only(("num_warmup_steps", "num_training_steps", "num_cycles"))
    if section.number("num_cycles", 0.5) != 0.5:
        raise section.expected("num_cycles", "0.5, the single fall to zero that cosine_with_warmup makes")
    warmup = _read_duration(section, "num_warmup_steps", document)
    if warmup is None:
        raise section.error("num_warmup_steps", "this key is required.")
    t_max = _read_duration(section, "num_training_steps", document)
    return NamedSchedule("cosine_with_warmup", warmup, t_max=t_max, where=section.locate())


def _read_duration(section: Section, key: str, document: Document) -> Duration | None:
    """None where the key is absent. Samples and tokens become steps here, rounded up."""
    if key not in section:
        return None
    amount, unit = section.get(key), None
    if isinstance(amount, str) and (match := _WITH_UNIT.fullmatch(amount)):
        amount, unit = scalar(match[1]), match[2].lower()
    if not is_number(amount) or not 0 <= amount <= _MOST:
        raise section.expected(key, _FORMS)
    if unit is None and isinstance(amount, float) and 0 < amount <= 1:
        raise section.error(key, f"{amount} has no unit. For a fraction of the run, write {amount}dur.")
    if unit == "dur" and amount > 1:
        raise section.expected(key, "a fraction of the run, from 0dur to 1dur")
    if unit in ("ep", "dur"):
        return Duration(amount, unit, where=section.locate(key))
    if amount != int(amount):
        raise section.expected(key, "a whole number of steps, samples or tokens")

    size_keys = _STEP_SIZE_KEYS.get(unit or "ba", ()) if amount else ()
    sizes = document.read(*size_keys)
    for size_key in size_keys:
        if size_key not in sizes:
            raise section.error(key, f"a duration in {unit} needs the top-level key {size_key}.")
    steps = math.ceil(Fraction(int(amount), math.prod(map(sizes.count, size_keys))))
    return Duration(steps, from_tokens=unit == "tok" and steps > 0, where=section.locate(key))


def _read_class(whole: Section, other_keys: tuple[str, ...] = ()) -> ClassSchedule:
    selector, section = dialects.split_selector(whole)
    target = classes.find_class(whole, selector, lr_scheduler.LRScheduler, lr_scheduler)
    children: tuple[ClassSchedule, ...] = ()
    if issubclass(target, _COMBINERS):
        section.raw("schedulers")
        children = tuple(_read_class(child) for child in section.sections("schedulers"))
        other_keys += ("schedulers",)
    arguments = classes.read_arguments(section, target, other_keys)
    if "monitor" in classes.parameters_of(target)[0] and "monitor" in section:
        arguments["monitor"] = section.text("monitor")  # LightningCLI's own subclass takes it too.
    classes.require_arguments(section, target, [*arguments, *other_keys])
    schedule = ClassSchedule(target, arguments, children, where=section.locate())
    if _is_from_torch(schedule) and not schedule.has_group_lists:
        classes.try_out(section, arguments, partial(_take_a_step, schedule))
    return schedule


def _is_from_torch(schedule: ClassSchedule) -> bool:
    return schedule.target.__module__ == lr_scheduler.__name__ and all(map(_is_from_torch, schedule.children))


def _take_a_step(schedule: ClassSchedule, /, **arguments: object) -> None:
    optimizer = torch.optim.SGD([classes.stand_in_parameter()], lr=1.0, momentum=0.9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scheduler = instantiate(replace(schedule, arguments=arguments), optimizer)
        scheduler.step(*([0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []))
