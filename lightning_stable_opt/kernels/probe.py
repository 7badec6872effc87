"""A small trial of a back end against the torch back end, before it is trusted with a model.

A kernel that is right in Triton's interpreter can still be miscompiled for some GPU. The reference runs on
the CPU, so that it shares no fault with the device. The probe reads its results back, and so waits for the
device, as no step does.
"""

import math
from array import array

import torch
from torch import Tensor

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.spec import COMPENSATION, Backend, Batch, Item, Kind, noise_seed
from lightning_stable_opt.kernels.torch_backend import Piece, TorchBackend

CLIPPING = spec.Clipping(unscale=0.5, factor=0.7, limit=0.6)
RAGGED = 2048 + 77  # a full block and the start of another

_CPU = torch.device("cpu")
_SLACK = 1e-5  # for float32 arithmetic on numbers near 1, with sums taken in another order
_FLIPS = 0.02  # the share of 16-bit elements that may round the other way for that reason


class Disagreement(RuntimeError):
    """A back end's result is not the torch back end's."""


def check(backend: Backend) -> None:
    """Raise unless `backend` steps its kind of tensors as the torch back end does."""
    kind = backend.kind
    first, *others = kind.algorithm.examples
    ragged, empty, spoilt = (sample(kind, first, size) for size in (RAGGED, 0, 3))
    spoilt.tensors["grad"][..., 1] = math.nan
    compare(backend, Batch.of(kind, [*(sample(kind, other, 130) for other in others), empty, ragged]))
    clipping = None if kind.keeps_sum else CLIPPING
    compare(backend, Batch.of(kind, [ragged, spoilt], clipping)._replace(sizes=True), offset=1)
    compare(backend, Batch.of(kind, [ragged])._replace(sizes=True))  # aligned blocks have code of their own
    factors = None if kind.keeps_sum else torch.tensor([0.3, -1.0], dtype=torch.float64, device=_CPU)
    small = [sample(kind, first, size) for size in (130, 7)]
    compare(backend, Batch.of(kind, small)._replace(factors=factors))
    if kind.has_blocks:
        compare(backend, Batch.of(kind, [sample(kind, first, 9 * width, rows=9) for width in (200, 256)]))


def sample(kind: Kind, scalars: spec.Scalars, size: int, rows: int = 1) -> Item:
    """An item on the CPU with values near 1, which depend only on the arguments. `rows` is for blocks."""
    generator = torch.Generator().manual_seed(size)
    tensors: dict[str, Tensor] = {}
    coded: dict[str, Tensor] = {}
    for slot in kind.tensors:
        if slot.per == "block":
            columns = max(math.ceil(size / rows / spec.SCALED), 1)
            tensors[slot.key] = torch.zeros(rows, columns, dtype=slot.encoding.dtype, device=_CPU)
            continue
        shape = (rows, size // rows) if kind.has_blocks else (size,)
        value = torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)
        if slot.key == COMPENSATION.key:
            value *= tensors["weight"] * torch.finfo(kind.weight_dtype).eps / 8
        value = value if slot.signed else value.square() / 4
        tensors[slot.key] = value.to(slot.encoding.dtype)
        if not slot.encoding.dtype.is_floating_point:
            coded[slot.key] = value
    item = Item(tensors, scalars, noise_seed(1, size), size)
    piece = Piece(item._replace(seed=0), kind.tensors)
    piece.pending = coded
    piece.flush()
    return item


def copy_to(batch: Batch, device: torch.device, offset: int = 0) -> Batch:
    """A copy on `device`, in which each gradient starts `offset` elements past an aligned address."""
    tensors = []
    for at, tensor in enumerate(batch.tensors):
        skip = offset if at // len(batch.seeds) == 1 else 0
        room = torch.empty(skip + tensor.numel(), dtype=tensor.dtype, device=device)
        tensors.append(room[skip:].view(tensor.shape).copy_(tensor))
    factors = None if batch.factors is None else batch.factors.to(device)
    kind, addresses = batch.kind._replace(device=device), array("q", map(Tensor.data_ptr, tensors))
    return batch._replace(kind=kind, tensors=tensors, addresses=addresses, factors=factors)


def compare(backend: Backend, batch: Batch, offset: int = 0) -> None:
    """Step copies of a batch of samples with `backend` and with the torch back end. Raise if they differ."""
    ours, theirs = copy_to(batch, batch.kind.device, offset), copy_to(batch, _CPU)
    run = "step" if batch.kind.algorithm.updates else "measure"
    stats = getattr(backend, run)(ours).cpu().double()
    expected = getattr(TorchBackend(theirs.kind), run)(theirs)
    name = batch.kind.algorithm.name
    if not stats.isclose(expected, rtol=_SLACK, atol=0, equal_nan=True).all():
        raise Disagreement(f"under {name} the statistics are {stats.tolist()}, not {expected.tolist()}")
    for slot in batch.kind.tensors:
        if slot.key == COMPENSATION.key:
            continue
        found, wanted = _values(ours, slot.key), _values(theirs, slot.key)
        floor = 0 if slot.per == "block" else _SLACK  # scales are not near 1
        close = found.isclose(wanted, rtol=_SLACK, atol=floor, equal_nan=True)
        if slot.encoding.dtype.is_floating_point:
            eps = torch.finfo(slot.encoding.dtype).eps
            adjacent = found.isclose(wanted, rtol=eps, atol=floor, equal_nan=True)
        else:
            adjacent = (found - wanted + 1) % 256 <= 2
        wrong = int((~close).sum())
        if wrong > _FLIPS * len(close) or not (close | adjacent).all():
            raise Disagreement(f"under {name}, {wrong} of {len(close)} elements of {slot.key} are wrong")


def _values(batch: Batch, key: str) -> Tensor:
    """One tensor of every item, end to end. A weight counts with its compensation, which offsets a flip."""
    values = torch.cat([item.tensors[key].cpu().double().flatten() for item in batch.items])
    if key == "weight" and any(slot.key == COMPENSATION.key for slot in batch.kind.slots):
        lost = (Piece(item, batch.kind.tensors)[COMPENSATION.key] for item in batch.items)
        values += torch.cat([each.cpu().double().flatten() for each in lost])
    return values
