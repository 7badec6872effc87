"""What the mixin keeps in a checkpoint, in plain values. Every later release must be able to read it."""

import contextlib
import copy
import functools
import os
import pickle
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from typing import IO, Any, TypedDict

import fsspec  # type: ignore[import-untyped]
import torch
from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_stable_opt.config.errors import ConfigError, dotted
from lightning_stable_opt.config.schema import SECTIONS, SWITCHES, Config, Value
from lightning_stable_opt.config.sections import read_document
from lightning_stable_opt.config.source import Document, parsed, walk
from lightning_stable_opt.config.source.tree import built_in, undo_partial

KEY = "lightning_stable_opt"
TIMING_KEY = "lightning_stable_opt_schedule"
VERSION = 1
_LIGHTNING_ARGUMENTS = ("map_location", "hparams_file", "strict", "weights_only")
_UNREADABLE = (OSError, RuntimeError, ValueError, ImportError, EOFError, pickle.UnpicklingError)


class Record(TypedDict, total=False):
    """All but `version` and `omegaconf` are absent where the module had no readable configuration."""

    version: int
    config: dict[str, Value]  # `Config.resolved`: the keys that were read, in the user's dialect
    source: str  # where they came from, for messages
    optimizer: str | None  # the name of the class that was built
    groups: list[list[str]] | None  # the parameter names in each group that was built
    omegaconf: list[str] | bool  # the hyperparameters that were OmegaConf containers; True for all as one


class Timing(TypedDict):
    """How the run's schedules count."""

    version: int
    global_step: int  # where they began
    epoch: int
    dur_of_max_duration: bool


def make(config: Config, optimizer: str | None = None, groups: list[list[str]] | None = None) -> Record:
    values, source = config.resolved, config.source
    return Record(version=VERSION, config=values, source=source, optimizer=optimizer, groups=groups)


def config_in(record: Record) -> Config:
    """This imports the classes that the record names, so it is called only in order to train."""
    if record["version"] > VERSION:
        raise ConfigError(
            f"The checkpoint's optimizer configuration has format version {record['version']}, and this "
            f"release reads up to {VERSION}. Upgrade lightning-stable-opt."
        )
    document = Document(record["config"], f"{record['source']} (as saved)")
    # Text that looks like an interpolation stays text: a checkpoint must not call resolvers.
    document.resolved = copy.deepcopy(record["config"])
    return replace(read_document(document), source=record["source"])


def differences(saved: Config, current: Config) -> list[str]:
    """Empty if the two mean the same. Otherwise the changes, under the keys that were written."""
    if saved.entries == current.entries:
        return []
    before, now = _written(saved), _written(current)
    changed = (key for key in before | now if before.get(key) != now.get(key))
    return [f"{key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}" for key in changed]


def _written(config: Config) -> dict[str, object]:
    """The switches are left out, since they always follow the file."""
    return {"optimizers": [entry.name for entry in config.optimizers] or None} | {
        dotted(path): parsed(value) if isinstance(value, str) else value
        for path, value in walk(config.resolved)
        if not isinstance(value, dict | list) and path[0] not in SWITCHES and path[-1] not in SWITCHES
    }


def write(checkpoint: dict[str, Any], record: Record | None, hparams: object) -> None:
    """Add the record, and make the hyperparameters fit for Lightning's default `weights_only` load."""
    containers = [name for name, value in _items(hparams) if isinstance(value, Container)]
    if "hyper_parameters" in checkpoint:
        ours = {"optimizer_config", *SECTIONS, *containers}
        checkpoint["hyper_parameters"] = {
            name: _plain(value) if name in ours or isinstance(value, Config) else value
            for name, value in _items(checkpoint["hyper_parameters"])
        }
        checkpoint.pop("hparams_type", None)
    checkpoint[KEY] = copy.deepcopy(record or {"version": VERSION})
    checkpoint[KEY]["omegaconf"] = isinstance(hparams, DictConfig) or containers


def omegaconf_arguments(
    source: str | os.PathLike[str] | IO[bytes], given: Mapping[str, object]
) -> dict[str, Container]:
    """The constructor arguments that `write` made plain, as containers again: `__init__` may use `cfg.lr`.

    This has to open the checkpoint, since Lightning calls no hook between reading it and `__init__`.
    """
    checkpoint = _peek(source, given.get("weights_only") is not False)
    names, hparams = checkpoint.get(KEY, {}).get("omegaconf"), checkpoint.get("hyper_parameters")
    container = functools.partial(OmegaConf.create, flags={"allow_objects": True})
    if not names or not hparams:
        return {}
    if names is True:
        if argument := checkpoint.get("hparams_name"):
            changes = {key: value for key, value in given.items() if key not in _LIGHTNING_ARGUMENTS}
            return {argument: container({**hparams, **changes})}
        names = [name for name, value in hparams.items() if isinstance(value, dict | list)]
    return {name: container(hparams[name]) for name in names if name in hparams}


def _peek(source: str | os.PathLike[str] | IO[bytes], weights_only: bool) -> dict[str, Any]:
    """The checkpoint without its tensors' data. Empty if it is unreadable, which Lightning then reports."""
    load = functools.partial(torch.load, map_location="meta", weights_only=weights_only)
    with contextlib.suppress(*_UNREADABLE), contextlib.ExitStack() as after:
        if not isinstance(source, str | os.PathLike):
            after.callback(source.seek, source.tell())
            return load(source)
        if os.path.isfile(source):
            return load(os.fspath(source), mmap=True)
        return load(after.enter_context(fsspec.open(os.fspath(source), "rb")))
    return {}


def _items(node: Any) -> list[tuple[object, object]]:
    """Resolved items. One that cannot be resolved is not ours to complain of, and stays as written."""
    written: Any = OmegaConf.to_container(node) if isinstance(node, Container) else node
    items: list[tuple[object, object]] = []
    for key, value in written.items() if isinstance(written, Mapping) else enumerate(written):
        with contextlib.suppress(OmegaConfBaseException):
            value = node[key]
        items.append((key, value))
    return items


def _plain(value: object) -> object:
    if isinstance(value, Config):
        return copy.deepcopy(value.resolved)
    if isinstance(value, functools.partial) and isinstance(section := undo_partial(value), dict):
        return _plain({**section, "_partial_": True})
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in _items(value)}
    if isinstance(value, Container | list | tuple):
        return [_plain(item) for _, item in _items(value)]
    if isinstance(value, Enum):
        return value.name
    return value if isinstance(value, torch.dtype) else built_in(value)
