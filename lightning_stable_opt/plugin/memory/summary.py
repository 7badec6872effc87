"""What a trace comes to: the parts of its peak, the table that is printed, and the curves for `plot`."""

import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from lightning_stable_opt.plugin.compat import logged_step
from lightning_stable_opt.plugin.memory.advice import Step, advise, block_of, mib, stacks_in
from lightning_stable_opt.plugin.memory.trace import GRADIENTS, KINDS, STATE, Trace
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


def _by_kind(trace: Trace) -> np.ndarray:
    spans = ([each.span() for each in trace.allocations if each.kind == kind] for kind in KINDS)
    return np.array(list(map(trace.bytes_over_time, spans)), np.int64)


def curves(trace: Trace) -> str:
    """Each kind's bytes over the step, as JSON. Of operators that share a point, the fullest stands."""
    table = _by_kind(trace)
    pieces = np.array_split(table, min(table.shape[1], _MOST_POINTS), axis=1)
    points = np.array([piece[:, piece.sum(0).argmax()] for piece in pieces])
    return json.dumps(dict(zip(KINDS, points.T.tolist(), strict=True)))


def describe(step: Step, caveat: str, is_compiled: bool) -> tuple[MemoryUse, str]:
    table, stacks = _by_kind(step.trace), list(stacks_in(step.trainer.lightning_module))
    moment = int(table.sum(0).argmax())
    parts, held = table[:, moment].tolist(), Counter[str]()
    for each in step.trace.allocations:
        if each.start <= moment < each.end:
            block = block_of(each.module, stacks)
            held[f"{block[0]}.*" if block else each.module or "(no module, as for a loss)"] += each.size
    peak, largest = sum(parts), tuple(held.most_common(_MOST_MODULES))
    advice = advise(step, peak, parts[KINDS.index(STATE)] + parts[KINDS.index(GRADIENTS)])

    when = _MOMENTS.get(step.trace.phases[moment], "the optimizer's step")
    lines = [f"Memory of step {logged_step(step.trainer)}: tensors peak at {mib(peak)}, in {when}.", caveat]
    for title, rows in (("Alive then", zip(KINDS, parts, strict=True)), ("Held most by", largest)):
        lines += [
            f"{title}:",
            *(f"{mib(size):>14} {size / max(peak, 1):4.0%}  {name}" for name, size in rows),
        ]
    lines += [_beyond_tensors(step.trainer.strategy.root_device, peak)]
    if is_compiled:
        lines += [
            "Compiled code shows only what it keeps or passes on. Its temporaries and modules are missing."
        ]
    lines += ["Next, each by itself:", *(f"- {text}".replace("\n", "\n      ") for text in advice)]
    return MemoryUse(peak, *parts, largest, advice), "\n".join(filter(None, lines))  # type: ignore[call-arg]


def _beyond_tensors(device: torch.device, peak: int) -> str:
    """These calls only read, so the user's own statistics of the peak stay as they are."""
    if device.type != "cuda":
        return "Not counted: the program and its libraries, and scratch memory inside single operators."
    reserved, (free, total) = torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)
    return (
        f"Beyond that, the allocator holds {mib(max(reserved - peak, 0))} of cache and scratch memory, and "
        f"the driver and other processes {mib(total - free - reserved)}. {mib(free)} are free."
    )
