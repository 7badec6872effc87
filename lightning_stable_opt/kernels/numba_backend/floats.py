"""The `Floats` encoding. A 16-bit integer stands for a bfloat16, which LLVM handles poorly."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels.numba_backend import lanes
from lightning_stable_opt.kernels.numba_backend.lanes import F32, I32, Lanes, convert, filled, halves, pick
from lightning_stable_opt.kernels.spec import Slot

ELEMENTS = {torch.float32: F32, torch.float64: lanes.F64, torch.bfloat16: lanes.I16, torch.int8: lanes.I8}
_PREFETCH_BYTES = 2048  # the processor's own prefetcher stops at the end of each page
_HIGH_HALF = -0x10000


class Turn(NamedTuple):
    """One turn of a loop.

    Where all its floats are bfloat16 its tensors are `paired`: read two elements a word, with the even ones
    in the first half of the lanes and the odd ones in the second. That takes no shuffles.
    """

    builder: ir.IRBuilder
    index: ir.Value  # of its first element
    real: ir.VectorType  # of the arithmetic
    words: ir.Value | None = None  # each element's random bits
    paired: bool = False


class Span:
    """The elements of one tensor that a turn of the loop works on. `peers` are the turn's other spans."""

    def __init__(self, slot: Slot, address: ir.Value, turn: Turn, peers: "dict[str, Span]") -> None:
        self.slot, self._turn, self._builder, self._peers = slot, turn, turn.builder, peers
        self.written = False
        self.latest: Lanes | None = None  # what has been stored
        self.pending: Lanes | None = None  # what waits for `flush`
        element = ELEMENTS[slot.encoding.dtype]
        self._bfloat16 = element == lanes.I16
        pairs = ir.VectorType(ir.IntType(16 * slot.encoding.dtype.itemsize), turn.real.count // 2)
        self._stored = pairs if turn.paired else self._of(element)
        first = turn.builder.gep(turn.builder.inttoptr(address, element.as_pointer()), [turn.index])
        self._address = turn.builder.bitcast(first, self._stored.as_pointer())

    def _of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self._turn.real.count)

    def load(self) -> Lanes:
        return self._load(self._address)

    def load_if(self, wanted: lanes.Mask, cached: "Span") -> Lanes:
        """Zeros unless `wanted`. Then `cached`, of the same dtype, is read instead, at no memory traffic."""
        flag = self._builder.extract_element(wanted.vector, I32(0))
        return self._load(self._builder.select(flag, self._address, cached._address)).where(wanted, 0)

    def flush(self) -> None:
        """Called after the formula, for encodings that cannot write one slot until they know another."""

    def take_over(self, turns: "list[Span]") -> None:
        """Join what the formula has stored in the shorter spans that make up this one."""
        self.written = turns[0].written
        self.latest = self._joined([span.latest for span in turns if span.latest])
        self.pending = self._joined([span.pending for span in turns if span.pending])

    def _joined(self, values: list[Lanes]) -> Lanes | None:
        builder, vectors = self._builder, [value.vector for value in values]
        if self._turn.paired:
            vectors = [
                half for side in zip(*(halves(builder, v) for v in vectors), strict=True) for half in side
            ]
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [pick(builder, one, other, range(2 * one.type.count)) for one, other in pairs]
        return Lanes(builder, vectors[0]) if vectors else None

    def _read(self, address: ir.Value) -> ir.Value:
        if self._turn.real.count > 1:
            _prefetch(self._builder, address)
        return self._builder.load(address, align=1)

    def _noise(self) -> ir.Value:
        builder, words = self._builder, self._turn.words
        return builder.and_(builder.lshr(words, filled(words, self.slot.noise_shift)), filled(words, 0xFFFF))

    def _load(self, address: ir.Value) -> Lanes:
        builder, real = self._builder, self._turn.real
        vector = self._read(address)
        if self._turn.paired:
            even = builder.shl(vector, filled(vector, 16))
            odd = builder.and_(vector, filled(vector, _HIGH_HALF))
            vector = builder.bitcast(pick(builder, even, odd, range(real.count)), self._of(F32))
        elif self._bfloat16:
            vector = builder.zext(vector, self._of(I32))
            vector = builder.bitcast(builder.shl(vector, filled(vector, 16)), self._of(F32))
        return Lanes(builder, convert(builder, vector, real.element))

    def store_nearest(self, value: Lanes) -> Lanes:
        """Store `value`, with ties to even, and return what was stored."""
        builder = self._builder

        def increment(bits: ir.Value) -> ir.Value:
            odd = builder.and_(builder.lshr(bits, filled(bits, 16)), filled(bits, 1))
            return builder.add(odd, filled(bits, 0x7FFF))

        return self._store(value, increment)

    def store(self, value: Lanes) -> None:
        """As the torch back end's `round_stochastically`."""
        self._store(value, lambda _: self._noise())

    def _store(self, value: Lanes, increment: Callable[[ir.Value], ir.Value]) -> Lanes:
        """For bfloat16, add `increment(bits)` and cut the low half off."""
        builder = self._builder
        vector = rounded = convert(builder, value.vector, F32 if self._bfloat16 else self._stored.element)
        if self._bfloat16:
            bits = builder.bitcast(vector, self._of(I32))
            bits = builder.add(bits, increment(bits))
            if not self._turn.paired:
                # A NaN from a wider tensor has low bits, which could carry into the sign and make it zero.
                is_nan = builder.fcmp_unordered("uno", vector, vector)
                bits = builder.or_(bits, builder.sext(is_nan, bits.type))
            rounded = builder.bitcast(builder.and_(bits, filled(bits, _HIGH_HALF)), self._of(F32))
            vector = self._narrow(bits)
        builder.store(vector, self._address, align=1)
        self.written, self.latest = True, Lanes(builder, convert(builder, rounded, self._turn.real.element))
        return self.latest

    def _narrow(self, bits: ir.Value) -> ir.Value:
        builder = self._builder
        if not self._turn.paired:
            return builder.trunc(builder.lshr(bits, filled(bits, 16)), self._stored)
        even, odd = halves(builder, bits)
        return builder.or_(builder.lshr(even, filled(even, 16)), builder.and_(odd, filled(odd, _HIGH_HALF)))


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """This never faults, so it may reach past a tensor's end."""
    ahead = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [lanes.I64(_PREFETCH_BYTES)])
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    # For reading, into the second-level cache, as data. Into the first can be slower than no prefetch.
    builder.call(function, [ahead, I32(0), I32(2), I32(1)])
