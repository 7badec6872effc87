"""Release for any other optimizer: its own `step`, shown a few parameters at a time."""

from collections.abc import Hashable, Iterable
from itertools import repeat

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt.kernels.algorithms import LARS
from lightning_stable_opt.kernels.spec import NO_CLIPPING, Clipping, MicroBatch
from lightning_stable_opt.optim import norms, trial
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.combined import Combined
from lightning_stable_opt.optim.parameters import innermost
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import Policy, Stepper, Update, stepper_of


def adapt(optimizer: Optimizer, in_trainer: bool) -> Stepper:
    """The optimizer's stepper, which is made if it has none. Check its `obstacle` before use."""
    if isinstance(optimizer := innermost(optimizer), Combined):
        for part in optimizer.parts.values():
            adapt(part, in_trainer)
        optimizer._stepper.survey_parts()
    if (stepper := stepper_of(optimizer)) is None:
        stepper = vars(optimizer)["_stepper"] = _Adapter(optimizer, in_trainer)
    elif isinstance(stepper, _Adapter):
        stepper.retry_trial()
    return stepper


def restore(optimizer: Optimizer) -> None:
    """Leave no trace of `adapt`."""
    if isinstance(optimizer := innermost(optimizer), Combined):
        for part in optimizer.parts.values():
            restore(part)
        optimizer._stepper.survey_parts()
    if isinstance(stepper := vars(optimizer).get("_stepper"), _Adapter):
        del vars(optimizer)["_stepper"]
        if stepper.hook is not None:
            stepper.hook.remove()


class _Adapter(Stepper):
    takes_sparse = True
    reports_updates = False

    def __init__(self, optimizer: Optimizer, in_trainer: bool) -> None:
        """Only a Trainer is sure to call `optimizer.step()` after backward."""
        super().__init__()
        self._optimizer = optimizer  # a cycle, which `restore` ends
        self._in_trainer = in_trainer
        self._undamped: set[int] = set()
        self._paths: dict[int, Group] = {}  # by group, for this update
        self._trial = trial.Result(None, raised=True)
        self.retry_trial()
        takes_hooks = torch_private.takes_step_hooks(optimizer)
        self.hook = optimizer.register_step_post_hook(_finish) if takes_hooks else None

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()  # a copy of the optimizer is not being released

    def retry_trial(self) -> None:
        if self._trial.raised:
            self._trial = trial.run(self._optimizer, step_some, step_follows=self._in_trainer)
            self.obstacle = self._trial.obstacle

    def begin_update(self, policy: Policy | None = None) -> Update:
        self._paths.clear()
        return super().begin_update(policy)

    def apply(self, params: list[Tensor], grads: list[Tensor], update: Update) -> list[Report]:
        policy, groups = update.policy, self._optimizer.param_groups
        report, factors = policy.measure(params, grads)
        is_asked = update.wanted and not policy.is_measured
        if report is None and (is_asked or policy.clipping or policy.skips_nonfinite):
            # On a CPU, Numba takes a third of torch's time.
            report = norms.measure(params, grads, "auto", policy.clipping)
            report.mark_above(policy.norm_limits)
        if report is not None and policy.skips_nonfinite:
            params, grads = _finite_and_scaled(report.in_order_of(params), grads, factors, policy)
        if policy.clipping:
            grads = [_clipped(grad, policy.clipping) for grad in grads]
        if params:
            numbers = [self._place_of(param, groups)[0] for param in params]
            changes = [
                self._path(number) | self._accumulating(param, policy.micro_batch(param))
                for number, param in zip(numbers, params, strict=True)
            ]
            step_some(self._optimizer, numbers, params, grads, changes)
        return [] if report is None else [report]

    def _path(self, number: int) -> Group:
        """The option that keeps a few parameters on the code path which their whole group would take."""
        if number not in self._paths:
            group = self._optimizer.param_groups[number]
            by_default = group.get("foreach", False) is None and not group.get("fused")
            trainable = (param for param in group["params"] if param.requires_grad)
            mixed = by_default and not torch_private.suit_foreach(trainable)
            self._paths[number] = {"foreach": False} if mixed and trial.is_torchs(self._optimizer) else {}
        return self._paths[number]

    def _accumulating(self, param: Tensor, micro_batch: MicroBatch | None) -> Group:
        """The options with which torch's SGD adds a micro-batch to its buffer. It moves on the last alone."""
        if micro_batch is None:
            return {}
        changes: Group = {"momentum": 1.0} if micro_batch.earlier else {}
        if not micro_batch.earlier and self._optimizer.state[param].get("momentum_buffer") is None:
            self._undamped.add(id(param))  # torch's first buffer is the whole gradient
        changes |= {"dampening": 0.0} if id(param) in self._undamped else {}
        if not micro_batch.last:
            return changes | {"lr": 0.0, "weight_decay": 0.0}
        self._undamped.discard(id(param))
        return changes

    def obstacle_to_accumulating(self) -> str | None:
        groups, kind = self._optimizer.param_groups, type(self._optimizer)
        if kind is torch.optim.SGD:
            return next(filter(None, map(LARS.obstacle_to_accumulating, groups)), None)
        if kind is torch.optim.AdamW:
            same = ", ".join(f"{key}={groups[0][key]}" for key in ("betas", "eps", "weight_decay"))
            equal = f"StableAdamW(..., {same}, update_clipping=False)"
            return f"torch's AdamW has no rule for it: use {equal}, which equals it"
        return f"{kind.__name__} has no rule for it: use StableAdamW, LARS, or SGD with momentum"

    def backend_name(self) -> str:
        return type(self._optimizer).__name__

    def state_to_come(self) -> float:
        return 0.0 if any(self._optimizer.state.values()) else self._trial.state_share


