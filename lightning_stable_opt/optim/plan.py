"""The one builder of every step: sort tensors into batches, measure, add up the shards, apply.

Sorting and checking cost more than a small tensor's arithmetic. So they are done once for each list of
parameters, be it a whole model, a bucket or one tensor from a hook. Later steps only confirm that nothing has
changed. They work on whole columns with `map`, since a Python loop would be most of their time.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from itertools import compress, count, cycle, repeat
from operator import attrgetter, getitem, ne
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels import layout, selection, spec
from lightning_stable_opt.kernels.spec import Algorithm, Backend, Batch, Clipping, Kind, Scalars, Slot
from lightning_stable_opt.optim import checks, shards
from lightning_stable_opt.optim.parameters import Names
from lightning_stable_opt.optim.report import Report, indices
from lightning_stable_opt.optim.state import State
from lightning_stable_opt.torch_private import guard_for, has_own_memory, local_shard

_MOST_PLANNED = 50_000  # tensors; a model with experts steps another subset each time
_signature = attrgetter("signature")
# A number for each tuple of values, which is quicker to compare.
_signatures: dict[tuple[Hashable, ...], int] = defaultdict(count().__next__)


class Settings(dict[int, Scalars]):
    """A group's checked options. As a mapping, it gives the scalars for a tensor that has taken n steps."""

    def __init__(
        self, algorithm: Algorithm, options: spec.Options, backend: str, part: spec.MicroBatch | None = None
    ) -> None:
        algorithm = algorithm.for_micro_batch(part) if part else algorithm
        self.algorithm, self.options, self.backend, self.micro_batch = algorithm, options, backend, part
        zeros = [not options[key] for key in algorithm.state_options]
        precision = options.get("state_dtype"), options.get("kahan_sum")
        self.signature = _signatures[(algorithm, backend, *precision, *zeros)]  # all that a plan depends on

    def __missing__(self, taken: int) -> Scalars:
        return self.setdefault(taken, self.for_step(taken, fresh=False))

    def for_step(self, taken: int, fresh: bool) -> Scalars:
        step = checks.step_count("A tensor's step count", taken) + 1
        scalars, micro = self.algorithm.scalars(self.options, step, fresh), self.micro_batch
        return scalars if micro is None else self.algorithm.micro_batch_scalars(scalars, micro)


class Work(NamedTuple):
    """All that one step is given. Each list has an entry for each tensor."""

    params: list[Tensor]
    weights: list[Tensor]  # the parameters again, except where only gradients are measured
    grads: list[Tensor]
    states: list[State]
    settings: list[Settings]
    numbers: list[int]  # with the step count, these seed the rounding
    names: Names = Names()  # for messages
    clipping: Clipping | None = None
    factors: Tensor | None = None  # these two are `Batch`'s
    sizes: bool = False

    def at(self, positions: list[int]) -> "Work":
        factors = self.factors
        factors = None if factors is None else factors[indices(tuple(positions), factors.device)]
        lists = [[column[at] for at in positions] for column in self[:6]]
        return Work._make([*lists, self.names, self.clipping, factors, self.sizes])


# Makes a parameter's state ready to step. Returns its slots, and whether it had to create any.
Prepare = Callable[[Tensor, State, Settings, Names], tuple[tuple[Slot, ...], bool]]


@dataclass(slots=True)
class _PlannedBatch:
    """What lasts of one batch. It holds no tensor."""

    positions: list[int] | None  # in the work; None for all
    kind: Kind
    backend: Backend
    rounds: bool
    unchanged: Callable[..., bool]
    first: int  # of the tensors to check. Where only gradients are measured, the weights repeat them
    extents: spec.Extents
    addresses: list[int]  # at the last step, of the tensors that are checked
    packed: array  # the same, as a batch has them


class _Plan(NamedTuple):
    signatures: list[int]
    sharded: bool
    batches: list[_PlannedBatch]


_Job = tuple[list[Tensor], Backend, Batch]


