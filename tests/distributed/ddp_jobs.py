"""What the DDP tests run on every rank, and, for reference, in one process on the whole batch."""

import gc
import math
import os
import signal
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, register_gradient_release
from lightning_stable_opt.backward import ddp
from lightning_stable_opt.kernels import selection
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.optim.update import stepper_of
from tests.plugin.harness import L1, L2, QUIET
from tests.support import OPTIMIZERS, TORCH_OPTIMIZERS, peek


class Net(pl.LightningModule):
    """A rank's loss depends on its number, so one process can compute the mean of all ranks' losses."""

    def __init__(self, optimizer, ranks, quirk=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(9, 9) for _ in range(8))
        self.spare = nn.Linear(9, 9) if quirk == "unused" else None
        self.norm = nn.BatchNorm1d(9) if quirk == "batch norm" else nn.Identity()
        if quirk == "int8":  # which small tensors do not get
            self.norm = nn.Sequential(nn.Linear(9, 500), nn.Tanh(), nn.Linear(500, 9))
        if quirk == "mixed dtypes":
            self.layers[1::2].double()
        self.optimizer_name, self.ranks, self.quirk = optimizer, ranks, quirk

    def loss(self, index, rank):
        x, y = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(10 * index + rank)).to(
            self.device
        )
        x = self.norm(x * (1 + rank))
        order = list(range(8))
        if self.quirk == "order":
            order = order[rank:] + order[:rank]
        if self.quirk == "unused":  # one layer by all ranks at times, and one by a single rank
            order = [n for n in order if not (n == 7 and index % 2) and not (n == 3 and rank == index % 3)]
        for number in order:
            layer = self.layers[number]
            x = x.to(layer.weight.dtype)
            if self.quirk == "late read on one rank" and rank == 0 and number in (0, 7):
                x = (
                    x
                    if number
                    else x + nn.functional.linear(self.layers[0](x), self.layers[7].weight.data).tanh()
                )
            elif self.quirk == "a branch and a gather" and number in (4, 5, 6):
                if number == 4:
                    start, x = x, self.all_gather(x, sync_grads=True).mean(0)
                x = x if rank else x + layer(start).tanh()
            elif self.quirk == "reentrant on one rank" and rank == 1 and index == 2 and number == 4:
                x = x + checkpoint(layer, x, use_reentrant=True).tanh()
            else:
                x = x + layer(x).tanh()
        loss = (x - y).float().square().mean()
        if self.quirk == "non-finite" and rank == 1 and index == 2:
            loss = loss + (self.layers[2].bias * math.inf).sum()
        return loss

    def training_step(self, batch, batch_idx):
        index = 6 * self.current_epoch + batch_idx
        if self.trainer.world_size > 1:
            return self.loss(index, self.global_rank)
        return sum(self.loss(index, rank) for rank in range(self.ranks)) / self.ranks

    def on_train_batch_end(self, *_):
        if self.quirk == "by hand":
            with torch.no_grad():
                self.layers[0].bias -= 0.1 * self.layers[0].bias.grad
            self.layers[0].bias.grad = None

    def validation_step(self, batch, batch_idx):
        self.loss(0, self.global_rank)

    def configure_optimizers(self):
        by_hand = self.layers[0].bias if self.quirk == "by hand" else None
        params = [param for param in self.parameters() if param.requires_grad and param is not by_hand]
        options = {"eps": 1e-4} if self.optimizer_name == "stableadamw" else {}
        if self.quirk == "int8" and self.optimizer_name in OPTIMIZERS:
            options["state_dtype"] = torch.int8
        optimizer = (OPTIMIZERS | TORCH_OPTIMIZERS)[self.optimizer_name](params, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class ManualNet(Net):
    """Ahead of the marked backward there may be an unmarked one, and one that is not averaged."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        if batch_idx % 2:
            self.manual_backward(self.loss(20 + batch_idx, self.global_rank))
        if batch_idx % 3:
            with self.trainer.strategy.block_backward_sync():
                self.manual_backward(self.loss(40 + batch_idx, self.global_rank))
        with GradientRelease.releasing(optimizer):
            self.manual_backward(self.loss(batch_idx, self.global_rank))
        optimizer.step()


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[:3])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[:3], optimizer)


class Reader(pl.Callback):
    def on_after_backward(self, trainer, module):
        self.seen = module.layers[0].weight.grad


class Record(pl.Callback):
    """Saves each rank's results to a file, which also works from a spawned process."""

    def __init__(self, path=None):
        self.path, self.norms, self.freed = path, [], []

    def on_train_start(self, trainer, module):
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            self.norms.append([float(trainer.callback_metrics[key]) for key in (L1, L2)])
            self.freed.append(all(peek(p) is None for p in parameters_in(trainer.optimizers[0])))

    def on_train_end(self, trainer, module):
        status = next((each.status for each in trainer.callbacks if isinstance(each, GradientRelease)), None)
        self.result = {
            "weights": module.state_dict(),
            "norms": self.norms,
            "freed": self.freed,
            "peak_share": status and status.peak_gradient_bytes / status.gradient_bytes,
            "wrapped": trainer.model is not module,
            "skipped": getattr(trainer.optimizers[0], "skipped_tensors", 0),
            "state": trainer.optimizers[0].state_dict()["state"],
        }
        if self.path:
            torch.save(self.result, f"{self.path}.{trainer.global_rank}.pt")


def scaler():
    return MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
    )


