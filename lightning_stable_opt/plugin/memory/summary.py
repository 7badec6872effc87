"""What a trace comes to: the parts of its peak, the table that is printed, and the curves for `plot`."""

import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from lightning_stable_opt._messages import mib
from lightning_stable_opt.plugin.memory.trace import KINDS, Trace
from lightning_stable_opt.plugin.timeline import Phase

_MOST_MODULES = 5
_MOST_POINTS = 1000
_MOMENTS = {Phase.FORWARD: "the forward", Phase.BACKWARD: "backward"}


class MemoryUse(NamedTuple):
    """What `MemoryReport.result` holds, in bytes on this rank's device. The five parts add up to `peak`."""

    peak: int
    weights: int
    state: int
    gradients: int
    activations: int
    other: int
    largest: tuple[tuple[str, int], ...]  # modules and what they hold; "blocks.*" sums all of a stack
    advice: tuple[str, ...]  # the largest saving first


class Summary:
    def __init__(self, trace: Trace) -> None:
        spans = ([each.span() for each in trace.allocations if each.kind == kind] for kind in KINDS)
        self._by_kind = np.array(list(map(trace.bytes_over_time, spans)), np.int64)
        moment, held = int(self._by_kind.sum(0).argmax()), Counter[str]()
        for each in (each for each in trace.allocations if each.start <= moment < each.end):
            stack = trace.blocks.get(each.module, "").rpartition(".")[0]
            held[f"{stack}.*" if stack else each.module or "(no module: the loss, or the step)"] += each.size
        self.parts: dict[str, int] = dict(zip(KINDS, self._by_kind[:, moment].tolist(), strict=True))
        self.peak, self.largest = sum(self.parts.values()), tuple(held.most_common(_MOST_MODULES))
        self._when = _MOMENTS.get(trace.phases[moment], "the optimizer's step")

    def curves(self) -> str:
        """Each kind's bytes over the step, as JSON. Of operators that share a point, the fullest stands."""
        pieces = np.array_split(self._by_kind, min(self._by_kind.shape[1], _MOST_POINTS), axis=1)
        points = np.array([piece[:, piece.sum(0).argmax()] for piece in pieces])
        return json.dumps(dict(zip(KINDS, points.T.tolist(), strict=True)))

    def table(self, step: int, caveats: list[str], advice: list[str]) -> str:
        lines = [f"Memory of step {step}: tensors peak at {mib(self.peak)}, in {self._when}."]
        for title, rows in ("Alive then:", self.parts.items()), ("Held most by:", self.largest):
            lines += [title]
            lines += (f"{mib(size):>14} {size / (self.peak or 1):4.0%}  {name}" for name, size in rows)
        lines += [*filter(None, caveats), "Next, each by itself:"]
        return "\n".join(lines + [f"- {text}".replace("\n", "\n      ") for text in advice])


def beyond_tensors(device: torch.device, peak: int) -> str:
    """These calls only read, so the user's own statistics of the peak stay as they are."""
    if device.type != "cuda":
        return "Not counted: the program and its libraries, and scratch memory inside single operators."
    reserved, (free, total) = torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)
    return (
        f"Beyond that, the allocator holds {mib(max(reserved - peak, 0))} of cache and scratch memory, and "
        f"the driver and other processes {mib(total - free - reserved)}. {mib(free)} are free."
    )
