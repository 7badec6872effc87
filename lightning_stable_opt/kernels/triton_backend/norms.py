"""The gradient's norms alone."""

import triton
import triton.language as tl

from lightning_stable_opt.kernels.triton_backend import block, sums
from lightning_stable_opt.kernels.triton_backend.table import BLOCK, address_of, locate

MEASURED = ("grad",)


@triton.jit(do_not_specialize=["items"])
def measure(table: tl.tensor, items: tl.tensor, partials: tl.tensor, KIND: tl.constexpr) -> None:
    _, row, record, start, count = locate(table, items)
    index, inside = block.elements(row, start, count, KIND)
    if block.is_wide(address_of(row, KIND, "grad"), row, start, count, KIND):
        g = block.load(row, KIND, "grad", start + tl.arange(0, BLOCK), None)
    else:
        g = block.load(row, KIND, "grad", index, inside)
    g, u = block.clip(g, record, KIND)
    sums.write_block_sums(partials, g, u, tl.zeros_like(g), inside)
