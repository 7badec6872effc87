"""A source of any kind as a `Document`: overrides applied, and top-level keys resolved when asked for."""

import os
import re
from collections.abc import Collection, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from omegaconf import Container, DictConfig

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config.errors import ConfigError, KeyPath, Origin, did_you_mean, shown
from lightning_stable_opt.config.schema import TOP_LEVEL_KEYS, Unread, Value
from lightning_stable_opt.config.source.section import Section
from lightning_stable_opt.config.source.tree import copy_tree, detach, resolve, undo_partial, value_at
from lightning_stable_opt.config.source.yaml_text import read_file, read_text

_OVERRIDE = re.compile(r"(\+{0,2})(\w[\w.\[\]-]*) *=(.*)", re.DOTALL)


class Document:
    """`whole` is the user's mapping, unresolved. `resolved` collects the keys that were read from it.

    Our keys are looked for in the section at `home`, and then at the top level.
    """

    def __init__(self, tree: object, origin: Origin, base: KeyPath = ()) -> None:
        self.origin = origin
        self.home: KeyPath = ()
        self.is_bare = False  # whether the whole mapping is the optimizer's section
        self.resolved: dict[str, Value] = {}
        self.places: dict[str, KeyPath] = {}  # of the keys that were read
        self.referred_to: set[str] = set()  # the keys that their interpolations name
        self.strays: set[KeyPath] = set()  # keys that seem to have lost their indentation
        self.unread: list[Unread] = []  # settings without effect that were met while reading
        self._tree = tree
        self._base = base
        tree = value_at(tree, base)
        if not tree:
            raise origin.error((), "it is empty. It needs at least an 'optimizer' section.")
        if not isinstance(tree, dict):
            raise origin.error((), f"expected sections such as 'optimizer:', not {shown(tree)}.")
        self.whole: dict[str, object] = tree
        origin.has_defaults = isinstance(tree.get("defaults"), list)

    @classmethod
    def open(cls, source: object) -> "Document":
        if isinstance(source, str) and "\n" in source:
            raise ConfigError("Expected a file's path, not YAML text. Pass yaml.safe_load(text) instead.")
        if isinstance(source, str | os.PathLike):
            return cls(*read_file(Path(source)))
        origin = Origin("optimizer_config")
        if isinstance(source, DictConfig):
            tree, base = detach(source, origin)
            return cls(tree, origin, base)
        if isinstance(source := undo_partial(source), Mapping):
            return cls(copy_tree(source, origin), origin)
        raise origin.error((), f"expected a path, a mapping or a DictConfig, not {shown(source)}.")

    @classmethod
    def already_resolved(cls, values: dict[str, Value], name: str) -> "Document":
        """Text that looks like an interpolation stays text: a checkpoint must not call resolvers."""
        origin = Origin(name)
        document = cls(copy_tree(values, origin), origin)
        document.resolved = copy_tree(values, origin)
        return document

    def place_of(self, key: str) -> KeyPath | None:
        if key == "optimizer" and self.is_bare:
            return ()
        if self.home and key in value_at(self.whole, self.home):
            return (*self.home, key)
        return (key,) if key in self.whole and (key,) != self.home[:1] else None

    def read(self, *keys: str) -> Section:
        """Those of our top-level keys that are present."""
        places = {key: place for key in keys if (place := self.place_of(key)) is not None}
        self.places.update(places)
        for key, place in places.items():
            if key not in self.resolved:
                value = resolve(self._tree, self._base, place, self.origin, self.referred_to)
                if not place and isinstance(value, dict):
                    value = {k: v for k, v in value.items() if k not in (*TOP_LEVEL_KEYS, "defaults")}
                self.resolved[key] = value
        return Section({key: self.resolved[key] for key in places}, self.home, self.origin, places)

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
            node[key] = value if depth == len(parts) else self._as_container(child, path)
            node = node[key]
        self.origin.overridden.add(path)
        if path == self.home[: len(path)]:
            self.home = ()  # It has been replaced.

    def _as_container(self, value: object, path: KeyPath) -> object:
        if isinstance(value, Container) or (isinstance(value, str) and "${" in value):
            value = resolve(self._tree, self._base, path, self.origin, self.referred_to)
        return value if isinstance(value, dict | list) else {}
