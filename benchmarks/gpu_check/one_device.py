"""Each feature of the callbacks under a Trainer on one device, beside the same run without release."""

import argparse
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from benchmarks import models, running
from benchmarks.gpu_check.gpu_memory import GpuMemory
from lightning_stable_opt import LARS, GradientRelease, MemoryReport, SkipSpikes, StableAdamW

STEPS, WARM_UP, ROWS = 16, 4, 32
SPIKE_AT = 13  # by then SkipSpikes has a history
# With exact=False, the share of the ordinary run's gain in loss that the released run must reach.
LEAST_GAIN = 0.8
CUBLAS_WORKSPACES = 80 * 2**20  # which torch counts, and no operator shows


def ours(params, algorithm=StableAdamW, **options):
    params = list(params)
    return algorithm(params, backend=running.fused_backend(params[0].device), **{"lr": 1e-3} | options)


adamw = partial(torch.optim.AdamW, lr=1e-3)  # on a GPU it takes the foreach path
lars = partial(ours, algorithm=LARS, lr=0.5, momentum=0.9, weight_decay=1e-4, trust_coeff=0.02)


class Setting(NamedTuple):
    optimizer: Callable
    trainer: Mapping = {}
    release: Mapping = {}
    skips_spikes: bool = False
    reports_memory: bool = False
    tied: bool = False


CLIP, FOUR = {"gradient_clip_val": 1.0}, {"accumulate_grad_batches": 4}
BF16, FP16 = {"precision": "bf16-mixed"}, {"precision": "16-mixed"}
TWO_PASS, INEXACT = {"two_pass": True}, {"exact": False}
# Lightning refuses to clip for a fused optimizer under mixed precision, so no row asks for that.
SETTINGS = {
    "torch's AdamW": Setting(adamw),
    "torch's AdamW, bf16-mixed": Setting(adamw, BF16),
    "torch's fused AdamW": Setting(partial(adamw, fused=True)),
    "StableAdamW, bf16-mixed": Setting(ours, BF16),
    "LARS": Setting(lars),
    "torch's AdamW, SkipSpikes": Setting(adamw, skips_spikes=True),
    "StableAdamW, SkipSpikes": Setting(ours, skips_spikes=True),
    "torch's AdamW, MemoryReport": Setting(adamw, reports_memory=True),
    "StableAdamW, a tied embedding, MemoryReport": Setting(ours, reports_memory=True, tied=True),
    "torch's AdamW, 16-mixed, clipping, two_pass": Setting(adamw, FP16 | CLIP, TWO_PASS),
    "StableAdamW, 16-mixed, two_pass": Setting(ours, FP16, TWO_PASS),
    "torch's AdamW, bf16-mixed, clipping, exact=False": Setting(adamw, BF16 | CLIP, INEXACT),
    "torch's AdamW, 16-mixed, exact=False": Setting(adamw, FP16, INEXACT),
    "StableAdamW, 16-mixed, clipping, 4 micro-batches, exact=False": Setting(
        ours, FP16 | CLIP | FOUR, INEXACT
    ),
    "StableAdamW, clipping, 4 micro-batches, compress=False": Setting(
        ours, CLIP | FOUR, INEXACT | {"compress": False}
    ),
    "torch's AdamW, clipping, 4 micro-batches, exact=False": Setting(adamw, CLIP | FOUR, INEXACT),
    "StableAdamW in 8 bits, clipping, 4 micro-batches, exact=False": Setting(
        partial(ours, state_dtype=torch.int8), CLIP | FOUR, INEXACT
    ),
}


class Model(L.LightningModule):
    """Of operators that give the same bits each time on a GPU, which attention's backward does not."""

    def __init__(self, setting, width):
        super().__init__()
        torch.manual_seed(0)
        self.setting, self.losses = setting, []
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.temperature = nn.Parameter(torch.tensor(1.0))  # 0-d, as CLIP's
        self.register_buffer("rows", torch.randn(2, ROWS, width))

    def training_step(self, batch):
        hidden, targets = self.rows
        if self.setting.tied:
            tokens = torch.arange(ROWS, device=self.device) % 7
            hidden = hidden + nn.functional.embedding(tokens, self.layers[-1].weight)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        loss = (hidden * self.temperature - targets).square().mean()
        self.losses.append(loss.detach())
        return loss * (1000 if self.setting.skips_spikes and self.global_step == SPIKE_AT else 1)

    def configure_optimizers(self):
        return self.setting.optimizer(self.parameters())


