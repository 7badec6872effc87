"""The fused CPU back end. `schedule` orders the work, and `block` makes the code for each kind."""

import contextlib
import hashlib
import threading
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic
from torch import Tensor

from lightning_stable_opt.kernels.numba_backend import block, lanes, schedule
from lightning_stable_opt.kernels.selection import usable_threads, warn_once
from lightning_stable_opt.kernels.spec import Backend, Batch, Kind, blank_stats, cache_name

# Numba's fallback thread pool aborts the process if two threads enter it.
_pool_lock = threading.Lock()
_MOST_THREADS = numba.config.NUMBA_NUM_THREADS
_kinds: dict[str, Kind] = {}
_T = TypeVar("_T")
_SEVEN_INTEGERS = types.void(*[types.int64] * 7)


class NumbaBackend(Backend):
    name = "numba"

    def __init__(self, kind: Kind) -> None:
        super().__init__(kind)
        self._schedule = _compiled_schedule()
        self._code = _compiled_block(kind)
        self._address = self._code.address

    @classmethod
    def takes(cls, kind: Kind) -> bool:
        known = all(slot.encoding.dtype in lanes.ELEMENTS for slot in kind.tensors)
        return kind.flat and kind.device.type == "cpu" and known

    def measure(self, batch: Batch) -> Tensor:
        return self._run(schedule.MEASURE, batch, blank_stats(len(batch.seeds)))

    def apply(self, batch: Batch, stats: Tensor) -> None:
        self._run(schedule.APPLY, batch, stats)

    def step(self, batch: Batch) -> Tensor:
        return self._run(schedule.MEASURE | schedule.APPLY, batch, blank_stats(len(batch.seeds)))

    def _run(self, passes: int, batch: Batch, stats: Tensor) -> Tensor:
        if batch.sizes and passes & schedule.APPLY:
            passes |= schedule.SIZES
        numbers, starts = batch.records("d")
        if batch.factors is not None:  # each item then has a record of its own, with the factor at 2
            factors, length = batch.factors.tolist(), len(numbers) // len(starts)
            numbers[2::length] = array("d", factors)
            numbers[::length] = array("d", [batch.clipping is not None or each != 1 for each in factors])
        lengths, totals, rows = batch.extents
        table = lengths + totals + batch.seeds + starts + batch.addresses + rows
        addresses = table.buffer_info()[0], numbers.buffer_info()[0]
        threads = 1 if sum(lengths) < schedule.PARALLEL_FROM else min(usable_threads(), _MOST_THREADS)
        arguments = self._address, passes, threads, len(starts), *addresses, stats.data_ptr()
        if threads == 1:  # also after a fork, which may have copied the lock while it was held
            self._schedule(*arguments)
        else:
            with _pool_lock:
                self._schedule(*arguments)
        return stats


@cache
def _compiled_schedule() -> Callable[..., None]:
    # Starting Numba's pool resets OpenMP's thread count, which is torch's too.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    if not all(map(binding.address_of_symbol, ("get_num_threads", "set_num_threads"))):
        raise ImportError("its thread count cannot be set")  # or LLVM would end the process
    return _compiled(schedule.run, f"schedule_{cache_name()}", numba.njit)


@cache
def _compiled_block(kind: Kind) -> CFunc:
    # The function holds a name in place of the kind, since Numba's cache takes a closure's values as its key.
    name = f"{kind.algorithm.name}_{cache_name(kind.tensors, kind.algorithm.fields, kind.algorithm.measured)}"
    _kinds[name] = kind

    def function(phase: int, cell: int, items: int, scalars: int, out: int, factors: int, start: int) -> None:
        _emit(name, (phase, cell, items, scalars, out, factors, start))

    return _compiled(function, name, numba.cfunc)


@intrinsic(prefer_literal=True)
def _emit(_: object, name: types.StringLiteral, arguments: types.BaseTuple) -> tuple[object, object]:
    def build(context: object, builder: ir.IRBuilder, signature: object, args: list[ir.Value]) -> None:
        values = [builder.extract_value(args[1], at) for at in range(len(arguments))]
        block.Emitter(_kinds[name.literal_value], builder, values).emit()

    return types.void(name, arguments), build


def _compiled(function: Callable[..., None], name: str, compiler: Callable[..., Callable[..., _T]]) -> _T:
    """Compile with `numba.njit` or `numba.cfunc`, through Numba's cache on disk, where `name` is the key."""
    function.__qualname__ = name
    try:
        folder = Path(numba.njit(cache=True)(function).stats.cache_path)
        # A full disk or a crash can leave any of the files damaged, and Numba would run what it finds.
        if not _seal(folder, name).exists():
            for path in _files(folder, name):
                path.unlink(missing_ok=True)
        result = compiler(_SEVEN_INTEGERS, cache=True)(function)
        if not (seal := _seal(folder, name)).exists():
            seal.touch()
    except (RuntimeError, OSError):
        warn_once(
            "Numba's cache cannot be written, so every process spends some seconds compiling the optimizer's "
            "kernels. Set NUMBA_CACHE_DIR to a writable folder with free space.",
            on_any_rank=False,
        )
        return compiler(_SEVEN_INTEGERS)(function)
    return result


def _files(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(f"*.{name}-*.nb[ic]"))


def _seal(folder: Path, name: str) -> Path:
    """An empty file, named after the contents of the cached ones, whose presence says that they are whole."""
    checksum = hashlib.sha256()
    for path in _files(folder, name):
        with contextlib.suppress(FileNotFoundError):  # another rank is clearing the same cache
            checksum.update(path.read_bytes())
    return folder / f"{name}.{checksum.hexdigest()[:16]}.whole"
