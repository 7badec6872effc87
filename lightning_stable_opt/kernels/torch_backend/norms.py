"""Σ|g| and Σg² on a CPU, for a run that needs Numba for nothing else. Importing that takes 85 MiB."""

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import ABS, SQUARES, Batch, blank_stats
from lightning_stable_opt.kernels.torch_backend import TorchBackend

# Blocks of Numba's size are summed in float32 and then added in float64, so the same sums overflow. torch
# gives each block to one thread, so the thread count changes no bit.
_BLOCK, _PIECE = 4096, 2**18


class NormsBackend(TorchBackend):
    """It fills no other column of `stats`."""

    def measure(self, batch: Batch) -> Tensor:
        if not self.kind.flat:
            return super().measure(batch)
        count, dtype = len(batch.seeds), torch.promote_types(self.kind.weight_dtype, torch.float32)
        stats, unscale = blank_stats(count), batch.clipping.unscale if batch.clipping else 1
        for row, grad in zip(stats.numpy(), batch.tensors[count:], strict=True):
            grad, start, length, offset = grad.detach(), 0, grad.numel(), grad.storage_offset()
            while width := min(length - start, _BLOCK):
                height = min(length - start, _PIECE) // width
                blocks = grad.as_strided((height, width), (width, 1), offset + start).abs().to(dtype)
                if unscale != 1:
                    blocks *= unscale
                row[ABS] += sum(blocks.sum(1).tolist())
                row[SQUARES] += sum(blocks.square_().sum(1).tolist())
                start += height * width
        return stats
