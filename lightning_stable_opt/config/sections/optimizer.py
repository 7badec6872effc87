"""The `optimizer` section, in our form or in solo-learn's."""

import re
from dataclasses import replace
from functools import partial

import torch

from lightning_stable_opt.config import classes, unread
from lightning_stable_opt.config.classes import NAMED_OPTIMIZERS, arguments_of, keywords_of, takes_any_keyword
from lightning_stable_opt.config.errors import folded
from lightning_stable_opt.config.schema import GroupConfig, OptimizerConfig, Unread
from lightning_stable_opt.config.source import Section, is_number
from lightning_stable_opt.optim.base import SETTINGS
from lightning_stable_opt.optim.lars import LARS
from lightning_stable_opt.optim.stableadamw import StableAdamW

_MAX_GROUPS = 1_000
CALLBACK_KEYS = ("gradient_release", "log_grad_norm")  # These are read with the top level.
_LAYER_KEYS = ("layer_decay", "layer_stack")
_SECTION_KEYS = ("groups", "filter_bias_norm_wd", *_LAYER_KEYS, *CALLBACK_KEYS)
_ADVICE = " For another package's class, give its import path. For 8-bit state, ours take state_dtype: int8."
_GROUP_KEYS = ("match", "name", "lr_scale", "filter_bias_norm_wd")
_SOLO_LEARN_KEYS = ("batch_size", "classifier_lr", "kwargs", "exclude_bias_n_norm_wd")
_LARS_KEYS = {"eta": "trust_coeff", "clip_lr": "trust_clip"}  # solo-learn's names, and ours


def read_optimizer(whole: Section) -> tuple[OptimizerConfig, Section]:
    """The configuration, and the section's keys in our own form."""
    selector, section = classes.split_selector(whole)
    other_keys: tuple[str, ...] = _SECTION_KEYS
    if classes.is_name(whole, selector):
        from_torch = classes.classes_in(torch.optim, torch.optim.Optimizer)
        names = [*from_torch, *NAMED_OPTIMIZERS]  # Of two that are spelt alike, the later one counts.
        means_torch = selector == "type" or "args" in whole  # as the projects with these forms do
        name = whole.choice(selector, [*names, *from_torch] if means_torch else names, advice=_ADVICE)
        config = OptimizerConfig(*NAMED_OPTIMIZERS.get(name) or (from_torch[name], {}))
        other_keys += () if means_torch else _SOLO_LEARN_KEYS
        if not means_torch and section.values.keys() & _SOLO_LEARN_KEYS:
            section, config = _read_solo_learn(section.flattened("kwargs"), config)
            other_keys += (*_LARS_KEYS, "exclude_bias_n_norm") if "always_adapt" in config.arguments else ()
    else:
        config = OptimizerConfig(classes.find_class(whole, selector, torch.optim.Optimizer, torch.optim), {})

    _refuse_misplaced(section, config.target)
    # A class that has such an argument keeps it.
    own = keywords_of(config.target).keys() & _LAYER_KEYS
    other_keys = tuple(key for key in other_keys if key not in own)
    arguments = classes.read_arguments(section, config.target, other_keys, config.arguments)
    config = replace(config, arguments=config.arguments | arguments, where=section.locate())
    _try_out(section, config.target, config.arguments)
    config = replace(config, filter_bias_norm_wd=_read_filter(section, config))
    config = _read_layer_decay(section.without(*own), config)

    if len(groups := section.sections("groups")) > _MAX_GROUPS:
        raise section.error("groups", f"past the limit of {_MAX_GROUPS:,} groups.")
    for group in groups:
        config = replace(config, groups=(*config.groups, _read_group(group, config)))
    # `groups: [{match: ..., name: muon}]` reads as if it chose that optimizer.
    known = {"muon": None, "lion": None, "lamb": None, **classes.optimizers_by_name()}
    for entry in config.groups:
        meant = known.get(label := folded(entry.name), config.target)
        if meant is not config.target and label != folded(config.target.__name__):
            section.document.unread.append(Unread(f"the group name '{entry.name}'", "label"))
    keys = {*keywords_of(config.target), *_SECTION_KEYS}
    section.document.warn_of_strays(whole.path, keys - section.values.keys())
    return config, section


