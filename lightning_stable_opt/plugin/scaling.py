"""The gradient scaler of 16-mixed precision, through its public API alone."""

import math
from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stable_opt.kernels.spec import ABS, SQUARES
from lightning_stable_opt.optim.report import Report


def scaler_of(trainer: Trainer) -> torch.amp.GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def unscale_factor(trainer: Trainer) -> torch.Tensor | None:
    """What the scaler's `unscale_` multiplies by, if there is one. This does not wait for the device."""
    if (scaler := scaler_of(trainer)) is None:
        return None
    return scaler.scale(torch.ones((), dtype=torch.float32, device=trainer.strategy.root_device)).reciprocal()


def scaled_by(gradients: Report, factor: torch.Tensor | None) -> Report:
    if factor is not None and gradients.params:
        gradients.stats[:, ABS] *= (factor := factor.to(gradients.stats))
        gradients.stats[:, SQUARES] *= factor.square()
    return gradients


def unscaled(gradients: Report, trainer: Trainer) -> Report:
    """The norms of gradients that the scaler, if there is one, has not yet unscaled."""
    return scaled_by(gradients, unscale_factor(trainer))


def unscale_with(
    run: Callable[[], object], trainer: Trainer, optimizer: Optimizer, overflowed: torch.Tensor | bool
) -> None:
    """Show the scaler one gradient in place of those released, so that it skips and rescales as usual."""
    param = torch.zeros(1, dtype=torch.float32, device=trainer.strategy.root_device)
    param.grad = param.masked_fill(torch.as_tensor(overflowed, device=param.device), math.inf)
    optimizer.param_groups.append({"params": [param]})
    try:
        run()
    finally:
        optimizer.param_groups.pop()