ONE_PASS = {"gradient_clip_val": 0.5, "release": {"exact": False, "compress": False}}


def unused_allowed():
    return {"strategy": DDPStrategy(find_unused_parameters=True, timeout=timedelta(seconds=60))}


# Each gives the arguments of `train`. A function, because callbacks and strategies have state.
CASES = {
    "plain": dict,
    "accumulation": lambda: {"accumulate_grad_batches": 4},
    "clip by value": lambda: {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
    "clip by norm, twice": lambda: {"gradient_clip_val": 0.5, "release": {"two_pass": True}},
    "unused": lambda: {"quirk": "unused", "strategy": "ddp_find_unused_parameters_true"},
    "unused with accumulation": lambda: {"quirk": "unused", "accumulate_grad_batches": 2},
    "a parameter stepped by hand": lambda: {"quirk": "by hand"},
    "order": lambda: {"quirk": "order"},
    "mixed dtypes": lambda: {"quirk": "mixed dtypes"},
    "unfreezing": lambda: {"callbacks": [Unfreeze()]},
    "non-finite": lambda: {"quirk": "non-finite"},
    "in moments": lambda: {"accumulate_grad_batches": 2, "release": {"optimizer_accumulation": True}},
    "one pass": lambda: {"accumulate_grad_batches": 4, "quirk": "unused", **ONE_PASS},
    "reentrant on one rank": lambda: {"quirk": "reentrant on one rank"},
    "clip by norm": lambda: {"gradient_clip_val": 0.5},
    "comm hook": lambda: {"strategy": DDPStrategy(ddp_comm_hook=allreduce_hook)},
    "a hook on one rank": lambda: {"callbacks": [Reader()] if os.environ.get("RANK") == "1" else []},
}
# One process on the whole batch computes something else here, so plain DDP is the reference.
AGAINST_DDP = {
    "batch norm": lambda: {"quirk": "batch norm"},
    "batch norm with accumulation": lambda: {"quirk": "batch norm", "accumulate_grad_batches": 2},
    "manual": lambda: {"quirk": "manual"},
    "late read on one rank": lambda: {"quirk": "late read on one rank", **unused_allowed()},
    "a branch and a gather": lambda: {"quirk": "a branch and a gather", **unused_allowed()},
    "bfloat16": lambda: {"precision": "bf16-true"},
    "int8": lambda: {"quirk": "int8"},
    "16-mixed, twice": lambda: {"plugins": scaler(), "release": {"two_pass": True}},
}


def train(optimizer, ranks, name=None, *, quirk=None, release=(), callbacks=(), ckpt_path=None, **options):
    """With a `name`, under DDP and saved by that name; without, in this one process."""
    record = Record(name)
    first = (
        GradNormMonitor()
        if release is None
        else GradientRelease(
            harmless_hooks=["Net.on_train_batch_end", "ManualNet.on_train_batch_end"], **dict(release)
        )
    )
    defaults = QUIET | {
        "max_epochs": 2,
        "use_distributed_sampler": False,
        "strategy": "ddp",
        "devices": ranks,
    }
    options = defaults | options | ({} if name else {"strategy": "auto", "devices": 1})
    trainer = pl.Trainer(callbacks=[first, *callbacks, record], **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(
            (ManualNet if quirk == "manual" else Net)(optimizer, ranks, quirk),
            DataLoader(range(6)),
            DataLoader(range(1)),
            ckpt_path=ckpt_path,
        )
    if name and trainer.is_global_zero:
        Path(f"{name}.txt").write_text("\n".join(str(each.message) for each in caught), "utf-8")
    return None if name else record.result


def refusals():
    model = nn.Linear(2, 2)
    late = register_gradient_release(model, OPTIMIZERS["lars"](model.parameters()))
    wrapper = nn.parallel.DistributedDataParallel(model)
    attempts = [
        lambda: wrapper(torch.ones(2)).sum().backward(),
        lambda: register_gradient_release(wrapper, OPTIMIZERS["lars"](model.parameters())),
        lambda: register_gradient_release(model, OPTIMIZERS["lars"](model.parameters())),
    ]
    before, messages = model.weight.clone(), []
    for attempt in attempts:
        try:
            attempt()
        except RuntimeError as error:
            messages.append(str(error))
        late.remove()
    torch.save((messages, torch.equal(before, model.weight)), f"refusals.{dist.get_rank()}.pt")


def numba_fails_on_one_rank():
    """Without the callback, and with dtypes that the ranks have not yet agreed on."""
    failure = mock.patch.object(selection, "_load", side_effect=ImportError("no numba here"))
    with failure if dist.get_rank() == 1 else nullcontext(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Linear(99, 9).bfloat16())
        optimizer = OPTIMIZERS["stableadamw"](model.parameters(), state_dtype=torch.float32, kahan_sum=False)
        for step in range(3):
            model(torch.randn(4, 99).bfloat16() + step * dist.get_rank()).sum().backward()
            optimizer.step()
    said = [str(each.message) for each in caught]
    found = model.state_dict(), stepper_of(optimizer).backend_name(), said
    torch.save(found, f"fallback.{dist.get_rank()}.pt")


def matrix():
    ranks = int(os.environ["WORLD_SIZE"])
    for optimizer in OPTIMIZERS:
        for case, options in (CASES | {"bfloat16": AGAINST_DDP["bfloat16"]}).items():
            train(optimizer, ranks, f"{optimizer}, {case}", **options())
    monitor, logger = GradNormMonitor(per_layer=True), CSVLogger(f"logs_{os.environ['RANK']}", version=0)
    train("lars", ranks, "logged", callbacks=[monitor], logger=logger, log_every_n_steps=4)
    train("stableadamw", ranks, "resumed", ckpt_path="saved.ckpt")  # the job `killed` has left it
    everything = ONE_PASS | {"accumulate_grad_batches": 2, "max_epochs": 3}
    saver = ModelCheckpoint("one pass", "{epoch}", save_top_k=-1)
    train(
        "stableadamw",
        ranks,
        "everything",
        plugins=scaler(),
        callbacks=[saver],
        enable_checkpointing=True,
        **everything,
    )
    train(
        "stableadamw",
        ranks,
        "everything, resumed",
        plugins=scaler(),
        ckpt_path="one pass/epoch=1.ckpt",
        **everything,
    )
    refusals()
    numba_fails_on_one_rank()


class Kill(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == 1 and trainer.global_step == 8:
            module.layers[3].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))


def killed():
    saver = ModelCheckpoint(".", "saved")
    train("stableadamw", 3, "killed", callbacks=[Kill(), saver], enable_checkpointing=True)


def two_nodes():
    train("stableadamw", 2, "two nodes", devices=1, num_nodes=2)
    for optimizer in [*OPTIMIZERS, "AdamW, fused"]:
        for case, options in AGAINST_DDP.items():
            name, nodes = f"{optimizer}, {case}", {"devices": 1, "num_nodes": 2}
            train(optimizer, 2, name, **options() | nodes)
            train(optimizer, 2, f"{name}, ordinary", **options() | nodes | {"release": None})


def launched_by_lightning():
    # The fork comes first, while this process has not yet used autograd.
    for strategy in ("ddp_fork", "ddp_spawn"):
        train("stableadamw", 2, strategy, strategy=strategy)


if __name__ in ("__main__", "__mp_main__"):
    ddp.BUCKET_BYTES = 400  # one layer, so that this small model takes many buckets
if __name__ == "__main__":
    gc.freeze()  # or each full collection would search all of torch and Lightning
    globals()[sys.argv[1]]()
