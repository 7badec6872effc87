"""Watching every operator of one backward, for what a walk over the graph cannot see."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from lightning_stable_opt import torch_private
from lightning_stable_opt.backward import graph
from lightning_stable_opt.backward.aliasing import Extents

# Under any observer torch takes these derivatives by another formula, which rounds otherwise.
_CHANGED_BY_WATCHING = ("ProdBackward", "CumprodBackward", "LinalgDetBackward", "LinalgSlogdetBackward")


class Watch:
    """Notes each weight that is used once its gradient is complete, when release would have stepped it."""

    def __init__(self, weights: Extents, unreached: Iterable[Tensor]) -> None:
        """Under DDP another rank's gradient can step the `unreached` parameters at any time."""
        self.used: dict[int, Tensor] = {}
        self.repeated: list[Tensor] = []  # whose gradient came in several parts, or with a graph of its own
        self.generators: dict[torch.Generator, Tensor] = {}  # each with its state before backward used it
        self._weights = weights
        self._unreached = set(map(id, unreached))
        self._complete: set[int] = set()

    def note_complete(self, param: Tensor) -> None:
        if id(param) in self._complete or (param.grad is not None and param.grad.requires_grad):
            self.repeated.append(param)
        self._complete.add(id(param))

    def observer(self) -> torch_private.OperatorObserver:
        return torch_private.OperatorObserver(self._observe)

    @contextmanager
    def around_backward(self, loss: Tensor) -> Iterator[None]:
        with keeping_formulas(loss), self.observer():
            yield

    def _observe(self, arguments: list[object]) -> None:
        for each in arguments:
            if isinstance(each, torch.Generator) and each not in self.generators:
                self.generators[each] = each.get_state()
            for weight in self._weights.touched_by(each):
                if id(weight) in self._complete or id(weight) in self._unreached:
                    self.used[id(weight)] = weight


@contextmanager
def keeping_formulas(loss: Tensor) -> Iterator[None]:
    """Pause all observers in the nodes whose results they would change."""
    pause = ExitStack()
    with ExitStack() as stack:
        for node in graph.nodes_of(loss):
            if node.name().startswith(_CHANGED_BY_WATCHING):
                stack.enter_context(node.register_prehook(lambda _: _enter(pause)))
                stack.enter_context(node.register_hook(lambda *_: pause.close()))
        yield


def _enter(pause: ExitStack) -> None:
    pause.enter_context(torch_private.unobserved())
