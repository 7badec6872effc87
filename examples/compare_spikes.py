"""StableAdamW against AdamW when data goes wrong in mid-run: three corrupt batches, or a lasting change.

With --gradient-spikes: what SkipSpikes saves of a run whose gradient spikes, in each mode of release.
"""

import argparse
import copy
from statistics import mean

import lightning as L
import torch
import trials
from find_spikes import FaultyLayers, ValidationLosses
from language_model import LanguageModel, windows
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, SkipSpikes

CONFIG = {
    "optimizer": {"name": "stableadamw", "lr": 5e-3, "betas": [0.9, 0.999]},
    "scheduler": {"name": "constant_with_warmup", "t_warmup": 50},
    "gradient_release": True,
    "grad_norms": {"per_layer": True},
}
CORRUPT = 3

OPTIMIZERS = {
    "SGD": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "AdamW": {"name": "adamw", "lr": 5e-3},
}
ONE_PASS = {"exact": False, "compress": False}
# The arguments of GradientRelease, the norm to clip at, and the micro-batches in a step.
MODES = {
    "No release": (None, None, 1),
    "Released": ({}, None, 1),
    "Deferred": ({}, 1.0, 1),
    "Two passes": ({"two_pass": True}, 1.0, 1),
    "One pass, clipping": (ONE_PASS, 1.0, 1),
    "One pass, accumulation": (ONE_PASS, None, 2),
    "Compressed": ({"exact": False, "compress": True}, None, 1),
}
FAULTY = (
    "blocks.0.up",
    "blocks.1.qkv",
    "head",
)  # the gradient that enters each is once 1,000 times too large


class Losses(L.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.values.append(float(outputs["loss"]))


def batches(event, at, after, seed):
    generator = torch.Generator().manual_seed(seed)
    train, _ = windows()
    result = train[torch.randint(len(train), (at + after, 16), generator=generator)]
    if event == "corrupt":  # each row becomes one random byte, repeated
        result[at : at + CORRUPT] = torch.randint(256, (CORRUPT, 16, 1), generator=generator)
    else:  # from here on, every byte stands for another
        result[at:] = torch.randperm(256, generator=generator)[result[at:]]
    return DataLoader(result, batch_size=None)


def losses_after(event, update_clipping, seed, args):
    """The training loss on each sound batch from the event on."""
    config = copy.deepcopy(CONFIG)
    config["optimizer"]["update_clipping"] = update_clipping
    name = f"{event}_{'stableadamw' if update_clipping else 'adamw'}"
    logger = CSVLogger(args.logs, name) if args.logs and seed == 0 else False
    L.seed_everything(seed, verbose=False)
    losses, data = Losses(), batches(event, args.at, args.after, seed)
    trials.fit(
        LanguageModel(config), data, max_epochs=1, callbacks=[losses], logger=logger, log_every_n_steps=4
    )
    return losses.values[args.at + CORRUPT * (event == "corrupt") :]


def final_loss(optimizer, mode, seed, steps, spikes, skips):
    """The validation loss, and how often SkipSpikes stepped in."""
    (release, clip, parts), options = MODES[mode], OPTIMIZERS[optimizer]
    if optimizer == "AdamW" and parts > 1:  # torch's cannot accumulate in its state, and this equals it
        options = options | {"name": "stableadamw", "betas": [0.9, 0.999], "update_clipping": False}
    L.seed_everything(seed, verbose=False)
    train, validation = windows()
    data = train[torch.randint(len(train), (steps * parts, 16 // parts))]
    faults = {steps * (2 + number) // 5 + seed: (layer, 1000.0) for number, layer in enumerate(FAULTY)}
    callbacks = [losses := ValidationLosses(), FaultyLayers(faults if spikes else {})]
    callbacks += [SkipSpikes()] if skips else []
    callbacks += [] if release is None else [GradientRelease(**release, strict=mode != "Deferred")]
    config = {"optimizer": options, "scheduler": {"name": "cosine_with_warmup", "t_warmup": steps // 10}}
    trainer = trials.fit(
        LanguageModel(config, width=32),
        DataLoader(data, batch_size=None),
        DataLoader(validation[:256], 128),
        max_epochs=1,
        callbacks=callbacks,
        gradient_clip_val=clip,
        accumulate_grad_batches=parts,
    )
    return losses.values[0], int(trainer.callback_metrics.get("skipped_spikes", 0))


def compare_gradient_spikes(args):
    print("| Optimizer | Mode | Clean | With spikes, first seed | With SkipSpikes | Skips | In the range |")
    print("|---" * 7 + "|")
    for optimizer, mode in ((optimizer, mode) for optimizer in args.optimizers for mode in args.modes):
        clean = [final_loss(optimizer, mode, seed, args.steps, False, False)[0] for seed in range(args.seeds)]
        spiked, _ = final_loss(optimizer, mode, 0, args.steps, True, False)
        runs = [final_loss(optimizer, mode, seed, args.steps, True, True) for seed in range(args.seeds)]
        saved, skips = zip(*runs, strict=True)
        inside = f"{sum(min(clean) <= each <= max(clean) for each in saved)} of {args.seeds}"
        cells = trials.spread(clean, 3), f"{spiked:.4g}", trials.spread(saved, 3), ", ".join(map(str, skips))
        print(f"| {optimizer} | {mode} | {' | '.join(cells)} | {inside} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--at", type=int, default=600, help="the step of the event")
    parser.add_argument("--after", type=int, default=200, help="the steps that follow it")
    parser.add_argument("--logs", help="a folder for the first seed's logs")
    parser.add_argument("--gradient-spikes", action="store_true", help="the other comparison, with:")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    args = parser.parse_args()
    if args.gradient_spikes:
        compare_gradient_spikes(args)
        return

    print("| Event | Optimizer | Peak loss afterwards | Mean of the next 50 steps | Of the last 20 |")
    print("|---|---|---|---|---|")
    for event, label in (("corrupt", "Three corrupt batches"), ("change", "A lasting change")):
        for name, update_clipping in (("StableAdamW", True), ("AdamW", False)):
            runs = [losses_after(event, update_clipping, seed, args) for seed in range(args.seeds)]
            columns = zip(*((max(run), mean(run[:50]), mean(run[-20:])) for run in runs), strict=True)
            print(f"| {label} | {name} | {' | '.join(map(trials.spread, columns))} |", flush=True)


if __name__ == "__main__":
    main()
