"""The gradient scaler of 16-mixed precision, through its public API alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stable_opt.kernels.spec import ABS, SQUARES
from lightning_stable_opt.optim.report import Report


def scaler_of(trainer: Trainer) -> torch.amp.GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def unscale_factor(scaler: torch.amp.GradScaler) -> float:
    """What `scaler.unscale_` multiplies by."""
    return float(torch.tensor(scaler.get_scale(), dtype=torch.float64).reciprocal().float())


def unscale_on_device(scaler: torch.amp.GradScaler, device: torch.device) -> torch.Tensor:
    """As `unscale_factor`, without waiting for the device."""
    return scaler.scale(torch.ones((), device=device)).reciprocal()


def unscaled(gradients: Report, trainer: Trainer) -> Report:
    """The norms of gradients that the scaler, if there is one, has not yet unscaled."""
    if (scaler := scaler_of(trainer)) is not None and gradients.params:
        stats = gradients.stats
        factor = unscale_on_device(scaler, trainer.strategy.root_device).to(stats)
        stats[:, ABS] *= factor
        stats[:, SQUARES] *= factor.square()
    return gradients


@contextmanager
def stand_in_gradient(
    optimizer: Optimizer, overflowed: torch.Tensor | bool, device: torch.device
) -> Iterator[None]:
    """Show the scaler one gradient in place of those released, so that it skips and rescales as usual."""
    param = torch.zeros(1, dtype=torch.float32, device=device)
    param.grad = param.masked_fill(torch.as_tensor(overflowed, device=device), math.inf)
    optimizer.param_groups.append({"params": [param]})
    try:
        yield
    finally:
        optimizer.param_groups.pop()
