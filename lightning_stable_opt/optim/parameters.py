"""An optimizer's parameters, and the names under which users see them."""

import inspect
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.torch_private import OPTIMIZER_PROXIES, WRAPPER_NAMES, forwards_its_hooks


def parameters_in(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a proxy of Lightning's or Fabric's."""
    is_proxy = any(base.__name__ in OPTIMIZER_PROXIES for base in type(optimizer).__mro__)
    return optimizer.optimizer if is_proxy else optimizer  # type: ignore[attr-defined]


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that does the work for a wrapper which forwards all attributes to it, as an EMA's may."""
    if forwards_its_hooks(optimizer):
        for value in vars(optimizer).values():
            if isinstance(value, Optimizer) and value.param_groups is optimizer.param_groups:
                return innermost(value)
    return optimizer


def parts_of(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Those that do the work, also inside a wrapper or a `Combined`."""
    return [
        part for each in map(innermost, optimizers) for part in vars(each).get("parts", {0: each}).values()
    ]


def needs_closure(optimizer: Optimizer) -> bool:
    """Such an optimizer runs the model again in its step."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def plain_name(name: str) -> str:
    """A parameter's name as it would be without wrappers, so that adding one renames nothing."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


class Names:
    """What messages call each parameter."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self.followers: list[Names] = []  # which learn every name that this does

    def add(self, named: Iterable[tuple[str, Tensor]]) -> None:
        names = {id(param): plain_name(name) for name, param in named}
        for each in (self, *self.followers):
            each._names.update(names)

    def of(self, param: Tensor) -> str:
        """Empty for a parameter without a name."""
        return self._names.get(id(param), "")

    def describe(self, param: Tensor) -> str:
        name = self.of(param)
        return f"parameter {name!r}" if name else f"the parameter of shape {tuple(param.shape)}"
