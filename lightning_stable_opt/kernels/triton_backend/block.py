"""The kernels. Each program takes a block of elements to the functions that `source` has written for `KIND`.

A table describes the whole batch. It starts with a row of 16 int64 for each item:

    0 first block    2 elements over all shards    4 where its record is
    1 elements       3 seed                        5... the addresses of `Kind.tensors`

13 is the address of the blocks' partial sums for `Batch.sizes`, or 0. Where the state has scales, 1 counts
every scaled block as full, and 14 and 15 hold the elements and the scaled blocks in one row of the tensor.

Then come `Batch.records`, as float32. Each item is cut into blocks from its own start, one for each program.

Fixed offsets are literals beside the name they load. Triton would compare every global that a kernel uses
on every launch.

A block is wide if it is full and its addresses are multiples of 16. It then moves 16 bytes at a time, and
says so with a `mask` of None. Any other block moves element by element. Kernels hold both versions and choose
for each block, so neither sizes nor addresses cause a compilation.

A block has four float32 sums, which `reduce` adds in float64. Offsets into `stats` are `spec`'s columns.
"""

import triton
import triton.language as tl

from lightning_stable_opt.kernels import spec

BLOCK = tl.constexpr(2048)
ROW, FIRST_ADDRESS, END_OF_ADDRESSES = 16, 5, 13
# A block that is not wide is updated in pieces. Its elements each hold an address in registers, and the
# hungrier arm of a kernel decides how many programs can run at once.
_PIECE = tl.constexpr(512)
COLUMNS, SCALED, STRIDE = map(tl.constexpr, (spec.COLUMNS, spec.SCALED, spec.STRIDE))
ROWS = tl.constexpr(1024)  # blocks that `reduce` adds at a time


@triton.jit
def locate(table: tl.tensor, items: tl.tensor) -> tuple:
    """Return this program's item, the item's row and record, and the block's first element and length.

    A bisection, since a list of each block's owner would grow with the model and be uploaded on every step.
    """
    block = tl.program_id(0).to(tl.int64)
    item = block * 0
    end = items.to(tl.int64)
    while end - item > 1:
        middle = (item + end) >> 1
        reached = tl.load(table + middle * 16) <= block
        item = tl.where(reached, middle, item)
        end = tl.where(reached, end, middle)
    row = table + item * 16
    record = table.to(tl.pointer_type(tl.float32)) + tl.load(row + 4)
    start = (block - tl.load(row)) * BLOCK
    count = tl.minimum(tl.load(row + 1) - start, BLOCK).to(tl.int32)
    return item, row, record, start, count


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
        blocks = scaled_blocks(row)
        present = blocks * SCALED < tl.load(row + 1)
        within = (blocks % columns * SCALED)[:, None] + tl.arange(0, SCALED)[None, :]
        index = tl.reshape((blocks // columns * width)[:, None] + within, (BLOCK,))
        inside = tl.reshape(present[:, None] & (within < width), (BLOCK,))
    else:
        index = start + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < count
    return index, inside


@triton.jit
def scaled_blocks(row: tl.tensor) -> tl.tensor:
    """Return the numbers of this program's 16 scaled blocks. The item may end before the last."""
    return (tl.program_id(0) - tl.load(row)) * (BLOCK // SCALED) + tl.arange(0, BLOCK // SCALED)


@triton.jit
def read(address: tl.tensor, index: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(dtype))
    if mask is None:
        raw = tl.load(tl.multiple_of(pointer, 16) + index)
    else:
        raw = tl.load(pointer + index, mask=mask, other=0)
    return raw


@triton.jit
def write(address: tl.tensor, index: tl.tensor, mask: tl.tensor, raw: tl.tensor) -> None:
    pointer = address.to(tl.pointer_type(raw.dtype))
    if mask is None:
        tl.store(tl.multiple_of(pointer, 16) + index, raw)
    else:
        tl.store(pointer + index, raw, mask=mask)


@triton.jit
def masked(value: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The padding is loaded as 0, but 0/0 and 0·∞ are not."""
    if mask is not None:
        value = tl.where(mask, value, 0)
    return value


@triton.jit(do_not_specialize=["items"])
def measure(table: tl.tensor, items: tl.tensor, partials: tl.tensor, KIND: tl.constexpr) -> None:
    _, row, record, start, count = locate(table, items)
    index, inside = elements(row, start, count, KIND)
    if is_wide(row, start, count, KIND):
        g, u, own = getattr(KIND, "terms")(row, record, start + tl.arange(0, BLOCK), None)
    else:
        g, u, own = getattr(KIND, "terms")(row, record, index, inside)
    # The sums come after the branch on alignment. The order of `tl.sum` follows how elements are dealt to
    # threads, and the compiler could deal them differently in each arm.
    out = partials + tl.program_id(0).to(tl.int64) * 4
    tl.store(out, tl.sum(tl.abs(g), 0))
    tl.store(out + 1, tl.sum(g * g, 0))
    tl.store(out + 2, tl.sum(masked(u * u, inside), 0))
    tl.store(out + 3, tl.sum(masked(own, inside), 0))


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
    first, second, ratio, clipped, skipped = getattr(KIND, "decide")(record, squares, own, total)
    if start == 0:  # RATIO, CLIPPED and SKIPPED. No program reads them, so there is no race
        tl.store(out + 4, ratio.to(tl.float64))
        tl.store(out + 5, clipped.to(tl.float64))
        tl.store(out + 6, skipped.to(tl.float64))
    if skipped == 0:
        if is_wide(row, start, count, KIND):
            getattr(KIND, "update")(row, record, start + tl.arange(0, BLOCK), None, first, second)
        elif getattr(KIND, "has_blocks"):
            index, inside = elements(row, start, count, KIND)
            getattr(KIND, "update")(row, record, index, inside, first, second)
        else:
            done = count * 0
            while done < count:
                lanes = done + tl.arange(0, _PIECE)
                getattr(KIND, "update")(row, record, start + lanes, lanes < count, first, second)
                done += _PIECE


@triton.jit
def add_sizes(row: tl.tensor, mask: tl.tensor, weights: tl.tensor, changes: tl.tensor) -> None:
    """Add these squares to the block's row of the partial sums that the table names, if it names any."""
    partials = tl.load(row + 13)
    if partials != 0:
        out = partials.to(tl.pointer_type(tl.float32)) + tl.program_id(0).to(tl.int64) * 4
        # One thread of one program stores here, piece after piece, so there is no race.
        tl.store(out, tl.load(out) + tl.sum(weights, 0))
        tl.store(out + 1, tl.load(out + 1) + tl.sum(masked(changes, mask), 0))
