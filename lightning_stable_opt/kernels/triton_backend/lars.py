"""LARS's two passes, with the operations of the torch back end in the same order."""

import triton
import triton.language as tl

from lightning_stable_opt.kernels.triton_backend import block, floats
from lightning_stable_opt.kernels.triton_backend.table import BLOCK, address_of, locate, scalar


@triton.jit(do_not_specialize=["items"])
def measure(table: tl.tensor, items: tl.tensor, partials: tl.tensor, KIND: tl.constexpr) -> None:
    _, row, record, start, count = locate(table, items)
    adapt, grad = scalar(record, KIND, "adapt") != 0, address_of(row, KIND, "grad")
    # Where Σw² is not wanted, a second load of the gradient stands in for the weight's and hits the cache.
    weight = tl.where(adapt, address_of(row, KIND, "weight"), grad)
    index, inside = block.elements(row, start, count, KIND)
    if block.is_wide(grad | weight, row, start, count, KIND):
        g = block.load(row, KIND, "grad", start + tl.arange(0, BLOCK), None)
        w = floats.decode(weight, start + tl.arange(0, BLOCK), None, getattr(KIND, "dtype"))
    else:
        g = block.load(row, KIND, "grad", index, inside)
        w = floats.decode(weight, index, inside, getattr(KIND, "dtype"))
    g, u = block.clip(g, record, KIND)
    block.write_block_sums(partials, g, u, tl.where(adapt, w * w, 0.0), inside)


@triton.jit(do_not_specialize=["items", "stats"])
def apply(table: tl.tensor, items: tl.tensor, stats: tl.tensor, KIND: tl.constexpr) -> None:
    item, row, record, start, count = locate(table, items)
    cap, adapt = scalar(record, KIND, "cap"), scalar(record, KIND, "adapt") != 0
    used_squares, weight_squares, finite = block.read_sums(stats, item)
    weight_norm, grad_norm = tl.sqrt_rn(weight_squares), tl.sqrt_rn(used_squares)
    denominator = grad_norm + scalar(record, KIND, "weight_decay") * weight_norm + scalar(record, KIND, "eps")
    trust = tl.div_rn(scalar(record, KIND, "trust_coeff") * weight_norm, denominator)
    trust = tl.where((weight_norm > 0) & (grad_norm > 0), trust, 1.0)
    clips = adapt & (scalar(record, KIND, "trust_clip") != 0)
    capped = clips & (trust >= cap)
    trust = tl.where(capped, 1.0, tl.where(clips, tl.div_rn(trust, cap), trust))
    go = finite | (scalar(record, KIND, "skip_nonfinite") == 0)
    if start == 0:
        block.report(stats, item, tl.where(adapt, trust, float("nan")), capped, go)
    if go:
        block.update_block(_update, row, record, start, count, trust, KIND)


@triton.jit
def _update(
    row: tl.tensor, record: tl.tensor, index: tl.tensor, mask: tl.tensor, trust: tl.tensor, KIND: tl.constexpr
) -> None:
    # All loads come first, so that they are in flight together: the compiler moves none past a store.
    g = block.load(row, KIND, "grad", index, mask)
    w = block.load(row, KIND, "weight", index, mask)
    if getattr(KIND, "momentum_buffer", None) is not None:
        buffer = block.load(row, KIND, "momentum_buffer", index, mask)
    lost = block.load_compensation(row, KIND, index, mask)

    _, u = block.clip(g, record, KIND)
    direction = trust * (u + scalar(record, KIND, "weight_decay") * w)
    if getattr(KIND, "momentum_buffer", None) is not None:
        buffer = scalar(record, KIND, "keep") * buffer + scalar(record, KIND, "take") * direction
        ahead = direction + scalar(record, KIND, "momentum") * buffer
        direction = tl.where(scalar(record, KIND, "nesterov") != 0, ahead, buffer)
        block.store(row, KIND, "momentum_buffer", index, mask, buffer)
    block.move_weight(row, KIND, index, mask, w, -scalar(record, KIND, "lr") * direction, lost)
