"""The order of the work: tensors in cache-sized bundles, bundles in blocks, blocks over threads.

This is compiled once, and calls the code for a batch's kind through a pointer. A batch is a table of int64
with a row for each name in `HEADER` and for each of `Kind.tensors`, and a column for each item.

Blocks are cut from each tensor's start and their sums are added in order, so neither the thread count nor
a tensor's neighbours can change a result.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import carray, njit, prange, types
from numba.extending import intrinsic

from lightning_stable_opt.kernels.spec import COLUMNS, SKIPPED, SUMS, UPDATE_SQUARES, WEIGHT_SQUARES

MEASURE, APPLY, DECIDE, SIZES = 1, 2, 4, 8
HEADER = ("length", "total", "seed", "scalars")  # the last is where the item's begin among the batch's
BLOCK = 4096  # elements; few enough that float32 sums over a block stay within 1e-6
PARALLEL_FROM = 32 * 1024  # elements; below this, waking a thread costs more than it saves
_BUNDLE_PER_THREAD = 128 * 1024  # elements; what measure reads of these is still in the cache for apply
_RUN = 16  # blocks

# No reference counting, whose atomic updates the threads would fight over; so these cannot allocate.
_inner = njit(_nrt=False)
# Numba's public versions keep compiled code out of its cache, and from Python each takes two locks.
_get_num_threads = types.ExternalFunction("get_num_threads", types.intc())
_set_num_threads = types.ExternalFunction("set_num_threads", types.void(types.intc))


@intrinsic
def call(_: object, function: types.Type, arguments: types.BaseTuple) -> tuple[object, object]:
    """`function(phase, cell, items, scalars, out, factors, start)`, with addresses as integers.

    `cell` is the item's in the table's first row, and `out` its row of stats or a block's row of sums.
    """

    def build(context: object, builder: ir.IRBuilder, signature: object, args: list[ir.Value]) -> None:
        values = [builder.extract_value(args[1], at) for at in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), build


@intrinsic
def _pointer(_: object, address: types.Type) -> tuple[object, object]:
    def build(context: object, builder: ir.IRBuilder, signature: object, args: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(args[0], ir.IntType(8).as_pointer())

    return types.voidptr(types.int64), build


class _Bundle(NamedTuple):
    function: int
    table: int
    scalars: int
    stats: np.ndarray
    factors: np.ndarray
    owners: np.ndarray  # of each block
    starts: np.ndarray
    sums: np.ndarray


@_inner
def _call(phase: int, bundle: _Bundle, owner: int, out: np.ndarray, start: int) -> None:
    cell, items = bundle.table + 8 * owner, len(bundle.stats)
    addresses = np.int64(out.ctypes.data), np.int64(bundle.factors[owner].ctypes.data)
    call(bundle.function, (phase, cell, items, bundle.scalars, *addresses, start))


@_inner
def _run_share(phase: int, first: int, last: int, bundle: _Bundle) -> None:
    # Apply goes backwards, to begin with what measure left in the cache; in runs, for the prefetcher.
    run = _RUN if phase & APPLY else max(last - first, 1)
    for end in range(last, first, -run):
        for block in range(max(end - run, first), end):
            if not bundle.stats[bundle.owners[block], SKIPPED]:
                _call(phase, bundle, bundle.owners[block], bundle.sums[block], bundle.starts[block])


@njit(parallel=True)
def _run_threads(phase: int, threads: int, bundle: _Bundle) -> None:
    blocks = len(bundle.owners)
    for thread in prange(threads):
        rank = np.int64(thread)
        _run_share(phase, blocks * rank // threads, blocks * (rank + 1) // threads, bundle)


@njit
def _run_pass(phase: int, threads: int, bundle: _Bundle) -> None:
    if threads > 1:
        before = _get_num_threads()
        _set_num_threads(threads)
        _run_threads(phase, threads, bundle)
        _set_num_threads(before)
    else:
        _run_share(phase, np.int64(0), len(bundle.owners), bundle)


def run(function: int, passes: int, threads: int, items: int, table: int, scalars: int, out: int) -> None:
    """Run the `passes` that are set. The last three are addresses."""
    lengths = carray(_pointer(table), items, np.int64)
    stats = carray(_pointer(out), (items, COLUMNS), np.float64)
    factors = np.empty((items, 2))
    last = 0
    while last < items:
        first, elements, blocks = last, 0, 0
        while last < items and elements < _BUNDLE_PER_THREAD * threads:
            elements += lengths[last]
            blocks += (lengths[last] + BLOCK - 1) // BLOCK
            last += 1
        owners, starts = np.empty(blocks, np.int64), np.empty(blocks, np.int64)
        sums = np.empty((blocks, SUMS))
        block = 0
        for owner in range(first, last):
            for start in range(0, lengths[owner], BLOCK):
                owners[block], starts[block] = owner, start
                block += 1
        bundle = _Bundle(function, table, scalars, stats, factors, owners, starts, sums)
        team = threads if elements >= PARALLEL_FROM else 1

        if passes & MEASURE:
            _run_pass(np.int64(MEASURE), team, bundle)
            for block in range(blocks):
                for column in range(SUMS):
                    stats[owners[block], column] += sums[block, column]
        if passes & APPLY:
            for owner in range(first, last):
                _call(np.int64(DECIDE), bundle, owner, stats[owner], np.int64(0))
            _run_pass(passes & (APPLY | SIZES), team, bundle)
        if passes & SIZES:
            for block in range(blocks):
                if not stats[owners[block], SKIPPED]:
                    stats[owners[block], WEIGHT_SQUARES] += sums[block, 0]
                    stats[owners[block], UPDATE_SQUARES] += sums[block, 1]
