"""What a back end is given and what it returns.

A step is two passes over a `Batch`. `measure` reads, and gives sums that add across shards. `apply` turns
each tensor's sums into a scale, then writes state and weights. Both speak through `stats`, a tensor with a
row for each item and the columns below.
"""

import hashlib
import math
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_stable_opt.kernels.values import Values

# Written by measure. g is the unscaled gradient, and u is g after clipping: what the update uses.
ABS = 0  # Σ|g|
SQUARES = 1  # Σg²
USED_SQUARES = 2  # Σu²
OWN_SUM = 3  # whatever else the algorithm's scale needs
SUMS = 4
# Written by apply.
RATIO = 4  # what `Algorithm.ratio_name` names, or NaN
CLIPPED = 5  # 1 where the algorithm limited its own update
SKIPPED = 6  # 1 where the sums were not finite and nothing was written
# Written by apply where `Batch.sizes` asks for them, and 0 for a tensor that was skipped.
WEIGHT_SQUARES = 7  # Σw², before the step
UPDATE_SQUARES = 8  # Σ(new w − w)², weight decay included, before any rounding to 16 bits
COLUMNS = 9

# Stochastic rounding repeats exactly and never touches torch's generator. Element i of a tensor gets the
# random 32-bit word `seed + i·STRIDE`. The seed is a strong hash that is new on every step, so the word is
# uniform, which makes the rounding unbiased.
STRIDE = 0x9E3779B1  # odd, and near 2³²/φ, so that neighbours get words far apart
WEIGHT_SHIFT = 8  # where in the word the 16 bits that round a weight begin; each slot names its own
_MASK_64, _ZERO = 2**64 - 1, array("q", [0])

Options = Mapping[str, Any]  # a parameter group, whose values torch leaves untyped
Scalars = tuple[float, ...]  # an update rule's own NamedTuple, which must have the field `skip_nonfinite`
_S = TypeVar("_S", bound=Scalars)


@dataclass(frozen=True)
class Floats:
    """The encoding that stores each value in `dtype`, rounded stochastically if that has 16 bits."""

    dtype: torch.dtype


SCALED = 128  # elements that share a scale


@dataclass(frozen=True)
class Int8:
    """The encoding that stores each value in one byte, rounded stochastically.

    A tensor is cut into rows in the order of its memory, and each row into blocks of `SCALED`. A slot's
    scales are a bfloat16 matrix with an entry for each block, and their shape says how many rows there are.

    - An unsigned slot keeps its square root as a float with 4 bits of mantissa. The code counts such floats
      up from the scale, which is about 255 below the block's largest, and never 0. The grid does not move
      with the scale, so a value that has not changed is not rounded again.
    - A signed slot counts in 127ths of the scale, its block's largest magnitude. If it has a `bound`, it
      is first divided by that slot's stored root, so rounding cannot make their quotient large.
    - The compensation counts in 254ths of the gap between its weight and the next, and needs no scale.
    """

    dtype: ClassVar[torch.dtype] = torch.int8

    SUFFIX: ClassVar[str] = "_scale"
    # Bits of float32.
    LEAST_ROOT: ClassVar[int] = (127 - 60) << 23  # its square is well clear of the slow subnormals
    MOST_ROOT: ClassVar[int] = ((127 + 64) << 23) - (1 << 19)  # the last whose square is finite
    # Half a number's bits plus this, cut to 4 bits of mantissa, is up to three steps above its root. So a
    # block's scale need not wait for the roots.
    ABOVE_ROOT: ClassVar[int] = (127 << 22) + (1 << 19)
    LEAST_SCALE: ClassVar[int] = (127 - 100) << 23
    INFINITY: ClassVar[int] = 255 << 23
    # Adding this leaves a number's code in bits 14 to 21 of the float, and its fraction below them.
    FIXED_POINT: ClassVar[float] = 768.0

    @classmethod
    def slots(cls, plain: "tuple[Slot, ...]") -> "tuple[Slot, ...]":
        """`plain` in this encoding, followed by the scales."""
        scaled = [slot for slot in plain if slot.key != COMPENSATION.key]
        return (
            *(slot._replace(encoding=cls()) for slot in plain),
            *(Slot(slot.key + cls.SUFFIX, Floats(torch.bfloat16), "block", signed=False) for slot in scaled),
        )


