"""What the ModelParallelStrategy tests run on every rank, and in one process for reference."""

import gc
import itertools
import math
import os
import sys
import warnings

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, register_gradient_release
from tests.plugin.harness import L1, L2, QUIET
from tests.support import OPTIMIZERS, TORCH_OPTIMIZERS, peek

ROWS = 12  # of the whole batch, which divides among 1, 2, 3 or 4 ranks
# On a CPU, torch 2.7 cannot run HSDP, and adds up the gradients that FSDP2 asks it to average.
OLD_TORCH = torch.__version__ < "2.13"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 8), nn.Linear(8, 7)

    def forward(self, x):
        return self.down(self.up(self.norm(x)).tanh())


class Net(pl.LightningModule):
    """7 rows make uneven shards, and the head's single row leaves some empty."""

    def __init__(self, optimizer, layout=None, poison=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(Block(), Block(), Block(), nn.Linear(7, 1))
        self.optimizer_name, self.layout, self.poison = optimizer, layout, poison
        self.share = (0, 1)

    def configure_model(self):
        if self.layout is None:
            return
        mesh = self.device_mesh
        data = mesh["data_parallel"]
        self.share = (
            (dist.get_rank(), dist.get_world_size())
            if self.layout == "hsdp"
            else (data.get_local_rank(), data.size())
        )
        if self.layout in ("tensor", "sequence"):
            for block in self.net[:3]:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                if self.layout == "sequence":
                    block.norm.register_forward_pre_hook(
                        lambda _, x: DTensor.from_local(x[0], mesh["tensor_parallel"], [Replicate()])
                    )
                    plan |= {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1))}
                parallelize_module(block, mesh["tensor_parallel"], plan)
        if data.size() > 1:
            for module in [self.net] if self.layout == "root" else [*self.net[:3], self.net]:
                fully_shard(module, mesh=mesh if self.layout == "hsdp" else data)

    def training_step(self, batch, batch_idx):
        generator = torch.Generator().manual_seed(4 * self.current_epoch + batch_idx)
        x, y = torch.randn(ROWS, 4, 8, generator=generator).chunk(self.share[1])[self.share[0]].split(7, -1)
        if self.poison and self.global_step == 2 and self.global_rank == self.trainer.world_size - 1:
            hook = self.net[0].norm.register_forward_hook(self.poison_gradient)
            loss = (self.net(x) - y).square().mean()
            hook.remove()
            return loss
        return (self.net(x.to(self.dtype)) - y).float().square().mean()

    @staticmethod
    def poison_gradient(module, inputs, output):
        """Only the first of the weight's elements gets NaN, so only one rank's shard does."""
        mask = torch.tensor([math.nan, 1, 1, 1, 1, 1, 1])
        output.register_hook(lambda grad: grad * mask)

    def configure_optimizers(self):
        options = {"trust_clip": True} if self.optimizer_name == "lars" else {"eps": 1e-4}
        named = list(self.named_parameters())
        groups = [{"params": [p for name, p in named if name.endswith(end)]} for end in ("weight", "bias")]
        optimizer = (OPTIMIZERS | TORCH_OPTIMIZERS)[self.optimizer_name](groups, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Record(pl.Callback):
    def on_train_start(self, trainer, module):
        self.step, self.result = trainer.global_step, {"norms": [], "freed": []}

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            keys = (L1, L2, "gradient_norms/rms_max", "gradient_norms/trust_ratio_max")
            self.result["norms"].append([float(trainer.callback_metrics.get(key, 0)) for key in keys])
            self.result["freed"].append(all(peek(param) is None for param in module.parameters()))

    def on_train_end(self, trainer, module):
        self.result["skipped"] = getattr(trainer.optimizers[0], "skipped_tensors", 0)
        self.result["weights"] = whole_weights(module)


def whole_weights(module):
    return {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in module.state_dict().items()}


def train(
    optimizer, layout=None, release=False, *, mesh=None, poison=False, save=None, resume=None, **options
):
    record = Record()
    callbacks = [
        GradientRelease(exact=release != "one pass", compress=False) if release else GradNormMonitor(),
        record,
    ]
    options = QUIET | {"max_epochs": 2, "use_distributed_sampler": False, "devices": 1} | options
    if layout is not None:
        ranks = options["devices"] = int(os.environ["WORLD_SIZE"])
        sharded = "full" not in (save or "")
        options["strategy"] = ModelParallelStrategy(*mesh or (ranks, 1), save_distributed_checkpoint=sharded)
    if save:
        callbacks.append(ModelCheckpoint(save, "{epoch}", save_top_k=-1))
        options["enable_checkpointing"] = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pl.Trainer(callbacks=callbacks, **options).fit(
            Net(optimizer, layout, poison), DataLoader(range(4)), ckpt_path=resume
        )
    return record.result | {"warned": "\n".join(str(each.message) for each in caught)}


EXTRAS = {
    "accumulation": {"accumulate_grad_batches": 2},
    "clip by value": {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    "clip by norm": {"gradient_clip_val": 0.1},
    "non-finite": {"poison": True},
}


def sharded_net(mesh=None):
    net = Net("lars").net
    for module in [*net[:3], net]:
        fully_shard(module, mesh=mesh)
    return net


def collectives_in_a_step(mesh):
    net = Net("lars").net
    for block in net[:3]:
        parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(net, mesh=mesh["data"])
    optimizer = OPTIMIZERS["lars"]([{"params": [param]} for param in net.parameters()])
    net(torch.ones(2, 7)).sum().backward()
    with torch.profiler.profile() as profile:
        optimizer.step()
        assert optimizer.grad_norms["l2_norm"] > 0
    return sum(event.name.startswith("gloo:") for event in profile.events())


def plain_hooks():
    results = []
    for release in (True, False):
        net = sharded_net()
        optimizer = OPTIMIZERS["stableadamw"](net.parameters())
        if release:
            register_gradient_release(net, optimizer)
        for _ in range(3):
            net(torch.full((2, 7), 1.0).cumsum(1) + dist.get_rank()).sum().backward()
            freed = all(param.grad is None for param in net.parameters())
            optimizer.step()
            optimizer.zero_grad()
        results.append((freed, whole_weights(net), optimizer.grad_norms))
    return results


ONE_PASS = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}


def train_with_a_scaler(layout, release):
    """One rank's gradient overflows once. Lightning takes 16-mixed with this strategy only as a plugin."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**8)
    result = train(
        "stableadamw", layout, release, poison=True, plugins=MixedPrecision("16-mixed", "cpu", scaler)
    )
    scales = [scaler.get_scale()] * int(os.environ["WORLD_SIZE"] if layout else 1)
    if layout:
        dist.all_gather_object(scales, scaler.get_scale())
    return result | {"scales": scales}


def three_ranks():
    results = {}
    for optimizer in OPTIMIZERS:
        for release in (False, True):
            results[optimizer, "fsdp", release] = train(optimizer, "fsdp", release)
        for name, options in EXTRAS.items():
            results[optimizer, name, True] = train(optimizer, "fsdp", True, **options)
        results[optimizer, "root", True] = train(optimizer, "root", True)
        for form in ("sharded", "full"):
            train(optimizer, "fsdp", True, save=f"{optimizer}_{form}")
            resume = f"{optimizer}_{form}/epoch=0.ckpt"
            results[optimizer, "resumed", form] = train(optimizer, "fsdp", True, resume=resume)
        results[optimizer, "one pass"] = train(
            optimizer, "fsdp", "one pass", save=f"{optimizer}_one", **ONE_PASS
        )
        resume = f"{optimizer}_one/epoch=0.ckpt"
        results[optimizer, "one pass, resumed"] = train(
            optimizer, "fsdp", "one pass", resume=resume, **ONE_PASS
        )
    for optimizer, release in itertools.product(("AdamW, fused", "RMSprop"), (False, True)):
        results[optimizer, "fsdp", release] = train(optimizer, "fsdp", release)
    for release in (True, "one pass"):
        results["scaler", release] = train_with_a_scaler("fsdp", release)
    results["plain hooks"] = plain_hooks()
    return results


def four_ranks():
    results = {}
    for optimizer in OPTIMIZERS:
        for release in (False, True):
            for layout in ("tensor", "sequence") if OLD_TORCH else ("hsdp", "tensor", "sequence"):
                results[optimizer, layout, release] = train(optimizer, layout, release, mesh=(2, 2))
        results[optimizer, "sequence alone", True] = train(optimizer, "sequence", True, mesh=(1, 4))
        for form in ("sharded", "full"):
            resume = f"{optimizer}_{form}/epoch=0.ckpt"
            results[optimizer, "resumed", form] = train(optimizer, "fsdp", True, resume=resume)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    results["collectives"] = collectives_in_a_step(mesh)
    return results


def reduce_scatter_with_average(output, input, op, group, async_op=False, real=dist.reduce_scatter_tensor):
    real(output, input, dist.ReduceOp.SUM, group)
    if op == dist.ReduceOp.AVG:
        output /= group.size()


if __name__ == "__main__":
    gc.freeze()  # or each full collection would search all of torch and Lightning
    if OLD_TORCH:
        dist.reduce_scatter_tensor = reduce_scatter_with_average
    found = globals()[sys.argv[1]]()
    if dist.get_rank() == 0:
        torch.save(found, f"{sys.argv[1]}.pt")
    dist.barrier()
    dist.destroy_process_group()
