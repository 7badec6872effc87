"""DTensors: kernels see local shards, and their sums are added over the ranks that hold the other shards."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_stable_opt.kernels.spec import SUMS
from lightning_stable_opt.torch_private import copy_each, local_shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed(tensor: object) -> "TypeGuard[DTensor]":
    # The module is slow to import, and no DTensor can exist until someone else has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def any_distributed(tensors: Sequence[Tensor]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(issubclass(kind, module.DTensor) for kind in set(map(type, tensors)))


def placed_alike(one: Tensor, other: Tensor) -> bool:
    return getattr(one, "placements", None) == getattr(other, "placements", None)


def local_if_alike(tensor: Tensor, param: Tensor) -> Tensor | None:
    """This rank's shard of a tensor, if that is spread as `param` is."""
    return local_shard(tensor) if placed_alike(tensor, param) else None


def whole(tensor: Tensor) -> Tensor:
    if not is_distributed(tensor):
        return tensor
    if is_offloaded(tensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor().cpu()  # type: ignore[attr-defined]
    return tensor.full_tensor()


def placed_like(tensor: Tensor, param: Tensor) -> Tensor:
    """Spread `tensor` over the ranks as `param` is.

    This also sums the partial gradients that sequence parallelism leaves on replicated parameters.
    """
    if not is_distributed(param):
        return whole(tensor)
    if not is_distributed(tensor):
        from torch.distributed.tensor import distribute_tensor

        # Every rank has the whole tensor. A scatter from one would fail on uneven shards of a 2-D mesh.
        return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    if tensor.placements == param.placements:
        return tensor
    return tensor.redistribute(placements=param.placements)


def is_offloaded(tensor: Tensor) -> bool:
    """Whether this rank's shard is on the CPU and its mesh is not, as under FSDP2's `CPUOffloadPolicy`."""
    return is_distributed(tensor) and tensor.is_cpu and tensor.device_mesh.device_type != "cpu"


def add_up(params: Sequence[Tensor], rows: Tensor | Sequence[Tensor]) -> None:
    """Replace each parameter's local sums in `rows` by the whole tensor's: a collective a mesh dimension.

    Replicated dimensions are left out, or they would count twice. A rank with an empty shard joins in.
    """
    for (group, device), places in _members(params).items():
        is_all = isinstance(rows, Tensor) and len(places) == len(rows)
        views = [rows[:, :SUMS]] if is_all else [rows[place][None, :SUMS] for place in places]  # type: ignore[call-overload]
        local = torch.cat(views)
        total = local if local.device.type == device else local.to(device)  # NCCL takes no offloaded sums
        dist.all_reduce(total, group=group)
        total = total.to(local.device)
        copy_each(views, [total] if is_all else total.split(1))


def _members(params: Sequence[Tensor]) -> "dict[tuple[dist.ProcessGroup, str], list[int]]":
    """For each process group, and its type of device, the places of the parameters that it shards."""
    members: dict[tuple[dist.ProcessGroup, str], list[int]] = {}
    mesh, placements, lists = None, None, []
    for place, param in enumerate(params):
        if not is_distributed(param):
            continue
        if param.device_mesh is not mesh or param.placements != placements:  # finding a group is slow
            mesh, placements = param.device_mesh, param.placements
            lists = [
                members.setdefault((mesh.get_group(dimension), mesh.device_type), [])
                for dimension, placement in enumerate(placements)
                if not placement.is_replicate() and mesh.size(dimension) > 1
            ]
        for each in lists:
            each.append(place)
    return members
