"""The tensors that an optimizer keeps for a parameter: which there are, their encodings, and their layout."""

from typing import Any

import torch
from torch import Tensor

from lightning_stable_opt.kernels import layout
from lightning_stable_opt.kernels.spec import COMPENSATION, Algorithm, Floats, Int8, Options, Slot
from lightning_stable_opt.optim import recoding, shards, tiling
from lightning_stable_opt.torch_private import has_own_memory, local_shard

State = dict[str, Any]  # "step", a tensor for each slot, and whatever else a user keeps there


def slots_for(algorithm: Algorithm, options: Options, dtype: torch.dtype) -> tuple[Slot, ...]:
    """The slots of a parameter of this dtype that keeps floats."""
    own = torch.float32 if dtype is torch.float16 else dtype  # g² underflows in float16
    wanted = options["state_dtype"]
    slots = algorithm.slots(options, Floats(wanted if wanted and wanted.is_floating_point else own))
    return (*slots, COMPENSATION) if dtype.itemsize == 2 and options["kahan_sum"] is not False else slots


def slots_of(algorithm: Algorithm, options: Options, param: Tensor) -> tuple[Slot, ...]:
    slots = slots_for(algorithm, options, param.dtype)
    return Int8.slots(slots) if options["state_dtype"] is Int8.dtype and tiling.choose(param) else slots


def keys_of(slots: tuple[Slot, ...]) -> set[str]:
    """Every key that these slots can take up, in any encoding."""
    coded = Int8.slots(_values_among(slots))
    return {slot.key for slot in coded} | {tiling.KEY for slot in coded if slot.per == "block"}


def is_coded(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is Int8.dtype


def check(slot: Slot, value: object, param: Tensor, description: str, shape: tuple[int, ...] = ()) -> None:
    """`shape` is for a slot that is not kept per element."""
    shape = param.shape if slot.per == "element" else shape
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


def check_all(state: State, param: Tensor, slots: tuple[Slot, ...], description: str) -> list[Slot]:
    """Check what `state` holds for these slots, in whichever encoding. Returns the slots that it has."""
    found = [slot for slot in _values_among(slots) if state.get(slot.key) is not None]
    for slot in found:
        check(slot, state[slot.key], param, description)
    scales = [slot for slot in Int8.slots(tuple(found)) if slot.per == "block"]
    codes = [slot.key.removesuffix(Int8.SUFFIX) for slot in scales]
    if not any(is_coded(state[key]) or key + Int8.SUFFIX in state for key in codes):
        return found
    subject = f"The 8-bit optimizer state of {description}"
    cut = tiling.read(state.get(tiling.KEY), param)
    if cut is None:
        raise ValueError(f"{subject} has {tiling.KEY!r} = {state.get(tiling.KEY)!r}, which does not fit it")
    for slot, key in zip(scales, codes, strict=True):
        check(slot, state.get(slot.key), param, description, cut.scale_shape(param.numel()))
        if (state[key].dtype, state[slot.key].dtype) != (Int8.dtype, slot.encoding.dtype):
            raise ValueError(
                f"{subject} has {state[key].dtype} codes and {state[slot.key].dtype} scales for {key!r}, and "
                f"needs {Int8.dtype} and {slot.encoding.dtype}. Change its precision through state_dtype."
            )
    return found + scales


def converted(state: State, param: Tensor, slots: tuple[Slot, ...]) -> State:
    """A copy of what checked `state` holds for `slots`, in their encodings and lying as `param` does."""
    held = [slot for slot in _values_among(slots) if state.get(slot.key) is not None]
    present = tuple(slot for slot in slots if any(slot.key in (s.key, s.key + Int8.SUFFIX) for s in held))
    result: State = {slot.key: _empty(slot, param) for slot in present}
    cut, values = tiling.read(state.get(tiling.KEY), param), {}
    for slot in held:
        value, scale = state[slot.key], slot.key + Int8.SUFFIX
        coded = isinstance(slot.encoding, Int8)
        if is_coded(value) and coded and (scale not in result or cut == tiling.choose(param)):
            for key in (slot.key, scale) if scale in result else (slot.key,):
                result[key].copy_(shards.placed_like(state[key], result[key]))
            continue
        value = recoding.decode(slot, state, cut, param) if is_coded(value) else value
        value = shards.placed_like(value, param) if slot.per == "element" else value
        if coded:
            values[slot.key] = value.to(param.device)
        else:
            result[slot.key].copy_(value)
    if values:
        recoding.encode(values, result, present, param)
    return result | _record(param, present)


def conform(state: State, param: Tensor, slots: tuple[Slot, ...], description: str) -> bool:
    """Create what is missing from `state`, and convert what no longer suits `param`, as after `model.to`.

    Returns whether any of the algorithm's own slots had to be created.
    """
    state.setdefault("step", 0)
    if all(slot.key != COMPENSATION.key for slot in slots):
        state.pop(COMPENSATION.key, None)
    created = any(
        state.get(slot.key) is None for slot in _values_among(slots) if slot.key != COMPENSATION.key
    )
    found = {slot.key for slot in check_all(state, param, slots, description)}
    kept = {key: state[key] for key in found if param.is_meta or not state[key].is_meta}
    record = _record(param, slots)
    suits = all(
        kept[slot.key].dtype is slot.encoding.dtype and _lies_like(slot, kept[slot.key], param)
        for slot in slots
        if slot.key in kept
    )
    if not suits or any(state.get(key, value) != value for key, value in record.items()):
        kept = converted(kept | {tiling.KEY: state.get(tiling.KEY)}, param, slots)
    for key in keys_of(slots) - {slot.key for slot in slots}:
        state.pop(key, None)
    for slot in slots:
        state[slot.key] = kept[slot.key] if slot.key in kept else _empty(slot, param).zero_()
    state.update(record)
    return created


def _values_among(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    return tuple(slot for slot in slots if slot.per != "block")


def _record(param: Tensor, slots: tuple[Slot, ...]) -> State:
    """Scales mean nothing without the cuts that they were made for."""
    cut = tiling.choose(param) if any(slot.per == "block" for slot in slots) else None
    return {tiling.KEY: tuple(cut)} if cut else {}


def _empty(slot: Slot, param: Tensor) -> Tensor:
    if slot.per == "tensor":
        return torch.empty((), dtype=slot.encoding.dtype, device=param.device)  # the same on every rank
    if slot.per == "block" and (cut := tiling.choose(param)):
        return tiling.empty_scales(cut, param, slot.encoding.dtype)
    return torch.empty_like(param, dtype=slot.encoding.dtype)


def _lies_like(slot: Slot, value: Tensor, param: Tensor) -> bool:
    if slot.per == "tensor":
        return value.device == param.device
    if not shards.placed_alike(value, param):
        return False
    value, param = local_shard(value), local_shard(param)
    if value.device != param.device:
        return False
    if slot.per == "block":
        return value.is_contiguous()
    return layout.same_strides(value, param) if layout.is_dense(param) else layout.is_dense(value)
