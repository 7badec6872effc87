"""Gradient release for plain PyTorch and Fabric."""

import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_stable_opt import torch_private
from lightning_stable_opt._messages import qualified_name, warn
from lightning_stable_opt.backward import aliasing, collectors, heap
from lightning_stable_opt.optim import adapter
from lightning_stable_opt.optim.parameters import parameters_in, unwrapped
from lightning_stable_opt.optim.update import Stepper

registered: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # those that have a handle's hooks


def register_gradient_release(model: torch.nn.Module, optimizer: Optimizer) -> "ReleaseHandle":
    """Make every backward step each of `optimizer`'s parameters, and free its gradient, as soon as it can.

    The optimizer may be ours, torch's, or any other that gives the same result one tensor at a time.
    Calling `optimizer.step()` afterwards is harmless, and steps parameters that were frozen or absent at
    registration. Accumulation, clipping and gradient scaling need the `GradientRelease` callback.

    Returns:
        A handle whose `remove()` takes the hooks off. It is also a context manager.

    Example:
        >>> from lightning_stable_opt import StableAdamW
        >>> model = torch.nn.Linear(2, 1)
        >>> with register_gradient_release(model, StableAdamW(model.parameters(), lr=0.1)):
        ...     model(torch.ones(2)).backward()
        >>> model.weight.grad is None
        True
    """
    if torch_private.fabric_scaler(optimizer) is not None:
        raise ValueError(
            "register_gradient_release would step on scaled gradients under 16-mixed precision. Use "
            "bf16-mixed, or a Trainer with GradientRelease(two_pass=True)."
        )
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Gradient release needs a torch optimizer, got {qualified_name(type(optimizer))}")
    if optimizer in registered:
        raise ValueError(
            "Gradient release is already registered for this optimizer. Remove that handle first."
        )
    if not set(model.parameters()) & set(parameters_in(optimizer)):
        raise ValueError("The optimizer holds none of this model's parameters. Build it from this model.")
    _refuse_early_steps(optimizer)
    try:
        collectors.units_of(model, ())
    except AttributeError as error:
        problem = collectors.UNKNOWN_FSDP.format(error)
        raise RuntimeError(f"Gradient release is not possible: {problem}") from error
    stepper = adapter.adapt(optimizer, in_trainer=False)
    if stepper.obstacle:
        adapter.restore(optimizer)
        raise TypeError(
            f"Gradient release is not possible: {qualified_name(type(optimizer))} {stepper.obstacle}."
        )
    collectors.prepare(model, optimizer, stepper)
    if aliasing.Extents(parameters_in(optimizer)).overlap():
        warn(
            "Two parameters share memory, so under release stepping one changes the other's gradient. "
            "Tie them as one parameter (b.weight = a.weight), not through .data."
        )
    return ReleaseHandle(model, optimizer, stepper)


class ReleaseHandle(AbstractContextManager["ReleaseHandle"]):
    """The hooks of one `register_gradient_release`."""

    def __init__(self, model: torch.nn.Module, optimizer: Optimizer, stepper: Stepper) -> None:
        self._sharing_a_version = aliasing.sharing_a_version(model)
        self._units = collectors.units_of(model, parameters_in(optimizer))
        self._total = sum(collectors.gradient_bytes(p) for p in parameters_in(optimizer) if p.requires_grad)
        self._optimizer, self._stepper, self._trimmer = optimizer, stepper, heap.Trimmer()
        self._bundler = collectors.Bundler(stepper.latest.step)
        self._checked = False
        # Autograd owns the callback, so this dies with a backward that fails.
        self._backward: Callable[[], object] = lambda: None
        self._hooks = ExitStack()
        self._hooks.enter_context(collectors.hooked(parameters_in(optimizer), self._receive))
        registered.add(optimizer)
        self._hooks.callback(registered.discard, optimizer)

    def remove(self) -> None:
        """Take the hooks off. The optimizer then steps in the ordinary way."""
        self._hooks.close()
        self._stepper.latest.abort()
        adapter.restore(self._optimizer)

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _receive(self, param: Tensor) -> None:
        if self._backward() is None:
            self._begin()
        self._bundler.add(param)

    def _begin(self) -> None:
        if not self._checked:
            _refuse_early_steps(self._optimizer)  # the model may have been wrapped since registration
            self._checked = True
        sink = collectors.hiding_writes(self._stepper.begin_update().step, self._sharing_a_version)
        self._bundler = collectors.Bundler(self._trimmer.around(sink), self._units, self._total)
        end = _EndOfBackward(self._end)
        self._backward = weakref.ref(end)
        end.queue()

    def _end(self) -> None:
        self._backward = lambda: None
        self._bundler.finish()
        self._stepper.latest.pause()
        torch_private.note_step_for_schedulers(self._optimizer)


class _EndOfBackward:
    """Calls `action` when the outermost backward ends. Reentrant checkpointing runs others inside it."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._relays: list[RemovableHandle] = []

    def queue(self, *_: object) -> None:
        while self._relays:
            self._relays.pop().remove()
        torch_private.call_after_backward(self)

    def __call__(self) -> None:
        outer = torch_private.running_node()
        following = [] if outer is None else [node for node, _ in outer.next_functions if node is not None]
        if not following:
            self._action()
        self._relays = [node.register_prehook(self.queue) for node in following]


def _refuse_early_steps(optimizer: Optimizer) -> None:
    """Where a gradient is not final when its hook is called."""
    if collectors.arrives_too_late(parameters_in(optimizer)):
        raise RuntimeError(f"Gradient release is not possible: {collectors.LATE_ARRIVAL}")
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    # A model does not know its wrapper, and the caller may well have passed the inner one.
    ours = set(parameters_in(optimizer))
    for candidate in gc.get_objects():
        if issubclass(type(candidate), DistributedDataParallel) and ours & set(candidate.parameters()):
            raise RuntimeError(
                "register_gradient_release cannot serve a model in DistributedDataParallel: it would step "
                "before gradients are averaged, and the replicas would drift apart. Use a Lightning Trainer "
                'with strategy="ddp" and the GradientRelease callback, or FSDP2.'
            )
