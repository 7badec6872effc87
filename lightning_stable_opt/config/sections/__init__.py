"""The top level of a file: one optimizer or several entries, and the switches for callbacks."""

from lightning_stable_opt.config.errors import dotted
from lightning_stable_opt.config.schema import FLAGS, CallbackConfig, Config, Entry, Unread
from lightning_stable_opt.config.sections import locate
from lightning_stable_opt.config.sections.optimizer import CALLBACK_KEYS, read_optimizer
from lightning_stable_opt.config.sections.scheduler import read_scheduler, scheduler_key
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section, is_number
from lightning_stable_opt.config.source.tree import value_at
from lightning_stable_opt.config.unread import find_unread

_SCHEDULER_KEYS = ("scheduler", "lr_scheduler")
_ENTRY_KEYS = ("match", "ndim", "optimizer", *_SCHEDULER_KEYS)
_MAX_ENTRIES = 100
_ENTRIES_FORM = "named entries, such as 'hidden: {match: \"blocks.*\", optimizer: {name: adamw}}'"
# This layer cannot import the callbacks. A test keeps these in step with their signatures.
RELEASE_FLAGS = ("exact", "strict", "two_pass", "optimizer_accumulation", "log_norms")
RELEASE_KEYS = (*RELEASE_FLAGS, "harmless_hooks")
MONITOR_KEYS = ("per_layer", "spike_threshold", "prefix")


def read_document(document: Document) -> Config:
    locate.require_sections(document)
    top = document.read("optimizer", *_SCHEDULER_KEYS, *FLAGS)
    several: tuple[Entry, ...] = ()
    if "optimizer" not in top and (listed := document.read("optimizers")).values:
        holder = top.joined(listed, ["optimizers"]) if "optimizers" in listed else listed
        several = _read_entries(holder, document)
        optimizer, scheduler = several[0].optimizer, several[0].scheduler
        optimizer_keys = top.section("optimizer")
    else:
        if (place := document.place_of("optimizers")) and isinstance(value_at(document.whole, place), dict):
            raise document.origin.error(place, "give either optimizer or optimizers, not both.")
        if "optimizer" in top and isinstance(name := top.raw("optimizer"), str):
            locate.refuse_flat_form(document, top.path_to("optimizer"), name)
        if "optimizer" in top and not isinstance(top.raw("optimizer"), dict):
            raise top.expected("optimizer", "indented lines such as 'name: adamw' and 'lr: 1e-3'")
        optimizer, optimizer_keys = read_optimizer(top.section("optimizer"), document)
        scheduler = read_scheduler(top, optimizer, document)
    release, grad_norms = _read_callbacks(document, optimizer_keys)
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
        _unread=() if document.is_bare else tuple(key for key in document.whole if key not in read),
        _unread_settings=find_unread(document, several or [Entry("", optimizer, scheduler)]),
        _home=dotted(document.home),
    )


def _read_entries(top: Section, document: Document) -> tuple[Entry, ...]:
    given = top.raw("optimizers")
    if not given or not isinstance(given, dict) or not all(isinstance(v, dict) for v in given.values()):
        raise top.expected("optimizers", _ENTRIES_FORM)
    if len(given) > _MAX_ENTRIES:
        raise top.error("optimizers", f"past the limit of {_MAX_ENTRIES} entries.")
    entries: list[Entry] = []
    for name in given:
        section = top.section("optimizers").section(name)
        if entries and (entries[-1].patterns, entries[-1].ndim) == (("*",), ()):
            raise section.error(
                None,
                f"'{entries[-1].name}' takes every parameter that is left, so this entry would get none. "
                f"Give '{entries[-1].name}' a match, such as 'generator.*', or move it to the end.",
            )
        entries.append(_read_entry(name, section, top, document))
    if all(isinstance(entry, dict) and entry.keys() & _SCHEDULER_KEYS for entry in given.values()):
        unused = [key for key in _SCHEDULER_KEYS if top.values.get(key) and key not in document.referred_to]
        document.unread += [
            Unread(f"{dotted(top.path_to(k))} (every entry has its own)", "schedule") for k in unused
        ]
    return tuple(entries)


