"""What every algorithm does with a block of elements: load it as float32, clip it, sum it, and write it back.

A block is wide if it is full and its addresses are multiples of 16. It then moves 16 bytes at a time, and
says so with a `mask` of None. Any other block moves element by element. Kernels hold both versions and choose
for each block, so neither sizes nor addresses cause a compilation.

A block has four float32 sums, which `reduce` adds in float64. Offsets into `stats` are `spec`'s columns.
"""

import triton
import triton.language as tl

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.triton_backend.floats import to_nearest, write
from lightning_stable_opt.kernels.triton_backend.table import BLOCK, SCALED, address_of, locate, scaled_blocks

# A block that is not wide is updated in pieces. Its elements each hold an address in registers, and the
# hungrier arm of a kernel decides how many programs can run at once.
_PIECE = tl.constexpr(512)
COLUMNS = tl.constexpr(spec.COLUMNS)
ROWS = tl.constexpr(1024)  # blocks that `reduce` adds at a time


@triton.jit
def is_wide(
    addresses: tl.tensor, row: tl.tensor, start: tl.tensor, count: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """`addresses` is the bitwise or of the tensors' addresses. A block is aligned if its tensor is."""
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
def update_block(
    update: tl.constexpr,
    row: tl.tensor,
    record: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    """Call an algorithm's `update` on a whole block if it is wide, else on each of its pieces."""
    addresses = tl.full((), 0, tl.int64)
    FIRST: tl.constexpr = getattr(KIND, "first_column")
    END: tl.constexpr = getattr(KIND, "end_column")
    for column in tl.static_range(FIRST, END):
        addresses |= tl.load(row + column)
    if is_wide(addresses, row, start, count, KIND):
        update(row, record, start + tl.arange(0, BLOCK), None, scale, KIND)
    elif getattr(KIND, "has_blocks"):
        index, inside = elements(row, start, count, KIND)
        update(row, record, index, inside, scale, KIND)
    else:
        done = count * 0
        while done < count:
            lanes = done + tl.arange(0, _PIECE)
            update(row, record, start + lanes, lanes < count, scale, KIND)
            done += _PIECE


@triton.jit
def load(
    row: tl.tensor, KIND: tl.constexpr, key: tl.constexpr, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return the elements of one of `Kind.tensors` at `index`, and 0 outside `mask`."""
    SLOT: tl.constexpr = getattr(KIND, key)
    BESIDE: tl.constexpr = getattr(SLOT, "beside")
    return getattr(SLOT, "load")(row, SLOT, BESIDE, index, mask)


@triton.jit
def store(
    row: tl.tensor, KIND: tl.constexpr, key: tl.constexpr, index: tl.tensor, mask: tl.tensor, value: tl.tensor
) -> None:
    """Round stochastically and write."""
    SLOT: tl.constexpr = getattr(KIND, key)
    tl.static_assert(getattr(SLOT, "alone"), "a slot and its bound are written together, by store_pair")
    getattr(SLOT, "store")(row, SLOT, index, mask, value, None)


@triton.jit
def store_pair(
    row: tl.tensor,
    KIND: tl.constexpr,
    key: tl.constexpr,
    index: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    bound: tl.tensor,
) -> None:
    """`store` for a slot and for its bound, relative to which it may be encoded."""
    SLOT: tl.constexpr = getattr(KIND, key)
    BOUND: tl.constexpr = getattr(SLOT, "beside")
    stored = getattr(BOUND, "store")(row, BOUND, index, mask, bound, None)
    getattr(SLOT, "store")(row, SLOT, index, mask, value, stored)


@triton.jit
def load_compensation(row: tl.tensor, KIND: tl.constexpr, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Where there is none this gives -0, which changes no bit of what it is added to."""
    if getattr(KIND, "kahan_comp", None) is not None:
        lost = load(row, KIND, "kahan_comp", index, mask)
    else:
        lost = tl.full((), -0x80000000, tl.int32).to(tl.float32, bitcast=True)
    return lost


@triton.jit
def move_weight(
    row: tl.tensor,
    KIND: tl.constexpr,
    index: tl.tensor,
    mask: tl.tensor,
    w: tl.tensor,
    change: tl.tensor,
    lost: tl.tensor,
) -> None:
    """Write `w + change + lost` to the weight, and what rounding loses to the compensation, if any."""
    owed = change + lost
    if getattr(KIND, "kahan_comp", None) is not None:
        new = to_nearest(w + owed, getattr(KIND, "dtype"))
        SLOT: tl.constexpr = getattr(KIND, "kahan_comp")
        getattr(SLOT, "store")(row, SLOT, index, mask, (w - new) + owed, new)
        write(address_of(row, KIND, "weight"), index, mask, new, getattr(KIND, "dtype"))
        moved = owed - lost
    else:
        store(row, KIND, "weight", index, mask, w + owed)
        moved = (w + owed) - w
    add_block_sizes(row, mask, w, moved)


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
    """The pass of an algorithm that updates no weight."""
    _, row, record, start, count = locate(table, items)
    index, inside = elements(row, start, count, KIND)
    addresses = address_of(row, KIND, "grad" if getattr(KIND, "grad", None) is not None else "weight")
    if getattr(KIND, "has_blocks"):
        addresses |= address_of(row, KIND, "sum")
    if is_wide(addresses, row, start, count, KIND):
        g = _measured(row, start + tl.arange(0, BLOCK), None, KIND)
    else:
        g = _measured(row, index, inside, KIND)
    g, u = clip(g, record, KIND)
    write_block_sums(partials, g, u, tl.zeros_like(g), inside)


@triton.jit
def _measured(row: tl.tensor, index: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Return the gradient, or else the sum of gradients, which is added to or written out."""
    if getattr(KIND, "grad", None) is None:
        g = load(row, KIND, "sum", index, mask)
        store(row, KIND, "weight", index, mask, g)
    else:
        g = load(row, KIND, "grad", index, mask)
        if getattr(KIND, "has_blocks"):
            g += load(row, KIND, "sum", index, mask)
            if getattr(KIND, "dtype") == tl.float16:  # the norms must show that it will not fit
                g = tl.where(tl.abs(g) > 65504, g * float("inf"), g)
            store(row, KIND, "sum", index, mask, g)
    return g


@triton.jit
def write_block_sums(
    partials: tl.tensor, grad: tl.tensor, used: tl.tensor, own: tl.tensor, inside: tl.tensor
) -> None:
    """Sum one block.

    Call it once in a kernel, after the branch on alignment. The order of `tl.sum` follows how elements are
    dealt to threads, and the compiler could deal them differently in each arm.
    """
    out = partials + tl.program_id(0).to(tl.int64) * 4
    tl.store(out, tl.sum(tl.abs(grad), 0))
    tl.store(out + 1, tl.sum(grad * grad, 0))
    # The padding is 0, but 0/0 and 0·∞ are not.
    tl.store(out + 2, tl.sum(tl.where(inside, used * used, 0.0), 0))
    tl.store(out + 3, tl.sum(tl.where(inside, own, 0.0), 0))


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


@triton.jit
def read_sums(stats: tl.tensor, item: tl.tensor) -> tuple:
    """Return USED_SQUARES and OWN_SUM, and whether both are finite.

    As float32: every thread works out the item's scale, and most GPUs are slow at float64.
    """
    used_squares = tl.load(stats + item * COLUMNS + 2).to(tl.float32)
    own = tl.load(stats + item * COLUMNS + 3).to(tl.float32)
    return used_squares, own, (used_squares < float("inf")) & (own < float("inf"))


@triton.jit
def report(stats: tl.tensor, item: tl.tensor, ratio: tl.tensor, clipped: tl.tensor, go: tl.tensor) -> None:
    """Write RATIO, CLIPPED and SKIPPED. No program reads them, so they cannot race with `read_sums`."""
    out = stats + item * COLUMNS
    tl.store(out + 4, ratio.to(tl.float64))
    tl.store(out + 5, tl.where(clipped & go, 1.0, 0.0).to(tl.float64))
    tl.store(out + 6, tl.where(go, 0.0, 1.0).to(tl.float64))
