"""Stochastic rounding that repeats exactly, in plain torch. The fused back ends use the same bits.

Element i of a tensor gets the 32-bit word `seed + i·STRIDE`, a multiply-add hash. The seed is a strong
hash of the step count and the tensor's place in the optimizer, so an element's word is uniform and new on
every step, which is what makes the rounding unbiased. torch's generator is never touched.
"""

import torch
from torch import Tensor

STRIDE = 0x9E3779B1  # odd, and near 2³²/φ, so that neighbours get words far apart
# Where in the word the 16 bits that round a weight begin. Each slot of the state names its own.
WEIGHT_SHIFT = 8

_MASK_64 = 2**64 - 1


def noise_seed(step: int, tensor: int) -> int:
    """Hash a step count and a tensor's number to 32 bits, with SplitMix64's finaliser."""
    x = (step * 0x9E3779B97F4A7C15 + tensor * 0xD1B54A32D192ED03) & _MASK_64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return x >> 32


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
