"""Saved hyperparameters: OmegaConf's containers go into a checkpoint as plain values, and back."""

import contextlib
import copy
import functools
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_stable_opt.config.interpolation import as_hydra_section
from lightning_stable_opt.config.schema import Config

_LIGHTNING_ARGUMENTS = ("map_location", "hparams_file", "strict", "weights_only")


def make_plain(checkpoint: dict[str, Any], hparams: Any) -> list[str] | bool:
    """Edit `checkpoint`, and return the names of the containers in `hparams`, or True if it is one itself."""
    containers = [name for name, value in _items(hparams) if isinstance(value, Container)]
    if "hyper_parameters" in checkpoint:
        ours = {"optimizer_config", *containers}
        checkpoint["hyper_parameters"] = {
            name: _plain(value) if name in ours or isinstance(value, Config) else value
            for name, value in _items(checkpoint["hyper_parameters"])
        }
        checkpoint.pop("hparams_type", None)
    return isinstance(hparams, DictConfig) or containers


def as_containers(checkpoint: dict[str, Any], names: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments for the `names` that `make_plain` returned. `given` holds the caller's own."""
    hparams = checkpoint.get("hyper_parameters")
    if not names or not hparams:
        return {}
    if names is True:
        if argument := checkpoint.get("hparams_name"):
            changes = {key: value for key, value in given.items() if key not in _LIGHTNING_ARGUMENTS}
            return {argument: _container({**hparams, **changes})}
        names = [name for name, value in hparams.items() if isinstance(value, dict | list)]
    return {name: _container(hparams[name]) for name in names if name in hparams}


def _container(value: Any) -> Any:
    return OmegaConf.create(value, flags={"allow_objects": True})


def _items(node: Any) -> list[tuple[Any, Any]]:
    """Resolved items. One that cannot be resolved is not ours to complain of, and stays as written."""
    if not isinstance(node, Container):
        return list(node.items())
    written: Any = OmegaConf.to_container(node)
    items = []
    for key, value in written.items() if isinstance(written, dict) else enumerate(written):
        with contextlib.suppress(OmegaConfBaseException):
            value = node[key]
        items.append((key, value))
    return items


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        return copy.deepcopy(value.resolved)
    if isinstance(value, functools.partial) and isinstance(value.func, type):
        return _plain({**as_hydra_section(value), "_partial_": True})
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in _items(value)}
    if isinstance(value, Container):
        return [_plain(item) for _, item in _items(value)]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
