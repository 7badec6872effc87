"""The plain torch back end: it takes any tensor on any device.

It works on an item in pieces, since temporaries take up to 53 bytes for each element.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.layout import memory_order
from lightning_stable_opt.kernels.spec import OWN_SUM, SCALED, Backend, Batch, Clipping, Int8, Item, Slot
from lightning_stable_opt.kernels.values import Values, clip

# Elements in a piece. A CPU gains from its cache, and an accelerator from having few launches.
MOST_ON_CPU, MOST_ELSEWHERE = 2**18, 2**21
# `NormsBackend` sums blocks of Numba's size in float32 and adds them in float64, so the same sums overflow.
# torch gives each block to one thread, so the thread count changes no bit.
_BLOCK = 4096


class TorchBackend(Backend):
    name = "torch"

    @torch.no_grad()
    def measure(self, batch: Batch) -> Tensor:
        device, algorithm = self.kind.device, self.kind.algorithm
        stats = torch.zeros(len(batch.seeds), spec.COLUMNS, dtype=spec.stats_dtype(device), device=device)
        for item, clipping, row in zip(batch.items, _clippings(batch), stats, strict=True):
            for piece in pieces(item, self.kind.slots, writes=False):
                x = Piece(piece, self.kind.tensors)
                grad, used = _clipped(algorithm.gradient(x), x, clipping)
                x.flush()
                squares = grad.square().sum()
                used_squares = squares if used is grad else used.square().sum()
                row[:OWN_SUM] += torch.stack([grad.abs().sum(), squares, used_squares])
                if algorithm.updates:
                    row[OWN_SUM] += algorithm.own_sum(item.scalars, x, used).sum()
        return stats

    @torch.no_grad()
    def apply(self, batch: Batch, stats: Tensor) -> None:
        algorithm, dtype = self.kind.algorithm, torch.promote_types(self.kind.weight_dtype, torch.float32)
        for item, clipping, row in zip(batch.items, _clippings(batch), stats, strict=True):
            s, squares, own = item.scalars, row[spec.USED_SQUARES], row[OWN_SUM]
            *factors, ratio, clipped, skip = algorithm.verdict(s, squares, own, max(item.total, 1))
            factors = [each.to(dtype) if isinstance(each, Tensor) else each for each in factors]
            for piece in pieces(item, self.kind.slots, writes=True):
                x = Piece(piece, self.kind.tensors, skip)
                w = x["weight"]
                change = algorithm.update(s, x, _clipped(x["grad"], x, clipping)[1], w, *factors)
                x.flush()  # before the weight, so that fewer temporaries are held at once
                if sizes := x.move_weight(w, change, batch.sizes):
                    row[spec.WEIGHT_SQUARES :] += torch.where(skip, 0, torch.stack(sizes))
                x.flush()
            row[spec.SUMS : spec.WEIGHT_SQUARES] = torch.stack([ratio, clipped, skip])


class NormsBackend(TorchBackend):
    """Only Σ|g| and Σg², for a run on a CPU that has no other need of Numba, whose import takes 85 MiB."""

    def measure(self, batch: Batch) -> Tensor:
        if not self.kind.flat:
            return super().measure(batch)
        count, dtype = len(batch.seeds), torch.promote_types(self.kind.weight_dtype, torch.float32)
        stats, unscale = spec.blank_stats(count), batch.clipping.unscale if batch.clipping else 1
        for row, grad in zip(stats.numpy(), batch.tensors[count:], strict=True):
            grad, start, length, offset = grad.detach(), 0, grad.numel(), grad.storage_offset()
            while width := min(length - start, _BLOCK):
                height = min(length - start, MOST_ON_CPU) // width
                blocks = grad.as_strided((height, width), (width, 1), offset + start).abs().to(dtype)
                if unscale != 1:
                    blocks *= unscale
                row[spec.ABS] += sum(blocks.sum(1).tolist())
                row[spec.SQUARES] += sum(blocks.square_().sum(1).tolist())
                start += height * width
        return stats


class Piece(Values):
    """Tensors with blocks come as matrices. Nothing is changed where `skip` is true."""

    def __init__(self, item: Item, slots: Iterable[Slot] = (), skip: Tensor | None = None) -> None:
        super().__init__(slots, item.tensors["weight"].dtype)
        self.item, self._skip = item, skip

    def read(self, key: str) -> Tensor:
        return self.item.tensors[key]

    def weight_if(self, wanted: bool) -> Tensor:
        return self["weight"] if wanted else torch.zeros((), device=self.read("weight").device)

    def write(self, key: str, value: Tensor, stochastic: bool) -> Tensor:
        target = self.read(key)
        value = (self.rounded(key, value) if stochastic else value).to(target.dtype)
        # A select, because a branch would have to read `skip` back from the device.
        target.copy_(value if self._skip is None else torch.where(self._skip, target, value))
        return value

    def noise(self, slot: Slot) -> Tensor:
        like = self.read(slot.key)
        index = torch.arange(like.numel(), device=like.device).view(like.shape)
        words = index.mul_(spec.STRIDE).add_(self.item.seed)
        return words.bitwise_right_shift_(slot.noise_shift).bitwise_and_(0xFFFF).int()

    def largest(self, slot: Slot, bits: Tensor) -> Tensor:
        columns = self.read(slot.key + Int8.SUFFIX).shape[1]
        return pad(bits, (0, columns * SCALED - bits.shape[1])).unflatten(1, (columns, SCALED)).amax(2)

    def spread(self, slot: Slot, scales: Tensor) -> Tensor:
        return scales[:, :, None].expand(-1, -1, SCALED).flatten(1)[:, : self.read(slot.key).shape[1]]

    def summed(self, terms: Tensor) -> Tensor:
        return terms.sum()


def _clippings(batch: Batch) -> list[Clipping | None]:
    if batch.factors is None:
        return [batch.clipping] * len(batch.seeds)
    # A number on the device multiplies as one on the host does.
    return [(batch.clipping or Clipping())._replace(factor=factor) for factor in batch.factors]


def _clipped(grad: Tensor, x: Piece, clipping: Clipping | None) -> tuple[Tensor, Tensor]:
    """The unscaled gradient, before and after clipping."""
    if clipping is None:
        return grad, grad
    grad, used = clip(clipping, grad)
    return grad, used.to(x.read("grad").dtype).to(x.dtype)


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
    return (item.seed + element * spec.STRIDE) % 2**32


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