@torch.no_grad()
def _finite_and_scaled(
    report: Report, grads: list[Tensor], factors: Tensor | None, policy: Policy
) -> tuple[list[Tensor], list[Tensor]]:
    """A GPU cannot be asked without waiting, so there a non-finite gradient gets the factor 0.

    So does a non-finite micro-batch, since the others of its step still count.
    """
    finite = report.usable()
    factors = finite if factors is None else factors * finite
    known = zip(finite.tolist(), factors.tolist(), strict=True) if finite.is_cpu else repeat((None, None))
    params, used = [], []
    for at, (param, grad, (is_finite, factor)) in enumerate(zip(report.params, grads, known, strict=False)):
        if is_finite is not False or policy.micro_batch(param) is not None:
            params.append(param)
            used.append(grad if factor == 1 else _scaled(grad, factors[at]))
    return params, used


def _scaled(grad: Tensor, factor: Tensor) -> Tensor:
    scaled = (grad * factor).to(grad.dtype)  # a 0-d gradient takes on the factor's dtype
    return (scaled.coalesce() if scaled.is_sparse else scaled).nan_to_num_(0, 0, 0)


def _finish(optimizer: Optimizer, *_: object) -> None:
    if (stepper := stepper_of(optimizer)) is not None:
        stepper.latest.finish()


def step_some(
    optimizer: Optimizer,
    numbers: list[int],
    params: list[Tensor],
    grads: list[Tensor],
    changes: Iterable[Group] = repeat({}),
) -> None:
    """Step `params`, which belong to the groups with these `numbers`, and leave no gradient on them.

    The optimizer sees copies of its groups. So a step count that it keeps in a group is one ahead for every
    parameter, and advances for good in the `step()` that follows.
    """
    groups, is_torchs = optimizer.param_groups, trial.is_torchs(optimizer)
    whole, shown = groups if is_torchs else list(groups), dict[tuple, Group]()
    try:
        for number, param, grad, change in zip(numbers, params, grads, changes, strict=False):
            # Fused SGD fails for a group in which only some parameters have state.
            key = number, is_torchs and bool(optimizer.state.get(param)), *change.items()
            if (group := shown.get(key)) is None:
                group = shown[key] = whole[number] | change | {"params": []}
            group["params"].append(param)
            # Autograd may still need a gradient's memory, and of torch's steps only Nesterov's writes to it.
            only_reads = is_torchs and not group.get("nesterov")
            torch_private.set_gradient(param, grad if only_reads else grad.clone())
        some = _merged(shown, optimizer.defaults) if is_torchs and len(shown) > 1 else list(shown.values())
        if is_torchs:
            optimizer.param_groups = some  # since copying thousands of groups for each call is slow
        else:
            groups[:] = some  # in place, since an optimizer that wraps another shares its list
        torch_private.step_without_hooks(optimizer)
    finally:
        if is_torchs:
            optimizer.param_groups = groups
        else:
            groups[:] = whole
        for param in params:
            torch_private.set_gradient(param, None)


def _merged(shown: dict[tuple, Group], options: Iterable[str]) -> list[Group]:
    """torch spends more time on each group than on each tensor, so equal groups become one."""
    merged: dict[Hashable, Group] = {}
    for (_, has_state, *_), group in shown.items():
        values = (
            id(value) if isinstance(value, Tensor | list) else value for value in map(group.get, options)
        )
        if (first := merged.setdefault((has_state, *values), group)) is not group:
            first["params"] += group["params"]
    return list(merged.values())


@torch.no_grad()
def _clipped(grad: Tensor, clipping: Clipping) -> Tensor:
    """A copy, by the operations of torch's unscaling and clipping."""
    grad = grad * clipping.unscale
    if clipping.factor != NO_CLIPPING.factor:
        grad.mul_(clipping.factor)
    return grad if clipping.limit == NO_CLIPPING.limit else grad.clamp_(-clipping.limit, clipping.limit)
