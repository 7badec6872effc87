"""Saved state that another project's optimizer wrote. Each of ours lists the peers that it reads."""

from abc import ABC, abstractmethod

from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.state import State

# How the peers run their steps, or what we keep under another name.
_NOT_OPTIONS = frozenset(
    (
        "foreach",
        "fused",
        "capturable",
        "differentiable",
        "triton",
        "setup",
        "gradient_release",
        "return_norms",
    )
) | frozenset(("step", "beta1", "beta2", "amsgrad", "maximize", "decoupled_weight_decay"))


class Refusal(Exception):
    """Holds a description of the optimizer that wrote the state."""


class Peer(ABC):
    name: str
    equal_mode: tuple[tuple[str, bool], ...] = ()  # the options under which our steps are the peer's

    @abstractmethod
    def wrote(self, group: Group) -> bool:
        """Whether a saved group is this peer's."""

    def options(self, group: Group) -> Group:
        return {key: value for key, value in group.items() if key not in _NOT_OPTIONS}

    @abstractmethod
    def state(self, own: State, group: Group) -> State:
        """A parameter's saved state in our terms."""
