"""What every algorithm does with one block of elements: load it as float32, clip it, and write it back.

A block is wide if it is full and its addresses are multiples of 16. It then moves 16 bytes at a time, and
says so with a `mask` of None. Any other block moves element by element. Kernels hold both versions and choose
for each block, so neither sizes nor addresses cause a compilation.
"""

import triton
import triton.language as tl

from lightning_stable_opt.kernels.triton_backend.floats import to_nearest, write
from lightning_stable_opt.kernels.triton_backend.sums import add_block_sizes
from lightning_stable_opt.kernels.triton_backend.table import (
    BLOCK,
    SCALED,
    address_of,
    read_clipping,
    row_shape,
    scaled_blocks,
)

# A block that is not wide is updated in pieces. Its elements each hold an address in registers, and the
# hungrier arm of a kernel decides how many programs can run at once.
_PIECE = tl.constexpr(512)


@triton.jit
def is_wide(
    addresses: tl.tensor, row: tl.tensor, start: tl.tensor, count: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """`addresses` is the bitwise or of the tensors' addresses. A block is aligned if its tensor is."""
    wide = ((addresses & 15) == 0) & (count == BLOCK)
    if getattr(KIND, "has_blocks"):
        width, columns = row_shape(row)
        wide &= (width == columns * SCALED) | (start + BLOCK <= width)  # no padding up to its end
    return wide


@triton.jit
def elements(row: tl.tensor, start: tl.tensor, count: tl.tensor, KIND: tl.constexpr) -> tuple:
    """Return the index and the mask for a block that need not be wide."""
    if getattr(KIND, "has_blocks"):
        width, columns = row_shape(row)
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
    clipping, unscale, factor, limit = read_clipping(record)
    used = grad
    if clipping:
        grad = grad * unscale
        used = tl.where(factor < 0, 0.0, grad * factor)
        # Not minimum and maximum, which would hide a NaN on a GPU.
        used = tl.where(used > limit, limit, tl.where(used < -limit, -limit, used))
        used = to_nearest(used, getattr(KIND, "dtype"))
    return grad, used
