"""Finding our sections in a file: nested, misspelt, or absent."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from lightning_stable_opt.config import classes
from lightning_stable_opt.config.errors import KeyPath, as_yaml, dotted, first_few, folded, nearest
from lightning_stable_opt.config.schema import SECTIONS, SWITCHES, TOP_LEVEL_KEYS, Unread
from lightning_stable_opt.config.source import Document, is_number, parsed
from lightning_stable_opt.config.source.tree import value_at, walk
from lightning_stable_opt.config.unread import argument_meant, loose_settings, mentions

_KEYS = ("optimizer", "optimizers")
_KINDS = {key: "optimizer" if key.startswith("optimizer") else "schedule" for key in SECTIONS}
_LIKE_OPTIMIZER = "opt, opts, optim, optims, optimi?er*, optimi?ation*"
_NAMES_OPTIMIZER = "opt, optim, optimi?er"
_FORM = "write a section such as 'optimizer: {name: adamw, lr: 1e-3}'"
_TIMM_SCHEDULES = {"cosine": "cosine_with_warmup", "poly": "polynomial_with_warmup"}


def find_home(document: Document) -> bool:
    """Point the document at its optimizer's section. False if it has none, or several."""
    if document.is_bare or document.home or _holds_section(document.whole):
        return True
    homes = _homes(document)
    if len(homes) == 1:
        document.home = homes[0]
    elif not homes and _is_optimizer(document.whole):
        document.is_bare = True
    return bool(document.home) or document.is_bare


def require_sections(document: Document) -> None:
    is_found = find_home(document)
    for path in dict.fromkeys(((), document.home)):
        _refuse_near_misses(document, path)
    if not is_found:
        _refuse_absence(document)


def _refuse_near_misses(document: Document, path: KeyPath) -> None:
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
        elif isinstance(value, bool | str) and isinstance(parsed(value), bool):
            match = nearest(key, SWITCHES, cutoff=0.82)
        else:
            match = nearest(key, ["max_duration"], cutoff=0.9)
        kind = _KINDS.get(match or "")
        is_second = kind and any(siblings.get(ours) for ours in SECTIONS if _KINDS[ours] == kind)
        if kind and is_second and folded(key) != folded(match or ""):
            document.unread += [Unread(dotted((*path, key)), kind)] if value else []
        elif match not in (None, key):
            raise document.origin.error(
                (*path, key), f"unknown key. Did you mean '{match}'? If the key is your own, rename it."
            )


def _holds_section(node: dict) -> bool:
    """Not where the key only wraps Lightning's `{optimizer: ..., lr_scheduler: ...}`."""
    for value in (node[key] for key in _KEYS if key in node):
        inner = value.get("optimizer") if isinstance(value, dict) else None
        if not isinstance(inner, dict) or "optimizer" in inner or classes.selector_of(value):
            return True
    return False


def _homes(document: Document) -> list[KeyPath]:
    nested = {
        path: [node.get(key) for key in _KEYS]
        for path, node in walk(document.whole)
        if path and path[0] not in ("defaults", "hydra") and isinstance(node, dict) and _holds_section(node)
    }
    written = [path for path, values in nested.items() if any(isinstance(v, dict) and v for v in values)]
    return written or [path for path, values in nested.items() if any("${" in str(v) for v in values)]


def _is_optimizer(node: object) -> bool:
    """Judged by its name, since a model's node has the same form and its module should not be imported."""
    name = node.get(classes.selector_of(node) or "") if isinstance(node, dict) else None
    if not isinstance(name, str):
        return False
    *packages, last = name.split(".")
    if not packages:
        return folded(last) in classes.optimizers_by_name()
    is_known = re.search("optim|adam|sgd|lars|lamb$|lion|muon", name, re.IGNORECASE)
    return bool(is_known) and "sched" not in name.lower()


