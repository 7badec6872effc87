"""How the package speaks: warnings for what needs action, log lines for facts. Mostly rank 0 does."""

import logging
import sys
import warnings
from collections.abc import Callable

import torch.distributed as dist

_log = logging.getLogger("lightning_stable_opt")
_log.setLevel(logging.INFO)


def _is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def qualified_name(target: Callable[..., object]) -> str:
    """The import path of a class or function."""
    return f"{target.__module__}.{target.__qualname__}"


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
