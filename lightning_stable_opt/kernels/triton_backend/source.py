"""Writes the Triton functions of one kind, by running the shared formulas on `Term`s.

Each operation becomes a line of source. So Triton does the torch back end's operations, in the same order.
The lines may use any name of `block`.
"""

# A `Term` stands wherever `Values` has a Tensor.
# mypy: disable-error-code="override, arg-type, assignment"

import linecache
from collections.abc import Callable, Iterable
from functools import cache, partialmethod

import torch

from lightning_stable_opt.kernels.spec import Kind, Slot, cache_name
from lightning_stable_opt.kernels.triton_backend import block
from lightning_stable_opt.kernels.values import Numbers, Traced, Values, clip


class Functions:
    """What `source` defines, as one compile-time argument. Any Triton can read it with `getattr`."""

    def __init__(self, source: str) -> None:
        self._name = f"c{cache_name(source)}"
        file, names = f"<{self._name}>", vars(block).copy()
        linecache.cache[file] = len(source), None, source.splitlines(True), file  # where Triton looks for it
        exec(compile(source, file, "exec"), names, vars(self))

    def __repr__(self) -> str:
        return self._name  # which Triton puts in its cache's key and in the names of functions


_functions = cache(Functions)  # kinds with the same source share their machine code


def _text(value: object) -> str:
    return f"float('{value}')" if isinstance(value, float) else str(value).replace("torch.", "tl.")


def _operation(template: str) -> "Callable[..., Term]":
    return lambda self, *others: self.function.let(template, self, *others)


class Term(Traced):
    """A variable of the function that is being written."""

    def __init__(self, function: "Function", name: str) -> None:
        self.function, self._name = function, name

    def __str__(self) -> str:
        return self._name

    __add__, __sub__, __mul__, __and__, __or__, __lshift__, __rshift__, __lt__, __gt__, __ge__ = (
        _operation(f"{{}} {sign} {{}}") for sign in ("+", "-", "*", "&", "|", "<<", ">>", "<", ">", ">=")
    )
    # `/` and `sqrt` are approximate on CUDA. A first step's RMS must be exactly 1, or it would be clipped.
    __truediv__, sqrt = _operation("tl.div_rn({}, {})"), _operation("tl.sqrt_rn({})")
    __neg__ = _operation("-1 * {}")  # Triton's own subtracts from 0, which loses the sign of a zero
    __invert__, __abs__, floor = map(_operation, ("{} == 0", "tl.abs({})", "tl.floor({})"))
    like = _operation("tl.cast({1}, {0}.dtype)")
    where = _operation("tl.where({1}, {0}, {2})")
    to, view = _operation("{}.to({})"), _operation("{}.to({}, bitcast=True)")
    int, float = partialmethod(to, torch.int32), partialmethod(to, torch.float32)


