"""Release for any other optimizer: its own `step`, shown a few parameters at a time."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt.kernels.algorithms import obstacle_for_momentum
from lightning_stable_opt.kernels.spec import SQUARES, Clipping, MicroBatch
from lightning_stable_opt.optim import norms, trial
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.combined import Combined
from lightning_stable_opt.optim.one_pass import OnePass
from lightning_stable_opt.optim.parameters import Places
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import Stepper, Update, stepper_of

_NO_CLIPPING = Clipping()


def adapt(optimizer: Optimizer, in_trainer: bool) -> Stepper:
    """The optimizer's stepper, which is made if it has none. Check its `obstacle` before use."""
    if isinstance(optimizer, Combined):
        for part in optimizer.parts.values():
            adapt(part, in_trainer)
        optimizer._stepper.survey_parts()
    if (stepper := stepper_of(optimizer)) is None:
        stepper = vars(optimizer)["_stepper"] = _Adapter(optimizer, in_trainer)
    return stepper


def restore(optimizer: Optimizer) -> None:
    """Leave no trace of `adapt`."""
    if isinstance(optimizer, Combined):
        for part in optimizer.parts.values():
            restore(part)
        optimizer._stepper.survey_parts()
    if isinstance(stepper := stepper_of(optimizer), _Adapter):
        del vars(optimizer)["_stepper"]
        if stepper.hook is not None:
            stepper.hook.remove()


def skip_nonfinite(optimizer: Optimizer) -> None:
    """Under release, keep a NaN or infinite gradient from its tensor, as our own optimizers do."""
    for part in optimizer.parts.values() if isinstance(optimizer, Combined) else [optimizer]:
        if isinstance(stepper := stepper_of(part), _Adapter):
            stepper.skips_nonfinite = True


class _Adapter(Stepper):
    skips_nonfinite = False
    takes_sparse = True
    reports_updates = False

    def __init__(self, optimizer: Optimizer, in_trainer: bool) -> None:
        """Only a Trainer has use for the norms, and is sure to call `optimizer.step()` after backward."""
        super().__init__()
        self._optimizer = optimizer  # a cycle, which `restore` ends
        self._places = Places(self.names)
        self._measures = in_trainer
        self._undamped: set[int] = set()
        self.obstacle, self._state_share = trial.run(optimizer, step_some, step_follows=in_trainer)
        self.hook = None if self.obstacle else optimizer.register_step_post_hook(_finish)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()  # a copy of the optimizer is not being released

    def apply(self, params: list[Tensor], grads: list[Tensor], update: Update) -> list[Report]:
        optimizer = self._optimizer
        numbers = [self._places.find(param, optimizer.param_groups)[0] for param in params]
        if update.one_pass is not None:
            return [self._apply_in_one_pass(numbers, params, grads, update.one_pass, update.clipping)]
        reports = [norms.measure(params, grads, clipping=update.clipping)] if self._measures else []
        used = [_clipped(grad, update.clipping) for grad in grads] if update.clipping else grads
        if self.skips_nonfinite and reports:
            numbers, params, used = _finite_ones(reports[0], numbers, params, used)
        if params:
            step_some(optimizer, numbers, params, used)
        return reports

    @torch.no_grad()
    def _apply_in_one_pass(
        self,
        numbers: list[int],
        params: list[Tensor],
        grads: list[Tensor],
        one_pass: OnePass,
        clipping: Clipping | None,
    ) -> Report:
        report, factors = one_pass.measure(params, grads)
        finite = report.stats[:, SQUARES].isfinite()
        for at, (number, param, grad) in enumerate(zip(numbers, params, grads, strict=True)):
            part = one_pass.micro_batch(param)
            if not (finite.is_cpu and finite[at] and (factors is None or factors[at] == 1)):
                if finite.is_cpu and not finite[at] and part is None:
                    continue
                grad = _scaled(grad, finite[at] if factors is None else factors[at] * finite[at])
            grad = _clipped(grad, clipping) if clipping else grad
            step_some(
                self._optimizer, [number], [param], [grad], self._changes(param, part) if part else None
            )
        return report

    def _changes(self, param: Tensor, part: MicroBatch) -> Group:
        """The options with which torch's SGD adds a micro-batch to its buffer. It moves on the last alone."""
        changes: Group = {"momentum": 1.0} if part.earlier else {}
        if not part.earlier and self._optimizer.state[param].get("momentum_buffer") is None:
            self._undamped.add(id(param))  # torch's first buffer is the whole gradient
        changes |= {"dampening": 0.0} if id(param) in self._undamped else {}
        if not part.last:
            return changes | {"lr": 0.0, "weight_decay": 0.0}
        self._undamped.discard(id(param))
        return changes

    def obstacle_to_accumulating(self) -> str | None:
        groups, kind = self._optimizer.param_groups, type(self._optimizer)
        if kind is torch.optim.SGD:
            return next(filter(None, map(obstacle_for_momentum, groups)), None)
        if kind is torch.optim.AdamW:
            same = ", ".join(f"{key}={groups[0][key]}" for key in ("betas", "eps", "weight_decay"))
            equal = f"StableAdamW(..., {same}, update_clipping=False)"
            return f"torch's AdamW has no rule for it: use {equal}, which equals it"
        return f"{kind.__name__} has no rule for it: use StableAdamW, LARS, or SGD with momentum"

    def backend_name(self) -> str:
        return type(self._optimizer).__name__

    def state_to_come(self) -> float:
        return 0.0 if any(self._optimizer.state.values()) else self._state_share


def _scaled(grad: Tensor, factor: Tensor) -> Tensor:
    """A GPU cannot be asked without waiting, so there a non-finite gradient gets the factor 0."""
    return (grad * factor).nan_to_num_(0, 0, 0)


@torch.no_grad()
def _finite_ones(
    report: Report, numbers: list[int], params: list[Tensor], grads: list[Tensor]
) -> tuple[list[int], list[Tensor], list[Tensor]]:
    finite = dict(zip(map(id, report.params), report.stats[:, SQUARES].isfinite(), strict=True))
    flags = [finite[id(param)] for param in params]
    kept = [at for at, flag in enumerate(flags) if not flag.is_cpu or flag]
    used = [grads[at] if flags[at].is_cpu else _scaled(grads[at], flags[at]) for at in kept]
    return [numbers[at] for at in kept], [params[at] for at in kept], used


def _finish(optimizer: Optimizer, *_: object) -> None:
    if (stepper := stepper_of(optimizer)) is not None:
        stepper.latest.finish()


def step_some(
    optimizer: Optimizer,
    numbers: list[int],
    params: list[Tensor],
    grads: list[Tensor],
    changes: Group | None = None,
) -> None:
    """Step `params`, which belong to the groups with these `numbers`, and leave no gradient on them.

    The optimizer sees copies of its groups. So a step count that it keeps in a group is one ahead for every
    parameter, and advances for good in the `step()` that follows.
    """
    groups = optimizer.param_groups
    whole, shown = list(groups), dict[int, Group]()
    try:
        for number, param, grad in zip(numbers, params, grads, strict=True):
            group = shown.setdefault(number, whole[number] | (changes or {}) | {"params": []})
            group["params"].append(param)
            # Autograd may still need a gradient's memory, and of torch's steps only Nesterov's writes to it.
            may_write = group.get("nesterov") or not trial.is_torchs(optimizer)
            param.grad = grad.clone() if may_write else grad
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
