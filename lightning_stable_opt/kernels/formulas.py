"""The mathematics of a step, for one element. The torch and Numba back ends both run this very code.

torch runs it on tensors. Numba runs it once, while compiling, on `Lanes`, which stand in for tensors and for
the scalars `s`. `Lanes` count as true, so an `if` on a scalar can only spare torch some work.

An update rule has three formulas:

    own_sum(s, x, g)                an element's term. `x` gives the tensors, and `g` is the clipped gradient
    decide(s, squares, own, total)  from a tensor's Σu², own sum and number of elements, in float64
    update(s, x, g, w, *factors)    stores the new state, and returns the change of the weight `w`
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels.algorithms import AdamScalars, LarsScalars, smallest_root
from lightning_stable_opt.kernels.spec import COMPENSATION, Algorithm
from lightning_stable_opt.kernels.values import Values


class Decision(NamedTuple):
    """What an update rule makes of one tensor's sums."""

    factors: tuple[Tensor | float, ...]  # for its `update`
    ratio: Tensor
    clipped: Tensor


class Rule(NamedTuple):
    own_sum: Callable[..., Tensor]
    decide: Callable[..., Decision]
    update: Callable[..., Tensor]


def _where(condition: Tensor | bool, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
    """Under torch, a condition on scalars alone is a bool."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise  # type: ignore[return-value]
    return chosen.where(condition, otherwise)  # type: ignore[union-attr]


def _adam_own_sum(s: AdamScalars, x: Values, g: Tensor) -> Tensor:
    square = g * g
    if s.cross:
        m = s.beta1 * x["exp_avg"] + s.one_minus_beta1 * g
        square = square + s.cross * (m * m)
    return square / (s.beta2 * x["exp_avg_sq"] + s.one_minus_beta2 * square).clamp_min(s.eps_sq)


def _adam_decide(s: AdamScalars, squares: Tensor, own: Tensor, total: float) -> Decision:
    rms = (own / total).sqrt()
    clipped = (rms > 1) & (s.update_clipping > 0)
    scale = (rms.new_full((), 1) / rms).where(clipped, 1)
    return Decision((-s.lr * scale, -s.decay * scale), rms, clipped)


def _adam_update(
    s: AdamScalars, x: Values, g: Tensor, w: Tensor, minus_lr: Tensor, minus_decay: Tensor
) -> Tensor:
    m = s.beta1 * x["exp_avg"] + s.one_minus_beta1 * g
    v = s.beta2 * x["exp_avg_sq"] + s.one_minus_beta2 * (g * g + s.cross * (m * m) if s.cross else g * g)
    x["exp_avg"], x["exp_avg_sq"] = m, v
    root = v.sqrt().clamp_min(abs(m).clamp_max(smallest_root(x.slots["exp_avg_sq"].encoding)))
    if isinstance(w, Tensor):  # the same sum, but a weight of -0 keeps its sign, as under Triton
        return -(-minus_decay * w + -minus_lr * m / (root + s.eps))
    return minus_decay * w + minus_lr * m / (root + s.eps)


def _lars_own_sum(s: LarsScalars, x: Values, g: Tensor) -> Tensor:
    w = x.weight_if(s.adapt > 0)
    return w * w


def _lars_decide(s: LarsScalars, squares: Tensor, own: Tensor, total: float) -> Decision:
    weight_norm, grad_norm = own.sqrt(), squares.sqrt()
    trust = s.trust_coeff * weight_norm / (grad_norm + s.weight_decay * weight_norm + s.eps)
    trust = trust.where((weight_norm > 0) & (grad_norm > 0), 1)
    clips = (s.adapt > 0) & (s.trust_clip > 0)
    capped = (trust >= s.cap) & clips  # compared before dividing, since lr may be 0
    if clips:
        trust = _where(clips, (trust / s.cap).where(~capped, 1), trust)
    factors = trust, _where(s.nesterov > 0, s.momentum, 1), -s.lr
    return Decision(factors, _where(s.adapt > 0, trust, trust.new_full((), math.nan)), capped)


def _lars_update(
    s: LarsScalars, x: Values, g: Tensor, w: Tensor, trust: Tensor, of_buffer: float, minus_lr: float
) -> Tensor:
    direction = trust * (g + s.weight_decay * w)
    if "momentum_buffer" in x.slots:
        buffer = x["momentum_buffer"] = s.take * direction + s.keep * x["momentum_buffer"]
        direction = s.nesterov * direction + of_buffer * buffer if s.nesterov else buffer
    return minus_lr * direction


RULES = {
    "stableadamw": Rule(_adam_own_sum, _adam_decide, _adam_update),
    "lars": Rule(_lars_own_sum, _lars_decide, _lars_update),
}


def pass_over_sum(algorithm: Algorithm, x: Values) -> Tensor:
    """Add the gradient to the sum of gradients, or else write that sum out. Returns the sum."""
    adds = "grad" in algorithm.measured
    total = x["grad"] + x["sum"] if adds else x["sum"]
    if x.weight_dtype is torch.float16:  # the norms must show that it will not fit
        total = (total * math.inf).where(abs(total) > 65504, total)
    x["sum" if adds else "weight"] = total
    return total


def move_weight(x: Values, w: Tensor, change: Tensor, sizes: bool) -> tuple[Tensor, ...]:
    """Add `change` to the weight. With `sizes`, returns the terms of WEIGHT_SQUARES and UPDATE_SQUARES."""
    compensated = COMPENSATION.key in x.slots
    old = x[COMPENSATION.key] if compensated else w
    new = old + change
    # Not `change`, whose square may be a slow subnormal, and whose second use would undo a fusion.
    terms = (x.summed(w * w), x.summed((new - old).square())) if sizes else ()
    if compensated:
        x[COMPENSATION.key] = (w - x.store_nearest_weight(w + new)) + new
    else:
        x["weight"] = new
    return terms
