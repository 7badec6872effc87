"""Cutting an item with blocks into matrices of bounded size, so that no temporary is as large as a tensor."""

from collections.abc import Iterator

from lightning_stable_opt.kernels.layout import memory_order
from lightning_stable_opt.kernels.rounding import STRIDE
from lightning_stable_opt.kernels.spec import SCALED, Item, Slot

_MOST_BLOCKS = 2048  # in a piece, which makes 1 MiB of float32


def pieces(item: Item, slots: tuple[Slot, ...], writes: bool) -> Iterator[Item]:
    """Each is one stretch of the state's memory, and has the seed that gives its elements their own bits."""
    scales = [slot.key for slot in slots if slot.per == "block"]
    if not scales:
        yield item
        return
    rows, columns = item.tensors[scales[0]].shape
    width = item.tensors["weight"].numel() // max(rows, 1)
    order = memory_order(item.tensors[slots[0].key])
    keys = "weight", "grad", *(slot.key for slot in slots if slot.per == "element")
    ordered = {key: item.tensors[key].detach().permute(order) for key in keys}
    matrices = {key: tensor.reshape(rows, width) for key, tensor in ordered.items()}
    height = max(_MOST_BLOCKS // columns, 1)
    for row in range(0, max(rows, 1), height):  # an empty shard is one empty piece
        for column in range(0, columns, _MOST_BLOCKS):
            down, end = slice(row, row + height), column + _MOST_BLOCKS
            tensors = {key: each[down, column * SCALED : end * SCALED] for key, each in matrices.items()}
            tensors |= {key: item.tensors[key][down, column:end] for key in scales}
            seed = (item.seed + (row * width + column * SCALED) * STRIDE) % 2**32
            yield item._replace(tensors=item.tensors | tensors, seed=seed)
    if writes and matrices["weight"].data_ptr() != ordered["weight"].data_ptr():  # it has gaps in memory
        ordered["weight"].copy_(matrices["weight"].view(ordered["weight"].shape))
