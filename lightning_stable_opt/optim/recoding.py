"""Between plain values and 8-bit state, when `state_dtype`, a layout or a mesh has changed."""

import torch
from torch import Tensor

from lightning_stable_opt.kernels.rounding import noise_seed
from lightning_stable_opt.kernels.spec import COMPENSATION, Int8, Item, Slot
from lightning_stable_opt.kernels.torch_backend import int8
from lightning_stable_opt.kernels.torch_backend.pieces import pieces
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.tiling import Tiling
from lightning_stable_opt.torch_private import local_shard

_SEED = noise_seed(0, 0) + 1  # any constant: a conversion happens once


def decode(slot: Slot, coded: dict[str, Tensor], tiling: Tiling | None, param: Tensor) -> Tensor:
    """One slot's values, for the whole tensor. Shards are gathered, since their blocks may lie otherwise."""
    if slot.key == COMPENSATION.key:
        weight = shards.whole(param.detach())
        tensors = {"weight": weight, slot.key: shards.whole(coded[slot.key]).to(weight.device)}
        return int8.load(Item(tensors, (), 0, 0), slot, torch.float32)
    assert tiling is not None
    keys = [key for key in (slot.key, slot.bound) if key]
    codes = {key: shards.whole(coded[key]).permute(tiling.order).reshape(-1, tiling.width) for key in keys}
    scales = {key + Int8.SUFFIX: shards.whole(coded[key + Int8.SUFFIX]) for key in keys}
    parts = []
    for at in range(tiling.parts):
        tensors = {key: each[:, at * tiling.part :][:, : tiling.part] for key, each in codes.items()}
        tensors |= {key: each.split(tiling.blocks_in_part, 1)[at] for key, each in scales.items()}
        parts.append(int8.load(Item(tensors, (), 0, 0), slot, torch.float32))
    ordered = torch.cat(parts, 1).view([param.shape[at] for at in tiling.order])
    return ordered.permute([tiling.order.index(at) for at in range(param.ndim)])


def encode(
    values: dict[str, Tensor], into: dict[str, Tensor], slots: tuple[Slot, ...], param: Tensor
) -> None:
    """Fill the 8-bit slots of `into`. All tensors are spread over the ranks as `param` is."""
    tensors = {key: local_shard(each) for key, each in into.items()} | {"weight": local_shard(param).detach()}
    never = torch.zeros((), dtype=torch.bool, device=tensors["weight"].device)
    for slot in sorted(slots, key=lambda slot: bool(slot.bound)):
        if slot.key in values and isinstance(slot.encoding, Int8):
            # In the gradient's place, the values get cut as the state does.
            item = Item(tensors | {"grad": local_shard(values[slot.key])}, (), _SEED, 0)
            for piece in pieces(item, slots, writes=False):
                int8.store(piece, slot, piece.tensors["grad"], never)