class Function(Values):
    """One function's lines. bfloat16 is handled as integers, since the interpreter's cast is not torch's."""

    def __init__(self, kind: Kind, loaded: Iterable[str] = ()) -> None:
        """The `loaded` come first, to be in flight together: no load is moved past a store or a branch."""
        super().__init__(kind.tensors, kind.weight_dtype)
        self._kind = kind
        self._lines: list[str] = []
        self._columns = {key: column for column, key in enumerate(self.slots, block.FIRST_ADDRESS)}
        self._loaded: dict[str, Term] = {}
        self._used_columns = 0
        for key in loaded:
            self.read(key)
        self.scalars = Numbers((n, self.let(f"tl.load(record + {at})")) for at, n in enumerate(kind.record))

    def let(self, template: str, *operands: object) -> Term:
        term = Term(self, f"t{len(self._lines)}")
        self._lines.append(f"{term} = {template.format(*map(_text, operands))}")
        return term

    def source(self, signature: str, last: str) -> str:
        return f"@triton.jit\ndef {signature}:\n" + "".join(f"    {line}\n" for line in (*self._lines, last))

    def facts(self) -> str:
        """What a kernel needs to know to tell whether a block is wide."""
        return f"used_columns, has_blocks = {self._used_columns}, {self._kind.has_blocks}\n"

    def clipped(self, grad: Term) -> tuple[Term, Term]:
        """The unscaled gradient, before and after clipping.

        A branch, not a variant: one compiled kernel then serves both cases, and so sums both in one order.
        """
        self._lines += [f"g, u = {grad}, {grad}", f"if {self.scalars.clips} != 0:"]
        start = len(self._lines)
        g, u = clip(self.scalars, grad)
        self._lines.append(f"g, u = {g}, {_nearest(u, self.weight_dtype)}")
        self._lines[start:] = [f"    {line}" for line in self._lines[start:]]
        return Term(self, "g"), Term(self, "u")

    def _address(self, key: str) -> Term:
        if self.slots[key].per == "element":
            self._used_columns |= 1 << self._columns[key]
        return self.let("tl.load(row + {})", self._columns[key])

    def _place(self, key: str) -> str:
        """The index and the mask."""
        if self.slots[key].per == "element":
            return "index, mask"
        blocks = self.let("scaled_blocks(row)")
        return f"{blocks}, {blocks} * SCALED < tl.load(row + 1)"

    def _load(self, key: str, address: Term) -> Term:
        dtype = self.slots[key].encoding.dtype
        stored = torch.int16 if dtype is torch.bfloat16 else dtype
        raw = self.let("read({}, {}, {})", address, self._place(key), stored)
        if dtype is torch.bfloat16:
            return (raw.int() << 16).view(torch.float32)
        return raw.float() if dtype.is_floating_point else raw.int()

    def read(self, key: str) -> Term:
        if key not in self._loaded:
            self._loaded[key] = self._load(key, self._address(key))
        return self._loaded[key]

    def weight_if(self, wanted: Term) -> Term:
        """If it is not wanted, a second load of the gradient stands in, and hits the cache."""
        address = self._address("weight").where(wanted, self._address("grad"))
        return self._load("weight", address).where(wanted, 0.0)

    def write(self, key: str, value: Term, stochastic: bool) -> Term:
        dtype = self.slots[key].encoding.dtype
        if self.slots[key].per == "block":
            self._lines.append("tl.debug_barrier()")  # many threads read a scale, and one writes it
        else:
            value = self.rounded(key, value) if stochastic else _nearest(value, dtype)
        raw = (value.view(torch.int32) >> 16).to(torch.int16) if dtype is torch.bfloat16 else value.to(dtype)
        self._lines.append(f"write({self._address(key)}, {self._place(key)}, {raw})")
        return value

    def noise(self, slot: Slot) -> Term:
        """The compiler narrows the arithmetic to the bits that are kept."""
        return self.let("tl.load(row + 3) + index * STRIDE").int() >> slot.noise_shift & 0xFFFF

    def largest(self, slot: Slot, bits: Term) -> Term:
        return self.let("tl.max(tl.reshape(masked({}, mask), (BLOCK // SCALED, SCALED)), 1)", bits)

    def spread(self, slot: Slot, scales: Term) -> Term:
        blocks = self.let("tl.broadcast_to({}[:, None], (BLOCK // SCALED, SCALED))", scales)
        return self.let("tl.reshape({}, (BLOCK,))", blocks)


def _nearest(value: Term, dtype: torch.dtype) -> Term:
    if dtype is not torch.bfloat16:
        return value.to(dtype).float() if dtype is torch.float16 else value
    # A GPU's NaN has every mantissa bit set, so adding to it would carry into the sign.
    bits = value.view(torch.int32).where(value >= value, 0x7FC00000)
    return ((bits + ((bits >> 16 & 1) + 0x7FFF)) & -0x10000).view(torch.float32)


def for_measure(kind: Kind) -> Functions:
    x = Function(kind, () if kind.keeps_sum else kind.algorithm.measured)
    g = kind.algorithm.gradient(x)
    x.flush()
    g, u = (g, g) if kind.keeps_sum else x.clipped(g)
    own = kind.algorithm.own_sum(x.scalars, x, u)
    return _functions(x.source("terms(row, record, index, mask)", f"return {g}, {u}, {own}") + x.facts())


def for_apply(kind: Kind) -> Functions:
    x = Function(kind)
    sums = (Term(x, name) for name in ("squares", "own", "total"))
    results = ", ".join(map(str, kind.algorithm.verdict(x.scalars, *sums)))
    decide = x.source("decide(record, squares, own, total)", f"return {results}")
    x = Function(kind, [slot.key for slot in kind.tensors])
    w, (_, u) = x["weight"], x.clipped(x["grad"])
    change = kind.algorithm.update(x.scalars, x, u, w, Term(x, "first"), Term(x, "second"))
    x.flush()
    sizes = x.move_weight(w, change, sizes=True)
    x.flush()
    last = f"add_sizes(row, mask, {sizes[0]}, {sizes[1]})"
    return _functions(decide + x.source("update(row, record, index, mask, first, second)", last) + x.facts())
