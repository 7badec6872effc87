"""What the tests of sharded 8-bit state run on every rank, and in one process for reference."""

import os
import sys

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease
from lightning_stable_opt.torch_private import local_shard
from tests.distributed import sharded_jobs
from tests.plugin.harness import QUIET
from tests.support import OPTIMIZERS


class Net(pl.LightningModule):
    """`up` and `down` have uneven shards, `wide` has short rows, and `head` leaves shards empty."""

    def __init__(self, optimizer="stableadamw", layout=None, state_dtype="int8"):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.narrow = nn.Linear(70, 302), nn.Linear(302, 131), nn.Linear(131, 2)
        self.wide, self.head = nn.Linear(2, 4100), nn.Linear(4100, 1)
        self.optimizer_name, self.layout, self.state_dtype = optimizer, layout, state_dtype

    def configure_model(self):
        if self.layout in ("tensor", "both"):
            plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)
        if self.layout in ("fsdp", "both"):
            for layer in self.children():
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        x = torch.randn(32, 70, generator=torch.Generator().manual_seed(self.global_step))
        hidden = self.narrow(self.down(self.up(x).tanh()).tanh())
        return (self.head(self.wide(hidden).tanh()) - x[:, :1]).square().mean()

    def configure_optimizers(self):
        groups = [{"params": [p for p in self.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
        lr = 1e-4 if self.optimizer_name == "stableadamw" else 0.01
        return OPTIMIZERS[self.optimizer_name](groups, lr=lr, state_dtype=self.state_dtype)


def train(layout=None, save=None, resume=None, **options):
    callbacks, placement = [GradientRelease()], {"devices": 1}
    if layout is not None:
        ranks = int(os.environ["WORLD_SIZE"])
        mesh = {"fsdp": (ranks, 1), "tensor": (1, ranks), "both": (2, ranks // 2)}[layout]
        strategy = ModelParallelStrategy(*mesh, save_distributed_checkpoint="full" not in (save or ""))
        placement = {"devices": ranks, "strategy": strategy}
    if save:
        callbacks.append(ModelCheckpoint(save, "{epoch}", save_top_k=-1))
    settings = QUIET | placement | {"enable_checkpointing": bool(save), "use_distributed_sampler": False}
    trainer, net = pl.Trainer(callbacks=callbacks, max_epochs=2, **settings), Net(layout=layout, **options)
    trainer.fit(net, DataLoader(range(2)), ckpt_path=resume and f"{resume}/epoch=0.ckpt")
    state, sizes = trainer.optimizers[0].state, {}
    for name, param in net.named_parameters():
        held = sum(local_shard(each).nbytes for each in state[param].values() if torch.is_tensor(each))
        sizes[name] = held / max(local_shard(param).numel(), 1)
    return {"weights": sharded_jobs.whole_weights(net), "bytes": sizes}


def four_ranks():
    """Each mesh resumes its own checkpoint, and one that was cut otherwise."""
    results = {"lars": train("fsdp", optimizer="lars")}
    for layout, form in (("fsdp", "sharded"), ("tensor", "sharded"), ("both", "full")):
        results[layout] = train(layout, save=f"{layout}_{form}")
        results[layout, "resumed"] = train(layout, resume=f"{layout}_{form}", state_dtype=None)
    for layout, saved in (("both", "fsdp_sharded"), ("fsdp", "tensor_sharded"), ("tensor", "single")):
        results[layout, saved] = train(layout, resume=saved)
    return results


def three_ranks():
    return {
        (layout, saved): train(layout, resume=saved)
        for layout in ("fsdp", "tensor")
        for saved in ("fsdp_sharded", "tensor_sharded", "both_full")
    }


if __name__ == "__main__":
    if sharded_jobs.OLD_TORCH:
        dist.reduce_scatter_tensor = sharded_jobs.reduce_scatter_with_average
    found = globals()[sys.argv[1]]()
    if dist.get_rank() == 0:
        torch.save(found, f"{sys.argv[1]}.pt")
    dist.barrier()
    dist.destroy_process_group()
