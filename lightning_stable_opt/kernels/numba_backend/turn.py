"""The elements that one turn of a loop works on, and the instructions that move them."""

# `Lanes` stand wherever `Values` has a Tensor.
# mypy: disable-error-code="override, arg-type"

import torch
from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels.numba_backend.lanes import ELEMENTS, I32, I64, Lanes
from lightning_stable_opt.kernels.spec import Kind, Slot
from lightning_stable_opt.kernels.values import Values

_PREFETCH_BYTES = 2048  # the processor's own prefetcher stops at the end of each page
_HIGH_HALF = -0x10000
_FEW = 16


class Turn(Values):
    """`places` has each tensor's address and the turn's index in it. `words` has each element's random bits.

    Where all its floats are bfloat16 its tensors are `paired`: read two elements a word, with the even ones
    in the first half of the lanes and the odd ones in the second. That takes no shuffles.
    With scales, a turn lies within one block.
    """

    keeps_negative_zero = False

    def __init__(
        self, kind: Kind, places: dict[Slot, tuple[ir.Value, ir.Value]], words: Lanes, paired: bool
    ) -> None:
        super().__init__(places, kind.weight_dtype)
        self._builder, self._words, self._paired = words.builder, words, paired
        self._pointers = {slot.key: self._pointer(slot, *place) for slot, place in places.items()}
        self.written: set[str] = set()

    def _pointer(self, slot: Slot, address: ir.Value, index: ir.Value) -> ir.Value:
        builder, element, count = self._builder, ELEMENTS[slot.encoding.dtype], self._words.count
        stored = ir.VectorType(element, count if slot.per == "element" else 1)
        if self._is_paired(slot.key):
            stored = ir.VectorType(ir.IntType(2 * element.width), count // 2)
        first = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
        return builder.bitcast(first, stored.as_pointer())

    def _is_paired(self, key: str) -> bool:
        return self._paired and self.slots[key].per == "element"

    def take_over(self, turns: "list[Turn]") -> None:
        """Join what a formula has stored in the shorter turns that make up this one."""
        self.written |= turns[0].written
        for key in turns[0].pending:
            parts = [turn.pending[key] for turn in turns]
            if self._paired:
                parts = [half for side in zip(*map(Lanes.halves, parts), strict=True) for half in side]
            while len(parts) > 1:
                parts = list(map(_end_to_end, parts[::2], parts[1::2]))
            self.pending[key] = parts[0]

    def _load(self, pointer: ir.Value) -> Lanes:
        if pointer.type.pointee.count > 1:
            _prefetch(self._builder, pointer)
        return Lanes(self._builder, self._builder.load(pointer, align=1))

    def _store(self, key: str, stored: Lanes) -> None:
        self._builder.store(stored.vector, self._pointers[key], align=1)
        self.written.add(key)

    def read(self, key: str, pointer: ir.Value | None = None) -> Lanes:
        stored = self._load(pointer or self._pointers[key])
        if stored.is_float:
            return stored
        if self.slots[key].encoding.dtype is torch.int8:
            codes = stored.cast("sext", torch.int32)
            return _end_to_end(codes << 24 >> 24, codes >> 8) if self._paired else codes
        if self._is_paired(key):
            return _end_to_end(stored << 16, stored & _HIGH_HALF).view(torch.float32)
        return (stored.cast("zext", torch.int32) << 16).view(torch.float32)

    def read_unsigned(self, key: str) -> Lanes:
        codes = self._load(self._pointers[key]).cast("zext", torch.int32)
        return _end_to_end(codes & 0xFF, codes >> 8) if self._paired else codes

    def weight_if(self, wanted: Lanes) -> Lanes:
        """If it is not wanted, the gradient is read in its place, which is in the cache."""
        pointer = self._builder.select(wanted.first(), self._pointers["weight"], self._pointers["grad"])
        return self.read("weight", pointer).to(self.dtype).where(wanted, 0)

    def write(self, key: str, value: Lanes, stochastic: bool) -> Lanes:
        """For bfloat16, add to the bits and cut the low half off, as the torch back end does."""
        slot = self.slots[key]
        value = value.pick([0]) if slot.per == "block" else value
        if slot.encoding.dtype is not torch.bfloat16:
            self._store(key, value := value.to(slot.encoding.dtype))
            return value
        value = value.float()
        bits = value.view(torch.int32)
        if slot.per == "element":  # a scale needs no rounding
            bits += self.noise(slot) if stochastic else (bits >> 16 & 1) + 0x7FFF
        if slot.per == "element" and not self._paired:
            # A NaN from a wider tensor has low bits, which could carry into the sign and make it zero.
            bits = bits.where(value >= value, -1)
        if self._is_paired(key):
            even, odd = bits.halves()
            self._store(key, even >> 16 & 0xFFFF | odd & _HIGH_HALF)
        else:
            self._store(key, (bits >> 16).cast("trunc", torch.int16))
        return (bits & _HIGH_HALF).view(torch.float32)

    def write_codes(self, key: str, bits: Lanes, shift: int) -> None:
        if self._paired:
            even, odd = bits.halves()
            self._store(key, (even >> shift & 0xFF | odd >> shift << 8).cast("trunc", torch.int16))
        else:
            self._store(key, (bits >> shift).cast("trunc", torch.int8))

    def noise(self, slot: Slot) -> Lanes:
        return self._words >> slot.noise_shift & 0xFFFF

    def largest(self, slot: Slot, bits: Lanes) -> Lanes:
        """In each of a few lanes. A trip through a scalar register would hold up the whole block."""
        while bits.count > _FEW:
            bits = Lanes.clamp_min(*bits.halves())
        for distance in (8, 4, 2, 1):
            bits = bits.clamp_min(bits.pick(at ^ distance for at in range(_FEW)))
        return bits

    def spread(self, slot: Slot, scales: Lanes) -> Lanes:
        return scales.pick(at % scales.count for at in range(self._words.count))


def _end_to_end(one: Lanes, other: Lanes) -> Lanes:
    return one.pick(range(2 * one.count), other)


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """This never faults, so it may reach past a tensor's end."""
    ahead = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [I64(_PREFETCH_BYTES)])
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    # For reading, into the second-level cache, as data. Into the first can be slower than no prefetch.
    builder.call(function, [ahead, I32(0), I32(2), I32(1)])
