"""The language model's loss, or LARS's accuracy on the digits, with weights and state in each precision.

Weights, gradients and state have the stated dtypes. Activations stay float32, so that only the optimizer's
rounding is compared, and because most CPUs multiply bfloat16 matrices slowly. If bitsandbytes is installed,
its 8-bit optimizer gets the last row.
"""

import argparse
from importlib import import_module
from importlib.util import find_spec

import common
import lightning as L
import torch
import trials
from torch.nn.utils.parametrize import register_parametrization

from lightning_stable_opt import load_config

MODES = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "bfloat16, kahan_sum=False": (torch.bfloat16, {"kahan_sum": False}),
    "float32, state_dtype=bfloat16": (torch.float32, {"state_dtype": "bfloat16"}),
    "float32, state_dtype=int8": (torch.float32, {"state_dtype": "int8"}),
    "bfloat16, state_dtype=int8": (torch.bfloat16, {"state_dtype": "int8"}),
    "bfloat16, state_dtype=int8, kahan_sum=False": (
        torch.bfloat16,
        {"state_dtype": "int8", "kahan_sum": False},
    ),
}


class Widen(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


def with_weights_in(dtype, model):
    for layer in list(model.modules()):
        for name, param in list(layer.named_parameters(recurse=False)):
            param.data = param.data.to(dtype)
            register_parametrization(layer, name, Widen(), unsafe=True)
    return model


def validation_loss(config, dtype, args):
    from language_model import LanguageModel, loaders

    trainer = trials.fit(
        with_weights_in(dtype, LanguageModel(config)), *loaders(None, args.steps), max_epochs=1
    )
    return float(trainer.callback_metrics["val_loss"])


def accuracy(config, dtype, args):
    from digits import Classifier, loaders  # which needs scikit-learn

    model, epochs = with_weights_in(dtype, Classifier(config)), args.epochs
    trainer = trials.fit(model, *loaders(320), max_epochs=epochs, check_val_every_n_epoch=epochs)
    return 100 * float(trainer.callback_metrics["val_accuracy"])


def fine_tuned_loss(config, dtype, args):
    import pretrained

    model = with_weights_in(dtype, pretrained.FineTuner(config))
    trainer = trials.fit(model, *pretrained.loaders(args.steps, 2), max_epochs=1)
    return float(trainer.callback_metrics["val_loss"])


# The file, the score with its heading and digits, and bitsandbytes' class with its own names for options.
TASKS = {
    "language": ("stableadamw.yaml", validation_loss, "Validation loss", 3, "AdamW8bit", {}),
    "digits": ("lars.yaml", accuracy, "Validation accuracy, %", 1, "LARS8bit", {"trust_coeff": "max_unorm"}),
    "distilgpt2": (None, fine_tuned_loss, "Validation loss", 3, "AdamW8bit", {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(TASKS), default="language")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400, help="for the language models")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="beside float32, the modes with this in their name"
    )
    parser.add_argument("--epochs", type=int, default=30, help="for the digits")
    args = parser.parse_args()

    file, score, heading, digits, peer, renamed = TASKS[args.task]
    base = load_config(common.CONFIGS / file).resolved if file else import_module("pretrained").config()
    runs = {
        name: (base | {"optimizer": base["optimizer"] | own}, dtype)
        for name, (dtype, own) in MODES.items()
        if name == "float32" or args.only in name
    }
    if find_spec("bitsandbytes"):
        options = {renamed.get(key, key): value for key, value in base["optimizer"].items() if key != "name"}
        theirs = {
            "optimizer": {"_target_": f"bitsandbytes.optim.{peer}", **options},
            "gradient_release": False,
        }
        runs[f"float32, bitsandbytes' {peer}"] = base | theirs, torch.float32

    print(f"| Weights and state | {heading} |\n|---|---|")
    for name, (config, dtype) in runs.items():
        scores = []
        for seed in range(args.seeds):
            L.seed_everything(seed, verbose=False)
            scores.append(score(config, dtype, args))
        print(f"| {name} | {trials.spread(scores, digits)} |", flush=True)


if __name__ == "__main__":
    main()
