"""The parts of a step that all update rules share, for one element. Every back end runs this very code.

torch runs it on tensors. Numba and Triton run it once, while compiling, on `Traced` numbers. The same goes
for an `Algorithm`'s own formulas.
"""

import math

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import COMPENSATION, Algorithm, Clipping, Scalars
from lightning_stable_opt.kernels.values import Values


def clip(clipping: Clipping, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The unscaled gradient, before and after clipping. The second is yet to be rounded."""
    grad = grad * clipping.unscale
    used, dropped = (grad * clipping.factor).clamp(-clipping.limit, clipping.limit), clipping.factor < 0
    return grad, used if dropped is False else used.masked_fill(dropped, 0)  # type: ignore[call-overload]


def decide(
    algorithm: Algorithm, s: Scalars, squares: Tensor, own: Tensor, total: float
) -> tuple[Tensor, ...]:
    """The two factors of the algorithm's `update`, then RATIO, CLIPPED and SKIPPED."""
    *numbers, clipped = algorithm.decide(s, squares, own, total)
    skipped = ~(squares + own).isfinite() & (s.skip_nonfinite > 0)  # type: ignore[attr-defined]
    return *numbers, clipped & ~skipped, skipped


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
