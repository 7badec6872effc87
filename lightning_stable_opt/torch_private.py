"""Every private name of torch that the package uses. `test_torch_private` fails clearly if one changes."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

_P = ParamSpec("_P")
_R = TypeVar("_R")

# What torch.compile and activation checkpointing insert into the names of the modules that they wrap.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")

_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def never_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, but without importing the compiler before the first call."""
    return torch._disable_dynamo(function)


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that its arguments have these tensors' types, dtypes, devices, shapes and strides.

    Reading those from Python costs more than stepping a small tensor, and torch.compile's guards do it in
    one call. They keep no tensor alive. Without them the test always fails, which is slower but safe.
    """
    if _TensorGuards is None:
        return lambda *_: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_own_memory(tensor: Tensor) -> bool:
    """Whether the elements lie in the tensor's storage. A subclass may intercept operators instead."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor._is_zerotensor())
    )


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's `to_local()`, whatever the gradient mode. Any other tensor is its own shard."""
    return getattr(tensor, "_local_tensor", tensor)


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


def norms_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    """The L2 norm of each, with the bits that `clip_grad_norm_` gets."""
    return torch._foreach_norm(tensors)


def copy_each(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(targets, list(sources))


def creation_number(node: Node) -> int:
    """Autograd runs nodes from the highest of these to the lowest."""
    return node._sequence_nr()


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """In raw form, since unpacking would make a checkpointed block recompute. Empty before torch 2.10."""
    kind: type = type(node)
    for name in _saved_names(kind):
        value = getattr(node, name)
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(data := getattr(each, "data", None), Tensor):
                yield data


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call this inside a backward. Autograd owns the callback until that backward ends or fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def step_hooks(optimizer: Optimizer) -> dict[str, list[Callable[..., object]]]:
    return {
        "step_pre_hook": list(optimizer._optimizer_step_pre_hooks.values()),
        "step_post_hook": list(optimizer._optimizer_step_post_hooks.values()),
    }


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """Without this a scheduler warns that `optimizer.step()` has not been called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def unscales_in_its_step(optimizer: Optimizer) -> bool:
    """Whether a gradient scaler leaves unscaling to the optimizer, as it does for torch's fused ones."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def reduces_in_its_own_way(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks or wrapper._delay_all_reduce_params)
