"""Using a tensor on another stream than the one that made it.

Autograd runs each hook on the stream of that parameter's forward, and FSDP2 on a stream of its own. So a
gradient that is held for a later hook may be used on any stream.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_stable_opt.torch_private import local_shard


def current(tensor: Tensor) -> torch.Stream | None:
    """The current stream of the tensor's device, or None where there is only one."""
    return torch.accelerator.current_stream(tensor.get_device()) if tensor.is_cuda or tensor.is_xpu else None


def take_over(made: Iterable[tuple[Tensor, torch.Stream | None]]) -> None:
    """Make tensors safe to use, and then to free, on the current streams. The host does not wait."""
    latest = here = None
    for tensor, stream in made:
        if stream is None:
            continue
        if latest is None or stream != latest:
            latest, here = stream, current(tensor)
            if here is not None and here != stream:
                here.wait_stream(stream)
        if here is not None and here != stream:
            # Or the allocator would hand the memory out again while this stream still reads it.
            local_shard(tensor).record_stream(here)
