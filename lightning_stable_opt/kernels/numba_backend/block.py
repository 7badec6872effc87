"""The machine code for one kind: a function that measures a block, decides for a tensor, or updates a block.

It is made of the algorithm's formulas. `decide` works in float64, and the others in the weights' precision.
"""

# `Lanes` and `Numbers` stand wherever a formula has a Tensor or scalars.
# mypy: disable-error-code="arg-type, attr-defined, union-attr"

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.numba_backend import schedule
from lightning_stable_opt.kernels.numba_backend.lanes import ELEMENTS, F64, I8, I32, I64, Lanes, Turn
from lightning_stable_opt.kernels.spec import SCALED, STRIDE, Kind
from lightning_stable_opt.kernels.values import Numbers, clip

_WIDTH = 16  # a cache line of float32; LLVM splits it to suit the processor
_Body = Callable[[Numbers, Turn], tuple]  # returns terms to add up


class Emitter:
    """Writes the function's body. `arguments` are those of `schedule.call`, after the function itself."""

    def __init__(self, kind: Kind, builder: ir.IRBuilder, arguments: list[ir.Value]) -> None:
        self._kind, self._builder = kind, builder
        self._real = torch.promote_types(kind.weight_dtype, torch.float32)
        self._phase, cell, items, numbers, self._out, self._factors, self._start = arguments
        self._slots = {slot.key: slot for slot in kind.tensors}
        # With scales, the table ends with the elements and the scaled blocks in one row of the tensor.
        names = *schedule.HEADER, *self._slots, *(("width", "columns") if kind.has_blocks else ())
        self._row = {
            name: builder.load(builder.gep(self._pointer(cell, I64), [builder.mul(items, I64(column))]))
            for column, name in enumerate(names)
        }
        record = builder.add(numbers, builder.mul(self._row["scalars"], I64(8)))
        self._scalars = self._read(record, kind.record)

    def emit(self) -> None:
        builder = self._builder

        def in_phase(phase: int, comparison: str = "==") -> AbstractContextManager[object]:
            return builder.if_then(builder.icmp_signed(comparison, self._phase, I64(phase)))

        with in_phase(schedule.DECIDE, "!="):
            self._clip()
            with in_phase(schedule.MEASURE):
                self._measure()
            if not self._kind.algorithm.updates:
                return
            # Two loops, since the sums slow down one that is bound by arithmetic.
            for phase in (schedule.APPLY, schedule.APPLY | schedule.SIZES):
                with in_phase(phase):
                    self._update(sizes=phase != schedule.APPLY)
        with in_phase(schedule.DECIDE):
            self._decide()

    def _clip(self) -> None:
        """With clipping, sum |g| and g², and put a clipped copy of the block in the gradient's place.

        A loop of its own keeps the cost out of the others, and gives them the bits of an in-place clip.
        """
        builder, grad = self._builder, self._slots["grad"]
        room = cgutils.alloca_once(builder, ELEMENTS[grad.encoding.dtype], size=schedule.BLOCK)
        first = self._first_element() if self._kind.has_blocks else self._start
        before = builder.mul(first, I64(grad.encoding.dtype.itemsize))  # loops count from the tensor's start
        self._slots["used"] = grad._replace(key="used")
        self._row["used"] = builder.sub(builder.ptrtoint(room, I64), before)

        def body(s: Numbers, x: Turn) -> tuple:
            g, used = clip(s, x["grad"])
            x.write("used", used, stochastic=False)
            return abs(g), g * g

        self._clips = builder.fcmp_ordered("!=", self._scalars["clips"], F64(0))
        with builder.if_then(self._clips):
            sums = self._over_block(body, ("grad", "used"), self._scalars)
            self._write(self._out, dict(zip((spec.ABS, spec.SQUARES), sums, strict=True)))
        self._row["grad"] = builder.select(self._clips, self._row["used"], self._row["grad"])

    def _measure(self) -> None:
        algorithm = self._kind.algorithm

        def body(s: Numbers, x: Turn) -> tuple:
            g = algorithm.gradient(x)
            return abs(g), g * g, algorithm.own_sum(s, x, g)

        absolute, squares, own = self._over_block(body, algorithm.measured, self._scalars)
        self._write(self._out, {spec.USED_SQUARES: squares, spec.OWN_SUM: own})
        with self._builder.if_then(self._builder.not_(self._clips)):
            self._write(self._out, {spec.ABS: absolute, spec.SQUARES: squares})

    def _decide(self) -> None:
        builder = self._builder
        values = self._read(self._out, ("abs", "squares", "used_squares", "own_sum")) | self._scalars
        values["total"] = builder.sitofp(self._row["total"], F64)
        s = Numbers({name: Lanes.splat(builder, x, 1, fuses=False) for name, x in values.items()})
        decided = self._kind.algorithm.verdict(s, s.used_squares, s.own_sum, s.total.clamp_min(1))
        first, second, *results = (each.to(torch.float64).first() for each in decided)
        self._write(self._factors, {0: first, 1: second})
        self._write(self._out, dict(enumerate(results, spec.RATIO)))

    def _update(self, sizes: bool) -> None:
        def body(s: Numbers, x: Turn) -> tuple:
            g, w = x["grad"], x["weight"]
            return x.move_weight(w, self._kind.algorithm.update(s, x, g, w, s.first, s.second), sizes)

        keys = [slot.key for slot in self._kind.tensors if slot.per == "element"]
        sums = self._over_block(body, keys, self._scalars | self._read(self._factors, ("first", "second")))
        self._write(self._out, dict(enumerate(sums)))

    def _over_block(self, body: _Body, keys: Collection[str], numbers: dict[str, ir.Value]) -> list[ir.Value]:
        """Emit a vector loop and one for the elements left over. Returns the sums of what `body` returns."""
        builder, start = self._builder, self._start
        end = _least(builder, self._row["length"], builder.add(start, I64(schedule.BLOCK)))
        if self._kind.has_blocks:
            return self._loop_over_rows(body, keys, numbers, end)
        whole = builder.and_(end, I64(-_WIDTH))
        most = self._loop(body, keys, numbers, _WIDTH, start, whole)
        rest = self._loop(body, keys, numbers, 1, whole, end)
        return [builder.fadd(*pair) for pair in zip(most, rest, strict=True)]

    def _loop(
        self, body: _Body, keys: Collection[str], numbers: dict[str, ir.Value], width: int, *bounds: ir.Value
    ) -> list[ir.Value]:
        builder, s, totals = self._builder, self._numbers(numbers, width), self._totals(width)
        paired = width > 1 and all(self._slots[key].encoding.dtype is torch.bfloat16 for key in keys)
        next_words = cgutils.alloca_once_value(builder, self._words(bounds[0], width, paired).vector)
        with cgutils.for_range_slice(builder, *bounds, I64(width)) as (index, _):
            words = Lanes(builder, builder.load(next_words))
            builder.store((words + width * STRIDE % 2**32).vector, next_words)
            places = {self._slots[key]: (self._row[key], index) for key in sorted(keys)}
            turn = Turn(self._kind, places, words, paired)
            used = self._add_terms(totals, body(s, turn))
            turn.flush()
        return list(map(self._add_across, used))

    def _loop_over_rows(
        self, body: _Body, keys: Collection[str], numbers: dict[str, ir.Value], end: ir.Value
    ) -> list[ir.Value]:
        """The body runs on a few vectors at a time, which lets the processor overlap divisions with the rest.

        What it stores in an encoding with scales is then written for the whole block.
        """
        paired = self._kind.weight_dtype is torch.bfloat16
        width = _WIDTH * (2 if paired else 1)
        s, totals = self._numbers(numbers, width), self._totals(width)
        written: set[str] = set()

        with self._each_scaled_block(keys, written, end) as (number, first, addresses):
            scales = {slot: (self._row[slot.key], number) for slot in self._kind.slots if slot.per == "block"}

            def turn_at(offset: int, count: int) -> Turn:
                places = {self._slots[key]: (address, I64(offset)) for key, address in addresses.items()}
                return Turn(self._kind, places | scales, self._words(first, count, paired, offset), paired)

            turns = [turn_at(offset, width) for offset in range(0, SCALED, width)]
            for turn in turns:
                used = self._add_terms(totals, body(s, turn))
            whole = turn_at(0, SCALED)
            whole.take_over(turns)
            whole.flush()
            written.update(whole.written & addresses.keys())
        return list(map(self._add_across, used))

    @contextmanager
    def _each_scaled_block(
        self, keys: Collection[str], written: set[str], end: ir.Value
    ) -> Iterator[tuple[ir.Value, ir.Value, dict[str, ir.Value]]]:
        """Loop over blocks of `SCALED`. Gives a block's number, its first element, and that one's addresses.

        The item's length counts every block as full, so that the schedule cuts it between blocks. A block
        that ends a row early is copied to the stack, padded with zeros, and copied back if it is `written`.
        """
        builder, row, start = self._builder, self._row, self._start
        sizes = {key: self._slots[key].encoding.dtype.itemsize for key in sorted(keys)}
        padded = builder.mul(row["columns"], I64(SCALED))
        next_first = cgutils.alloca_once_value(builder, self._first_element())
        next_place = cgutils.alloca_once_value(builder, builder.urem(start, padded))
        copies = {key: cgutils.alloca_once(builder, I8, size=SCALED * size) for key, size in sizes.items()}
        with cgutils.for_range_slice(builder, start, end, I64(SCALED)) as (position, _):
            first, place = builder.load(next_first), builder.load(next_place)
            count = _least(
                builder, builder.sub(row["width"], _least(builder, place, row["width"])), I64(SCALED)
            )
            builder.store(builder.add(first, count), next_first)
            place = builder.add(place, I64(SCALED))
            builder.store(builder.select(builder.icmp_signed("==", place, padded), I64(0), place), next_place)

            short = builder.icmp_signed("<", count, I64(SCALED))
            homes = {
                key: builder.inttoptr(builder.add(row[key], builder.mul(first, I64(size))), I8.as_pointer())
                for key, size in sizes.items()
            }
            with builder.if_then(short, likely=False):
                for key, size in sizes.items():
                    cgutils.memset(builder, copies[key], I64(SCALED * size), 0)
                    cgutils.raw_memcpy(builder, copies[key], homes[key], count, size)
            addresses = {
                key: builder.ptrtoint(builder.select(short, copies[key], homes[key]), I64) for key in sizes
            }
            yield builder.udiv(position, I64(SCALED)), first, addresses
            with builder.if_then(short, likely=False):
                for key in sorted(written):
                    cgutils.raw_memcpy(builder, homes[key], copies[key], count, sizes[key])

    def _first_element(self) -> ir.Value:
        """The element that the start stands for, where rows are padded to whole blocks."""
        builder, width = self._builder, self._row["width"]
        padded = builder.mul(self._row["columns"], I64(SCALED))
        within = _least(builder, builder.urem(self._start, padded), width)
        return builder.add(builder.mul(builder.udiv(self._start, padded), width), within)

    def _words(self, first: ir.Value, width: int, paired: bool, offset: int = 0) -> Lanes:
        """The random words of `width` elements, which begin `offset` after element `first`."""
        builder = self._builder
        elements = [*range(0, width, 2), *range(1, width, 2)] if paired else range(width)
        word = builder.trunc(builder.add(self._row["seed"], builder.mul(first, I64(STRIDE))), I32)
        steps = ir.VectorType(I32, width)([(offset + element) * STRIDE % 2**32 for element in elements])
        return Lanes.splat(builder, word, width) + Lanes(builder, steps)

    def _numbers(self, numbers: dict[str, ir.Value], width: int) -> Numbers:
        return Numbers({n: Lanes.splat(self._builder, x, width).to(self._real) for n, x in numbers.items()})

    def _totals(self, width: int) -> list[ir.Value]:
        zeros = ir.VectorType(ELEMENTS[self._real], width)([0.0] * width)
        return [cgutils.alloca_once_value(self._builder, zeros) for _ in range(3)]

    def _add_terms(self, totals: list[ir.Value], terms: tuple[Lanes, ...]) -> list[ir.Value]:
        """Returns the totals that have got a term."""
        for total, term in zip(totals, terms, strict=False):
            self._builder.store(self._builder.fadd(self._builder.load(total), term.vector), total)
        return totals[: len(terms)]

    def _add_across(self, total: ir.Value) -> ir.Value:
        sums = Lanes(self._builder, self._builder.load(total), fuses=False)
        while sums.count > 1:
            sums = Lanes.__add__(*sums.halves())
        return sums.to(torch.float64).first()

    def _pointer(self, address: ir.Value, element: ir.Type = F64, index: int = 0) -> ir.Value:
        return self._builder.gep(self._builder.inttoptr(address, element.as_pointer()), [I64(index)])

    def _read(self, address: ir.Value, names: Collection[str]) -> dict[str, ir.Value]:
        return {name: self._builder.load(self._pointer(address, index=at)) for at, name in enumerate(names)}

    def _write(self, address: ir.Value, values: dict[int, ir.Value]) -> None:
        for at, value in values.items():
            self._builder.store(value, self._pointer(address, index=at))


def _least(builder: ir.IRBuilder, one: ir.Value, other: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", one, other), one, other)
