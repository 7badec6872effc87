"""The top level: tell our keys from the user's own, catch those meant to be ours, and read each."""

import re
from collections.abc import Iterator, Mapping

from lightning_stable_opt.config.errors import ConfigError, KeyPath, dotted, folded, nearest
from lightning_stable_opt.config.schema import (
    FLAGS,
    SECTIONS,
    SWITCHES,
    TOP_LEVEL_KEYS,
    Config,
    Entry,
    Unread,
)
from lightning_stable_opt.config.sections import finding
from lightning_stable_opt.config.sections.callbacks import read_callbacks
from lightning_stable_opt.config.sections.entries import read_entries
from lightning_stable_opt.config.sections.optimizer import read_optimizer
from lightning_stable_opt.config.sections.scheduler import read_scheduler
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.interpolation import value_at
from lightning_stable_opt.config.source.section import loosened
from lightning_stable_opt.config.unread import find_unread

# What a file's `defaults` would have supplied.
_LACKS = re.compile("not found|is no 'optimizer'|say what to build|is required|still \\?\\?\\?")
_KINDS = {key: "optimizer" if key.startswith("optimizer") else "schedule" for key in SECTIONS}


def read_document(document: Document) -> Config:
    try:
        return _read(document)
    except ConfigError as error:
        if not isinstance(document.whole.get("defaults"), list) or not _LACKS.search(str(error)):
            raise
        raise ConfigError(
            f"{error} This file's 'defaults' list is not followed: if the rest comes from there, compose the "
            "file with Hydra and pass the result."
        ) from None


def _read(document: Document) -> Config:
    is_found = finding.settle(document)
    lookalikes = [
        each for path in dict.fromkeys(((), document.home)) for each in _near_misses(document, path)
    ]
    if not is_found:
        raise finding.not_found(document)
    top = document.read("optimizer", "scheduler", "lr_scheduler", *FLAGS)
    several: tuple[Entry, ...] = ()
    if "optimizer" not in top and (listed := document.read("optimizers")).values:
        several = read_entries(
            top.joined(listed, ["optimizers"]) if "optimizers" in listed else listed, document
        )
        optimizer, scheduler = several[0].optimizer, several[0].scheduler
        optimizer_keys = top.section("optimizer")
    else:
        if (place := document.place_of("optimizers")) and isinstance(value_at(document.whole, place), dict):
            raise document.origin.error(place, "give either optimizer or optimizers, not both.")
        if "optimizer" in top and not isinstance(top.raw("optimizer"), dict):
            raise top.expected(
                "optimizer", "indented 'key: value' lines, such as 'name: adamw' and 'lr: 1e-3'"
            )
        optimizer, optimizer_keys = read_optimizer(top.section("optimizer"), document)
        scheduler = read_scheduler(top, optimizer, document)
    release, grad_norms = read_callbacks(document, optimizer_keys)
    read = {place[0] for place in document.places.values() if place}
    return Config(
        optimizer,
        scheduler,
        release,
        grad_norms,
        restart_override="restart_override" in top and top.flag("restart_override"),
        reset_time="reset_time" in top and top.flag("reset_time"),
        skip_spikes="skip_spikes" in top and top.flag("skip_spikes"),
        source=document.origin.name,
        resolved=document.resolved,
        optimizers=several,
        _unread=() if document.is_node else tuple(key for key in document.whole if key not in read),
        _unread_settings=find_unread(document, several or [Entry("", optimizer, scheduler)], lookalikes),
        _home=dotted(document.home),
    )


def _near_misses(document: Document, path: KeyPath) -> Iterator[Unread]:
    """Refuse a misspelt key, which would be skipped in silence. Beside the real section it is only unread.

    The value must look like ours too, since `grad_norm: 1.0` and `optimize: true` are the user's own.
    """
    siblings = value_at(document.whole, path)
    for key, value in siblings.items():
        if (*path, key) == document.home[: len(path) + 1]:
            continue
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
        kind = _KINDS.get(match or "")
        is_second = kind and any(siblings.get(ours) for ours in SECTIONS if _KINDS[ours] == kind)
        if kind and is_second and folded(key) != folded(match or ""):
            yield from [Unread(dotted((*path, key)), kind)] if value else ()
        elif match not in (None, key):
            raise document.origin.error(
                (*path, key), f"unknown key. Did you mean '{match}'? If the key is your own, rename it."
            )
