"""Small models whose peaks differ in kind, and the peak as torch's CPU allocator reports it."""

import functools
import gc
from itertools import accumulate

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader

import lightning_stable_opt
from tests.plugin.harness import QUIET

NAMES = {name: getattr(lightning_stable_opt, name) for name in ("GradientRelease", "StableAdamW", "LARS")}
NAMES |= {"torch": torch, "Trainer": dict, "DataLoader": dict}  # a pasted call then gives its arguments


class Adapted(nn.Module):
    """LoRA."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Subject(pl.LightningModule):
    """`optimizer`, `ending` and `loss` are code, so that a test can paste what the report printed."""

    def __init__(self, optimizer="torch.optim.AdamW(self.parameters())", ending="", loss=None, **sizes):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer, self.loss = optimizer, loss
        self.build(**sizes)
        exec(ending, NAMES | {"self": self})

    def configure_optimizers(self):
        return eval(self.optimizer, NAMES | {"self": self})


class Language(Subject):
    def build(self, words=256, width=128, depth=6, length=8, lora=False):
        self.table = nn.Embedding(words, width)
        layer = functools.partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True)
        self.blocks = nn.ModuleList(layer() for _ in range(depth))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.table.weight
        self.requires_grad_(not lora)
        for block in self.blocks if lora else ():
            block.linear1 = Adapted(block.linear1)
        self.example = lambda rows: torch.randint(words, (rows, length))

    def training_step(self, targets):
        hidden = self.table(targets)
        for block in self.blocks:
            hidden = block(hidden)
        if self.loss is None:
            return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())
        exec(self.loss, NAMES, names := {"hidden": hidden, "head": self.head, "targets": targets})
        return names["loss"]


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        pair = [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)]
        self.body = nn.Sequential(
            *pair, nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        )

    def forward(self, x):
        return (x + self.body(x)).relu()


class ResNet(Subject):
    def build(self, width=16, depth=6):
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(depth)))
        self.example = lambda rows: torch.randn(rows, 3, 16, 16)

    def training_step(self, images):
        return self.blocks(self.stem(images)).mean((2, 3)).square().mean()


class TwoViews(ResNet):
    def training_step(self, images):
        return super().training_step(images) * super().training_step(images.flip(2))


def fit(model, callbacks=(), batch_size=2, steps=2, **options):
    rows = batch_size * steps * options.get("accumulate_grad_batches", 1)
    trainer = pl.Trainer(**QUIET | {"max_epochs": 1, "callbacks": list(callbacks)} | options)
    trainer.fit(model, DataLoader(model.example(rows), batch_size))
    return trainer


class _MarkSecondStep(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            with record_function("second step"):
                pass


def allocators_peak(make_model, callbacks=(), **options):
    """The most bytes allocated at once in the second step, counted from before the model is made."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fit(make_model(), [_MarkSecondStep(), *callbacks], **options)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    start = next(place for place, each in enumerate(events) if each.name() == "second step")
    return max(list(accumulate(each.nbytes() * (each.name() == "[memory]") for each in events))[start:])
