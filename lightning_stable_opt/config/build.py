"""From the dataclasses to torch objects for a model: each entry's optimizer."""

from dataclasses import replace

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt._messages import inform
from lightning_stable_opt.backward.collectors import sparse_embedding
from lightning_stable_opt.config.classes import arguments_of
from lightning_stable_opt.config.errors import ConfigError, first_line
from lightning_stable_opt.config.groups import assign_entries, build_groups, names_by_parameter
from lightning_stable_opt.config.schema import Config, OptimizerConfig, RunLength
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.combined import ENTRY, Combined

_SOLO_LEARN_BATCH = 256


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
        rates = ((group.name, group.arguments.get("lr")) for group in config.groups)
        others = "".join(f", {name} {lr * scale:g}" for name, lr in rates if isinstance(lr, int | float))
        inform(
            f"Learning rate {arguments['lr']:g}{others}: the file's, times batch_size {config.batch_size} "
            f"x {run.world_size} processes x {run.accumulation} accumulated batches / {_SOLO_LEARN_BATCH}."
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
