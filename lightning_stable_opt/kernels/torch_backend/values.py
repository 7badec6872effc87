"""What an algorithm's formulas read, and what they return."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import Backend, Clipping, Item


class Values:
    """An item's tensors, decoded to the dtype of the arithmetic. `grad` is unscaled and clipped."""

    def __init__(self, backend: Backend, item: Item, clipping: Clipping | None) -> None:
        self._backend = backend
        self.item = item
        self.slots = {slot.key: slot for slot in backend.kind.tensors}
        self.dtype = torch.promote_types(backend.kind.weight_dtype, torch.float32)
        self.unclipped = self.grad = self["grad"]
        if clipping is not None:
            self.unclipped = self.grad * clipping.unscale
            used = (self.unclipped * clipping.factor).clamp(-clipping.limit, clipping.limit)
            if isinstance(clipping.factor, Tensor):
                used = torch.where(clipping.factor < 0, 0, used)
            self.grad = used.to(item.tensors["grad"].dtype).to(self.dtype)

    def __getitem__(self, key: str) -> Tensor:
        slot = self.slots[key]
        return self._backend.file_for(slot.encoding).load(self.item, slot, self.dtype)

    def store(self, key: str, value: Tensor, skip: Tensor) -> None:
        slot = self.slots[key]
        self._backend.file_for(slot.encoding).store(self.item, slot, value, skip)

    def store_all(self, state: dict[str, Tensor], skip: Tensor) -> None:
        """A slot may be encoded relative to its bound, so it is stored after that, and whenever that is."""
        bounded = [key for key, slot in self.slots.items() if slot.bound in state]
        later = {key: state[key] if key in state else self[key] for key in bounded}
        for key in (*(key for key in state if key not in later), *later):
            self.store(key, later[key] if key in later else state[key], skip)


class Result(NamedTuple):
    """What an algorithm would write, before rounding."""

    change: Tensor  # of the weight, decay included
    state: dict[str, Tensor]
    ratio: Tensor
    clipped: Tensor
