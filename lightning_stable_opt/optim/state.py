"""The tensors that an optimizer keeps for a parameter: which there are, their encodings, and their layout."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels import layout, spec
from lightning_stable_opt.kernels.spec import COMPENSATION, Algorithm, Floats, Int8, Item, Options, Slot
from lightning_stable_opt.kernels.torch_backend import Piece, pieces
from lightning_stable_opt.optim import shards
from lightning_stable_opt.torch_private import has_own_memory, local_shard

State = dict[str, Any]  # "step", a tensor for each slot, and whatever else a user keeps there
_TILING = "blocks"  # the key of a `Tiling` in a tensor's state, where it is a plain tuple
SMALLEST = 4096  # elements that get 8 bits; biases and norms are sensitive, and hold little memory
SHORTEST_ROW = 40  # of a sharded tensor; from here two scales add at most 0.1 bytes an element
_SEED = spec.noise_seed(0, 0) + 1  # for conversions to 8 bits; any constant, since they happen once


class Tiling(NamedTuple):
    """The whole tensor, with its dimensions in `order`, is read as rows of `width` elements.

    Each row is cut into `segments` of `segment` elements, and each of those into blocks that share a
    scale. No block crosses the edge of a shard, so the scales are sharded as the weight is.
    """

    width: int
    segment: int
    segments: int
    order: tuple[int, ...]

    def scale_shape(self, elements: int) -> tuple[int, int]:
        return elements // self.width, self.segments * math.ceil(self.segment / spec.SCALED)


def slots_for(algorithm: Algorithm, options: Options, dtype: torch.dtype) -> tuple[Slot, ...]:
    """The slots of a parameter of this dtype that keeps floats."""
    own = torch.float32 if dtype is torch.float16 else dtype  # g² underflows in float16
    wanted = options["state_dtype"]
    slots = algorithm.slots(options, Floats(wanted if wanted and wanted.is_floating_point else own))
    return (*slots, COMPENSATION) if dtype.itemsize == 2 and options["kahan_sum"] is not False else slots


def slots_of(algorithm: Algorithm, options: Options, param: Tensor) -> tuple[Slot, ...]:
    slots = slots_for(algorithm, options, param.dtype)
    return Int8.slots(slots) if options["state_dtype"] is Int8.dtype and tiling_of(param) else slots


def keys_of(slots: tuple[Slot, ...]) -> set[str]:
    """Every key that these slots can take up, in any encoding and for a weight of any dtype."""
    coded = Int8.slots((*_values_among(slots), COMPENSATION))
    return {slot.key for slot in coded} | {_TILING for slot in coded if slot.per == "block"}


def is_coded(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is Int8.dtype


def _check(state: State, key: str, shape: tuple[int, ...], description: str) -> None:
    value, subject = state.get(key), f"The optimizer state {key!r} of {description}"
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
        _check(state, slot.key, param.shape, description)
    scales = [slot for slot in Int8.slots(tuple(found)) if slot.per == "block"]
    codes = [slot.key.removesuffix(Int8.SUFFIX) for slot in scales]
    if not any(is_coded(state[key]) or key + Int8.SUFFIX in state for key in codes):
        return found
    subject = f"The 8-bit optimizer state of {description}"
    cut = _saved_tiling(state.get(_TILING), param)
    if cut is None:
        raise ValueError(f"{subject} has {_TILING!r} = {state.get(_TILING)!r}, which does not fit it")
    for slot, key in zip(scales, codes, strict=True):
        _check(state, slot.key, cut.scale_shape(param.numel()), description)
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
    cut, values = _saved_tiling(state.get(_TILING), param), {}
    for slot in held:
        value, scale = state[slot.key], slot.key + Int8.SUFFIX
        coded = isinstance(slot.encoding, Int8)
        if is_coded(value) and coded and (scale not in result or cut == tiling_of(param)):
            for key in (slot.key, scale) if scale in result else (slot.key,):
                result[key].copy_(shards.placed_like(state[key], result[key]))
            continue
        value = _decode(slot, state, cut, param) if is_coded(value) else value
        value = shards.placed_like(value, param)
        if coded:
            values[slot.key] = value.to(param.device)
        else:
            result[slot.key].copy_(value)
    if values:
        _encode(values, result, present, param)
    return result | _record(param, present)


def conform(state: State, param: Tensor, slots: tuple[Slot, ...], description: str) -> bool:
    """Create what is missing from `state`, and convert what no longer suits `param`, as after `model.to`.

    Returns whether any of the algorithm's own slots had to be created.
    """
    state.setdefault("step", 0)
    found = {slot.key for slot in check_all(state, param, slots, description)}
    kept = {key: state[key] for key in found if param.is_meta or not state[key].is_meta}
    record = _record(param, slots)
    suits = all(
        kept[slot.key].dtype is slot.encoding.dtype and _lies_like(slot, kept[slot.key], param)
        for slot in slots
        if slot.key in kept
    )
    if not suits or any(state.get(key, value) != value for key, value in record.items()):
        kept = converted(kept | {_TILING: state.get(_TILING)}, param, slots)
    for key in keys_of(slots) - {slot.key for slot in slots}:
        state.pop(key, None)
    for slot in slots:
        state[slot.key] = kept[slot.key] if slot.key in kept else _empty(slot, param).zero_()
    state.update(record)
    return any(slot.key not in found for slot in _values_among(slots) if slot.key != COMPENSATION.key)


def _values_among(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    return tuple(slot for slot in slots if slot.per != "block")


def _record(param: Tensor, slots: tuple[Slot, ...]) -> State:
    """Scales mean nothing without the cuts that they were made for."""
    cut = tiling_of(param) if any(slot.per == "block" for slot in slots) else None
    return {_TILING: tuple(cut)} if cut else {}


def _lies_like(slot: Slot, value: Tensor, param: Tensor) -> bool:
    if not shards.placed_alike(value, param) or local_shard(value).device != local_shard(param).device:
        return False
    value, param = local_shard(value), local_shard(param)
    if slot.per == "block":
        return value.is_contiguous()
    return layout.same_strides(value, param) if layout.is_dense(param) else layout.is_dense(value)


def tiling_of(param: Tensor) -> Tiling | None:
    """None for a tensor that keeps full state."""
    elements, order = param.numel(), layout.memory_order(param)
    if elements < SMALLEST:
        return None
    width = elements // param.shape[order[0]]
    if not shards.is_distributed(param):
        # One long row has no ragged blocks. Rows of whole blocks come to the same, and suit shards too.
        width = elements if width % spec.SCALED else width
        return Tiling(width, width, 1, order)
    cuts = [(getattr(placement, "dim", 0), at) for at, placement in enumerate(param.placements)]
    across = [(dimension, param.device_mesh.size(at)) for dimension, at in cuts if dimension != 0]
    if width < SHORTEST_ROW or not param.is_contiguous() or [each for each, _ in across] not in ([], [1]):
        return None
    segments = across[0][1] if across else 1
    segment = math.ceil(param.shape[1] / segments) * (width // param.shape[1])
    if segment % spec.SCALED == 0 and segment * segments == width:
        segment, segments = width, 1
    return Tiling(width, segment, segments, order)


def _saved_tiling(saved: object, param: Tensor) -> Tiling | None:
    """None unless `saved` describes a tensor of this shape."""
    match saved:
        case [int(width), int(segment), int(segments), [*order]] if min(width, segment, segments) > 0:
            fits = param.numel() % width == 0 and segment * segments >= width
            dimensions = tuple(at for at in order if isinstance(at, int))
            if fits and sorted(dimensions) == list(range(param.ndim)):
                return Tiling(width, segment, segments, dimensions)
    return None


def _empty(slot: Slot, param: Tensor) -> Tensor:
    dtype, tiling = slot.encoding.dtype, tiling_of(param) if slot.per == "block" else None
    if tiling is None:
        return torch.empty_like(param, dtype=dtype)
    shape = tiling.scale_shape(param.numel())
    if not shards.is_distributed(param):
        return torch.empty(shape, dtype=dtype, device=param.device)
    from torch.distributed.tensor import DTensor

    mesh, local = param.device_mesh, local_shard(param)
    segments = math.prod(mesh.size(at) for at, each in enumerate(param.placements) if getattr(each, "dim", 0))
    own = torch.empty(len(local), shape[1] // segments, dtype=dtype, device=local.device)
    scales = DTensor.from_local(own, mesh, param.placements, shape=torch.Size(shape), stride=(shape[1], 1))
    # `from_local` has moved them to the mesh's device, and an offloaded shard is on the CPU.
    return scales.to(local.device)


def _decode(slot: Slot, coded: dict[str, Tensor], tiling: Tiling | None, param: Tensor) -> Tensor:
    """One slot's values, for the whole tensor. Shards are gathered, since their blocks may lie otherwise."""
    if slot.key == COMPENSATION.key:
        weight = shards.whole(param.detach())
        tensors = {"weight": weight, slot.key: shards.whole(coded[slot.key]).to(weight.device)}
        return Piece(Item(tensors, (), 0, 0)).decode(slot)
    assert tiling is not None
    keys = [key for key in (slot.key, slot.bound) if key]
    codes = {key: shards.whole(coded[key]).permute(tiling.order).reshape(-1, tiling.width) for key in keys}
    scales = {key + Int8.SUFFIX: shards.whole(coded[key + Int8.SUFFIX]) for key in keys}
    segments = []
    for at in range(tiling.segments):
        tensors = {key: each[:, at * tiling.segment :][:, : tiling.segment] for key, each in codes.items()}
        tensors |= {key: each.chunk(tiling.segments, 1)[at] for key, each in scales.items()}
        segments.append(Piece(Item(tensors | {"weight": param}, (), 0, 0)).decode(slot))
    ordered = torch.cat(segments, 1).view([param.shape[at] for at in tiling.order])
    return ordered.permute([tiling.order.index(at) for at in range(param.ndim)])


def _encode(
    values: dict[str, Tensor], into: dict[str, Tensor], slots: tuple[Slot, ...], param: Tensor
) -> None:
    """Fill the 8-bit slots of `into`. All tensors are spread over the ranks as `param` is."""
    tensors = {key: local_shard(each) for key, each in into.items()} | {"weight": local_shard(param).detach()}
    for slot in sorted(slots, key=lambda slot: bool(slot.bound)):
        if slot.key in values and isinstance(slot.encoding, Int8):
            # In the gradient's place, the values get cut as the state does.
            item = Item(tensors | {"grad": local_shard(values[slot.key])}, (), _SEED, 0)
            for piece in pieces(item, slots, writes=False):
                Piece(piece).encode(slot, piece.tensors["grad"])
