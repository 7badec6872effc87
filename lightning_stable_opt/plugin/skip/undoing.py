"""What a forward leaves behind when its backward is not to count."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_stable_opt.torch_private import copy_each


class RunningStatistics:
    """A copy of batch norm's. One NaN in them would spoil every later validation."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [each for each in model.modules() if hasattr(each, "track_running_stats")]
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []

    @torch.no_grad()
    def save(self) -> None:
        buffers = [each for module in self._modules for each in module.buffers(False) if not is_lazy(each)]
        if list(map(id, buffers)) != list(map(id, self._buffers)):
            self._buffers, self._copies = buffers, list(map(torch.clone, buffers))
        elif buffers:
            copy_each(self._copies, buffers)

    def restore(self) -> None:
        # Through `data`, since the graph of another loss may hold them, and does not use them in training.
        for buffer, copy in zip(self._buffers, self._copies, strict=True):
            buffer.data.copy_(copy)


@contextmanager
def zero_gradients(model: nn.Module) -> Iterator[None]:
    """A backward in this block adds zeros. Scaling the loss by 0 would leave NaN as it is."""
    with ExitStack() as hooks:
        for param in model.parameters():
            if param.requires_grad:
                hooks.enter_context(param.register_hook(lambda g: None if g is None else torch.zeros_like(g)))
        yield


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps some weights gathered until backward, and would go on using them after a step."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
