"""StableAdamW's two passes, with the operations of the torch back end in the same order."""

import triton
import triton.language as tl

from lightning_stable_opt.kernels.triton_backend import block
from lightning_stable_opt.kernels.triton_backend.table import BLOCK, address_of, locate, scalar


@triton.jit(do_not_specialize=["items"])
def measure(table: tl.tensor, items: tl.tensor, partials: tl.tensor, KIND: tl.constexpr) -> None:
    _, row, record, start, count = locate(table, items)
    index, inside = block.elements(row, start, count, KIND)
    addresses = address_of(row, KIND, "grad") | address_of(row, KIND, "exp_avg_sq")
    if getattr(KIND, "cross", None) is not None:
        addresses |= address_of(row, KIND, "exp_avg")
    if block.is_wide(addresses, row, start, count, KIND):
        g = block.load(row, KIND, "grad", start + tl.arange(0, BLOCK), None)
        v = block.load(row, KIND, "exp_avg_sq", start + tl.arange(0, BLOCK), None)
        if getattr(KIND, "cross", None) is not None:
            m = block.load(row, KIND, "exp_avg", start + tl.arange(0, BLOCK), None)
    else:
        g = block.load(row, KIND, "grad", index, inside)
        v = block.load(row, KIND, "exp_avg_sq", index, inside)
        if getattr(KIND, "cross", None) is not None:
            m = block.load(row, KIND, "exp_avg", index, inside)
    g, u = block.clip(g, record, KIND)
    square, eps_sq = u * u, scalar(record, KIND, "eps_sq")
    if getattr(KIND, "cross", None) is not None:
        m = scalar(record, KIND, "beta1") * m + scalar(record, KIND, "one_minus_beta1") * u
        square += scalar(record, KIND, "cross") * (m * m)
    v = scalar(record, KIND, "beta2") * v + scalar(record, KIND, "one_minus_beta2") * square
    # `/` is approximate on CUDA. The first step's terms must be exactly 1, or it would count as clipped.
    block.write_block_sums(partials, g, u, tl.div_rn(square, tl.where(v < eps_sq, eps_sq, v)), inside)


@triton.jit(do_not_specialize=["items", "stats"])
def apply(table: tl.tensor, items: tl.tensor, stats: tl.tensor, KIND: tl.constexpr) -> None:
    item, row, record, start, count = locate(table, items)
    _, own_sum, finite = block.read_sums(stats, item)
    total = tl.load(row + 2)
    rms = tl.sqrt_rn(tl.div_rn(own_sum, tl.maximum(total, 1).to(tl.float32)))
    clipped = (rms > 1) & (scalar(record, KIND, "update_clipping") != 0)
    go = finite | (scalar(record, KIND, "skip_nonfinite") == 0)
    if start == 0:
        block.report(stats, item, rms, clipped, go)
    if go:
        block.update_block(
            _update, row, record, start, count, tl.where(clipped, tl.div_rn(1.0, rms), 1.0), KIND
        )


@triton.jit
def _update(
    row: tl.tensor, record: tl.tensor, index: tl.tensor, mask: tl.tensor, scale: tl.tensor, KIND: tl.constexpr
) -> None:
    # All loads come first, so that they are in flight together: the compiler moves none past a store.
    g = block.load(row, KIND, "grad", index, mask)
    m = block.load(row, KIND, "exp_avg", index, mask)
    v = block.load(row, KIND, "exp_avg_sq", index, mask)
    w = block.load(row, KIND, "weight", index, mask)
    lost = block.load_compensation(row, KIND, index, mask)

    _, u = block.clip(g, record, KIND)
    m = scalar(record, KIND, "beta1") * m + scalar(record, KIND, "one_minus_beta1") * u
    square = u * u
    if getattr(KIND, "cross", None) is not None:
        square += scalar(record, KIND, "cross") * (m * m)
    v = scalar(record, KIND, "beta2") * v + scalar(record, KIND, "one_minus_beta2") * square
    # 2⁻⁶³ is `smallest_root` for float32 and bfloat16 alike.
    root, floor = tl.sqrt_rn(v), tl.minimum(tl.abs(m), 2.0**-63)
    denominator = tl.where(root < floor, floor, root) + scalar(record, KIND, "eps")
    lr, decay = scalar(record, KIND, "lr") * scale, scalar(record, KIND, "decay") * scale
    change = -1.0 * (decay * w + tl.div_rn(lr * m, denominator))

    block.store_pair(row, KIND, "exp_avg", index, mask, m, v)
    block.move_weight(row, KIND, index, mask, w, change, lost)
