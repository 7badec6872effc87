"""What the fixtures were saved from. They name `Module` by this path, so it can neither move nor change."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_stable_opt import LARS, OptimizerConfigMixin, StableAdamW

BATCHES = 4
PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-true"}
OPTIMIZER_SECTIONS = {
    "stableadamw": {"name": "stableadamw", "lr": 0.2, "betas": [0.8, 0.9], "weight_decay": 0.1},
    "lars": {"name": "lars", "lr": 0.5, "weight_decay": 0.01, "trust_coeff": 0.2},
}
CLASS_SCHEDULE = {
    "optimizer": {"name": "lars", "lr": 0.5},
    "scheduler": {"name": "StepLR", "step_size": 2, "gamma": 0.5, "interval": "step"},
}


def config(optimizer="stableadamw"):
    groups = {"groups": [{"match": "head.*", "lr_scale": 0.5}], "filter_bias_norm_wd": True}
    return {
        "optimizer": OPTIMIZER_SECTIONS[optimizer] | groups,
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": 2, "t_max": "3ep", "alpha_f": 0.1},
        "gradient_release": True,
    }


class Layers(pl.LightningModule):
    """No random numbers and no matrix products, which differ between processors and versions of torch."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 3), nn.Linear(3, 2)
        for param in self.parameters():
            param.data = (torch.arange(param.numel()) / 8 - 0.75).view_as(param)

    def training_step(self, batch, batch_idx):
        return sum((param.float() - batch.float()).square().mean() for param in self.parameters())


class Module(OptimizerConfigMixin, Layers):
    def __init__(self, optimizer_config):
        super().__init__()
        self.optimizer_config = optimizer_config


def fit(module, epochs=1, ckpt_path=None, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = dict.fromkeys(quiet, False) | {"accelerator": "cpu", "log_every_n_steps": 1}
    trainer = pl.Trainer(max_epochs=epochs, **defaults | options)
    trainer.fit(module, DataLoader(torch.tensor([1.0, 2.0, -1.0, 0.5])), ckpt_path=ckpt_path)
    return trainer


def new_optimizer(name):
    """With two groups, a bfloat16 parameter in the second, and settings that are not the defaults."""
    layers = Layers()
    groups = [
        {"params": layers.body.parameters()},
        {"params": layers.head.bfloat16().parameters(), "lr": 0.1},
    ]
    if name == "stableadamw":
        return StableAdamW(groups, 0.2, (0.8, 0.9), decouple_lr=True, return_norms=False, backend="torch")
    return LARS(groups, 0.5, 0.9, weight_decay=0.01, nesterov=True, trust_coeff=0.2, backend="numba")


def take_steps(optimizer, targets):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for target in targets:
        for param in params:
            param.grad = param.detach() - target
        optimizer.step()
    optimizer.zero_grad()
    return params
