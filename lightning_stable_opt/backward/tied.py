"""Summing the gradient of a tied embedding in one tensor, with the bits that autograd would give.

Autograd makes a whole table of each lookup's gradient, and a third tensor for its sum with the head's. Here
the first contribution goes to autograd as usual. Later ones are added to it in place, while it waits there.
So hooks, accumulation and DDP get the whole gradient, and need not know.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node
from torch.utils.weak import TensorWeakRef

from lightning_stable_opt import torch_private
from lightning_stable_opt.backward.collectors import current_stream, take_over
from lightning_stable_opt.kernels.layout import is_dense

Gradients = tuple[Tensor | None, ...]
_add_up_rows = torch.ops.aten.embedding_dense_backward


class TableSum:
    """The gradient of a weight that is looked up, and has other uses too."""

    def __init__(self, leaf: Node, users: list[Node], hooks: ExitStack) -> None:
        self.copies = 0  # the most gradients of its size that were alive beside the sum
        # By backward, since one graph may be run twice. None once the sum is left to autograd.
        self._sums: dict[int, Callable[[], Tensor | None] | None] = {}
        self._stream: torch.Stream | None = None
        for node in set(users):
            slots = [slot for slot, (child, _) in enumerate(node.next_functions) if child is leaf]
            handle = hooks.enter_context(node.register_hook(partial(self._after_use, slots)))
            # A hook of the user's on the lookup expects its table.
            if (lookup := torch_private.lookup_of(node)) and len(handle.hooks_dict_ref() or ()) == 1:
                hooks.enter_context(node.register_prehook(partial(self._before_lookup, *lookup)))
            elif isinstance(node, FunctionCtx) and "linear_cross_entropy_batch_chunked" in node.name():
                node.set_materialize_grads(False)  # or it is given a table of zeros, which it ignores
        hooks.enter_context(leaf.register_prehook(self._before_leaf))

    def _before_leaf(self, grads: Gradients) -> None:
        """Autograd has made its stream wait only for the first contribution."""
        take_over((grad, self._stream) for grad in grads if grad is not None)

    def _after_use(self, slots: list[int], grads: Gradients, _: Gradients) -> Gradients:
        passed, backward = list(grads), torch_private.running_backward()
        for slot in slots:
            if (grad := grads[slot]) is None:
                continue
            if backward not in self._sums and _is_plain(grad) and is_dense(grad):
                passed[slot] = own = grad.data  # as a view, it would keep its base as a second user
                self._sums[backward], self._stream = TensorWeakRef(own), current_stream(grad)
            elif (total := self._sum_for(grad)) is not None:
                total.add_(grad)
                passed[slot], self.copies = None, max(self.copies, 1)
            else:
                self._sums[backward], self.copies = None, 2
        return tuple(passed)

    def _before_lookup(self, indices: Tensor, padding: int, scales: bool, grads: Gradients) -> Gradients:
        # The rows take the room of the looked-up ones twice, which must be less than the table's.
        if grads[0] is None or (total := self._sum_for(grads[0])) is None or 2 * indices.numel() > len(total):
            return grads
        # Each token's row is that of its first place in sorted order. `unique` would wait for a GPU.
        tokens = indices.flatten().long()
        places = torch.searchsorted(tokens.sort().values, tokens)
        rows = _add_up_rows(grads[0], places.view(indices.shape), len(tokens), -1, scales)
        rows = rows[places].masked_fill_((tokens == padding)[:, None], 0)
        rows.add_(total[tokens])
        # The table's zeros would have turned -0.0 into 0.0. A repeated token writes the same row each time.
        total.add_(0.0).index_copy_(0, tokens, rows)
        return (None,)

    def _sum_for(self, grad: Tensor) -> Tensor | None:
        """The sum so far, if `grad` may be added to it in place."""
        reference = self._sums.get(torch_private.running_backward())
        total = None if reference is None else reference()
        if total is None or not _is_plain(grad) or torch_private.shares_memory(total):
            return None
        return total if (grad.dtype, current_stream(grad)) == (total.dtype, self._stream) else None


def is_table(weight: Tensor, users: list[Node]) -> bool:
    # A tensor's own hooks run ahead of `_before_leaf`, and so maybe on a stream that has not waited.
    is_safe = current_stream(weight) is None or not torch_private.tensor_hooks(weight)
    return is_safe and any(type(node).__name__ == torch_private.LOOKUP_NODE for node in users)


def _is_plain(grad: Tensor) -> bool:
    """Gradient mode is on in a backward with create_graph=True."""
    return type(grad) is Tensor and grad.layout is torch.strided and not torch.is_grad_enabled()
