"""The `scheduler` or `lr_scheduler` section: a named curve, a class, or one of transformers' functions."""

import math
import re
from dataclasses import replace
from fractions import Fraction
from functools import partial

import torch
from torch.optim import lr_scheduler

from lightning_stable_opt.config import classes, dialects
from lightning_stable_opt.config.classes import arguments_of
from lightning_stable_opt.config.curves import RAMPS, SHAPES
from lightning_stable_opt.config.errors import did_you_mean, dotted
from lightning_stable_opt.config.scheduler_classes import LENGTH_KEYS, instantiate, take_step
from lightning_stable_opt.config.schema import (
    ClassSchedule,
    Duration,
    NamedSchedule,
    OptimizerConfig,
    RunLength,
    Schedule,
    Unread,
)
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section, is_number
from lightning_stable_opt.config.source.yaml_text import scalar

_LIGHTNING_KEYS = ("interval", "frequency", "monitor")
# Lightning's dictionary has these too. Whether a scheduler waits for a plateau shows in its class.
_DICTIONARY_KEYS = (*_LIGHTNING_KEYS, "scheduler", "name", "strict", "reduce_on_plateau")
_COMBINERS = (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)
_DEFAULT_SHARES = {"t_decay": 0.1, "t_cosine": 0.25, "t_cooldown": 0}
_ADVICE = (
    " For another package's class, give its import path. Our own form is {name: cosine_with_warmup, "
    "t_warmup: 100}, in which optimizer.lr is the peak rate, and not a factor as in Noam's schedule."
)
_ANY_RUN = RunLength(10**9, (1000,), epochs=10**6)
# transformers' functions and their copies are known by name, so the package need not be installed.
_PACKAGES = ("transformers", "torchtune", "diffusers", "")
_SPAN = ("num_warmup_steps", "num_training_steps")
# Each function's name in `get_scheduler`, its curve, and its arguments.
_FUNCTIONS = {
    "get_constant_schedule": ("constant", "constant_with_warmup", ()),
    "get_constant_schedule_with_warmup": ("constant_with_warmup", "constant_with_warmup", _SPAN[:1]),
    "get_linear_schedule_with_warmup": ("linear", "linear_decay_with_warmup", _SPAN),
    "get_cosine_schedule_with_warmup": ("cosine", "cosine_with_warmup", (*_SPAN, "num_cycles")),
    "get_cosine_with_hard_restarts_schedule_with_warmup": (
        "cosine_with_restarts",
        "cosine_with_restarts",
        (*_SPAN, "num_cycles"),
    ),
    "get_cosine_with_min_lr_schedule_with_warmup": (
        "cosine_with_min_lr",
        "cosine_with_warmup",
        (*_SPAN, "num_cycles", "min_lr", "min_lr_rate"),
    ),
    "get_polynomial_decay_schedule_with_warmup": (
        "polynomial",
        "polynomial_with_warmup",
        (*_SPAN, "lr_end", "power"),
    ),
}
_WITH_UNIT = re.compile(r"(.{1,60}?) ?(ba|ep|dur|sp|tok)", re.IGNORECASE)
_FORMS = "a duration: steps (100 or 100ba), 2ep, 0.05dur, 4096sp or 1_000_000tok"
_MOST = 10**18
# The top-level keys whose product is the amount that one optimizer step consumes.
_STEP_SIZE_KEYS = {"sp": ("global_train_batch_size",), "tok": ("global_train_batch_size", "max_seq_len")}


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
        # solo-learn's files switch a schedule off in this way on purpose, and keep its keys.
        if whole.without("name", *dialects.SOLO_LEARN_SCHEDULE_KEYS).values:
            document.unread.append(Unread(f"{dotted(whole.path)} (its name is empty)", "schedule"))
        return None
    whole = _as_function(whole)
    selector, section = dialects.split_selector(whole)
    schedule = _read_any(whole, selector, section, optimizer, document)
    if isinstance(schedule, ClassSchedule):
        keys = (*classes.keywords_of(schedule.target), *_LIGHTNING_KEYS)
    else:
        keys = _named_keys(schedule.name) if schedule.name in SHAPES else dialects.SOLO_LEARN_SCHEDULE_KEYS
    document.warn_of_strays(outer.path, keys - section.values.keys())
    if whole.path != outer.path and "name" in outer:
        schedule = replace(schedule, label=outer.text("name"))
    if whole.path != outer.path and isinstance(schedule, ClassSchedule):
        schedule = replace(schedule, strict=outer.flag("strict", True))
    return schedule


