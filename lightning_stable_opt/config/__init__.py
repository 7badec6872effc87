"""From the YAML that users write to an optimizer and a schedule.

| Step        | What it does                                                            |
|-------------|-------------------------------------------------------------------------|
| `source/`   | A file, mapping or DictConfig to a tree; overrides and interpolation    |
| `dialects/` | Other projects' spellings to ours                                       |
| `sections/` | Checks each section, and gives the dataclasses of `schema`              |
| `build`     | Those dataclasses to torch objects for a model                          |
| `check`     | Those dataclasses in words, for the command line                        |
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_stable_opt.config.errors import ConfigError
from lightning_stable_opt.config.schema import Config
from lightning_stable_opt.config.sections import read_document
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
    if isinstance(source, Config):
        if not overrides:
            return source
        source = source.resolved
    document = Document.open(source)
    for override in overrides:
        document.override(override)
    return read_document(document)
