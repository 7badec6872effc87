"""LARS for one element. `block` says where the arguments come from."""

import math

from lightning_stable_opt.kernels.numba_backend.floats import Span
from lightning_stable_opt.kernels.numba_backend.lanes import Decision, Lanes, Numbers


def own_sum(s: Numbers, spans: dict[str, Span], g: Lanes) -> Lanes:
    w = spans["weight"].load_if(s.adapt > 0, cached=spans["grad"])
    return w * w


def decide(s: Numbers) -> Decision:
    weight_norm, grad_norm = s.own_sum.sqrt(), s.used_squares.sqrt()
    trust = s.trust_coeff * weight_norm / (grad_norm + s.weight_decay * weight_norm + s.eps)
    trust = trust.where((weight_norm > 0) & (grad_norm > 0), 1)
    clips = (s.adapt > 0) & (s.trust_clip > 0)
    capped = clips & (trust >= s.cap)
    trust = trust.like(1).where(capped, (trust / s.cap).where(clips, trust))
    factors = {"trust": trust, "of_buffer": s.momentum.where(s.nesterov > 0, 1), "minus_lr": -s.lr}
    return Decision(factors, trust.where(s.adapt > 0, math.nan), capped)


def update(s: Numbers, spans: dict[str, Span], g: Lanes, w: Lanes) -> Lanes:
    direction = s.trust * (g + s.weight_decay * w)
    if "momentum_buffer" in spans:
        buffer = s.take * direction + s.keep * spans["momentum_buffer"].load()
        spans["momentum_buffer"].store(buffer)
        direction = s.nesterov * direction + s.of_buffer * buffer
    return s.minus_lr * direction
