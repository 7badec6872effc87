"""Numbers whose operators emit LLVM's vector instructions.

A formula for one element is run once on these, while compiling, and so becomes the body of a vector loop.
Left to LLVM's own vectoriser, a loop could not prefetch, the order of its sums would be the compiler's
choice, and bfloat16 would need shuffles.
"""

from collections.abc import Callable, Iterable
from functools import partialmethod

import torch
from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels.values import Traced

I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
# A 16-bit integer stands for a bfloat16, which LLVM handles poorly.
ELEMENTS = {torch.float32: F32, torch.float64: F64, torch.bfloat16: I16, torch.int8: I8}
_TYPES = {**ELEMENTS, torch.int16: I16, torch.int32: I32}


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