class Run(NamedTuple):
    weights: list
    gain: float  # how far the loss fell
    skipped: int
    seconds: float
    memory: GpuMemory


def train(setting, callbacks, args):
    model, timer, memory = Model(setting, args.width), models.Throughput(WARM_UP), GpuMemory()
    callbacks = [*callbacks, *([SkipSpikes()] if setting.skips_spikes else []), timer, memory]
    options = dict(setting.trainer)
    plugins = [LightningEnvironment()]  # this machine alone, even inside a SLURM job
    if precision := options.pop("precision", None):
        # As a plugin, since on a CPU Lightning would take bfloat16 where float16 is asked for.
        scaler = torch.amp.GradScaler(args.device) if precision == "16-mixed" else None
        plugins.append(MixedPrecision(precision, args.device, scaler))
    options |= {"accelerator": args.device, "devices": 1, "max_steps": STEPS, "log_every_n_steps": WARM_UP}
    options |= dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = L.Trainer(callbacks=callbacks, plugins=plugins, **args.placed(options))
    trainer.fit(model, range(STEPS * trainer.accumulate_grad_batches))
    return Run(
        [param.detach().cpu() for param in model.parameters()],
        float(model.losses[0] - model.losses[-1]),
        int(trainer.callback_metrics.get("skipped_spikes", 0)),
        timer.seconds,
        memory,
    )


def compare(name, args):
    """Print a row, and raise if it is not as it should be."""
    setting = SETTINGS[name]
    ordinary = train(setting, [], args)
    release, report = GradientRelease(**setting.release), MemoryReport()
    released = train(setting, [release, *[report] * setting.reports_memory], args)
    status, same = release.status, all(map(torch.equal, ordinary.weights, released.weights))
    share = released.gain / ordinary.gain if ordinary.gain > 0 else math.nan
    cells = [
        name,
        "on" if status.active else f"off: {status.reason}",
        "yes" if same else "no",
        f"{share:.2f}",
    ]
    cells += [f"{ordinary.seconds * 1e3:.1f} → {released.seconds * 1e3:.1f}"]
    print(f"| {' | '.join([*cells, *released.memory.beside(ordinary.memory)])} |", flush=True)
    if not status.active:
        raise AssertionError("release should be on")
    if setting.release.get("exact", True) and not same:
        raise AssertionError("release should give the bits of the ordinary run")
    if not share >= LEAST_GAIN:
        raise AssertionError(
            f"the loss should fall at least {LEAST_GAIN} times as far as in the ordinary run"
        )
    if setting.reports_memory and released.memory.figures:
        seen, counted = report.result.peak, released.memory.figures[0]
        # The first step is watched, and keeps all its gradients.
        if not seen <= counted <= seen + status.gradient_bytes + CUBLAS_WORKSPACES:
            raise AssertionError(f"MemoryReport found a peak of {seen:,} bytes, and torch one of {counted:,}")
    if not ordinary.skipped == released.skipped == setting.skips_spikes:
        raise AssertionError(
            f"SkipSpikes left out {ordinary.skipped} and {released.skipped} batches, not one"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "stand-in"], default="cuda")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--without-bfloat16", action="store_true", help="for a card that lacks it")
    args = parser.parse_args()
    args.placed = dict
    if args.device == "stand-in":
        from tests.stand_in import device

        device.install("cuda")
        args.device, args.placed = device.NAME, device.placed
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    columns = ["Setting", "Release", "Same bits", "Share of the gain in loss", "Step, ms", *GpuMemory.COLUMNS]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with running.Attempts() as attempts:
        for name in SETTINGS:
            if args.without_bfloat16 and "bf16" in name:
                attempts.notes[name] = f"Left out: {name}, since this card has no bfloat16."
            else:
                attempts.run(name, partial(compare, name, args))


if __name__ == "__main__":
    main()
