"""Each entry's optimizer for a model, whose parameters are divided by entry, by group and by depth."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt._messages import first_few, inform, warn
from lightning_stable_opt.backward.collectors import sparse_embedding
from lightning_stable_opt.config.classes import arguments_of
from lightning_stable_opt.config.errors import ConfigError, did_you_mean, first_line
from lightning_stable_opt.config.schema import Config, Entry, GroupConfig, OptimizerConfig, RunLength
from lightning_stable_opt.config.unread import mentions
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.combined import ENTRY, Combined
from lightning_stable_opt.optim.parameters import plain_name

_SOLO_LEARN_BATCH = 256
_TABLES = "*emb, *embed*, table, codebook"  # words in the name of a bare parameter that is looked up
_Names = dict[nn.Parameter, list[str]]
_Params = Collection[nn.Parameter]
_Stacks = dict[str, list[nn.Module]]  # the blocks of each, by its name


def build_optimizers(config: Config, module: nn.Module, run: RunLength, as_one: bool) -> list[Optimizer]:
    """An optimizer for each entry. With `as_one`, several are joined in a `Combined`."""
    if not config.optimizers:
        optimizer = build_optimizer(config.optimizer, build_groups(config.optimizer, module), run)
        if config.optimizer.filter_bias_norm_wd and isinstance(optimizer, Optimizer):
            optimizer.register_load_state_dict_pre_hook(_reorder_modernbert_groups)
        return [optimizer]

    owners = assign_entries(config.optimizers, module)
    parts = {}
    for entry in config.optimizers:
        own = {param for param, name in owners.items() if name == entry.name}
        # An entry whose parameters are all frozen waits for a fine-tuning callback to add them.
        groups = build_groups(entry.optimizer, module, own) or [{"params": [], "name": "default"}]
        for group in groups:
            label = group["name"]
            is_default = label.partition("/")[0] in ("default", "default_no_decay", "default_1d")
            group["name"] = entry.name + (label.removeprefix("default") if is_default else f"/{label}")
            group[ENTRY] = entry.name
        part = parts[entry.name] = build_optimizer(entry.optimizer, groups, run)
        if isinstance(part, FusedOptimizer) and (weight := sparse_embedding(module, part)) is not None:
            raise ConfigError(
                f"{entry.where}: {type(part).__name__} cannot step the sparse gradient of "
                f"{names_by_parameter(module)[weight][0]}. Give it to an earlier entry with SparseAdam."  # type: ignore[index]
            )
    if not as_one or len(parts) == 1:
        return list(parts.values())
    try:
        return [Combined(parts, dict(owners.items()))]
    except ValueError as error:
        raise ConfigError(f"{config.source}: optimizers: {error}.") from None


def with_rate(config: OptimizerConfig, rate: float) -> OptimizerConfig:
    """With this `lr`, not to be scaled by the batch size. Groups keep their proportion to it."""
    factor = rate / (arguments_of(config).get("lr") or rate)
    groups = tuple(
        replace(group, arguments={**group.arguments, "lr": factor * own})
        if isinstance(own := group.arguments.get("lr"), int | float)
        else group
        for group in config.groups
    )
    return replace(config, arguments={**config.arguments, "lr": rate}, groups=groups, batch_size=None)


def build_optimizer(config: OptimizerConfig, groups: list[Group], run: RunLength) -> Optimizer:
    arguments = dict(config.arguments)
    if config.batch_size is not None:
        scale = config.batch_size * run.world_size * run.accumulation / _SOLO_LEARN_BATCH
        arguments["lr"] = arguments_of(config)["lr"] * scale
        groups = [{**group, "lr": group["lr"] * scale} if "lr" in group else group for group in groups]
        inform(
            f"The file's rates are multiplied by {scale:g}: batch_size {config.batch_size} x "
            f"{run.world_size} processes x {run.accumulation} accumulated batches / {_SOLO_LEARN_BATCH}."
        )
    try:
        return config.target(groups, **arguments)
    except Exception as error:  # The class may be anybody's.
        raise ConfigError(f"{config.where}: {config.target.__name__}: {first_line(error)}.") from error


def _reorder_modernbert_groups(optimizer: Optimizer, saved: StateDict) -> StateDict | None:
    """A hook for `load_state_dict`, since ModernBERT saves the tensors without weight decay first."""
    ours, theirs = optimizer.param_groups, saved.get("param_groups", [])
    if [group.get("name") for group in ours] != ["default", "default_no_decay"] or len(theirs) != 2:
        return None
    first, second = theirs
    if "name" in first or first.get("weight_decay") or len(first["params"]) != len(ours[1]["params"]):
        return None
    # With no decay in either group, only the shapes tell the order.
    for key, param in zip(first["params"], ours[1]["params"], strict=True):
        moments = (value for value in saved["state"].get(key, {}).values() if isinstance(value, Tensor))
        if any(moment.ndim > param.ndim for moment in moments):
            return None
    return {**saved, "param_groups": [{**second, "name": "default"}, {**first, "name": "default_no_decay"}]}


def names_by_parameter(module: nn.Module) -> _Names:
    """Each parameter once, with every name that it has: a tied one has several."""
    names: _Names = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(plain_name(name))
    return names


def _tables_in(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of its embeddings."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding))
    return {param for table in tables for param in table.parameters()}


def assign_entries(entries: Sequence[Entry], module: nn.Module) -> dict[nn.Parameter, str]:
    """The name of the entry that takes each parameter. Only a frozen one may be left out."""
    names = names_by_parameter(module)
    owners = _first_matches(entries, names)
    if left := [names[param][0] for param in names if param.requires_grad and param not in owners]:
        raise ConfigError(
            f"{entries[-1].where}: neither this nor an earlier entry takes {first_few(left, 5)}. "
            "Add a last entry without match, or freeze them with requires_grad_(False)."
        )
    for entry in entries:
        if entry.name not in owners.values():
            warn(f"{entry.where}: no parameter that fits its match and ndim is left; the first match wins.")
    return owners


def _first_matches(rules: Sequence[GroupConfig | Entry], names: _Names) -> dict[nn.Parameter, str]:
    """The name of the first rule that takes each parameter. A pattern for frozen ones is no typing error."""
    known = [name for aliases in names.values() for name in aliases]
    for rule in rules:
        if known and not _matches(rule, known):
            modules = {".".join(name.split(".")[:depth]) + ".*" for name in known for depth in (1, 2, 3)}
            candidates = [*known, *(module for module in sorted(modules) if module[:-2] not in known)]
            pattern = rule.patterns[0]
            advice = did_you_mean(pattern, candidates) or f" Their names begin {', '.join(known[:3])}."
            raise ConfigError(f"{rule.where}: the pattern '{pattern}' matches no parameter.{advice}")
    first = {p: next((rule for rule in rules if _takes(rule, p, names[p])), None) for p in names}
    return {param: rule.name for param, rule in first.items() if rule}


def _takes(rule: GroupConfig | Entry, parameter: nn.Parameter, names: list[str]) -> bool:
    if not (matches := _matches(rule, names)) or isinstance(rule, GroupConfig) or not rule.ndim:
        return matches
    if nn.parameter.is_lazy(parameter):
        raise ConfigError(f"{rule.where}: ndim: {names[0]} has no shape yet. Run the model once in setup().")
    return parameter.ndim in rule.ndim


def build_groups(config: OptimizerConfig, module: nn.Module, only: _Params | None = None) -> list[Group]:
    """Named groups of the trainable parameters, or of those in `only`. None of them is empty.

    The default group comes first, because fine-tuning callbacks derive their rates from the first.
    """
    names = names_by_parameter(module)
    default = GroupConfig("default", ("*",), {}, config.filter_bias_norm_wd)
    owners = _first_matches((*config.groups, default), names)
    groups = []
    for entry in (default, *config.groups):
        members = [p for p, name in owners.items() if name == entry.name and (only is None or p in only)]
        if not members and entry is not default:
            warn(f"{entry.where}: earlier groups or other entries take all that this matches.")
        ordinary: Group = {"params": [], "name": entry.name, **entry.arguments}
        exempt = {**ordinary, "params": [], "name": f"{entry.name}_no_decay", "weight_decay": 0.0}
        vectors = {**exempt, "params": [], **config.vector_arguments}
        for parameter in (each for each in members if each.requires_grad):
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
    if "muon" in config.target.__name__.lower():
        _check_muon(module, config, groups)
    return groups if config.layer_decay == 1 else _split_by_depth(config, module, groups)


def _check_muon(module: nn.Module, config: OptimizerConfig, groups: list[Group]) -> None:
    """Muon is for the matrices of hidden layers. torch's refusal of other tensors gives only their shape."""
    names, embeddings = names_by_parameter(module), _tables_in(module)
    given = {names[p][0]: p for group in groups if group.get("use_muon", True) for p in group["params"]}
    others = [name for name, param in given.items() if param.ndim != 2]
    if others and config.target is getattr(torch.optim, "Muon", None):
        advice = "Make it an entry of 'optimizers' with 'ndim: 2', and let a later entry take the rest."
        raise ConfigError(f"{config.where}: Muon takes only matrices, not {first_few(others, 3)}. {advice}")
    if tables := [n for n, p in given.items() if p in embeddings or mentions(n.split(".")[-1], _TABLES)]:
        patterns = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in tables))
        warn(
            f"{config.where}: Muon does not suit embeddings and lookup tables: {first_few(tables, 3)}. "
            f"Put this entry first in 'optimizers': tables: {{match: {patterns}, optimizer: {{name: adamw}}}}"
        )


