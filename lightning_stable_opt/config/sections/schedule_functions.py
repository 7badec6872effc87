"""transformers' `get_*_schedule_with_warmup` functions, and their copies, as the curves that they make.

They are known by name, so the package need not be installed.
"""

from dataclasses import replace

from lightning_stable_opt.config.classes import default_of
from lightning_stable_opt.config.dialects import flatten
from lightning_stable_opt.config.errors import did_you_mean
from lightning_stable_opt.config.schema import Duration, NamedSchedule, OptimizerConfig
from lightning_stable_opt.config.sections.durations import read_duration
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section

_PACKAGES = ("transformers", "torchtune", "diffusers", "")
_SPAN = ("num_warmup_steps", "num_training_steps")
# Each function's curve, and its arguments.
FUNCTIONS = {
    "get_constant_schedule": ("constant_with_warmup", ()),
    "get_constant_schedule_with_warmup": ("constant_with_warmup", ("num_warmup_steps",)),
    "get_linear_schedule_with_warmup": ("linear_decay_with_warmup", _SPAN),
    "get_cosine_schedule_with_warmup": ("cosine_with_warmup", (*_SPAN, "num_cycles")),
    "get_cosine_with_hard_restarts_schedule_with_warmup": ("cosine_with_restarts", (*_SPAN, "num_cycles")),
    "get_cosine_with_min_lr_schedule_with_warmup": (
        "cosine_with_warmup",
        (*_SPAN, "num_cycles", "min_lr", "min_lr_rate"),
    ),
    "get_polynomial_decay_schedule_with_warmup": ("polynomial_with_warmup", (*_SPAN, "lr_end", "power")),
}
# The names that `get_scheduler` has for them.
_BY_NAME = {
    "constant": "get_constant_schedule",
    "constant_with_warmup": "get_constant_schedule_with_warmup",
    "linear": "get_linear_schedule_with_warmup",
    "cosine": "get_cosine_schedule_with_warmup",
    "cosine_with_restarts": "get_cosine_with_hard_restarts_schedule_with_warmup",
    "cosine_with_min_lr": "get_cosine_with_min_lr_schedule_with_warmup",
    "polynomial": "get_polynomial_decay_schedule_with_warmup",
}


def as_function(section: Section) -> Section:
    """`get_scheduler` with a `name`, as the function that it would call. Any other section is unchanged."""
    path = section.values.get("_target_")
    if not (isinstance(path, str) and is_function(path) and path.endswith(".get_scheduler")):
        return section
    function = _BY_NAME[section.choice("name", _BY_NAME)]
    unused = set(_SPAN) - set(FUNCTIONS[function][1])  # it takes both for every name
    rest = flatten(section, "scheduler_specific_kwargs").without("name", *unused)
    return replace(rest, values={**rest.values, "_target_": function})


def is_function(path: str) -> bool:
    package, _, name = path.rpartition(".")
    return package.partition(".")[0] in _PACKAGES and name.startswith("get_")


def read_function(
    path: str, section: Section, optimizer: OptimizerConfig, document: Document
) -> NamedSchedule:
    function = path.rpartition(".")[2]
    if function not in FUNCTIONS:
        raise section.error(
            None,
            f"the function {function} is not read.{did_you_mean(function, FUNCTIONS)} "
            f"Use a named schedule, or one of {', '.join(FUNCTIONS)}.",
        )
    name, keys = FUNCTIONS[function]
    section = section.without_unset("last_epoch", "num_training_steps", "min_lr", "min_lr_rate")
    section.allow_only(keys)
    if keys and "num_warmup_steps" not in section:
        raise section.error("num_warmup_steps", "this key is required.")
    if "min_lr" in keys and ("min_lr" in section) == ("min_lr_rate" in section):
        raise section.error("min_lr", "give either min_lr or min_lr_rate.")

    alpha_f = section.number("min_lr_rate", 0, most=1)
    if "lr_end" in keys or "min_lr" in section:
        key, peak = "lr_end" if "lr_end" in keys else "min_lr", default_of(optimizer, "lr")
        if not isinstance(peak, int | float) or not (last := section.number(key, 1e-7)) < peak:
            raise section.error(key, "this must be below the optimizer's lr.")
        alpha_f = last / peak
    return NamedSchedule(
        name,
        t_warmup=read_duration(section, "num_warmup_steps", document) or Duration(0),
        t_max=read_duration(section, "num_training_steps", document),
        alpha_f=alpha_f,
        power=section.number("power", 1 if "power" in keys else 2),
        num_cycles=section.number("num_cycles", 1 if name == "cosine_with_restarts" else 0.5, most=1e6),
        where=section.locate(),
    )