def _read_any(
    whole: Section, selector: str, section: Section, optimizer: OptimizerConfig, document: Document
) -> Schedule:
    if _is_function(path := whole.text(selector)):
        return _read_function(path, _without_lightning_keys(section), optimizer, document)
    if dialects.is_name(whole, selector):
        from_torch = classes.classes_in(lr_scheduler, lr_scheduler.LRScheduler)
        name = whole.choice(selector, [*SHAPES, *dialects.SOLO_LEARN_SCHEDULES, *from_torch], advice=_ADVICE)
        if name in dialects.SOLO_LEARN_SCHEDULES:
            return dialects.read_solo_learn_schedule(name, section)
        if name in SHAPES:
            return _read_named(name, _without_lightning_keys(section), document)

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


def _without_lightning_keys(section: Section) -> Section:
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
    t_max = _read_duration(section, "t_max", document)
    parts = {
        key: _read_duration(section, key, document) or Duration(share, "dur", where=section.locate(key))
        for key, share in _DEFAULT_SHARES.items()
        if key in keys
    }
    t_warmup = _read_duration(section, "t_warmup", document) or Duration(0)
    has_shares = any(part.unit == "dur" and part.amount for part in (t_warmup, *parts.values()))
    return NamedSchedule(
        name,
        t_warmup=t_warmup,
        t_decay=parts.get("t_decay"),
        t_cosine=parts.get("t_cosine"),
        t_cooldown=parts.get("t_cooldown"),
        t_max=t_max,
        max_duration=_read_max_duration(document) if t_max is None or t_max.unit == "dur" else None,
        one_dur=_read_max_duration(document) if t_max is not None and has_shares else None,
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
    function = classes.keywords_of(target).get("lr_lambda")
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
    if "monitor" in classes.keywords_of(target) and "monitor" in section:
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
    required = [key for key, each in classes.keywords_of(target).items() if each.default is each.empty]
    return next((key for key in required if key in LENGTH_KEYS and key not in given), None)


def _is_from_torch(schedule: ClassSchedule) -> bool:
    return schedule.target.__module__ == lr_scheduler.__name__ and all(map(_is_from_torch, schedule.children))


def _take_a_step(schedule: ClassSchedule, /, **arguments: object) -> None:
    optimizer = torch.optim.SGD([classes.stand_in_parameter()], lr=1.0, momentum=0.9)
    take_step(instantiate(replace(schedule, arguments=arguments), optimizer, _ANY_RUN))


def _as_function(section: Section) -> Section:
    """`get_scheduler` with a `name`, as the function that it would call. Any other section is unchanged."""
    path = section.values.get("_target_")
    if not (isinstance(path, str) and _is_function(path) and path.endswith(".get_scheduler")):
        return section
    by_name = {name: function for function, (name, _, _) in _FUNCTIONS.items()}
    function = by_name[section.choice("name", by_name)]
    unused = set(_SPAN) - set(_FUNCTIONS[function][2])  # it takes both for every name
    rest = dialects.flatten(section, "scheduler_specific_kwargs").without("name", *unused)
    return replace(rest, values={**rest.values, "_target_": function})


def _is_function(path: str) -> bool:
    package, _, name = path.rpartition(".")
    return package.partition(".")[0] in _PACKAGES and name.startswith("get_")


def _read_function(
    path: str, section: Section, optimizer: OptimizerConfig, document: Document
) -> NamedSchedule:
    function = path.rpartition(".")[2]
    if function not in _FUNCTIONS:
        raise section.error(
            None,
            f"the function {function} is not read.{did_you_mean(function, _FUNCTIONS)} "
            f"Use a named schedule, or one of {', '.join(_FUNCTIONS)}.",
        )
    _, name, keys = _FUNCTIONS[function]
    section = section.without_unset("last_epoch", "num_training_steps", "min_lr", "min_lr_rate")
    section.allow_only(keys)
    if keys and "num_warmup_steps" not in section:
        raise section.lacks("num_warmup_steps")
    if "min_lr" in keys and ("min_lr" in section) == ("min_lr_rate" in section):
        raise section.error("min_lr", "give either min_lr or min_lr_rate.")

    alpha_f = section.number("min_lr_rate", 0, most=1)
    if "lr_end" in keys or "min_lr" in section:
        key, peak = "lr_end" if "lr_end" in keys else "min_lr", arguments_of(optimizer).get("lr")
        if not isinstance(peak, int | float) or not (last := section.number(key, 1e-7)) < peak:
            raise section.error(key, "this must be below the optimizer's lr.")
        alpha_f = last / peak
    return NamedSchedule(
        name,
        t_warmup=_read_duration(section, "num_warmup_steps", document) or Duration(0),
        t_max=_read_duration(section, "num_training_steps", document),
        alpha_f=alpha_f,
        power=section.number("power", 1 if "power" in keys else 2),
        num_cycles=section.number("num_cycles", 1 if name == "cosine_with_restarts" else 0.5, most=1e6),
        where=section.locate(),
    )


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


def _read_max_duration(document: Document) -> Duration | None:
    top = document.read("max_duration")
    length = _read_duration(top, "max_duration", document)
    if length is not None and length.unit == "dur":
        raise top.error("max_duration", "the length of the run cannot be a fraction of itself.")
    return length
