"""Where a NaN came from. Nothing here runs in a healthy step, and none of the user's code runs again."""

import math
from collections.abc import Iterable

from torch import Tensor, nn
from torch.autograd.graph import Node

from lightning_stable_opt.backward.graph import nodes_of
from lightning_stable_opt.optim.parameters import plain_name
from lightning_stable_opt.torch_private import creation_number, saved_tensors, tensors_in

Origin = tuple[str, str | None]  # a sentence, and the layer if it is known
_SAME_VALUES = ("TBackward0", "ToCopyBackward0", "ViewBackward0")


def holds_nan(value: object) -> bool:
    """Or +∞. Masks and log-probabilities rightly hold -∞. FSDP2 frees memory and keeps its tensor."""
    floats = (each for each in tensors_in(value) if each.is_floating_point() and not each.is_nested)
    present = (each.detach() for each in floats if each.numel() and each.untyped_storage().nbytes())
    return any(not each.max() < math.inf for each in present if each.itemsize > 1)


def holder(named: Iterable[tuple[str, Tensor]], batch: object = None) -> str:
    """A sentence about the first that holds one, or none."""
    places = [("the batch", batch), *((repr(plain_name(name)), each) for name, each in named)]
    return next((f"There is a NaN or an infinity in {name}." for name, each in places if holds_nan(each)), "")


def origin_of(loss: Tensor, batch: object, model: nn.Module) -> Origin:
    """Of the activations that the graph keeps, it finds the first bad one and the sound ones before it."""
    if what := holder(model.named_parameters(), batch):
        return what, None
    nodes, sound, bad = sorted(nodes_of(loss), key=creation_number), set(), loss
    for tensor in (each for node in nodes for each in saved_tensors(node)):
        if tensor is not None and tensor.grad_fn is not None:
            if holds_nan(tensor):
                bad = tensor
                break
            sound.add(_source((tensor.grad_fn, tensor.output_nr)))
    names = {id(each): plain_name(name).rpartition(".")[0] for name, each in model.named_parameters()}

    def layers_in(some: set[Node]) -> list[str]:
        sources = (_source(edge)[0] for node in nodes if node in some for edge in node.next_functions)
        found = (names.get(id(getattr(each, "variable", None))) for each in sources)
        return list(dict.fromkeys(filter(None, found)))

    layers = layers_in(nodes_of(bad, sound)) or layers_in(nodes_of(bad))[-1:]
    start = "The forward pass first gave a NaN or an infinity"
    if len(layers) != 1:
        return f"{start} in or near a layer from {layers[0]!r} to {layers[-1]!r}." if layers else "", None
    if layers == layers_in(set(nodes))[-1:]:
        return f"{start} near its end. Check how the loss is computed, and the targets.", None
    return f"{start} in {layers[0]!r}, or between it and the layer before or after it.", layers[0]


def _source(edge: tuple[Node | None, int]) -> tuple[Node | None, int]:
    while edge[0] is not None and edge[0].name() in _SAME_VALUES:
        edge = edge[0].next_functions[0]
    return edge
