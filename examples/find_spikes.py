"""Plant corrupt batches and faulty layers in a language model's run, and count what the monitor names."""

import argparse
from typing import NamedTuple

import lightning as L
import torch
import trials
from language_model import LanguageModel, windows
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes

CONFIG = {
    "optimizer": {"name": "stableadamw", "lr": 5e-3},
    "scheduler": {"name": "constant_with_warmup", "t_warmup": 20},
}
ROWS = 16  # in a step
# The norm to clip at, the micro-batches in a step, and whether release must be exact.
SETTINGS = {
    "Plain": (None, 1, True),
    "Clipping": (1.0, 1, True),
    "Accumulation": (None, 2, True),
    "Both": (1.0, 2, True),
    "Both, exact=False, compress=False": (1.0, 2, False),
}
CORRUPTIONS = [
    lambda batch: torch.randint_like(batch, 256),
    lambda batch: torch.randint_like(batch[:, :1], 256).expand_as(batch),  # a row is one repeated byte
    lambda batch: batch[:, torch.randperm(batch.shape[1])],  # the right bytes in the wrong order
]
# The gradient that enters each of these layers is multiplied by so much, and passes on to the earlier ones.
FAULTS = [("blocks.0.up", 100.0), ("blocks.1.qkv", 100.0), ("blocks.1.mix", torch.nan)]


class Outcome(NamedTuple):
    batches_named: int
    layers_named: int
    false_alarms: int
    clean: float  # this and the next two are validation losses
    corrupt: float
    skipping: float


class FaultyLayers(L.Callback):
    def __init__(self, by_step):
        self.by_step = by_step

    def on_train_batch_start(self, trainer, module, *_):
        self.hook = None
        if trainer.global_step in self.by_step:
            layer, factor = self.by_step[trainer.global_step]

            def spoil(module, inputs, output):
                output.register_hook(lambda grad: grad * factor)

            self.hook = module.get_submodule(layer).register_forward_hook(spoil)

    def on_train_batch_end(self, *_):
        if self.hook is not None:
            self.hook.remove()


class ValidationLosses(L.Callback):
    def __init__(self):
        self.values = []

    def on_validation_end(self, trainer, module):
        self.values.append(float(trainer.callback_metrics["val_loss"]))


def trial(setting, seed, steps, clean_steps):
    clip, parts, exact = SETTINGS[setting]
    train, validation = windows()

    def run(batches, *callbacks):
        """The spikes, and the validation loss after `steps`."""
        L.seed_everything(seed, verbose=False)
        monitor, losses = GradNormMonitor(), ValidationLosses()
        trials.fit(
            LanguageModel(CONFIG, width=32),
            DataLoader(batches, batch_size=None),
            DataLoader(validation, 128),
            max_epochs=1,
            callbacks=[GradientRelease(exact=exact, compress=False), monitor, losses, *callbacks],
            gradient_clip_val=clip,
            accumulate_grad_batches=parts,
            val_check_interval=steps * parts,
        )
        return monitor.spikes, losses.values[0]

    torch.manual_seed(seed)
    sound = train[torch.randint(len(train), (clean_steps * parts, ROWS // parts))]
    at = [steps * tenths // 10 + seed for tenths in (4, 6, 8)]
    planted = [(step, step * parts + (number + seed) % parts) for number, step in enumerate(at)]
    spoilt = sound[: steps * parts].clone()
    for (_, batch_idx), corrupt in zip(planted, CORRUPTIONS, strict=True):
        spoilt[batch_idx] = corrupt(spoilt[batch_idx])
    faults = dict(zip(at, FAULTS, strict=True))

    alarms, clean = run(sound)
    of_batches, corrupt = run(spoilt)
    of_layers, _ = run(sound[: steps * parts], FaultyLayers(faults))
    _, skipping = run(spoilt, SkipSpikes())
    batches = {(spike.step, spike.batch_idx) for spike in of_batches} & set(planted)
    layers = {(spike.step, spike.layer) for spike in of_layers} & {(s, f[0]) for s, f in faults.items()}
    return Outcome(len(batches), len(layers), len(alarms), clean, corrupt, skipping)


def row(setting, outcomes):
    batches, layers, alarms, *losses = zip(*outcomes, strict=True)
    named = [f"{sum(counts)} of {len(FAULTS) * len(outcomes)}" for counts in (batches, layers)]
    cells = [setting, *named, ", ".join(map(str, alarms)), *(trials.spread(each, 3) for each in losses)]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200, help="of a run with faults")
    parser.add_argument("--clean-steps", type=int, default=1000)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    if args.clean_steps < args.steps:
        parser.error("--clean-steps must be at least --steps")

    losses = "Clean run's loss | Corrupt run's | With SkipSpikes"
    print(f"| Setting | Batches named | Layers named | Alarms in each clean run | {losses} |")
    print("|---" * 7 + "|")
    for setting in args.settings:
        outcomes = [trial(setting, seed, args.steps, args.clean_steps) for seed in range(args.seeds)]
        print(row(setting, outcomes), flush=True)


if __name__ == "__main__":
    main()
