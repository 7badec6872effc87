"""Which parameters a tensor's memory belongs to, and which parameters autograd cannot tell apart."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_stable_opt import torch_private
from lightning_stable_opt.kernels.layout import span_of


class Extents:
    """The stretch of memory that each parameter lies in."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        found = [(*extent, param) for param in params if (extent := _extent(param))]
        self._extents = sorted(found, key=lambda each: each[:2])
        self._starts = [start for start, _, _ in self._extents]

    def overlap(self) -> bool:
        return any(start < end for (_, end, _), (start, _, _) in pairwise(self._extents))

    def touched_by(self, tensor: object) -> list[Tensor]:
        if not isinstance(tensor, Tensor) or (extent := _extent(tensor)) is None:
            return []
        touched, at = [], bisect_left(self._starts, extent[1])
        while at and self._extents[at - 1][1] > extent[0]:
            at -= 1
            touched.append(self._extents[at][2])
        return touched


def _extent(tensor: Tensor) -> tuple[int, int] | None:
    if is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if not (torch_private.has_own_memory(tensor) and tensor.numel()):
        return None
    start = tensor.data_ptr()
    if not (tensor.is_cpu or tensor.is_cuda):
        # On MPS a storage's pointer is a small handle, so each storage is given a range of its own.
        offset = int(tensor.storage_offset()) * tensor.element_size()
        start = (tensor.untyped_storage().data_ptr() << 64) + offset
    return start, start + span_of(tensor) * tensor.element_size()


def sharing_a_version(model: torch.nn.Module) -> set[int]:
    """The ids of tensors that were cut from one, so that a write to any counts as a write to all."""
    members = *model.parameters(), *model.buffers()
    tensors = [each for each in members if not (is_lazy(each) or each.is_inference())]
    before = list(map(torch_private.version_of, tensors))
    with torch_private.versions_kept(tensors):
        torch.autograd.graph.increment_version(tensors)
        after = list(map(torch_private.version_of, tensors))
    return {id(each) for each, old, new in zip(tensors, before, after, strict=True) if new > old + 1}
