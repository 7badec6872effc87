"""What our optimizers share: groups, the ways to step, and saving and loading."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels import selection
from lightning_stable_opt.kernels.spec import Algorithm
from lightning_stable_opt.optim import checkpoint, checks, shards
from lightning_stable_opt.optim.checkpoint import Peer
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.fused import FusedStepper
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.state import State
from lightning_stable_opt.torch_private import tensors_in

SETTINGS = ("backend", "return_norms", "gradient_release")  # of a run, so not of a group or a checkpoint
_Loss = TypeVar("_Loss")


class FusedOptimizer(Optimizer):
    """A subclass names its algorithm, checks for its options, and the peers whose saved state it reads."""

    _ALGORITHM: ClassVar[Algorithm]
    _CHECKS: ClassVar[checks.Checks]
    _PEERS: ClassVar[tuple[Peer, ...]] = ()

    def __init__(self, arguments: Group) -> None:
        """`arguments` are the subclass's, by name. Those that it has checks for become the defaults."""
        self.backend = backend = arguments["backend"]
        if backend not in selection.NAMES:
            raise ValueError(f"backend must be one of {', '.join(selection.NAMES)}, got {backend!r}")
        self.return_norms = checks.flag("return_norms", arguments["return_norms"])
        self.gradient_release = checks.flag("gradient_release", arguments["gradient_release"])
        self._start_afresh()
        super().__init__(arguments["params"], self._checked(arguments))

    def _start_afresh(self) -> None:
        self._stepper = FusedStepper(self, self._ALGORITHM, self._CHECKS)
        self._expects_hooks = self.gradient_release

    def _checked(self, group: Group) -> Group:
        """The options as plain values. A tensor stays, since its owner may change it in place."""
        plain = checks.checked(group, self._CHECKS)
        tensors = {key: group[key] for key in plain if list(tensors_in(group[key]))}
        if any(not tensor.is_cpu for tensor in tensors_in(tensors)):
            warn(f"Reading {' and '.join(tensors)} makes every step wait for the device. Keep it on the CPU.")
        return plain | tensors

    def _settle(self, group: Group) -> None:
        """Check a new group's options, and fill in those that depend on others."""
        group.update(self._checked(group))

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group, names = self.param_groups.pop(), self._stepper.names
        names.add(zip(group.get("param_names", ()), group["params"], strict=False))
        for key in SETTINGS:
            if key in group:
                raise ValueError(f"{key} applies to the whole optimizer and cannot be set for one group")
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("A parameter appears twice in one group, so it would be stepped twice")
        for param in group["params"]:
            checks.parameter(param, names.describe, stepped=param.requires_grad)
        self._settle(group)
        self.param_groups.append(group)
        self._create_sharded_state()

    def _create_sharded_state(self) -> None:
        # torch.distributed.checkpoint loads into existing state, and makes it with a false step if need be.
        if shards.any_distributed(parameters_in(self)):
            self._stepper.create_state()

    @property
    def grad_norms(self) -> dict[str, Tensor | None]:
        """`l1_norm` and `l2_norm` of the latest update's gradients, over all groups and shards."""
        l1_norm, l2_norm = self._stepper.latest.report().norms() if self.return_norms else (None, None)
        return {"l1_norm": l1_norm, "l2_norm": l2_norm}

    @property
    def skipped_tensors(self) -> int:
        """How often `skip_nonfinite` has left a tensor alone in this run. On a GPU, reading it waits."""
        self._stepper.latest.count_skips()
        return self._stepper.skips.read()

    def step(self, closure: Callable[[], _Loss] | None = None, param: Tensor | None = None) -> _Loss | None:  # type: ignore[override]
        """Update every parameter that has a gradient, or `param` alone. Returns the closure's result."""
        if param is not None:
            if closure is not None:
                raise ValueError("step() takes a closure or a param, not both")
            self._stepper.step(param)
            return None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._expects_hooks and not self._stepper.has_had_hooks:
            self._expects_hooks = False
            warn(
                "gradient_release=True, but no hooks were registered, so no memory is saved. Add the "
                "GradientRelease callback, or call register_gradient_release(model, optimizer)."
            )
        self._stepper.step()
        return loss

    def zero_grad(self, set_to_none: bool = True, param: Tensor | None = None) -> None:
        """Clear every gradient, or that of `param` alone."""
        if param is None:
            super().zero_grad(set_to_none)
        elif set_to_none:
            param.grad = None
        elif param.grad is not None:
            # Not in place: inside backward, autograd may still need this memory.
            param.grad = torch.zeros_like(param.grad)

    def state_dict(self) -> StateDict:
        self._create_sharded_state()
        _ = self.skipped_tensors  # a save waits for the device anyway, so skips there get reported
        return checkpoint.stamp(super().state_dict(), self._stepper.latest.half_done)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load our own state, or that of the peers. What is refused changes nothing."""
        states: dict[Tensor, State] = {}

        # torch would cast all state to the parameters' dtypes, so it is given the groups alone. As hooks,
        # these run after the user's pre-hooks and before their post-hooks.
        def take_state(_: Optimizer, saved: StateDict) -> StateDict:
            classes = {each.__name__: each._CHECKS.keys() for each in FusedOptimizer.__subclasses__()}
            groups, read = checkpoint.read(self, saved, classes)
            states.update(read)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._stepper.latest.finish()

    def __getstate__(self) -> StateDict:
        return super().__getstate__() | {key: getattr(self, key) for key in SETTINGS}

    def __setstate__(self, saved: StateDict) -> None:
        super().__setstate__(saved)
        if "backend" in saved:  # unpickling; `load_state_dict` comes through here too
            self._start_afresh()
