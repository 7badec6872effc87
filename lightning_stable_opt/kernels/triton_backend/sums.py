"""From elements to `stats`: four float32 sums for each block, then float64 sums of those for each item.

Literal offsets are the columns in `spec`; `table` says why they are not named.
"""

import triton
import triton.language as tl

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.triton_backend.table import blocks_of, sizes_address

COLUMNS = tl.constexpr(spec.COLUMNS)
ROWS = tl.constexpr(1024)  # blocks that `reduce` adds at a time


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
    partials = sizes_address(row)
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
    first, blocks = blocks_of(table, item)
    end = first + blocks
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
