"""Version 0.1.0 built our equal modes in place of torch's AdamW and SGD. Its checkpoints still need them."""

from dataclasses import replace

import torch

from lightning_stable_opt.config.classes import NAMED_OPTIMIZERS
from lightning_stable_opt.config.schema import OptimizerConfig

_EQUAL_MODES: dict[type, tuple[str, tuple[str, ...]]] = {
    torch.optim.AdamW: ("adamw", ("lr", "betas", "eps", "weight_decay")),
    torch.optim.SGD: ("sgd", ("lr", "momentum", "dampening", "weight_decay", "nesterov")),
}


def as_saved(config: OptimizerConfig, saved_class: str | None) -> OptimizerConfig:
    """The optimizer to build for a checkpoint that holds the state of `saved_class`."""
    if config.target not in _EQUAL_MODES:
        return config
    name, carried = _EQUAL_MODES[config.target]
    target, defaults = NAMED_OPTIMIZERS[name]
    if saved_class != target.__name__:
        return config

    def carry(arguments: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in arguments.items() if key in carried}

    groups = tuple(replace(entry, arguments=carry(entry.arguments)) for entry in config.groups)
    return replace(config, target=target, arguments={**defaults, **carry(config.arguments)}, groups=groups)
