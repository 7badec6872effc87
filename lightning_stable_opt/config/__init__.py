"""From the YAML that users write to an optimizer and a schedule. docs/architecture.md has the way."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from lightning_stable_opt._messages import inform
from lightning_stable_opt.config.errors import ConfigError
from lightning_stable_opt.config.schema import Config
from lightning_stable_opt.config.sections import find_home, read_document
from lightning_stable_opt.config.source import Document

__all__ = ["ConfigError", "load_config"]


def load_config(
    source: str | os.PathLike[str] | Mapping[Any, Any] | Config, overrides: Iterable[str] = ()
) -> Config:
    """Read and check an optimizer configuration. See docs/configuration.md for the keys.

    Args:
        source: The path of a YAML file, a mapping, a `DictConfig` (which may interpolate from its
            parents), or an earlier result. It is not changed.
        overrides: Changes such as `"optimizer.lr=1e-3"`, applied before interpolation.

    Raises:
        ConfigError: For anything wrong with either, naming the place.

    >>> load_config({"optimizer": {"name": "lars", "lr": 2}}, ["optimizer.lr=4"]).optimizer.arguments
    {'momentum': 0.9, 'lr': 4.0}
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    earlier = source if isinstance(source, Config) else None
    if earlier is not None and not overrides:
        return earlier
    document = Document(source if earlier is None else earlier.resolved)
    find_home(document)
    for override in overrides:
        document.override(override)
    config = read_document(document)
    if config._home:
        inform(f"{config.source}: using the optimizer's section that is under {config._home}.")
    if earlier is not None:
        unread = dict.fromkeys((*earlier._unread_settings, *config._unread_settings))
        config = replace(config, _unread_settings=tuple(unread))
    return config
