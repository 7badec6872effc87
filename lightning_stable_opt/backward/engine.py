"""One backward whose gradients go to a collector as they appear."""

from collections.abc import Callable, Container, Sequence

from torch import Tensor

from lightning_stable_opt.backward import collectors


def collect(
    backward: Callable[[], None],
    params: Sequence[Tensor],
    collector: collectors.Collector,
    held: Container[int],
) -> int:
    """Run `backward`, leave no gradient on `params`, and return the peak of live gradient bytes.

    The hooks exist for this call alone. So no other backward can train the model, new and unfrozen
    parameters need no care, and an error leaves nothing behind. The parameters whose ids are `held`
    keep their gradients until backward ends.
    """
    sizes = {id(param): collectors.gradient_bytes(param) for param in params}
    accumulated = {id(param): sizes[id(param)] for param in params if param.grad is not None}
    on_params = peak = sum(accumulated.values())

    def receive(param: Tensor) -> None:
        nonlocal on_params, peak
        size = sizes[id(param)]
        on_params += size - accumulated.pop(id(param), 0)
        peak = max(peak, on_params + collector.held_bytes)
        if id(param) not in held:
            on_params -= size
            collector.add(param)

    handles = collectors.attach(params, receive)
    try:
        backward()
    finally:
        for handle in handles:
            handle.remove()
    drain(params, collector)
    return peak


def drain(params: Sequence[Tensor], collector: collectors.Collector) -> None:
    """Hand over the gradients that no hook announced, such as those of earlier micro-batches."""
    for param in params:
        if param.grad is not None:
            collector.add(param)
    collector.finish()
