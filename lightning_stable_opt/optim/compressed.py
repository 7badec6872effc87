"""Sums of gradients, kept in 8 bits until the step. `kernels.spec.SignedRoots` describes the encoding."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_stable_opt.kernels import layout
from lightning_stable_opt.kernels.algorithms import ADD_TO_SUM, DECODE_SUM, SUM_SLOTS
from lightning_stable_opt.kernels.spec import SCALED
from lightning_stable_opt.optim import norms, shards
from lightning_stable_opt.optim.plan import Planner, Settings, Work
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.state import SMALLEST, State
from lightning_stable_opt.torch_private import has_own_memory, local_shard

_CODED_DTYPES = torch.float32, torch.bfloat16, torch.float16


class GradientStore:
    """Each parameter's sum, of this rank's shard. Small and unusual gradients are summed as autograd does."""

    def __init__(self, backend: str = "auto") -> None:
        self._adding, self._decoding = (Settings(each, {}, backend) for each in (ADD_TO_SUM, DECODE_SUM))
        self._planner = Planner(lambda *_: (SUM_SLOTS, False))
        self._ordinary: dict[Tensor, Tensor] = {}
        # The slots; "step", which counts the additions; the latest "seed"; the latest "stats" and its "row".
        self._coded: dict[Tensor, State] = {}

    def __contains__(self, param: Tensor) -> bool:
        return param in self._coded or param in self._ordinary

    @property
    def nbytes(self) -> int:
        held = [state[slot.key] for state in self._coded.values() for slot in SUM_SLOTS]
        for total in self._ordinary.values():
            sparse = None if total.layout is torch.strided else total.to_sparse().coalesce()
            held += [total] if sparse is None else [sparse.values(), sparse.indices()]
        return sum(tensor.nbytes for tensor in held)

    @torch.no_grad()
    def add(self, params: list[Tensor], grads: list[Tensor], seeds: list[int]) -> None:
        """Add each gradient to its parameter's sum. Give a parameter a new seed for each step."""
        if len(set(map(id, params))) < len(params) or [p.shape for p in params] != [g.shape for g in grads]:
            raise ValueError("Each parameter must come once, with a gradient of its own shape")
        coded, dense = [], []
        for param, grad, seed in zip(params, grads, seeds, strict=True):
            grad = local_shard(shards.placed_like(grad, param))
            if (state := self._coded.get(param) or self._start(param, grad)) is None:
                self._add_ordinary(param, grad)
                continue
            if grad.layout is not torch.strided or not layout.same_strides(grad, state["sum"]):
                grad = torch.empty_like(state["sum"], dtype=grad.dtype).copy_(grad.to_dense())
            state["seed"] = seed
            coded.append(param)
            dense.append(grad)
        states = {id(local_shard(param)): self._coded[param] for param in coded}
        for report in self._run(self._adding, coded, dense):
            for row, shard in enumerate(report.params):
                state = states[id(shard)]
                state.update(step=state["step"] + 1, stats=report.stats, row=row)

    def _start(self, param: Tensor, grad: Tensor) -> State | None:
        """A sum of zero, or None for a parameter that keeps an ordinary one."""
        if param.numel() < SMALLEST or param in self._ordinary or grad.dtype not in _CODED_DTYPES:
            return None
        shard = local_shard(param)
        in_memory = all(each.is_meta or has_own_memory(each) for each in (shard, grad))
        if not (in_memory and layout.is_dense(shard)):
            return None
        codes = torch.empty_strided(shard.shape, shard.stride(), dtype=torch.int8, device=shard.device)
        scales = codes.new_zeros(1, -(-shard.numel() // SCALED) or 1, dtype=torch.float32)  # any codes mean 0
        return self._coded.setdefault(param, {"sum": codes, "sum_scale": scales, "step": 0})

    def _add_ordinary(self, param: Tensor, grad: Tensor) -> None:
        total = self._ordinary.get(param)
        if total is None:
            self._ordinary[param] = grad.clone()
        elif total.layout is not torch.strided and grad.layout is torch.strided:
            self._ordinary[param] = grad + total
        else:
            total += grad

    def _run(self, settings: Settings, params: list[Tensor], tensors: list[Tensor]) -> list[Report]:
        if not params:
            return []
        states = [self._coded[param] for param in params]
        seeds = [state["seed"] for state in states]
        # Shards stand for the parameters, so that no sums are added over the ranks yet.
        local = list(map(local_shard, params))
        work = Work(local, tensors, tensors, states, [settings] * len(params), seeds)
        return self._planner.measure(work)

    @torch.no_grad()
    def decode(self, params: list[Tensor]) -> list[Tensor]:
        """The sums as new tensors that are valid for `param.grad`. The store keeps them until `drop`."""
        grads, coded, targets = [], [], []
        for param in params:
            if (total := self._ordinary.get(param)) is not None and total.layout is not torch.strided:
                grads.append(total.clone())
                continue
            grads.append(torch.empty_like(param, dtype=getattr(param, "grad_dtype", None)))
            if total is None:
                coded.append(param)
                targets.append(local_shard(grads[-1]))
            else:
                local_shard(grads[-1]).copy_(total)
        self._run(self._decoding, coded, targets)
        return grads

    def drop(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self._coded.pop(param, None)
            self._ordinary.pop(param, None)

    def report(self, params: list[Tensor]) -> Report:
        """Σ|g| and Σg² of each whole sum, before its latest rounding. With shards, every rank must call."""
        plain = [param for param in params if param not in self._coded]
        totals = [self._ordinary[param] for param in plain]
        measured = norms.measure(list(map(local_shard, plain)), totals, self._adding.backend)
        rows = dict(zip(map(id, measured.params), measured.stats, strict=True))
        found = [
            own["stats"][own["row"]] if (own := self._coded.get(param)) else rows[id(local_shard(param))]
            for param in params
        ]
        stats = torch.stack([row.to(found[0].device) for row in found]) if found else measured.stats
        shards.add_up(params, stats)
        return Report(list(params), stats)


def stored_bytes(param: Tensor) -> int:
    """About what the store needs for this parameter's gradient."""
    if is_lazy(param):
        return 0
    shard, is_coded = local_shard(param), param.numel() >= SMALLEST and param.dtype in _CODED_DTYPES
    return shard.numel() + 4 * shard.numel() // SCALED if is_coded else shard.nbytes
