"""The model's layers: their names, their order, and the order in which backward reaches them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_stable_opt.backward.graph import nodes_of
from lightning_stable_opt.optim.parameters import plain_name
from lightning_stable_opt.torch_private import creation_number

_LONGEST = 150  # MLflow allows a whole key 250 characters
_MOST_LAYOUTS = 16


def layer_of(parameter: str, depth: int | None = None) -> str:
    *modules, leaf = parameter.split(".")
    return ".".join(modules[:depth]) or leaf


class Layout(NamedTuple):
    """For each tensor of a report, its name and the number of its layer."""

    names: list[str]
    layers: np.ndarray


class Layers:
    """A layer is a module with parameters of its own. They are numbered as they are met, after `known`."""

    def __init__(self, model: torch.nn.Module, known: Iterable[str] = ()) -> None:
        self.numbers = {layer: number for number, layer in enumerate(known)}
        self._model = model
        self._names: dict[int, str] = {}
        self._places: dict[str, int] = {}  # of the parameters, in the model
        self._used_at: dict[str, int] = {}  # and in the forward, where a graph has shown it
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._labels: dict[str, str] = {}

    def _read_names(self) -> None:
        named = {id(param): plain_name(name) for name, param in self._model.named_parameters()}
        self._names |= named  # what is known stays: during a step, FSDP2 shows other tensors
        self._places = {name: place for place, name in enumerate(named.values())}

    def name(self, param: Tensor) -> str:
        if id(param) not in self._names:
            self._read_names()
        return self._names.setdefault(id(param), "unnamed")

    def layout(self, params: list[Tensor]) -> Layout:
        if (key := tuple(map(id, params))) not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            names = list(map(self.name, params))
            layers = [self.numbers.setdefault(layer_of(name), len(self.numbers)) for name in names]
            self._layouts[key] = Layout(names, np.array(layers, dtype=np.intp))
        return self._layouts[key]

    def norms(self, layout: Layout, squares: np.ndarray) -> np.ndarray:
        """Each layer's L2 norm, from each tensor's sum of squares."""
        return np.sqrt(np.bincount(layout.layers, squares, len(self.numbers)))

    def learn_order(self, loss: Tensor) -> None:
        """Autograd runs nodes from the last created to the first, so a parameter's first use comes last."""
        self._read_names()
        used_at: dict[str, int] = {}
        for node in nodes_of(loss):
            for child, _ in node.next_functions:
                if name := self._names.get(id(getattr(child, "variable", None))):
                    used_at[name] = min(number := creation_number(node), used_at.get(name, number))
        self._used_at |= used_at

    def first_in_backward(self, names: Iterable[str]) -> str:
        """A parameter that no graph showed, as under FSDP2, is taken to follow the one before it."""
        order, used_at = {}, -1
        for name, place in self._places.items():
            used_at = self._used_at.get(name, used_at)
            order[name] = used_at, place
        return max(names, key=lambda name: order.get(name, (-2, 0)))

    def labels(self, depth: int | None) -> dict[str, str]:
        """The label that each layer is logged under, in the model's order."""
        self._read_names()
        return {layer_of(name): self.label(layer_of(name, depth)) for name in self._places}

    def label(self, layer: str) -> str:
        """A name that every logger accepts, and that no other layer has."""
        if layer not in self._labels:
            label = plain = re.sub(r"[^A-Za-z0-9_.-]", "_", layer)[-_LONGEST:]
            copies = 1
            while label in self._labels.values():
                copies += 1
                label = f"{plain}_{copies}"
            self._labels[layer] = label
        return self._labels[layer]
