"""The final validation loss with gradients kept in 8 bits, minus that of the ordinary run.

Both runs of a pair have one seed, and so the same weights and batches. A small model predicts a byte of
Python's documentation from the eight before it. The gradient is clipped by norm.
"""

import argparse
from functools import partial
from itertools import product

import lightning as L
import torch
import trials
from language_model import windows
from torch import nn

from lightning_stable_opt import LARS, GradientRelease, StableAdamW
from lightning_stable_opt.optim.combined import Combined

CONTEXT, BATCH, LIMIT = 8, 512, 0.25


def muon_with_adamw(model):
    owners = {param: "muon" if param is model.net[2].weight else "adamw" for param in model.parameters()}
    muon, adamw = ([param for param in owners if owners[param] == name] for name in ("muon", "adamw"))
    return Combined({"muon": torch.optim.Muon(muon, 0.02), "adamw": torch.optim.AdamW(adamw, 0.01)}, owners)


OPTIMIZERS = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    "StableAdamW-8-bit": lambda model: StableAdamW(model.parameters(), 0.01, state_dtype=torch.int8),
    "LARS": lambda model: LARS(model.parameters(), 1.0, 0.9, weight_decay=1e-4, trust_coeff=0.02),
    "Muon": muon_with_adamw,
}


class Model(L.LightningModule):
    def __init__(self, optimizer, steps):
        super().__init__()
        layers = (
            nn.Embedding(256, 16),
            nn.Flatten(),
            nn.Linear(16 * CONTEXT, 64),
            nn.GELU(),
            nn.Linear(64, 256),
        )
        self.net, self.optimizer, self.steps = nn.Sequential(*layers), optimizer, steps

    def loss(self, rows):
        return nn.functional.cross_entropy(self.net(rows[:, :-1]).float(), rows[:, -1])

    def training_step(self, rows):
        # Each token counts alike, whatever the size of its micro-batch. Lightning divides by their number.
        return self.loss(rows) * len(rows) / BATCH * self.trainer.accumulate_grad_batches

    def configure_optimizers(self):
        optimizer = OPTIMIZERS[self.optimizer](self)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def lengths(micro_batches, is_even):
    """Unless they are even, one micro-batch in four has 13 times the tokens of the others."""
    if is_even or micro_batches < 4:
        return [BATCH // micro_batches] * micro_batches
    return [share * BATCH // (4 * micro_batches) for share in (13, 1, 1, 1)] * (micro_batches // 4)


def train(optimizer, precision, micro_batches, is_even, steps, seed, compresses):
    L.seed_everything(seed, verbose=False)
    model, (text, held_out) = Model(optimizer, steps), windows()
    batches = text[torch.randint(len(text), (steps, BATCH)), : CONTEXT + 1]
    loader = [rows for batch in batches for rows in batch.split(lengths(micro_batches, is_even))]
    options = {"accumulate_grad_batches": micro_batches, "gradient_clip_val": LIMIT, "precision": precision}
    release = GradientRelease(exact=False, compress=True, strict=True, log_norms=False)
    trials.fit(model, iter(loader), max_steps=steps, callbacks=[release] * compresses, **options)
    return model.loss(held_out.unfold(1, CONTEXT + 1, 1).flatten(0, 1)).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--precisions", nargs="+", default=["32-true", "bf16-true"])
    parser.add_argument(
        "--micro-batches", type=int, nargs="+", choices=[1, 4, 32, 128], default=[1, 4, 32, 128]
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--sizes", nargs="+", choices=["even", "weighted"], default=["even", "weighted"])
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()

    print(
        "| Optimizer | Precision | Micro-batches | Sizes | Ordinary | Difference |\n|---|---|---|---|---|---|"
    )
    settings = product(args.optimizers, args.precisions, args.micro_batches, args.sizes)
    for optimizer, precision, micro_batches, sizes in settings:
        if sizes == "even" or micro_batches > 1:
            run = partial(train, optimizer, precision, micro_batches, sizes == "even", args.steps)
            seeds = [micro_batches + (sizes == "even") + 1000 * number for number in range(args.seeds)]
            ordinary = [run(seed, False) for seed in seeds]
            gaps = [run(seed, True) - loss for seed, loss in zip(seeds, ordinary, strict=True)]
            losses = f"{trials.spread(ordinary, 4)} | {trials.spread(gaps, 4)}"
            print(f"| {optimizer} | {precision} | {micro_batches} | {sizes} | {losses} |", flush=True)


if __name__ == "__main__":
    main()
