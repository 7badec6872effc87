"""What a loss's graph tells of the backward to come. Walking it costs about a microsecond a node."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_stable_opt.torch_private import creation_number, has_own_memory, saved_tensors


class Survey(NamedTuple):
    arrivals: list[Tensor]  # the leaves that backward will reach, in the order their gradients complete
    borrowed: set[int]  # ids of those whose values backward still reads after that; they are listed last
    reentrant: bool  # a checkpoint runs a backward of its own, over parameters that the graph hides
    compiled: bool
    burst_bytes: int  # the most gradient bytes that one compiled region hands over at once


def survey(loss: Tensor) -> Survey:
    # Autograd runs nodes from the last created to the first, so a leaf is done after its earliest user.
    earliest: dict[Tensor, int] = {}
    reentrant, bursts = False, []
    with_constants = set()  # nodes with an input that autograd does not follow
    pending: list[Node] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        leaves = []
        for child, _ in node.next_functions:
            if child is None:
                with_constants.add(node)
            elif type(child).__name__ == "AccumulateGrad":
                leaf, number = child.variable, creation_number(node)  # type: ignore[attr-defined]
                earliest[leaf] = min(number, earliest.get(leaf, number))
                leaves.append(leaf)
            elif child not in seen:
                seen.add(child)
                pending.append(child)
        name = type(node).__name__
        if name == "CompiledFunctionBackward":
            bursts.append(sum(leaf.nbytes for leaf in leaves))
        elif "Checkpoint" in name:  # torch's CheckpointFunctionBackward, and other libraries' copies of it
            reentrant = True
    borrowed = _borrowed(with_constants, earliest)
    order = sorted(earliest, key=lambda leaf: (id(leaf) in borrowed, -earliest[leaf]))
    return Survey(order, borrowed, reentrant, bool(bursts), max(bursts, default=0))


def _borrowed(nodes: set[Node], earliest: dict[Tensor, int]) -> set[int]:
    """Leaves used through `detach()` or `.data` before their first use that autograd follows."""
    last_read: dict[int, int] = {}  # by storage
    for node in nodes:
        for tensor in saved_tensors(node):
            address, number = _storage(tensor), creation_number(node)
            last_read[address] = min(number, last_read.get(address, number))
    last_read.pop(0, None)
    return {id(leaf) for leaf, number in earliest.items() if last_read.get(_storage(leaf), number) < number}


def _storage(tensor: Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr()
        if tensor.layout is torch.strided and has_own_memory(tensor)
        else 0
    )
