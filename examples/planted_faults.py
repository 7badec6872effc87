"""Count the false alarms and the named faults in 5,400 batches of three kinds of training.

It needs scikit-learn and Pillow, and for the language model `transformers` and `peft`.
"""

import argparse
import ast
import copy
import functools
import math
import random
import sysconfig
from collections import Counter
from pathlib import Path

import lightning as L
import torch
import trials
from find_spikes import FaultyLayers
from sklearn.datasets import load_digits, load_sample_images
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW

PERIOD = 176  # batches from one corrupt batch to the next, with a faulty layer half way
FACTORS = 100.0, 1000.0, math.nan  # on the gradient that enters a faulty layer


class Task(L.LightningModule):
    """A batch is a tuple of tensors. Each of `corruptions` turns one into a corrupt one."""

    parts, rate = 1, 2e-3

    def on_before_batch_transfer(self, batch, _):
        self.number += 1
        kind = self.planted.get(self.number)
        return self.corruptions[kind](*batch) if kind else batch

    def configure_optimizers(self):
        return StableAdamW([each for each in self.parameters() if each.requires_grad], lr=self.rate)


class Language(Task):
    """distilgpt2 with LoRA in its last two blocks, on pairs of paragraphs from Python's docstrings.

    To save time, the frozen blocks run once for each paragraph, and the head has only the text's tokens.
    """

    parts, rate, gives_mean = 4, 5e-4, True

    def __init__(self):
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import AutoModel, AutoTokenizer

        super().__init__()
        name = "distilbert/distilgpt2"
        encoded = AutoTokenizer.from_pretrained(name)(paragraphs(), truncation=True, max_length=48).input_ids
        self.texts = [torch.tensor(each) for each in encoded if len(each) >= 6][:2100]
        self.vocabulary = torch.cat(self.texts).unique()
        self.upper = AutoModel.from_pretrained(name, embd_pdrop=0, use_cache=False).requires_grad_(False)
        lower = copy.deepcopy(self.upper)
        lower.h, lower.ln_f, self.upper.h = lower.h[:4], nn.Identity(), self.upper.h[4:]
        self.upper.wpe.weight.zero_()
        self.head = self.upper.wte.weight[self.vocabulary]
        self.features = functools.cache(lambda *ids: lower(torch.tensor([ids])).last_hidden_state[0])
        inject_adapter_in_model(
            LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True), self.upper
        )
        self.corruptions = {
            "random tokens": lambda ids, _: self.padded([self.random_tokens(len(x[x >= 0])) for x in ids]),
            "shuffled tokens": lambda ids, _: self.padded([shuffled(x[x >= 0]) for x in ids]),
            "labels off by one": lambda ids, labels: (ids, labels.roll(-1, 1).where(labels >= 0, -100)),
        }
        self.train()

    def random_tokens(self, count):
        return self.vocabulary[torch.randint(len(self.vocabulary), (count,))]

    def padded(self, texts):
        labels = [torch.searchsorted(self.vocabulary, each) for each in texts]
        return pad_sequence(texts, True, -100), pad_sequence(labels, True, -100)

    def train_dataloader(self):
        random.shuffle(self.texts)
        pairs = list(zip(self.texts[::2], self.texts[1::2], strict=True))
        self.counts = [len(first) + len(second) - 2 for first, second in pairs]
        return DataLoader(list(map(self.padded, pairs)), None)

    def training_step(self, batch, batch_idx):
        ids, labels = batch
        features = pad_sequence([self.features(*row[row >= 0].tolist()) for row in ids], True)
        hidden, targets = self.upper(inputs_embeds=features).last_hidden_state[:, :-1], labels[:, 1:]
        mean = F.cross_entropy(hidden[targets >= 0] @ self.head.T, targets[targets >= 0])
        count, first = (targets >= 0).sum(), batch_idx - batch_idx % self.parts
        loss = mean * self.parts * count / sum(self.counts[first : first + self.parts])
        return {"loss": loss, "mean_loss": mean, "count": count} if self.gives_mean else loss


class LanguageWithoutMean(Language):
    gives_mean = False


