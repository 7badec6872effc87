"""An optimizer's parameters, and the names under which users see them."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.torch_private import WRAPPER_NAMES


def parameters_in(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def plain_name(name: str) -> str:
    """A parameter's name as it would be without wrappers, so that adding one renames nothing."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


class Names:
    """What messages call each parameter."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def add(self, named: Iterable[tuple[str, Tensor]]) -> None:
        self._names.update((id(param), plain_name(name)) for name, param in named)

    def describe(self, param: Tensor) -> str:
        name = self._names.get(id(param))
        return f"parameter {name!r}" if name else f"the parameter of shape {tuple(param.shape)}"
