"""The `Int8` encoding, which `spec` describes. Tensors with blocks come as matrices: see `pieces`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_stable_opt.kernels.spec import COMPENSATION, SCALED, Int8, Item, SignedRoots, Slot
from lightning_stable_opt.kernels.torch_backend.floats import random_bits


def load(item: Item, slot: Slot, dtype: torch.dtype) -> Tensor:
    codes = item.tensors[slot.key]
    if slot.key == COMPENSATION.key:
        weight = item.tensors["weight"]
        value = codes * (_power_of(weight) * (torch.finfo(weight.dtype).eps / 254))
    elif isinstance(slot.encoding, SignedRoots):
        scales = _spread(item.tensors[slot.key + Int8.SUFFIX], codes)
        value = codes.float() * codes.abs() * (1 / SignedRoots.TOP) * scales
    elif not slot.signed:
        value = _roots(item, slot.key).square()
    else:
        value = codes * (_spread(item.tensors[slot.key + Int8.SUFFIX].float(), codes) * (1 / 127))
        if slot.bound:
            value *= _roots(item, slot.bound)
    return value.to(dtype)


def store(item: Item, slot: Slot, value: Tensor, skip: Tensor) -> None:
    """The weight, or the slot's `bound`, must have been stored already."""
    value, noise = value.float(), random_bits(value, item.seed, slot.noise_shift)
    if slot.key == COMPENSATION.key:
        weight = item.tensors["weight"]
        steps = value / _power_of(weight) * (254 / torch.finfo(weight.dtype).eps)
        # Only a compensation that is converted beside other weights than its own can be out of range.
        written = {slot.key: _round(steps.clamp(-127, 127), noise)}
    else:
        if slot.bound:
            value = value / _roots(item, slot.bound)
        columns = item.tensors[slot.key + Int8.SUFFIX].shape[1]
        signed = _signed_roots if isinstance(slot.encoding, SignedRoots) else _linear
        codes, scale = (signed if slot.signed else _tiny_floats)(value, noise, columns)
        written = {slot.key: codes, slot.key + Int8.SUFFIX: scale.view(torch.float32)}
    for key, new in written.items():
        item.tensors[key].copy_(torch.where(skip, item.tensors[key], new))


def _linear(value: Tensor, noise: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    top = _largest(value.abs().view(torch.int32), columns).clamp(Int8.LEAST_SCALE, Int8.INFINITY)
    scale = (top + 0xFFFF) & -0x10000
    inverse = torch.full_like(scale, 127, dtype=torch.float32) / scale.view(torch.float32)
    return _round(value * _spread(inverse, value), noise), scale


def _signed_roots(value: Tensor, noise: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    scale, top = _largest(value.abs().view(torch.int32), columns).clamp_min(Int8.LEAST_SCALE), SignedRoots.TOP
    inverse = torch.full_like(scale, top, dtype=torch.float32) / scale.view(torch.float32)
    units = value.abs() * _spread(inverse, value)
    units = torch.where(units < top, units, top)  # a NaN too
    below = units.sqrt().floor()
    size = below + ((noise.float() + 0.5) * 2**-16 * (2 * below + 1) < units - below * below)
    return torch.where(value < 0, -size, size).to(torch.int8), scale


def _tiny_floats(value: Tensor, noise: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    bits = value.sqrt().abs().view(torch.int32).clamp_max(Int8.MOST_ROOT)
    kept = (bits + (noise << 3)) >> 19
    top = (_largest(value.abs().view(torch.int32), columns) >> 1) + Int8.ABOVE_ROOT
    floor = ((top.clamp_max(Int8.MOST_ROOT) >> 19) - 255).clamp_min(Int8.LEAST_ROOT >> 19)
    return (kept - _spread(floor, kept)).clamp_min(0).to(torch.int8), floor << 19


def _roots(item: Item, key: str) -> Tensor:
    codes, floor = item.tensors[key], item.tensors[key + Int8.SUFFIX].float().view(torch.int32)
    return (_spread(floor, codes) + ((codes.int() & 255) << 19)).view(torch.float32)


def _round(steps: Tensor, noise: Tensor) -> Tensor:
    return (((steps + Int8.FIXED_POINT).view(torch.int32) + (noise & 0x3FFF)) >> 14).to(torch.int8)


def _power_of(weight: Tensor) -> Tensor:
    bits = weight.float().view(torch.int32) & Int8.INFINITY
    return bits.clamp_min(Int8.least_power(weight.dtype)).view(torch.float32)


def _largest(bits: Tensor, columns: int) -> Tensor:
    return pad(bits, (0, columns * SCALED - bits.shape[1])).unflatten(1, (columns, SCALED)).amax(2)


def _spread(scales: Tensor, like: Tensor) -> Tensor:
    return scales[:, :, None].expand(-1, -1, SCALED).flatten(1)[:, : like.shape[1]]
