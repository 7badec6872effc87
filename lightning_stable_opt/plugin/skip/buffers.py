"""Undoing a forward's changes to the model's buffers, such as batch norm's statistics or an EMA codebook."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_stable_opt._messages import warn
from lightning_stable_opt.optim.parameters import plain_name
from lightning_stable_opt.plugin.monitor.nans import holds_nan, values_of
from lightning_stable_opt.torch_private import members_of, never_compiled, version_of

_T = TypeVar("_T")
_SMALL = 2**18  # bytes; a larger buffer is copied for each batch only once it has been seen to change
_SPARE = 2**25  # bytes in all, for one copy of each large floating-point buffer, in case it ever does
_Place = tuple[str, str]  # the names of a module and of its buffer


class _Saved(NamedTuple):
    tensor: Tensor | None  # what stood in the buffer's place
    values: Tensor | None


_Snapshot = dict[_Place, _Saved]


class _Constant(NamedTuple):
    """A large buffer that has not changed so far, such as a mask or a rotary table."""

    saved: _Saved
    version: int
    sample: Tensor


class Buffers:
    def __init__(self, model: nn.Module, trusts_versions: bool) -> None:
        """Versions say nothing under DDP's wrapper, which overwrites every buffer for each forward."""
        self.before_batch: _Snapshot = {}
        self.was_restored = False  # in this batch
        self._before_step: _Snapshot = {}
        self._model, self._trusts_versions = model, trusts_versions
        self._modules: dict[str, nn.Module] = {}
        self._constants: dict[_Place, _Constant | None] = {}  # None for one that has changed after all
        self._not_finite: set[_Place] = set()  # by design, or beyond repair
        self._spare, self._has_warned = _SPARE, False
        self._found: tuple[Tensor | bool, dict[_Place, Tensor]] = True, {}  # on its way to the host

    def around_forward(self, run: Callable[[], _T], begins_step: bool) -> _T:
        """Save the buffers, and afterwards start what `settle` reads. Nothing here waits for the device."""
        self._modules = dict(self._model.named_modules())
        self.before_batch = {place: self._save(place, tensor) for place, tensor in self._current()}
        self._before_step, self.was_restored = self.before_batch if begins_step else self._before_step, False
        lazy = {place for place, tensor in self._current() if isinstance(tensor, nn.UninitializedBuffer)}

        def save_initialised(*_: object) -> None:
            for place, tensor in self._current():
                if place in lazy and not isinstance(tensor, nn.UninitializedBuffer):
                    lazy.remove(place)
                    self.before_batch[place] = self._save(place, tensor)

        with ExitStack() as hooks:  # which run after a lazy module's own
            for module in {self._modules[name] for name, _ in lazy}:
                hooks.enter_context(module.register_forward_pre_hook(never_compiled(save_initialised)))
            result = run()
        floats, samples = [], {}
        for place, tensor in self._current():
            if (values := values_of(tensor)) is not None and self._constant(place, tensor):
                samples[place] = _sample(values)
            elif values is not None and values.is_floating_point() and values.itemsize > 1:
                floats += [values] * (place not in self._not_finite)
        self._found = sent_to_host(nn.utils.get_total_norm(floats).isfinite()), samples
        return result

    def settle(self, is_kept: bool) -> None:
        """Undo the batch's changes, or if it `is_kept`, only any NaN. Call it after a wait for the device."""
        (is_finite, samples), self._found = self._found, (True, {})
        for place, sample in samples.items():
            if (known := self._constants[place]) and not sample.equal(known.sample):
                self._constants[place], is_finite = None, False
        if not is_kept:
            self._restore(self.before_batch)
        for place, tensor in list(self._current()) if is_kept and not is_finite else ():
            before = self.before_batch.get(place, _Saved(None, None))
            if self._constant(place, tensor) or (values := values_of(tensor)) is None:
                continue
            if (
                holds_nan(values)
                and not holds_nan(before.values)
                and self._put_back(self.before_batch, place)
            ):
                self._warn(place, "got a NaN or an infinity from a batch that was kept, and was put back")
            elif values.is_floating_point() and not values.float().isfinite().all():
                self._not_finite.add(place)

    def restore_step(self) -> None:
        self._restore(self._before_step)

    def _restore(self, snapshot: _Snapshot) -> None:
        self.was_restored = True
        for place, tensor in list(self._current()):
            before = snapshot.get(place, _Saved(None, None))
            # A new buffer, or a new shape, is mostly a cache whose module has noted its size elsewhere.
            old = before.tensor if before.values is None else before.values
            fits = old is not None and (now := values_of(tensor)) is not None and old.shape == now.shape
            if not self._constant(place, tensor) and (fits or holds_nan(tensor)):
                self._put_back(snapshot, place)

    def _put_back(self, snapshot: _Snapshot, place: _Place) -> bool:
        table, name = members_of(self._modules[place[0]])[1], place[1]
        if place not in snapshot:
            del table[name]
            return True
        (tensor, values), current = snapshot[place], table[name]
        table[name] = tensor
        if values is None or tensor is None or (now := values_of(tensor)) is None:
            if tensor is current:
                self._warn(place, "is too large to have been copied before its first change, which stays")
            return tensor is not current
        # Through `data`, since the graph of another loss may hold it, and does not use it in training.
        if now.shape != values.shape:
            tensor.data = values.clone()
        elif not now.equal(values):
            now.data.copy_(values)
        return True

    def _current(self) -> Iterator[tuple[_Place, Tensor | None]]:
        for prefix, module in self._modules.items():
            for name, tensor in members_of(module)[1].items():
                yield (prefix, name), tensor

    def _save(self, place: _Place, tensor: Tensor | None) -> _Saved:
        if tensor is None or (values := values_of(tensor)) is None:
            return _Saved(tensor, None)
        if values.nbytes > _SMALL and place not in self._constants:
            has_room = values.is_floating_point() and values.nbytes <= self._spare
            self._spare -= values.nbytes * has_room
            saved = _Saved(tensor, values.clone() if has_room else None)
            self._constants[place] = _Constant(saved, self._version(tensor), _sample(values))
        return known.saved if (known := self._constant(place, tensor)) else _Saved(tensor, values.clone())

    def _constant(self, place: _Place, tensor: Tensor | None) -> _Constant | None:
        known = self._constants.get(place)
        if known and (
            tensor is None or tensor is not known.saved.tensor or self._version(tensor) != known.version
        ):
            known = self._constants[place] = None
        return known

    def _version(self, tensor: Tensor) -> int:
        return version_of(tensor) if self._trusts_versions and not tensor.is_inference() else 0

    def _warn(self, place: _Place, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = plain_name(".".join(filter(None, place)))
            warn(f"SkipSpikes: the buffer {name!r} {what}. Check the data. This is said once.", True)


def _sample(values: Tensor) -> Tensor:
    """About 4,000 of its bytes. They show writes that leave the version as it is, as through `data`."""
    data = values.new_empty(0, dtype=torch.uint8).set_(values.untyped_storage())
    return sent_to_host(data[:: len(data) // 4096 | 1])


def sent_to_host(tensor: Tensor) -> Tensor:
    """A copy that may be read once the host has next waited for the device."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor, non_blocking=True)
