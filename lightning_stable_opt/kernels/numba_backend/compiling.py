"""Compiling through Numba's cache on disk, without trusting what is found there."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numba
from numba import types
from numba.core.ccallback import CFunc

from lightning_stable_opt._messages import warn

EIGHT_INTEGERS = types.void(*[types.int64] * 8)


def compiled(function: Callable[..., None], name: str, compiler: Callable[..., Callable]) -> Callable | CFunc:
    """`compiler` is `numba.njit` or `numba.cfunc`. `name` is the key in the cache."""
    function.__qualname__ = name
    try:
        folder = Path(numba.njit(cache=True)(function).stats.cache_path)
        # A full disk or a crash can leave any of the files damaged, and Numba would run what it finds.
        if not _seal(folder, name).exists():
            for path in _files(folder, name):
                path.unlink(missing_ok=True)
        result = compiler(EIGHT_INTEGERS, cache=True)(function)
        if not (seal := _seal(folder, name)).exists():
            seal.touch()
    except (RuntimeError, OSError):
        _warn_of_no_cache()
        return compiler(EIGHT_INTEGERS)(function)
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


@cache
def _warn_of_no_cache() -> None:
    warn(
        "Numba's cache cannot be written, so every process spends some seconds compiling the optimizer's "
        "kernels. Set NUMBA_CACHE_DIR to a writable folder with free space."
    )
