"""The top level of a file, even a nested one: one optimizer or several, and the switches for callbacks."""

from collections.abc import Callable
from typing import Any

from lightning_stable_opt.config import unread
from lightning_stable_opt.config.classes import arguments_of, is_optimizer, selector_of
from lightning_stable_opt.config.errors import dotted
from lightning_stable_opt.config.schema import FLAGS, CallbackConfig, Config, Entry, Unread
from lightning_stable_opt.config.sections.optimizer import CALLBACK_KEYS, read_optimizer
from lightning_stable_opt.config.sections.scheduler import read_scheduler
from lightning_stable_opt.config.source import Document, Section, value_at, walk

_KEYS = ("optimizer", "optimizers")
_SCHEDULER_KEYS = ("scheduler", "lr_scheduler")
_ENTRY_KEYS = ("match", "ndim", "optimizer", *_SCHEDULER_KEYS)
_MAX_ENTRIES = 100
_ENTRY_FORM = "{match: 'blocks.*', optimizer: {name: adamw, lr: 1e-3}}"
# How each key is read. This layer cannot import the callbacks, so a test keeps these in step with them.
_Readers = dict[str, Callable[[Section, str], object]]
RELEASE_KEYS: _Readers = {
    **dict.fromkeys(("exact", "strict", "two_pass", "optimizer_accumulation", "log_norms"), Section.flag),
    "compress": lambda section, key: section.flag(key) if key in section else None,
    "harmless_hooks": lambda section, key: section.texts(key) if key in section else (),
}
MONITOR_KEYS: _Readers = {
    "per_layer": lambda section, key: section.checked(
        key, "true, false or a module depth from 1 up", lambda n: n is False or (isinstance(n, int) and n > 0)
    ),
    "spike_threshold": lambda own, key: (
        own.positive(key, "a number above 0, or null") if key in own else None
    ),
    "prefix": Section.text,
    "tolerance": Section.positive,
}


def find_home(document: Document) -> bool:
    """Point the document at its optimizer's section. False if it has none, or several."""
    if document.is_bare or document.home or _holds_section(document.whole):
        return True
    nested = {
        path: [node.get(key) for key in _KEYS]
        for path, node in walk(document.whole)
        if path and path[0] not in ("defaults", "hydra") and isinstance(node, dict) and _holds_section(node)
    }
    written = [path for path, values in nested.items() if any(isinstance(v, dict) and v for v in values)]
    homes = written or [path for path, values in nested.items() if any("${" in str(v) for v in values)]
    if len(homes) == 1:
        document.home = homes[0]
    elif not homes and is_optimizer(document.whole):
        document.is_bare = True
    return bool(document.home) or document.is_bare


def _holds_section(node: dict) -> bool:
    """Not where the key only wraps Lightning's `{optimizer: ..., lr_scheduler: ...}`."""
    for value in (node[key] for key in _KEYS if key in node):
        inner = value.get("optimizer") if isinstance(value, dict) else None
        if not isinstance(inner, dict) or "optimizer" in inner or selector_of(value):
            return True
    return False


def read_document(document: Document) -> Config:
    is_found = find_home(document)
    for path in dict.fromkeys(((), document.home)):
        unread.refuse_near_misses(document, path)
    if not is_found:
        unread.refuse_absence(document)
    top = document.read("optimizer", *_SCHEDULER_KEYS, *FLAGS)
    several: tuple[Entry, ...] = ()
    if "optimizer" not in top and (listed := document.read("optimizers")).values:
        several = _read_entries(top.with_keys(listed, {"optimizers": "optimizers"}))
        optimizer, scheduler = several[0].optimizer, several[0].scheduler
        optimizer_keys = top.section("optimizer")
    else:
        if (place := document.place_of("optimizers")) and isinstance(value_at(document.whole, place), dict):
            raise document.origin.error(place, "give either optimizer or optimizers, not both.")
        if "optimizer" in top and isinstance(name := top.raw("optimizer"), str):
            unread.refuse_flat_form(document, top.path_to("optimizer"), name)
        optimizer, optimizer_keys = read_optimizer(top.section("optimizer", "{name: adamw, lr: 1e-3}"))
        scheduler = read_scheduler(top, arguments_of(optimizer).get("lr"))
    release, grad_norms = _read_callbacks(document, optimizer_keys)
    read = {place[0] for place in document.places.values() if place}
    return Config(
        optimizer,
        scheduler,
        release,
        grad_norms,
        **{key: key in top and top.flag(key) for key in FLAGS},
        source=document.origin.name,
        resolved=document.resolved,
        optimizers=several,
        _unread=() if document.is_bare else tuple(key for key in document.whole if key not in read),
        _unread_settings=unread.find_unread(document, several or [Entry("", optimizer, scheduler)]),
        _home=dotted(document.home),
    )


