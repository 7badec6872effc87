"""Which strategies release works under, and how it takes over from DDP's wrapper."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from torch.nn.parallel import DistributedDataParallel

from lightning_stable_opt import torch_private
from lightning_stable_opt.backward import ddp, engine, groups
from lightning_stable_opt.plugin import compat
from lightning_stable_opt.plugin.compat import both
from lightning_stable_opt.plugin.patches import Patches

# Exactly these: a subclass may reduce or step in a way of its own, as DeepSpeed's does.
_SUPPORTED = both("strategies", "SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_REFUSED = {
    "FSDP1 (FSDPStrategy)": both("strategies", "FSDPStrategy"),
    "DeepSpeed": both("strategies", "DeepSpeedStrategy"),
}


def is_supported(strategy: Strategy) -> bool:
    return type(strategy) in _SUPPORTED


def refuse_unsupported(trainer: Trainer) -> None:
    for name, classes in _REFUSED.items():
        if isinstance(trainer.strategy, classes):
            raise RuntimeError(
                f"{name} is not supported: it flattens parameters and keeps gradients from them, so "
                "per-tensor norms would be wrong and nothing could be released. Use ModelParallelStrategy "
                'with FSDP2 (fully_shard), or strategy="ddp".'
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


class Unwrapped:
    """DDP after its wrapper has checked and broadcast the model, and been dropped to free its buckets."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        strategy = trainer.strategy
        assert isinstance(strategy.model, DistributedDataParallel)
        self.group = groups.for_gradients(strategy.model.process_group, strategy.root_device)
        self.voters = groups.voters(strategy.model.process_group, strategy.root_device)
        self._wrappers_bucket_bytes = strategy.model.bucket_bytes_cap
        # DDP's default of 25 MiB would leave a small model little to save.
        is_default = strategy.model.bucket_bytes_cap_default
        self.bucket_bytes = ddp.BUCKET_BYTES if is_default else self._wrappers_bucket_bytes
        self.had_second_copy = not strategy.model.gradient_as_bucket_view
        self._broadcasts = strategy.model.broadcast_buffers
        self._trainer = trainer
        self._buffers_due = self._syncs = True
        strategy.model = trainer.lightning_module
        gc.collect()  # the wrapper refers to itself
        patches.wrap(strategy, "training_step", self._forward)
        patches.wrap(strategy, "validation_step", self._forward)
        patches.wrap(strategy, "block_backward_sync", self._without_sync)

    @contextmanager
    def _without_sync(self, original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        was, self._syncs = self._syncs, False
        try:
            with original():
                yield
        finally:
            self._syncs = was

    def _forward(self, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        # The wrapper's rule: buffers are broadcast before the first forward after a synchronised backward.
        if self._buffers_due:
            self.broadcast_buffers()
        # Under manual optimization Lightning never tells it of one.
        automatic = self._trainer.lightning_module.automatic_optimization
        self._buffers_due = torch.is_grad_enabled() and automatic and self._syncs
        # Uncut, a compiled model would deliver all gradients at the end, and nothing would overlap backward.
        with torch_private.compiling_for_ddp(self._wrappers_bucket_bytes):
            return step(*args, **kwargs)

    def average_others(self, optimized: list[torch.Tensor]) -> None:
        """Average the gradients that this backward does not release, also those of no optimizer."""
        held = set(map(id, optimized))
        module = self._trainer.lightning_module
        others = [param for param in module.parameters() if param.requires_grad and id(param) not in held]
        if others and self._syncs:
            _, order = ddp.agree([], others, self.voters, self.bucket_bytes)
            engine.drain(others, ddp.Reducer(order, self.group, ddp.put_back))

    def broadcast_buffers(self) -> None:
        if self._broadcasts:
            ddp.broadcast_buffers(self._trainer.lightning_module, self.group)
