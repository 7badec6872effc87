"""The `Int8` encoding, which `spec` describes. Where there are scales, a program takes 16 whole blocks."""

import torch
import triton
import triton.language as tl

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.triton_backend import floats
from lightning_stable_opt.kernels.triton_backend.table import BLOCK, SCALED, noise_of, scaled_blocks

_LEAST_ROOT, _MOST_ROOT = tl.constexpr(spec.Int8.LEAST_ROOT), tl.constexpr(spec.Int8.MOST_ROOT)
_LEAST_SCALE, _INFINITY = tl.constexpr(spec.Int8.LEAST_SCALE), tl.constexpr(spec.Int8.INFINITY)
_ABOVE_ROOT, _FIXED_POINT = tl.constexpr(spec.Int8.ABOVE_ROOT), tl.constexpr(spec.Int8.FIXED_POINT)
_TOP = tl.constexpr(spec.SignedRoots.TOP)


def constants(kind: spec.Kind, slot: spec.Slot, columns: dict[str, int]) -> dict[str, object]:
    """What the functions below need to know of a slot, beyond what every encoding gets."""
    if slot.key == spec.COMPENSATION.key:
        eps, least = torch.finfo(kind.weight_dtype).eps, spec.Int8.least_power(kind.weight_dtype)
        return {"scale": None, "step": eps / 254, "per_unit": 254 / eps, "least_power": least}
    roots = isinstance(slot.encoding, spec.SignedRoots)
    scales = {
        "scale": columns[slot.key + spec.Int8.SUFFIX],
        "scale_dtype": tl.float32 if roots else tl.bfloat16,
    }
    return {"signed": slot.signed, "signed_roots": roots, **scales}


@triton.jit
def load(
    row: tl.tensor, SLOT: tl.constexpr, BESIDE: tl.constexpr, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    if getattr(SLOT, "scale") is None:
        power = _power_of(floats.load(row, BESIDE, None, index, mask), SLOT)
        step = power.to(tl.float32, bitcast=True) * getattr(SLOT, "step")
        value = _codes(row, SLOT, index, mask).to(tl.float32) * step
    elif getattr(SLOT, "signed_roots"):
        value = _codes(row, SLOT, index, mask).to(tl.float32)
        value = value * tl.abs(value) * (1 / _TOP) * _spread(_scales(row, SLOT))
    elif getattr(SLOT, "signed"):
        step = _scales(row, SLOT) * (1 / 127)
        value = _codes(row, SLOT, index, mask).to(tl.float32) * _spread(step)
        if BESIDE is not None:
            value *= _roots(row, BESIDE, index, mask)
    else:
        value = _roots(row, SLOT, index, mask)
        value *= value
    return value


@triton.jit
def store(
    row: tl.tensor, SLOT: tl.constexpr, index: tl.tensor, mask: tl.tensor, value: tl.tensor, beside: tl.tensor
) -> tl.tensor:
    """`beside` is the new weight, or what storing the slot's bound has returned."""
    noise = noise_of(row, SLOT, index)
    if getattr(SLOT, "scale") is None:
        inverse = ((254 << 23) - _power_of(beside, SLOT)).to(tl.float32, bitcast=True)
        codes = _round(value * inverse * getattr(SLOT, "per_unit"), noise)
    elif getattr(SLOT, "signed_roots"):
        top = tl.maximum(_largest(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF, mask), _LEAST_SCALE)
        _write_scales(row, SLOT, top)
        units = tl.abs(value) * _spread(tl.div_rn(_TOP, top.to(tl.float32, bitcast=True)))
        units = tl.where(units < _TOP, units, _TOP)  # a NaN too
        below = tl.floor(tl.sqrt_rn(units))
        up = (noise.to(tl.float32) + 0.5) * (1 / 65536) * (2 * below + 1) < units - below * below
        codes = tl.where(up, below + 1, below).to(tl.int32) * tl.where(value < 0, -1, 1)
    elif getattr(SLOT, "signed"):
        if beside is not None:
            value = tl.div_rn(value, beside)
        top = _largest(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF, mask)
        top = (tl.minimum(tl.maximum(top, _LEAST_SCALE), _INFINITY) + 0xFFFF) & -0x10000
        _write_scales(row, SLOT, top)
        codes = _round(value * _spread(tl.div_rn(127.0, top.to(tl.float32, bitcast=True))), noise)
    else:
        bits = tl.minimum(tl.sqrt_rn(value).to(tl.int32, bitcast=True) & 0x7FFFFFFF, _MOST_ROOT)
        kept = (bits + (noise << 3)) >> 19
        top = (_largest(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF, mask) >> 1) + _ABOVE_ROOT
        floor = tl.maximum((tl.minimum(top, _MOST_ROOT) >> 19) - 255, _LEAST_ROOT >> 19)
        _write_scales(row, SLOT, floor << 19)
        floors = _spread(floor)
        codes = tl.maximum(kept - floors, 0)
        value = ((codes + floors) << 19).to(tl.float32, bitcast=True)
    floats.write(tl.load(row + getattr(SLOT, "column")), index, mask, codes, tl.int8)
    return value


@triton.jit
def _codes(row: tl.tensor, SLOT: tl.constexpr, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return floats.read(tl.load(row + getattr(SLOT, "column")), index, mask, tl.int8).to(tl.int32)


@triton.jit
def _roots(row: tl.tensor, SLOT: tl.constexpr, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    floor = _spread(_scales(row, SLOT).to(tl.int32, bitcast=True))
    return (floor + ((_codes(row, SLOT, index, mask) & 255) << 19)).to(tl.float32, bitcast=True)


@triton.jit
def _scales(row: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    blocks, inside = scaled_blocks(row)
    return floats.decode(tl.load(row + getattr(SLOT, "scale")), blocks, inside, getattr(SLOT, "scale_dtype"))


@triton.jit
def _write_scales(row: tl.tensor, SLOT: tl.constexpr, bits: tl.tensor) -> None:
    blocks, inside = scaled_blocks(row)
    tl.debug_barrier()  # many threads read a scale, and one writes it
    scales = bits.to(tl.float32, bitcast=True)
    floats.write(tl.load(row + getattr(SLOT, "scale")), blocks, inside, scales, getattr(SLOT, "scale_dtype"))


@triton.jit
def _round(steps: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return ((steps + _FIXED_POINT).to(tl.int32, bitcast=True) + (noise & 0x3FFF)) >> 14


@triton.jit
def _power_of(weight: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    return tl.maximum(weight.to(tl.int32, bitcast=True) & _INFINITY, getattr(SLOT, "least_power"))


@triton.jit
def _largest(bits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is not None:
        bits = tl.where(mask, bits, 0)
    return tl.max(tl.reshape(bits, (BLOCK // SCALED, SCALED)), 1)


@triton.jit
def _spread(scales: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(scales[:, None], (BLOCK // SCALED, SCALED)), (BLOCK,))
