"""Other projects' ways to name a class and give its arguments, and solo-learn's own keys.

| Project      | Recognised by                                                    |
|--------------|------------------------------------------------------------------|
| Hydra        | `_target_`                                                       |
| torchtune    | `_component_`                                                    |
| LightningCLI | `class_path`                                                     |
| many others  | `type`, `target` or `class`; arguments under `args` or `params`  |
| solo-learn   | one of `SOLO_LEARN_KEYS`, or of `SOLO_LEARN_SCHEDULES`           |
"""

from collections.abc import Container
from dataclasses import replace

from torch.optim.lr_scheduler import MultiStepLR

from lightning_stable_opt.config.classes import keywords_of
from lightning_stable_opt.config.errors import dotted
from lightning_stable_opt.config.schema import (
    ClassSchedule,
    Duration,
    GroupConfig,
    NamedSchedule,
    OptimizerConfig,
)
from lightning_stable_opt.config.source.section import Section
from lightning_stable_opt.optim.lars import LARS

SELECTORS = ("name", "_target_", "_component_", "class_path")
# These count only where none of the above is given, since a class may have arguments of these names.
_PLAIN_SELECTORS = ("type", "target", "class", "class_name")
_HYDRA_SWITCHES = ("_partial_", "_convert_", "_recursive_")
_CLI_ARGUMENTS = ("init_args", "dict_kwargs")
_ARGUMENTS = ("args", "params", "init_args")
_CLI_ADVICE = (
    " If LightningCLI's command line set this key, it has dropped the section's others: "
    "pass such changes to load_config as overrides."
)
SOLO_LEARN_KEYS = ("batch_size", "classifier_lr", "kwargs", "exclude_bias_n_norm_wd")
SOLO_LEARN_SCHEDULES = ("warmup_cosine", "step")
_LARS_KEYS = {"eta": "trust_coeff", "clip_lr": "trust_clip"}
# solo-learn has one set of keys for all of its schedules, and each ignores those of the others.
SOLO_LEARN_SCHEDULE_KEYS = ("warmup_epochs", "warmup_start_lr", "min_lr", "lr_decay_steps", "interval")


def selector_of(values: Container[str]) -> str | None:
    return next((key for key in (*SELECTORS, *_PLAIN_SELECTORS) if key in values), None)


def is_name(section: Section, selector: str) -> bool:
    """Whether the selector may hold one of our own names, and not only a class."""
    return selector in ("name", "type") and "." not in section.text(selector)


def split_selector(section: Section) -> tuple[str, Section]:
    """The key that says what to build, and all the other keys in one flat section."""
    selectors = [key for key in SELECTORS if key in section.values]
    if len(selectors) > 1:
        raise section.error(selectors[0], f"give either {selectors[0]} or {selectors[1]}, not both.")
    if (selector := selector_of(section.values)) is None:
        section.refuse_near_misses(SELECTORS, cutoff=0.7)
        # jsonargparse replaces a nested mapping by the one key that the command line gives, as text.
        from_cli = len(section.values) == 1 and all(isinstance(v, str) for v in section.values.values())
        advice = _CLI_ADVICE if from_cli and section.origin.name == "optimizer_config" else ""
        raise section.lacks(
            None, f"say what to build: add 'name', or a class as {', '.join(SELECTORS[1:])} or type.{advice}"
        )
    rest = section.without(selector)
    if selector == "class_path":
        rest = flatten(rest, *_CLI_ARGUMENTS)
    elif containers := [key for key in _ARGUMENTS if isinstance(rest.values.get(key), dict)]:
        rest = flatten(rest, *containers)
    if selector in _PLAIN_SELECTORS and isinstance(rest.values.get("kwargs"), dict):
        rest = flatten(rest, "kwargs")  # Beside `name`, this key is solo-learn's.
    if selector == "_target_":
        # Hydra files mark what the program passes in with ???.
        rest = rest.without(*_HYDRA_SWITCHES).without_unset("params", "optimizer")
    return selector, rest


def flatten(section: Section, *containers: str) -> Section:
    """Lift the keys of nested mappings into the section."""
    flat = section.without(*containers)
    for nested in map(section.section, containers):
        flat = _with_keys(flat, nested, {key: key for key in nested.values})
    flat.refuse_near_misses(containers, cutoff=0.8)
    return flat


def _with_keys(section: Section, other: Section, names: dict[str, str]) -> Section:
    """Add the values of `other` under new names. Errors still give the place where each stands."""
    values, moved = dict(section.values), dict(section.moved)
    for theirs, ours in names.items():
        if theirs in other.values:
            if ours in values:
                raise other.error(theirs, f"duplicate key: {dotted(section.path_to(ours))} sets it too.")
            values[ours], moved[ours] = other.values[theirs], other.path_to(theirs)
    return replace(section, values=values, moved=moved)


def read_solo_learn_optimizer(section: Section, start: OptimizerConfig) -> tuple[Section, OptimizerConfig]:
    """Move what solo-learn's own keys say into the configuration; the section returned is in our form."""
    if not any(key in section.values for key in SOLO_LEARN_KEYS):
        return section, start
    section = flatten(section, "kwargs")
    theirs, section = section, section.without(*SOLO_LEARN_KEYS)
    arguments = dict(start.arguments)
    vectors: dict[str, object] = {"weight_decay": 0.0} if theirs.flag("exclude_bias_n_norm_wd") else {}
    if start.target is LARS:
        arguments["momentum"] = 0.9
    if start.target is LARS and arguments.get("adapt", True):
        arguments["always_adapt"] = True
        if section.flag("exclude_bias_n_norm"):
            vectors = {"weight_decay": 0.0, "adapt": False}
        keys = [*_LARS_KEYS, "exclude_bias_n_norm"]
        section = _with_keys(section.without(*keys), section, _LARS_KEYS)
        section.refuse_near_misses(keys, cutoff=0.8)

    groups: tuple[GroupConfig, ...] = ()
    if "classifier_lr" in theirs:
        own: dict[str, object] = {"lr": theirs.number("classifier_lr")}
        if "weight_decay" in keywords_of(start.target):
            own["weight_decay"] = 0.0
        patterns = ("classifier.*", "*.classifier.*")
        groups = (GroupConfig("classifier", patterns, own, False, theirs.locate("classifier_lr")),)
    batch_size = theirs.count("batch_size") if "batch_size" in theirs else None
    config = replace(
        start, arguments=arguments, groups=groups, vector_arguments=vectors, batch_size=batch_size
    )
    return section, config


def read_solo_learn_schedule(name: str, section: Section) -> NamedSchedule | ClassSchedule:
    section.allow_only(SOLO_LEARN_SCHEDULE_KEYS)
    section = section.without(*(key for key in SOLO_LEARN_SCHEDULE_KEYS if key not in section))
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
