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
from lightning_stable_opt.config.schema import TOP_LEVEL_KEYS, Value
from lightning_stable_opt.config.source.interpolation import detach, resolve, value_at
from lightning_stable_opt.config.source.section import Section
from lightning_stable_opt.config.source.tree import copy_tree
from lightning_stable_opt.config.source.yaml_text import read_file, read_text

_OVERRIDE = re.compile(r"(\+{0,2})(\w[\w.\[\]-]*) *=(.*)", re.DOTALL)


class Document:
    """`unresolved` is the user's whole mapping; `resolved` collects the keys that were read from it."""

    def __init__(self, tree: object, origin: Origin, base: KeyPath = ()) -> None:
        self.origin = origin
        self.resolved: dict[str, Value] = {}
        self._tree = tree
        self._base = base
        tree = value_at(tree, base)
        if not tree:
            raise origin.error((), "it is empty. It needs at least an 'optimizer' section.")
        if not isinstance(tree, dict):
            raise origin.error((), f"expected sections such as 'optimizer:', not {shown(tree)}.")
        self.unresolved: dict[str, object] = tree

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
        if isinstance(source, Mapping):
            return cls(copy_tree(source, origin), origin)
        raise origin.error((), f"expected a path, a mapping or a DictConfig, not {shown(source)}.")

    @classmethod
    def already_resolved(cls, values: dict[str, Value], name: str) -> "Document":
        """Text that looks like an interpolation stays text: a checkpoint must not call resolvers."""
        origin = Origin(name)
        document = cls(copy_tree(values, origin), origin)
        document.resolved = copy_tree(values, origin)
        return document

    def read(self, *keys: str) -> Section:
        """Those of these top-level keys that are present."""
        present = [key for key in keys if key in self.unresolved]
        for key in present:
            if key not in self.resolved:
                self.resolved[key] = resolve(self._tree, self._base, (key,), self.origin)
        return Section({key: self.resolved[key] for key in present}, (), self.origin)

    def warn_of_strays(self, section: str, unset: Collection[str]) -> None:
        """A section's last lines are still valid YAML without their indentation, but then do nothing.

        `unset` holds the keys that the section takes and lacks. Such a key may still be the user's own.
        """
        keys = list(self.unresolved)
        for key in takewhile(lambda key: key in unset, keys[keys.index(section) + 1 :]):
            if key not in TOP_LEVEL_KEYS:
                warn(
                    f"{self.origin.locate((key,))}: this is outside '{section}' and has no effect on it. "
                    f"If it should have, indent it. If it is your own, move it away from '{section}'."
                )

    def override(self, text: str) -> None:
        """Apply one `dotted.key=value`."""
        match = _OVERRIDE.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise self.origin.error((), f"the override {shown(text)} is not of the form optimizer.lr=1e-3.")
        adds, dotted, literal = match.groups()
        parts = re.findall(r"[\w-]+", dotted)
        known = [*TOP_LEVEL_KEYS, *self.unresolved]
        if parts[0] not in known and not adds:
            # Elsewhere a foreign key is left alone, but here it is a change that would do nothing.
            advice = did_you_mean(parts[0], known) or " Give the whole path, as in optimizer.lr=1e-3."
            raise self.origin.error((), f"the override {shown(text)} names no top-level key.{advice}")
        origin = Origin(f"{self.origin.name}, override {shown(text)}")
        value = read_text(literal.strip(), origin)

        node: Any = self.unresolved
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

    def _as_container(self, value: object, path: KeyPath) -> object:
        if isinstance(value, Container) or (isinstance(value, str) and "${" in value):
            value = resolve(self._tree, self._base, path, self.origin)
        return value if isinstance(value, dict | list) else {}
