"""Which strategies release works under, and how it takes over from DDP's wrapper."""

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from torch.nn.parallel import DistributedDataParallel

from lightning_stable_opt import torch_private
from lightning_stable_opt.backward import collectors, ddp, groups
from lightning_stable_opt.plugin import compat
from lightning_stable_opt.plugin.compat import both
from lightning_stable_opt.plugin.timeline import Role, Subscriber, Timeline

_T = TypeVar("_T")

# Exactly these: a subclass may reduce or step in a way of its own, as DeepSpeed's does.
_SUPPORTED = both("strategies", "SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_REFUSED = both("strategies", "FSDPStrategy", "DeepSpeedStrategy")


def is_supported(strategy: Strategy) -> bool:
    return type(strategy) in _SUPPORTED


def refuse_unsupported(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, _REFUSED):
        raise RuntimeError(
            f"{type(trainer.strategy).__name__} is not supported: FSDP1 and DeepSpeed flatten parameters and "
            "keep gradients from them, so per-tensor norms would be wrong and nothing could be released. Use "
            'ModelParallelStrategy with FSDP2 (fully_shard), or strategy="ddp".'
        )


def has_ddp_wrapper(strategy: Strategy) -> bool:
    return isinstance(strategy.model, DistributedDataParallel)


def needs_ddp_wrapper(strategy: Strategy) -> bool:
    """Whether the wrapper was asked for more than averaging every gradient."""
    wrapper = strategy.model
    return isinstance(wrapper, DistributedDataParallel) and bool(
        compat.customises_ddp(strategy)
        or torch_private.reduces_in_its_own_way(wrapper)
        or wrapper.parameters_to_ignore
        or wrapper.mixed_precision
    )


def on_any_rank(trainer: Trainer, flags: list[int]) -> list[int]:
    if trainer.world_size == 1 or not is_supported(trainer.strategy):
        return flags
    assert dist.group.WORLD is not None
    return groups.agreement(dist.group.WORLD, trainer.strategy.root_device).largest(list(map(int, flags)))


class DDPReplacement(Subscriber):
    """DDP after its wrapper has checked and broadcast the model, and been dropped to free its buckets."""

    ROLE = Role.REPLICATION

    def __init__(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        assert isinstance(strategy.model, DistributedDataParallel)
        self._group = strategy.model.process_group
        self.ranks = groups.agreement(self._group, strategy.root_device)
        self._wrappers_bucket_bytes = strategy.model.bucket_bytes_cap
        # DDP's default of 25 MiB would leave a small model little to save.
        is_default = strategy.model.bucket_bytes_cap_default
        self.bucket_bytes = ddp.BUCKET_BYTES if is_default else self._wrappers_bucket_bytes
        self.had_second_copy = not strategy.model.gradient_as_bucket_view
        self._broadcasts = strategy.model.broadcast_buffers
        self._trainer, self._timeline = trainer, Timeline.of(trainer)
        self._buffers_due = True
        strategy.model = trainer.lightning_module
        gc.collect()  # the wrapper refers to itself

    def around_forward(self, run: Callable[[], _T]) -> _T:
        # The wrapper's rule: buffers are broadcast before the first forward after a synchronised backward.
        if self._buffers_due:
            self.broadcast_buffers()
        # Under manual optimization Lightning never tells it of one.
        automatic = self._trainer.lightning_module.automatic_optimization
        self._buffers_due = torch.is_grad_enabled() and automatic and self._timeline.syncs
        # Uncut, a compiled model would deliver all gradients at the end, and nothing would overlap backward.
        with torch_private.compiling_for_ddp(self._wrappers_bucket_bytes):
            return run()

    around_validation = around_forward

    def order_for(self, params: Sequence[torch.Tensor]) -> ddp.Order:
        """For gradients that are complete already."""
        return ddp.agree([], params, self.ranks, self.bucket_bytes)[1]

    def reducer(self, order: ddp.Order, sink: collectors.Sink) -> ddp.Reducer:
        group = self._group
        if order.meets_collectives:
            group = groups.for_gradients(group, self._trainer.strategy.root_device)
        return ddp.Reducer(order, group, sink)

    def average_others(self, optimized: list[torch.Tensor]) -> None:
        """Average the gradients that this backward does not release, also those of no optimizer."""
        held = set(map(id, optimized))
        module = self._trainer.lightning_module
        others = [param for param in module.parameters() if param.requires_grad and id(param) not in held]
        if others and self._timeline.syncs:
            collectors.drain(others, self.reducer(self.order_for(others), collectors.put_back))

    def broadcast_buffers(self) -> None:
        """Through `.data`, since a graph that awaits its backward may have saved one."""
        buffers = self._trainer.lightning_module.buffers() if self._broadcasts else ()
        if tensors := [buffer.data for buffer in buffers if buffer.numel()]:
            torch_private.broadcast_from_first(tensors, self._group, ddp.BUCKET_BYTES)
