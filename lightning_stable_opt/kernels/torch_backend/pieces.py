"""What the formulas work on: an item in pieces, since temporaries take up to 53 bytes for each element."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels.layout import memory_order
from lightning_stable_opt.kernels.spec import SCALED, STRIDE, Backend, Clipping, Item, Slot

# Elements in a piece. A CPU gains from its cache, and an accelerator from having few launches.
MOST_ON_CPU, MOST_ELSEWHERE = 2**18, 2**21


class Values:
    """An item's tensors, decoded to the dtype of the arithmetic. `grad` is unscaled and clipped."""

    def __init__(self, backend: Backend, item: Item, clipping: Clipping | None) -> None:
        self._backend = backend
        self.item = item
        self.slots = {slot.key: slot for slot in backend.kind.tensors}
        self.dtype = torch.promote_types(backend.kind.weight_dtype, torch.float32)
        self.unclipped = self.grad = self["grad"]
        if clipping is not None:
            self.unclipped = self.grad * clipping.unscale
            used = (self.unclipped * clipping.factor).clamp(-clipping.limit, clipping.limit)
            if isinstance(clipping.factor, Tensor):
                used = torch.where(clipping.factor < 0, 0, used)
            self.grad = used.to(item.tensors["grad"].dtype).to(self.dtype)

    def __getitem__(self, key: str) -> Tensor:
        slot = self.slots[key]
        return self._backend.file_for(slot.encoding).load(self.item, slot, self.dtype)

    def store(self, key: str, value: Tensor, skip: Tensor) -> None:
        slot = self.slots[key]
        self._backend.file_for(slot.encoding).store(self.item, slot, value, skip)

    def store_all(self, state: dict[str, Tensor], skip: Tensor) -> None:
        """A slot may be encoded relative to its bound, so it is stored after that, and whenever that is."""
        bounded = [key for key, slot in self.slots.items() if slot.bound in state]
        later = {key: state[key] if key in state else self[key] for key in bounded}
        for key in (*(key for key in state if key not in later), *later):
            self.store(key, later[key] if key in later else state[key], skip)


class Result(NamedTuple):
    """What an algorithm would write, before rounding."""

    change: Tensor  # of the weight, decay included
    state: dict[str, Tensor]
    ratio: Tensor
    clipped: Tensor


def pieces(item: Item, slots: tuple[Slot, ...], writes: bool) -> Iterator[Item]:
    """Each has the seed that gives its elements the bits that they have in the whole."""
    most = MOST_ON_CPU if item.tensors["weight"].is_cpu else MOST_ELSEWHERE
    if any(slot.per == "block" for slot in slots):
        return _matrices(item, slots, writes, most // SCALED)
    # A subclass may not know how to be sliced.
    plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in item.tensors.values())
    return _slices(item, most) if plain else iter([item])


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
