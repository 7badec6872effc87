"""Numbers whose operators emit LLVM's vector instructions, and the loads and stores of a loop's turn.

A formula for one element is run once on these, while compiling, and so becomes the body of a vector loop.
Left to LLVM's own vectoriser, a loop could not prefetch, the order of its sums would be the compiler's
choice, and bfloat16 would need shuffles.
"""

# `Lanes` stand wherever `Values` has a Tensor.
# mypy: disable-error-code="override, arg-type"

from collections.abc import Callable, Iterable
from functools import partialmethod

import torch
from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels.spec import Kind, Slot
from lightning_stable_opt.kernels.values import Traced, Values

I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
# A 16-bit integer stands for a bfloat16, which LLVM handles poorly.
ELEMENTS = {torch.float32: F32, torch.float64: F64, torch.bfloat16: I16, torch.int8: I8}
_TYPES = {**ELEMENTS, torch.int16: I16, torch.int32: I32}
_PREFETCH_BYTES = 2048  # the processor's own prefetcher stops at the end of each page
_HIGH_HALF = -0x10000
_FEW = 16


def _operator(name: str) -> "Callable[[Lanes, Lanes | float], Lanes]":
    def emit(self: "Lanes", other: "Lanes | float") -> "Lanes":
        operands = self.vector, self.like(other).vector
        if name in ("<", ">", ">="):  # false for NaN
            compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
            return self._with(compare(name, *operands))
        flags = ["contract"] if self.is_float and self.fuses else []
        return self._with(getattr(self.builder, "f" * self.is_float + name)(*operands, flags=flags))

    return emit


class Lanes(Traced):
    """A vector of floats, integers or truths. `fuses` allows fused multiply-adds, but never a reordering."""

    def __init__(self, builder: ir.IRBuilder, vector: ir.Value, fuses: bool = True) -> None:
        self.builder, self.vector, self.fuses = builder, vector, fuses
        self.count, self.is_float = vector.type.count, vector.type.element in (F32, F64)

    @classmethod
    def splat(cls, builder: ir.IRBuilder, value: ir.Value, count: int, fuses: bool = True) -> "Lanes":
        single = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
        return cls(builder, single, fuses).pick([0] * count)

    def _with(self, vector: ir.Value) -> "Lanes":
        return Lanes(self.builder, vector, self.fuses)

    def like(self, value: "Lanes | float") -> "Lanes":
        if isinstance(value, Lanes):
            return value
        return self._with(self.vector.type([float(value) if self.is_float else value] * self.count))

    def first(self) -> ir.Value:
        return self.builder.extract_element(self.vector, I32(0))

    def pick(self, lanes: Iterable[int], then: "Lanes | None" = None) -> "Lanes":
        """The given lanes of this vector, and of another that is laid after it."""
        lanes = list(lanes)
        order = ir.VectorType(I32, len(lanes))(lanes)
        return self._with(self.builder.shuffle_vector(self.vector, (then or self).vector, order))

    def halves(self) -> "list[Lanes]":
        return [self.pick(range(start, start + self.count // 2)) for start in (0, self.count // 2)]

    def cast(self, instruction: str, dtype: torch.dtype) -> "Lanes":
        """The builder leaves out a cast to the type that a value has."""
        kind = ir.VectorType(_TYPES[dtype], self.count)
        return self._with(getattr(self.builder, instruction)(self.vector, kind))

    def to(self, dtype: torch.dtype) -> "Lanes":
        """To floats."""
        if not self.is_float:
            return self.cast("uitofp" if self.vector.type.element.width == 1 else "sitofp", dtype)
        return self.cast("fpext" if dtype is torch.float64 else "fptrunc", dtype)

    def _intrinsic(self, name: str) -> "Lanes":
        kind = self.vector.type
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(kind, [kind]), name)
        return self._with(self.builder.call(function, [self.vector]))

    def __neg__(self) -> "Lanes":
        return self._with((self.builder.fneg if self.is_float else self.builder.neg)(self.vector))

    def __invert__(self) -> "Lanes":
        return self._with(self.builder.not_(self.vector))

    def where(self, mask: "Lanes", otherwise: "Lanes | float") -> "Lanes":
        return self._with(self.builder.select(mask.vector, self.vector, self.like(otherwise).vector))

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __and__, __or__, __lshift__, __rshift__ = map(_operator, ("and_", "or_", "shl", "ashr"))
    __lt__, __gt__, __ge__ = map(_operator, ("<", ">", ">="))
    __abs__ = partialmethod(_intrinsic, "fabs")
    sqrt = partialmethod(_intrinsic, "sqrt")
    floor = partialmethod(_intrinsic, "floor")
    view = partialmethod(cast, "bitcast")
    int = partialmethod(cast, "fptosi", torch.int32)
    float = partialmethod(to, torch.float32)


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
