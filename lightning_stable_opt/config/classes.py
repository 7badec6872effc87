"""Classes that a file names: in which form, where they are, and whether arguments fit their signatures."""

import inspect
import pkgutil
import re
import sys
import typing
import warnings
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import replace
from types import ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, SupportsFloat, get_args, get_origin

import torch

from lightning_stable_opt._messages import first_few
from lightning_stable_opt.config.errors import did_you_mean, first_line, folded
from lightning_stable_opt.config.schema import OptimizerConfig, Value
from lightning_stable_opt.config.source import Section, is_number
from lightning_stable_opt.optim.lars import LARS
from lightning_stable_opt.optim.stableadamw import StableAdamW

_SELECTORS = ("name", "_target_", "_component_", "class_path")  # ours, Hydra's, torchtune's, LightningCLI's
# These count only where none of the above is given, since a class may have arguments of these names.
_PLAIN_SELECTORS = ("type", "target", "class", "class_name")
_CONTAINERS = ("args", "params", "init_args")
_CLI_ADVICE = " If LightningCLI's command line dropped the others, use load_config's overrides instead."
_TORCH_ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
NAMED_OPTIMIZERS: dict[str, tuple[type, dict[str, object]]] = {
    "stableadamw": (StableAdamW, {}),
    "decoupled_stableadamw": (StableAdamW, {"decouple_lr": True}),
    "adamw": (StableAdamW, {**_TORCH_ADAMW, "update_clipping": False}),
    "decoupled_adamw": (StableAdamW, {"decouple_lr": True, "update_clipping": False}),
    "lars": (LARS, {"momentum": 0.9}),
    "larc": (LARS, {"momentum": 0.9, "trust_clip": True}),
    "nlars": (LARS, {"momentum": 0.9, "nesterov": True}),
    "nlarc": (LARS, {"momentum": 0.9, "nesterov": True, "trust_clip": True}),
    "sgd": (LARS, {"lr": 1e-3, "adapt": False}),
}
_ANY = "anything"
# What each type admits. An annotation with any other type admits anything.
_KINDS: dict[object, str] = {
    **dict.fromkeys((float, SupportsFloat, torch.Tensor), "a number"),
    int: "a whole number",
    bool: "true or false",
    **dict.fromkeys((str, torch.dtype), "text"),
    **dict.fromkeys((tuple, list, Sequence, Iterable), "a list"),
    **dict.fromkeys((None, NoneType), "null"),
}


def selector_of(values: Container[str]) -> str | None:
    return next((key for key in (*_SELECTORS, *_PLAIN_SELECTORS) if key in values), None)


def split_selector(section: Section) -> tuple[str, Section]:
    """The key that says what to build, and all the other keys in one flat section."""
    selectors = [key for key in _SELECTORS if key in section.values]
    if len(selectors) > 1:
        raise section.error(selectors[0], f"give either {selectors[0]} or {selectors[1]}, not both.")
    if (selector := selector_of(section.values)) is None:
        # jsonargparse replaces a nested mapping by the one key that the command line gives.
        from_cli = len(section.values) == 1 and section.document.origin.name == "optimizer_config"
        forms, found = ", ".join(_SELECTORS[1:]), first_few(section.values, 10) or "none"
        problem = f"say what to build: add 'name', or a class as {forms} or type. Its keys: {found}."
        raise section.error(None, problem + (_CLI_ADVICE if from_cli else ""))
    rest = section.without(selector)
    if selector == "class_path":
        rest = rest.flattened("init_args", "dict_kwargs")
    else:
        rest = rest.flattened(*(key for key in _CONTAINERS if isinstance(rest.values.get(key), dict)))
    if selector in _PLAIN_SELECTORS and isinstance(rest.values.get("kwargs"), dict):
        rest = rest.flattened("kwargs")  # Beside `name`, this key is solo-learn's.
    if selector == "_target_":
        # Hydra files mark what the program passes in with ???.
        rest = rest.without("_partial_", "_convert_", "_recursive_").without_unset("params", "optimizer")
    return selector, rest


def is_name(section: Section, selector: str) -> bool:
    """Whether the selector may hold one of our own names, and not only a class."""
    return selector in ("name", "type") and "." not in section.text(selector)


def classes_in(module: ModuleType, base: type) -> dict[str, type]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base and name[0] != "_"
    }


def optimizers_by_name() -> dict[str, type]:
    """By folded names. Ours take those that torch has too."""
    known = classes_in(torch.optim, torch.optim.Optimizer) | {k: v for k, (v, _) in NAMED_OPTIMIZERS.items()}
    return {folded(name): target for name, target in known.items()}


def is_optimizer(node: object) -> bool:
    """Judged by its name, since a model's node has the same form and its module should not be imported."""
    name = node.get(selector_of(node) or "") if isinstance(node, dict) else None
    if not isinstance(name, str) or "sched" in name.lower():
        return False
    if "." in name:
        return bool(re.search("optim|adam|sgd|lars|lamb$|lion|muon", name, re.IGNORECASE))
    return folded(name) in optimizers_by_name()


