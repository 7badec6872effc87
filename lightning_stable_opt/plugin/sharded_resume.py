"""Resuming under `ModelParallelStrategy`.

An optimizer numbers its parameters group by group. That strategy takes the numbers for places in
`model.parameters()`, so with several groups it hands moments and rates to the wrong tensors, in silence
where their shapes agree. It also reads saved state into tensors like the present ones, while the dtypes and
shapes of 8-bit state depend on the options and the mesh that it was saved with.

So the strategy loads only the weights. The optimizers follow after the module's `on_load_checkpoint`, as
under other strategies.
"""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt.kernels.spec import Int8
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.checkpoint import check_sizes, has_codes
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.plugin.compat import both
from lightning_stable_opt.plugin.timeline import Timeline

_MODEL_PARALLEL = both("strategies", "ModelParallelStrategy")


def mend_resume(trainer: Trainer) -> None:
    """For the rest of this fit. Lightning does not say beforehand whether there is a checkpoint."""
    strategy = trainer.strategy
    if not isinstance(strategy, _MODEL_PARALLEL):
        return
    pending: list[Path] = []  # the checkpoint whose optimizers are still to be loaded

    def load_weights(
        original: Callable[..., object], checkpoint_path: str | Path, *args: object, **kwargs: object
    ) -> object:
        optimizers, path = strategy.optimizers, Path(strategy.broadcast(checkpoint_path))
        # A subclass of the strategy may have a format of its own.
        if optimizers and (path.is_file() or (path / "meta.pt").is_file()):
            pending[:], strategy.optimizers = [path], []
        try:
            return original(checkpoint_path, *args, **kwargs)
        finally:
            strategy.optimizers = optimizers

    def load_optimizers(original: Callable[..., None], checkpoint: StateDict, strict: bool = True) -> None:
        original(checkpoint, strict=strict)
        path, model = pending.pop() if pending else None, cast(torch.nn.Module, strategy.model)
        for number, optimizer in enumerate(strategy.optimizers):
            if path and path.is_file():
                _load_whole(checkpoint["optimizer_states"][number], model, optimizer, strict)
            elif path:
                _load_shards(path, f"optimizer_{number}", model, optimizer)

    Timeline.of(trainer).wrap(strategy, "load_checkpoint", load_weights)
    Timeline.of(trainer).wrap(strategy, "load_model_state_dict", load_optimizers)


def _load_whole(saved: StateDict, model: torch.nn.Module, optimizer: Optimizer, strict: bool) -> None:
    # Slow to import, and absent from builds of torch without distributed support.
    from torch.distributed.checkpoint import state_dict

    # Numbers count through the optimizer's groups, or through the model if this strategy saved them.
    # A file that was merged from shards has names instead.
    keys, numbered = _keys_in(saved), list[torch.Tensor](model.parameters())
    follows_model = all(ours is its for ours, its in zip(parameters_in(optimizer), numbered, strict=False))
    if keys == list(range(len(keys))) and not follows_model:
        check_sizes(saved["param_groups"], optimizer.param_groups)
        numbered = parameters_in(optimizer)
    if _needs_own_loading(optimizer, has_codes(saved)):
        check_sizes(saved["param_groups"], optimizer.param_groups)
        if isinstance(keys[0], int):
            # The strategy has sorted each group's numbers, but the optimizer pairs by position.
            numbers = {param: number for number, param in enumerate(numbered)}
            for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
                group["params"] = [numbers[param] for param in own["params"]]
        optimizer.load_state_dict(saved)
        return
    own_names = _keys_in(state_dict.get_optimizer_state_dict(model, optimizer))
    name_of = dict(zip(parameters_in(optimizer), own_names, strict=True))
    names = {number: name_of[param] for number, param in enumerate(numbered) if param in name_of}
    named = {
        "state": {names.get(key, key): own for key, own in saved["state"].items()},
        "param_groups": [
            group | {"params": [names.get(key, key) for key in group["params"]]}
            for group in saved["param_groups"]
        ],
    }
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=strict)
    state_dict.set_optimizer_state_dict(model, optimizer, named, options=options)  # type: ignore[arg-type]


def _load_shards(path: Path, name: str, model: torch.nn.Module, optimizer: Optimizer) -> None:
    """Shards are read into existing tensors. For 8 bits, these get the saved keys, dtypes and shapes."""
    from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata, load, state_dict

    present: StateDict = state_dict.get_optimizer_state_dict(model, optimizer)
    params = dict(zip(_keys_in(present), parameters_in(optimizer), strict=True))
    metadata = FileSystemReader(path).read_metadata()
    entries = {
        (keys[1], keys[2]): metadata.state_dict_metadata[flat_key]
        for flat_key, (owner, *keys) in metadata.planner_data.items()
        if owner == name and keys[0] == "state" and keys[1] in params
    }
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
    if not _needs_own_loading(optimizer, any(e.properties.dtype is Int8.dtype for e in tensors.values())):
        load(saved := {name: present}, checkpoint_id=path)
        state_dict.set_optimizer_state_dict(model, optimizer, saved[name])
        return
    states: dict[str, dict[str, torch.Tensor | None]] = {}
    for param, key in entries:
        states.setdefault(param, {})[key] = None
    for (param, key), entry in tensors.items():
        # Scales that were cut for another mesh are small, and every rank reads them whole.
        alike, dtype = [params[param], present["state"].get(param, {}).get(key)], entry.properties.dtype
        like = next((each for each in alike if getattr(each, "shape", None) == entry.size), None)
        room = torch.empty(entry.size, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)
        states[param][key] = room
    load(saved := {name: {"state": states, "param_groups": present["param_groups"]}}, checkpoint_id=path)
    if _keys_in(saved[name]) != list(params):
        raise ValueError(f"The optimizer in {path} has other parameters or groups than this one")
    optimizer.load_state_dict(saved[name])


def _needs_own_loading(optimizer: Optimizer, saved_has_codes: bool) -> bool:
    """torch would cast between 8-bit codes and floats as if both were values."""
    return isinstance(optimizer, FusedOptimizer) and (
        saved_has_codes or any(str(group["state_dtype"]).endswith("int8") for group in optimizer.param_groups)
    )


def _keys_in(state: StateDict) -> list:
    return [key for group in state["param_groups"] for key in group["params"]]
