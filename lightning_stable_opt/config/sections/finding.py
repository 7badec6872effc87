"""Finding the optimizer's section in a file that does not have it at the top level."""

import re

from lightning_stable_opt.config import classes, dialects
from lightning_stable_opt.config.dialects.timm import refuse_timm
from lightning_stable_opt.config.errors import ConfigError, KeyPath, dotted, first_few, folded, shown
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.tree import walk
from lightning_stable_opt.config.unread import loose_settings

_KEYS = ("optimizer", "optimizers")
_LOOKALIKE = re.compile(r"(.*[_-])?(opt|optim|optimi[sz]er|optimi[sz]ation)s?([_-].*|\d+)?", re.IGNORECASE)
_FORM = "write a section such as 'optimizer: {name: adamw, lr: 1e-3}'"


def settle(document: Document) -> bool:
    """Point the document at its optimizer's section. False if it has none, or several."""
    if document.is_node or document.home or _holds_section(document.whole):
        return True
    homes = _homes(document)
    if len(homes) == 1:
        document.home = homes[0]
    elif not homes and _is_optimizer(document.whole):
        document.is_node = True
    return bool(document.home) or document.is_node


def _holds_section(node: object) -> bool:
    """Not where the key only wraps Lightning's `{optimizer: ..., lr_scheduler: ...}`."""
    values = [node[key] for key in _KEYS if key in node] if isinstance(node, dict) else []
    return any(not _wraps(value) for value in values)


def _wraps(value: object) -> bool:
    if not isinstance(value, dict) or not isinstance(inner := value.get("optimizer"), dict):
        return False
    return dialects.selector_of(value) is None and "optimizer" not in inner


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
    name = node.get(dialects.selector_of(node) or "") if isinstance(node, dict) else None
    if not isinstance(name, str):
        return False
    *packages, last = name.split(".")
    if not packages:
        return folded(last) in map(folded, classes.optimizer_names())
    return "sched" not in name.lower() and bool(
        re.search("optim|adam|sgd|lars|lamb$|lion|muon", name.lower())
    )


def not_found(document: Document) -> ConfigError:
    if homes := _homes(document):
        return document.origin.error(
            (),
            "there is no top-level 'optimizer' section, and several below: "
            f"{first_few(map(dotted, homes), 10)}. Pass the node that you mean, as in "
            f"OmegaConf.load(path).{dotted(homes[0])}, or make them entries of a top-level 'optimizers'.",
        )
    refuse_timm(document)
    alike = {
        path: value
        for path, value in walk(document.whole)
        if path and path[0] != "defaults" and _LOOKALIKE.fullmatch(str(path[-1]))
        if value and isinstance(value, dict | str | list)
    }
    places = [path for path in alike if not any(path[:length] in alike for length in range(len(path)))]
    places = [path for path in places if _is_optimizer(alike[path])] or places
    if not places and (loose := loose_settings(document)):
        advice = (
            f"Keys such as {first_few(loose, 10)} are not guessed at: {_FORM}, and a 'scheduler' beside it."
        )
    elif not places:
        advice = f"To add one, {_FORM}."
    elif len(places) > 1:
        listed = first_few(map(dotted, places), 10)
        advice = f"These look like one: {listed}. Rename one to 'optimizer', or list them under 'optimizers'."
    elif isinstance(value := alike[places[0]], dict):
        advice = (
            f"{dotted(places[0])} looks like one. Rename it to 'optimizer', and put its schedule, if it has "
            "one, beside it as 'scheduler'."
        )
    else:
        advice = f"{dotted(places[0])} is {shown(value)}, and settings beside it are not guessed at: {_FORM}."
    return document.origin.error((), f"there is no 'optimizer' section. {advice}")
