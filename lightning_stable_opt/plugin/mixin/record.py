"""What the mixin keeps in a checkpoint. Every later release must be able to read this format.

Under the key `lightning_stable_opt`, in plain values only:

| Key               | Value                                                                        |
|-------------------|------------------------------------------------------------------------------|
| `version`         | 1                                                                            |
| `config`          | `Config.resolved`: the keys that were read, in the user's dialect, resolved  |
| `source`          | Where they came from, for messages                                           |
| `optimizer`       | The name of the class that was built, or None                                |
| `groups`          | The parameter names in each group that was built, or None                    |
| `omegaconf`       | The hyperparameters that were OmegaConf containers; True for all as one      |

`config`, `source`, `optimizer` and `groups` are absent where the module had no readable configuration.
"""

import copy
import functools
import os
import pickle
from dataclasses import replace
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch

from lightning_stable_opt.config import ConfigError
from lightning_stable_opt.config.document import Document
from lightning_stable_opt.config.load import read_document
from lightning_stable_opt.config.schema import Config
from lightning_stable_opt.plugin.mixin import hyperparameters

KEY = "lightning_stable_opt"
VERSION = 1


def make(
    config: Config, optimizer: str | None = None, groups: list[list[str]] | None = None
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "config": config.resolved,
        "source": config.source,
        "optimizer": optimizer,
        "groups": groups,
    }


def config_in(record: dict[str, Any]) -> Config:
    """This imports the classes that the record names, so it is called only in order to train."""
    if record["version"] > VERSION:
        raise ConfigError(
            f"The checkpoint's optimizer configuration has format version {record['version']}, and this "
            f"release reads up to {VERSION}. Upgrade lightning-stable-opt."
        )
    config = read_document(Document.already_resolved(record["config"], f"{record['source']} (as saved)"))
    return replace(config, source=record["source"])


def write(checkpoint: dict[str, Any], record: dict[str, Any] | None, hparams: Any) -> None:
    """Add the record, and make the hyperparameters fit for Lightning's default `weights_only` load."""
    containers = hyperparameters.make_plain(checkpoint, hparams)
    checkpoint[KEY] = {**copy.deepcopy(record or {"version": VERSION}), "omegaconf": containers}


def omegaconf_arguments(checkpoint_path: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The constructor arguments that `write` made plain, as containers again: `__init__` may use `cfg.lr`."""
    checkpoint = _peek(checkpoint_path, given.get("weights_only"))
    return hyperparameters.as_containers(checkpoint, checkpoint.get(KEY, {}).get("omegaconf"), given)


def _peek(source: Any, weights_only: bool | None) -> dict[str, Any]:
    """The checkpoint without its tensors' data. Empty if it is unreadable, which Lightning then reports."""
    load = functools.partial(torch.load, map_location="meta", weights_only=weights_only is not False)
    try:
        if isinstance(source, str | os.PathLike):
            if os.path.isfile(source):
                return load(os.fspath(source), mmap=True)
            with fsspec.open(os.fspath(source), "rb") as file:
                return load(file)
        position = source.tell()
        try:
            return load(source)
        finally:
            source.seek(position)
    except (OSError, RuntimeError, ValueError, ImportError, EOFError, pickle.UnpicklingError):
        return {}
