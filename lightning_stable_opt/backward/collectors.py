"""Taking gradients off parameters as autograd finishes them, and handing them on."""

import threading
from collections.abc import Callable, Iterable, Set
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from lightning_stable_opt.optim import checks, shards
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.update import Stepper
from lightning_stable_opt.torch_private import local_shard, versions_kept

Sink = Callable[[list[Tensor], list[Tensor]], None]  # takes parameters and their gradients

# On a GPU a step's launches cost more than a small tensor's arithmetic, so small gradients are batched into
# one launch of this many bytes.
BUNDLE_BYTES = {"cuda": 4 * 2**20}
# On a CPU a large gradient is stepped at once, while it is in the cache. After one of `_LARGE` bytes has been
# seen, biases and norms wait for the next, since each call costs as much as 100,000 elements do.
_LARGE, _SMALL = 2**20, 2**16


class Collector(Protocol):
    """The way from a hook to a sink, for one backward."""

    held_bytes: int  # of gradients that it has taken and not yet passed on

    def add(self, param: Tensor) -> None:
        """Take `param.grad`, leaving None."""

    def finish(self) -> None:
        """Pass on all that remains."""


class Bundler:
    """The collector for gradients that are final on this process."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._params: list[Tensor] = []
        self._grads: list[Tensor] = []
        self._least = 0
        self.held_bytes = 0

    def add(self, param: Tensor) -> None:
        grad, param.grad = param.grad, None
        assert grad is not None
        size = gradient_bytes(param)
        self._params.append(param)
        self._grads.append(grad)
        self.held_bytes += size
        if size >= _LARGE:
            self._least = _SMALL
        # A shard's gradient is a view that pins its whole block's, and comes on a stream of FSDP's own.
        if self.held_bytes >= BUNDLE_BYTES.get(param.device.type, self._least) or shards.is_distributed(
            param
        ):
            self.finish()

    def finish(self) -> None:
        params, grads = self._params, self._grads
        self._params, self._grads, self.held_bytes = [], [], 0
        if params:
            self._sink(params, grads)


def gradient_bytes(param: Tensor) -> int:
    """The size of `param`'s gradient on this rank."""
    if type(param) is torch.nn.Parameter:
        return param.nbytes
    return 0 if is_lazy(param) else local_shard(param).nbytes


def attach(params: Iterable[Tensor], receive: Callable[[Tensor], None]) -> list[RemovableHandle]:
    """Have `receive` called with each trainable parameter whose gradient is complete."""
    lock = threading.Lock()  # autograd has a thread for each GPU that a model is spread over

    def hook(param: Tensor) -> None:
        if param.grad is not None:  # a custom backward may return None
            with lock:
                receive(param)

    return [param.register_post_accumulate_grad_hook(hook) for param in params if param.requires_grad]


def hiding_writes(sink: Sink, shared: Set[int]) -> Sink:
    """For parameters that share a version with others, which autograd would take to be changed as well."""

    def hidden(params: list[Tensor], grads: list[Tensor]) -> None:
        with versions_kept(param for param in params if id(param) in shared):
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
    stepper.names.add(model.named_parameters())
    if not stepper.takes_sparse and (weight := sparse_embedding(model, optimizer)) is not None:
        raise checks.sparse_gradient(stepper.names.describe(weight))
    stepper.awaits_hooks = False
