"""The first of two backwards: it finds the global norm, and any overflow, while keeping no gradient."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_stable_opt.kernels.layout import is_dense
from lightning_stable_opt.torch_private import norms_of

_LARGEST_BUFFER = 2**20  # elements; larger ones are tables and masks, which a forward only reads


class Measurement:
    """A sink that does torch's own arithmetic for clipping and unscaling, so that the bits are the same."""

    def __init__(self, unscale: float | None) -> None:
        self._unscale = unscale
        self._norms: dict[int, Tensor] = {}
        self._extremes: list[Tensor] = []

    @torch.no_grad()
    def __call__(self, params: list[Tensor], grads: list[Tensor]) -> None:
        if self._unscale is not None:
            self._extremes += [extreme for grad in grads if grad.numel() for extreme in grad.aminmax()]
            grads = [grad * self._unscale for grad in grads]
        self._norms.update(zip(map(id, params), norms_of(grads), strict=True))

    def overflowed(self) -> bool:
        device = self._extremes[0].device if self._extremes else None
        return device is not None and not torch.stack([x.to(device) for x in self._extremes]).isfinite().all()

    def norm(self, params: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm([self._norms[id(p)] for p in params if id(p) in self._norms])


def clip_factor(norm: Tensor, max_norm: float) -> float:
    """What `clip_grad_norm_` multiplies by."""
    return float((max_norm / (norm + 1e-6)).clamp(max=1.0))


def check_repeated(first: Tensor, second: Tensor) -> None:
    """Raise if the two backwards' norms differ by more than low precision explains."""
    before, after = float(first), float(second)
    if math.isfinite(before) and not math.isclose(before, after, rel_tol=0.05, abs_tol=1e-6):
        raise RuntimeError(
            f"With two_pass=True the gradient norm was {before:.4g} in the first backward and {after:.4g} in "
            "the second. Some operation's backward cannot be repeated, as when a fused kernel overwrites "
            "what it saved. This step is spoilt: resume from a checkpoint with two_pass=False."
        )


def snapshot(model: torch.nn.Module, device: torch.device) -> Callable[[], None]:
    """Return a function that undoes a backward's side effects, so that the second one meets the same world.

    A checkpointed block's extra forward moves buffers, as in batch norm and spectral norm, and a gradient
    hook may draw random numbers.
    """
    buffers = [
        each
        for each in model.buffers()
        if not is_lazy(each)
        and each.layout is torch.strided
        and each.numel() <= _LARGEST_BUFFER
        and is_dense(each)
    ]
    values = [buffer.clone() for buffer in buffers]
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    random_states = torch.get_rng_state(), accelerator.get_rng_state(device) if accelerator else None

    def restore() -> None:
        for buffer, value in zip(buffers, values, strict=True):
            buffer.data.copy_(value)  # through .data: the second backward needs the version unchanged
        torch.set_rng_state(random_states[0])
        if accelerator is not None:
            accelerator.set_rng_state(random_states[1], device)

    return restore
