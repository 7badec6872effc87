"""Where a NaN came from. Nothing here runs in a healthy step, and none of the user's code runs again."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

from lightning_stable_opt.backward.graph import nodes_of
from lightning_stable_opt.optim.parameters import plain_name
from lightning_stable_opt.plugin.monitor.sizes import tensors_in
from lightning_stable_opt.torch_private import creation_number, has_own_memory, local_shard, saved_tensors

_NAN = "a NaN or an infinity"
_SAME_VALUES = ("TBackward0", "ToCopyBackward0", "ViewBackward0")


class Origin(NamedTuple):
    what: str  # a sentence
    layer: str | None = None


def values_of(tensor: Tensor | None) -> Tensor | None:
    """This rank's elements, if they can be read. FSDP2 frees a weight's memory and keeps its shape."""
    if tensor is None or is_lazy(tensor) or tensor.is_nested or not has_own_memory(local_shard(tensor)):
        return None
    return values if (values := local_shard(tensor).detach()).untyped_storage().nbytes() else None


def holds_nan(tensor: Tensor | None) -> bool:
    """Or +∞. Masks and log-probabilities rightly hold -∞."""
    if (values := values_of(tensor)) is None or not (values.is_floating_point() and values.numel()):
        return False
    return not (values if values.itemsize > 1 else values.float()).max() < math.inf


def in_weights(model: nn.Module, buffers: bool = False) -> Origin | None:
    for kind, named in (
        ("weight", model.named_parameters()),
        ("buffer", model.named_buffers() if buffers else ()),
    ):
        if name := next((plain_name(name) for name, tensor in named if holds_nan(tensor)), None):
            return Origin(f"The {kind} {name!r} holds {_NAN}.", name.rpartition(".")[0] or name)
    return None


def origin_of(loss: Tensor, batch: object, model: nn.Module) -> Origin | None:
    """Buffers are not asked, since this very forward may have spoilt them."""
    if any(map(holds_nan, tensors_in(list(batch.values()) if isinstance(batch, Mapping) else batch))):
        return Origin(f"The batch holds {_NAN}.")
    layers = {id(each): plain_name(name).rpartition(".")[0] for name, each in model.named_parameters()}
    return in_weights(model) or _in_graph(loss, layers)


def _source(edge: tuple[Node | None, int]) -> tuple[Node | None, int]:
    while edge[0] is not None and edge[0].name() in _SAME_VALUES:
        edge = edge[0].next_functions[0]
    return edge


def _in_graph(loss: Tensor, names: dict[int, str]) -> Origin | None:
    """Of the activations that are kept for backward, find the first bad one and the sound ones before it."""
    nodes, sound, bad = sorted(nodes_of(loss), key=creation_number), set(), loss
    for tensor in (each for node in nodes for each in saved_tensors(node)):
        if tensor is not None and tensor.grad_fn is not None and values_of(tensor) is not None:
            if holds_nan(tensor):
                bad = tensor
                break
            sound.add(_source((tensor.grad_fn, tensor.output_nr)))

    def layers_in(nodes: Iterable[Node]) -> list[str]:
        sources = (_source(edge)[0] for node in nodes for edge in node.next_functions)
        found = (names.get(id(getattr(each, "variable", None))) for each in sources)
        return list(dict.fromkeys(filter(None, found)))

    layers = layers_in(filter(nodes_of(bad, sound).__contains__, nodes))
    layers = layers or layers_in(filter(nodes_of(bad).__contains__, nodes))[-1:]
    start = f"The forward pass first gave {_NAN}"
    if len(layers) != 1:
        return Origin(f"{start} in or near a layer from {layers[0]!r} to {layers[-1]!r}.") if layers else None
    if layers == layers_in(nodes)[-1:]:
        return Origin(f"{start} near its end. Check how the loss is computed, and the targets.")
    return Origin(f"{start} in {layers[0]!r}, or between it and the layer before or after it.", layers[0])
