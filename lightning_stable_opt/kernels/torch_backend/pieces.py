"""Cutting an item into pieces of bounded size, since temporaries take up to 53 bytes for each element."""

from collections.abc import Iterator

import torch

from lightning_stable_opt.kernels.layout import memory_order
from lightning_stable_opt.kernels.rounding import STRIDE
from lightning_stable_opt.kernels.spec import SCALED, Item, Slot

# Elements in a piece. A CPU gains from its cache, and an accelerator from having few launches.
MOST_ON_CPU, MOST_ELSEWHERE = 2**18, 2**21


def pieces(item: Item, slots: tuple[Slot, ...], writes: bool) -> Iterator[Item]:
    """Each has the seed that gives its elements the bits that they have in the whole."""
    most = MOST_ON_CPU if item.tensors["weight"].is_cpu else MOST_ELSEWHERE
    if any(slot.per == "block" for slot in slots):
        return _matrices(item, slots, writes, most // SCALED)
    # A subclass may not know how to be sliced, and a number for the whole tensor must be written once.
    plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in item.tensors.values())
    return _slices(item, most) if plain and all(slot.per == "element" for slot in slots) else iter([item])


def _slices(item: Item, most: int) -> Iterator[Item]:
    """Views, whatever the strides: runs of rows, or of one row's own rows where that is too long."""
    weight = item.tensors["weight"]
    if weight.numel() <= most:
        yield item
        return
    width = weight.numel() // len(weight)
    height = most // width
    for row in range(0, len(weight), height or 1):
        rows = slice(row, row + height) if height else row
        tensors = {key: each[rows] for key, each in item.tensors.items()}
        yield from _slices(item._replace(tensors=tensors, seed=_seed_at(item, row * width)), most)


def _seed_at(item: Item, element: int) -> int:
    return (item.seed + element * STRIDE) % 2**32


def _matrices(item: Item, slots: tuple[Slot, ...], writes: bool, most_blocks: int) -> Iterator[Item]:
    """For state in blocks. Each is one stretch of the state's memory."""
    scales = [slot.key for slot in slots if slot.per == "block"]
    rows, columns = item.tensors[scales[0]].shape
    width = item.tensors["weight"].numel() // max(rows, 1)
    order = memory_order(item.tensors[slots[0].key])
    keys = "weight", "grad", *(slot.key for slot in slots if slot.per == "element")
    ordered = {key: item.tensors[key].detach().permute(order) for key in keys}
    matrices = {key: tensor.reshape(rows, width) for key, tensor in ordered.items()}
    height = max(most_blocks // columns, 1)
    for row in range(0, max(rows, 1), height):  # an empty shard is one empty piece
        for column in range(0, columns, most_blocks):
            down, end = slice(row, row + height), column + most_blocks
            tensors = {key: each[down, column * SCALED : end * SCALED] for key, each in matrices.items()}
            tensors |= {key: item.tensors[key][down, column:end] for key in scales}
            seed = _seed_at(item, row * width + column * SCALED)
            yield item._replace(tensors=item.tensors | tensors, seed=seed)
    if writes and matrices["weight"].data_ptr() != ordered["weight"].data_ptr():  # it has gaps in memory
        ordered["weight"].copy_(matrices["weight"].view(ordered["weight"].shape))
