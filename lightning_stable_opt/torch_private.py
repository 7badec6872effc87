"""Every private name of torch that the package uses. `test_torch_private` fails clearly if one changes.

Those of Fabric's optimizer proxy are here too, since code that may not import Lightning meets it.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import lru_cache
from operator import attrgetter, methodcaller
from types import FrameType, SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _foreach_supported_types,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only as tree_map_only

# What torch.compile and activation checkpointing insert into the names of the modules that they wrap.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")

OPTIMIZER_PROXIES = ("LightningOptimizer", "_FabricOptimizer")

# The attributes behind `.grad`, which no property on a subclass can hide.
GRADIENT_ATTRIBUTES = {name: vars(torch._C.TensorBase)[name] for name in ("grad", "_grad")}
# These pass the property that guards `.grad` under release, and so cost far less.
gradient_of: Callable[[Tensor], Tensor | None] = GRADIENT_ATTRIBUTES["grad"].__get__
set_gradient: Callable[[Tensor, Tensor | None], None] = GRADIENT_ATTRIBUTES["grad"].__set__
version_of: Callable[[Tensor], int] = attrgetter("_version")
norms_of = torch._foreach_norm  # with the bits that `clip_grad_norm_` gets
copy_each = torch._foreach_copy_

# Autograd runs nodes from the highest of these to the lowest.
creation_number: Callable[[Node], int] = methodcaller("_sequence_nr")
running_backward: Callable[[], int] = torch._C._current_graph_task_id
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
# Call this inside a backward. Autograd owns the callback until that backward ends or fails.
call_after_backward: Callable[[Callable[[], None]], None] = Variable._execution_engine.queue_callback
# The class of the nodes that add a gradient to a leaf's.
LEAF_NODE: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
LOOKUP_NODE = "EmbeddingBackward0"

# `torch.compiler.disable`, but without importing the compiler before the first call.
never_compiled = torch._disable_dynamo
# Pauses all observers, as a context manager or a decorator.
unobserved = _disable_current_modes
# An optimizer's attributes that hold its hooks.
HOOK_TABLES = tuple(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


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


def shares_memory(tensor: Tensor) -> bool:
    """Whether any other tensor lies in its storage."""
    both = tensor, tensor.new_empty(1)
    users, fewest = (torch._C._storage_Use_Count(each.untyped_storage()._cdata) for each in both)
    return users > fewest


def free_gradient_if_unshared(param: Tensor) -> bool:
    """Returns False, and leaves the gradient, if any other tensor or variable refers to its memory."""
    grad = gradient_of(param)
    assert grad is not None
    alias, original = grad.data, weakref.ref(grad)
    del grad
    set_gradient(param, None)
    if is_shared := shares_memory(alias):
        set_gradient(param, alias if original() is None else original())
    return not is_shared


@contextmanager
def gradient_hook(params: Iterable[Tensor], hook: Callable[[Tensor], None]) -> Iterator[None]:
    """`register_post_accumulate_grad_hook` for this block, without the cost of a handle for each."""
    tables = []
    try:
        for param in params:
            if param._post_accumulate_grad_hooks is None:
                param.register_post_accumulate_grad_hook(hook).remove()  # which leaves its table
            tables.append(table := param._post_accumulate_grad_hooks)
            table[id(hook)] = hook
        yield
    finally:
        for table in tables:
            table.pop(id(hook), None)


def saved_tensors(node: Node) -> Iterator[Tensor | None]:
    """None for one that a hook has packed, as checkpointing does, and for all before torch 2.10."""
    kind: type = type(node)
    for name in _saved_names(kind):
        value = getattr(node, name)
        for each in value if isinstance(value, tuple) else (value,):
            if each is not None and getattr(each, "unpack_hook", True) is not None:
                yield None
            elif isinstance(data := getattr(each, "data", None), Tensor):
                yield data


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def lookup_of(node: Node) -> tuple[Tensor, int, bool] | None:
    """The indices, `padding_idx` and `scale_grad_by_freq` of a dense embedding's node, if it shows them."""
    saved = cast(Any, node)
    is_dense = type(node).__name__ == LOOKUP_NODE and not saved._saved_sparse
    if not is_dense or (indices := next(saved_tensors(node), None)) is None:
        return None
    padding = saved._saved_padding_idx  # unsigned, so that -1 is too large to compare a tensor with
    return indices, padding if padding < 2**63 else -1, saved._saved_scale_grad_by_freq


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that skips `Optimizer.__init__` may not."""
    return all(hasattr(optimizer, name) for name in HOOK_TABLES)


def forwards_its_hooks(optimizer: Optimizer) -> bool:
    return HOOK_TABLES[0] not in vars(optimizer) and takes_step_hooks(optimizer)


def hooks_of(optimizer: Optimizer, event: str) -> list[Callable[..., object]]:
    return list(getattr(optimizer, f"_optimizer_{event}_hooks", {}).values())


def step_hooks(optimizer: Optimizer) -> dict[str, list[Callable[..., object]]]:
    return {
        "step_pre_hook": [*_global_optimizer_pre_hooks.values(), *hooks_of(optimizer, "step_pre")],
        "step_post_hook": [*hooks_of(optimizer, "step_post"), *_global_optimizer_post_hooks.values()],
    }


def is_compiled(function: object) -> bool:
    marker = "_torchdynamo_orig_callable"
    return hasattr(function, marker) and not getattr(function, "_torchdynamo_disable", False)


def suit_foreach(params: Iterable[Tensor]) -> bool:
    """By default, one parameter of another type sends a whole group down torch's single-tensor path."""
    return set(map(type, params)).issubset(_foreach_supported_types)


