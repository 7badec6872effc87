"""Undoing a forward's changes to the model's buffers, such as batch norm's statistics or an EMA codebook."""

import torch
from torch import Tensor, nn

from lightning_stable_opt.plugin.monitor.nans import holds_nan
from lightning_stable_opt.torch_private import members_of, tensors_in, version_of

_SMALL = 2**18  # bytes; a larger buffer is taken for a mask or a table until it is seen to change
_Place = tuple[nn.Module, str]
_Mark = tuple[int, int, Tensor]  # a tensor's id, its version and a sample of its bytes
Snapshot = dict[_Place, tuple[Tensor | None, list[Tensor]]]  # what stood there, and a copy of its values


class Buffers:
    """`save` comes before a forward and `watch` after it. Neither waits for the device."""

    def __init__(self, model: nn.Module, trusts_versions: bool) -> None:
        """Versions say nothing under DDP's wrapper, which overwrites every buffer for each forward."""
        self.saved: Snapshot = {}
        self._model, self._trusts_versions = model, trusts_versions
        self._first: dict[_Place, _Mark | None] = {}  # of the large ones; None once it has changed
        self._latest: dict[_Place, _Mark] = {}
        self._are_finite: Tensor | bool = True

    def save(self) -> None:
        self.saved = {}
        for module in self._model.modules():
            for name, tensor in members_of(module)[1].items():
                if (module, name) not in self._first and any(x.nbytes > _SMALL for x in tensors_in(tensor)):
                    self._first[module, name] = self._mark(tensor)
                parts = () if self._first.get((module, name)) else tensors_in(tensor)
                self.saved[module, name] = tensor, [each.detach().clone() for each in parts]

    def watch(self) -> None:
        now = {place: getattr(*place, None) for place in self.saved}
        self._latest = {place: self._mark(each) for place, each in now.items() if self._first.get(place)}
        parts = tensors_in([each for place, each in now.items() if place not in self._latest])
        floats = [each for each in parts if each.is_floating_point() and each.itemsize > 1]
        self._are_finite = sent_to_host(nn.utils.get_total_norm(floats).isfinite())

    def find_nans(self) -> Snapshot:
        """Those that the forward has given one. Call it after a wait for the device."""
        for place, (*numbers, sample) in self._latest.items():
            if (first := self._first[place]) and not (numbers == [*first[:2]] and sample.equal(first[2])):
                self._first[place] = None
        copied = () if self._are_finite else self.saved.keys() - self._latest
        spoilt = (at for at in copied if holds_nan(getattr(*at, None)) and not holds_nan(self.saved[at][1]))
        return {place: self.saved[place] for place in spoilt}

    def _mark(self, tensor: Tensor | None) -> _Mark:
        """The sample shows writes that leave the version as it is, as those through `data` do."""
        part = next(tensors_in(tensor), torch.empty(0))
        data = part.new_empty(0, dtype=torch.uint8).set_(part.untyped_storage())
        version = version_of(part) if self._trusts_versions and not part.is_inference() else 0
        return id(tensor), version, sent_to_host(data[:: len(data) // 4096 | 1])


def restore(snapshot: Snapshot) -> None:
    for (module, name), (tensor, copies) in snapshot.items():
        now = getattr(module, name, None)
        # A new shape is mostly a cache that has grown, and whose module has noted its size elsewhere.
        if holds_nan(now) or [x.shape for x in tensors_in(now)] == [x.shape for x in tensors_in(tensor)]:
            members_of(module)[1][name] = tensor
        for part, copy in zip(tensors_in(tensor), copies, strict=False):
            if part.shape == copy.shape and not part.equal(copy):
                part.data.copy_(copy)  # through `data`, since the graph of another loss may hold it
        if not copies and holds_nan(tensor) and hasattr(module, "reset_running_stats"):
            module.reset_running_stats()  # type: ignore[operator]  # it was lazy before this forward


def sent_to_host(tensor: Tensor) -> Tensor:
    """A copy that may be read once the host has next waited for the device."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor, non_blocking=True)
