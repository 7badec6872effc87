"""The gradient's norms alone."""

from lightning_stable_opt.kernels.numba_backend.lanes import Lanes


def own_sum(g: Lanes) -> Lanes:
    return g.like(0)
