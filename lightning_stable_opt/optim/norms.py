"""Gradient norms for when no step of ours will report them: another optimizer, or ahead of a clip."""

from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import Tensor

from lightning_stable_opt.kernels.algorithms import NORMS
from lightning_stable_opt.kernels.selection import LIGHT
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.plan import Planner, Settings, Work
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.torch_private import local_shard

_planner = Planner(lambda *_: ((), False))
_settings = cache(partial(Settings, NORMS, {}))  # by back end
_NO_STATE = {"step": 0}


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """What `clip_grad_norm_` multiplies by."""
    return (limit / (norm + 1e-6)).clamp(max=1.0)


def measure_gradients(params: Iterable[Tensor], backend: str = LIGHT) -> Report:
    """Run the measure pass over whichever of `params` have a gradient."""
    grads = {param: param.grad for param in params if param.grad is not None}
    return measure(list(grads), list(grads.values()), backend)


def measure(
    params: list[Tensor], grads: list[Tensor], backend: str = LIGHT, clipping: Clipping | None = None
) -> Report:
    fit = (type(grad) is Tensor and grad.layout is torch.strided and not grad.is_complex() for grad in grads)
    if not all(fit):
        with torch.no_grad():
            grads = list(map(_as_dense_reals, grads, params))
    states, settings = [_NO_STATE] * len(params), [_settings(backend)] * len(params)
    work = Work(params, grads, grads, states, settings, [0] * len(params), clipping=clipping)
    return Report.join(_planner.measure(work))


def _as_dense_reals(grad: Tensor, param: Tensor) -> Tensor:
    """A local tensor with the same norms as this rank's share of `grad`."""
    if grad.layout is not torch.strided:
        grad = grad.to_sparse().coalesce().values()
    grad = local_shard(shards.placed_like(grad, param))
    return grad.abs() if grad.is_complex() else grad