def _refuse_absence(document: Document) -> NoReturn:
    if homes := _homes(document):
        raise document.origin.error(
            (),
            "there is no top-level 'optimizer' section, and several below: "
            f"{first_few(map(dotted, homes), 10)}. Pass the node that you mean, as in "
            f"OmegaConf.load(path).{dotted(homes[0])}, or make them entries of a top-level 'optimizers'.",
        )
    alike = {
        path: value
        for path, value in walk(document.whole)
        if path and path[0] != "defaults" and mentions(path[-1], _LIKE_OPTIMIZER)
        if value and isinstance(value, dict | str | list)
    }
    places = [path for path in alike if not any(path[:length] in alike for length in range(len(path)))]
    places = [path for path in places if _is_optimizer(alike[path])] or places
    names = [path for path in places if isinstance(alike[path], str) and mentions(path[-1], _NAMES_OPTIMIZER)]
    if len(names) == 1 and not any(_is_optimizer(alike[path]) for path in places):
        refuse_flat_form(document, names[0], str(alike[names[0]]))
    listed = first_few(map(dotted, places), 10)
    advice = f"To add one, {_FORM}."
    if len(places) > 1 and all(isinstance(alike[path], dict) for path in places):
        advice = f"These look like one: {listed}. Rename one to 'optimizer', or list them under 'optimizers'."
    elif len(places) == 1 and isinstance(alike[places[0]], dict):
        advice = f"{listed} looks like one. Rename it to 'optimizer', with any 'scheduler' beside it."
    elif loose := first_few(loose_settings(document, ["optimizer", "rate", "schedule"]), 10):
        advice = f"Keys such as {loose} are not guessed at: {_FORM}, and a 'scheduler' beside it."
    raise document.origin.lacks((), f"there is no 'optimizer' section. {advice}")


def refuse_flat_form(document: Document, path: KeyPath, name: str) -> NoReturn:
    """The keys around an optimizer's mere name lean on some script's defaults, so they are only shown."""
    beside = value_at(document.whole, path[:-1])
    given = document.whole | (beside if isinstance(beside, dict) else {})
    optimizer: dict[str, Any] = {"name": name}
    block, advice = {"optimizer": optimizer}, ""
    if path == ("opt",):
        advice = ". This is timm's flat form; our warm-up starts from 0, and the whole decay follows it"
        _add_timms_defaults(block, given)
    elif (keys := loose_settings(document, ["schedule"])) and not isinstance(given.get("scheduler"), dict):
        advice = f", with a 'scheduler' beside it for {first_few(keys, 5)}"
    target = classes.optimizers_by_name().get(folded(optimizer["name"]))
    if target is None and "." not in name:
        optimizer["name"], advice = "???", f"{advice}. For ???, give the import path of {name[:80]}"
    keywords = classes.keywords_of(target or torch.optim.AdamW)
    betas: list[object] = [0.9, 0.999]
    for key, value in given.items():
        argument, index = argument_meant(key, keywords)
        if argument and index is not None:
            betas[index], value = value, betas
        if argument and value is not None:
            optimizer[argument] = value
    problem = "the settings around this name are not read. Write them as a section at the top level"
    raise document.origin.error(path, f"{problem}{advice}:{as_yaml(block)}")


def _add_timms_defaults(block: dict[str, dict[str, object]], flat: dict[str, object]) -> None:
    if (name := folded(str(flat["opt"]))) in ("sgd", "momentum", "nesterov"):
        block["optimizer"].update(name="sgd", momentum=0.9, nesterov=name != "momentum")
    block["optimizer"]["filter_bias_norm_wd"] = True
    if named := _TIMM_SCHEDULES.get(str(flat.get("sched"))):
        lengths = {"t_warmup": flat.get("warmup_epochs"), "t_max": flat.get("epochs")}
        block["scheduler"] = {"name": named, **{key: f"{count}ep" for key, count in lengths.items() if count}}
        if is_number(floor := flat.get("min_lr")) and is_number(peak := flat.get("lr")) and peak:
            block["scheduler"]["alpha_f"] = round(floor / peak, 8)
