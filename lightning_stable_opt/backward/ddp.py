"""Data parallelism without DistributedDataParallel, whose buckets are a lasting copy of every gradient."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_stable_opt.backward import collectors
from lightning_stable_opt.backward.groups import RankAgreement
from lightning_stable_opt.kernels.layout import is_dense
from lightning_stable_opt.optim import checks

BUCKET_BYTES = 4 * 2**20  # unless the user has set `bucket_cap_mb`
# The bytes in flight, as a multiple of the largest bucket. So while a large one is averaged, backward can go
# on through many small ones, and the peak of memory is no higher for it.
_IN_FLIGHT = 2
_ALIGNMENT = 8  # elements; keeps every gradient in a bucket on a 16-byte boundary
_LAST = 2**40


class Order(NamedTuple):
    buckets: list[list[Tensor]]  # the same on every rank
    absent: set[int]  # ids of the parameters that only other ranks use, so that this one need not wait
    reached: set[int]  # ids of those that any rank's graph reaches
    may_wait: bool = True  # whether a rank may stop in mid-backward for a bucket that others have yet to send
    meets_collectives: bool = False  # whether the user's collectives could come between the buckets


def agree(
    flags: list[int],
    params: Sequence[Tensor],
    ranks: RankAgreement,
    bucket_bytes: int,
    arrivals: Sequence[Tensor] = (),
    held: Container[int] = (),
    runs_own_code: bool = False,
    is_compiled: bool = False,
) -> tuple[list[int], Order]:
    """In one collective, find which `flags` any rank has set, and the order in which to average gradients.

    Ranks that reduced in their own order of arrival would mix up gradients. A parameter's place is its
    latest on any rank; those that a rank holds, or that no rank's graph reaches, go last, where they hold
    nothing up. The order depends on nothing but this step's graphs, so a resumed run adds in the same order.
    """
    places = {id(param): place for place, param in enumerate(arrivals, start=2)}
    mine = [
        _LAST if id(p) in held else places.get(id(p), int(p.requires_grad or p.grad is not None))
        for p in params
    ]
    signature = hash(tuple(mine)) % 2**62
    agreed = ranks.largest([runs_own_code, is_compiled, signature, -signature, *flags, *mine])
    (own_code, compiled, highest, minus_lowest), latest = agreed[:4], agreed[4 + len(flags) :]
    placed = sorted(zip(latest, params, strict=True), key=itemgetter(0))
    reached, unreached = [p for at, p in placed if at > 1], [p for at, p in placed if at == 1]
    own = {id(p) for p, at in zip(params, mine, strict=True) if at > 1 or p.grad is not None}
    # Where graphs differ, the rank that we would wait for may itself wait in a collective of the user's.
    alike = highest == -minus_lowest
    return agreed[4 : 4 + len(flags)], Order(
        buckets_of(reached + unreached, bucket_bytes),
        absent=set(map(id, reached)) - own,
        reached=set(map(id, reached)),
        may_wait=alike or not own_code,
        meets_collectives=bool(own_code or (compiled and not alike)),
    )


def buckets_of(order: Iterable[Tensor], limit: int) -> list[list[Tensor]]:
    """Cut `order` into runs of one dtype and about `limit` bytes, sorted by when they are complete."""
    filling: dict[tuple, tuple[list[Tensor], int]] = {}
    completed: dict[int, list[Tensor]] = {}
    for param in order:
        key = (param.device, param.dtype)
        bucket, size = filling.get(key, ([], 0))
        if size + param.nbytes > limit and size >= max(limit // 16, 1):
            bucket, size = [], 0
        bucket.append(param)
        filling[key] = bucket, size + param.nbytes
        completed[id(bucket)] = completed.pop(id(bucket), bucket)  # moves it to the end
    return list(completed.values())


class Reducer:
    """The collector that averages gradients over the ranks, a bucket at a time, during one backward."""

    def __init__(self, order: Order, group: dist.ProcessGroup | None, sink: collectors.Sink) -> None:
        self.most_held = 0
        self._buckets, self._absent, self._may_wait = deque(order.buckets), order.absent, order.may_wait
        self._group, self._sink = group, sink
        self._unsent = {id(param) for bucket in order.buckets for param in bucket}
        self._taken = collectors.Bundle()  # its size also counts the buckets in flight
        self._room = _IN_FLIGHT * max(map(_bytes_of, order.buckets), default=0)  # for more buckets in flight
        self._under_way: deque[tuple[dist.Work, Callable[[], None]]] = deque()  # each with what receives it
        self._ready = 0  # how many at the head of the first bucket

    def add(self, param: Tensor) -> None:
        is_expected = id(param) in self._unsent and id(param) not in self._taken.held
        is_sparse = self._taken.take_from(param, param.nbytes).layout is not torch.strided
        if not is_expected:
            raise RuntimeError(
                f"A parameter of shape {tuple(param.shape)} got a gradient from a backward nested in the "
                "loss's, after its gradient was taken for averaging. Train without GradientRelease."
            )
        if is_sparse:
            raise checks.sparse_gradient(f"the parameter of shape {tuple(param.shape)}")
        while self._buckets and self._first_is_ready():
            self._send()

    def finish(self) -> None:
        self._may_wait = True
        while self._buckets:
            self._send()
        while self._under_way:
            self._under_way.popleft()[1]()

    def _first_is_ready(self) -> bool:
        for param in self._buckets[0][self._ready :]:
            if id(param) not in self._taken.held and id(param) not in self._absent:
                return False
            self._ready += 1
        return True

    @torch.no_grad()
    def _send(self) -> None:
        params, self._ready = self._buckets.popleft(), 0
        size, taken = _bytes_of(params), self._taken
        while self._under_way and (
            (self._may_wait and size > self._room) or self._under_way[0][0].is_completed()
        ):
            self._under_way.popleft()[1]()
        self._room -= size
        self.most_held = max(self.most_held, taken.size + size)  # with the copy that follows
        lengths = [-(-param.numel() // _ALIGNMENT) * _ALIGNMENT for param in params]
        # A copy, because a collective writes in place and autograd may still need a gradient's memory.
        flat = torch.empty(sum(lengths) + len(params), dtype=params[0].dtype, device=params[0].device)
        *stretches, used = flat.split([*lengths, len(params)])  # and a flag for each, summed over the ranks
        used.fill_(1)
        grads, is_complete, share = [], True, 1 / dist.get_world_size(self._group)
        for index, (param, stretch) in enumerate(zip(params, stretches, strict=True)):
            view = stretch[: param.numel()]
            if param.numel() < lengths[index]:
                stretch[param.numel() :].zero_()  # NCCL's check for NaN reads the padding too
            view = view.as_strided(param.shape, param.stride()) if is_dense(param) else view.view(param.shape)
            grads.append(view)
            self._unsent.remove(id(param))
            if id(param) in taken.held:
                torch.mul(taken.hand_over([param])[0], share, out=view)
            else:
                view.zero_()
                used[index].zero_()
                taken.size += param.nbytes
                is_complete = False
        work = dist.all_reduce(flat, group=self._group, async_op=True)
        stream = collectors.current_stream(flat)

        def receive() -> None:
            work.wait()  # under NCCL this makes the current stream wait, not the host
            collectors.take_over([(flat, stream)])
            # A gradient that this rank supplied was used: only otherwise must the flags be read back.
            if any(flags := [True] * len(params) if is_complete else used.tolist()):
                self._sink(list(compress(params, flags)), list(compress(grads, flags)))
            taken.size -= size
            self._room += size

        self._under_way.append((work, receive))


def _bytes_of(bucket: list[Tensor]) -> int:
    return sum(param.nbytes for param in bucket)