def _read_entries(top: Section) -> tuple[Entry, ...]:
    given = top.raw("optimizers")
    if not given or not isinstance(given, dict) or not all(isinstance(v, dict) for v in given.values()):
        raise top.expected("optimizers", f"named entries, such as hidden: {_ENTRY_FORM}")
    if len(given) > _MAX_ENTRIES:
        raise top.error("optimizers", f"past the limit of {_MAX_ENTRIES} entries.")
    entries: list[Entry] = []
    for name in given:
        section = top.section("optimizers").section(name)
        if entries and (entries[-1].patterns, entries[-1].ndim) == (("*",), ()):
            problem = f"'{entries[-1].name}' takes every parameter that is left, so this entry would get none"
            raise section.error(None, f"{problem}. Give that one a match, such as 'head.*', or move it last.")
        entries.append(_read_entry(name, section, top))
    if all(isinstance(entry, dict) and entry.keys() & _SCHEDULER_KEYS for entry in given.values()):
        for key in _SCHEDULER_KEYS:
            if top.values.get(key) and key not in top.document.referred_to:
                place = f"{dotted(top.path_to(key))} (every entry has its own)"
                top.document.unread.append(Unread(place, "schedule"))
    return tuple(entries)


def _read_entry(name: str, section: Section, top: Section) -> Entry:
    section.allow_only(_ENTRY_KEYS, f" An entry's name is only its label. Write it as {_ENTRY_FORM}.")
    section.raw("optimizer")
    optimizer, keys = read_optimizer(section.section("optimizer"))
    if key := next((key for key in CALLBACK_KEYS if key in keys), None):
        raise keys.error(key, "this holds for all entries. Set gradient_release or grad_norms at the top.")
    patterns = section.texts("match", may_be_empty=False) if "match" in section.values else ("*",)
    holder = section if section.values.keys() & _SCHEDULER_KEYS else top
    scheduler = read_scheduler(holder, arguments_of(optimizer).get("lr"))
    ndim: list[Any] = []
    if "ndim" in section:
        ndim = given if isinstance(given := section.get("ndim"), list) else [given]
        if not ndim or not all(type(count) is int and 0 <= count <= 64 for count in ndim):
            raise section.expected("ndim", "a number of dimensions, or a list of them")
    return Entry(name, optimizer, scheduler, patterns, tuple(ndim), section.locate())


def _read_callbacks(document: Document, optimizer: Section) -> tuple[CallbackConfig, CallbackConfig]:
    """Our own keys win over torchtune's and ModernBERT's, so that an override of ours always works."""
    top = document.read("gradient_release", "optimizer_in_bwd", "grad_norms")
    places = (top, "gradient_release"), (top, "optimizer_in_bwd"), (optimizer, "gradient_release")
    release, section = _read_callback(RELEASE_KEYS, *places)
    if (chosen := release.arguments).get("exact") is False:
        for other in filter(chosen.get, ("two_pass", "optimizer_accumulation")):
            raise section.error(other, f"choose either exact: false or {other}: true, not both.")
    elif chosen.get("compress"):
        raise section.error("compress", "this rounds the gradients, so it needs exact: false beside it.")
    norms, _ = _read_callback(MONITOR_KEYS, (top, "grad_norms"), (optimizer, "log_grad_norm"))
    return release, norms if norms.stated else CallbackConfig(bool(chosen.get("log_norms", True)))


def _read_callback(readers: _Readers, *places: tuple[Section, str]) -> tuple[CallbackConfig, Section]:
    """By the first place that has a value. With the section of its arguments."""
    holder, key = next(((holder, key) for holder, key in places if key in holder), places[0])
    holder.document.warn_of_strays(Section.path_to(*places[0]), readers)
    what = "true, false or a mapping of arguments"
    value = holder.checked(key, what, lambda v: isinstance(v, bool | dict)) if key in holder else None
    section = (holder if isinstance(value, dict) else holder.without(key)).section(key)
    section.allow_only(readers)
    arguments = {name: readers[name](section, name) for name in section.values}
    return CallbackConfig(value not in (None, False), arguments, value is not None), section