def step_without_hooks(optimizer: Optimizer) -> None:
    """The class's own `step`. Its hooks and a scheduler's wrapper are for the step of the whole model."""
    step = type(optimizer).step
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks = optimizer._optimizer_step_post_hooks = {}  # type: ignore[assignment]
    try:
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)  # type: ignore[attr-defined]
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = hooks


def create_missing_state(optimizer: Optimizer) -> None:
    """By a step with zero gradients at a rate of 0, unless there are gradients or state already."""
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    _init_optim_state(optimizer)


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """Without this a scheduler warns that `optimizer.step()` has not been called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def fabric_scaler(optimizer: Optimizer) -> object | None:
    return getattr(getattr(getattr(optimizer, "_strategy", None), "precision", None), "scaler", None)


def unscales_in_its_step(optimizer: Optimizer) -> bool:
    """Whether a gradient scaler leaves unscaling to the optimizer, as it does for torch's fused ones."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def reduces_in_its_own_way(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks or wrapper._delay_all_reduce_params)


def backward_hooks(model: torch.nn.Module) -> Iterator[Callable[..., object]]:
    """Those that are registered on a model's modules and parameters."""
    for module in model.modules():
        for hook in (*module._backward_pre_hooks.values(), *module._backward_hooks.values()):
            yield getattr(hook, "hook", hook)
    for param in model.parameters():
        yield from tensor_hooks(param)


def tensor_hooks(tensor: Tensor) -> list[Callable[..., object]]:
    return list((tensor._backward_hooks or {}).values())


def members_of(module: torch.nn.Module) -> list[dict]:
    """The dictionaries that hold a module's attributes."""
    return [vars(module), module._buffers, module._parameters, module._modules]


def versions_kept(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Hide writes to these tensors from autograd."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


class OperatorObserver(TorchDispatchMode):
    """While it is entered, `observe` gets each argument of each operator before the operator runs."""

    supports_higher_order_operators = True

    def __init__(self, observe: Callable[..., None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if not getattr(func, "is_view", False):
            for item in (*args, *(kwargs or {}).values()):
                for each in item if isinstance(item, list | tuple) else [item]:
                    self._observe(each)
        return func(*args, **(kwargs or {}))


class OperatorRecorder(OperatorObserver):
    """Here it gets each operator's name, arguments and results, and torch.compile compiles as without it."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")  # an older torch's way to say it

    def __torch_dispatch__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        results = func(*args, **(kwargs or {}))
        self._observe(func.__name__.partition(".")[0], (args, kwargs), results)
        return results


def tensors_in(value: object) -> Iterator[Tensor]:
    """The dense tensors that hold the memory of a collection, a sparse tensor or a subclass like DTensor."""
    if isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif not isinstance(value, Tensor) or is_lazy(value):
        return
    elif hasattr(value, "__tensor_flatten__"):
        yield from tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif value.is_sparse:
        yield from (value._values(), value._indices())
    elif has_own_memory(value):
        yield value


def running_modules() -> Iterator[torch.nn.Module]:
    """Those that this thread is inside a call of, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def timeout_of(group: "torch.distributed.ProcessGroup", device: torch.device) -> timedelta | None:
    return getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)


def broadcast_from_first(tensors: list[Tensor], group: "torch.distributed.ProcessGroup", size: int) -> None:
    """In buckets of this `size`, as DDP's wrapper does with buffers."""
    torch.distributed._broadcast_coalesced(group, tensors, size, 0)


def default_store() -> "torch.distributed.Store":
    return torch.distributed.distributed_c10d._get_default_store()


@contextmanager
def compiling_for_ddp(bucket_bytes: int) -> Iterator[None]:
    """Have torch.compile cut its graphs at buckets of this size, as it does inside DDP's wrapper."""
    outer = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = SimpleNamespace(bucket_bytes_cap=bucket_bytes)  # type: ignore[assignment]
    try:
        yield
    finally:
        DistributedDataParallel._active_ddp_module = outer


def fsdp_units(model: torch.nn.Module) -> list[list[Tensor]]:
    """The sharded parameters that FSDP2 reduces together. Raises AttributeError if torch has changed."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)  # it is slow to import
    states = [each._get_fsdp_state() for each in model.modules() if isinstance(each, kind)] if kind else []
    groups = {
        id(group): group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if group is not None
    }
    return [[each.sharded_param for each in group.fsdp_params] for group in groups.values()]


def child_states(scheduler_state: dict) -> Sequence[dict]:
    """The states of the schedulers inside a `SequentialLR` or `ChainedScheduler`."""
    return scheduler_state.get("_schedulers", ())