def _read_entry(name: str, section: Section, top: Section, document: Document) -> Entry:
    if "optimizer" not in section.values and (others := section.without(*_ENTRY_KEYS)).values:
        others.refuse_near_misses(_ENTRY_KEYS, cutoff=0.8)
        raise section.error(
            None,
            "put these keys under 'optimizer:', and a 'match:' pattern beside that, as in "
            "{match: 'blocks.*', optimizer: {name: adamw, lr: 1e-3}}. An entry's name is only its label.",
        )
    section.allow_only(_ENTRY_KEYS)
    section.raw("optimizer")
    optimizer, keys = read_optimizer(section.section("optimizer"), document)
    for key in CALLBACK_KEYS:
        if key in keys:
            raise keys.error(
                key, "this holds for all entries. Set gradient_release or grad_norms at the top."
            )
    patterns = section.patterns() if "match" in section.values else ("*",)
    holder = section if scheduler_key(section) in section.values else top
    scheduler = read_scheduler(holder, optimizer, document)
    return Entry(name, optimizer, scheduler, patterns, _read_ndim(section), section.locate())


def _read_ndim(section: Section) -> tuple[int, ...]:
    if "ndim" not in section:
        return ()
    given = section.get("ndim")
    listed = given if isinstance(given, list) else [given]
    counts = tuple(count for count in listed if type(count) is int and 0 <= count <= 64)
    if not counts or len(counts) < len(listed):
        raise section.expected("ndim", "a number of dimensions, or a list of them")
    return counts


def _read_callbacks(document: Document, optimizer: Section) -> tuple[CallbackConfig, CallbackConfig]:
    """Our own keys win over torchtune's and ModernBERT's, so that an override of ours always works."""
    top = document.read("gradient_release", "optimizer_in_bwd", "grad_norms")
    for name, keys in (("gradient_release", RELEASE_KEYS), ("grad_norms", MONITOR_KEYS)):
        document.warn_of_strays(top.path_to(name), keys)
    enabled, section = _switch(
        (top, "gradient_release"), (top, "optimizer_in_bwd"), (optimizer, "gradient_release")
    )
    release = CallbackConfig(bool(enabled), _release_arguments(section), enabled is not None)

    enabled, section = _switch((top, "grad_norms"), (optimizer, "log_grad_norm"))
    by_default = bool(release.arguments.get("log_norms", True))
    monitors = by_default if enabled is None else enabled
    return release, CallbackConfig(monitors, _monitor_arguments(section), enabled is not None)


def _switch(*places: tuple[Section, str]) -> tuple[bool | None, Section]:
    """True, False or None by the first place that has a value, and the arguments given there."""
    section, key = next((place for place in places if place[1] in place[0]), places[0])
    value = section.get(key) if key in section.values else None
    if isinstance(value, dict):
        return True, section.section(key)
    if value is not None and not isinstance(value, bool):
        raise section.expected(key, "true, false or a mapping of arguments")
    return value, section.without(key).section(key)


def _release_arguments(section: Section) -> dict[str, object]:
    section.allow_only(RELEASE_KEYS)
    arguments: dict[str, object] = {key: section.flag(key) for key in RELEASE_FLAGS if key in section.values}
    if arguments.get("exact") is False:
        for other in filter(arguments.get, ("two_pass", "optimizer_accumulation")):
            raise section.error(
                other, f"choose either exact: false or {other}: true. They solve the same problem."
            )
    if "harmless_hooks" in section:
        arguments["harmless_hooks"] = section.texts("harmless_hooks")
    return arguments


def _monitor_arguments(section: Section) -> dict[str, object]:
    section.allow_only(MONITOR_KEYS)
    arguments: dict[str, object] = {key: section.get(key) for key in section.values}
    per_layer = arguments.get("per_layer", False)
    if not isinstance(per_layer, bool) and not (isinstance(per_layer, int) and per_layer > 0):
        raise section.expected("per_layer", "true, false or a module depth from 1 up")
    threshold = arguments.get("spike_threshold")
    if threshold is not None and not (is_number(threshold) and threshold > 0):
        raise section.expected("spike_threshold", "a number above 0, or null")
    if "prefix" in arguments:
        arguments["prefix"] = section.text("prefix")
    return arguments
