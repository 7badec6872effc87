"""The Triton back end, for CUDA and ROCm: three launches for a batch, however many tensors it has.

`upload` describes the batch to the kernels, which are `measure`, `reduce` and `apply` in `block`. They call
functions that `source` writes. This file compiles them for a kind and launches them.
"""

import ctypes
import struct
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from lightning_stable_opt.kernels.spec import COLUMNS, SUMS, WEIGHT_SQUARES, Backend, Batch, Kind
from lightning_stable_opt.kernels.triton_backend import block
from lightning_stable_opt.kernels.triton_backend.source import Functions, for_apply, for_measure

# TRITON_INTERPRET=1 was set when the kernels were defined. They then run on the host, which cannot follow
# a GPU's addresses.
_INTERPRETED = not isinstance(block.reduce, triton.JITFunction)
# Eight elements a thread are the fewest that fill 16 bytes. AMD's warps have 64 threads, not 32.
_WARPS = 8 if torch.version.hip is None else 4
WEIGHT_DTYPES = torch.float32, torch.bfloat16, torch.float16
_MOST_TENSORS = block.END_OF_ADDRESSES - block.FIRST_ADDRESS
_pack_row = struct.Struct(f"{block.ROW}q").pack
_HOST = torch.device("cpu")


class Table(NamedTuple):
    words: Tensor  # on the batch's device
    items: int
    blocks: int
    sizes: Tensor | None  # a row of partial sums for each block


def upload(batch: Batch) -> Table:
    """Describe `batch` on its device, without waiting for the device."""
    count, size, device = len(batch.seeds), block.BLOCK.value, batch.kind.device
    records, starts = batch.records("f")
    lengths, totals, shapes = batch.extents
    # An empty item needs a program too, to write its stats.
    *firsts, blocks = accumulate([(length + size - 1) // size or 1 for length in lengths], initial=0)
    sizes = torch.zeros(blocks, SUMS, dtype=torch.float32, device=device) if batch.sizes else None
    first_record, addresses = 2 * block.ROW * count, batch.addresses
    unused = [0] * (_MOST_TENSORS - len(addresses) // count)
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


class Variant:
    """A kernel with everything that selects its machine code, for one device."""

    def __init__(self, kernel: triton.JITFunction, constants: tuple[Functions, ...], warps: int) -> None:
        self.kernel, self.constants, self.warps = kernel, constants, warps
        self._compiled: CompiledKernel | None = None  # Triton's interpreter never gives one

    def launch(self, programs: int, *arguments: Tensor | int) -> None:
        """Most of an ordinary launch goes on finding the machine code that suits the arguments.

        Here that is always the same. Triton may assume only that an argument is aligned, and those of which
        it does are whole allocations. The probe makes the first launch and several direct ones, so a Triton
        that launches in another way is refused before it meets a model.
        """
        if self._compiled is not None:
            self._compiled[programs, 1, 1](*arguments, *self.constants)
            return
        # Without fused multiply-adds every operation rounds as torch's does, in every arm of a kernel.
        self._compiled = self.kernel[(programs,)](
            *arguments, *self.constants, num_warps=self.warps, enable_fp_fusion=False
        )


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, kind: Kind) -> None:
        super().__init__(kind)
        self._measure = Variant(block.measure, (for_measure(kind),), 4)
        self._reduce = Variant(block.reduce, (), _WARPS)
        if kind.algorithm.updates:
            self._apply = Variant(block.apply, (for_apply(kind),), _WARPS)

    @classmethod
    def takes(cls, kind: Kind) -> bool:
        return (
            kind.flat
            and kind.device.type == ("cpu" if _INTERPRETED else "cuda")
            and kind.weight_dtype in WEIGHT_DTYPES
            and all(slot.encoding.dtype in (torch.float32, torch.bfloat16, torch.int8) for slot in kind.slots)
            and len(kind.tensors) <= _MOST_TENSORS
        )

    def measure(self, batch: Batch) -> Tensor:
        with _running_on(self.kind.device):
            return self._sum(upload(batch))

    def apply(self, batch: Batch, stats: Tensor) -> None:
        with _running_on(self.kind.device):
            self._update(upload(batch), stats)

    def step(self, batch: Batch) -> Tensor:
        with _running_on(self.kind.device):
            described = upload(batch)
            stats = self._sum(described)
            self._update(described, stats)
        return stats

    def _sum(self, table: Table) -> Tensor:
        # This may be dropped while kernels are queued: torch reuses it only later in the same stream.
        partials = torch.empty(table.blocks, SUMS, dtype=torch.float32, device=self.kind.device)
        self._measure.launch(table.blocks, table.words, table.items, partials)
        return self._add_up(table, partials)

    def _add_up(self, table: Table, partials: Tensor) -> Tensor:
        stats = torch.empty(table.items, COLUMNS, dtype=torch.float64, device=self.kind.device)
        self._reduce.launch(table.items, table.words, partials, stats)
        return stats

    def _update(self, table: Table, stats: Tensor) -> None:
        self._apply.launch(table.blocks, table.words, table.items, stats)
        if table.sizes is not None:
            stats[:, WEIGHT_SQUARES:] = self._add_up(table, table.sizes)[:, : COLUMNS - WEIGHT_SQUARES]


def _running_on(device: torch.device) -> AbstractContextManager[object]:
    if _INTERPRETED:
        return np.errstate(all="ignore")  # NumPy would warn of each NaN, even in lanes that are discarded
    return torch.cuda.device(device.index)  # Triton launches on the current device, in its current stream
