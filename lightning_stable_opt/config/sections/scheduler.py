"""The `scheduler` or `lr_scheduler` section: a named curve, a class, or one of transformers' functions."""

import math
import re
from dataclasses import replace
from fractions import Fraction
from typing import Any

from torch.optim import lr_scheduler

from lightning_stable_opt.config import classes
from lightning_stable_opt.config.errors import dotted
from lightning_stable_opt.config.schedulers import RAMPS, SHAPES, try_a_step
from lightning_stable_opt.config.schema import ClassSchedule, Duration, NamedSchedule, Schedule, Unread
from lightning_stable_opt.config.source import Document, Section, is_number, scalar

_LIGHTNING_KEYS = ("interval", "frequency", "monitor")
# Lightning's dictionary has these too. Whether a scheduler waits for a plateau shows in its class.
_DICTIONARY_KEYS = (*_LIGHTNING_KEYS, "scheduler", "name", "strict", "reduce_on_plateau")
_COMBINERS = (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)
_DEFAULT_SHARES = {"t_decay": 0.1, "t_cosine": 0.25, "t_cooldown": 0}
_MOST = {"alpha_f": 1, "alpha_s": 1, "num_cycles": 1e6, "power": math.inf}
# solo-learn has one set of keys for all of its schedules, and each ignores those of the others.
_SOLO_LEARN_KEYS = ("warmup_epochs", "warmup_start_lr", "min_lr", "lr_decay_steps", "interval")
_SOLO_LEARN_NAMES = ("warmup_cosine", "step")
_ADVICE = (
    " For another package's class, give its import path. Our own form is {name: cosine_with_warmup, "
    "t_warmup: 100}, in which optimizer.lr is the peak rate, and not a factor as in Noam's schedule."
)
# Arguments that mean the length of the run.
_LENGTH_KEYS = ("total_steps", "T_max", "num_training_steps", "max_steps", "max_iters", "max_epochs")
# transformers' functions and their copies are known by name, so the package need not be installed.
_PACKAGES = ("transformers", "torchtune", "diffusers", "")
_SPAN = ("num_warmup_steps", "num_training_steps")
_CYCLES = (*_SPAN, "num_cycles")
_OUR_KEYS = {"num_warmup_steps": "t_warmup", "num_training_steps": "t_max", "min_lr_rate": "alpha_f"}
# By its name in `get_scheduler`: the middle of each function's own name, its curve, and its arguments.
_FUNCTIONS = {
    "constant": ("constant", "constant_with_warmup", ()),
    "constant_with_warmup": ("constant", "constant_with_warmup", _SPAN[:1]),
    "linear": ("linear", "linear_decay_with_warmup", _SPAN),
    "cosine": ("cosine", "cosine_with_warmup", _CYCLES),
    "cosine_with_restarts": ("cosine_with_hard_restarts", "cosine_with_restarts", _CYCLES),
    "cosine_with_min_lr": ("cosine_with_min_lr", "cosine_with_warmup", (*_CYCLES, "min_lr", "min_lr_rate")),
    "polynomial": ("polynomial_decay", "polynomial_with_warmup", (*_SPAN, "lr_end", "power")),
}
_BY_FUNCTION = {
    f"get_{middle}_schedule{'_with_warmup' if keys else ''}": (middle, curve, keys)
    for middle, curve, keys in _FUNCTIONS.values()
}
_WITH_UNIT = re.compile(r"(.{1,60}?) ?(ba|ep|dur|sp|tok)", re.IGNORECASE)
_FORMS = "a duration: steps (100 or 100ba), 2ep, 0.05dur, 4096sp or 1_000_000tok"
# The top-level keys whose product is the amount that one optimizer step consumes.
_STEP_SIZE_KEYS = {"sp": ("global_train_batch_size",), "tok": ("global_train_batch_size", "max_seq_len")}


