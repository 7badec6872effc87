"""Trees of dicts and lists: walking one, copying it, and resolving its `${...}`, all within limits."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from omegaconf import MISSING, Container, DictConfig, OmegaConf
from omegaconf import __version__ as omegaconf_version
from omegaconf.errors import InterpolationResolutionError, UnsupportedInterpolationType

from lightning_stable_opt._messages import qualified_name
from lightning_stable_opt.config.errors import KeyPath, Origin, first_line, shown
from lightning_stable_opt.config.schema import Value

# Real experiment files stay far below both.
_MAX_DEPTH = 32
_MAX_NODES = 20_000
# The work for one top-level key, in characters of expanded text.
_BUDGET = 200_000
_COST_OF_ONE = 200
# The budget cannot stop OmegaConf's parser within one value, nor keep a chain within Python's stack.
_MAX_LENGTH = 1_000
_MAX_CHAIN = 16
_REGISTER = " That resolver is not registered: register it with OmegaConf first, or override this key."


def excess(nodes: int, depth: int) -> str | None:
    """What is wrong with a tree of this extent, if anything."""
    if depth > _MAX_DEPTH:
        return f"nested deeper than the limit of {_MAX_DEPTH} levels."
    if nodes > _MAX_NODES:
        return f"expands past the limit of {_MAX_NODES:,} keys and values."
    return None


def undo_partial(value: object, _: KeyPath = ()) -> object:
    """The section with `_partial_: true` from which Hydra's `instantiate` made `value`, else `value`."""
    if isinstance(value, functools.partial) and hasattr(value.func, "__qualname__") and not value.args:
        return {"_target_": qualified_name(value.func), **value.keywords}
    return value


