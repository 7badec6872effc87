"""Checks of what users hand to an optimizer. Each error names the culprit and the limit."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_stable_opt.torch_private import is_flattened_by_fsdp1

_T = TypeVar("_T")
Check = Callable[[str, object], _T]  # takes a name and a value; returns the value in plain form
Checks = Mapping[str, Check[object]]
Group = dict[str, Any]  # as torch has it

WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_STATE_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float64", "int8")}


def number(low: float = 0.0, below: float = math.inf, high: float = math.inf) -> Check[float]:
    top = f" and below {below:g}" if below < high else f" and at most {high:g}" if high < below else ""

    def check(name: str, value: object) -> float:
        if type(value) is not float:  # these tests are too slow for every option on every step
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if isinstance(value, bool) or not isinstance(value, Real):
                raise ValueError(f"{name} must be a number, got {value!r}")
            value = float(value)
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, got {value!r}")
        if not (low <= value < below and value <= high):
            raise ValueError(f"{name} must be at least {low:g}{top}, got {value!r}")
        return value

    return check


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def optional(check: Check[_T]) -> Check[_T | None]:
    return lambda name, value: None if value is None else check(name, value)


_beta = number(below=1)
_count = number(high=2**53)


def betas(name: str, value: object) -> tuple[float, float]:
    if isinstance(value, str) or not isinstance(value, (tuple, Collection)) or len(value) != 2:
        raise ValueError(f"{name} must be two numbers, got {value!r}")
    first, second = value
    return _beta(f"{name}[0]", first), _beta(f"{name}[1]", second)


def step_count(name: str, value: object) -> int:
    if type(value) is int and 0 <= value <= 2**53:
        return value
    if not (count := _count(name, value)).is_integer():
        raise ValueError(f"{name} must be a whole number, got {count!r}")
    return int(count)


def state_dtype(name: str, value: object) -> torch.dtype:
    if (dtype := _STATE_DTYPES.get(str(value).removeprefix("torch."))) is None:
        raise ValueError(
            f"{name} must be None, float32, bfloat16, float64 or int8 (squared gradients underflow in "
            f"float16), got {value!r}"
        )
    return dtype


SHARED: Checks = {
    "lr": number(),
    "weight_decay": number(),
    "kahan_sum": optional(flag),
    "state_dtype": optional(state_dtype),
    "skip_nonfinite": flag,
}


def checked(group: Group, checks: Checks) -> Group:
    """The options that `checks` names, as valid and plain values."""
    return {key: check(key, group[key]) for key, check in checks.items()}


def parameter(param: Tensor, describe: Callable[[Tensor], str], stepped: bool) -> None:
    """`stepped` is False for a frozen parameter, which may have any dtype."""
    if param.layout is not torch.strided:
        raise ValueError(f"Cannot optimize {describe(param)}: it is sparse. Make it dense with .to_dense().")
    if stepped and param.dtype not in WEIGHT_DTYPES:
        raise ValueError(
            f"Cannot optimize {describe(param)}: it is {param.dtype}, and only real float16, bfloat16, "
            "float32 and float64 are supported. Store a complex weight as torch.view_as_real(weight)."
        )
    if is_flattened_by_fsdp1(param):
        raise ValueError(
            f"Cannot optimize {describe(param)}: FSDP1 has flattened it, which makes per-tensor norms wrong. "
            "Use FSDP2: fully_shard, with ModelParallelStrategy under Lightning."
        )


def sparse_gradient(description: str) -> ValueError:
    return ValueError(
        f"Cannot optimize {description}: its gradient is sparse. Build the embedding with sparse=False, or "
        "give that parameter to torch.optim.SparseAdam."
    )


def not_capturing() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "This optimizer cannot step during CUDA graph capture: every replay would use this step's count "
            "and learning rate. Capture forward and backward alone, without gradient release, and call "
            "optimizer.step() after each replay."
        )
