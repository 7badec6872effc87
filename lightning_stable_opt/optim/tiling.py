"""Which tensors get 8-bit state, and how each is cut into the blocks that share a scale.

No block crosses the edge of a shard, so the scales are sharded as the weight is, and can be resharded.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels.layout import memory_order
from lightning_stable_opt.kernels.spec import SCALED
from lightning_stable_opt.optim import shards
from lightning_stable_opt.torch_private import local_shard

KEY = "blocks"  # in a tensor's state, where it is a plain tuple
SMALLEST = 4096  # elements; biases and norms are sensitive, and hold too little memory to matter
SHORTEST_ROW = 40  # of a sharded tensor; from here two scales add at most 0.1 bytes an element


class Tiling(NamedTuple):
    """The whole tensor, with its dimensions in `order`, is read as rows of `width` elements.

    Each row is cut every `part` elements into `parts` parts, and each part into blocks.
    """

    width: int
    part: int
    parts: int
    order: tuple[int, ...]

    @property
    def blocks_in_part(self) -> int:
        return math.ceil(self.part / SCALED)

    def scale_shape(self, elements: int) -> tuple[int, int]:
        return elements // self.width, self.parts * self.blocks_in_part


def choose(param: Tensor) -> Tiling | None:
    """None for a tensor that keeps full state."""
    elements, order = param.numel(), memory_order(param)
    if elements < SMALLEST:
        return None
    width = elements // param.shape[order[0]]
    if not shards.is_distributed(param):
        # One long row has no ragged blocks. Rows of whole blocks come to the same, and suit shards too.
        width = elements if width % SCALED else width
        return Tiling(width, width, 1, order)
    cuts = [(getattr(placement, "dim", 0), at) for at, placement in enumerate(param.placements)]
    across = [(dimension, param.device_mesh.size(at)) for dimension, at in cuts if dimension != 0]
    if width < SHORTEST_ROW or not param.is_contiguous() or [each for each, _ in across] not in ([], [1]):
        return None
    parts = across[0][1] if across else 1
    part = math.ceil(param.shape[1] / parts) * (width // param.shape[1])
    if part % SCALED == 0 and part * parts == width:
        part, parts = width, 1
    return Tiling(width, part, parts, order)


def read(saved: object, param: Tensor) -> Tiling | None:
    """None unless `saved` describes a tensor of this shape."""
    match saved:
        case [int(width), int(part), int(parts), [*order]] if min(width, part, parts) > 0:
            fits = param.numel() % width == 0 and part * parts >= width
            dimensions = tuple(at for at in order if isinstance(at, int))
            if fits and sorted(dimensions) == list(range(param.ndim)):
                return Tiling(width, part, parts, dimensions)
    return None


def empty_scales(tiling: Tiling, param: Tensor, dtype: torch.dtype) -> Tensor:
    shape = tiling.scale_shape(param.numel())
    if not shards.is_distributed(param):
        return torch.empty(shape, dtype=dtype, device=param.device)
    from torch.distributed.tensor import DTensor

    mesh, local = param.device_mesh, local_shard(param)
    parts = math.prod(mesh.size(at) for at, each in enumerate(param.placements) if getattr(each, "dim", 0))
    own = torch.empty(len(local), shape[1] // parts, dtype=dtype, device=local.device)
    scales = DTensor.from_local(own, mesh, param.placements, shape=torch.Size(shape), stride=(shape[1], 1))
    # `from_local` has moved them to the mesh's device, and an offloaded shard is on the CPU.
    return scales.to(local.device)
