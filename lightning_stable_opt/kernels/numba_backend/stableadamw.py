"""StableAdamW for one element. `block` says where the arguments come from."""

from lightning_stable_opt.kernels.algorithms import smallest_root
from lightning_stable_opt.kernels.numba_backend.floats import Span
from lightning_stable_opt.kernels.numba_backend.lanes import Decision, Lanes, Numbers


def own_sum(s: Numbers, spans: dict[str, Span], g: Lanes) -> Lanes:
    square = g * g
    if "cross" in s:
        m = s.beta1 * spans["exp_avg"].load() + s.one_minus_beta1 * g
        square = square + s.cross * (m * m)
    return square / (s.beta2 * spans["exp_avg_sq"].load() + s.one_minus_beta2 * square).at_least(s.eps_sq)


def decide(s: Numbers) -> Decision:
    rms = (s.own_sum / s.total.at_least(1)).sqrt()
    clipped = (s.update_clipping > 0) & (rms > 1)
    scale = (rms.like(1) / rms).where(clipped, 1)
    return Decision({"minus_lr": -s.lr * scale, "minus_decay": -s.decay * scale}, rms, clipped)


def update(s: Numbers, spans: dict[str, Span], g: Lanes, w: Lanes) -> Lanes:
    first, second = spans["exp_avg"], spans["exp_avg_sq"]
    m = s.beta1 * first.load() + s.one_minus_beta1 * g
    v = s.beta2 * second.load() + s.one_minus_beta2 * (g * g + s.cross * (m * m) if "cross" in s else g * g)
    first.store(m)
    second.store(v)
    root = v.sqrt().at_least(abs(m).at_most(smallest_root(second.slot.encoding)))
    return s.minus_decay * w + s.minus_lr * m / (root + s.eps)