def read_scheduler(holder: Section, lr: object) -> Schedule | None:
    """`holder` is the section that has the key, and `lr` is its optimizer's."""
    if "scheduler" in holder and "lr_scheduler" in holder:
        raise holder.error("lr_scheduler", "give either scheduler or lr_scheduler, not both.")
    key = "lr_scheduler" if "lr_scheduler" in holder else "scheduler"
    outer = whole = holder.section(key, "{name: cosine_with_warmup, t_warmup: 100}")
    if "scheduler" in outer.values and classes.selector_of(outer.without("name").values) is None:
        outer.allow_only(_DICTIONARY_KEYS)
        whole, beside = outer.section("scheduler"), {key: key for key in _LIGHTNING_KEYS if key in outer}
        whole = whole.without(*beside).with_keys(outer, beside) if whole.values else whole
    if not whole.values or ("name" in whole.values and "name" not in whole):
        # solo-learn's files switch a schedule off in this way on purpose, and keep its keys.
        if whole.without("name", *_SOLO_LEARN_KEYS).values:
            holder.document.unread.append(Unread(f"{dotted(whole.path)} (its name is empty)", "schedule"))
        return None
    if str(path := whole.values.get("_target_")).endswith(".get_scheduler") and _is_function(str(path)):
        whole = whole.renamed({"name": "function"})  # Here it is an argument, and no second selector.
    selector, section = classes.split_selector(whole)
    schedule = _read_any(whole, selector, section, lr)
    if isinstance(schedule, ClassSchedule):
        keys = (*classes.keywords_of(schedule.target), *_LIGHTNING_KEYS)
    else:
        keys = SHAPES[schedule.name].keys if schedule.name in SHAPES else _SOLO_LEARN_KEYS
    holder.document.warn_of_strays(outer.path, keys - section.values.keys())
    if whole.path != outer.path and "name" in outer:
        schedule = replace(schedule, label=outer.text("name"))
    if whole.path != outer.path and isinstance(schedule, ClassSchedule):
        schedule = replace(schedule, strict=outer.flag("strict", True))
    return schedule


def _read_any(whole: Section, selector: str, section: Section, lr: object) -> Schedule:
    if _is_function(path := whole.text(selector)):
        return _read_function(path, section, lr)
    if classes.is_name(whole, selector):
        from_torch = classes.classes_in(lr_scheduler, lr_scheduler.LRScheduler)
        name = whole.choice(selector, [*SHAPES, *_SOLO_LEARN_NAMES, *from_torch], advice=_ADVICE)
        if name in _SOLO_LEARN_NAMES:
            return _read_solo_learn(name, section)
        if name in SHAPES:
            return _with_max_duration(_read_curve(name, section), whole.document)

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
        raise section.error(None, "it needs a logged metric to watch. Add the argument 'monitor: val/loss'.")
    return schedule


def _read_curve(name: str, section: Section, **defaults: float) -> NamedSchedule:
    """Each key is a field of `NamedSchedule`. One that is absent keeps its default."""
    # A curve may be given Lightning's keys, as long as they say what it does anyway.
    if section.choice("interval", ("step", "epoch"), "step") != "step":
        raise section.expected("interval", "step: this schedule counts steps. For epochs, write 5ep")
    if section.count("frequency", 1) != 1:
        raise section.expected("frequency", "1: this schedule advances with every step")
    section.without(*_LIGHTNING_KEYS).allow_only(SHAPES[name].keys)
    values: dict[str, Any] = {"t_warmup": Duration(0), **defaults}
    values |= {"num_cycles": 1.0} if name == "cosine_with_restarts" else {}
    for key in SHAPES[name].keys:
        if key in _DEFAULT_SHARES:
            values[key] = Duration(_DEFAULT_SHARES[key], "dur", where=section.locate(key))
        if key.startswith("t_"):
            values[key] = _read_duration(section, key) or values.get(key)
        elif key in section.values:
            values[key] = section.number(key, most=_MOST[key]) if key in _MOST else section.choice(key, RAMPS)
    return NamedSchedule(name, **values, where=section.locate())


def _with_max_duration(schedule: NamedSchedule, document: Document) -> NamedSchedule:
    """That top-level key is read only where it makes a difference."""
    t_max, parts = schedule.t_max, replace(schedule, t_max=None).durations
    is_length = t_max is None or t_max.unit == "dur"
    is_dur = t_max is not None and any(part.unit == "dur" and part.amount for part in parts)
    top = document.read(*(["max_duration"] if is_length or is_dur else []))
    if (length := _read_duration(top, "max_duration")) and length.unit == "dur":
        raise top.error("max_duration", "the length of the run cannot be a fraction of itself.")
    return replace(schedule, max_duration=length if is_length else None, one_dur=length if is_dur else None)


def _read_solo_learn(name: str, section: Section) -> Schedule:
    section.allow_only(_SOLO_LEARN_KEYS)
    section = section.without(*(key for key in _SOLO_LEARN_KEYS if key not in section))
    if name == "step":
        epochs = section.get("lr_decay_steps")
        if not isinstance(epochs, list) or not all(type(epoch) is int and epoch >= 0 for epoch in epochs):
            raise section.expected("lr_decay_steps", "a list of epochs, such as [60, 80]")
        arguments = {"milestones": epochs, "gamma": 0.1}
        return ClassSchedule(lr_scheduler.MultiStepLR, arguments, where=section.locate())
    return NamedSchedule(
        name,
        Duration(section.number("warmup_epochs", 10, most=1e9), "ep", where=section.locate("warmup_epochs")),
        warmup_start_lr=section.number("warmup_start_lr", 3e-5),
        min_lr=section.number("min_lr", 0),
        interval=section.choice("interval", ("step", "epoch"), "step"),
        where=section.locate(),
    )


