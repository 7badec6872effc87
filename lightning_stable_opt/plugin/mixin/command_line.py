"""LightningCLI replaces a section of a `dict` argument by the one key that its command line gives."""

import re
import sys

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config.schema import Config

_DOTTED = re.compile(r"--[\w.]*\boptimizer_config\.(\w+)\.([\w.]+)")


def warn_of_lost_keys(config: Config) -> None:
    """The other keys are gone before the module sees them, so only the command line can tell."""
    for match in filter(None, map(_DOTTED.match, sys.argv)):
        section, key = match.groups()
        if isinstance(values := config.resolved.get(section), dict) and list(values) == [key]:
            warn(
                f"{match[0]} has replaced the whole '{section}' section, so its other keys are back at their "
                f"defaults. Pass '{section}.{key}=...' to load_config as an override instead."
            )
