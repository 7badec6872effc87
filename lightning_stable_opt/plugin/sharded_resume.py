"""Resuming an ordinary checkpoint under `ModelParallelStrategy`.

An optimizer numbers its parameters group by group. That strategy takes the numbers for places in
`model.parameters()`, so with several groups it hands moments and rates to the wrong tensors, in silence
where their shapes agree.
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

from lightning_stable_opt.optim.checkpoint import check_sizes
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.plugin.compat import both
from lightning_stable_opt.plugin.patches import Patches

_MODEL_PARALLEL = both("strategies", "ModelParallelStrategy")


def mend_resume(trainer: Trainer) -> None:
    """For the rest of this fit. Lightning does not say beforehand whether there is a checkpoint."""
    _wrap_loading(trainer.strategy, functools.partial(_load, trainer.strategy))


def before_loading(trainer: Trainer, act: Callable[[str | Path], None]) -> None:
    """Call `act` with the checkpoint's path, if this strategy loads one into optimizers that exist already."""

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
    if all(_follows_model(optimizer, model) for optimizer in optimizers):
        return original(checkpoint_path, *args, **kwargs)
    path = strategy.broadcast(checkpoint_path)
    # As Lightning will open it: before it had this argument, it took any pickle.
    has_choice = "weights_only" in inspect.signature(type(strategy).load_checkpoint).parameters
    if not _is_ordinary(path, kwargs.get("weights_only") if has_choice else False):
        return original(path, *args, **kwargs)
    strategy.optimizers = []
    try:
        checkpoint = original(path, *args, **kwargs)
    finally:
        strategy.optimizers = optimizers
    strict = cast(LightningModule, strategy.lightning_module).strict_loading
    for number, optimizer in enumerate(optimizers):
        _load_by_position(model, optimizer, checkpoint["optimizer_states"][number], strict)
    return checkpoint


def _follows_model(optimizer: Optimizer, model: torch.nn.Module) -> bool:
    return all(ours is its for ours, its in zip(parameters_in(optimizer), model.parameters(), strict=False))


def _is_ordinary(path: str | Path, weights_only: bool | None) -> bool:
    """Whether this is one file, with the optimizers' own numbers."""
    if not os.path.isfile(path):
        return False
    saved = torch.load(os.fspath(path), mmap=True, map_location="cpu", weights_only=weights_only)
    numberings = [
        [key for group in state["param_groups"] for key in group["params"]]
        for state in saved.get("optimizer_states", ())
    ]
    return bool(numberings) and all(keys == list(range(len(keys))) for keys in numberings)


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