def _read_class(whole: Section, other_keys: tuple[str, ...] = ()) -> ClassSchedule:
    selector, section = classes.split_selector(whole)
    target = classes.find_class(whole, selector, lr_scheduler.LRScheduler, lr_scheduler)
    function = classes.keywords_of(target).get("lr_lambda")
    if function is not None and function.default is function.empty:
        advice = "Use a named schedule, such as cosine_with_warmup, or a subclass that takes plain values."
        raise whole.error(selector, f"it needs a Python function, which a file cannot hold. {advice}")
    children: tuple[ClassSchedule, ...] = ()
    if issubclass(target, _COMBINERS):
        section.raw("schedulers")
        children = tuple(_read_class(child) for child in section.sections("schedulers"))
        other_keys += ("schedulers",)
    length_key = _missing_length(section, target)
    known = (*other_keys, length_key)
    arguments = classes.read_arguments(section.without(length_key or ""), target, other_keys, known)
    if "monitor" in classes.keywords_of(target) and "monitor" in section:
        arguments["monitor"] = section.text("monitor")  # LightningCLI's own subclass takes it too.
    schedule = ClassSchedule(target, arguments, children, length_key=length_key, where=section.locate())
    is_torchs = all(each.target.__module__ == lr_scheduler.__name__ for each in schedule.family)
    if is_torchs and not schedule.has_group_lists:
        classes.try_out(section, arguments, lambda **given: try_a_step(replace(schedule, arguments=given)))
    return schedule


def _missing_length(section: Section, target: type) -> str | None:
    """The argument that must be given the run's length, since the file leaves it open."""
    given = section.without_unset(*_LENGTH_KEYS, "epochs", "steps_per_epoch").values
    if issubclass(target, lr_scheduler.OneCycleLR):
        if "total_steps" in given or given.keys() >= {"epochs", "steps_per_epoch"}:
            return None
        return "steps_per_epoch" if "epochs" in given else "total_steps"
    required = [key for key, each in classes.keywords_of(target).items() if each.default is each.empty]
    return next((key for key in required if key in _LENGTH_KEYS and key not in given), None)


def _is_function(path: str) -> bool:
    package, _, name = path.rpartition(".")
    return package.partition(".")[0] in _PACKAGES and name.startswith("get_")


def _read_function(path: str, section: Section, lr: object) -> NamedSchedule:
    if (function := path.rpartition(".")[2]) == "get_scheduler" and "function" in section.values:
        _, name, keys = _FUNCTIONS[section.choice("function", _FUNCTIONS)]
        unused = set(_SPAN) - set(keys)  # It takes both for every name.
        section = section.flattened("scheduler_specific_kwargs").without("function", *unused)
    elif function in _BY_FUNCTION:
        _, name, keys = _BY_FUNCTION[function]
    else:
        known = ", ".join(["get_scheduler with a name", *_BY_FUNCTION])
        raise section.error(None, f"{function} is not read. Use a named schedule, or one of {known}.")
    section = section.without_unset("last_epoch", "num_training_steps", "min_lr", "min_lr_rate")
    section.without(*_LIGHTNING_KEYS).allow_only(keys)
    if keys and "num_warmup_steps" not in section:
        raise section.error("num_warmup_steps", "this key is required.")
    if "min_lr" in keys and ("min_lr" in section) == ("min_lr_rate" in section):
        raise section.error("min_lr", "give either min_lr or min_lr_rate.")

    defaults = {"power": 1.0} if "power" in keys else {}
    if "lr_end" in keys or "min_lr" in section:
        key = "lr_end" if "lr_end" in keys else "min_lr"
        if not isinstance(lr, int | float) or not (last := section.number(key, 1e-7)) < lr:
            raise section.error(key, "this must be below the optimizer's lr.")
        defaults["alpha_f"] = last / lr
    return _read_curve(name, section.without("lr_end", "min_lr").renamed(_OUR_KEYS), **defaults)


def _read_duration(section: Section, key: str) -> Duration | None:
    """None where the key is absent. Samples and tokens become steps here, rounded up."""
    if key not in section:
        return None
    amount, unit = section.get(key), None
    if isinstance(amount, str) and (match := _WITH_UNIT.fullmatch(amount)):
        amount, unit = scalar(match[1]), match[2].lower()
    if not is_number(amount) or not 0 <= amount <= 10**18:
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
    sizes = section.document.read(*size_keys)
    for size_key in size_keys:
        if size_key not in sizes:
            raise section.error(key, f"a duration in {unit} needs the top-level key {size_key}.")
    steps = math.ceil(Fraction(int(amount), math.prod(map(sizes.count, size_keys))))
    return Duration(steps, from_tokens=unit == "tok" and steps > 0, where=section.locate(key))
