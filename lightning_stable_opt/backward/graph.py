"""What a loss's graph tells of the backward to come. Walking it costs about a microsecond a node."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Survey(NamedTuple):
    arrivals: list[Tensor]  # the leaves that backward will reach, in the order their gradients complete
    borrowed: set[int]  # ids of those whose values backward still reads after that; they are listed last
    reentrant: bool  # a checkpoint runs a backward of its own, over parameters that the graph hides
    compiled: bool
    burst_bytes: int  # the most gradient bytes that one compiled region hands over at once


def survey(loss: Tensor) -> Survey:
    # Autograd runs nodes from the last created to the first, so a leaf is done after its earliest user.
    earliest: dict[Any, int] = {}
    reentrant, bursts = False, []
    with_constants = set()  # nodes with an input that autograd does not follow
    pending: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        leaves = []
        for child, _ in node.next_functions:
            if child is None:
                with_constants.add(node)
            elif type(child).__name__ == "AccumulateGrad":
                number = node._sequence_nr()
                earliest[child] = min(number, earliest.get(child, number))
                leaves.append(child)
            elif child not in seen:
                seen.add(child)
                pending.append(child)
        name = type(node).__name__
        if name == "CompiledFunctionBackward":
            bursts.append(sum(leaf.variable.nbytes for leaf in leaves))
        elif "Checkpoint" in name:  # torch's CheckpointFunctionBackward, and other libraries' copies of it
            reentrant = True
    borrowed = _borrowed(with_constants, earliest)
    order = sorted(earliest, key=lambda leaf: (id(leaf.variable) in borrowed, -earliest[leaf]))
    return Survey(
        [leaf.variable for leaf in order], borrowed, reentrant, bool(bursts), max(bursts, default=0)
    )


def _borrowed(nodes: set[Any], earliest: dict[Any, int]) -> set[int]:
    """Leaves used through `detach()` or `.data` before their first use that autograd follows."""
    last_read: dict[int, int] = {}  # by storage
    for node in nodes:
        for tensor in _saved(node):
            address, number = _storage(tensor), node._sequence_nr()
            last_read[address] = min(number, last_read.get(address, number))
    last_read.pop(0, None)
    return {
        id(leaf.variable)
        for leaf, number in earliest.items()
        if last_read.get(_storage(leaf.variable), number) < number
    }


def _saved(node: Any) -> Iterator[Tensor]:
    # In raw form, since unpacking would make a checkpointed block recompute. `data` came in torch 2.10.
    kind: type = type(node)
    for name in _saved_names(kind):
        value = getattr(node, name)
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(data := getattr(each, "data", None), Tensor):
                yield data


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _storage(tensor: Tensor) -> int:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain and torch._C._has_storage(tensor) else 0
