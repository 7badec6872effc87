"""What a loss's graph tells of the backward to come. Walking it costs about a microsecond a node."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from lightning_stable_opt.backward.aliasing import Extents
from lightning_stable_opt.torch_private import creation_number, saved_tensors


class Survey(NamedTuple):
    arrivals: list[Tensor]  # the leaves that backward will reach, in the order their gradients complete
    read_late: set[int]  # ids of the parameters whose values backward reads after that, or without reaching
    opaque: Counter[str]  # nodes that may read a weight unseen, by kind
    has_functions: bool  # whether any node is a custom Function, which may well run a collective
    reentrant: bool  # a checkpoint runs a backward of its own, over parameters that the graph hides
    compiled: bool
    burst_bytes: int  # the most gradient bytes that one compiled region hands over at once


def survey(loss: Tensor, weights: Extents) -> Survey:
    # Autograd runs nodes from the last created to the first, so a leaf is done after its earliest user.
    earliest: dict[Tensor, int] = {}
    last_read: dict[Tensor, int] = {}
    opaque: Counter[str] = Counter()
    has_functions, reentrant, bursts = False, False, []
    pending: list[Node] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        name, number, leaves, has_constants = type(node).__name__, creation_number(node), [], False
        for child, _ in node.next_functions:
            if child is None:
                has_constants = True
            elif type(child).__name__ == "AccumulateGrad":
                leaves.append(leaf := child.variable)  # type: ignore[attr-defined]
                earliest[leaf] = min(number, earliest.get(leaf, number))
            elif child not in seen:
                seen.add(child)
                pending.append(child)
        is_function = isinstance(node, BackwardCFunction)
        if name in ("CopySlices", "CppFunction") or name.startswith("Foreach") or is_function:
            opaque[name] += 1  # these keep tensors where Python cannot see them
        if has_constants or is_function:
            # An input that autograd does not follow may be a weight, through `detach()` or `.data`.
            saved = list(saved_tensors(node))
            for weight in (weight for tensor in saved for weight in weights.touched_by(tensor)):
                last_read[weight] = min(number, last_read.get(weight, number))
            opaque[name] += any(each is None for each in saved)
        if name == "CompiledFunctionBackward":
            bursts.append(sum(leaf.nbytes for leaf in leaves))
        elif is_function:
            has_functions = True
            reentrant |= "Checkpoint" in name  # torch's, and other libraries' copies of it
    late = {id(weight) for weight, number in last_read.items() if number < earliest.get(weight, number + 1)}
    arrivals = sorted(earliest, key=lambda leaf: -earliest[leaf])
    return Survey(arrivals, late, opaque, has_functions, reentrant, bool(bursts), max(bursts, default=0))


def nodes_of(loss: Tensor) -> set[Node]:
    seen: set[Node] = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (child for child, _ in node.next_functions)
    return seen
