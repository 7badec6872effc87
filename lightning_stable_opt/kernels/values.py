"""How formulas load and store an item's tensors, in the encodings of `spec`. All back ends run this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import COMPENSATION, Clipping, Int8, SignedRoots, Slot

_T = TypeVar("_T", bound="Traced")


class Traced:
    """Stands in for a tensor or a scalar while a kernel is compiled. Formulas use it as they use a Tensor.

    It counts as true, so an `if` on a scalar can only spare torch some work. A subclass adds the operators.
    """

    like: Callable  # makes a number into one of its own type
    where: Callable
    __mul__: Callable
    __abs__: Callable
    __lt__: Callable
    __gt__: Callable

    def new_full(self: _T, size: tuple[()], value: float) -> _T:
        return self.like(value)

    def masked_fill(self: _T, mask: _T, value: _T | float) -> _T:
        return self.like(value).where(mask, self)

    def square(self: _T) -> _T:
        return self * self

    def isfinite(self: _T) -> _T:
        return abs(self) < math.inf

    def clamp_min(self: _T, floor: _T | float) -> _T:
        """A NaN stays, as in `clamp_max`."""
        return self.masked_fill(self < floor, floor)

    def clamp_max(self: _T, ceiling: _T | float) -> _T:
        return self.masked_fill(self > ceiling, ceiling)

    def clamp(self: _T, floor: _T | float, ceiling: _T | float) -> _T:
        return self.clamp_min(floor).clamp_max(ceiling)


class Numbers(dict[str, Traced]):
    """A kernel's scalars, as attributes. One that its kind leaves out is None."""

    def __getattr__(self, name: str) -> Traced | None:
        return self.get(name)


