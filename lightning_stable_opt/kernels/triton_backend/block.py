"""The kernels. Each program loads a block of elements as float32, clips it, sums it, and writes it back.

A block is wide if it is full and its addresses are multiples of 16. It then moves 16 bytes at a time, and
says so with a `mask` of None. Any other block moves element by element. Kernels hold both versions and choose
for each block, so neither sizes nor addresses cause a compilation.

A block has four float32 sums, which `reduce` adds in float64. Offsets into `stats` are `spec`'s columns.
"""

import triton
import triton.language as tl

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.triton_backend.floats import decode, to_nearest, write
from lightning_stable_opt.kernels.triton_backend.table import (
    BLOCK,
    SCALED,
    address_of,
    locate,
    scalar,
    scaled_blocks,
)

# A block that is not wide is updated in pieces. Its elements each hold an address in registers, and the
# hungrier arm of a kernel decides how many programs can run at once.
_PIECE = tl.constexpr(512)
COLUMNS = tl.constexpr(spec.COLUMNS)
ROWS = tl.constexpr(1024)  # blocks that `reduce` adds at a time


@triton.jit
def is_wide(row: tl.tensor, start: tl.tensor, count: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A block is aligned if its tensor is."""
    addresses = tl.full((), 0, tl.int64)
    USED: tl.constexpr = getattr(KIND, "used_columns")
    for column in tl.static_range(16):
        if (USED >> column) & 1:
            addresses |= tl.load(row + column)
    wide = ((addresses & 15) == 0) & (count == BLOCK)
    if getattr(KIND, "has_blocks"):
        width, columns = tl.load(row + 14), tl.load(row + 15)
        wide &= (width == columns * SCALED) | (start + BLOCK <= width)  # no padding up to its end
    return wide


@triton.jit
def elements(row: tl.tensor, start: tl.tensor, count: tl.tensor, KIND: tl.constexpr) -> tuple:
    """Return the index and the mask for a block that need not be wide."""
    if getattr(KIND, "has_blocks"):
        width, columns = tl.load(row + 14), tl.load(row + 15)
        blocks, present = scaled_blocks(row)
        within = (blocks % columns * SCALED)[:, None] + tl.arange(0, SCALED)[None, :]
        index = tl.reshape((blocks // columns * width)[:, None] + within, (BLOCK,))
        inside = tl.reshape(present[:, None] & (within < width), (BLOCK,))
    else:
        index = start + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < count
    return index, inside


@triton.jit
def load(
    row: tl.tensor, KIND: tl.constexpr, key: tl.constexpr, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return the elements of one of `Kind.tensors` at `index`, and 0 outside `mask`.

    For one that the kernel lacks this gives -0, which changes no bit of what it is added to.
    """
    if getattr(KIND, key, None) is not None:
        SLOT: tl.constexpr = getattr(KIND, key)
        BESIDE: tl.constexpr = getattr(SLOT, "beside")
        value = getattr(SLOT, "load")(row, SLOT, BESIDE, index, mask)
    else:
        value = tl.full((), -0x80000000, tl.int32).to(tl.float32, bitcast=True)
    return value


@triton.jit
def store(
    row: tl.tensor,
    KIND: tl.constexpr,
    key: tl.constexpr,
    index: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    beside: tl.tensor,
) -> tl.tensor:
    """Round stochastically and write. `beside` is what the slot may be encoded relative to, as stored."""
    SLOT: tl.constexpr = getattr(KIND, key)
    return getattr(SLOT, "store")(row, SLOT, index, mask, value, beside)


@triton.jit
def clip(grad: tl.tensor, record: tl.tensor, KIND: tl.constexpr) -> tuple:
    """Return the unscaled gradient before and after clipping.

    A branch, not a variant: one compiled kernel then serves both cases, and so sums both in one order.
    """
    clipping = tl.load(record) != 0
    unscale, factor, limit = tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
    used = grad
    if clipping:
        grad = grad * unscale
        used = tl.where(factor < 0, 0.0, grad * factor)
        # Not minimum and maximum, which would hide a NaN on a GPU.
        used = tl.where(used > limit, limit, tl.where(used < -limit, -limit, used))
        used = to_nearest(used, getattr(KIND, "dtype"))
    return grad, used


@triton.jit(do_not_specialize=["items"])
def measure(table: tl.tensor, items: tl.tensor, partials: tl.tensor, KIND: tl.constexpr) -> None:
    _, row, record, start, count = locate(table, items)
    index, inside = elements(row, start, count, KIND)
    weight = tl.load(row + 5)
    if getattr(KIND, "adapt", None) is not None:
        # Where Σw² is not wanted, a second load of the gradient stands in, and hits the cache.
        weight = tl.where(scalar(record, KIND, "adapt") != 0, weight, address_of(row, KIND, "grad"))
    if is_wide(row, start, count, KIND):
        g, w, m, v = _measured(row, weight, start + tl.arange(0, BLOCK), None, KIND)
    else:
        g, w, m, v = _measured(row, weight, index, inside, KIND)
    g, u = clip(g, record, KIND)
    if getattr(KIND, "own_sum", None) is not None:
        own = getattr(KIND, "own_sum")(record, KIND, u, w, m, v)
    else:
        own = tl.zeros_like(g)
    # The sums come after the branch on alignment. The order of `tl.sum` follows how elements are dealt to
    # threads, and the compiler could deal them differently in each arm.
    out = partials + tl.program_id(0).to(tl.int64) * 4
    tl.store(out, tl.sum(tl.abs(g), 0))
    tl.store(out + 1, tl.sum(g * g, 0))
    # The padding is 0, but 0/0 and 0·∞ are not.
    tl.store(out + 2, tl.sum(tl.where(inside, u * u, 0.0), 0))
    tl.store(out + 3, tl.sum(tl.where(inside, own, 0.0), 0))


@triton.jit
def _measured(
    row: tl.tensor, weight: tl.tensor, index: tl.tensor, mask: tl.tensor, KIND: tl.constexpr
) -> tuple:
    """The compiler drops the loads that a rule does not use. A sum of gradients counts as the gradient."""
    g = load(row, KIND, "grad", index, mask) + load(row, KIND, "sum", index, mask)
    if getattr(KIND, "grad", None) is None:
        store(row, KIND, "weight", index, mask, g, None)
    elif getattr(KIND, "sum", None) is not None:
        if getattr(KIND, "dtype") == tl.float16:  # the norms must show that it will not fit
            g = tl.where(tl.abs(g) > 65504, g * float("inf"), g)
        store(row, KIND, "sum", index, mask, g, None)
    w = g
    if getattr(KIND, "adapt", None) is not None:
        w = decode(weight, index, mask, getattr(KIND, "dtype"))
    return g, w, load(row, KIND, "m", index, mask), load(row, KIND, "v", index, mask)


@triton.jit(do_not_specialize=["stats"])
def reduce(table: tl.tensor, partials: tl.tensor, stats: tl.tensor) -> None:
    """One program for each item: write its whole row of `stats`."""
    item = tl.program_id(0).to(tl.int64)
    first, length = tl.load(table + item * 16), tl.load(table + item * 16 + 1)
    end = first + (length + (BLOCK - 1)) // BLOCK
    columns = tl.arange(0, 4)
    totals = tl.full((ROWS, 4), 0.0, tl.float64)
    while first < end:
        rows = first + tl.arange(0, ROWS)[:, None]
        totals += tl.load(partials + rows * 4 + columns[None, :], mask=rows < end, other=0.0).to(tl.float64)
        first += ROWS
    out, others = stats + item * COLUMNS, 4 + tl.arange(0, 8)
    tl.store(out + columns, tl.sum(totals, 0))
    tl.store(out + others, 0.0, mask=others < COLUMNS)


@triton.jit(do_not_specialize=["items", "stats"])
def apply(table: tl.tensor, items: tl.tensor, stats: tl.tensor, KIND: tl.constexpr) -> None:
    item, row, record, start, count = locate(table, items)
    out = stats + item * COLUMNS
    # As float32: every thread works out the item's scale, and most GPUs are slow at float64.
    squares, own = tl.load(out + 2).to(tl.float32), tl.load(out + 3).to(tl.float32)
    total = tl.maximum(tl.load(row + 2), 1).to(tl.float32)
    scale, ratio, clipped = getattr(KIND, "decide")(record, KIND, squares, own, total)
    go = (squares < float("inf")) & (own < float("inf")) | (scalar(record, KIND, "skip_nonfinite") == 0)
    if start == 0:  # RATIO, CLIPPED and SKIPPED. No program reads them, so there is no race
        tl.store(out + 4, ratio.to(tl.float64))
        tl.store(out + 5, tl.where(clipped & go, 1.0, 0.0).to(tl.float64))
        tl.store(out + 6, tl.where(go, 0.0, 1.0).to(tl.float64))
    if go:
        if is_wide(row, start, count, KIND):
            _update(row, record, start + tl.arange(0, BLOCK), None, scale, KIND)
        elif getattr(KIND, "has_blocks"):
            index, inside = elements(row, start, count, KIND)
            _update(row, record, index, inside, scale, KIND)
        else:
            done = count * 0
            while done < count:
                lanes = done + tl.arange(0, _PIECE)
                _update(row, record, start + lanes, lanes < count, scale, KIND)
                done += _PIECE


@triton.jit
def _update(
    row: tl.tensor, record: tl.tensor, index: tl.tensor, mask: tl.tensor, scale: tl.tensor, KIND: tl.constexpr
) -> None:
    # All loads come first, so that they are in flight together: the compiler moves none past a store.
    g = load(row, KIND, "grad", index, mask)
    m = load(row, KIND, "m", index, mask)
    v = load(row, KIND, "v", index, mask)
    w = load(row, KIND, "weight", index, mask)
    lost = load(row, KIND, "kahan_comp", index, mask)

    _, u = clip(g, record, KIND)
    change, m, v = getattr(KIND, "update")(record, KIND, u, w, m, v, scale)
    if getattr(KIND, "v", None) is not None:  # which is the bound of m
        bound = store(row, KIND, "v", index, mask, v, None)
        store(row, KIND, "m", index, mask, m, bound)
    elif getattr(KIND, "m", None) is not None:
        store(row, KIND, "m", index, mask, m, None)

    owed = change + lost
    if getattr(KIND, "kahan_comp", None) is not None:
        new = to_nearest(w + owed, getattr(KIND, "dtype"))
        store(row, KIND, "kahan_comp", index, mask, (w - new) + owed, new)
        write(address_of(row, KIND, "weight"), index, mask, new, getattr(KIND, "dtype"))
        moved = owed - lost
    else:
        store(row, KIND, "weight", index, mask, w + owed, None)
        moved = (w + owed) - w
    add_block_sizes(row, mask, w, moved)


@triton.jit
def add_block_sizes(row: tl.tensor, mask: tl.tensor, w: tl.tensor, moved: tl.tensor) -> None:
    """Add Σw² and Σmoved² to this block's row of the partial sums that the table names, if it names any."""
    partials = tl.load(row + 13)
    if partials != 0:
        if mask is not None:
            moved = tl.where(mask, moved, 0.0)
        out = partials.to(tl.pointer_type(tl.float32)) + tl.program_id(0).to(tl.int64) * 4
        # One thread of one program stores here, piece after piece, so there is no race.
        tl.store(out, tl.load(out) + tl.sum(w * w, 0))
        tl.store(out + 1, tl.load(out + 1) + tl.sum(moved * moved, 0))
