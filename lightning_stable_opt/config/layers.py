"""Layer-wise decay: finding a model's stack of blocks, and each parameter's distance from its top."""

from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase

from torch import nn

from lightning_stable_opt._messages import inform
from lightning_stable_opt.config.errors import ConfigError, did_you_mean, first_few
from lightning_stable_opt.config.schema import OptimizerConfig
from lightning_stable_opt.optim.parameters import plain_name


def depths(
    config: OptimizerConfig, model: nn.Module, trained: Collection[nn.Parameter]
) -> tuple[dict[nn.Parameter, int], int]:
    """Each parameter's depth, and L: -1 before the stack, i in block i, and L after it."""
    stacks = _named_stacks(config, model) if config.layer_stack else _find_stack(config, model, trained)
    blocks = [block for stack in stacks.values() for block in stack]
    found = {param: depth for depth, block in enumerate(blocks) for param in block.parameters()}
    top = max(found.values())
    # An embedding feeds the stack, even where it was defined after it.
    inputs = {
        param for each in model.modules() if isinstance(each, nn.Embedding) for param in each.parameters()
    }
    outside: dict[int, dict[str, None]] = {-1: {}, len(blocks): {}}
    depth = -1
    for name, param in model.named_parameters():
        if param in found:
            depth = len(blocks) if found[param] == top else found[param]
            continue
        found[param] = -1 if param in inputs and depth == len(blocks) else depth
        outside.get(found[param], {})[plain_name(name).rpartition(".")[0] or name] = None
    before, after = (first_few(names, 8) or "nothing" for names in outside.values())
    inform(
        f"layer_decay: {len(blocks)} blocks in {', '.join(name or 'the model' for name in stacks)}. "
        f"Before them: {before}. After them, at the full rate: {after}."
    )
    return found, len(blocks)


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


def _find_stack(
    config: OptimizerConfig, model: nn.Module, trained: Collection[nn.Parameter]
) -> dict[str, list[nn.Module]]:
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
        return stacks
    listed = ", ".join(f"{name} ({len(blocks)} blocks)" for name, blocks in stacks.items())
    found = f"several stacks of blocks: {listed}" if stacks else "no ModuleList or Sequential of like blocks"
    raise ConfigError(
        f"{config.where}: layer_decay: {type(model).__name__} has {found}. Set layer_stack to the name of "
        "the module whose children are the blocks, or to a list of such names."
    )


def _named_stacks(config: OptimizerConfig, model: nn.Module) -> dict[str, list[nn.Module]]:
    modules = {
        plain_name(name): blocks for name, each in model.named_modules() if (blocks := _blocks_of(each))
    }
    stacks: dict[str, list[nn.Module]] = {}
    for pattern in config.layer_stack:
        fitting = [name for name in modules if fnmatchcase(name, pattern)]
        # `*` crosses dots, so the modules inside a stack may fit too.
        names = [name for name in fitting if not _is_inside(name, fitting)]
        if not names:
            raise ConfigError(
                f"{config.where}: layer_stack: no module named '{pattern}' has children with parameters."
                f"{did_you_mean(pattern, modules)}"
            )
        stacks.update({name: modules[name] for name in names})
    return stacks
