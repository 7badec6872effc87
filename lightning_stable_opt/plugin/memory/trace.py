"""The allocations of one step on one device: what each is, who made it, and when it came and went."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt.optim.parameters import parameters_in, plain_name
from lightning_stable_opt.plugin.timeline import Phase
from lightning_stable_opt.torch_private import local_shard, tensors_in

KINDS = "weights", "state", "gradients", "activations", "other"
WEIGHTS, STATE, GRADIENTS, ACTIVATIONS, OTHER = KINDS
_PASS_GRADIENTS_ON = ("add", "clone", "_to_copy")

Span = tuple[float, int, int]  # so many bytes, from one operator's number up to another's


@dataclass(slots=True, eq=False)
class Allocation:
    size: int
    dtype: torch.dtype
    kind: str
    module: str  # the innermost that ran, or the one with the parameter; "" outside all
    start: int = 0
    end: int = sys.maxsize
    phase: Phase = Phase.BETWEEN_STEPS  # STEPPING also for a step inside backward
    operator: str = ""  # for the optimizer's state, its key
    columns: int = 0  # the length of the last dimension
    arrived: int | None = None  # when a gradient reached its parameter
    sources: tuple["Allocation", ...] = ()  # of a sum or a copy in backward
    optimizer: Optimizer | None = None  # whose state it is

    def span(self, factor: float = 1) -> Span:
        return self.size * factor, self.start, self.end


class Trace:
    """Time is counted in operators. Only weak references to the memory are held."""

    def __init__(self, model: nn.Module, device: torch.device, phase: Callable[[], Phase]) -> None:
        self.allocations: list[Allocation] = []
        self.phases: list[Phase] = [Phase.BETWEEN_STEPS]  # of each operator
        self.blocks: dict[str, str] = {}  # for each module, the outermost block of a stack that it lies in
        self._model, self._device, self._phase = model, device, phase
        self._alive: dict[int, tuple[Allocation, weakref.ref]] = {}  # by the storage's id
        self._gathered: dict[int, torch.UntypedStorage] = {}  # which FSDP2 empties with no operator
        self._names: dict[int, str] = {}  # of modules, and of each parameter's module

    @property
    def now(self) -> int:
        return len(self.phases) - 1

    def bytes_over_time(self, spans: Iterable[Span]) -> np.ndarray:
        sizes, *times = np.array([(0, 0, 0), *spans], float).T
        length = self.now + 2
        taken, freed = (np.bincount(each.clip(0, length - 1).astype(int), sizes, length) for each in times)
        return (taken - freed).cumsum()[:-1]

    def restart(self) -> None:
        """Forget all but what is alive."""
        self.allocations, self.phases = [each for each, _ in self._alive.values()], self.phases[:1]
        for each in self.allocations:
            each.start, each.arrived, each.sources, each.phase = 0, 0, (), Phase.BETWEEN_STEPS
            each.kind = OTHER if each.kind == ACTIVATIONS else each.kind

    def take_stock(self, optimizers: list[Optimizer], callbacks: Iterable[object]) -> None:
        """Find what they and the model hold. It counts as there from the start."""
        for callback, value in ((each, value) for each in callbacks for value in vars(each).values()):
            value = [*value.parameters(), *value.buffers()] if isinstance(value, nn.Module) else value
            self._hold(value, OTHER, type(callback).__name__)  # such as an average of the weights
        stacks = set()  # lists of like blocks, such as a transformer's layers
        for name, module in self._model.named_modules():
            self._names[id(module)] = name = plain_name(name)
            parent, children = name.rpartition(".")[0], list(module.children())
            self.blocks[name] = self.blocks.get(parent) or name * (parent in stacks)
            is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(set(map(type, children))) == 1
            if is_list and children[1:] and list(children[0].children()):
                stacks.add(name)
            for tensor in (*module.parameters(False), *module.buffers(False)):
                self._hold(tensor, WEIGHTS, self._names.setdefault(id(tensor), name))
        for optimizer in optimizers:
            for param, state in optimizer.state.items():
                for key, value in state.items() if isinstance(state, dict) else ():
                    for each in self._hold(value, STATE, self._names.get(id(param), "")):
                        each.operator, each.optimizer = key, optimizer

    def _hold(self, value: object, kind: str, module: str) -> list[Allocation]:
        held = list(self._find(value, kind))
        for each in held:
            each.kind, each.module, each.start, each.phase = kind, module, 0, Phase.BETWEEN_STEPS
        return held

    def add_missing(self, optimizer: Optimizer, share: float, gradients: bool) -> None:
        """What a first step that failed had yet to allocate. Its state is a `share` of the weights."""
        sizes = {p: local_shard(p).nbytes for p in parameters_in(optimizer) if p.requires_grad}
        if begun := sum(size for param, size in sizes.items() if optimizer.state.get(param)):
            share = sum(each.size for each in self.allocations if each.optimizer is optimizer) / begun
        for param, size in sizes.items():
            new = partial(Allocation, dtype=param.dtype, module=self._names.get(id(param), ""))
            if not optimizer.state.get(param):
                self.allocations += [new(int(share * size), kind=STATE, optimizer=optimizer)]
            if gradients and not begun and torch_private.gradient_of(param) is None:
                self.allocations += [new(size, kind=GRADIENTS, start=self.now, arrived=self.now)]

    def record(self, operator: str, inputs: object, outputs: object) -> None:
        """Inputs count too, since compiled code and extensions allocate without an operator."""
        for key in list(self._gathered):
            if (storage := self._gathered.get(key)) is not None and not storage.nbytes():
                self._end(key)
        node = torch_private.running_node()
        param = node.variable if type(node) is torch_private.LEAF_NODE else None  # type: ignore[union-attr]
        self.phases.append(phase := self._phase() if param is None else Phase.STEPPING)
        kind = ACTIVATIONS if phase in (Phase.FORWARD, Phase.BACKWARD) else OTHER
        given = list(self._find(inputs, kind if param is None else ACTIVATIONS))
        if operator == "_to_copy" and given and given[0].kind == WEIGHTS:
            kind = OTHER  # autocast's copy, which does not grow with the batch
        elif operator == "empty_like" and phase is Phase.STEPPING and given and given[0].kind == WEIGHTS:
            kind = GRADIENTS  # decoded from 8 bits
        for made in self._find(outputs, kind, operator):
            if made.start == self.now and phase is Phase.BACKWARD and operator in _PASS_GRADIENTS_ON:
                made.sources = tuple(given)
        for each in given if param is not None else ():
            if each.kind == ACTIVATIONS:
                each.arrived = self.now
                _mark_gradient(each, self._names.get(id(param), ""))

    def end_backward(self, start: int) -> None:
        """What a backward leaves behind are gradients, in whatever form."""
        for each, _ in self._alive.values():
            if each.start > start and each.kind in (ACTIVATIONS, OTHER):
                each.kind, each.arrived = GRADIENTS, each.start

    def _find(self, value: object, kind: str, operator: str = "") -> Iterator[Allocation]:
        """Its tensors' allocations, which are noted if they are new. A slice of a data set is passed over."""
        for tensor in (each for each in tensors_in(value) if each.device.type == self._device.type):
            storage = tensor.untyped_storage()
            key, size = id(storage), storage.nbytes()
            if key in self._alive and self._alive[key][0].size != size:
                self._end(key)
            if key not in self._alive:
                if not size or not (kind in (WEIGHTS, STATE) or 2 * tensor.nbytes >= size):
                    continue
                new = Allocation(size, tensor.dtype, kind, self._running_module(), self.now)
                new.phase, new.operator, new.columns = self.phases[-1], operator, (*tensor.shape[-1:], 1)[0]
                self.allocations.append(new)
                self._alive[key] = new, weakref.ref(storage, partial(self._end, key))
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._names:
                self._alive[key][0].kind, self._gathered[key] = WEIGHTS, weakref.proxy(storage)
            yield self._alive[key][0]

    def _end(self, key: int, _: object = None) -> None:
        self._gathered.pop(key, None)
        if key in self._alive:
            self._alive.pop(key)[0].end = self.now + 1

    def _running_module(self) -> str:
        """From the call stack, since hooks on the modules would change what torch.compile compiles."""
        names = (self._names.get(id(module)) for module in torch_private.running_modules())
        return next(filter(None, names), "")


def _mark_gradient(allocation: Allocation, module: str) -> None:
    """With the parts that it was summed from, such as those of a tied weight."""
    pending = [allocation]
    while pending:
        if (each := pending.pop()).kind == ACTIVATIONS:
            each.kind, each.module = GRADIENTS, module
            pending += each.sources
