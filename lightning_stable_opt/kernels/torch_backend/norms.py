"""The gradient's norms alone."""

from torch import Tensor

from lightning_stable_opt.kernels.spec import Scalars
from lightning_stable_opt.kernels.torch_backend.values import Values


def own_sum(s: Scalars, values: Values) -> Tensor:
    return values.grad.new_zeros(())
