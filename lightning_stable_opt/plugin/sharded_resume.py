"""Resuming under `ModelParallelStrategy`.

An optimizer numbers its parameters group by group. That strategy takes the numbers for places in
`model.parameters()`, so with several groups it hands moments and rates to the wrong tensors, in silence
where their shapes agree. It also reads saved state into tensors like the present ones, while the dtypes and
shapes of 8-bit state depend on the options and the mesh that it was saved with.
"""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt.kernels.spec import Int8
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.checkpoint import check_sizes, has_codes
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.plugin.compat import both
from lightning_stable_opt.plugin.patches import Patches

_MODEL_PARALLEL = both("strategies", "ModelParallelStrategy")


def mend_resume(trainer: Trainer) -> None:
    """For the rest of this fit. Lightning does not say beforehand whether there is a checkpoint."""
    _wrap_loading(trainer.strategy, functools.partial(_load, trainer.strategy))


def before_loading(trainer: Trainer, act: Callable[[str | Path], None]) -> None:
    """Call `act` with the checkpoint's path, if this strategy loads one into existing optimizers."""

    def load(
        original: Callable[..., object], checkpoint_path: str | Path, *args: object, **kwargs: object
    ) -> object:
        act(checkpoint_path)
        return original(checkpoint_path, *args, **kwargs)

    _wrap_loading(trainer.strategy, load)


def _wrap_loading(strategy: Strategy, around: Callable[..., object]) -> None:
    if not isinstance(strategy, _MODEL_PARALLEL):
        return
    patches = Patches()

    def teardown(original: Callable[[], None]) -> None:
        patches.remove()
        original()

    patches.wrap(strategy, "load_checkpoint", around)
    patches.wrap(strategy, "teardown", teardown)


def _load(
    strategy: Strategy,
    original: Callable[..., dict[str, Any]],
    checkpoint_path: str | Path,
    *args: object,
    **kwargs: bool | None,
) -> object:
    optimizers, model = strategy.optimizers, cast(torch.nn.Module, strategy.model)
    follow = all(_follows_model(optimizer, model) for optimizer in optimizers)
    ours = all(isinstance(optimizer, FusedOptimizer) for optimizer in optimizers)
    if not optimizers or (follow and not ours):
        return original(checkpoint_path, *args, **kwargs)
    path = strategy.broadcast(checkpoint_path)
    # As Lightning will open it: before it had this argument, it took any pickle.
    has_choice = "weights_only" in inspect.signature(type(strategy).load_checkpoint).parameters
    saved = _states_in_file(path, kwargs.get("weights_only") if has_choice else False)
    eight_bit = ours and (
        any(str(group["state_dtype"]).endswith("int8") for each in optimizers for group in each.param_groups)
        or any(map(has_codes, saved))
        or _folder_has_codes(path)
    )
    if not eight_bit and (follow or not _is_ordinary(saved)):
        return original(path, *args, **kwargs)
    strategy.optimizers = []
    try:
        checkpoint = original(path, *args, **kwargs)
    finally:
        strategy.optimizers = optimizers
    strict = cast(LightningModule, strategy.lightning_module).strict_loading
    for number, optimizer in enumerate(optimizers):
        if not eight_bit:
            _load_by_position(model, optimizer, checkpoint["optimizer_states"][number], strict)
        elif os.path.isfile(path):
            optimizer.load_state_dict(checkpoint["optimizer_states"][number])
        else:
            optimizer.load_state_dict(_read_as_saved(path, f"optimizer_{number}", model, optimizer))
    return checkpoint


def _follows_model(optimizer: Optimizer, model: torch.nn.Module) -> bool:
    return all(ours is its for ours, its in zip(parameters_in(optimizer), model.parameters(), strict=False))


def _states_in_file(path: str | Path, weights_only: bool | None) -> list[StateDict]:
    if not os.path.isfile(path):
        return []
    saved = torch.load(os.fspath(path), mmap=True, map_location="cpu", weights_only=weights_only)
    return saved.get("optimizer_states", [])


def _is_ordinary(states: list[StateDict]) -> bool:
    """Whether these have the optimizers' own numbers."""
    numberings = [[key for group in state["param_groups"] for key in group["params"]] for state in states]
    return bool(numberings) and all(keys == list(range(len(keys))) for keys in numberings)


def _folder_has_codes(path: str | Path) -> bool:
    if not os.path.isfile(os.path.join(path, ".metadata")):
        return False
    from torch.distributed.checkpoint import FileSystemReader

    keys = FileSystemReader(path).read_metadata().state_dict_metadata
    return any(
        key.startswith("optimizer_") and hasattr(entry, "properties") and entry.properties.dtype is Int8.dtype
        for key, entry in keys.items()
    )


def _read_as_saved(path: str | Path, name: str, model: torch.nn.Module, optimizer: Optimizer) -> StateDict:
    """One optimizer's state from a folder of shards, with the keys, dtypes and shapes that it has there."""
    from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata, load, state_dict

    present: StateDict = state_dict.get_optimizer_state_dict(model, optimizer)
    names = [each for group in present["param_groups"] for each in group["params"]]
    params = dict(zip(names, parameters_in(optimizer), strict=True))
    metadata = FileSystemReader(path).read_metadata()
    states: dict[str, dict[str, torch.Tensor | None]] = {}
    for flat_key, (owner, *keys) in metadata.planner_data.items():
        if owner != name or keys[0] != "state" or keys[1] not in params:
            continue
        entry, room = metadata.state_dict_metadata[flat_key], None
        if isinstance(entry, TensorStorageMetadata):
            # Scales that were cut for another mesh are small, and every rank reads them whole.
            alike = [params[keys[1]], present["state"].get(keys[1], {}).get(keys[2])]
            like = next((each for each in alike if getattr(each, "shape", None) == entry.size), None)
            dtype = entry.properties.dtype
            room = (
                torch.empty(entry.size, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)
            )
        states.setdefault(keys[1], {})[keys[2]] = room
    saved = {name: {"state": states, "param_groups": present["param_groups"]}}
    load(saved, checkpoint_id=path)
    if [each for group in saved[name]["param_groups"] for each in group["params"]] != names:
        raise ValueError(f"The optimizer in {path} has other parameters or groups than this one")
    return saved[name]


def _load_by_position(
    model: torch.nn.Module, optimizer: Optimizer, saved: dict[str, Any], strict: bool
) -> None:
    # Slow to import, and absent from builds of torch without distributed support.
    from torch.distributed.checkpoint import state_dict

    check_sizes(saved["param_groups"], optimizer.param_groups)
    groups = state_dict.get_optimizer_state_dict(model, optimizer)["param_groups"]
    names: list[list[str]] = [group["params"] for group in groups]  # type: ignore[index, misc]
    in_order = [name for group in names for name in group]
    named = {
        "state": {in_order[number]: own for number, own in saved["state"].items()},
        "param_groups": [
            group | {"params": own} for group, own in zip(saved["param_groups"], names, strict=True)
        ],
    }
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=strict)
    state_dict.set_optimizer_state_dict(model, optimizer, named, options=options)  # type: ignore[arg-type]
