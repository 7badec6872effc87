"""Two changes to how a Trainer gives a checkpoint's state to its optimizers.

Our optimizers copy what they load. The Trainer gets a checkpoint that nobody else refers to, so that each
saved tensor can be freed as soon as it has been copied.

`ModelParallelStrategy` loads only the weights, and the optimizers follow as under other strategies. Left to
itself, it takes an optimizer's numbers for places in `model.parameters()`, so that with several groups it
hands moments to the wrong tensors. It also casts between 8-bit codes and floats.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.checkpoint import REPLACES_SAVED
from lightning_stable_opt.optim.parameters import parameters_in, plain_name
from lightning_stable_opt.plugin import compat
from lightning_stable_opt.plugin.code_reach import is_library
from lightning_stable_opt.plugin.timeline import Timeline
from lightning_stable_opt.torch_private import tree_map_only

_MODEL_PARALLEL = compat.both("strategies", "ModelParallelStrategy")
_STATES, _LEFT_TO_US = "optimizer_states", "lightning_stable_opt_loads_optimizers"  # keys of a checkpoint


def mend_resume(trainer: Trainer) -> None:
    """For the rest of this fit. Lightning does not say beforehand whether there is a checkpoint."""
    strategy, (holder, attribute) = trainer.strategy, compat.checkpoint_holder(trainer)

    def load_weights(
        original: Callable[..., StateDict], checkpoint_path: str | Path, *args: object, **kwargs: object
    ) -> StateDict:
        optimizers, path = strategy.optimizers, Path(strategy.broadcast(checkpoint_path))
        is_usual = path.is_file() or (path / "meta.pt").is_file()  # a subclass may have a format of its own
        strategy.optimizers = [] if is_usual else optimizers
        try:
            checkpoint = original(checkpoint_path, *args, **kwargs) | {_LEFT_TO_US: is_usual}
        finally:
            strategy.optimizers = optimizers
        if is_usual and optimizers and path.is_dir():
            checkpoint[_STATES] = _read_shards(path, trainer.lightning_module, optimizers)
        return checkpoint

    def restore(original: Callable[[], None]) -> None:
        setattr(holder, attribute, checkpoint := dict(getattr(holder, attribute)))
        if is_library(strategy.load_optimizer_state_dict):  # A user's own might read the weights again.
            checkpoint.pop("state_dict", None)
        if _STATES in checkpoint:  # new containers, with the same tensors
            checkpoint[_STATES] = tree_map_only(Tensor, lambda tensor: tensor, checkpoint[_STATES])
        token = REPLACES_SAVED.set(True)
        try:
            for number, optimizer in enumerate(strategy.optimizers if checkpoint.get(_LEFT_TO_US) else ()):
                _load_sharded(checkpoint[_STATES][number], trainer.lightning_module, optimizer)
            original()
        finally:
            REPLACES_SAVED.reset(token)

    Timeline.of(trainer).wrap(holder, "restore_optimizers_and_schedulers", restore)
    if isinstance(strategy, _MODEL_PARALLEL):
        Timeline.of(trainer).wrap(strategy, "load_checkpoint", load_weights)


def _read_shards(path: Path, model: nn.Module, optimizers: list[Optimizer]) -> list[StateDict]:
    """Shards are read into existing tensors: the present state, where it has the saved dtype and shape."""
    # Slow to import, and absent from builds of torch without distributed support.
    from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata, load, state_dict

    metadata, params, states = FileSystemReader(path).read_metadata(), _by_name(model), []
    for number, optimizer in enumerate(optimizers):
        present: StateDict = state_dict.get_optimizer_state_dict(model, optimizer)
        present["param_groups"] = dict(enumerate(present["param_groups"]))
        saved: StateDict = {"state": {}, "param_groups": {}}
        for flat_key, keys in metadata.planner_data.items():
            if keys[0] != f"optimizer_{number}":
                continue
            entry, (_, section, owner, key, *inner) = metadata.state_dict_metadata[flat_key], keys
            room = present[section].get(owner, {}).get(key)
            if isinstance(entry, TensorStorageMetadata) and not inner:
                like, dtype = _with_shape(entry.size, room, params.get(owner)), entry.properties.dtype
                like = torch.empty(entry.size) if like is None else like
                room = like if like is room and like.dtype is dtype else torch.empty_like(like, dtype=dtype)
            elif not inner:  # What is nested further is read into the present state as it is.
                room = None
            saved[section].setdefault(str(owner), {})[key] = room
        load({f"optimizer_{number}": saved}, checkpoint_id=path)
        states.append(saved | {"param_groups": list(saved["param_groups"].values())})
    return states


def _load_sharded(saved: StateDict, model: LightningModule, optimizer: Optimizer) -> None:
    from torch.distributed.checkpoint import state_dict

    # Numbers count through the optimizer's groups, or through the model if this strategy saved them.
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    numbered = parameters_in(optimizer) if keys == list(range(len(keys))) else model.parameters()
    params: dict[object, Tensor] = {**dict(enumerate(numbered)), **_by_name(model)}
    key_of = {params.get(key): key for key in keys}
    for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=False):
        if model.strict_loading and set(map(params.get, group["params"])) != set(own["params"]):
            raise ValueError("The checkpoint's optimizer has other parameters or groups than this one")
        # The strategy has sorted each group's numbers, but the optimizer pairs them by position.
        group["params"] = [key_of.get(param, id(param)) for param in own["params"]]
    state_dict.get_optimizer_state_dict(model, optimizer)  # which creates the state, and so shows its shards
    for param in parameters_in(optimizer):
        present, own = optimizer.state.pop(param, {}), saved["state"].get(key_of.get(param), {})
        for key, value in own.items():
            own[key] = tree_map_only(Tensor, partial(_shard, present.get(key), param), value)
    optimizer.load_state_dict(saved)


def _shard(present: object, param: Tensor, value: Tensor) -> Tensor:
    """Always a copy: the strategy maps its file into memory, and may later write over that file."""
    like = _with_shape(value.shape, present, param)
    value = value if like is None else shards.placed_like(value, like)
    return value.to((param if like is None else like).device, copy=True)


def _with_shape(shape: torch.Size, *candidates: object) -> Tensor | None:
    return next((each for each in candidates if isinstance(each, Tensor) and each.shape == shape), None)


def _by_name(model: nn.Module) -> dict[object, Tensor]:
    return {plain_name(name): param for name, param in model.named_parameters()}
