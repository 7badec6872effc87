"""The `optimizer` section."""

import re
from dataclasses import replace
from functools import partial

import torch

from lightning_stable_opt.config import classes, dialects, unread
from lightning_stable_opt.config.classes import NAMED_OPTIMIZERS, arguments_of, keywords_of, takes_any_keyword
from lightning_stable_opt.config.errors import as_yaml, folded
from lightning_stable_opt.config.schema import GroupConfig, OptimizerConfig, Unread
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section, is_number
from lightning_stable_opt.optim.base import SETTINGS
from lightning_stable_opt.optim.lars import LARS
from lightning_stable_opt.optim.stableadamw import StableAdamW

_MAX_GROUPS = 1_000
CALLBACK_KEYS = ("gradient_release", "log_grad_norm")  # These are read with the top level.
_LAYER_KEYS = ("layer_decay", "layer_stack")
_SECTION_KEYS = ("groups", "filter_bias_norm_wd", *_LAYER_KEYS, *CALLBACK_KEYS)
_ADVICE = (
    " For another package's class, give its import path, as in name: bitsandbytes.optim.PagedAdamW8bit. "
    "Our own form is {name: adamw, lr: 1e-3}, with state_dtype: int8 for 8-bit state."
)
_GROUP_KEYS = ("match", "name", "lr_scale", "filter_bias_norm_wd")


def read_optimizer(whole: Section, document: Document) -> tuple[OptimizerConfig, Section]:
    """The configuration, and the section's keys in our own form."""
    selector, section = dialects.split_selector(whole)
    other_keys: tuple[str, ...] = _SECTION_KEYS
    if dialects.is_name(whole, selector):
        from_torch = classes.classes_in(torch.optim, torch.optim.Optimizer)
        names = [*from_torch, *NAMED_OPTIMIZERS]  # Of two that are spelt alike, the later one counts.
        means_torch = selector == "type" or "args" in whole  # as the projects with these forms do
        name = whole.choice(selector, [*names, *from_torch] if means_torch else names, advice=_ADVICE)
        config = OptimizerConfig(*NAMED_OPTIMIZERS.get(name) or (from_torch[name], {}))
        if not means_torch:
            section, config = dialects.read_solo_learn_optimizer(section, config)
            other_keys += dialects.SOLO_LEARN_KEYS
    else:
        config = OptimizerConfig(classes.find_class(whole, selector, torch.optim.Optimizer, torch.optim), {})

    _refuse_misplaced(section, config.target)
    # A class that has such an argument keeps it.
    own = keywords_of(config.target).keys() & _LAYER_KEYS
    other_keys = tuple(key for key in other_keys if key not in own)
    arguments = {**config.arguments, **classes.read_arguments(section, config.target, other_keys)}
    classes.require_arguments(section, config.target, arguments)
    _try_out(section, config.target, arguments)
    config = replace(config, arguments=arguments, where=section.locate())
    config = replace(config, filter_bias_norm_wd=_read_filter(section, config))
    config = _read_layer_decay(section.without(*own), config)

    groups = section.sections("groups")
    if len(groups) > _MAX_GROUPS:
        raise section.error("groups", f"past the limit of {_MAX_GROUPS:,} groups.")
    entries = config.groups
    for group in groups:
        entries += (_read_group(group, config, {"default", *(entry.name for entry in entries)}),)
    # `groups: [{match: ..., name: muon}]` reads as if it chose that optimizer.
    known = {"muon": None, "lion": None, "lamb": None, **classes.optimizers_by_name()}
    for entry in entries:
        meant = known.get(label := folded(entry.name), config.target)
        if meant is not config.target and label != folded(config.target.__name__):
            document.unread.append(Unread(f"the group name '{entry.name}'", "label"))
    keys = {*keywords_of(config.target), *_SECTION_KEYS}
    document.warn_of_strays(whole.path, keys - section.values.keys())
    return replace(config, groups=entries), section


