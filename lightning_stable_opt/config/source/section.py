"""Typed access to one mapping of a configuration, with errors that say where it was written."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from omegaconf import MISSING

from lightning_stable_opt.config.errors import (
    ConfigError,
    KeyPath,
    Origin,
    did_you_mean,
    folded,
    nearest,
    shown,
)
from lightning_stable_opt.config.schema import SECTIONS, TOP_LEVEL_KEYS, Value
from lightning_stable_opt.config.source.yaml_text import odd_space_problem, scalar


def parsed(value: Value) -> Value:
    """Read text as what it spells: `"1e-3"`, `"None"`, `"true"`, `"(0.9, 0.98)"`."""
    if isinstance(value, list):
        return [parsed(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] in ("()", "[]"):
        return [scalar(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return scalar(text)


def is_number(value: object) -> TypeGuard[float]:
    """Finite, and not one of the booleans that Python counts as integers."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


@dataclass(frozen=True)
class Section:
    values: dict[str, Value]
    path: KeyPath
    origin: Origin
    # For a key that a dialect lifted or renamed, its path in the file.
    moved: dict[str, KeyPath] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        """Whether the key has a value; null counts as none."""
        return parsed(self.values.get(key)) is not None

    def path_to(self, key: str | None) -> KeyPath:
        return self.path if key is None else self.moved.get(key, (*self.path, key))

    def locate(self, key: str | None = None) -> str:
        return self.origin.locate(self.path_to(key))

    def error(self, key: str | None, problem: str) -> ConfigError:
        return self.origin.error(self.path_to(key), problem)

    def lacks(self, key: str | None, problem: str = "this key is required.") -> ConfigError:
        return self.origin.lacks(self.path_to(key), problem)

    def expected(self, key: str, what: str) -> ConfigError:
        value = self.values.get(key)
        found = "an empty value" if value is None else shown(value)
        comma = isinstance(value, str) and "," in value and is_number(scalar(value.replace(",", ".")))
        advice = " Write numbers with a decimal point and no commas." if comma else ""
        return self.error(key, f"expected {what}, not {found}.{advice}")

    def without(self, *keys: str) -> "Section":
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def without_unset(self, *keys: str) -> "Section":
        """Drop those that hold a placeholder for what the program will fill in."""
        return self.without(*(key for key in keys if parsed(self.values.get(key)) in (None, MISSING, -1)))

    def joined(self, other: "Section", keys: Iterable[str]) -> "Section":
        """With those of these keys that have a value in `other`."""
        present = [key for key in keys if key in other]
        values = {**self.values, **{key: other.values[key] for key in present}}
        return replace(self, values=values, moved={**self.moved, **{k: other.path_to(k) for k in present}})

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys and key in TOP_LEVEL_KEYS and key not in SECTIONS:
                raise self.error(key, "this key belongs at the top level, without indentation.")
            if key not in keys:
                valid = ", ".join(sorted(set(keys)))
                raise self.error(key, f"unknown key.{did_you_mean(key, keys)} Valid here: {valid}.")

    def refuse_near_misses(self, keys: Collection[str], cutoff: float) -> None:
        """Where unknown keys are left for others to judge, catch misspellings of these absent ones."""
        for key in self.values:
            if match := nearest(key, keys, cutoff):
                raise self.error(key, f"unknown key. Did you mean '{match}'?")

    def raw(self, key: str, default: Value = None) -> Value:
        """The value as written. A key with no default is required."""
        if key not in self.values:
            if default is None:
                raise self.lacks(key)
            return default
        value = self.values[key]
        if value == MISSING:
            raise self.lacks(key, "it is still ???. Give it a value.")
        if isinstance(value, str) and (problem := odd_space_problem(value)):
            raise self.error(key, problem)
        return value

    def get(self, key: str, default: Value = None) -> Value:
        return parsed(self.raw(key, default))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.expected(key, "true or false")
        return value

    def number(self, key: str, default: float | None = None, *, most: float = math.inf) -> float:
        value = self.get(key, default)
        if not is_number(value) or not 0 <= value <= most:
            raise self.expected(key, f"a number from 0 {'up' if most == math.inf else f'to {most:g}'}")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not is_number(value) or value != int(value) or not 1 <= value < 2**63:
            raise self.expected(key, "a whole number from 1 up")
        return int(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.raw(key, default)
        if not isinstance(value, str) or not value.strip():
            raise self.expected(key, "text")
        return value.strip()

    def texts(self, key: str) -> tuple[str, ...]:
        """One string, or a list of them."""
        values = self.raw(key)
        if not isinstance(values, list):
            return (self.text(key),)
        if not all(isinstance(value, str) and value for value in values):
            raise self.expected(key, "text, or a list of texts")
        return tuple(map(str, values))

    def patterns(self) -> tuple[str, ...]:
        """Those of `match`."""
        if not (patterns := self.texts("match")):
            raise self.expected("match", "at least one pattern")
        return patterns

    def choice(self, key: str, choices: Iterable[str], default: str | None = None, advice: str = "") -> str:
        """The proper spelling of the choice that the value names."""
        name = self.text(key, default)
        spellings = {folded(choice): choice for choice in choices}
        if folded(name) not in spellings:
            known = spellings.values()
            advice = f"{did_you_mean(name, known)}{advice} Valid here: {', '.join(known)}."
            raise self.error(key, f"unknown name {shown(name)}.{advice}")
        return spellings[folded(name)]

    def section(self, key: str) -> "Section":
        """The mapping under a key; empty where there is none."""
        values = self.raw(key) if key in self else {}
        if not isinstance(values, dict):
            raise self.expected(key, "indented 'key: value' lines")
        return Section(values, self.path_to(key), self.origin)

    def sections(self, key: str) -> list["Section"]:
        items = self.raw(key) if key in self else []
        mappings = [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
        if mappings != items:
            raise self.expected(key, "a list of mappings, each starting with '- '")
        return [Section(item, (*self.path_to(key), i), self.origin) for i, item in enumerate(mappings)]