@dataclass(frozen=True)
class SignedRoots(Int8):
    """The encoding of a sum of gradients: the code ±k stands for ±(k/127)² times its block's scale.

    The scale is the block's largest magnitude, as a float32. Steps are fine near 0, so small elements keep
    their meaning beside large ones. Rounding is between the two neighbouring values, so it has no bias.
    A NaN or an infinity becomes the scale, and so spreads to its block.
    """

    TOP: ClassVar[float] = 127.0**2


Encoding = Floats | Int8


class Slot(NamedTuple):
    """One entry of a tensor's state."""

    key: str
    encoding: Encoding
    per: Literal["element", "block"] = "element"  # scales are kept per block
    noise_shift: int = 0  # which 16 bits of an element's random word round it
    signed: bool = True
    required: bool = True  # whether saved state that lacks it is incomplete
    bound: str = ""  # an unsigned slot, of whose square root this one is a small multiple at most


# Kahan's: the true weight is weight + compensation. bfloat16 for float16 weights too, in which what is left
# of a small weight's update would underflow.
COMPENSATION = Slot("kahan_comp", Floats(torch.bfloat16), noise_shift=WEIGHT_SHIFT, required=False)


class MicroBatch(NamedTuple):
    """Where one gradient of a tensor stands in a step whose gradients are accumulated in the state."""

    earlier: int  # how many of this step's gradients it has had
    last: bool  # whether its weight moves now
    size: int  # the number of micro-batches in the step
    has_gradient: bool = True  # False where zeros stand in, so that the weight can move


class Algorithm(Generic[_S]):
    """An update rule. Nothing outside its own file asks which one it is.

    Its formulas are written for one element, and every back end runs them: torch on tensors, and Numba and
    Triton once, while compiling, on `Traced` numbers. They get the scalars `s`, the item's tensors `x`, and
    the clipped gradient `g`.
    """

    name: str
    measured: tuple[str, ...] = ("grad",)  # the tensors that the measure pass uses
    fields: tuple[str, ...] = ()  # of its scalars
    examples: tuple[Scalars, ...] = ((),)  # for the probe: large steps, which between them take every branch
    state_options: tuple[str, ...] = ()  # its slots depend on whether these options are zero
    updates = True  # False where there is only the measure pass
    can_step_moments_only = False  # whether a step at a rate of 0 is a way to accumulate a micro-batch

    def slots(self, options: Options, encoding: Encoding) -> tuple[Slot, ...]:
        """The state that a tensor needs. `encoding` is the one that the group asks for its moments."""
        return ()

    def scalars(self, options: Options, step: int, fresh: bool) -> Scalars:
        """The numbers for a tensor's `step`-th step. `fresh` says that its slots have just been created."""
        return ()

    def gradient(self, x: "Values") -> Tensor:
        """What the measure pass takes the norms of."""
        return x["grad"]

    def own_sum(self, s: _S, x: "Values", g: Tensor) -> Tensor:
        """An element's term of OWN_SUM."""
        return g.new_full((), 0)

    def decide(self, s: _S, squares: Tensor, own: Tensor, total: float) -> tuple[Tensor, ...]:
        """From a tensor's Σu², own sum and size: the two factors for `update`, RATIO and CLIPPED."""
        raise NotImplementedError

    def verdict(self, s: _S, squares: Tensor, own: Tensor, total: float) -> tuple[Tensor, ...]:
        """What `decide` gives, and then SKIPPED."""
        *numbers, clipped = self.decide(s, squares, own, total)
        skipped = ~(squares + own).isfinite() & (s.skip_nonfinite > 0)  # type: ignore[attr-defined]
        return *numbers, clipped & ~skipped, skipped

    def update(self, s: _S, x: "Values", g: Tensor, w: Tensor, first: Tensor, second: Tensor, /) -> Tensor:
        """Store the new state, and return the change of the weight `w`."""
        raise NotImplementedError

    def ratio_name(self, options: Options) -> str | None:
        """What the RATIO column holds for this group, as the logs call it."""
        return None

    def obstacle_to_accumulating(self, options: Options) -> str | None:
        """Why this group cannot accumulate micro-batches in its state, and what to change."""
        return None

    def for_micro_batch(self, micro: MicroBatch) -> "Algorithm":
        """The algorithm that takes this micro-batch, over the same slots."""
        return self

    def micro_batch_scalars(self, scalars: _S, micro: MicroBatch) -> _S:
        raise NotImplementedError

    def adjust_sums(self, stats: Tensor, earlier: Tensor, coherence: Tensor) -> None:
        """Make a micro-batch's sums stand for the whole step's, in place.

        `earlier` holds each item's own sums of the step so far. `coherence` is its last accumulated
        gradient's norm, as a share of the sum of its micro-batches' norms.
        """
        raise NotImplementedError