def _refuse_misplaced(section: Section, target: type) -> None:
    """Many projects keep the schedule, clipping or accumulation among the optimizer's arguments."""
    open_ended = takes_any_keyword(target)
    for key, value in section.without(*keywords_of(target)).values.items():
        if key in ("scheduler", "lr_scheduler", "sched"):
            raise section.error(key, "a schedule goes beside the optimizer's section, as 'scheduler'.")
        if not open_ended and (kind := unread.kind_of(key, value)) in ("schedule", *unread.ON_THE_TRAINER):
            raise section.error(key, f"unknown key. {unread.KINDS[kind].remedy}")
    others = section.without(*keywords_of(target), *_SECTION_KEYS).values
    modules = {key: value for key, value in others.items() if isinstance(value, dict) and "lr" in value}
    if modules and not open_ended:
        groups = [{"match": f"{name}.*", **own} for name, own in modules.items()]
        advice = f"If these are modules with rates of their own, write instead:{as_yaml({'groups': groups})}"
        raise section.error(next(iter(modules)), f"unknown key. {advice}")


def _read_filter(section: Section, config: OptimizerConfig) -> bool:
    filters = section.flag("filter_bias_norm_wd", config.filter_bias_norm_wd)
    if filters and not ("weight_decay" in keywords_of(config.target) or takes_any_keyword(config.target)):
        raise section.error("filter_bias_norm_wd", f"{config.target.__name__} has no weight_decay.")
    return filters


def _read_layer_decay(section: Section, config: OptimizerConfig) -> OptimizerConfig:
    if "layer_decay" not in section:
        if "layer_stack" in section:
            raise section.error("layer_stack", "this has no effect without layer_decay.")
        return config
    if not is_number(decay := section.get("layer_decay")) or not 0 < decay <= 1:
        raise section.expected("layer_decay", "a factor above 0 and up to 1, such as 0.75")
    if not is_number(arguments_of(config).get("lr")):
        raise section.error("layer_decay", "there is no optimizer.lr to scale.")
    if isinstance(given := section.values.get("layer_stack"), dict) and given and all(given.values()):
        towers = list(map(section.section("layer_stack").texts, given))
    else:
        towers = [section.texts("layer_stack") if "layer_stack" in section else ()]
    return replace(config, layer_decay=float(decay), layer_stack=towers[0], parallel_stacks=tuple(towers[1:]))


def _read_group(section: Section, config: OptimizerConfig, taken: set[str]) -> GroupConfig:
    arguments = classes.read_arguments(section, config.target, _GROUP_KEYS)
    patterns = section.patterns()
    for key in SETTINGS:
        if key in arguments:
            raise section.error(key, "this holds for the whole optimizer, and cannot be set in a group.")
    if "lr_scale" in section.values:
        if "lr" in arguments:
            raise section.error("lr_scale", "give either lr or lr_scale, not both.")
        if arguments_of(config).get("lr") is None:
            raise section.error("lr_scale", "there is no optimizer.lr to scale.")
        arguments["lr"] = section.number("lr_scale") * arguments_of(config)["lr"]
    _try_out(section, config.target, {**config.arguments, **arguments})

    # Loggers take the name as part of a metric's, and some of them refuse * and brackets.
    name = section.text("name", re.sub(r"\W+", "_", patterns[0]).strip("_") or "all")
    if name in taken and "name" in section:
        raise section.error("name", f"another group is already named '{name}'.")
    while name in taken:
        name += f"_{len(taken)}"
    return GroupConfig(name, patterns, arguments, _read_filter(section, config), section.locate("match"))


def _try_out(section: Section, target: type, arguments: dict[str, object]) -> None:
    # Another package's class may need a GPU or a process group, so it is first called with the model.
    if target in (StableAdamW, LARS) or target.__module__.startswith("torch.optim."):
        classes.try_out(section, arguments, partial(target, [classes.stand_in_parameter()]))
