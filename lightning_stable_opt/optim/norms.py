"""Gradient norms for when no step of ours will report them: another optimizer, or ahead of a clip."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_stable_opt.kernels.algorithms.norms import NORMS
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.parameters import Names
from lightning_stable_opt.optim.plan import Planner, Settings, Work
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.torch_private import local_shard

_planner = Planner(lambda *_: ((), False))


def measure_gradients(params: Iterable[Tensor], backend: str = "auto") -> Report:
    """Run the measure pass over whichever of `params` have a gradient."""
    grads = {param: param.grad for param in params if param.grad is not None}
    return measure(list(grads), list(grads.values()), backend)


@torch.no_grad()
def measure(
    params: list[Tensor], grads: list[Tensor], backend: str = "auto", clipping: Clipping | None = None
) -> Report:
    grads = list(map(_as_dense_reals, grads, params))
    count, settings = len(params), Settings(NORMS, {"state_dtype": None, "kahan_sum": False}, backend)
    work = Work(params, grads, grads, [{"step": 0}] * count, [settings] * count, [0] * count)
    return Report.join(_planner.measure(work, clipping, Names()))


def _as_dense_reals(grad: Tensor, param: Tensor) -> Tensor:
    """A local tensor with the same norms as this rank's share of `grad`."""
    if grad.layout is not torch.strided:
        grad = grad.to_sparse().coalesce().values()
    grad = local_shard(shards.placed_like(grad, param))
    return grad.abs() if grad.is_complex() else grad
