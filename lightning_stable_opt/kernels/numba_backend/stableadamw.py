"""StableAdamW for one element. `block` says where the arguments come from."""

from lightning_stable_opt.kernels.algorithms.stableadamw import smallest_root
from lightning_stable_opt.kernels.numba_backend.floats import Span
from lightning_stable_opt.kernels.numba_backend.lanes import Decision, Lanes


def own_sum(
    g: Lanes,
    exp_avg: Span,
    exp_avg_sq: Span,
    beta1: Lanes,
    one_minus_beta1: Lanes,
    beta2: Lanes,
    one_minus_beta2: Lanes,
    eps_sq: Lanes,
    cross: Lanes | None,
) -> Lanes:
    square = g * g
    if cross is not None:
        m = beta1 * exp_avg.load() + one_minus_beta1 * g
        square = square + cross * (m * m)
    return square / (beta2 * exp_avg_sq.load() + one_minus_beta2 * square).at_least(eps_sq)


def decide(own_sum: Lanes, total: Lanes, lr: Lanes, decay: Lanes, update_clipping: Lanes) -> Decision:
    rms = (own_sum / total.at_least(1)).sqrt()
    clipped = (update_clipping > 0) & (rms > 1)
    scale = (rms.like(1) / rms).where(clipped, 1)
    return Decision({"minus_lr": -lr * scale, "minus_decay": -decay * scale}, rms, clipped)


def update(
    g: Lanes,
    w: Lanes,
    exp_avg: Span,
    exp_avg_sq: Span,
    beta1: Lanes,
    one_minus_beta1: Lanes,
    beta2: Lanes,
    one_minus_beta2: Lanes,
    eps: Lanes,
    minus_lr: Lanes,
    minus_decay: Lanes,
    cross: Lanes | None,
) -> Lanes:
    m = beta1 * exp_avg.load() + one_minus_beta1 * g
    v = beta2 * exp_avg_sq.load() + one_minus_beta2 * (g * g if cross is None else g * g + cross * (m * m))
    exp_avg.store(m)
    exp_avg_sq.store(v)
    root = v.sqrt().at_least(abs(m).at_most(smallest_root(exp_avg_sq.slot.encoding)))
    return minus_decay * w + minus_lr * m / (root + eps)
