"""`kernels.formulas` in Triton's language, with the same operations in the same order.

`s` is the record of scalars, and `m` and `v` are the slots that a rule has. `decide` returns the factor that
`update` gets, the ratio, and whether it clipped. `update` returns the weight's change, `m` and `v`.
"""

import triton
import triton.language as tl

from lightning_stable_opt.kernels.triton_backend.table import scalar


@triton.jit
def _moments(s: tl.tensor, KIND: tl.constexpr, g: tl.tensor, m: tl.tensor, v: tl.tensor) -> tuple:
    """Return the new moments, and the square that the second has taken in."""
    m = scalar(s, KIND, "beta1") * m + scalar(s, KIND, "one_minus_beta1") * g
    square = g * g
    if getattr(KIND, "cross", None) is not None:
        square += scalar(s, KIND, "cross") * (m * m)
    return m, scalar(s, KIND, "beta2") * v + scalar(s, KIND, "one_minus_beta2") * square, square


@triton.jit
def _adam_own_sum(
    s: tl.tensor, KIND: tl.constexpr, g: tl.tensor, w: tl.tensor, m: tl.tensor, v: tl.tensor
) -> tl.tensor:
    m, v, square = _moments(s, KIND, g, m, v)
    eps_sq = scalar(s, KIND, "eps_sq")
    # `/` is approximate on CUDA. The first step's terms must be exactly 1, or it would count as clipped.
    return tl.div_rn(square, tl.where(v < eps_sq, eps_sq, v))


@triton.jit
def _adam_decide(
    s: tl.tensor, KIND: tl.constexpr, squares: tl.tensor, own: tl.tensor, total: tl.tensor
) -> tuple:
    rms = tl.sqrt_rn(tl.div_rn(own, total))
    clipped = (rms > 1) & (scalar(s, KIND, "update_clipping") != 0)
    return tl.where(clipped, tl.div_rn(1.0, rms), 1.0), rms, clipped


@triton.jit
def _adam_update(
    s: tl.tensor, KIND: tl.constexpr, g: tl.tensor, w: tl.tensor, m: tl.tensor, v: tl.tensor, scale: tl.tensor
) -> tuple:
    m, v, _ = _moments(s, KIND, g, m, v)
    # 2⁻⁶³ is `smallest_root` for float32 and bfloat16 alike.
    root, floor = tl.sqrt_rn(v), tl.minimum(tl.abs(m), 2.0**-63)
    denominator = tl.where(root < floor, floor, root) + scalar(s, KIND, "eps")
    lr, decay = scalar(s, KIND, "lr") * scale, scalar(s, KIND, "decay") * scale
    return -1.0 * (decay * w + tl.div_rn(lr * m, denominator)), m, v


@triton.jit
def _lars_own_sum(
    s: tl.tensor, KIND: tl.constexpr, g: tl.tensor, w: tl.tensor, m: tl.tensor, v: tl.tensor
) -> tl.tensor:
    return tl.where(scalar(s, KIND, "adapt") != 0, w * w, 0.0)


@triton.jit
def _lars_decide(
    s: tl.tensor, KIND: tl.constexpr, squares: tl.tensor, own: tl.tensor, total: tl.tensor
) -> tuple:
    cap, adapt = scalar(s, KIND, "cap"), scalar(s, KIND, "adapt") != 0
    weight_norm, grad_norm = tl.sqrt_rn(own), tl.sqrt_rn(squares)
    denominator = grad_norm + scalar(s, KIND, "weight_decay") * weight_norm + scalar(s, KIND, "eps")
    trust = tl.div_rn(scalar(s, KIND, "trust_coeff") * weight_norm, denominator)
    trust = tl.where((weight_norm > 0) & (grad_norm > 0), trust, 1.0)
    clips = adapt & (scalar(s, KIND, "trust_clip") != 0)
    capped = clips & (trust >= cap)
    trust = tl.where(capped, 1.0, tl.where(clips, tl.div_rn(trust, cap), trust))
    return trust, tl.where(adapt, trust, float("nan")), capped


@triton.jit
def _lars_update(
    s: tl.tensor, KIND: tl.constexpr, g: tl.tensor, w: tl.tensor, m: tl.tensor, v: tl.tensor, trust: tl.tensor
) -> tuple:
    direction = trust * (g + scalar(s, KIND, "weight_decay") * w)
    if getattr(KIND, "m", None) is not None:
        m = scalar(s, KIND, "keep") * m + scalar(s, KIND, "take") * direction
        ahead = direction + scalar(s, KIND, "momentum") * m
        direction = tl.where(scalar(s, KIND, "nesterov") != 0, ahead, m)
    return -scalar(s, KIND, "lr") * direction, m, v


RULES = {
    "stableadamw": {"own_sum": _adam_own_sum, "decide": _adam_decide, "update": _adam_update},
    "lars": {"own_sum": _lars_own_sum, "decide": _lars_decide, "update": _lars_update},
}
