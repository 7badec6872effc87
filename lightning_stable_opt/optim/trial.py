"""Trying an optimizer on small tensors, whole against one by one, before it is trusted with release.

Two copies of the user's own object are stepped, so every argument that it was built with counts.
"""

import copy
import math
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt.optim.parameters import needs_closure, parameters_in

_STEPS = _STEP_WITH_NAN = 12
_MOST_STEPPED = 16  # parameters
_SIDE = 6  # elements along each dimension of a stand-in
_StepSome = Callable[[Optimizer, list[int], list[Tensor], list[Tensor]], None]


class Result(NamedTuple):
    obstacle: str | None
    state_share: float = 0.0  # the bytes of state that it creates for each byte of weights
    raised: bool = False  # it may only lack a call that the user has yet to make, such as `train()`


def is_torchs(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own classes that treat each parameter alone."""
    kind = type(optimizer)
    return kind is getattr(torch.optim, kind.__name__, None) and kind is not torch.optim.LBFGS


def run(optimizer: Optimizer, step_some: _StepSome, step_follows: bool) -> Result:
    if not torch_private.takes_step_hooks(optimizer):
        return Result("is a wrapper that hides when its step begins")
    if needs_closure(optimizer):
        return Result("needs all gradients at once, since it runs the model again in its step")
    trusted = is_torchs(optimizer)
    try:
        with warnings.catch_warnings(), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            whole = _small_copy(optimizer)
            _train(whole, range(1 if trusted else _STEPS), None, True)
            obstacle = None if trusted else _compare(whole, _small_copy(optimizer), step_some, step_follows)
    except Exception as error:  # the class may be anybody's
        problem = f"could not be tried one tensor at a time ({type(error).__name__}: {error})"
        return Result(None) if trusted else Result(problem, raised=True)
    if obstacle:
        return Result(f"needs all gradients at once: tried one tensor at a time, it {obstacle}")
    stepped = [param for param in parameters_in(whole) if whole.state.get(param) and param.ndim > 1]
    kept = [value for param in stepped for value in whole.state[param].values() if isinstance(value, Tensor)]
    return Result(None, sum(value.nbytes for value in kept) / max(sum(param.nbytes for param in stepped), 1))


def _compare(whole: Optimizer, twin: Optimizer, step_some: _StepSome, step_follows: bool) -> str | None:
    _train(twin, range(_STEPS), step_some, step_follows)
    if not _same(_facts(whole), _facts(twin)):
        return "gave other results"
    with suppress(Exception):  # one that raises for a NaN ends the run, with or without release
        _train(whole, [_STEP_WITH_NAN], None, True)
        _train(twin, [_STEP_WITH_NAN], step_some, step_follows)
        if not _same(_facts(whole), _facts(twin)):
            return "gave other results for a NaN gradient"
    return None


def _train(
    optimizer: Optimizer, steps: Iterable[int], step_some: _StepSome | None, step_follows: bool
) -> None:
    groups = enumerate(optimizer.param_groups)
    placed = [(number, param) for number, group in groups for param in group["params"] if param.requires_grad]
    placed = placed[:: math.ceil(len(placed) / _MOST_STEPPED)]
    generator, device = torch.Generator().manual_seed(0), placed[0][1].device

    def closure() -> Tensor:
        # Last to first, as in backward. Sizes vary, so that a limit on the global norm is sure to bind.
        for at, (number, param) in reversed(list(enumerate(placed))):
            grad = torch.randn(param.shape, generator=generator, device="cpu") * 30.0 ** ((step + at) % 4 - 1)
            grad *= math.nan if step == _STEP_WITH_NAN and at == 0 else 1
            param.grad = None if step == 4 and at == 1 else grad.to(param)
            if step_some is not None and param.grad is not None:
                step_some(optimizer, [number], [param], [param.grad])
        return torch.tensor(math.nan if step == _STEPS - 2 else 1 + step % 3.0)  # some steps look at the loss

    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        for step in steps:  # noqa: B007  (the closure reads it)
            if step_follows:
                optimizer.step(closure)  # type: ignore[arg-type]
            else:
                closure()


def _small_copy(optimizer: Optimizer) -> Optimizer:
    """A deep copy in which each parameter, and state of its shape, is a small stand-in."""
    twin = object.__new__(type(optimizer))
    generator, memo = torch.Generator().manual_seed(1), {id(optimizer): twin}
    state: dict = defaultdict(dict)
    for param in parameters_in(optimizer):
        shape = [_SIDE, _SIDE] if is_lazy(param) else [min(size, _SIDE) for size in param.shape]
        values = torch.randn(shape, generator=generator, device="cpu").to(param.device, param.dtype)
        small = memo[id(param)] = torch.nn.Parameter(values, param.requires_grad)  # type: ignore[assignment]
        vars(small).update(vars(param) if type(param) is torch.nn.Parameter else {})
        own = optimizer.state.get(param, {})
        large = [value for value in own.values() if isinstance(value, Tensor) and value.numel() > 1]
        if own and all(type(value) is Tensor and value.shape == param.shape for value in large):
            corner = tuple(map(slice, shape))
            state[small] = copy.deepcopy(own, {id(value): value[corner].clone() for value in large})
    memo[id(optimizer.state)] = state  # type: ignore[assignment]
    others = {key: own for key, own in optimizer.state.items() if not isinstance(key, Tensor)}
    state.update(copy.deepcopy(others))
    no_hooks: dict[str, OrderedDict] = {name: OrderedDict() for name in torch_private.HOOK_TABLES}
    # An instance's `step`, such as a scheduler's wrapper, would step the original.
    kept = {name: value for name, value in vars(optimizer).items() if name != "step"}
    vars(twin).update(copy.deepcopy(kept | no_hooks, memo))
    return twin


def _facts(optimizer: Optimizer) -> list[object]:
    """The weights, and all that could make them differ later."""
    counters = {name: own for name, own in vars(optimizer).items() if isinstance(own, int | float | Tensor)}
    return [optimizer.param_groups, list(map(optimizer.state.get, parameters_in(optimizer))), counters]


def _same(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, int | float | str):
        return repr(one) == repr(other)
    return type(one) is type(other) or not (one or other)
