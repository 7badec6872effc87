"""Numbers whose operators emit LLVM's vector instructions.

A formula for one element is run once on these, while compiling, and so becomes the body of a vector loop.
Left to LLVM's own vectoriser, a loop could not prefetch, the order of its sums would be the compiler's
choice, and bfloat16 would need shuffles.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()


class Mask(NamedTuple):
    """The result of a comparison, which is false for NaN."""

    builder: ir.IRBuilder
    vector: ir.Value

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.builder, self.builder.and_(self.vector, other.vector))


class Lanes:
    """A vector of floats. `fuses` allows fused multiply-adds, but no reordering undoes Kahan's sum."""

    def __init__(self, builder: ir.IRBuilder, vector: ir.Value, fuses: bool = True) -> None:
        self.builder, self.vector, self.fuses = builder, vector, fuses

    def like(self, value: "Lanes | float") -> "Lanes":
        return value if isinstance(value, Lanes) else self._with(filled(self.vector, float(value)))

    def _with(self, vector: ir.Value) -> "Lanes":
        return Lanes(self.builder, vector, self.fuses)

    def _binary(self, operation: str, other: "Lanes | float") -> "Lanes":
        flags = ["contract"] if self.fuses else []
        return self._with(getattr(self.builder, operation)(self.vector, self.like(other).vector, flags=flags))

    def _unary(self, name: str) -> "Lanes":
        kind = self.vector.type
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(kind, [kind]), name)
        return self._with(self.builder.call(function, [self.vector]))

    def _compare(self, comparison: str, other: "Lanes | float") -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered(comparison, self.vector, self.like(other).vector))

    def __add__(self, other: "Lanes | float") -> "Lanes":
        return self._binary("fadd", other)

    def __sub__(self, other: "Lanes | float") -> "Lanes":
        return self._binary("fsub", other)

    def __mul__(self, other: "Lanes | float") -> "Lanes":
        return self._binary("fmul", other)

    def __truediv__(self, other: "Lanes | float") -> "Lanes":
        return self._binary("fdiv", other)

    def __lt__(self, other: "Lanes | float") -> Mask:
        return self._compare("<", other)

    def __gt__(self, other: "Lanes | float") -> Mask:
        return self._compare(">", other)

    def __ge__(self, other: "Lanes | float") -> Mask:
        return self._compare(">=", other)

    def __neg__(self) -> "Lanes":
        return self._with(self.builder.fneg(self.vector))

    def __abs__(self) -> "Lanes":
        return self._unary("fabs")

    def sqrt(self) -> "Lanes":
        return self._unary("sqrt")

    def floor(self) -> "Lanes":
        return self._unary("floor")

    def where(self, mask: Mask, otherwise: "Lanes | float") -> "Lanes":
        return self._with(self.builder.select(mask.vector, self.vector, self.like(otherwise).vector))

    def at_least(self, floor: "Lanes | float") -> "Lanes":
        """A NaN stays, as in `at_most`."""
        return self.like(floor).where(self < floor, self)

    def at_most(self, ceiling: "Lanes | float") -> "Lanes":
        return self.like(ceiling).where(self > ceiling, self)


class Numbers(dict[str, Lanes]):
    """A tensor's scalars, each in every lane, as attributes."""

    def __getattr__(self, name: str) -> Lanes:
        return self[name]


class Decision(NamedTuple):
    """What an algorithm makes of one tensor's sums."""

    factors: dict[str, Lanes]  # which its `update` gets beside the scalars
    ratio: Lanes
    clipped: Mask


def filled(like: ir.Value, value: float) -> ir.Value:
    return like.type([value] * like.type.count)


def pick(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """The given lanes of two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def halves(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    half = vector.type.count // 2
    return [pick(builder, vector, vector, range(start, start + half)) for start in (0, half)]


def splat(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return pick(builder, single, single, [0] * count)


def convert(builder: ir.IRBuilder, vector: ir.Value, element: ir.Type) -> ir.Value:
    if vector.type.element == element:
        return vector
    kind = ir.VectorType(element, vector.type.count)
    return builder.fpext(vector, kind) if element == F64 else builder.fptrunc(vector, kind)