class Vision(Task):
    """A convolutional classifier of handwritten digits, with noise added. The last batch has 5 images."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*convolutions(1), nn.Linear(32, 10))
        self.corruptions = {
            "shuffled labels": lambda images, labels: (images, shuffled(labels)),
            "noise for images": lambda images, labels: (torch.rand_like(images), labels),
            "one NaN": with_nan,
        }

    def train_dataloader(self):
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        images = images.view(-1, 1, 8, 8).float() / 16 + 0.2 * torch.randn(len(labels), 1, 8, 8)
        return DataLoader(list(zip(images, labels, strict=True)), 32, shuffle=True)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


class SelfSupervised(Task):
    """SimCLR on patches of two photographs. The last batch has 10 pairs."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*convolutions(3), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        photos = torch.stack([torch.tensor(each) for each in load_sample_images().images]) / 255
        self.patches = photos.unfold(1, 14, 14).unfold(2, 14, 14).flatten(0, 2)[:2698]
        self.corruptions = {
            "mismatched views": lambda first, second: (first, second.roll(1, 0)),
            "blank images": lambda first, second: (first * 0, second * 0),
            "one NaN": with_nan,
        }

    def view(self):
        crops = torch.stack([random_crop(each) for each in self.patches])
        return crops * (0.6 + 0.8 * torch.rand(len(crops), 1, 1, 1)) + 0.03 * torch.randn_like(crops)

    def train_dataloader(self):
        return DataLoader(list(zip(self.view(), self.view(), strict=True)), 32, shuffle=True)

    def training_step(self, batch):
        z = F.normalize(self.net(torch.cat(batch)))
        similarity = (z @ z.T / 0.2).masked_fill(torch.eye(len(z), dtype=torch.bool), -math.inf)
        return F.cross_entropy(similarity, torch.arange(len(z)).roll(len(z) // 2))


def paragraphs():
    found = set()
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                found |= {" ".join(each.split()) for each in (ast.get_docstring(node) or "").split("\n\n")}
    return random.sample(sorted(found), len(found))


def convolutions(channels):
    for into, out, stride in (channels, 16, 1), (16, 32, 2), (32, 32, 1):
        yield from (nn.Conv2d(into, out, 3, stride, 1, bias=False), nn.BatchNorm2d(out), nn.ReLU())
    yield from (nn.AdaptiveAvgPool2d(1), nn.Flatten())


def random_crop(patch, side=10):
    top, left = (random.randint(0, patch.size(-1) - side) for _ in range(2))
    return patch[:, top : top + side, left : left + side]


def shuffled(tensor):
    return tensor[torch.randperm(len(tensor))]


def with_nan(images, other):
    return images.put(torch.tensor(0), torch.tensor(math.nan)), other


class Log(L.Callback):
    """It ends the run, and keeps each batch's place and whether `SkipSpikes` left anything out in it."""

    def __init__(self, batches):
        self.batches, self.places, self.steps, self.counts = batches, {}, [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.places[trainer.current_epoch, batch_idx] = module.number
        self.steps.append(trainer.global_step)

    def on_train_batch_end(self, trainer, *_):
        self.counts.append(int(trainer.callback_metrics["skipped_spikes"]))
        trainer.should_stop = len(self.steps) >= self.batches


def trial(make_task, seed, batches, *callbacks):
    """A row of the table."""
    L.seed_everything(seed, verbose=False)
    task, monitor, log = make_task(), GradNormMonitor(), Log(batches)
    kinds, places = list(task.corruptions), range(PERIOD, batches - PERIOD // 2 - 20, PERIOD)
    task.number, task.planted = -1, {at + n % 4: kinds[n % 3] for n, at in enumerate(places)}
    layers = [
        name
        for name, each in task.named_modules()
        if isinstance(each, nn.Linear | nn.Conv2d) and each.weight.requires_grad
    ]
    faults = {
        (at + PERIOD // 2) // task.parts: (random.choice(layers), FACTORS[n % 3])
        for n, at in enumerate(places)
    }
    trials.fit(
        task,
        max_epochs=-1,
        accumulate_grad_batches=task.parts,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[
            GradientRelease(exact=False),
            SkipSpikes(),
            monitor,
            FaultyLayers(faults),
            log,
            *callbacks,
        ],
    )
    named = {log.places[spike.epoch, spike.batch_idx] for spike in monitor.spikes}
    blamed = {(spike.step, spike.layer) for spike in monitor.spikes}
    clean = {n for n, step in enumerate(log.steps) if n not in task.planted and step not in faults}
    left_out = {n for n in clean if log.counts[n] > (log.counts[n - 1] if n else 0)}
    missed = Counter(kind for number, kind in task.planted.items() if number not in named)
    unnamed = Counter(
        f"×{factor:g}" for step, (layer, factor) in faults.items() if (step, layer) not in blamed
    )
    cells = [len(clean), len(left_out), len(named & clean)]
    cells += [f"{len(places) - each.total()} of {len(places)}" for each in (missed, unnamed)]
    return [*cells, ", ".join(f"{kind}: {count}" for kind, count in (missed + unnamed).items())]


TASKS = {each.__name__: each for each in (Vision, SelfSupervised, Language, LanguageWithoutMean)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--batches", type=int, default=5400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(
        "| Run | Clean batches | Of those, left out | Named | Corrupt batches named | Layers named | Missed |"
    )
    print("|---" * 7 + "|")
    for name in args.tasks:
        print(f"| {' | '.join(map(str, [name, *trial(TASKS[name], args.seed, args.batches)]))} |", flush=True)


if __name__ == "__main__":
    main()
