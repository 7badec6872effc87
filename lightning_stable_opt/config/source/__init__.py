"""A source of any kind as a `Document`, and typed access to each of its mappings as a `Section`.

Overrides are applied first, and a top-level key is resolved when it is asked for. Errors say where it stands.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeGuard

from omegaconf import MISSING, Container

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config import errors
from lightning_stable_opt.config.errors import ConfigError, KeyPath, Origin, did_you_mean, folded, shown
from lightning_stable_opt.config.schema import SECTIONS, TOP_LEVEL_KEYS, Unread, Value
from lightning_stable_opt.config.source.tree import Resolver, detach, undo_partial, value_at, walk
from lightning_stable_opt.config.source.yaml_text import odd_space_problem, read_file, read_text, scalar

__all__ = ["Document", "Section", "is_number", "parsed", "scalar", "value_at", "walk"]

_OVERRIDE = re.compile(r"(\+{0,2})(\w[\w.\[\]-]*) *=(.*)", re.DOTALL)


class Document:
    """`whole` is the user's mapping, unresolved. `resolved` collects the keys that were read from it.

    Our keys are looked for in the section at `home`, and then at the top level.
    """

    def __init__(self, source: object, name: str = "optimizer_config") -> None:
        is_text = isinstance(source, str) and "\n" in source
        path = Path(source) if isinstance(source, str | os.PathLike) and not is_text else None
        self.origin = origin = Origin(str(path or name))
        if not (path or isinstance(undo_partial(source), Mapping)):
            found = "YAML text. Pass yaml.safe_load(text) instead" if is_text else shown(source)
            raise origin.error((), f"expected a path, a mapping or a DictConfig, not {found}.")
        tree, base = (read_file(path, origin), ()) if path else detach(source, origin)
        self.home: KeyPath = ()
        self.is_bare = False  # whether the whole mapping is the optimizer's section
        self.resolved: dict[str, Value] = {}
        self.places: dict[str, KeyPath] = {}  # of the keys that were read
        self.referred_to: set[str] = set()  # the keys that their interpolations name
        self.strays: set[KeyPath] = set()  # keys that seem to have lost their indentation
        self.unread: list[Unread] = []  # settings without effect that were met while reading
        self._new_resolver = partial(Resolver, tree, base, origin, self.referred_to)
        tree = value_at(tree, base)
        if not tree or not isinstance(tree, dict):
            found = shown(tree) if tree else "empty"
            raise origin.error((), f"expected sections such as 'optimizer:', but it is {found}.")
        self.whole: dict[str, object] = tree
        origin.has_defaults = isinstance(tree.get("defaults"), list)

    def place_of(self, key: str) -> KeyPath | None:
        if key == "optimizer" and self.is_bare:
            return ()
        if self.home and key in value_at(self.whole, self.home):
            return (*self.home, key)
        return (key,) if key in self.whole and (key,) != self.home[:1] else None

    def read(self, *keys: str) -> "Section":
        """Those of our top-level keys that are present."""
        places = {key: place for key in keys if (place := self.place_of(key)) is not None}
        self.places.update(places)
        for key, place in places.items():
            if key not in self.resolved:
                value = self._new_resolver().resolve(place)
                if not place and isinstance(value, dict):
                    value = {k: v for k, v in value.items() if k not in (*TOP_LEVEL_KEYS, "defaults")}
                self.resolved[key] = value
        return Section({key: self.resolved[key] for key in places}, self.home, self, places)

    def warn_of_strays(self, section: KeyPath, unset: Collection[str]) -> None:
        """A section's last lines are still valid YAML without their indentation, but then do nothing.

        `unset` holds the keys that the section takes and lacks. Such a key may still be the user's own.
        """
        if not section or section not in self.places.values():
            return
        keys = list(value_at(self.whole, section[:-1]))
        for key in takewhile(lambda key: key in unset, keys[keys.index(section[-1]) + 1 :]):
            if key not in TOP_LEVEL_KEYS and (place := (*section[:-1], key)) not in self.strays:
                self.strays.add(place)
                warn(
                    f"{self.origin.locate(place)}: this is outside '{section[-1]}' and has no effect on it. "
                    f"If it should have, indent it. If it is your own, move it away from '{section[-1]}'."
                )

    def override(self, text: str) -> None:
        """Apply one `dotted.key=value`."""
        match = _OVERRIDE.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise self.origin.error((), f"the override {shown(text)} is not of the form optimizer.lr=1e-3.")
        adds, dotted, literal = match.groups()
        parts = re.findall(r"[\w-]+", dotted)
        known = [*TOP_LEVEL_KEYS, *self.whole]
        if parts[0] not in known and not adds:
            # Elsewhere a foreign key is left alone, but here it is a change that would do nothing.
            advice = did_you_mean(parts[0], known) or " Give the whole path, as in optimizer.lr=1e-3."
            raise self.origin.error((), f"the override {shown(text)} names no top-level key.{advice}")
        origin = Origin(f"{self.origin.name}, override {shown(text)}")
        value = read_text(literal.strip(), origin)

        # Our own keys are changed where they are read, so `optimizer.lr` reaches a nested section too.
        self.is_bare &= parts != ["optimizer"]
        if parts[0] in TOP_LEVEL_KEYS and (place := self.place_of(parts[0])) is not None:
            parts[:1] = map(str, place)
        node: Any = self.whole
        path: KeyPath = ()
        for depth, part in enumerate(parts, 1):
            if isinstance(node, list) and part not in map(str, range(len(node))):
                raise self.origin.error(path, f"cannot override item {shown(part)} of a list of {len(node)}.")
            key = int(part) if isinstance(node, list) else part
            path = (*path, key)
            child = node.get(key) if isinstance(node, dict) else node[key]
            if depth < len(parts) and (
                isinstance(child, Container) or (isinstance(child, str) and "${" in child)
            ):
                child = self._new_resolver().resolve(path)
            node[key] = value if depth == len(parts) else child if isinstance(child, dict | list) else {}
            node = node[key]
        self.origin.overridden.add(path)
        if path == self.home[: len(path)]:
            self.home = ()  # It has been replaced.


def parsed(value: Any) -> Value:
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
    document: Document
    # For a key that a dialect lifted or renamed, its path in the file.
    moved: dict[str, KeyPath] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        """Whether the key has a value; null counts as none."""
        return parsed(self.values.get(key)) is not None

    def path_to(self, key: str | None) -> KeyPath:
        return self.path if key is None else self.moved.get(key, (*self.path, key))

    def locate(self, key: str | None = None) -> str:
        return self.document.origin.locate(self.path_to(key))

    def error(self, key: str | None, problem: str, to_paste: dict | None = None) -> ConfigError:
        return self.document.origin.error(self.path_to(key), problem, to_paste)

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

    def with_keys(self, other: "Section", names: Mapping[str, str]) -> "Section":
        """With those values of `other` that are in `names`, renamed. Errors still say where each stands."""
        values, moved = dict(self.values), dict(self.moved)
        for theirs, ours in names.items():
            if theirs in other.values:
                if ours in values:
                    first = errors.dotted(self.path_to(ours))
                    raise other.error(theirs, f"duplicate key: {first} sets it too.")
                values[ours], moved[ours] = other.values[theirs], other.path_to(theirs)
        return replace(self, values=values, moved=moved)

    def renamed(self, names: Mapping[str, str]) -> "Section":
        return self.without(*names).with_keys(self, names)

    def flattened(self, *containers: str) -> "Section":
        """With the keys of these nested mappings lifted into it."""
        flat = self.without(*containers)
        for nested in map(self.section, containers):
            flat = flat.with_keys(nested, {key: key for key in nested.values})
        for key in flat.values:  # A class that takes any keyword would let a misspelt one pass.
            if match := errors.nearest(key, containers, cutoff=0.8):
                raise flat.error(key, f"unknown key. Did you mean '{match}'?")
        return flat

    def allow_only(self, keys: Collection[str], advice: str = "") -> None:
        for key in self.without(*keys).values:
            if key in TOP_LEVEL_KEYS and key not in SECTIONS:
                raise self.error(key, "this key belongs at the top level, without indentation.")
            valid = ", ".join(sorted(set(keys)))
            raise self.error(key, f"unknown key.{did_you_mean(key, keys) or advice} Valid here: {valid}.")

    def raw(self, key: str, default: Value = None) -> Value:
        """The value as written. A key with no default is required."""
        if key not in self.values and default is None:
            raise self.error(key, "this key is required.")
        value = self.values.get(key, default)
        if value == MISSING:
            raise self.error(key, "it is still ???. Give it a value.")
        if isinstance(value, str) and (problem := odd_space_problem(value)):
            raise self.error(key, problem)
        return value

    def get(self, key: str, default: Value = None) -> Value:
        return parsed(self.raw(key, default))

    def checked(self, key: str, what: str, fits: Callable[[Any], object], default: Value = None) -> Any:
        """The value, which must be `what`, as `fits` judges."""
        if not fits(value := self.get(key, default)):
            raise self.expected(key, what)
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self.checked(key, "true or false", lambda value: isinstance(value, bool), default)

    def number(self, key: str, default: float | None = None, *, most: float = math.inf) -> float:
        what = f"a number from 0 {'up' if most == math.inf else f'to {most:g}'}"
        return float(self.checked(key, what, lambda x: is_number(x) and 0 <= x <= most, default))

    def positive(self, key: str, what: str = "a number above 0", most: float = math.inf) -> float:
        return self.checked(key, what, lambda x: is_number(x) and 0 < x <= most)

    def count(self, key: str, default: int | None = None) -> int:
        what = "a whole number from 1 up"
        return int(self.checked(key, what, lambda n: is_number(n) and n % 1 == 0 and 0 < n < 2**63, default))

    def text(self, key: str, default: str | None = None) -> str:
        value = self.raw(key, default)
        if not isinstance(value, str) or not value.strip():
            raise self.expected(key, "text")
        return value.strip()

    def texts(self, key: str, may_be_empty: bool = True) -> tuple[str, ...]:
        """One string, or a list of them."""
        values = self.raw(key)
        if not isinstance(values, list):
            return (self.text(key),)
        if not all(isinstance(value, str) and value for value in values) or not (values or may_be_empty):
            raise self.expected(key, "text, or a list of one or more texts")
        return tuple(map(str, values))

    def choice(self, key: str, choices: Iterable[str], default: str | None = None, advice: str = "") -> str:
        """The proper spelling of the choice that the value names."""
        name = self.text(key, default)
        spellings = {folded(choice): choice for choice in choices}
        if folded(name) not in spellings:
            known = spellings.values()
            advice = f"{did_you_mean(name, known)}{advice} Valid here: {', '.join(known)}."
            raise self.error(key, f"unknown name {shown(name)}.{advice}")
        return spellings[folded(name)]

    def section(self, key: str, example: str = "{key: value}") -> "Section":
        """The mapping under a key; empty where there is none."""
        values = self.raw(key) if key in self else {}
        if not isinstance(values, dict):
            raise self.expected(key, f"a section, as in {example} or in indented lines")
        return Section(values, self.path_to(key), self.document)

    def sections(self, key: str) -> list["Section"]:
        items = self.raw(key) if key in self else []
        mappings = [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
        if mappings != items:
            raise self.expected(key, "a list of mappings, each starting with '- '")
        return [Section(item, (*self.path_to(key), i), self.document) for i, item in enumerate(mappings)]
