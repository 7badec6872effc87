"""Dividing a model's parameters: among the entries of `optimizers`, and then into each one's groups."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config import layers
from lightning_stable_opt.config.classes import default_of
from lightning_stable_opt.config.errors import ConfigError, best_guess, first_few
from lightning_stable_opt.config.schema import Entry, GroupConfig, OptimizerConfig
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.parameters import plain_name

_Names = dict[nn.Parameter, list[str]]


def names_by_parameter(module: nn.Module) -> _Names:
    """Each parameter once, with every name that it has: a tied one has several."""
    names: _Names = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(plain_name(name))
    return names


def assign_entries(entries: Sequence[Entry], module: nn.Module) -> dict[nn.Parameter, str]:
    """The name of the entry that takes each parameter. Only a frozen one may be left out."""
    names = names_by_parameter(module)
    owners = {}
    for parameter, aliases in names.items():
        if entry := next((each for each in entries if _takes(each, parameter, aliases)), None):
            owners[parameter] = entry.name
    for entry in entries:
        _check_match(entry, names)
    if left := [
        aliases[0] for param, aliases in names.items() if param.requires_grad and param not in owners
    ]:
        raise ConfigError(
            f"{entries[-1].where}: neither this nor an earlier entry takes {first_few(left, 5)}. "
            "Add a last entry without match, or freeze them with requires_grad_(False)."
        )
    for entry in entries:
        if entry.name not in owners.values():
            why = "earlier entries take them all; the first match wins"
            if not any(_takes(entry, *item) for item in names.items()):
                why = f"none that matches has ndim {' or '.join(map(str, entry.ndim))}"
            warn(f"{entry.where}: this entry gets no parameter: {why}.")
    return owners


def _takes(entry: Entry, parameter: nn.Parameter, names: list[str]) -> bool:
    if not _fits(entry, names):
        return False
    if entry.ndim and nn.parameter.is_lazy(parameter):
        raise ConfigError(f"{entry.where}: ndim: {names[0]} has no shape yet. Run the model once in setup().")
    return not entry.ndim or parameter.ndim in entry.ndim


def build_groups(
    config: OptimizerConfig, module: nn.Module, only: Collection[nn.Parameter] | None = None
) -> list[Group]:
    """Named groups of the trainable parameters, or of those in `only`. None of them is empty.

    The default group comes first, because fine-tuning callbacks derive their rates from the first.
    """
    names = names_by_parameter(module)
    default = GroupConfig("default", ("*",), {}, config.filter_bias_norm_wd)
    members: dict[str, list[nn.Parameter]] = {entry.name: [] for entry in (default, *config.groups)}
    for parameter, aliases in names.items():
        if only is None or parameter in only:
            first_match = next(entry for entry in (*config.groups, default) if _fits(entry, aliases))
            members[first_match.name].append(parameter)
    for entry in config.groups:
        _check_match(entry, names)
        if not members[entry.name]:
            warn(
                f"{entry.where}: earlier groups take every parameter that this matches; the first match wins."
                if only is None
                else f"{entry.where}: other entries or earlier groups take every parameter that this matches."
            )

    groups = []
    for entry in (default, *config.groups):
        ordinary: Group = {"params": [], "name": entry.name, **entry.arguments}
        exempt = {**ordinary, "params": [], "name": f"{entry.name}_no_decay", "weight_decay": 0.0}
        vectors = {**exempt, "params": [], **config.vector_arguments}
        for parameter in members[entry.name]:
            if not parameter.requires_grad:
                continue
            is_vector = not nn.parameter.is_lazy(parameter) and parameter.ndim <= 1
            is_bias = any(name.rpartition(".")[2] == "bias" for name in names[parameter])
            if is_vector and config.vector_arguments:
                vectors["params"].append(parameter)
            elif entry.filter_bias_norm_wd and (is_vector or is_bias):
                exempt["params"].append(parameter)
            else:
                ordinary["params"].append(parameter)
        if exempt["params"]:
            vectors["name"] = f"{entry.name}_1d"
        groups += [group for group in (ordinary, exempt, vectors) if group["params"]]
    if not any(parameter.requires_grad for parameter in names):
        raise ConfigError(f"{config.where}: {type(module).__name__} has no trainable parameters.")
    return groups if config.layer_decay == 1 else _split_by_depth(config, module, groups)


def _split_by_depth(config: OptimizerConfig, module: nn.Module, groups: list[Group]) -> list[Group]:
    depths, top = layers.depths(config, module, {param for group in groups for param in group["params"]})
    split = []
    for group in groups:
        rate = group.get("lr", default_of(config, "lr"))
        for depth in sorted({depths[param] for param in group["params"]}, reverse=True):
            place = "" if depth == top else "/input" if depth < 0 else f"/block_{depth}"
            params = [param for param in group["params"] if depths[param] == depth]
            decayed = rate * config.layer_decay ** (top - depth)
            split.append({**group, "params": params, "name": group["name"] + place, "lr": decayed})
    return split


def _fits(entry: GroupConfig | Entry, names: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in entry.patterns)


def _check_match(entry: GroupConfig | Entry, by_parameter: _Names) -> None:
    """Frozen parameters count here: a pattern for them is no typing error."""
    names = [name for aliases in by_parameter.values() for name in aliases]
    if _fits(entry, names) or not names:
        return
    pattern = entry.patterns[0]
    modules = {".".join(name.split(".")[:depth]) + ".*" for name in names for depth in (1, 2, 3)}
    candidates = [*names, *(module for module in sorted(modules) if module[:-2] not in names)]
    close = best_guess(pattern, candidates)
    advice = f"Did you mean '{close}'?" if close else f"Their names begin {', '.join(names[:3])}."
    raise ConfigError(f"{entry.where}: the pattern '{pattern}' matches no parameter. {advice}")
