"""The table that describes a whole batch to one launch: how the host writes it and how a kernel reads it.

It starts with a row of 16 int64 for each item:

    0 first block    2 elements over all shards    4 where its record is
    1 elements       3 seed                        5... the addresses of `Kind.tensors`

13 is the address of the blocks' partial sums for `Batch.sizes`, or 0. Where the state has scales, 1 counts
every scaled block as full, and 14 and 15 hold the elements and the scaled blocks in one row of the tensor.

Then come `Batch.records`, as float32. Each item is cut into blocks from its own start, one for each program.

Fixed offsets are literals beside the name they load. Triton would compare every global that a kernel uses
on every launch.
"""

import ctypes
import struct
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.spec import Batch

BLOCK = tl.constexpr(2048)
ROW, FIRST_ADDRESS, END_OF_ADDRESSES = 16, 5, 13
_pack_row = struct.Struct(f"{ROW}q").pack
_HOST = torch.device("cpu")


class Table(NamedTuple):
    words: Tensor  # on the batch's device
    items: int
    blocks: int
    sizes: Tensor | None  # a row of partial sums for each block


def upload(batch: Batch) -> Table:
    """Describe `batch` on its device, without waiting for the device."""
    count, block, device = len(batch.seeds), BLOCK.value, batch.kind.device
    records, starts = batch.records("f")
    lengths, totals, shapes = batch.extents
    # An empty item needs a program too, to write its stats.
    *firsts, blocks = accumulate([(length + block - 1) // block or 1 for length in lengths], initial=0)
    sizes = torch.zeros(blocks, spec.SUMS, dtype=torch.float32, device=device) if batch.sizes else None
    first_record, addresses = 2 * ROW * count, batch.addresses
    unused = [0] * (END_OF_ADDRESSES - FIRST_ADDRESS - len(addresses) // count)
    sizes_at = 0 if sizes is None else sizes.data_ptr()
    rows = [
        _pack_row(
            firsts[at], lengths[at], totals[at], batch.seeds[at], first_record + starts[at],
            *addresses[at::count], *unused, sizes_at, *(shapes[at::count] or (0, 0)),
        )
        for at in range(count)
    ]  # fmt: skip
    data = b"".join([*rows, records])

    # A new pinned buffer each time: torch's host allocator hands it out again only once the copy has run.
    host = torch.empty((len(data) + 7) // 8, dtype=torch.int64, device=_HOST, pin_memory=device != _HOST)
    ctypes.memmove(host.data_ptr(), data, len(data))
    table = host.to(device, non_blocking=True)
    if batch.factors is not None:  # each item then has a record of its own, with the factor at 2
        table.view(torch.float32)[first_record + 2 :: len(records) // count][:count] = batch.factors
    return Table(table, count, blocks, sizes)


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
