"""Running one backward twice: measuring it while keeping no gradient, and undoing its side effects."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from lightning_stable_opt.kernels.layout import is_dense
from lightning_stable_opt.kernels.spec import ABS, COLUMNS, SQUARES, stats_dtype
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.torch_private import members_of, norms_of

_LARGEST_BUFFER = 2**20  # elements; larger ones are tables and masks, which a forward only reads


class Measurement:
    """A sink that does torch's own arithmetic for clipping and unscaling, so that the bits are the same."""

    def __init__(self, unscale: float | None, with_report: bool = False) -> None:
        """Unless it is `with_report`, the L1 norms of its report are NaN."""
        self._unscale, self._with_report = unscale, with_report
        self._params: list[Tensor] = []
        self._l1_norms: list[Tensor] = []
        self._norms: dict[int, Tensor] = {}
        self._extremes: list[Tensor] = []

    @torch.no_grad()
    def __call__(self, params: list[Tensor], grads: list[Tensor]) -> None:
        if self._unscale is not None:
            self._extremes += [extreme for grad in grads if grad.numel() for extreme in grad.aminmax()]
            grads = [grad * self._unscale for grad in grads]
        self._norms.update(zip(map(id, params), norms_of(grads), strict=True))
        self._params += params
        self._l1_norms += norms_of(grads, 1) if self._with_report else ()

    def report(self) -> Report:
        device = self._params[0].device if self._params else torch.device("cpu")
        stats = torch.zeros(len(self._params), COLUMNS, dtype=stats_dtype(device), device=device)
        stats[:, ABS] = math.nan
        for column, norms in (ABS, self._l1_norms), (SQUARES, [self._norms[id(p)] for p in self._params]):
            if norms:
                stats[:, column] = torch.stack([norm.to(stats) for norm in norms])
        stats[:, SQUARES].square_()
        return Report(self._params, stats)

    def overflowed(self) -> bool:
        device = self._extremes[0].device if self._extremes else None
        return device is not None and not torch.stack([x.to(device) for x in self._extremes]).isfinite().all()

    def norm(self, params: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm([self._norms[id(p)] for p in params if id(p) in self._norms])

    def is_norm_of(self, param: Tensor, grad: Tensor) -> bool:
        # A GPU's atomic additions may come in another order.
        found, slack = self._norms.get(id(param)), 0 if grad.is_cpu else 1e-2
        grad = grad if self._unscale is None else grad * self._unscale
        return found is not None and bool(norms_of([grad])[0].isclose(found, slack, 0, equal_nan=True))


def snapshot(
    model: torch.nn.Module, device: torch.device, generators: Iterable[torch.Generator] = ()
) -> Callable[[], None]:
    """Return a function that undoes a backward's side effects, so that the second one meets the same world.

    A checkpointed block's extra forward changes its attributes and buffers, as in batch norm and spectral
    norm, and a gradient hook may draw random numbers.
    """
    undo, kept = ExitStack(), dict[int, Tensor]()
    for table in (table for module in model.modules() for table in members_of(module)[:2]):
        undo.callback(table.update, dict(table))
        kept |= {id(each): each for each in table.values() if _may_change(each)}
    for tensor in kept.values():  # through .data: the second backward needs the version unchanged
        undo.callback(lambda tensor, value: tensor.data.copy_(value), tensor, tensor.clone())
    for generator in (torch.default_generator, *generators):
        undo.callback(generator.set_state, generator.get_state())
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        undo.callback(accelerator.set_rng_state, accelerator.get_rng_state(device), device)
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    return undo.close


def _may_change(value: object) -> bool:
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_inference())
        and value.numel() <= _LARGEST_BUFFER
        and is_dense(value)
    )
