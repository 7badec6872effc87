"""Standing in for torch's AdamW and SGD, which cannot be released, with our modes that equal them."""

from dataclasses import replace

import torch
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from lightning_stable_opt.config.classes import NAMED_OPTIMIZERS, stand_in_parameter
from lightning_stable_opt.config.errors import first_line
from lightning_stable_opt.config.schema import ClassSchedule, Config, OptimizerConfig

_EQUAL_MODES: dict[type, tuple[str, tuple[str, ...]]] = {
    torch.optim.AdamW: ("adamw", ("lr", "betas", "eps", "weight_decay")),
    torch.optim.SGD: ("sgd", ("lr", "momentum", "dampening", "weight_decay", "nesterov")),
}
# These choose among torch's implementations of the same update.
_IMPLEMENTATION_KEYS = ("foreach", "fused")


def substitute(config: Config, module: nn.Module | None = None) -> tuple[OptimizerConfig, str | None]:
    """The optimizer to build where release is wanted, and a line that explains the choice, if any."""
    theirs = config.optimizer
    if theirs.target not in _EQUAL_MODES:
        return theirs, None
    name, carried = _EQUAL_MODES[theirs.target]
    target, defaults = NAMED_OPTIMIZERS[name]

    def carry(arguments: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in arguments.items() if key in carried}

    ours = replace(
        theirs,
        target=target,
        arguments={**defaults, **carry(theirs.arguments)},
        groups=tuple(replace(entry, arguments=carry(entry.arguments)) for entry in theirs.groups),
    )
    label = f"torch.optim.{theirs.target.__name__}"
    if obstacle := _obstacle(config, ours, carried, module):
        return theirs, f"Keeping {label}, which cannot release gradients: {obstacle}."
    return (
        ours,
        f"Using {target.__name__} in the mode that equals {label}, so that gradients can be released.",
    )


def _obstacle(
    config: Config, ours: OptimizerConfig, carried: tuple[str, ...], module: nn.Module | None
) -> str | None:
    for arguments in (config.optimizer.arguments, *(entry.arguments for entry in config.optimizer.groups)):
        for key, value in arguments.items():
            # Each of torch's other arguments is a switch that is off by default.
            if value and key not in carried + _IMPLEMENTATION_KEYS:
                return f"{key}={value} has no counterpart in {ours.target.__name__}"
    if "betas" in carried and _cycles_momentum(config.scheduler):
        return (
            "the scheduler cycles beta1, and then the two bias corrections differ (set cycle_momentum: false)"
        )
    if module is not None and (
        any(parameter.is_complex() or parameter.is_sparse for parameter in module.parameters())
        or any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in module.modules())
    ):
        return "the model has sparse or complex gradients"
    try:
        for arguments in ({}, *(entry.arguments for entry in ours.groups)):
            ours.target([stand_in_parameter()], **{**ours.arguments, **arguments})
    except ValueError as error:
        return first_line(error)
    return None


def _cycles_momentum(schedule: object) -> bool:
    if not isinstance(schedule, ClassSchedule):
        return False
    if issubclass(schedule.target, OneCycleLR | CyclicLR):
        return bool(schedule.arguments.get("cycle_momentum", True))
    return any(map(_cycles_momentum, schedule.children))
