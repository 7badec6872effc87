"""The final validation loss with `GradientRelease(exact=False)` beside that of the ordinary run.

Both runs of a pair have one seed, and so the same weights and batches. A batch has one size, however many
micro-batches it is cut into. The limits come from the norms of a run without clipping.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import common
import lightning as L
import torch
import trials
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, load_config

CONDITIONS = ("always", "rarely", "corrupt")


class Task(NamedTuple):
    model: Callable
    data: Callable  # gives a list of whole batches, and a loader for validation
    corrupt: Callable  # spoils a batch
    has_batch_norm: bool = False  # else the ordinary run does not depend on the micro-batches


def without_callbacks(file):
    return load_config(common.CONFIGS / file, ["gradient_release=false", "grad_norms=false"])


def repeat_one_token(batch):
    return batch[:, :1].expand_as(batch)


def language(steps):
    from language_model import LanguageModel, loaders

    return Task(
        lambda: LanguageModel(without_callbacks("stableadamw.yaml")),
        lambda: loaders(None, steps),
        repeat_one_token,
    )


def digits(steps):
    from digits import Classifier, loaders

    class WithLoss(Classifier):
        def validation_step(self, batch):
            self.log("val_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def data():
        train, validation = loaders(320)
        return [batch for _ in range(-(-steps // len(train))) for batch in train][:steps], validation

    def give_one_label(batch):
        return [batch[0], torch.zeros_like(batch[1])]

    config = load_config(without_callbacks("lars.yaml"), ["scheduler.t_warmup=0.1dur"])
    return Task(lambda: WithLoss(config), data, give_one_label, has_batch_norm=True)


def distilgpt2(steps, lora=False):
    import pretrained

    def model():
        return pretrained.FineTuner(pretrained.config(lora) | {"grad_norms": False}, lora)

    return Task(model, lambda: pretrained.loaders(steps, 4), repeat_one_token)


TASKS = {
    "language": language,
    "digits": digits,
    "distilgpt2": distilgpt2,
    "distilgpt2-lora": lambda steps: distilgpt2(steps, lora=True),
}


class Norms(L.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > len(self.values):
            self.values.append(float(trainer.callback_metrics["gradient_norms/l2_norm"]))


def cut(batch, parts):
    return (
        batch.chunk(parts)
        if torch.is_tensor(batch)
        else zip(*(each.chunk(parts) for each in batch), strict=True)
    )


def train(task, compress, seed, limit, corrupt, parts, release):
    """Return the final validation loss and each step's gradient norm."""
    L.seed_everything(seed, verbose=False)
    model, (batches, validation) = task.model(), task.data()
    batches, middle = list(batches), len(batches) // 2
    if corrupt:
        batches[middle : middle + 3] = map(task.corrupt, batches[middle : middle + 3])
    norms, first = (
        Norms(),
        GradientRelease(exact=False, compress=compress, strict=True) if release else GradNormMonitor(),
    )
    trainer = trials.fit(
        model,
        DataLoader([part for batch in batches for part in cut(batch, parts)], None),
        validation,
        max_epochs=1,
        accumulate_grad_batches=parts,
        gradient_clip_val=limit,
        callbacks=[first, norms],
    )
    return float(trainer.callback_metrics["val_loss"]), norms.values


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(TASKS), default="language")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 4, 32])
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    parser.add_argument("--compress", action="store_true", help="else the gradients are released")
    args = parser.parse_args()

    task = TASKS[args.task](args.steps)
    run = cache(partial(train, task, args.compress))
    print(
        "| Micro-batches | Limit | Binds | Ordinary | exact=False | Difference |\n|---|---|---|---|---|---|"
    )
    for parts in args.micro_batches:
        ordinary_parts = parts if task.has_batch_norm else 1
        norms = sorted(run(0, None, False, ordinary_parts, False)[1])
        for condition in args.conditions:
            limit, corrupt = (
                norms[0] / 2 if condition == "always" else norms[len(norms) * 9 // 10],
                condition == "corrupt",
            )
            theirs = [run(seed, limit, corrupt, ordinary_parts, False) for seed in range(args.seeds)]
            ours = [run(seed, limit, corrupt, parts, True) for seed in range(args.seeds)]
            binds = statistics.mean(norm > limit for _, each in theirs for norm in each)
            gaps = [one[0] - other[0] for one, other in zip(ours, theirs, strict=True)]
            losses = " | ".join(trials.spread([loss for loss, _ in each], 3) for each in (theirs, ours))
            label = f"{limit:.2g}" + ", corrupt batches" * corrupt
            print(f"| {parts} | {label} | {binds:.0%} | {losses} | {trials.spread(gaps, 3)} |", flush=True)


if __name__ == "__main__":
    main()
