"""Release for any other optimizer: its own `step`, shown a few parameters at a time."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim import norms, trial
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.parameters import Places
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import Stepper, Update, stepper_of

_NO_CLIPPING = Clipping()


def adapt(optimizer: Optimizer, in_trainer: bool) -> Stepper:
    """The optimizer's stepper, which is made if it has none. Check its `obstacle` before use."""
    if (stepper := stepper_of(optimizer)) is None:
        stepper = vars(optimizer)["_stepper"] = _Adapter(optimizer, in_trainer)
    return stepper


def restore(optimizer: Optimizer) -> None:
    """Leave no trace of `adapt`."""
    if isinstance(stepper := stepper_of(optimizer), _Adapter):
        del vars(optimizer)["_stepper"]
        if stepper.hook is not None:
            stepper.hook.remove()


class _Adapter(Stepper):
    takes_sparse = True
    reports_updates = False

    def __init__(self, optimizer: Optimizer, in_trainer: bool) -> None:
        """Only a Trainer has use for the norms, and is sure to call `optimizer.step()` after each backward."""
        super().__init__()
        self._optimizer = optimizer  # a cycle, which `restore` ends
        self._places = Places(self.names)
        self._measures = in_trainer
        self.obstacle, self._state_share = trial.run(optimizer, step_some, step_follows=in_trainer)
        self.hook = None if self.obstacle else optimizer.register_step_post_hook(_finish)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()  # a copy of the optimizer is not being released

    def apply(self, params: list[Tensor], grads: list[Tensor], update: Update) -> list[Report]:
        optimizer = self._optimizer
        reports = [norms.measure(params, grads, clipping=update.clipping)] if self._measures else []
        numbers = [self._places.find(param, optimizer.param_groups)[0] for param in params]
        step_some(optimizer, numbers, params, grads, update.clipping)
        return reports

    def backend_name(self) -> str:
        return type(self._optimizer).__name__

    def state_to_come(self) -> float:
        return 0.0 if any(self._optimizer.state.values()) else self._state_share


def _finish(optimizer: Optimizer, *_: object) -> None:
    if (stepper := stepper_of(optimizer)) is not None:
        stepper.latest.finish()


def step_some(
    optimizer: Optimizer,
    numbers: list[int],
    params: list[Tensor],
    grads: list[Tensor],
    clipping: Clipping | None = None,
) -> None:
    """Step `params`, which belong to the groups with these `numbers`, and leave no gradient on them.

    The optimizer sees copies of its groups. So a step count that it keeps in a group is one ahead for every
    parameter, and advances for good in the `step()` that follows.
    """
    groups = optimizer.param_groups
    whole, shown = list(groups), dict[int, Group]()
    try:
        for number, param, grad in zip(numbers, params, grads, strict=True):
            group = shown.setdefault(number, whole[number] | {"params": []})
            group["params"].append(param)
            # Autograd may still need a gradient's memory, and of torch's steps only Nesterov's writes to it.
            may_write = group.get("nesterov") or not trial.is_torchs(optimizer)
            param.grad = _clipped(grad, clipping) if clipping else grad.clone() if may_write else grad
        groups[:] = shown.values()  # in place, since an optimizer that wraps another shares its list
        torch_private.step_without_hooks(optimizer)
    finally:
        groups[:] = whole
        for param in params:
            param.grad = None


@torch.no_grad()
def _clipped(grad: Tensor, clipping: Clipping) -> Tensor:
    """A copy, by the operations of torch's unscaling and clipping."""
    grad = grad * clipping.unscale
    if clipping.factor != _NO_CLIPPING.factor:
        grad.mul_(clipping.factor)
    return grad if clipping.limit == _NO_CLIPPING.limit else grad.clamp_(-clipping.limit, clipping.limit)