def walk(tree: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Every node with its path, parents first."""
    yield path, tree
    if isinstance(tree, dict | list | tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from walk(child, (*path, key))


def copy_tree(
    tree: object,
    origin: Origin,
    convert: Callable[[Any, KeyPath], object] = undo_partial,
    path: KeyPath = (),
) -> Any:
    """A copy whose dicts and lists share nothing, so that an override changes one place.

    Each value passes through `convert` before its children do.
    """
    nodes = itertools.count(1)

    def copy(value: object, path: KeyPath) -> object:
        if problem := excess(next(nodes), len(path)):
            raise origin.error(path[:2], problem)
        value = convert(value, path)
        # OmegaConf's containers stay whole: each interpolates from a parent of its own.
        if isinstance(value, Mapping) and not isinstance(value, Container):
            return {str(key): copy(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        return value

    return copy(tree, path)


def detach(node: object, origin: Origin) -> tuple[object, KeyPath]:
    """An unresolved copy of the whole tree that a mapping is part of, and the mapping's path in it."""
    if not isinstance(node, Container):
        return copy_tree(node, origin), ()
    tree = copy_tree(OmegaConf.to_container(node), origin)
    path: KeyPath = ()
    # OmegaConf has no public way up. The child is grafted on because it may be an edited copy.
    while (parent := node._get_parent_container()) is not None:
        above = copy_tree(OmegaConf.to_container(parent), origin)
        key = node._key() if isinstance(above, list) else str(node._key())
        above[key] = tree
        tree, path, node = above, (key, *path), parent
    return tree, path


def value_at(tree: Any, path: KeyPath) -> Any:
    return functools.reduce(lambda node, key: node[key], path, tree)


class Resolver:
    """Has OmegaConf resolve one part of a tree, and leaves the rest unexamined.

    Left to itself, OmegaConf rejects a whole file for one malformed `${` in a section that nobody reads, and
    expands without bound. So it gets a skeleton of the tree, in which each interpolation is a call back into
    this class: only what is reached is parsed, and counted. The keys reached are added to `referred_to`.
    """

    def __init__(self, tree: object, base: KeyPath, origin: Origin, referred_to: set[str]) -> None:
        self._referred_to = referred_to
        self._name = f"lightning_stable_opt_{id(self)}"
        self._tree, self._base, self._origin = tree, base, origin
        self._leaves: list[tuple[object, KeyPath]] = []
        # What lies below these came out of OmegaConf, so a `${` there was escaped and is text.
        self._expanded: set[KeyPath] = set()
        self._chain = self._spent = 0

    def resolve(self, path: KeyPath) -> Value:
        """The plain value at `base + path`. Messages give `path`, which is what the user passed us."""
        try:
            return copy_tree(value_at(self._tree, self._base + path), self._origin, self._plain, path)
        finally:
            OmegaConf.clear_resolver(self._name)

    def _plain(self, value: object, path: KeyPath) -> object:
        is_text = any(path[:length] in self._expanded for length in range(len(path)))
        try:
            if isinstance(value, str) and "${" in value and not is_text:
                self._expanded.add(path)
                value = self._evaluate(value, self._base + path)
            if isinstance(value, Container):
                self._expanded.add(path)
                value = _children(value)
        except Exception as error:  # A user's resolver may raise anything.
            cause = first_line(error).split("resolving interpolation: ")[-1]
            advice = _REGISTER if isinstance(error, UnsupportedInterpolationType) else ""
            raise self._origin.error(path, f"cannot resolve the interpolation: {cause}.{advice}") from None
        value = undo_partial(value)
        # Only built-in types may pass: they go into checkpoints, which load with `weights_only`.
        if isinstance(value, Mapping | list | tuple):
            return value
        if (value := built_in(value)) is None or type(value) in (bool, int, float, str):
            return value
        raise self._origin.error(path, f"expected a number, text, list or mapping, not {shown(value)}.")

    @functools.cached_property
    def _skeleton(self) -> Container:
        # OmegaConf 2.4 moved the function to the name that means the legacy one in 2.3.
        old = omegaconf_version.startswith("2.3.")
        register = OmegaConf.register_new_resolver if old else OmegaConf.register_resolver
        register(self._name, lambda index: self._evaluate(*self._leaves[index]))
        return OmegaConf.create(copy_tree(self._tree, self._origin, self._as_call))

    def _as_call(self, value: object, path: KeyPath) -> object:
        # Short text is paid for by the cost of the interpolation that reaches it.
        is_short_text = type(value) is str and len(value) <= 80 and "${" not in value
        if value is None or type(value) in (dict, list, bool, int, float) or is_short_text:
            return value
        self._leaves.append((value, path))
        return f"${{{self._name}:{len(self._leaves) - 1}}}"

    def _evaluate(self, value: object, path: KeyPath) -> object:
        if isinstance(value, str) and "${" in value:
            self._limit(len(value), _MAX_LENGTH, "characters in one interpolated value")
            self._limit(self._chain + 1, _MAX_CHAIN, "interpolations in a chain")
            self._spent += _COST_OF_ONE * value.count("${")
            self._referred_to.update(re.findall(r"([\w-]+)\]?\s*[},]", value))
            # The text goes to its own place for a moment, so that `${.sibling}` finds its target.
            parent, text = value_at(self._skeleton, path[:-1]), value
            parent[path[-1]] = text
            self._chain += 1
            try:
                value = parent[path[-1]]
            finally:
                self._chain -= 1
                parent[path[-1]] = self._as_call(text, path)
        self._spent += len(value) if isinstance(value, str) else 0
        self._limit(self._spent, _BUDGET, f"characters of expanded text, at {_COST_OF_ONE} for each ${{...}}")
        return value

    def _limit(self, amount: int, limit: int, what: str) -> None:
        if amount > limit:
            raise InterpolationResolutionError(f"past the limit of {limit:,} {what}")


def built_in(value: object) -> object:
    """The built-in value that an enum, a NumPy scalar, a dtype or a path stands for."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _children(node: Any) -> object:
    keys = list(node) if isinstance(node, DictConfig) else range(len(node))
    items = {key: MISSING if OmegaConf.is_missing(node, key) else node[key] for key in keys}
    return items if isinstance(node, DictConfig) else list(items.values())