def _split_by_depth(config: OptimizerConfig, module: nn.Module, groups: list[Group]) -> list[Group]:
    depths, top = _depths(config, module, {param for group in groups for param in group["params"]})
    split = []
    for group in groups:
        rate = group.get("lr", arguments_of(config)["lr"])
        for depth in sorted({depths[param] for param in group["params"]}, reverse=True):
            place = "" if depth == top else "/input" if depth < 0 else f"/block_{depth}"
            params = [param for param in group["params"] if depths[param] == depth]
            decayed = rate * config.layer_decay ** (top - depth)
            split.append({**group, "params": params, "name": group["name"] + place, "lr": decayed})
    return split


def _matches(entry: GroupConfig | Entry, names: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in entry.patterns)


def _depths(
    config: OptimizerConfig, model: nn.Module, trained: _Params
) -> tuple[dict[nn.Parameter, int], int]:
    """Each parameter's depth, and L: -1 before the stack, i in block i, and L after it.

    Of parallel towers, the tallest gives L, and the tops of the others are level with its top.
    """
    named = (_named_stacks(config, chain, model) for chain in (config.layer_stack, *config.parallel_stacks))
    towers = list(named) if config.layer_stack else [_find_stack(config, model, trained)]
    chains = [[block for stack in tower.values() for block in stack] for tower in towers]
    top = max(map(len, chains))
    # Several stacks may be towers, unless one pattern finds them in the numbered stages of one module.
    are_stages = len(config.layer_stack) == len({re.sub(r"\b\d+\b", "*", name) for name in towers[0]}) == 1
    if len(towers[0]) > 1 and not (config.chains_stated or are_stages):
        problem = f"layer_stack chains {', then '.join(towers[0])}, so the earlier ones get lower rates"
        warn(f"{config.where}: {problem}. Say which you mean: set it {_forms(towers[0])}")
    by_tower = [_depths_in(blocks, model, top) for blocks in chains]
    found: dict[nn.Parameter, int] = {}
    outside: dict[str, dict[str, None]] = {"before": {}, "after": {}}
    for param, (name, *_) in names_by_parameter(model).items():
        # Of several towers, it belongs to one that holds it, or else whose name begins most like its own.
        fit = [
            (own[param][1] == "in", max(_common_words(name, stack) for stack in tower))
            for own, tower in zip(by_tower, towers, strict=True)
        ]
        places = [own[param] for own, each in zip(by_tower, fit, strict=True) if each == max(fit)]
        is_temperature = len(places) > 1 and math.prod(param.size()) == 1
        found[param], side = (top, "after") if is_temperature else max(places)
        outside.get(side, {})[name.rpartition(".")[0] or name] = None
    before, after = (first_few(names, 8) or "nothing" for names in outside.values())
    stacks = [", then ".join(name or "the model" for name in tower) for tower in towers]
    listed = " beside ".join(f"{len(c)} blocks in {names}" for c, names in zip(chains, stacks, strict=True))
    inform(f"layer_decay: {listed}. Before them: {before}. After them, at the full rate: {after}.")
    return found, top