class Values(ABC):
    """Some elements of each tensor, by key, in the dtype of the arithmetic. Call `flush` after storing."""

    keeps_negative_zero = True  # whether a weight of -0 keeps its sign in a step of 0

    def __init__(self, slots: Iterable[Slot], weight_dtype: torch.dtype) -> None:
        self.slots = {slot.key: slot for slot in slots}
        self.weight_dtype = weight_dtype
        self.dtype = torch.promote_types(weight_dtype, torch.float32)
        self.pending: dict[str, Tensor] = {}  # what `flush` encodes, and the new weight if it needs that
        self._new_roots: dict[str, Tensor] = {}

    @abstractmethod
    def read(self, key: str) -> Tensor:
        """Floats, or signed codes, as they are stored."""

    @abstractmethod
    def weight_if(self, wanted: bool) -> Tensor:
        """The weight, or else zeros at no memory traffic."""

    @abstractmethod
    def write(self, key: str, value: Tensor, stochastic: bool) -> Tensor:
        """Round floats, else to the nearest with ties to even, and return what was stored."""

    @abstractmethod
    def noise(self, slot: Slot) -> Tensor:
        """16 random bits for each element."""

    @abstractmethod
    def largest(self, slot: Slot, bits: Tensor) -> Tensor:
        """For each block."""

    @abstractmethod
    def spread(self, slot: Slot, scales: Tensor) -> Tensor:
        """Each block's number, for each of its elements."""

    def read_unsigned(self, key: str) -> Tensor:
        return self.read(key).int() & 255

    def write_codes(self, key: str, bits: Tensor, shift: int) -> None:
        """The codes are the eight bits from `shift` up."""
        self.write(key, bits >> shift if shift else bits, stochastic=False)

    def summed(self, terms: Tensor) -> Tensor:
        """What a back end keeps of terms that it will add up."""
        return terms

    def rounded(self, key: str, value: Tensor) -> Tensor:
        """For a slot of 16 bits: one of its two nearest numbers, so that the mean is `value`."""
        slot = self.slots[key]
        if slot.encoding.dtype.itemsize > 2:
            return value
        value, noise = value.float(), self.noise(slot)
        bits = value.view(torch.int32)
        if slot.encoding.dtype is torch.bfloat16:
            return _real((bits + noise) & -0x10000).where(value.isfinite(), value)
        # float16's spacing stops shrinking at its subnormals, so no fixed number of bits can be cut.
        spacing = ((bits & Int8.INFINITY) - (10 << 23)).clamp_min((127 - 24) << 23)
        units = abs(value) * _inverse(spacing)
        whole = units.floor()
        size = (whole + (units - whole + noise.float() * 2.0**-16).floor()) * _real(spacing)
        return _real(size.view(torch.int32) | bits & (-1 << 31)).where(value.isfinite(), value)

    def __getitem__(self, key: str) -> Tensor:
        slot = self.slots[key]
        return (self.decode(slot) if isinstance(slot.encoding, Int8) else self.read(key)).to(self.dtype)

    def __setitem__(self, key: str, value: Tensor) -> None:
        if isinstance(self.slots[key].encoding, Int8):
            self.pending[key] = value
        else:
            self.write(key, value, stochastic=True)

    def move_weight(self, w: Tensor, change: Tensor, sizes: bool) -> tuple[Tensor, ...]:
        """Add `change` to the weight. With `sizes`, gives the terms of WEIGHT_SQUARES and UPDATE_SQUARES."""
        compensated = COMPENSATION.key in self.slots
        old = self[COMPENSATION.key] if compensated else w
        new = old + change
        # Not `change`, whose square may be a slow subnormal, and whose second use would undo a fusion.
        terms = (self.summed(w * w), self.summed((new - old).square())) if sizes else ()
        if compensated:
            nearest = self.pending["weight"] = self.write("weight", w + new, stochastic=False)
            self[COMPENSATION.key] = (w - nearest.to(self.dtype)) + new
        else:
            self["weight"] = new
        return terms

    def flush(self) -> None:
        """A slot is encoded relative to its bound, so a formula must store both, and the bound goes first."""
        for key in sorted(self.pending.keys() - {"weight"}, key=lambda key: (self.slots[key].bound, key)):
            self.encode(self.slots[key], self.pending.pop(key))
        self._new_roots.clear()

    def decode(self, slot: Slot) -> Tensor:
        if not slot.signed:
            return self._roots(slot, slot.key).square()
        codes = self.read(slot.key).float()
        if slot.key == COMPENSATION.key:
            return codes * (_real(self._power_of_weight()) * (torch.finfo(self.weight_dtype).eps / 254))
        scale = self.read(slot.key + Int8.SUFFIX).float()
        if isinstance(slot.encoding, SignedRoots):
            return codes * abs(codes) * (1 / SignedRoots.TOP) * self.spread(slot, scale)
        value = codes * self.spread(slot, scale * (1 / 127))
        return value * self._roots(slot, slot.bound) if slot.bound else value

    def encode(self, slot: Slot, value: Tensor) -> None:
        """The weight, or the slot's `bound`, must have been stored already."""
        value = value.float()
        if slot.key == COMPENSATION.key:
            per_unit = 254 / torch.finfo(self.weight_dtype).eps
            # Half a gap is 127 steps. Rounding the sum to float32 can leave a little more, which would wrap.
            self._write_steps(slot, (value * _inverse(self._power_of_weight()) * per_unit).clamp(-127, 127))
            return
        if slot.bound:
            value = value / self._roots(slot, slot.bound)
        signed = self._write_signed_roots if isinstance(slot.encoding, SignedRoots) else self._write_linear
        scale = (signed if slot.signed else self._write_roots)(slot, value, self.largest(slot, _size(value)))
        self.write(slot.key + Int8.SUFFIX, scale, stochastic=False)

    # Each of these three is given the bits of each block's largest magnitude, and returns the scales.

    def _write_linear(self, slot: Slot, value: Tensor, top: Tensor) -> Tensor:
        scale = _real((top.clamp(Int8.LEAST_SCALE, Int8.INFINITY) + 0xFFFF) & -0x10000)
        self._write_steps(slot, value * self.spread(slot, scale.new_full((), 127) / scale))
        return scale

    def _write_roots(self, slot: Slot, value: Tensor, top: Tensor) -> Tensor:
        kept = (_size(value.sqrt()).clamp_max(Int8.MOST_ROOT) + (self.noise(slot) << 3)) & (-1 << 19)
        top = (((top >> 1) + Int8.ABOVE_ROOT) & (-1 << 19)).clamp_max(Int8.MOST_ROOT)
        floor = (top - (255 << 19)).clamp_min(Int8.LEAST_ROOT)
        floors = self.spread(slot, floor)
        kept = kept.clamp_min(floors)
        self.write_codes(slot.key, kept - floors, 19)
        self._new_roots[slot.key] = _real(kept)
        return _real(floor)

    def _write_signed_roots(self, slot: Slot, value: Tensor, top: Tensor) -> Tensor:
        scale = _real(top.clamp_min(Int8.LEAST_SCALE))
        units = abs(value) * self.spread(slot, scale.new_full((), SignedRoots.TOP) / scale)
        units = units.where(units < SignedRoots.TOP, SignedRoots.TOP)  # a NaN too
        below = units.sqrt().floor()
        chance = (self.noise(slot).float() + 0.5) * 2**-16
        size = below + (chance * (below + below + 1) < units - below * below).float()
        self.write_codes(slot.key, (-size).where(value < 0, size).int(), 0)
        return scale

    def _write_steps(self, slot: Slot, steps: Tensor) -> None:
        bits = (steps + Int8.FIXED_POINT).view(torch.int32)
        self.write_codes(slot.key, bits + (self.noise(slot) & 0x3FFF), 14)

    def _roots(self, slot: Slot, key: str) -> Tensor:
        if key in self._new_roots:
            return self._new_roots[key]
        floor = self.read(key + Int8.SUFFIX).float().view(torch.int32)
        return _real((self.read_unsigned(key) << 19) + self.spread(slot, floor))

    def _power_of_weight(self) -> Tensor:
        weight = self.pending["weight"] if "weight" in self.pending else self.read("weight")
        bits = weight.float().view(torch.int32) & Int8.INFINITY
        # Below the least normal weight, the compensation's steps shrink no further.
        least = (127 + round(math.log2(torch.finfo(self.weight_dtype).tiny))) << 23
        return bits.clamp_min(max(least, Int8.LEAST_SCALE))


def clip(clipping: Clipping, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The unscaled gradient, before and after clipping. The second is yet to be rounded."""
    grad = grad * clipping.unscale
    used, dropped = (grad * clipping.factor).clamp(-clipping.limit, clipping.limit), clipping.factor < 0
    return grad, used if dropped is False else used.masked_fill(dropped, 0)  # type: ignore[call-overload]


def _real(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _inverse(power: Tensor) -> Tensor:
    """Of the power of two with these bits, which takes no division."""
    return _real(-power + (254 << 23))


def _size(value: Tensor) -> Tensor:
    """The bits of the magnitude, which are in its order, with NaN above infinity."""
    return abs(value).view(torch.int32)
