"""The machine code for one kind: a function that measures a block, decides for a tensor, or updates a block.

It is put together from the three formulas in the algorithm's file, which get what their arguments name:

    own_sum  an element's term       `g`, the clipped gradient; scalars; any of `Kind.tensors`
    decide   a tensor's `Decision`   `used_squares`, `own_sum`, `total`; scalars; slots kept per tensor
    update   the change of a weight  `g`, `w`; scalars; slots kept per element; the decision's factors

A slot that the kind lacks is None. `decide` works in float64, and the others in the weights' precision.
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import TypeVar

import torch
from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.numba_backend import rows, schedule
from lightning_stable_opt.kernels.numba_backend.floats import ELEMENTS, Span, Turn
from lightning_stable_opt.kernels.numba_backend.lanes import (
    F32,
    F64,
    I32,
    I64,
    Decision,
    Lanes,
    convert,
    filled,
    halves,
    splat,
)
from lightning_stable_opt.kernels.rounding import STRIDE
from lightning_stable_opt.kernels.spec import COMPENSATION, SCALED, Algorithm, Clipping, Encoding, Kind, Slot

_WIDTH = 16  # a cache line of float32; LLVM splits it to suit the processor
_T = TypeVar("_T")
_Body = Callable[[dict[str, Span], dict[str, Lanes]], tuple[Lanes, ...]]


class Emitter:
    """Writes the function's body. `arguments` are those of `schedule.call`, after the function itself."""

    def __init__(
        self,
        kind: Kind,
        file_for: Callable[[Algorithm | Encoding], ModuleType],
        builder: ir.IRBuilder,
        arguments: list[ir.Value],
    ) -> None:
        self._kind, self._file_for, self._builder = kind, file_for, builder
        self._formulas = file_for(kind.algorithm)
        self._phase, cell, items, numbers, self._clipping, self._out, self._factors, self._start = arguments
        self._slots = {slot.key: slot for slot in kind.tensors}
        names = *schedule.HEADER, *self._slots, *(rows.HEADER if kind.has_blocks else ())
        self._row = {
            name: builder.load(builder.gep(self._pointer(cell, I64), [builder.mul(items, I64(column))]))
            for column, name in enumerate(names)
        }
        record = builder.add(numbers, builder.mul(self._row["scalars"], I64(8)))
        self._scalars = self._read(record, kind.algorithm.fields)

    def emit(self) -> None:
        builder, factors = self._builder, {}

        def in_phase(phase: int) -> ir.Value:
            return builder.icmp_signed("==", self._phase, I64(phase))

        with builder.if_else(in_phase(schedule.DECIDE)) as (deciding, looping):
            with deciding:
                factors = self._decide() if self._kind.algorithm.updates else {}
            with looping:
                self._clip()
                with builder.if_else(in_phase(schedule.MEASURE)) as (measuring, updating):
                    with measuring:
                        self._measure()
                    with updating:
                        # Two loops, since the sums slow down one that is bound by arithmetic.
                        for phase in (schedule.APPLY, schedule.APPLY | schedule.SIZES):
                            with builder.if_then(in_phase(phase)):
                                if self._kind.algorithm.updates:
                                    self._update(factors, sizes=phase != schedule.APPLY)

    def _clip(self) -> None:
        """With clipping, sum |g| and g², and put a clipped copy of the block in the gradient's place.

        A loop of its own keeps the cost out of the others, and gives them the bits of an in-place clip.
        """
        builder, grad = self._builder, self._slots["grad"]
        room = cgutils.alloca_once(builder, ELEMENTS[grad.encoding.dtype], size=schedule.BLOCK)
        first = rows.first_element(builder, self._row, self._start) if self._kind.has_blocks else self._start
        before = builder.mul(first, I64(grad.encoding.dtype.itemsize))  # loops count from the tensor's start
        self._slots["used"], self._row["used"] = grad, builder.sub(builder.ptrtoint(room, I64), before)

        def body(spans: dict[str, Span], numbers: dict[str, Lanes]) -> tuple[Lanes, ...]:
            g, limit = spans["grad"].load() * numbers["unscale"], numbers["limit"]
            used = (g * numbers["factor"]).at_least(-limit).at_most(limit)
            spans["used"].store_nearest(used.like(0).where(numbers["factor"] < 0, used))
            return abs(g), g * g

        self._clips = builder.icmp_signed("!=", self._clipping, I64(0))
        with builder.if_then(self._clips):
            sums = self._over_block(body, ("grad", "used"), self._read(self._clipping, Clipping._fields))
            self._write(self._out, dict(zip((spec.ABS, spec.SQUARES), sums, strict=True)))
        self._row["grad"] = builder.select(self._clips, self._row["used"], self._row["grad"])

    def _measure(self) -> None:
        def body(spans: dict[str, Span], numbers: dict[str, Lanes]) -> tuple[Lanes, ...]:
            g = spans["grad"].load()
            return abs(g), g * g, _call(self._formulas.own_sum, {"g": g, **spans, **numbers})

        keys = {"grad", *inspect.signature(self._formulas.own_sum).parameters} & self._slots.keys()
        keys |= {self._slots[key].bound for key in keys if self._kind.has_blocks} - {""}
        absolute, squares, own = self._over_block(body, keys, self._scalars)
        self._write(self._out, {spec.USED_SQUARES: squares, spec.OWN_SUM: own})
        with self._builder.if_then(self._builder.not_(self._clips)):
            self._write(self._out, {spec.ABS: absolute, spec.SQUARES: squares})

    def _decide(self) -> dict[str, Lanes]:
        builder = self._builder
        turn = Turn(builder, I64(0), ir.VectorType(F64, 1))
        spans = self._spans(
            {slot.key: (self._row[slot.key], turn) for slot in self._kind.slots if slot.per == "tensor"}
        )
        values = self._read(self._out, ("abs", "squares", "used_squares", "own_sum")) | self._scalars
        values["total"] = builder.sitofp(self._row["total"], F64)
        known = {
            name: Lanes(builder, splat(builder, value, 1), fuses=False) for name, value in values.items()
        }
        known |= {key: span.load() for key, span in spans.items()}
        decision: Decision = _call(self._formulas.decide, known)

        one = known["total"].like(1)
        finite = abs(known["used_squares"] + known["own_sum"]) < math.inf
        skipped = one.like(0).where(finite, known["skip_nonfinite"])
        clipped = (one - skipped).where(decision.clipped, 0)
        results = {spec.RATIO: decision.ratio, spec.CLIPPED: clipped, spec.SKIPPED: skipped}
        assert len(decision.factors) <= schedule.MOST_FACTORS
        for address, numbers in (
            (self._out, results),
            (self._factors, dict(enumerate(decision.factors.values()))),
        ):
            self._write(address, {at: builder.extract_element(x.vector, I32(0)) for at, x in numbers.items()})
        for key, value in decision.state.items():
            spans[key].store_nearest(known[key].where(skipped > 0, value))
        return decision.factors

    def _update(self, factors: Collection[str], sizes: bool) -> None:
        def body(spans: dict[str, Span], numbers: dict[str, Lanes]) -> tuple[Lanes, ...]:
            weight, compensation = spans["weight"], spans.get(COMPENSATION.key)
            g, w = spans["grad"].load(), weight.load()
            change = _call(self._formulas.update, {"g": g, "w": w, **spans, **numbers})
            if compensation is None:
                old, new = w, w + change
                weight.store(new)
            else:
                old = compensation.load()
                new = old + change
                compensation.store((w - weight.store_nearest(w + new)) + new)
            # Not `change`, whose square may be a slow subnormal, and whose second use would undo a fusion.
            return (w * w, (new - old) * (new - old)) if sizes else ()

        keys = [slot.key for slot in self._kind.tensors if slot.per == "element"]
        sums = self._over_block(body, keys, self._scalars | self._read(self._factors, factors))
        self._write(self._out, dict(enumerate(sums)))

    def _over_block(self, body: _Body, keys: Collection[str], numbers: dict[str, ir.Value]) -> list[ir.Value]:
        """Emit a vector loop and one for the elements left over. Returns the sums of what `body` returns."""
        builder, start, length = self._builder, self._start, self._row["length"]
        end = builder.add(start, I64(schedule.BLOCK))
        end = builder.select(builder.icmp_signed("<", length, end), length, end)
        if self._kind.has_blocks:
            return self._loop_over_rows(body, keys, numbers, end)
        whole = builder.and_(end, I64(-_WIDTH))
        most = self._loop(body, keys, numbers, _WIDTH, start, whole)
        rest = self._loop(body, keys, numbers, 1, whole, end)
        return [builder.fadd(*pair) for pair in zip(most, rest, strict=True)]

    def _loop(
        self, body: _Body, keys: Collection[str], numbers: dict[str, ir.Value], width: int, *bounds: ir.Value
    ) -> list[ir.Value]:
        builder = self._builder
        real = self._real(width)
        lanes = self._lanes(numbers, real)
        totals = [cgutils.alloca_once_value(builder, real([0.0] * width)) for _ in range(3)]
        paired = width > 1 and all(self._slots[key].encoding.dtype is torch.bfloat16 for key in keys)
        first_word = builder.trunc(builder.add(self._row["seed"], builder.mul(bounds[0], I64(STRIDE))), I32)
        offsets = _word_offsets(width, paired)
        next_words = cgutils.alloca_once_value(
            builder, builder.add(splat(builder, first_word, width), offsets)
        )
        with cgutils.for_range_slice(builder, *bounds, I64(width)) as (index, _):
            words = builder.load(next_words)
            builder.store(builder.add(words, filled(words, width * STRIDE % 2**32)), next_words)
            turn = Turn(builder, index, real, words, paired)
            spans = self._spans({key: (self._row[key], turn) for key in sorted(keys)})
            terms = body(spans, lanes)
            for span in spans.values():
                span.flush()
            for total, term in zip(totals, terms, strict=False):
                builder.store(builder.fadd(builder.load(total), term.vector), total)
        return [self._add_across(builder.load(total)) for total in totals[: len(terms)]]

    def _loop_over_rows(
        self, body: _Body, keys: Collection[str], numbers: dict[str, ir.Value], end: ir.Value
    ) -> list[ir.Value]:
        """The body runs on a few vectors at a time, which lets the processor overlap divisions with the rest.

        What it stores in an encoding with scales is then written for the whole block.
        """
        builder, paired = self._builder, self._kind.weight_dtype is torch.bfloat16
        width = _WIDTH * (2 if paired else 1)
        lanes = self._lanes(numbers, self._real(width))
        totals = [cgutils.alloca_once_value(builder, self._real(width)([0.0] * width)) for _ in range(3)]
        sizes = {key: self._slots[key].encoding.dtype.itemsize for key in sorted(keys)}
        scales = [slot.key for slot in self._kind.slots if slot.per == "block"]

        def spans_of(block: rows.Block, offset: int, count: int) -> dict[str, Span]:
            word = builder.trunc(builder.add(self._row["seed"], builder.mul(block.first, I64(STRIDE))), I32)
            words = builder.add(splat(builder, word, count), _word_offsets(count, paired, offset))
            turn = Turn(builder, I64(offset), self._real(count), words, paired)
            single = Turn(builder, block.number, self._real(1))
            places = {key: (address, turn) for key, address in block.addresses.items()}
            return self._spans(places | {key: (self._row[key], single) for key in scales})

        with rows.each_block(builder, self._row, sizes, self._start, end) as block:
            parts = [spans_of(block, offset, width) for offset in range(0, SCALED, width)]
            for spans in parts:
                terms = body(spans, lanes)
                for total, term in zip(totals, terms, strict=False):
                    builder.store(builder.fadd(builder.load(total), term.vector), total)
            whole = spans_of(block, 0, SCALED)
            for key in sizes:
                whole[key].take_over([spans[key] for spans in parts])
            for span in whole.values():
                span.flush()
            block.written.update(key for key in sizes if whole[key].written)
        return [self._add_across(builder.load(total)) for total in totals[: len(terms)]]

    def _real(self, width: int) -> ir.VectorType:
        return ir.VectorType(F64 if self._kind.weight_dtype is torch.float64 else F32, width)

    def _lanes(self, numbers: dict[str, ir.Value], real: ir.VectorType) -> dict[str, Lanes]:
        builder = self._builder
        return {
            name: Lanes(builder, convert(builder, splat(builder, number, real.count), real.element))
            for name, number in numbers.items()
        }

    def _add_across(self, vector: ir.Value) -> ir.Value:
        while vector.type.count > 1:
            vector = self._builder.fadd(*halves(self._builder, vector))
        return self._builder.extract_element(convert(self._builder, vector, F64), I32(0))

    def _spans(self, places: dict[str, tuple[ir.Value, Turn]]) -> dict[str, Span]:
        spans: dict[str, Span] = {}
        for key, (address, turn) in places.items():
            slot: Slot = self._slots[key]
            spans[key] = self._file_for(slot.encoding).Span(slot, address, turn, spans)
        return spans

    def _pointer(self, address: ir.Value, element: ir.Type = F64, index: int = 0) -> ir.Value:
        return self._builder.gep(self._builder.inttoptr(address, element.as_pointer()), [I64(index)])

    def _read(self, address: ir.Value, names: Collection[str]) -> dict[str, ir.Value]:
        return {name: self._builder.load(self._pointer(address, index=at)) for at, name in enumerate(names)}

    def _write(self, address: ir.Value, values: dict[int, ir.Value]) -> None:
        for at, value in values.items():
            self._builder.store(value, self._pointer(address, index=at))


def _word_offsets(width: int, paired: bool, first: int = 0) -> ir.Value:
    """What each lane adds to the random word of a turn's first element."""
    elements = [*range(0, width, 2), *range(1, width, 2)] if paired else range(width)
    return ir.VectorType(I32, width)([(first + element) * STRIDE % 2**32 for element in elements])


def _call(formula: Callable[..., _T], known: Mapping[str, Lanes | Span]) -> _T:
    return formula(**{name: known.get(name) for name in inspect.signature(formula).parameters})
