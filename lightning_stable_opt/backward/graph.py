"""What a loss's graph tells of the backward to come. Walking it costs about a microsecond a node."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from lightning_stable_opt.backward.aliasing import Extents
from lightning_stable_opt.backward.collectors import gradient_bytes
from lightning_stable_opt.backward.tied import TableSum, is_table
from lightning_stable_opt.torch_private import LEAF_NODE, creation_number, saved_tensors, unobserved

_leaf = attrgetter("variable")
# Under any observer torch takes these derivatives by another formula, which rounds otherwise.
_CHANGED_BY_WATCHING = ("ProdBackward", "CumprodBackward", "LinalgDetBackward", "LinalgSlogdetBackward")


class Survey(NamedTuple):
    arrivals: list[Tensor]  # the leaves that backward will reach, in the order their gradients complete
    read_late: set[int]  # ids of the parameters whose values backward reads after that, or without reaching
    opaque: Counter[str]  # nodes that may read a weight unseen, by kind
    has_functions: bool  # whether any node is a custom Function, which may well run a collective
    reentrant: bool  # a checkpoint runs a backward of its own, over parameters that the graph hides
    compiled: bool
    burst_bytes: int  # the most gradient bytes that one compiled region hands over at once
    uses: list[Tensor]  # a leaf for each contribution to a gradient, in their order
    tables: dict[int, TableSum]  # by the weight's id

    def peak_bytes(self, counted: Container[int], keeps: bool) -> int:
        """Of the gradients that backward makes for these ids, which it `keeps` or frees once complete."""
        last = {id(leaf): place for place, leaf in enumerate(self.uses)}
        alive, peak, begun = 0, 0, set()
        for place, leaf in enumerate(self.uses):
            size = gradient_bytes(leaf) if (key := id(leaf)) in counted else 0
            if key in begun:  # autograd may hold the sum so far, this contribution and their sum
                peak = max(peak, alive + size * (self.tables[key].copies if key in self.tables else 2))
            else:
                begun.add(key)
                peak = max(peak, alive := alive + size)
            if place == last[key] and not keeps:
                alive -= size
        return peak


@lru_cache(maxsize=1024)
def _describe(kind: type) -> tuple[str, bool, bool]:
    """A node's name, whether it is a custom Function, and whether it keeps tensors that Python cannot see."""
    name, is_function = kind.__name__, issubclass(kind, BackwardCFunction)
    is_opaque = is_function or name in ("CopySlices", "CppFunction") or name.startswith("Foreach")
    return name, is_function, is_opaque


def survey(loss: Tensor | None, weights: Extents, hooks: ExitStack | None = None) -> Survey:
    """Tied embeddings get a `TableSum` for as long as `hooks` is open."""
    # Autograd runs nodes from the last created to the first, so a leaf is done after its earliest user.
    users: dict[Node, list[Node]] = defaultdict(list)  # by the leaf's own node
    last_read: dict[int, int] = {}  # by the weight's id
    opaque: Counter[str] = Counter()
    has_functions, reentrant, bursts = False, False, []
    pending: list[Node] = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        node, has_constants = pending.pop(), False
        for child, _ in node.next_functions:
            if child is None:
                has_constants = True
            elif type(child) is LEAF_NODE:
                users[child].append(node)
            elif child not in seen:
                seen.add(child)
                pending.append(child)
        name, is_function, is_opaque = _describe(type(node))
        if is_opaque:
            opaque[name] += 1
        if has_constants or is_function:
            # An input that autograd does not follow may be a weight, through `detach()` or `.data`.
            saved, number = list(saved_tensors(node)), creation_number(node)
            for weight in (id(weight) for tensor in saved for weight in weights.touched_by(tensor)):
                last_read[weight] = min(number, last_read.get(weight, number))
            opaque[name] += any(each is None for each in saved)
        if name == "CompiledFunctionBackward":
            leaves = (_leaf(child) for child, _ in node.next_functions if type(child) is LEAF_NODE)
            bursts.append(sum(leaf.nbytes for leaf in leaves))
        elif is_function:
            has_functions = True
            reentrant |= "Checkpoint" in name  # torch's, and other libraries' copies of it
    numbered = [(creation_number(node), _leaf(leaf)) for leaf, nodes in users.items() for node in nodes]
    numbered.sort(key=itemgetter(0), reverse=True)
    complete = {id(leaf): number for number, leaf in numbered}
    late = {weight for weight, number in last_read.items() if number < complete.get(weight, number + 1)}
    arrivals = sorted(map(_leaf, users), key=lambda leaf: complete[id(leaf)], reverse=True)
    tied = [leaf for leaf, nodes in users.items() if len(nodes) > 1 and is_table(_leaf(leaf), nodes)]
    tables = {}
    # Autograd has a thread for each device, and another one might be adding to the sum.
    if hooks is not None and tied and len({leaf.device for leaf in arrivals}) == 1:
        tables = {id(_leaf(leaf)): TableSum(leaf, users[leaf], hooks) for leaf in tied}
    uses, burst = [leaf for _, leaf in numbered], max(bursts, default=0)
    return Survey(arrivals, late, opaque, has_functions, reentrant, bool(bursts), burst, uses, tables)


def nodes_of(loss: Tensor, without: Container[tuple[Node | None, int]] = ()) -> set[Node]:
    """The walk stops at the edges in `without`."""
    seen: set[Node] = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (edge[0] for edge in node.next_functions if edge not in without)
    return seen


@contextmanager
def keeping_formulas(loss: Tensor) -> Iterator[None]:
    """Pause all observers in the nodes whose results they would change."""

    def begin(_: object) -> None:
        pause.enter_context(unobserved())

    pause = ExitStack()
    with ExitStack() as hooks:
        for node in nodes_of(loss):
            if node.name().startswith(_CHANGED_BY_WATCHING):
                hooks.enter_context(node.register_prehook(begin))
                hooks.enter_context(node.register_hook(lambda *_: pause.close()))
        yield
