"""LARS for one element. `block` says where the arguments come from."""

import math

from lightning_stable_opt.kernels.numba_backend.floats import Span
from lightning_stable_opt.kernels.numba_backend.lanes import Decision, Lanes


def own_sum(weight: Span, grad: Span, adapt: Lanes) -> Lanes:
    w = weight.load_if(adapt > 0, cached=grad)
    return w * w


def decide(
    own_sum: Lanes,
    used_squares: Lanes,
    lr: Lanes,
    weight_decay: Lanes,
    momentum: Lanes,
    trust_coeff: Lanes,
    eps: Lanes,
    nesterov: Lanes,
    adapt: Lanes,
    trust_clip: Lanes,
    cap: Lanes,
) -> Decision:
    weight_norm, grad_norm = own_sum.sqrt(), used_squares.sqrt()
    trust = trust_coeff * weight_norm / (grad_norm + weight_decay * weight_norm + eps)
    trust = trust.where((weight_norm > 0) & (grad_norm > 0), 1)
    clips = (adapt > 0) & (trust_clip > 0)
    capped = clips & (trust >= cap)
    trust = trust.like(1).where(capped, (trust / cap).where(clips, trust))
    factors = {"trust": trust, "of_buffer": momentum.where(nesterov > 0, 1), "minus_lr": -lr}
    return Decision(factors, trust.where(adapt > 0, math.nan), capped)


def update(
    g: Lanes,
    w: Lanes,
    momentum_buffer: Span | None,
    weight_decay: Lanes,
    keep: Lanes,
    take: Lanes,
    nesterov: Lanes,
    trust: Lanes,
    of_buffer: Lanes,
    minus_lr: Lanes,
) -> Lanes:
    direction = trust * (g + weight_decay * w)
    if momentum_buffer is not None:
        buffer = take * direction + keep * momentum_buffer.load()
        momentum_buffer.store(buffer)
        direction = nesterov * direction + of_buffer * buffer
    return minus_lr * direction
