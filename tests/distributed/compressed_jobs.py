"""What the tests of compressed gradients run on each of two ranks."""

import warnings
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from lightning_stable_opt import GradientRelease, GradNormMonitor, MemoryReport, SkipSpikes
from lightning_stable_opt.backward import ddp
from tests.distributed import sharded_jobs
from tests.plugin.harness import L2, QUIET
from tests.plugin.test_exactness import scaled
from tests.support import OPTIMIZERS


class Net(pl.LightningModule):
    def __init__(self, quirk=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(65, 65) for _ in range(8))  # with uneven shards
        self.quirk, self.automatic_optimization = quirk, quirk != "manual"
        self.norms = []

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for layer in self.layers:
                fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def loss(self, number):
        seed = 100 * self.current_epoch + 2 * number + self.global_rank
        x = target = torch.randn(8, 65, generator=torch.Generator().manual_seed(seed))
        for place, layer in enumerate(self.layers):
            if self.quirk == "unused" and place == 3 and (self.global_rank or number % 2):
                continue  # one rank never uses it, and the other not in a step's last micro-batch
            reentrant = self.quirk == "reentrant" and place
            x = x + (checkpoint(layer, x, use_reentrant=True) if reentrant else layer(x)).tanh()
        bad = self.quirk == "a bad batch" and (self.global_rank, number) == (1, 3)
        return (x + target).float().square().mean() * (torch.nan if bad else 1)

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.loss(batch_idx)
        (optimizer := self.optimizers()).zero_grad()
        with self.trainer.strategy.block_backward_sync():
            self.manual_backward(self.loss(batch_idx + 20))
        self.manual_backward(self.loss(batch_idx))
        self.clip_gradients(optimizer, 0.5, "norm")
        return optimizer.step()

    def on_before_optimizer_step(self, optimizer):
        if self.quirk == "a hook on one rank" and self.global_rank == 0:
            assert self.layers[2].weight.grad is not None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 2:
            self.norms.append(float(self.trainer.callback_metrics[L2]))

    def configure_optimizers(self):
        if self.quirk in ("lars", "a hook on one rank"):
            return OPTIMIZERS["lars"](self.parameters())
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def train(strategy, quirk, compresses, save=None, resume=None, report=None):
    release = GradientRelease(exact=False)
    callbacks = [release if compresses else GradNormMonitor(), *[SkipSpikes()] * (quirk == "a bad batch")]
    callbacks += [ModelCheckpoint(save, "{epoch}", save_top_k=-1)] if save else []
    callbacks += [report] if report else []
    options = {} if quirk == "manual" else {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    options |= scaled() if quirk == "16-mixed" else {}
    options |= {"strategy": ModelParallelStrategy(2, 1) if strategy == "fsdp" else strategy, "devices": 2}
    options |= {"enable_checkpointing": bool(save), "use_distributed_sampler": False}
    trainer, net = pl.Trainer(callbacks=callbacks, max_epochs=2, **QUIET | options), Net(quirk)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        trainer.fit(net, range(6), ckpt_path=resume and f"{resume}/epoch=0.ckpt")
    tensors = (call.args[0] for call in all_reduce.call_args_list)
    return {
        "weights": sharded_jobs.whole_weights(net),
        "norms": net.norms,
        "mode": release.status.mode,
        "peak_share": release.status.peak_gradient_bytes / max(release.status.gradient_bytes, 1),
        "elements_sent": sum(each.numel() for each in tensors if each.dtype is torch.float32),
    }


CASES = [
    *(("ddp", quirk) for quirk in (None, "lars", "reentrant", "manual", "16-mixed", "a bad batch")),
    ("ddp_find_unused_parameters_true", "unused"),
    *(("fsdp", quirk) for quirk in (None, "lars", "a bad batch", "a hook on one rank")),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ddp.BUCKET_BYTES = 20_000  # one layer
    if sharded_jobs.OLD_TORCH:
        dist.reduce_scatter_tensor = sharded_jobs.reduce_scatter_with_average
    found = {(*case, compresses): train(*case, compresses) for case in CASES for compresses in (True, False)}
    for name in "ddp", "fsdp":
        train(name, "lars", True, save=name)
        for compresses in True, False:
            run = train(name, "lars", compresses, report=(report := MemoryReport()))
            found[name, "reported", compresses] = run | report.result._asdict() | {"trained": run["weights"]}
        found[name, "resumed"] = train(name, "lars", True, resume=name)
    torch.save(found, f"rank_{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
