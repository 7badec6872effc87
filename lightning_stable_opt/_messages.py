"""How the package speaks: warnings for what needs action, log lines for facts. Mostly rank 0 does."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch import OutOfMemoryError

_log = logging.getLogger("lightning_stable_opt")
_log.setLevel(logging.INFO)


def _is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def qualified_name(target: Callable[..., object]) -> str:
    """The import path of a class or function."""
    return f"{target.__module__}.{target.__qualname__}"


def first_few(names: Iterable[str], most: int) -> str:
    """A list for a message, which says how many it leaves out."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def mib(size: float) -> str:
    return f"{size / 2**20:,.{3 if size < 2**23 else 1}f} MiB"


def warn(message: str, on_any_rank: bool = False) -> None:
    """Issue a `UserWarning`. The caller sees to it that a message is not repeated on every step."""
    if on_any_rank or _is_first_rank():
        warnings.warn(message, UserWarning, stacklevel=2)


def inform(message: str) -> None:
    """Log one line, which reaches stderr also where the program has not set up logging."""
    if not (_is_first_rank() and _log.isEnabledFor(logging.INFO)):
        return
    if _log.hasHandlers():
        _log.info(message)
    else:
        print(message, file=sys.stderr)


def is_lack_of_memory(error: BaseException) -> bool:
    """Only CUDA's has a class of its own."""
    words = "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED"
    is_torchs = isinstance(error, RuntimeError) and bool(re.search(words, str(error)))
    return is_torchs or isinstance(error, MemoryError | OutOfMemoryError)


def explain_lack_of_memory(error: BaseException, text: str) -> None:
    """In the message itself, which also reaches a log that has no traceback. Python 3.10 has no notes."""
    if all(isinstance(each, str) for each in error.args):
        error.args = (f"{error}\n\n{text}",)
    else:
        warn(text, on_any_rank=True)
