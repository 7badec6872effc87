"""A small regression whose batches and layers go wrong on request."""

import math
import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_stable_opt import StableAdamW
from tests.plugin.harness import QUIET, WEIGHTS_ONLY


class Behaviour:
    """`targets` maps a batch's number in the run to a factor for its targets, on `rank` alone.

    `faults` maps a step to a layer's name and a factor for its gradient. Batches in `zeroed` count as 0.
    """

    def __init__(self, targets=(), faults=(), zeroed=(), optimizer=StableAdamW, rank=0, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(16, 4)  # first here and last in the forward
        self.embed = nn.Linear(8, 16)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)), norm(16)
        )
        self.targets, self.faults, self.zeroed = dict(targets), dict(faults), zeroed
        self.new_optimizer, self.bad_rank = optimizer, rank
        for name in {name for name, _ in self.faults.values()}:
            self.get_submodule(name).weight.register_hook(self.scaling(name))

    def scaling(self, name):
        def scale(grad):
            layer, factor = self.faults.get(self.global_step, (None, 1))
            return grad * factor if layer == name else grad

        return scale

    def loss(self, batch_idx, rank=None):
        rank = self.global_rank if rank is None else rank
        number = self.current_epoch * self.trainer.num_training_batches + batch_idx
        generator = torch.Generator().manual_seed(number + 10_000 * rank)
        x, noise = torch.randn(32, 8, generator=generator), torch.randn(32, 4, generator=generator)
        factor = self.targets.get(number, 1) if rank == self.bad_rank else 1
        if math.isnan(factor):
            x = x * factor
        loss = (self.head(self.blocks(self.embed(x))) - (x[:, :4] + noise) * factor).float().square().mean()
        return loss * (number not in self.zeroed)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch_idx))
        return loss

    def configure_optimizers(self):
        return self.new_optimizer(self.parameters(), lr=3e-3, weight_decay=0.1)


class Spiky(Behaviour, pl.LightningModule):
    pass


class Absent(Spiky):
    """The reference: its batches in `zeroed` never happen."""

    def training_step(self, batch, batch_idx):
        return None if batch_idx in self.zeroed else super().training_step(batch, batch_idx)


def train(model, callbacks, batches=30, ckpt_path=None, namespace=pl, **options):
    """Returns the Trainer, and the warnings that are this package's."""
    defaults = {"max_epochs": 1, "log_every_n_steps": 7, "use_distributed_sampler": False}
    trainer = namespace.Trainer(callbacks=list(callbacks), **QUIET | defaults | options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, DataLoader(range(batches)), ckpt_path=ckpt_path, **WEIGHTS_ONLY)
    return trainer, [str(each.message) for each in caught if "/lightning_stable_opt/" in each.filename]