class Planner:
    """Checks all the tensors of a step before it writes any."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self._planned = 0

    def step(
        self, work: Work, between_passes: Callable[[Algorithm, Report], None] | None = None
    ) -> list[Report]:
        """`between_passes` may change the sums."""
        checks.not_capturing()
        jobs, sharded = self._jobs(work)
        if sharded or between_passes:
            reports = _measure(work, jobs)
            for (params, backend, batch), report in zip(jobs, reports, strict=True):
                if between_passes:
                    between_passes(batch.kind.algorithm, report)
                backend.apply(batch, report.stats)
                torch.autograd.graph.increment_version(batch.tensors[: len(params)])
            if work.sizes:
                measured = [Report(params, stats[:, spec.WEIGHT_SQUARES :]) for params, stats in reports]
                _add_up_shards(work.params, measured)
        else:
            reports = [Report(params, backend.step(batch)) for params, backend, batch in jobs]
        # Autograd cannot see a raw write. Told of it, it raises where it would use a weight that has changed.
        torch.autograd.graph.increment_version(work.params)
        if not (work.settings and (micro := work.settings[0].micro_batch) and not micro.last):
            for state in work.states:
                state["step"] += 1
        return reports

    def measure(self, work: Work) -> list[Report]:
        """Run the read-only pass alone."""
        return _measure(work, self._jobs(work)[0])

    def _jobs(self, work: Work) -> tuple[list[_Job], bool]:
        key = *map(id, work.params), work.settings[0].algorithm if work.settings else None
        plan = self._plans.get(key)
        if plan is not None and not plan.sharded and (jobs := _fill(plan, work)):
            return jobs, False
        with torch.no_grad():
            sharded = shards.any_distributed(work.weights)
            if sharded:
                work = work._replace(grads=list(map(shards.placed_like, work.grads, work.weights)))
                if plan is not None and plan.sharded and (jobs := _fill(plan, work)):
                    return jobs, True
            plan, fresh = self._build(work, sharded)
        self._planned += len(key)
        if self._planned > _MOST_PLANNED and len(self._plans) > 1:
            self._plans, self._planned = {}, len(key)
        self._plans[key] = plan
        return _fill(plan, work, fresh), sharded

    def _build(self, work: Work, sharded: bool) -> tuple[_Plan, set[int]]:
        """Returns a plan, and the ids of the states whose slots are new."""
        members: dict[tuple[Kind, str], list[int]] = {}
        fresh = set()
        for at, (param, weight, grad, state, settings) in enumerate(zip(*work[:5], strict=True)):
            if grad.layout is not torch.strided:
                raise checks.sparse_gradient(work.names.describe(param))
            slots, created = self._prepare(param, state, settings, work.names)
            if created:
                fresh.add(id(state))
            tensors = [local_shard(each) for each in (weight, grad, *(state[slot.key] for slot in slots))]
            kind = Kind(settings.algorithm, tensors[0].device, weight.dtype, slots)
            kind = kind if layout.is_flat(tensors, kind.tensors) else kind._replace(flat=False)
            members.setdefault((kind, settings.backend), []).append(at)
        batches = []
        for (kind, requested), positions in members.items():
            some = work.at(positions)
            tensors, totals = _tensors(some, kind, sharded), [weight.numel() for weight in some.weights]
            extents = spec.Extents.of(kind, tensors, totals)
            first = 0 if kind.algorithm.updates else len(totals)
            backend = selection.choose(requested, kind, max(map(Tensor.numel, tensors[: len(totals)])))
            subset, guard = positions if len(members) > 1 else None, guard_for(tensors[first:])
            batches.append(
                _PlannedBatch(subset, kind, backend, kind.rounds, guard, first, extents, [], array("q"))
            )
        return _Plan(list(map(_signature, work.settings)), sharded, batches), fresh


def _tensors(work: Work, kind: Kind, sharded: bool) -> list[Tensor]:
    """A batch's tensors. What is missing, or is spread otherwise than its weight, is None."""
    tensors: list = work.weights + work.grads
    for slot in kind.slots:
        tensors += map(dict.get, work.states, repeat(slot.key))
    if sharded:
        tensors = list(map(shards.local_if_alike, tensors, cycle(work.weights)))
    return tensors


def _fill(plan: _Plan, whole: Work, fresh: Container[int] | None = None) -> list[_Job]:
    """This step's batches, or none if the plan no longer holds. A new plan comes with `fresh`."""
    if list(map(_signature, whole.settings)) != plan.signatures:
        return []
    jobs = []
    for planned in plan.batches:
        work = whole if planned.positions is None else whole.at(planned.positions)
        tensors = _tensors(work, planned.kind, plan.sharded)
        checked = tensors[planned.first :] if planned.first else tensors
        counts: list = list(map(dict.get, work.states, repeat("step")))
        # torch's guard fails for a tensor that it is given twice.
        if fresh is None and (None in counts or not planned.unchanged(*checked)):
            return []
        addresses = list(map(Tensor.data_ptr, checked)) if planned.kind.flat else []
        if addresses != planned.addresses or not addresses:
            _check_memory(planned, checked, addresses, work)
            planned.addresses, planned.packed = addresses, array("q", addresses[: planned.first] + addresses)
        scalars = list(map(getitem, work.settings, counts))
        if fresh:
            for at, state in enumerate(work.states):
                if id(state) in fresh:
                    scalars[at] = work.settings[at].for_step(counts[at], fresh=True)
        extents = planned.extents
        if plan.sharded:  # the guard sees only this rank's shards
            extents = extents._replace(totals=array("q", [weight.numel() for weight in work.weights]))
        hashes = (spec.noise_seed(int(n) + 1, number) for n, number in zip(counts, work.numbers, strict=True))
        seeds = array("q", hashes) if planned.rounds else extents.totals  # without rounding, any will do
        factors = None if work.factors is None else work.factors.to(planned.kind.device)
        batch = Batch(
            planned.kind, tensors, planned.packed, extents, seeds, scalars, work.clipping, factors, work.sizes
        )
        jobs.append((work.params, planned.backend, batch))
    return jobs


def _check_memory(planned: _PlannedBatch, tensors: list[Tensor], addresses: list[int], work: Work) -> None:
    """Resizing a storage moves it, so a tensor that is where it was need not be looked at."""
    suspects = (
        map(ne, addresses, planned.addresses or repeat(None)) if addresses else map(has_own_memory, tensors)
    )
    for at in compress(count(), suspects):
        if not layout.fits_its_storage(tensors[at]):
            column, place = divmod(planned.first + at, len(work.params))
            key, name = planned.kind.tensors[column].key, work.names.describe(work.params[place])
            raise ValueError(
                f"The {key!r} of {name} has no memory for its elements: its storage was freed or shrunk. "
                "If it is offloaded, bring it back first."
            )


def _measure(work: Work, jobs: list[_Job]) -> list[Report]:
    reports = [Report(params, backend.measure(batch)) for params, backend, batch in jobs]
    _add_up_shards(work.params, reports)
    return reports


def _add_up_shards(params: list[Tensor], reports: list[Report]) -> None:
    if not shards.any_distributed(params):
        return
    if len(reports) == 1:
        shards.add_up(*reports[0])
    else:
        # Ranks agree on the order of the parameters, but perhaps not on how they fall into batches.
        rows = {id(p): row for report in reports for p, row in zip(*report, strict=True)}
        shards.add_up(params, [rows[id(param)] for param in params])
