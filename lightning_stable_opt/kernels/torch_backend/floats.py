"""Stochastic rounding. The fused back ends give the same bits."""

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import STRIDE


def random_bits(like: Tensor, seed: int, shift: int) -> Tensor:
    """16 bits of each element's word."""
    index = torch.arange(like.numel(), device=like.device).view(like.shape)
    return index.mul_(STRIDE).add_(seed).bitwise_right_shift_(shift).bitwise_and_(0xFFFF).int()


def round_stochastically(value: Tensor, dtype: torch.dtype, seed: int, shift: int) -> Tensor:
    """Return `value` in `dtype`. For 16-bit types it goes up or down so that the mean is `value`."""
    if dtype.itemsize > 2:
        return value.to(dtype)
    value = value.float()
    noise = random_bits(value, seed, shift)
    bits = value.view(torch.int32)
    if dtype is torch.bfloat16:
        rounded = ((bits + noise) & -0x10000).view(torch.float32)
    else:
        # float16's spacing stops shrinking at its subnormals, so no fixed number of bits can be cut.
        spacing = ((bits & 0x7F800000).view(torch.float32) * 2.0**-10).clamp_min(2.0**-24)
        units = value.abs() / spacing
        whole = units.floor()
        rounded = ((whole + (units - whole + noise * 2.0**-16).floor()) * spacing).copysign(value)
    return torch.where(value.isfinite(), rounded, value).to(dtype)
