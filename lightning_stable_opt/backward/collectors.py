"""Taking gradients off parameters as autograd finishes them, and handing them on."""

import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_stable_opt import torch_private
from lightning_stable_opt.optim import checks, shards
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.update import Stepper
from lightning_stable_opt.torch_private import gradient_of, local_shard, set_gradient

Sink = Callable[[list[Tensor], list[Tensor]], None]  # takes parameters and their gradients

# On an accelerator a step's launches cost more than its arithmetic. So gradients are bundled up to a
# sixteenth of their total, but to at least this size, and at most 16 times it.
BUNDLE_BYTES = {"cuda": 4 * 2**20}
# On a CPU a large gradient is stepped at once, while it is in the cache. But a call costs as much as 100,000
# elements do. So small gradients are bundled up to a sixteenth of what the backward has given so far, and at
# most `_CPU_BUNDLE`. That starts after so many bytes or so many tensors.
_CPU_BUNDLE, _BUNDLE_FROM, _BUNDLE_FROM_TENSOR = 2**19, 2**20, 64

_FSDP_WAITS_FOR_COPIES = torch.__version__ >= "2.13"
LATE_ARRIVAL = (
    "before torch 2.13, FSDP2 announces an offloaded gradient before it has reached the CPU. Upgrade torch, "
    "or use CPUOffloadPolicy(pin_memory=False)."
)
UNKNOWN_FSDP = (
    "this torch has changed FSDP2's internals ({}). Use a newer version of this package, or torch 2.13."
)


class Collector(Protocol):
    """The way from a hook to a sink, for one backward."""

    most_held: int  # bytes of gradients that it had taken and not yet passed on

    def add(self, param: Tensor) -> None:
        """Take `param.grad`, leaving None."""

    def finish(self) -> None:
        """Pass on all that remains."""


class Bundler:
    """The collector for gradients that are final on this process."""

    def __init__(self, sink: Sink, units: Mapping[int, list[Tensor]] | None = None, total: int = 0) -> None:
        """`units` is what `units_of` gives, and `total` the bytes of all the gradients."""
        self.most_held = 0
        self._sink, self._units, self._total = sink, units or {}, total
        # Stepping shards takes a collective, so nothing that differs between ranks may decide when.
        self._plain, self._shards = Bundle(), Bundle()
        self._unit: list[Tensor] | None = None
        self._unit_size = self._given = self._count = self._limit = 0

    def add(self, param: Tensor) -> None:
        if type(param) is not torch.nn.Parameter and shards.is_distributed(param):
            self._add_shard(param)
            return
        bundle = self._plain
        if id(param) in bundle.held:
            self._pass_on(bundle)  # the sink can then refuse the second gradient
        if not bundle.held:
            self._limit = bundle_bytes(param, self._total, self._given, self._count)
        is_sparse = bundle.take_from(param, param.nbytes).layout is not torch.strided
        if bundle.size >= self._limit or is_sparse:
            self._pass_on(bundle)

    def _add_shard(self, param: Tensor) -> None:
        """A unit's gradients come in a row, as views of one tensor. So waiting for the last is free."""
        bundle, unit = self._shards, self._units.get(id(param))
        if unit is None or unit is not self._unit or id(param) in bundle.held:
            self._pass_on(bundle)  # of a unit that had unused parameters
            self._unit, self._unit_size = unit, sum(each.requires_grad for each in unit or ())
        bundle.take_from(param, gradient_bytes(param))
        if len(bundle.held) >= self._unit_size:
            self._pass_on(bundle)

    def finish(self) -> None:
        self._pass_on(self._shards)
        self._pass_on(self._plain)

    def _pass_on(self, bundle: "Bundle") -> None:
        if bundle.held:
            self.most_held = max(self.most_held, self._plain.size + self._shards.size)
            self._given, self._count = self._given + bundle.size, self._count + len(bundle.held)
            bundle.size = 0
            params = [param for param, _, _ in bundle.held.values()]
            self._sink(params, bundle.hand_over(params))


