"""How much memory release saves, and the settings under which it is exact but saves none."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lightning_stable_opt.backward import ddp
from lightning_stable_opt.backward.collectors import gradient_bytes
from lightning_stable_opt.optim import shards
from lightning_stable_opt.plugin.release.deferral import Situation

_MOST = 0.75  # where this share of the gradients arrives at once, the saving counts as lost


class Estimate(NamedTuple):
    total: int
    at_once: int  # gradient bytes that are alive together under release
    obstacle: str | None  # why nothing is saved, and the remedy


def estimate(situation: Situation, replicated: bool) -> Estimate:
    sizes = list(map(gradient_bytes, situation.trainable))
    total = sum(sizes)
    if situation.accumulates and not situation.accumulates_in_moments:
        return Estimate(
            total,
            total,
            "with gradient accumulation, gradients must persist between micro-batches. Set "
            "accumulate_grad_batches=1, or accept an approximation with optimizer_accumulation=True.",
        )
    if situation.graph is not None and situation.graph.burst_bytes > _MOST * total:
        return Estimate(
            total,
            total,
            "torch.compile of the whole model delivers all gradients at once. Compile each block instead.",
        )
    units = list(_fsdp_units(situation.trainer.lightning_module))
    if units and any(map(_is_hybrid, situation.params)):
        return Estimate(total, total, "HSDP holds gradients until backward ends. Use FSDP2 on a 1-D mesh.")
    if units and max(units) > _MOST * total:
        return Estimate(
            total,
            total,
            "fully_shard on the root alone delivers all gradients at once. Apply it to each block as well.",
        )
    at_once = max([0, *sizes, *units, situation.graph.burst_bytes if situation.graph else 0])
    if replicated:
        at_once = 3 * max(at_once, ddp.BUCKET_BYTES)  # two buckets in flight, and one filling
    return Estimate(total, min(at_once, total), None)


def _fsdp_units(model: torch.nn.Module) -> Iterator[int]:
    """The gradient bytes of each module that FSDP2 reduces as one."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    claimed: set[int] = set()
    for module in reversed(list(model.modules())) if fsdp else ():  # children before their parents
        if isinstance(module, getattr(fsdp, "FSDPModule", ())):
            own = [param for param in module.parameters() if id(param) not in claimed and param.requires_grad]
            claimed.update(map(id, own))
            yield sum(map(gradient_bytes, own))


def _is_hybrid(param: torch.Tensor) -> bool:
    return (
        shards.is_distributed(param)
        and param.device_mesh.ndim > 1
        and param.placements[0].is_replicate()
        and param.device_mesh.size(0) > 1
    )