class Kind(NamedTuple):
    """What the items of one batch have in common, and so what selects a kernel."""

    algorithm: Algorithm
    device: torch.device
    weight_dtype: torch.dtype
    slots: tuple[Slot, ...]
    flat: bool = True  # whether raw pointers are safe: see `layout.is_flat`

    @property
    def rounds(self) -> bool:
        """Whether anything is rounded stochastically, and so needs a seed."""
        dtypes = self.weight_dtype, *(slot.encoding.dtype for slot in self.slots)
        return any(dtype.itemsize <= 2 for dtype in dtypes)

    @property
    def keeps_sum(self) -> bool:
        """Whether the measure pass works on a sum of gradients. It then takes no clipping."""
        return bool(self.slots) and not self.algorithm.updates

    @property
    def record(self) -> tuple[str, ...]:
        """The names of an item's numbers in `Batch.records`."""
        return "clips", *Clipping._fields, *self.algorithm.fields

    @property
    def has_blocks(self) -> bool:
        return bool(self.slots) and self.slots[-1].per == "block"

    @property
    def tensors(self) -> tuple[Slot, ...]:
        """The weight, the gradient and the state, in the order in which a `Batch` holds them."""
        floats = Floats(self.weight_dtype)
        return Slot("weight", floats, noise_shift=WEIGHT_SHIFT), Slot("grad", floats), *self.slots


class Clipping(NamedTuple):
    """What happens to a gradient as it is loaded: g = grad·unscale, u = clamp(g·factor, ±limit).

    u is rounded to the gradient's dtype, so that it has the bits that torch's in-place clipping gives.
    """

    unscale: float = 1.0
    factor: float = 1.0
    limit: float = math.inf


NO_CLIPPING = Clipping()


class Item(NamedTuple):
    """All that a step needs for one weight. All tensors are local: no DTensor gets this far."""

    tensors: dict[str, Tensor]  # by the keys of `Kind.tensors`
    scalars: Scalars
    seed: int  # 32 bits, for stochastic rounding
    total: int  # elements over all shards