def _read_solo_learn(section: Section, start: OptimizerConfig) -> tuple[Section, OptimizerConfig]:
    """Move what solo-learn's own keys say into the configuration; the section returned is in our form."""
    arguments = start.arguments | ({"momentum": 0.9} if start.target is LARS else {})
    vectors: dict[str, object] = {"weight_decay": 0.0} if section.flag("exclude_bias_n_norm_wd") else {}
    if start.target is LARS and arguments.get("adapt", True):
        arguments["always_adapt"] = True
        if section.flag("exclude_bias_n_norm"):
            vectors = {"weight_decay": 0.0, "adapt": False}
        section = section.renamed(_LARS_KEYS).without("exclude_bias_n_norm")
    size = section.count("batch_size") if "batch_size" in section else None
    config = replace(start, arguments=arguments, vector_arguments=vectors, batch_size=size)
    if "classifier_lr" in section:
        own: dict[str, object] = {"lr": section.number("classifier_lr")}
        own |= {"weight_decay": 0.0} if "weight_decay" in keywords_of(start.target) else {}
        patterns, where = ("classifier.*", "*.classifier.*"), section.locate("classifier_lr")
        config = replace(config, groups=(GroupConfig("classifier", patterns, own, False, where),))
    return section.without(*_SOLO_LEARN_KEYS), config


def _refuse_misplaced(section: Section, target: type) -> None:
    """Many projects keep the schedule, clipping or modules' rates among the optimizer's arguments."""
    is_strict = not takes_any_keyword(target)
    others = section.without(*keywords_of(target), *_SECTION_KEYS).values
    modules = {key: value for key, value in others.items() if isinstance(value, dict) and "lr" in value}
    for key, value in others.items():
        if key in ("scheduler", "lr_scheduler", "sched"):
            raise section.error(key, "a schedule goes beside the optimizer's section, as 'scheduler'.")
        if is_strict and (kind := unread.kind_of(key, value)) in ("schedule", *unread.ON_THE_TRAINER):
            raise section.error(key, f"unknown key. {unread.KINDS[kind].remedy}")
        if is_strict and key in modules:
            groups = [{"match": f"{name}.*", **own} for name, own in modules.items()]
            raise section.error(key, "unknown key. For modules' own rates, write:", {"groups": groups})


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
    decay = section.positive("layer_decay", "a factor above 0 and up to 1, such as 0.75", most=1)
    if not is_number(arguments_of(config).get("lr")):
        raise section.error("layer_decay", "there is no optimizer.lr to scale.")
    config = replace(config, layer_decay=float(decay))
    if isinstance(given := section.values.get("layer_stack"), dict) and given and all(given.values()):
        first, *others = map(section.section("layer_stack").texts, given)
        return replace(config, layer_stack=first, parallel_stacks=tuple(others), chains_stated=True)
    return replace(config, layer_stack=section.texts("layer_stack") if "layer_stack" in section else ())


def _read_group(section: Section, config: OptimizerConfig) -> GroupConfig:
    arguments = classes.read_arguments(section, config.target, _GROUP_KEYS, config.arguments)
    patterns = section.texts("match", may_be_empty=False)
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
    taken = {"default", *(group.name for group in config.groups)}
    if name in taken and "name" in section:
        raise section.error("name", f"another group is already named '{name}'.")
    while name in taken:
        name += f"_{len(taken)}"
    return GroupConfig(name, patterns, arguments, _read_filter(section, config), section.locate("match"))


def _try_out(section: Section, target: type, arguments: dict[str, object]) -> None:
    # Another package's class may need a GPU or a process group, so it is first called with the model.
    if target in (StableAdamW, LARS) or target.__module__.startswith("torch.optim."):
        classes.try_out(section, arguments, partial(target, [classes.stand_in_parameter()]))
