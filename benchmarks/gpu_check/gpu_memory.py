"""A fit's memory on a GPU, by torch's count and by the driver's."""

import gc

import lightning as L
import torch


class GpuMemory(L.Callback):
    """Only the driver sees what NCCL, cuBLAS and loaded kernels take. It also counts other processes."""

    COLUMNS = ("Peak by torch's count, MiB", "Least free by the driver's, MiB", "Taken outside torch, MiB")

    def __init__(self):
        self.figures = None  # in bytes, for each column; None on other devices

    def on_train_start(self, trainer, module):
        if module.device.type == "cuda":
            gc.collect()  # the last fit's Trainer and model refer to each other
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(module.device)

    def on_train_end(self, trainer, module):
        if module.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(module.device)
            outside = total - free - torch.cuda.memory_reserved(module.device)
            least_free = total - outside - torch.cuda.max_memory_reserved(module.device)
            self.figures = torch.cuda.max_memory_allocated(module.device), least_free, outside

    def beside(self, ordinary):
        """A cell for each column: the ordinary run's figure, then this one's."""
        if self.figures is None:
            return ["not a GPU"] * len(self.COLUMNS)
        pairs = zip(ordinary.figures, self.figures, strict=True)
        return [f"{theirs / 2**20:.0f} → {own / 2**20:.0f}" for theirs, own in pairs]
