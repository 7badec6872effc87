"""The `Floats` encoding. Values are float32 in a kernel, and are rounded with the torch back end's bits.

bfloat16 is handled with integer operations, because the interpreter's own cast is not torch's.
"""

import torch
import triton
import triton.language as tl

from lightning_stable_opt.kernels.triton_backend.table import noise_of

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def load(
    row: tl.tensor, SLOT: tl.constexpr, BESIDE: tl.constexpr, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return decode(tl.load(row + getattr(SLOT, "column")), index, mask, getattr(SLOT, "dtype"))


@triton.jit
def store(
    row: tl.tensor, SLOT: tl.constexpr, index: tl.tensor, mask: tl.tensor, value: tl.tensor, beside: tl.tensor
) -> tl.tensor:
    value = stochastically(value, noise_of(row, SLOT, index), getattr(SLOT, "dtype"))
    write(tl.load(row + getattr(SLOT, "column")), index, mask, value, getattr(SLOT, "dtype"))
    return value


@triton.jit
def read(address: tl.tensor, index: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(dtype))
    if mask is None:
        raw = tl.load(tl.multiple_of(pointer, 16) + index)
    else:
        raw = tl.load(pointer + index, mask=mask, other=0)
    return raw


@triton.jit
def decode(address: tl.tensor, index: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the elements at `index`, and 0 outside `mask`."""
    raw = read(address, index, mask, tl.int16 if dtype == tl.bfloat16 else dtype)
    if dtype == tl.bfloat16:
        value = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = raw.to(tl.float32)
    return value


@triton.jit
def write(
    address: tl.tensor, index: tl.tensor, mask: tl.tensor, value: tl.tensor, dtype: tl.constexpr
) -> None:
    """Write `value`, which is already rounded to `dtype`."""
    if dtype == tl.bfloat16:
        bits = value.to(tl.int32, bitcast=True)
        raw = (bits >> 16).to(tl.int16)
    else:
        raw = value.to(dtype)
    pointer = address.to(tl.pointer_type(raw.dtype))
    if mask is None:
        tl.store(tl.multiple_of(pointer, 16) + index, raw)
    else:
        tl.store(pointer + index, raw, mask=mask)


@triton.jit
def to_nearest(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        # A GPU's NaN has every mantissa bit set, so adding to it would carry into the sign.
        bits = tl.where(value == value, value.to(tl.int32, bitcast=True), 0x7FC00000)
        value = ((bits + (0x7FFF + ((bits >> 16) & 1))) & -0x10000).to(tl.float32, bitcast=True)
    elif dtype == tl.float16:
        value = value.to(tl.float16).to(tl.float32)
    return value


@triton.jit
def stochastically(value: tl.tensor, noise: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round up or down by each element's 16 random bits."""
    if dtype == tl.bfloat16:
        bits = tl.where(value == value, value.to(tl.int32, bitcast=True), 0x7FC00000)
        value = ((bits + noise) & -0x10000).to(tl.float32, bitcast=True)
    elif dtype == tl.float16:
        bits = value.to(tl.int32, bitcast=True)
        exponent = bits & 0x7F800000
        # float16's spacing here is a power of two, at least 2⁻²⁴, so its inverse is exact too.
        spacing = tl.maximum(exponent - (10 << 23), (127 - 24) << 23)
        units = tl.abs(value) * ((254 << 23) - spacing).to(tl.float32, bitcast=True)
        whole = tl.floor(units)
        fraction = noise.to(tl.float32) * (1 / 65536)
        size = (whole + tl.floor(units - whole + fraction)) * spacing.to(tl.float32, bitcast=True)
        signed = (size.to(tl.int32, bitcast=True) | ((bits >> 31) << 31)).to(tl.float32, bitcast=True)
        value = tl.where(exponent == 0x7F800000, value, signed)
    return value
