"""The `Floats` encoding."""

import torch
from torch import Tensor

from lightning_stable_opt.kernels.rounding import round_stochastically
from lightning_stable_opt.kernels.spec import Item, Slot


def load(item: Item, slot: Slot, dtype: torch.dtype) -> Tensor:
    return item.tensors[slot.key].to(dtype)


def store(item: Item, slot: Slot, value: Tensor, skip: Tensor) -> None:
    target = item.tensors[slot.key]
    value = round_stochastically(value, target.dtype, item.seed, slot.noise_shift)
    # A select, because a branch would have to read `skip` back from the device.
    target.copy_(torch.where(skip, target, value))