def find_class(section: Section, key: str, base: type, home: ModuleType) -> type:
    """The subclass of `base` that a key names. A name without dots is one of those in `home`."""
    path, usual = section.text(key), classes_in(home, base)
    module, _, name = path.rpartition(".")
    if module in ("", home.__name__):
        return usual[replace(section, values={key: name}).choice(key, usual)]
    if ".__main__" in path:  # Importing that would run a package's program.
        raise section.expected(key, "the import path of a class")
    try:
        found = pkgutil.resolve_name(f"{module}:{name}")
    except (Exception, SystemExit) as error:
        known = [f"{home.__name__}.{each}" for each in usual if path[:3] == home.__name__[:3]]
        advice = did_you_mean(path, known) or " Install its package, or name another class."
        if module in sys.modules:
            advice = did_you_mean(name, [each for each in dir(sys.modules[module]) if each[0].isupper()])
        raise section.error(key, f"cannot import {path}: {first_line(error)}.{advice}") from None
    if not isinstance(found, type) or not issubclass(found, base) or found is base:
        raise section.error(key, f"{path} is not a subclass of {home.__name__}.{base.__name__}.")
    return found


def keywords_of(target: type) -> dict[str, inspect.Parameter]:
    """The arguments that a file may give."""
    # The parameters, or the optimizer, are ours to pass. ChainedScheduler takes the latter second.
    others = list(inspect.signature(target).parameters.values())[1:]
    named = (each for each in others if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: each for each in named if each.name != "optimizer"}


def takes_any_keyword(target: type) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())


def arguments_of(config: OptimizerConfig) -> dict[str, Any]:
    """What a parameter in no special group gets: the file's values, and the class's defaults for the rest."""
    keywords = keywords_of(config.target).values()
    return {each.name: each.default for each in keywords if each.default is not each.empty} | config.arguments


def stand_in_parameter() -> torch.nn.Parameter:
    """Something to build an optimizer on where there is no model. Muon insists on two dimensions."""
    return torch.nn.Parameter(torch.zeros(1, 1, device="cpu"))


def read_arguments(section: Section, target: type, other_keys: Collection[str], known: Container) -> dict:
    """The values as arguments of `target`. The caller reads `other_keys`, and has the `known` arguments."""
    if not takes_any_keyword(target):
        section.allow_only([*keywords_of(target), *other_keys])
    arguments = {key: _typed(section, key, target) for key in section.without(*other_keys).values}
    for name, parameter in keywords_of(target).items():
        if parameter.default is parameter.empty and name not in arguments and name not in known:
            raise section.error(name, f"this key is required by {target.__name__}.")
    return arguments


def try_out(section: Section, arguments: dict[str, object], construct: Callable[..., object]) -> None:
    """Let the class judge the ranges of its own arguments, and blame the key whose removal helps."""

    def objection(left_out: str | None = None) -> str | None:
        return error_of(lambda: construct(**{k: v for k, v in arguments.items() if k != left_out}))

    if problem := objection():
        raise section.error(next((key for key in section.values if not objection(key)), None), f"{problem}.")


def error_of(trial: Callable[[], object]) -> str | None:
    """What a trial on stand-ins raises. Its warnings are dropped, since they need not hold for the model."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial()
    except Exception as error:  # The class may be anybody's.
        return first_line(error)
    return None


def _typed(section: Section, key: str, target: type) -> object:
    value = section.get(key)
    parameter = keywords_of(target).get(key)
    declared = _declared_type(target, parameter)
    outer, inner = _kinds(declared), _kinds(declared, of_items=True)
    if isinstance(value, list) and outer & {"a list", _ANY}:
        items = [_typed_scalar(section, key, item, inner) for item in value]
        default = parameter.default if parameter else None
        if key == "betas" and isinstance(default, tuple) and len(items) != len(default):
            # torch would notice only at the first step.
            raise section.expected(key, f"a list of {len(default)} numbers")
        return tuple(items) if isinstance(default, tuple) else items
    return _typed_scalar(section, key, value, outer)


def _typed_scalar(section: Section, key: str, value: Value, kinds: set[str]) -> Value:
    if type(value) in (int, float) and not is_number(value):
        raise section.expected(key, "a finite number")
    if not kinds or _ANY in kinds:
        return value
    if is_number(value) and ("a number" in kinds or ("a whole number" in kinds and value == int(value))):
        return float(value) if "a number" in kinds else int(value)
    if is_number(value) or _KINDS.get(type(value)) not in kinds:
        raise section.expected(key, " or ".join(sorted(kinds)))
    return value


def _declared_type(target: type, parameter: inspect.Parameter | None) -> object:
    if parameter is None:
        return object
    if parameter.annotation is parameter.empty:
        # An integer default says little: `weight_decay=0` takes 0.01.
        return type(parameter.default) if type(parameter.default) in (float, bool) else object
    # One at a time, since a name that is imported only for type checkers would spoil them all.
    alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
    names = getattr(inspect.unwrap(target.__init__), "__globals__", {})  # type: ignore[misc]
    try:
        declared = typing.get_type_hints(alone, {"Tensor": torch.Tensor, **vars(typing), **names})["it"]
        return declared | None if parameter.default is None else declared
    except Exception:  # An annotation may be any expression.
        return object


def _kinds(declared: object, of_items: bool = False) -> set[str]:
    """The kinds of value that a type admits, or that the items of its lists do."""
    origin, members = get_origin(declared), [each for each in get_args(declared) if each is not ...]
    if origin in (typing.Union, UnionType, Literal):
        return set().union(*(_kinds(type(each) if origin is Literal else each, of_items) for each in members))
    kind = _KINDS.get(origin or declared, _ANY)
    return set().union(*map(_kinds, members if kind == "a list" else ())) if of_items else {kind}