def bundle_bytes(param: Tensor, total: int, given: int, tensors: int) -> int:
    """The size at which a bundle is passed on, once a backward has `given` bytes in so many `tensors`."""
    if least := BUNDLE_BYTES.get("cpu" if param.is_cpu else param.device.type):
        return min(max(total // 16, least), 16 * least)
    return min(given // 16, _CPU_BUNDLE) if given >= _BUNDLE_FROM or tensors >= _BUNDLE_FROM_TENSOR else 0


class Bundle:
    """Gradients that have been taken off their parameters, each with the stream that made it.

    Autograd runs each hook on the stream of that parameter's forward, and FSDP2 on a stream of its own.
    """

    def __init__(self) -> None:
        self.held: dict[int, tuple[Tensor, Tensor, torch.Stream | None]] = {}  # by the parameter's id
        self.size = 0

    def take_from(self, param: Tensor, size: int) -> Tensor:
        grad = gradient_of(param)
        assert grad is not None
        set_gradient(param, None)
        self.held[id(param)] = param, grad, current_stream(grad)
        self.size += size
        return grad

    def hand_over(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Their gradients, safe to use on the current stream."""
        made = [self.held.pop(id(param))[1:] for param in params]
        take_over(made)
        return [grad for grad, _ in made]


def current_stream(tensor: Tensor) -> torch.Stream | None:
    """The current stream of the tensor's device, or None where there is only one."""
    return torch.accelerator.current_stream(tensor.get_device()) if tensor.is_cuda or tensor.is_xpu else None


def take_over(made: Iterable[tuple[Tensor, torch.Stream | None]]) -> None:
    """Make tensors safe to use, and then to free, on the current streams. The host does not wait."""
    latest = here = None
    for tensor, stream in made:
        if stream is None:
            continue
        if latest is None or stream != latest:
            latest, here = stream, current_stream(tensor)
            if here is not None and here != stream:
                here.wait_stream(stream)
        if here is not None and here != stream:
            # Or the allocator would hand the memory out again while this stream still reads it.
            local_shard(tensor).record_stream(here)


def units_of(model: torch.nn.Module, params: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """By the id of each of `params` that FSDP2 shards, those of them that it reduces together."""
    ours = set(map(id, params))
    units = ([param for param in unit if id(param) in ours] for unit in torch_private.fsdp_units(model))
    return {id(param): unit for unit in units for param in unit}


def arrives_too_late(params: Iterable[Tensor]) -> bool:
    """Whether FSDP2 calls hooks while an offloaded gradient is still being copied to the CPU."""
    return not _FSDP_WAITS_FOR_COPIES and any(
        shards.is_offloaded(param) and local_shard(param).is_pinned() for param in params
    )


def gradient_bytes(param: Tensor) -> int:
    """The size of `param`'s gradient on this rank."""
    if type(param) is torch.nn.Parameter:
        return param.nbytes
    return 0 if is_lazy(param) else local_shard(param).nbytes


def hooked(params: Iterable[Tensor], receive: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Have `receive` called with each trainable parameter whose gradient is complete, in this block alone.

    So no other backward can train the model, new and unfrozen parameters need no care, and an error leaves
    nothing behind.
    """
    lock = threading.Lock()  # autograd has a thread for each GPU that a model is spread over

    def hook(param: Tensor) -> None:
        if gradient_of(param) is not None:  # a custom backward may return None
            with lock:
                receive(param)

    return torch_private.gradient_hook([param for param in params if param.requires_grad], hook)


def collect(
    backward: Callable[[], object],
    params: Sequence[Tensor],
    collector: Collector,
    held: Container[int] = (),
    on_complete: Callable[[Tensor], None] = lambda param: None,
) -> int:
    """Run `backward`, leave no gradient on `params`, and return the most bytes of complete gradients.

    The parameters whose ids are `held` keep their gradients until backward ends.
    """

    def receive(param: Tensor) -> None:
        on_complete(param)
        if id(param) not in held:
            collector.add(param)

    with hooked(params, receive):
        backward()
    left = bytes_on(params)
    drain(params, collector)
    return left + collector.most_held


def bytes_on(params: Iterable[Tensor]) -> int:
    """Of the gradients that are on these parameters."""
    return sum(gradient_bytes(param) for param in params if gradient_of(param) is not None)


def drain(params: Sequence[Tensor], collector: Collector) -> None:
    """Hand over the gradients that no hook announced, such as those of earlier micro-batches."""
    # The list is made first, since a sink may put gradients back.
    for param in [param for param in params if gradient_of(param) is not None]:
        collector.add(param)
    collector.finish()


def put_back(params: list[Tensor], grads: Sequence[Tensor | None]) -> None:
    """The sink for a step that is not released."""
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def hiding_writes(sink: Sink, shared: Set[int]) -> Sink:
    """For parameters that share a version with others, which autograd would take to be changed as well."""

    def hidden(params: list[Tensor], grads: list[Tensor]) -> None:
        with torch_private.versions_kept(param for param in params if id(param) in shared):
            sink(params, grads)

    return hidden if shared else sink


def sparse_embedding(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Tensor | None:
    """A trained weight whose gradient will be sparse."""
    trained = {id(param) for param in parameters_in(optimizer) if param.requires_grad}
    embeddings = (
        each for each in model.modules() if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)
    )
    return next((each.weight for each in embeddings if each.sparse and id(each.weight) in trained), None)


def prepare(model: torch.nn.Module, optimizer: torch.optim.Optimizer, stepper: Stepper) -> None:
    """Refuse now what would otherwise fail halfway through a backward, with some weights already stepped."""
    stepper.prepare_for_hooks(model)
    if not stepper.takes_sparse and (weight := sparse_embedding(model, optimizer)) is not None:
        raise checks.sparse_gradient(stepper.names.describe(weight))
