"""One backward whose gradients go to a collector as they appear."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_stable_opt.backward.collectors import Collector, attach, gradient_bytes
from lightning_stable_opt.torch_private import gradient_of


@contextmanager
def hooked(params: Sequence[Tensor], receive: Callable[[Tensor], None]) -> Iterator[None]:
    """The hooks exist for this block alone.

    So no other backward can train the model, new and unfrozen parameters need no care, and an error leaves
    nothing behind.
    """
    detach = attach(params, receive)
    try:
        yield
    finally:
        detach()


def collect(
    backward: Callable[[], None],
    params: Sequence[Tensor],
    collector: Collector,
    held: Container[int] = (),
    on_complete: Callable[[Tensor], None] = lambda param: None,
) -> int:
    """Run `backward`, leave no gradient on `params`, and return the peak of live gradient bytes.

    The parameters whose ids are `held` keep their gradients until backward ends.
    """
    sizes = {id(param): gradient_bytes(param) for param in params}
    accumulated = {id(param): sizes[id(param)] for param in params if gradient_of(param) is not None}
    on_params = peak = sum(accumulated.values())

    def receive(param: Tensor) -> None:
        nonlocal on_params, peak
        size = sizes[id(param)]
        on_params += size - accumulated.pop(id(param), 0)
        peak = max(peak, on_params + collector.held_bytes)
        on_complete(param)
        if id(param) not in held:
            on_params -= size
            collector.add(param)

    with hooked(params, receive):
        backward()
    drain(params, collector)
    return peak


def drain(params: Sequence[Tensor], collector: Collector) -> None:
    """Hand over the gradients that no hook announced, such as those of earlier micro-batches."""
    # The list is made first, since a sink may put gradients back.
    for param in [param for param in params if gradient_of(param) is not None]:
        collector.add(param)
    collector.finish()
