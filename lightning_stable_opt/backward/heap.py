"""On a CPU, deciding when glibc returns the memory of freed gradients to the system.

Left alone, it errs both ways. It returns the end of its heap after nearly every backward, and the next step
spends time on mapping it again. And it keeps the holes inside the heap, although a gradient often cannot
reuse them: torch asks for aligned memory, for which glibc looks for a slightly larger block. Step by step,
these holes can add up to more than release has saved.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from lightning_stable_opt.backward.collectors import Sink, gradient_bytes

_SIZES = Path("/proc/self/statm")  # missing on other systems, and in some sandboxes
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_CHECK_EVERY = 16 * 2**20  # bytes of gradients
_SLACK = 48 * 2**20
_MEASURED = 2  # backwards; the first may be creating the optimizer's state


class Trimmer:
    """Trims the heap when the process is larger than a backward needs.

    Trimmed pages must be mapped again, so ordinary steps should stay below the limit. It therefore allows for
    `_SLACK`, and for the holes between activations, which can be as large as the activations themselves.
    """

    def __init__(self) -> None:
        self._works = _malloc_trim is not None and os.access(_SIZES, os.R_OK)
        self._most_used = self._activations = 0
        self._backwards = self._used_at_start = self._unchecked = 0

    def around(self, sink: Sink) -> Sink:
        """The sink for one backward."""

        def checked(params: list[Tensor], grads: list[Tensor]) -> None:
            if params[0].is_cpu:
                self._unchecked += sum(map(gradient_bytes, params))
                if self._unchecked >= _CHECK_EVERY:
                    self._check()
            sink(params, grads)

        self._backwards += 1
        self._used_at_start = 0
        return checked if self._works else sink

    def _check(self) -> None:
        self._unchecked = 0
        if self._backwards <= _MEASURED:
            # At its heap's end, glibc keeps twice the largest block of under 32 MiB that has been freed.
            # This block is never touched. `mallopt` would override the user's own MALLOC_ variables.
            torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
            used = self._trim()
            self._used_at_start = self._used_at_start or used
            self._activations = max(self._activations, self._used_at_start - used)
        elif _resident() > self._most_used + self._activations + _SLACK:
            self._trim()

    def _trim(self) -> int:
        """Returns the bytes in use."""
        assert _malloc_trim is not None
        _malloc_trim(0)
        self._most_used = max(self._most_used, used := _resident())
        return used


def _resident() -> int:
    return int(_SIZES.read_bytes().split()[1]) * mmap.PAGESIZE