def _depths_in(blocks: list[nn.Module], model: nn.Module, top: int) -> dict[nn.Parameter, tuple[int, str]]:
    """Depth, and whether before, in, between or after the blocks, by the order of the model's parameters."""
    first, inputs = top - len(blocks), _tables_in(model)
    found = {p: (depth, "in") for depth, block in enumerate(blocks, first) for p in block.parameters()}
    last, place = max(found.values()), (first - 1, "before")
    for param in model.parameters():
        if param in found:
            place = (top, "after") if found[param] == last else (found[param][0], "between")
        else:  # An embedding feeds the stack, even where it was defined after it.
            found[param] = (first - 1, "before") if param in inputs and place[0] == top else place
    return found


def _common_words(name: str, other: str) -> int:
    pairs = zip(re.split("[._]", name), re.split("[._]", other), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _blocks_of(module: nn.Module) -> list[nn.Module]:
    """A Sequential may hold an embedding or a head too, so there the blocks are those of a repeated class."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = [type(child) for child in children]
    if not isinstance(module, nn.Sequential) or len(set(kinds)) == len(kinds):
        return children
    repeated = Counter(kinds).most_common(1)[0][0]
    return children[kinds.index(repeated) : len(kinds) - kinds[::-1].index(repeated)]


def _is_stack(module: nn.Module) -> bool:
    numbered = all(name.isdecimal() for name, _ in module.named_children())
    if not (numbered or isinstance(module, nn.Sequential)):
        return False
    kinds = [type(block) for block in _blocks_of(module)]
    return len(set(kinds)) < len(kinds) or (isinstance(module, nn.ModuleList) and bool(kinds))


def _is_inside(name: str, others: Collection[str]) -> bool:
    return any(other != name and f"{name}.".startswith(f"{other}.".lstrip(".")) for other in others)


def _find_stack(config: OptimizerConfig, model: nn.Module, trained: _Params) -> _Stacks:
    stacks = {plain_name(name): _blocks_of(each) for name, each in model.named_modules() if _is_stack(each)}
    # Each test narrows the choice, unless nothing would be left. They rule out a frozen teacher, a list of
    # one, the layers of a head, and the experts inside a block.
    tests = (
        lambda name: any(param in trained for block in stacks[name] for param in block.parameters()),
        lambda name: len(stacks[name]) > 1,
        lambda name: any(next(block.children(), None) is not None for block in stacks[name]),
        lambda name: not _is_inside(name, stacks),
    )
    for test in tests:
        stacks = {name: blocks for name, blocks in stacks.items() if test(name)} or stacks
    if len(stacks) == 1:
        _warn_of_stages(config, model, *stacks)
        return stacks
    listed = ", ".join(f"{name} ({len(blocks)} blocks)" for name, blocks in stacks.items())
    found = f"several stacks: {listed}" if stacks else "no ModuleList or Sequential of like blocks"
    raise ConfigError(
        f"{config.where}: layer_decay: {type(model).__name__} has {found}. Set layer_stack to the name of "
        f"the module whose children are the blocks{f', or {_forms(stacks)}' if stacks else '.'}"
    )


def _forms(stacks: _Stacks) -> str:
    towers = ", ".join(f"tower{at}: '{name}'" for at, name in enumerate(stacks, 1))
    return f"to {{chain: {list(stacks)}}} if each feeds the next, or {{{towers}}} if they run side by side."


def _warn_of_stages(config: OptimizerConfig, model: nn.Module, outer: str) -> None:
    """In Swin and ResNet, the outer stack holds a few stages, and each stage holds a stack of blocks."""
    modules = {plain_name(name): each for name, each in model.named_modules()}
    # The layers of a block's MLP have no children, and its experts run side by side.
    inner = {
        name: blocks
        for name, each in modules.items()
        if isinstance(each, nn.Sequential | nn.ModuleList) and _is_inside(name, [outer])
        if len(set(map(type, blocks := _blocks_of(each)))) == 1 and list(blocks[0].children())
    }
    names = [name for name in inner if "expert" not in name and not _is_inside(name, inner)]
    size = {name: sum(math.prod(p.size()) for p in modules[name].parameters()) for name in (outer, *names)}
    if any(inner[name][1:] for name in names) and 2 * sum(size[name] for name in names) > size[outer]:
        # Not a star at the end, which would match the layers between the stages too.
        patterns = list(dict.fromkeys(re.sub(r"\.\d+\.(?=\D+$)", ".*.", name) for name in names))
        warn(
            f"{config.where}: layer_decay takes the children of {outer or 'the model'} for the blocks, but "
            f"they hold stacks of their own. To count those blocks, set layer_stack: {{chain: {patterns}}}. "
            f"To keep this reading, set layer_stack: '{outer or '*'}'."
        )


def _named_stacks(config: OptimizerConfig, patterns: Sequence[str], model: nn.Module) -> _Stacks:
    modules = {plain_name(name): _blocks_of(each) for name, each in model.named_modules() if _blocks_of(each)}
    stacks: _Stacks = {}
    for pattern in patterns:
        fitting = [name for name in modules if fnmatchcase(name, pattern)]
        if not fitting:
            problem = f"no module named '{pattern}' has children with parameters"
            raise ConfigError(f"{config.where}: layer_stack: {problem}.{did_you_mean(pattern, modules)}")
        # `*` crosses dots, so the modules inside a stack may fit too.
        stacks |= {name: modules[name] for name in fitting if not _is_inside(name, fitting)}
    return stacks
