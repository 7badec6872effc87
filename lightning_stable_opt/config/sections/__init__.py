"""The top level: tell our keys from the user's own, catch those meant to be ours, and read each."""

import re
from collections.abc import Mapping

from lightning_stable_opt.config.dialects.timm import refuse_timm
from lightning_stable_opt.config.errors import ConfigError, did_you_mean, folded, nearest
from lightning_stable_opt.config.schema import SECTIONS, SWITCHES, TOP_LEVEL_KEYS, Config
from lightning_stable_opt.config.sections.callbacks import read_callbacks
from lightning_stable_opt.config.sections.optimizer import read_optimizer
from lightning_stable_opt.config.sections.scheduler import read_scheduler
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import loosened


def read_document(document: Document) -> Config:
    _refuse_near_misses(document)
    if "optimizer" not in document.unresolved:
        refuse_timm(document)
        raise _no_optimizer(document)
    top = document.read(*SECTIONS, "restart_override")
    if "scheduler" in top and "lr_scheduler" in top:
        raise top.error("lr_scheduler", "give either scheduler or lr_scheduler, not both.")
    optimizer, optimizer_keys = read_optimizer(top.section("optimizer"), document)
    scheduler = read_scheduler(top.section("scheduler" if "scheduler" in top else "lr_scheduler"), document)
    release, grad_norms = read_callbacks(document, optimizer_keys)
    restart = "restart_override" in top and top.flag("restart_override")
    source, resolved = document.origin.name, document.resolved
    unread = tuple(key for key in document.unresolved if key not in resolved)
    return Config(optimizer, scheduler, release, grad_norms, restart, source, resolved, unread)


def _refuse_near_misses(document: Document) -> None:
    """A misspelt section would be skipped in silence, and the run would go ahead without it.

    The value must look like ours too, since `grad_norm: 1.0` and `optimize: true` are the user's own.
    """
    for key, value in document.unresolved.items():
        # So are `optimizer_d`, `optimizer2` and `wd_scheduler`.
        words = re.findall(r"[a-z]+|\d+", key.lower())
        if key in TOP_LEVEL_KEYS or (len(words) > 1 and {"optimizer", "scheduler"} & set(words)):
            match = next((ours for ours in TOP_LEVEL_KEYS if folded(ours) == folded(key)), None)
        elif folded(key) == "gradientnorms" and isinstance(value, Mapping | bool):
            match = "grad_norms"  # mistaken for the prefix of the logged keys
        elif isinstance(value, Mapping) or (isinstance(value, str) and value.startswith("${")):
            match = nearest(key, SECTIONS + SWITCHES, cutoff=0.82)
        elif isinstance(value, bool | str) and isinstance(loosened(value), bool):
            match = nearest(key, SWITCHES, cutoff=0.82)
        else:
            match = nearest(key, ["max_duration"], cutoff=0.9)
        if match not in (None, key):
            raise document.origin.error(
                (key,), f"unknown key. Did you mean '{match}'? If the key is your own, rename it."
            )


def _no_optimizer(document: Document) -> ConfigError:
    advice = did_you_mean("optimizer", document.unresolved).replace("Did you mean", "Should it be this one:")
    for key, value in document.unresolved.items():
        if isinstance(value, dict) and "optimizer" in value:
            advice = f" There is one under '{key}': pass that node, as in OmegaConf.load(path)['{key}']."
    return document.origin.error((), f"there is no top-level 'optimizer' section.{advice}")
