"""What the formulas work on: an item in pieces, since temporaries take up to 53 bytes for each element."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_stable_opt.kernels.layout import memory_order
from lightning_stable_opt.kernels.spec import SCALED, STRIDE, Int8, Item, Slot
from lightning_stable_opt.kernels.values import Values

# Elements in a piece. A CPU gains from its cache, and an accelerator from having few launches.
MOST_ON_CPU, MOST_ELSEWHERE = 2**18, 2**21


class Piece(Values):
    """Tensors with blocks come as matrices. Nothing is changed where `skip` is true."""

    def __init__(self, item: Item, slots: Iterable[Slot] = (), skip: Tensor | None = None) -> None:
        super().__init__(slots, item.tensors["weight"].dtype)
        self.item, self._skip = item, skip

    def read(self, key: str) -> Tensor:
        return self.item.tensors[key]

    def read_unsigned(self, key: str) -> Tensor:
        return self.read(key).int() & 255

    def weight_if(self, wanted: bool) -> Tensor:
        return self["weight"] if wanted else torch.zeros((), device=self.read("weight").device)

    def write(self, key: str, value: Tensor, stochastic: bool) -> Tensor:
        target = self.read(key)
        value = (self.rounded(key, value) if stochastic else value).to(target.dtype)
        # A select, because a branch would have to read `skip` back from the device.
        target.copy_(value if self._skip is None else torch.where(self._skip, target, value))
        return value

    def write_codes(self, key: str, bits: Tensor, shift: int) -> None:
        self.write(key, bits >> shift if shift else bits, stochastic=False)

    def noise(self, slot: Slot) -> Tensor:
        like = self.read(slot.key)
        words = (
            torch.arange(like.numel(), device=like.device).view(like.shape).mul_(STRIDE).add_(self.item.seed)
        )
        return words.bitwise_right_shift_(slot.noise_shift).bitwise_and_(0xFFFF).int()

    def largest(self, slot: Slot, bits: Tensor) -> Tensor:
        columns = self.read(slot.key + Int8.SUFFIX).shape[1]
        return pad(bits, (0, columns * SCALED - bits.shape[1])).unflatten(1, (columns, SCALED)).amax(2)

    def spread(self, slot: Slot, scales: Tensor) -> Tensor:
        return scales[:, :, None].expand(-1, -1, SCALED).flatten(1)[:, : self.read(slot.key).shape[1]]

    def summed(self, terms: Tensor) -> Tensor:
        return terms.sum()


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
