"""What a loss's graph tells of the backward to come. Walking it costs about a microsecond a node."""

from collections import Counter
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from lightning_stable_opt.backward.aliasing import Extents
from lightning_stable_opt.torch_private import LEAF_NODE, creation_number, saved_tensors

_leaf = attrgetter("variable")


class Survey(NamedTuple):
    arrivals: list[Tensor]  # the leaves that backward will reach, in the order their gradients complete
    read_late: set[int]  # ids of the parameters whose values backward reads after that, or without reaching
    opaque: Counter[str]  # nodes that may read a weight unseen, by kind
    has_functions: bool  # whether any node is a custom Function, which may well run a collective
    reentrant: bool  # a checkpoint runs a backward of its own, over parameters that the graph hides
    compiled: bool
    burst_bytes: int  # the most gradient bytes that one compiled region hands over at once


class _NodeType(NamedTuple):
    name: str
    is_function: bool
    is_opaque: bool  # it keeps tensors where Python cannot see them


@lru_cache(maxsize=1024)
def _describe(kind: type) -> _NodeType:
    name, is_function = kind.__name__, issubclass(kind, BackwardCFunction)
    is_opaque = is_function or name in ("CopySlices", "CppFunction") or name.startswith("Foreach")
    return _NodeType(name, is_function, is_opaque)


def survey(loss: Tensor | None, weights: Extents) -> Survey:
    # Autograd runs nodes from the last created to the first, so a leaf is done after its earliest user.
    earliest: dict[Node, int] = {}  # by the leaf's own node
    last_read: dict[int, int] = {}  # by the weight's id
    opaque: Counter[str] = Counter()
    has_functions, reentrant, bursts = False, False, []
    pending: list[Node] = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        node, has_constants = pending.pop(), False
        for child, _ in node.next_functions:
            if child is None:
                has_constants = True
            elif type(child) is LEAF_NODE:
                number = creation_number(node)
                earliest[child] = min(number, earliest.get(child, number))
            elif child not in seen:
                seen.add(child)
                pending.append(child)
        name, is_function, is_opaque = _describe(type(node))
        if is_opaque:
            opaque[name] += 1
        if has_constants or is_function:
            # An input that autograd does not follow may be a weight, through `detach()` or `.data`.
            saved, number = list(saved_tensors(node)), creation_number(node)
            for weight in (id(weight) for tensor in saved for weight in weights.touched_by(tensor)):
                last_read[weight] = min(number, last_read.get(weight, number))
            opaque[name] += any(each is None for each in saved)
        if name == "CompiledFunctionBackward":
            leaves = (_leaf(child) for child, _ in node.next_functions if type(child) is LEAF_NODE)
            bursts.append(sum(leaf.nbytes for leaf in leaves))
        elif is_function:
            has_functions = True
            reentrant |= "Checkpoint" in name  # torch's, and other libraries' copies of it
    complete = {id(_leaf(node)): number for node, number in earliest.items()} if last_read else {}
    late = {weight for weight, number in last_read.items() if number < complete.get(weight, number + 1)}
    arrivals = list(map(_leaf, sorted(earliest, key=earliest.__getitem__, reverse=True)))
    return Survey(arrivals, late, opaque, has_functions, reentrant, bool(bursts), max(bursts, default=0))


def nodes_of(loss: Tensor) -> set[Node]:
    seen: set[Node] = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (child for child, _ in node.next_functions)
    return seen
