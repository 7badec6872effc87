"""LARS against SGD on the digits as the batch grows, for a fixed number of epochs, each at its best rate."""

import argparse

import lightning as L
import trials
from digits import Classifier, loaders

OPTIMIZERS = {"sgd": {"momentum": 0.9}, "lars": {"trust_coeff": 0.02}}
RATES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)


def accuracy(name, lr, batch_size, epochs, seed):
    config = {
        "optimizer": {"name": name, "lr": lr, "weight_decay": 1e-4, "filter_bias_norm_wd": True}
        | OPTIMIZERS[name],
        "scheduler": {"name": "polynomial_with_warmup", "t_warmup": "0.1dur"},
        "grad_norms": False,
    }
    L.seed_everything(seed, verbose=False)
    trainer = trials.fit(
        Classifier(config), *loaders(batch_size), max_epochs=epochs, check_val_every_n_epoch=epochs
    )
    return 100 * float(trainer.callback_metrics["val_accuracy"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[80, 320, 1280])
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="those to choose from")
    args = parser.parse_args()

    print("| Batch | Optimizer | Best rate | Validation accuracy, % |\n|---|---|---|---|")
    for batch_size in args.batch_sizes:
        for name in OPTIMIZERS:
            # The rate is chosen with a seed that is not among those reported.
            scores = {lr: accuracy(name, lr, batch_size, args.epochs, seed=1000) for lr in args.rates}
            best = max(scores, key=scores.get)
            results = [accuracy(name, best, batch_size, args.epochs, seed) for seed in range(args.seeds)]
            print(f"| {batch_size} | {name.upper()} | {best:g} | {trials.spread(results, 1)} |", flush=True)


if __name__ == "__main__":
    main()
