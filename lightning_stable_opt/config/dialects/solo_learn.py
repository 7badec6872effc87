"""The dialect of solo-learn, the main home of LARS under Lightning."""

from dataclasses import replace

from torch.optim.lr_scheduler import MultiStepLR

from lightning_stable_opt.config.classes import parameters_of
from lightning_stable_opt.config.dialects import flatten
from lightning_stable_opt.config.schema import (
    ClassSchedule,
    Duration,
    GroupConfig,
    NamedSchedule,
    OptimizerConfig,
    Schedule,
)
from lightning_stable_opt.config.source.section import Section
from lightning_stable_opt.optim.lars import LARS

OPTIMIZER_KEYS = ("batch_size", "classifier_lr", "kwargs", "exclude_bias_n_norm_wd")
SCHEDULES = ("warmup_cosine", "step")
_LARS_KEYS = {"eta": "trust_coeff", "clip_lr": "trust_clip"}
# solo-learn has one set of keys for all of its schedules, and each ignores those of the others.
SCHEDULE_KEYS = ("warmup_epochs", "warmup_start_lr", "min_lr", "lr_decay_steps", "interval")


def translate_optimizer(section: Section, start: OptimizerConfig) -> tuple[Section, OptimizerConfig]:
    """Move what solo-learn's own keys say into the configuration; the section returned is in our form."""
    if not any(key in section.values for key in OPTIMIZER_KEYS):
        return section, start
    section = flatten(section, "kwargs")
    theirs, section = section, section.without(*OPTIMIZER_KEYS)
    arguments = dict(start.arguments)
    vectors: dict[str, object] = {"weight_decay": 0.0} if theirs.flag("exclude_bias_n_norm_wd") else {}
    if start.target is LARS:
        arguments["momentum"] = 0.9
    if start.target is LARS and arguments.get("adapt", True):
        arguments["always_adapt"] = True
        if section.flag("exclude_bias_n_norm"):
            vectors = {"weight_decay": 0.0, "adapt": False}
        section = _with_our_lars_keys(section.without("exclude_bias_n_norm"))

    groups: tuple[GroupConfig, ...] = ()
    if "classifier_lr" in theirs:
        own: dict[str, object] = {"lr": theirs.number("classifier_lr")}
        if "weight_decay" in parameters_of(start.target)[0]:
            own["weight_decay"] = 0.0
        patterns = ("classifier.*", "*.classifier.*")
        groups = (GroupConfig("classifier", patterns, own, False, theirs.locate("classifier_lr")),)
    batch_size = theirs.count("batch_size") if "batch_size" in theirs else None
    config = replace(
        start, arguments=arguments, groups=groups, vector_arguments=vectors, batch_size=batch_size
    )
    return section, config


def _with_our_lars_keys(section: Section) -> Section:
    values, moved = dict(section.values), dict(section.moved)
    for theirs, ours in _LARS_KEYS.items():
        if theirs in values:
            if ours in values:
                raise section.error(theirs, f"duplicate key: it means the same as {ours}.")
            values[ours], moved[ours] = values.pop(theirs), section.path_to(theirs)
    section = replace(section, values=values, moved=moved)
    section.refuse_near_misses([*_LARS_KEYS, "exclude_bias_n_norm"], cutoff=0.8)
    return section


def read_schedule(name: str, section: Section) -> Schedule:
    section.allow_only(SCHEDULE_KEYS)
    section = section.without(*(key for key in SCHEDULE_KEYS if key not in section))
    if name == "step":
        epochs = section.get("lr_decay_steps")
        if not isinstance(epochs, list) or not all(type(epoch) is int and epoch >= 0 for epoch in epochs):
            raise section.expected("lr_decay_steps", "a list of epochs, such as [60, 80]")
        return ClassSchedule(MultiStepLR, {"milestones": epochs, "gamma": 0.1}, where=section.locate())
    return NamedSchedule(
        name,
        Duration(section.number("warmup_epochs", 10, most=1e9), "ep", where=section.locate("warmup_epochs")),
        warmup_start_lr=section.number("warmup_start_lr", 3e-5),
        min_lr=section.number("min_lr", 0),
        interval=section.choice("interval", ("step", "epoch"), "step"),
        where=section.locate(),
    )
