"""The `Int8` encoding, which `spec` describes. Where there are scales, a turn of the loop is one block."""

import torch
from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels.numba_backend import floats
from lightning_stable_opt.kernels.numba_backend.lanes import F32, I32, Lanes, convert, filled, halves, pick
from lightning_stable_opt.kernels.spec import COMPENSATION, Int8, SignedRoots

_FEW = 16


class Span(floats.Span):
    _written_roots: Lanes | None = None

    def load(self) -> Lanes:
        builder = self._builder
        if self.pending is not None:
            return self.pending
        if self.slot.key == COMPENSATION.key:
            weight = self._peers["weight"]
            step = self._real(self._power_of(weight)) * (torch.finfo(weight.slot.encoding.dtype).eps / 254)
            value = self._signed_codes() * step
        elif isinstance(self.slot.encoding, SignedRoots):
            codes = self._signed_codes()
            value = codes * abs(codes) * (1 / SignedRoots.TOP) * self._real(self._spread(self._scale()))
        elif not self.slot.signed:
            value = self._roots() * self._roots()
        else:
            step = self._real(self._scale()) * (1 / 127)
            value = self._signed_codes() * self._real(self._spread(step.vector))
            if self.slot.bound:
                value = value * self._bound()._roots()
        return Lanes(builder, convert(builder, value.vector, self._turn.real.element))

    def store(self, value: Lanes) -> None:
        self.pending = value

    def flush(self) -> None:
        """A bounded slot is encoded after its bound, and anew whenever that changes."""
        if self.slot.bound:
            bound = self._bound()
            if self.pending is not None or bound.pending is not None:
                value = self._narrowed(self.load())
                if bound.pending is not None:
                    bound._store_roots(bound._narrowed(bound.pending))
                self._store_linear(value / bound._roots())
        elif self.pending is None or any(peer.slot.bound == self.slot.key for peer in self._peers.values()):
            return
        elif self.slot.key == COMPENSATION.key:
            weight = self._peers["weight"]
            power = self._power_of(weight)
            inverse = self._real(self._builder.sub(filled(power, 254 << 23), power))
            per_unit = 254 / torch.finfo(weight.slot.encoding.dtype).eps
            self._store_steps(self._narrowed(self.pending) * inverse * per_unit)
        elif isinstance(self.slot.encoding, SignedRoots):
            self._store_signed_roots(self._narrowed(self.pending))
        else:
            (self._store_linear if self.slot.signed else self._store_roots)(self._narrowed(self.pending))

    def _store_roots(self, value: Lanes) -> None:
        builder = self._builder
        bits = self._limit("umin", self._bits(value.sqrt()), Int8.MOST_ROOT)
        bits = builder.add(bits, builder.shl(self._noise(), filled(bits, 3)))
        kept = builder.and_(bits, filled(bits, -1 << 19))
        top = self._largest(self._bits(value))
        top = builder.add(builder.lshr(top, filled(top, 1)), filled(top, Int8.ABOVE_ROOT))
        top = self._limit("umin", builder.and_(top, filled(top, -1 << 19)), Int8.MOST_ROOT)
        floor = self._limit("smax", builder.sub(top, filled(top, 255 << 19)), Int8.LEAST_ROOT)
        floors = self._spread(floor)
        kept = self._limit("smax", kept, floors)
        self._write(builder.sub(kept, floors), 19, floor)
        self._written_roots = self._real(kept)

    def _store_linear(self, value: Lanes) -> None:
        builder = self._builder
        top = self._largest(self._bits(abs(value)))
        top = self._limit("umin", self._limit("smax", top, Int8.LEAST_SCALE), Int8.INFINITY)
        scale = builder.and_(builder.add(top, filled(top, 0xFFFF)), filled(top, -0x10000))
        inverse = self._real(scale).like(127) / self._real(scale)
        self._store_steps(value * self._real(self._spread(inverse.vector)), scale)

    def _store_signed_roots(self, value: Lanes) -> None:
        builder, top = self._builder, SignedRoots.TOP
        scale = self._real(self._limit("umax", self._largest(self._bits(abs(value))), Int8.LEAST_SCALE))
        units = abs(value) * self._real(self._spread((scale.like(top) / scale).vector))
        units = units.where(units < top, top)  # a NaN too
        below = units.sqrt().floor()
        chance = (Lanes(builder, builder.sitofp(self._noise(), self._of(F32))) + 0.5) * 2**-16
        size = (below + 1).where(chance * (below + below + 1) < units - below * below, below)
        codes = builder.fptosi((-size).where(value < 0, size).vector, self._of(I32))
        self._write(builder.shl(codes, filled(codes, 8)), 8, None)
        first = pick(builder, scale.vector, scale.vector, [0])
        self._peers[self.slot.key + Int8.SUFFIX].store_nearest(Lanes(builder, first))

    def _store_steps(self, steps: Lanes, scale: ir.Value | None = None) -> None:
        builder, bits = self._builder, self._bits(steps + Int8.FIXED_POINT)
        bits = builder.add(bits, builder.and_(self._noise(), filled(bits, 0x3FFF)))
        self._write(bits, 14, scale)

    def _write(self, bits: ir.Value, shift: int, scale: ir.Value | None) -> None:
        """The codes are the eight bits from `shift` up."""
        builder, self.written = self._builder, True
        if self._turn.paired:
            even, odd = halves(builder, bits)
            even = builder.and_(builder.lshr(even, filled(even, shift)), filled(even, 0xFF))
            odd = builder.and_(builder.lshr(odd, filled(odd, shift - 8)), filled(odd, ~0xFF))
            codes = builder.or_(even, odd)
        else:
            codes = builder.lshr(bits, filled(bits, shift))
        builder.store(builder.trunc(codes, self._stored), self._address, align=1)
        if scale is not None:
            scale = pick(builder, scale, scale, [0])
            half = builder.trunc(builder.lshr(scale, filled(scale, 16)), ir.VectorType(ir.IntType(16), 1))
            builder.store(half, self._peers[self.slot.key + Int8.SUFFIX]._address, align=1)

    def _roots(self) -> Lanes:
        if self._written_roots is not None:
            return self._written_roots
        builder, codes = self._builder, self._codes(signed=False)
        return self._real(builder.add(builder.shl(codes, filled(codes, 19)), self._spread(self._scale())))

    def _signed_codes(self) -> Lanes:
        return Lanes(self._builder, self._builder.sitofp(self._codes(signed=True), self._of(F32)))

    def _codes(self, signed: bool) -> ir.Value:
        builder, stored = self._builder, self._read(self._address)
        extend, shift = (builder.sext, builder.ashr) if signed else (builder.zext, builder.lshr)
        words = extend(stored, ir.VectorType(I32, stored.type.count))
        if not self._turn.paired:
            return words
        even = shift(builder.shl(words, filled(words, 24)), filled(words, 24))
        return pick(builder, even, shift(words, filled(words, 8)), range(self._turn.real.count))

    def _scale(self) -> ir.Value:
        return self._bits(self._narrowed(self._peers[self.slot.key + Int8.SUFFIX].load()))

    def _bound(self) -> "Span":
        bound = self._peers[self.slot.bound]
        assert isinstance(bound, Span)
        return bound

    def _power_of(self, weight: floats.Span) -> ir.Value:
        bits = self._bits(weight.latest or weight.load())
        bits = self._builder.and_(bits, filled(bits, Int8.INFINITY))
        return self._limit("smax", bits, Int8.least_power(weight.slot.encoding.dtype))

    def _largest(self, bits: ir.Value) -> ir.Value:
        """In each of a few lanes. A trip through a scalar register would hold up the whole block."""
        builder = self._builder
        while bits.type.count > _FEW:
            bits = self._limit("umax", *halves(builder, bits))
        for distance in (8, 4, 2, 1):
            bits = self._limit("umax", bits, pick(builder, bits, bits, [at ^ distance for at in range(_FEW)]))
        return bits

    def _limit(self, name: str, bits: ir.Value, limit: ir.Value | int) -> ir.Value:
        kind = ir.FunctionType(bits.type, [bits.type] * 2)
        name = f"llvm.{name}.v{bits.type.count}i32"
        function = cgutils.get_or_insert_function(self._builder.module, kind, name)
        return self._builder.call(function, [bits, filled(bits, limit) if isinstance(limit, int) else limit])

    def _spread(self, few: ir.Value) -> ir.Value:
        return pick(self._builder, few, few, [at % few.type.count for at in range(self._turn.real.count)])

    def _narrowed(self, value: Lanes) -> Lanes:
        return Lanes(self._builder, convert(self._builder, value.vector, F32))

    def _bits(self, value: Lanes) -> ir.Value:
        return self._builder.bitcast(value.vector, ir.VectorType(I32, value.vector.type.count))

    def _real(self, bits: ir.Value) -> Lanes:
        return Lanes(self._builder, self._builder.bitcast(bits, ir.VectorType(F32, bits.type.count)))
