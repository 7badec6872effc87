"""The tensors that an optimizer keeps for a parameter: which there are, their encodings, and their layout."""

from typing import Any

import torch
from torch import Tensor

from lightning_stable_opt.kernels import layout
from lightning_stable_opt.kernels.spec import COMPENSATION, Algorithm, Floats, Options, Slot
from lightning_stable_opt.optim import shards
from lightning_stable_opt.torch_private import has_own_memory, local_shard

State = dict[str, Any]  # "step", a tensor for each slot, and whatever else a user keeps there


def slots_for(algorithm: Algorithm, options: Options, dtype: torch.dtype) -> tuple[Slot, ...]:
    """The slots of a parameter of this dtype."""
    own = torch.float32 if dtype is torch.float16 else dtype  # g² underflows in float16
    slots = algorithm.slots(options, Floats(options["state_dtype"] or own))
    return (*slots, COMPENSATION) if dtype.itemsize == 2 and options["kahan_sum"] is not False else slots


def check(slot: Slot, value: object, param: Tensor, description: str) -> None:
    shape = param.shape if slot.per == "element" else ()
    subject = f"The optimizer state {slot.key!r} of {description}"
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
        raise ValueError(
            f"{subject} {found}, and needs shape {tuple(shape)}. The state belongs to another model."
        )
    local = local_shard(value)
    if local.layout is torch.strided and has_own_memory(local) and not layout.fits_its_storage(local):
        raise ValueError(
            f"{subject} has no memory for its elements. If it is offloaded, bring it back first."
        )


def copy_for(slot: Slot, param: Tensor, value: Tensor) -> Tensor:
    """A copy of `value` in the slot's encoding, with the parameter's device, sharding and layout."""
    return _empty(slot, param).copy_(shards.placed_like(value, param) if slot.per == "element" else value)


def conform(state: State, param: Tensor, slots: tuple[Slot, ...], description: str) -> bool:
    """Create what is missing from `state`, and convert what no longer suits `param`, as after `model.to`.

    Returns whether any of the algorithm's own slots had to be created.
    """
    state.setdefault("step", 0)
    if COMPENSATION not in slots:
        state.pop(COMPENSATION.key, None)
    created = any(state.get(slot.key) is None for slot in slots if slot != COMPENSATION)
    for slot in slots:
        value = state.get(slot.key)
        if value is not None:
            check(slot, value, param, description)
        if value is None or (value.is_meta and not param.is_meta):
            state[slot.key] = _empty(slot, param).zero_()
        elif value.dtype is not slot.encoding.dtype or not _lies_like(slot, value, param):
            state[slot.key] = copy_for(slot, param, value)
    return created


def _empty(slot: Slot, param: Tensor) -> Tensor:
    if slot.per == "tensor":
        return torch.empty((), dtype=slot.encoding.dtype, device=param.device)  # the same on every rank
    return torch.empty_like(param, dtype=slot.encoding.dtype)


def _lies_like(slot: Slot, value: Tensor, param: Tensor) -> bool:
    if slot.per == "tensor":
        return value.device == param.device
    if not shards.placed_alike(value, param):
        return False
    value, param = local_shard(value), local_shard(param)
    return value.device == param.device and (
        layout.same_strides(value, param) if layout.is_dense(param) else layout.is_dense(value)
    )