class Extents(NamedTuple):
    """The sizes of a batch's items, which last from step to step."""

    lengths: array  # where there are scales, as if every block were full
    totals: array  # elements over all shards
    rows: array  # where there are scales: the elements in a row of each item, then the blocks in one

    @classmethod
    def of(cls, kind: Kind, tensors: list[Tensor], totals: list[int]) -> "Extents":
        lengths, rows = [weight.numel() for weight in tensors[: len(totals)]], []
        if kind.has_blocks:
            shapes = [scales.shape for scales in tensors[-len(totals) :]]
            rows = [length // (shape[0] or 1) for length, shape in zip(lengths, shapes, strict=True)]
            rows += [columns for _, columns in shapes]
            lengths = [shape.numel() * SCALED for shape in shapes]
        return cls(array("q", lengths), array("q", totals), array("q", rows))


class Batch(NamedTuple):
    """One or more items of one kind, as a list for each field. An item may have no elements."""

    kind: Kind
    tensors: list[Tensor]  # every item's weight, then every item's gradient, and so on
    addresses: array  # of `tensors`, if the kind is flat
    extents: Extents
    seeds: array
    scalars: list[Scalars]
    clipping: Clipping | None
    # On the device. Each item's takes the place of `clipping.factor`; a negative one makes u zero.
    factors: Tensor | None = None
    sizes: bool = False  # whether apply also sums the squares of the weights and of their changes

    @classmethod
    def of(cls, kind: Kind, items: Sequence[Item], clipping: Clipping | None = None) -> "Batch":
        tensors = [item.tensors[slot.key] for slot in kind.tensors for item in items]
        extents = Extents.of(kind, tensors, [item.total for item in items])
        addresses = array("q", map(Tensor.data_ptr, tensors))
        seeds = array("q", [item.seed for item in items])
        return cls(kind, tensors, addresses, extents, seeds, [item.scalars for item in items], clipping)

    @property
    def items(self) -> list[Item]:
        keys, count = [slot.key for slot in self.kind.tensors], len(self.seeds)
        return [
            Item(dict(zip(keys, self.tensors[place::count], strict=True)), *numbers)
            for place, numbers in enumerate(zip(self.scalars, self.seeds, self.extents.totals, strict=True))
        ]

    def records(self, typecode: Literal["f", "d"]) -> tuple[array, array]:
        """The records end to end, and where each item's begins. The caller puts in the `factors`."""
        before = self.clipping is not None or self.factors is not None, *(self.clipping or NO_CLIPPING)
        if self.factors is None and self.scalars.count(self.scalars[0]) == len(self.scalars):
            return array(typecode, before + self.scalars[0]), _ZERO * len(self.scalars)
        numbers, starts, latest, start = array(typecode), array("q"), None, 0
        for scalars in self.scalars:
            if scalars is not latest or self.factors is not None:  # neighbours mostly share a set
                latest, start = scalars, len(numbers)
                numbers.fromlist([*before, *scalars])
            starts.append(start)
        return numbers, starts


class Backend(ABC):
    """The kernels for one kind.

    No method writes to a gradient or waits for a device, and no result depends on the rest of a batch.
    """

    name: ClassVar[str]

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    @classmethod
    def takes(cls, kind: Kind) -> bool:
        """Whether this back end has kernels for such tensors."""
        return True

    @abstractmethod
    def measure(self, batch: Batch) -> Tensor:
        """Return new `stats` on the batch's device, with the sums filled in and zeros elsewhere."""

    @abstractmethod
    def apply(self, batch: Batch, stats: Tensor) -> None:
        """Update state and weights by the sums in the contiguous `stats`, and fill its other columns."""

    def step(self, batch: Batch) -> Tensor:
        """Both passes, where no shards need summing in between. A back end may interleave them."""
        stats = self.measure(batch)
        self.apply(batch, stats)
        return stats


class _Supply(list[Tensor]):
    """A list that can be referred to weakly."""


_supplies: dict[int, weakref.ref[_Supply]] = {}  # by the number of rows


def blank_stats(rows: int) -> Tensor:
    """Zeros on the CPU, whatever torch's default device.

    Small ones are made many at a time. One made in each hook would outlive the gradient that it lay beside,
    and keep malloc from giving that gradient's memory to the next.
    """
    if rows > 8:
        return torch.from_numpy(np.zeros((rows, COLUMNS)))
    if not (supply := _supplies[rows]() if rows in _supplies else None):
        supply = _Supply(torch.from_numpy(np.zeros((32, rows, COLUMNS))).unbind())
        _supplies[rows] = weakref.ref(supply)
    stats = supply.pop()
    vars(stats)["supply"] = supply  # the rest go when those in use do
    return stats


def noise_seed(step: int, tensor: int) -> int:
    """Hash a step count and a tensor's number to 32 bits, with SplitMix64's finaliser."""
    x = (step * 0x9E3779B97F4A7C15 + tensor * 0xD1B54A32D192ED03) & _MASK_64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return x >> 32


def stats_dtype(device: torch.device) -> torch.dtype:
    """float64, where the device is sure to have it."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def cache_name(*facts: object) -> str:
    """A name for compiled code that changes with `facts` and with any source file of the kernels.

    The compilers' caches miss some changes in other files, and would run old kernels after an upgrade.
    """
    return hashlib.sha256(_sources() + repr(facts).encode()).hexdigest()[:16]


@cache
def _sources() -> bytes:
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
