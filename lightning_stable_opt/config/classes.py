"""Classes that a file names: finding them, and checking arguments against their signatures."""

import importlib
import inspect
import typing
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from types import ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, SupportsFloat, get_args, get_origin

import torch

from lightning_stable_opt.config.errors import did_you_mean, first_line, folded, shown
from lightning_stable_opt.config.schema import OptimizerConfig, Value
from lightning_stable_opt.config.source.section import Section, is_number
from lightning_stable_opt.optim.lars import LARS
from lightning_stable_opt.optim.stableadamw import StableAdamW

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
# What each type admits. An annotation with any other type admits anything.
_KINDS: dict[object, str] = {
    **dict.fromkeys((float, SupportsFloat, torch.Tensor), "a number"),
    int: "a whole number",
    bool: "true or false",
    **dict.fromkeys((str, torch.dtype), "text"),
    **dict.fromkeys((tuple, list, Sequence, Iterable), "a list"),
    **dict.fromkeys((None, NoneType), "null"),
}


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


def find_class(section: Section, key: str, base: type, home: ModuleType) -> type:
    """The subclass of `base` that a key names. A name without dots is one of those in `home`."""
    path = section.text(key)
    module_name, _, name = path.rpartition(".")
    if not module_name or module_name == home.__name__:
        classes = classes_in(home, base)
        for spelling, target in classes.items():
            if folded(spelling) == folded(name):
                return target
        raise section.error(key, f"{home.__name__} has no class {shown(name)}.{did_you_mean(name, classes)}")
    # Importing a package's __main__ would run its program.
    if not all(part.isidentifier() for part in path.split(".")) or ".__main__" in path:
        raise section.expected(key, "the import path of a class")
    try:
        module = importlib.import_module(module_name)
        found = getattr(module, name, None)
    except (Exception, SystemExit) as error:
        usual = [f"{home.__name__}.{known}" for known in classes_in(home, base)]
        close = path.startswith(home.__name__[:3]) and did_you_mean(path, usual)
        advice = close or " Install its package, or name another class."
        raise section.error(key, f"cannot import {path}: {first_line(error)}.{advice}") from None
    if found is None:
        advice = did_you_mean(name, [known for known in dir(module) if known[:1].isupper()])
        raise section.error(key, f"cannot import {path}: {module_name} has no {shown(name)}.{advice}")
    if not isinstance(found, type) or not issubclass(found, base) or found is base:
        raise section.error(key, f"{path} is not a subclass of {home.__name__}.{base.__name__}.")
    return found


def keywords_of(target: type) -> dict[str, inspect.Parameter]:
    """The arguments that a file may give."""
    # The parameters, or the optimizer, are ours to pass. ChainedScheduler takes the latter second.
    others = list(inspect.signature(target).parameters.values())[1:]
    return {
        p.name: p for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "optimizer"
    }


def takes_any_keyword(target: type) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())


def arguments_of(config: OptimizerConfig) -> dict[str, Any]:
    """What a parameter in no special group gets: the file's values, and the class's defaults for the rest."""
    keywords = keywords_of(config.target).values()
    return {each.name: each.default for each in keywords if each.default is not each.empty} | config.arguments


def stand_in_parameter() -> torch.nn.Parameter:
    """Something to build an optimizer on where there is no model. Muon insists on two dimensions."""
    return torch.nn.Parameter(torch.zeros(1, 1, device="cpu"))


def read_arguments(section: Section, target: type, other_keys: Collection[str] = ()) -> dict[str, object]:
    """The section's values as arguments of `target`, apart from `other_keys`, which the caller reads."""
    if not takes_any_keyword(target):
        section.allow_only([*keywords_of(target), *other_keys])
    return {key: _typed(section, key, target) for key in section.without(*other_keys).values}


def require_arguments(section: Section, target: type, arguments: Collection[str]) -> None:
    for name, parameter in keywords_of(target).items():
        if parameter.default is parameter.empty and name not in arguments:
            raise section.lacks(name, f"this key is required by {target.__name__}.")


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
    outer = _kinds(declared)
    if isinstance(value, list) and (not outer or "a list" in outer):
        lists = [each for each in _alternatives(declared) if _kinds(each) == {"a list"}]
        inner = _kinds(*(item for each in lists for item in get_args(each)))
        items = [_typed_scalar(section, key, item, inner) for item in value]
        default = parameter.default if parameter else None
        if key == "betas" and isinstance(default, tuple) and len(items) != len(default):
            # torch would notice only at the first step.
            raise section.expected(key, f"a list of {len(default)} numbers")
        return tuple(items) if isinstance(default, tuple) else items
    return _typed_scalar(section, key, value, outer)


def _typed_scalar(section: Section, key: str, value: Value, kinds: set[str]) -> Value:
    if type(value) in (int, float):
        if not is_number(value):
            raise section.expected(key, "a finite number")
        if "a number" in kinds:
            return float(value)
        if "a whole number" in kinds and value == int(value):
            return int(value)
    if kinds and (is_number(value) or _KINDS.get(type(value)) not in kinds):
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


def _alternatives(declared: object) -> list[object]:
    if get_origin(declared) in (typing.Union, UnionType):
        return [each for member in get_args(declared) for each in _alternatives(member)]
    return list(map(type, get_args(declared))) if get_origin(declared) is Literal else [declared]


def _kinds(*declared: object) -> set[str]:
    """The kinds of value that these types admit. Empty means any."""
    types = [get_origin(each) or each for one in declared if one is not ... for each in _alternatives(one)]
    return {_KINDS[each] for each in types} if all(each in _KINDS for each in types) else set()
