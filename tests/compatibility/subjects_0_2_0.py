"""What the fixtures of version 0.2.0 were saved from. Pickles name `Module` by this path, so it cannot move.

The function that continues a run is here too, so that 0.2.0 and today's code continue it in the same way.
"""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_stable_opt import LARS, GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from tests.compatibility import subjects
from tests.compatibility.subjects import OPTIMIZER_SECTIONS, fit

ADAMW, LARS_SECTION = OPTIMIZER_SECTIONS["stableadamw"], OPTIMIZER_SECTIONS["lars"]
SCHEDULE = {"scheduler": {"name": "cosine_with_warmup", "t_warmup": 2, "t_max": "8ep", "alpha_f": 0.1}}
SEVERAL = SCHEDULE | {
    "optimizers": {
        "matrices": {"match": "body.*", "ndim": 2, "optimizer": LARS_SECTION},
        "head": {
            "match": "head.*",
            "optimizer": {"name": "adamw", "lr": 0.05},
            "scheduler": {"name": "StepLR", "step_size": 3, "gamma": 0.5, "interval": "step"},
        },
        "rest": {"optimizer": ADAMW},
    },
    "gradient_release": True,
}
CLIPPING, ACCUMULATION = {"gradient_clip_val": 0.5}, {"accumulate_grad_batches": 2}
# The checkpoint is saved before step 16. A history that began there would be too short to show a spike.
LOSS_SPIKES, GRADIENT_SPIKES = (13, 17), (18,)


class Module(subjects.Module):
    """`wide` gives it a matrix that is large enough for 8-bit state."""

    def __init__(self, optimizer_config, wide=False, spiky=False):
        super().__init__(optimizer_config)
        self.spiky = spiky
        if wide:
            self.body.weight = nn.Parameter(wide_matrix())

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.spiky and self.global_step in LOSS_SPIKES:
            return 1000 * loss
        if self.spiky and self.global_step in GRADIENT_SPIKES:
            return loss + 1000 * (self.head.weight - self.head.weight.detach()).sum()
        return loss


def wide_matrix():
    return (torch.arange(4096) % 37 / 16 - 1).view(32, 128)


@dataclass
class Run:
    """It is saved after `epochs`, and then goes on for one more."""

    config: dict
    trainer: dict = field(default_factory=dict)
    module: dict = field(default_factory=dict)
    epochs: int = 2

    def fit(self, epochs, ckpt_path=None, callbacks=()):
        return fit(
            Module(self.config, **self.module), epochs, ckpt_path, callbacks=list(callbacks), **self.trainer
        )

    def resume(self, path):
        return self.fit(self.epochs + 1, path)


def eight_bit(section):
    config = SCHEDULE | {"optimizer": section | {"state_dtype": "int8"}, "gradient_release": True}
    return Run(config, module={"wide": True})


def inexact(section, trainer):
    return Run(SCHEDULE | {"optimizer": section, "gradient_release": {"exact": False}}, trainer)


RUNS = {
    "stableadamw_int8": eight_bit(ADAMW),
    "lars_int8": eight_bit(LARS_SECTION),
    "inexact_clipping": inexact(ADAMW, CLIPPING),
    "inexact_accumulation": inexact(ADAMW, ACCUMULATION),
    "inexact_accumulation_lars": inexact(LARS_SECTION, ACCUMULATION),
    "inexact_clipping_accumulation": inexact(ADAMW, CLIPPING | ACCUMULATION),
    "several_optimizers": Run(SEVERAL),
    "spikes": Run({"optimizer": ADAMW, "skip_spikes": True}, module={"spiky": True}, epochs=4),
}


def new_callbacks():
    """With arguments that are not the defaults."""
    return {
        "release": GradientRelease(
            exact=False, strict=True, log_norms=False, harmless_hooks=["on_after_backward"]
        ),
        "monitor": GradNormMonitor(per_layer=1, spike_threshold=None, prefix="norms"),
        "skipper": SkipSpikes(),
    }


def train_past_spikes(callbacks):
    """Give `callbacks` the spiky run's last epoch, in a Trainer's second fit, which keeps their histories."""
    module = Module({"optimizer": ADAMW, "grad_norms": False}, spiky=True)
    trainer = fit(module, 4, callbacks=[SkipSpikes()])
    trainer.callbacks, trainer.fit_loop.max_epochs = list(callbacks), 5
    trainer.fit(module, DataLoader(torch.tensor([1.0, 2.0, -1.0, 0.5])))
    return trainer


def eight_bit_optimizer(name):
    params = [nn.Parameter(wide_matrix())]
    if name == "stableadamw":
        return StableAdamW(params, 0.2, (0.8, 0.9), state_dtype=torch.int8)
    return LARS(params, 0.5, 0.9, weight_decay=0.01, trust_coeff=0.2, state_dtype=torch.int8)


def step_on(optimizer, scheduler=None):
    for target in (0.5, 3, -1):
        params = subjects.take_steps(optimizer, [target])
        if scheduler:
            scheduler.step()
    return [param.detach().clone() for param in params]
