"""Lengths of time in a schedule: steps, epochs, shares of the run, samples and tokens."""

import math
import re
from fractions import Fraction

from lightning_stable_opt.config.schema import Duration
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section, is_number
from lightning_stable_opt.config.source.yaml_text import scalar

_WITH_UNIT = re.compile(r"(.{1,60}?) ?(ba|ep|dur|sp|tok)", re.IGNORECASE)
_FORMS = "a duration: steps (100 or 100ba), 2ep, 0.05dur, 4096sp or 1_000_000tok"
_MOST = 10**18
# The top-level keys whose product is the amount that one optimizer step consumes.
_STEP_SIZE_KEYS = {"sp": ("global_train_batch_size",), "tok": ("global_train_batch_size", "max_seq_len")}


def read_duration(section: Section, key: str, document: Document) -> Duration | None:
    """None where the key is absent. Samples and tokens become steps here, rounded up."""
    if key not in section:
        return None
    amount, unit = section.get(key), None
    if isinstance(amount, str) and (match := _WITH_UNIT.fullmatch(amount)):
        amount, unit = scalar(match[1]), match[2].lower()
    if not is_number(amount) or not 0 <= amount <= _MOST:
        raise section.expected(key, _FORMS)
    if unit is None and isinstance(amount, float) and 0 < amount <= 1:
        raise section.error(key, f"{amount} has no unit. For a fraction of the run, write {amount}dur.")
    if unit == "dur" and amount > 1:
        raise section.expected(key, "a fraction of the run, from 0dur to 1dur")
    if unit in ("ep", "dur"):
        return Duration(amount, unit, where=section.locate(key))
    if amount != int(amount):
        raise section.expected(key, "a whole number of steps, samples or tokens")

    size_keys = _STEP_SIZE_KEYS.get(unit or "ba", ()) if amount else ()
    sizes = document.read(*size_keys)
    for size_key in size_keys:
        if size_key not in sizes:
            raise section.error(key, f"a duration in {unit} needs the top-level key {size_key}.")
    steps = math.ceil(Fraction(int(amount), math.prod(map(sizes.count, size_keys))))
    return Duration(steps, from_tokens=unit == "tok" and steps > 0, where=section.locate(key))


def read_max_duration(document: Document) -> Duration | None:
    top = document.read("max_duration")
    length = read_duration(top, "max_duration", document)
    if length is not None and length.unit == "dur":
        raise top.error("max_duration", "the length of the run cannot be a fraction of itself.")
    return length
