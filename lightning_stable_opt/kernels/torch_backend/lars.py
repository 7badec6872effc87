"""LARS."""

import math

import torch
from torch import Tensor

from lightning_stable_opt.kernels.algorithms import LarsScalars
from lightning_stable_opt.kernels.spec import OWN_SUM, USED_SQUARES
from lightning_stable_opt.kernels.torch_backend.pieces import Result, Values


def own_sum(s: LarsScalars, values: Values) -> Tensor:
    return values["weight"].square().sum() if s.adapt else values.grad.new_zeros(())


def update(s: LarsScalars, values: Values, sums: Tensor) -> Result:
    weight_norm, grad_norm = sums[OWN_SUM].sqrt(), sums[USED_SQUARES].sqrt()
    trust = s.trust_coeff * weight_norm / (grad_norm + s.weight_decay * weight_norm + s.eps)
    trust = torch.where((weight_norm > 0) & (grad_norm > 0), trust, 1.0)
    capped = (trust >= s.cap) & (s.adapt and s.trust_clip)  # compared before dividing, since lr may be 0
    if s.adapt and s.trust_clip:
        trust = torch.where(capped, 1.0, trust / s.cap)
    direction = trust.to(values.dtype) * (values.grad + s.weight_decay * values["weight"])
    state = {}
    if "momentum_buffer" in values.slots:
        buffer = state["momentum_buffer"] = s.keep * values["momentum_buffer"] + s.take * direction
        direction = direction + s.momentum * buffer if s.nesterov else buffer
    return Result(-s.lr * direction, state, trust if s.adapt else torch.full_like(trust, math.nan), capped)
