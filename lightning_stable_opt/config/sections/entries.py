"""The `optimizers` section: named entries, each with its parameters, optimizer and schedule."""

from lightning_stable_opt.config.schema import Entry
from lightning_stable_opt.config.sections.optimizer import read_optimizer
from lightning_stable_opt.config.sections.scheduler import read_scheduler, scheduler_key
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section

ENTRY_KEYS = ("match", "ndim", "optimizer", "scheduler", "lr_scheduler")
_MAX_ENTRIES = 100
_FORM = "named entries, such as 'hidden: {match: \"blocks.*\", optimizer: {name: adamw}}'"


def read_entries(top: Section, document: Document) -> tuple[Entry, ...]:
    given = top.raw("optimizers")
    if not given or not isinstance(given, dict) or not all(isinstance(v, dict) for v in given.values()):
        raise top.expected("optimizers", _FORM)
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
    return tuple(entries)


def _read_entry(name: str, section: Section, top: Section, document: Document) -> Entry:
    if "optimizer" not in section.values and (others := section.without(*ENTRY_KEYS)).values:
        others.refuse_near_misses(ENTRY_KEYS, cutoff=0.8)
        raise section.error(
            None,
            "put these keys under 'optimizer:', and a 'match:' pattern beside that, as in "
            "{match: 'blocks.*', optimizer: {name: adamw, lr: 1e-3}}. An entry's name is only its label.",
        )
    section.allow_only(ENTRY_KEYS)
    section.raw("optimizer")
    optimizer, keys = read_optimizer(section.section("optimizer"), document)
    for key in ("gradient_release", "log_grad_norm"):
        if key in keys:
            raise keys.error(
                key, "this holds for all entries. Set gradient_release or grad_norms at the top."
            )
    patterns = section.texts("match") if "match" in section.values else ("*",)
    if not patterns:
        raise section.expected("match", "at least one pattern")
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
