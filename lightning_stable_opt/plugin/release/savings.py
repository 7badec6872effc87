"""How much memory release saves, and the settings under which it is exact but saves none."""

from typing import NamedTuple

import torch

from lightning_stable_opt.backward.collectors import gradient_bytes
from lightning_stable_opt.optim import shards
from lightning_stable_opt.plugin.release.situation import Situation
from lightning_stable_opt.torch_private import fsdp_units

_SMALL = 16 * 2**20  # bytes of gradients that any run has room for
_MOST = 0.75  # where this share of the gradients arrives at once, the saving counts as lost


class Estimate(NamedTuple):
    total: int
    at_once: int  # gradient bytes that are alive together under release
    obstacles: tuple[str, ...]  # why nothing is saved, each with its remedy


def estimate(situation: Situation, bucket_bytes: int | None) -> Estimate:
    """`bucket_bytes` is None unless gradients are averaged in buckets."""
    sizes = list(map(gradient_bytes, situation.trainable))
    total, burst = sum(sizes), situation.graph.burst_bytes if situation.graph else 0
    units = [
        sum(gradient_bytes(param) for param in unit if param.requires_grad)
        for unit in fsdp_units(situation.trainer.lightning_module)
    ]
    or_cut = "" if bucket_bytes is None else ", or lower DDPStrategy's bucket_cap_mb"
    obstacles = {
        "with gradient accumulation, gradients must persist between micro-batches. Set "
        f"accumulate_grad_batches=1. {situation.inexact_remedy}": (
            situation.accumulates and not situation.frees_micro_batches
        ),
        "torch.compile of the whole model delivers all gradients at once. "
        f"Compile each block instead{or_cut}.": burst > _MOST * total,
        "HSDP holds gradients until backward ends. Use FSDP2 on a 1-D mesh.": (
            units and any(map(_is_hybrid, situation.params))
        ),
        "fully_shard on the root alone delivers all gradients at once. Apply it to each block as well.": (
            units and max(units) > _MOST * total
        ),
    }
    if any(obstacles.values()):
        return Estimate(total, total, tuple(text for text, applies in obstacles.items() if applies))
    at_once = max([0, *sizes, *units, burst])
    if bucket_bytes is not None:
        at_once = 3 * max(at_once, bucket_bytes)  # the largest bucket's size twice in flight, and one filling
    at_once += sum(gradient_bytes(param) for param in situation.trainable if id(param) in situation.held)
    return Estimate(total, min(at_once, total), ())


def may_hold_gradients(situation: Situation) -> bool:
    """Whether a step can keep all its gradients without raising the run's peak of memory."""
    return (
        sum(map(gradient_bytes, situation.trainable)) <= _SMALL
        or (situation.accumulates and not situation.frees_micro_batches)
        or situation.findings.had_all_gradients
        or situation.stepper.state_to_come() >= 1
    )


def _is_hybrid(param: torch.Tensor) -> bool:
    return (
        shards.is_distributed(param)
        and param.device_mesh.ndim > 1
        and param.placements[0].is_replicate()
        and param.device_mesh.size(0) > 1
    )
