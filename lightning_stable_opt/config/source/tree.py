"""Trees of dicts and lists, and the one walk that copies them within limits."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from omegaconf import Container

from lightning_stable_opt._messages import qualified_name
from lightning_stable_opt.config.errors import KeyPath, Origin

# Real experiment files stay far below both.
_MAX_DEPTH = 32
_MAX_NODES = 20_000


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
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, child in children:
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
