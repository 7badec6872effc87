"""StableAdamW."""

import torch
from torch import Tensor

from lightning_stable_opt.kernels.algorithms import AdamScalars, smallest_root
from lightning_stable_opt.kernels.spec import OWN_SUM
from lightning_stable_opt.kernels.torch_backend.pieces import Result, Values


def own_sum(s: AdamScalars, values: Values) -> Tensor:
    square = _square(s, values)
    return (square / _second_moment(s, values, square).clamp_min(s.eps_sq)).sum()


def update(s: AdamScalars, values: Values, sums: Tensor) -> Result:
    rms = (sums[OWN_SUM] / max(values.item.total, 1)).sqrt()
    clipped = (rms > 1) & s.update_clipping
    scale = torch.where(clipped, 1 / rms, 1.0)
    m = _moment(s, values)
    v = _second_moment(s, values, _square(s, values))
    root = v.sqrt().clamp_min_(m.abs().clamp_max_(smallest_root(values.slots["exp_avg_sq"].encoding)))
    lr, decay = (s.lr * scale).to(values.dtype), (s.decay * scale).to(values.dtype)
    change = -(decay * values["weight"] + lr * m / root.add_(s.eps))
    return Result(change, {"exp_avg": m, "exp_avg_sq": v}, rms, clipped)


def _moment(s: AdamScalars, values: Values) -> Tensor:
    return s.beta1 * values["exp_avg"] + s.one_minus_beta1 * values.grad


def _square(s: AdamScalars, values: Values) -> Tensor:
    square = values.grad.square()
    return square + s.cross * _moment(s, values).square() if s.cross else square


def _second_moment(s: AdamScalars, values: Values, square: Tensor) -> Tensor:
    return s.beta2 * values["exp_avg_sq"] + s.one_minus_beta2 * square
