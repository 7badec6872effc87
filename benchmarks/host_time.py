"""The milliseconds of Python that the callback adds to a Trainer step, on tensors too small for arithmetic.

The first row is GPT-2 at a 64th of its width, in bundles that are smaller in proportion, with torch's foreach
path. So it makes the calls that a GPU's host would. It leaves out the driver, and Numba stands in for Triton.
"""

import argparse
from functools import partial
from importlib import import_module
from statistics import median
from unittest import mock

import torch
from torch import nn

import lightning_stable_opt
from benchmarks import models, other_checkout
from benchmarks.timing import describe_machine

SHRINK = 64


def gpt2():
    width, tokens = 768 // SHRINK, 50257 // SHRINK
    layers = (nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True) for _ in range(12))
    net = nn.Sequential(nn.Embedding(tokens, width), *layers, nn.Linear(width, tokens, bias=False))
    net[-1].weight = net[0].weight
    batch = torch.randint(tokens, (2, 1, 4)).unbind()
    return models.Subject(net, lambda _: batch, partial(torch.optim.AdamW, lr=1e-4, foreach=True))


def many_groups(count):
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 2)))
    batch = torch.randn(4, 8), torch.randint(8, (4,))
    return models.Subject(net, lambda _: batch, lambda ps: torch.optim.AdamW([{"params": p} for p in ps]))


def step_time(build, package, on_gpu_path, steps):
    callbacks, stopwatch = [package.GradientRelease(strict=True)] if package else [], models.Stopwatch()
    sizes = import_module(f"{package.__name__}.backward.collectors").BUNDLE_BYTES if package else {"cuda": 0}
    with mock.patch.dict(sizes, {"cpu": sizes["cuda"] // SHRINK**2} if on_gpu_path else {}):
        models.fit(build(), steps, [*callbacks, stopwatch])
    return median(stopwatch.steps()) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    other_checkout.add_argument(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    import_module("numba")  # so that it measures the norms, in one call as Triton would
    packages = [None, lightning_stable_opt, *([other_checkout.load(args.against)] if args.against else [])]
    rows = {
        "GPT-2 on the GPU path, torch's AdamW": (gpt2, True, 40),
        "300 groups of one tensor, torch's AdamW": (partial(many_groups, 300), False, 15),
        "3,000 such groups": (partial(many_groups, 3000), False, 6),
    }
    print(describe_machine())
    print(
        "| Model | Step without the callback, ms | Added, ms |"
        + " By the other checkout |" * bool(args.against)
    )
    print("|---" * (len(packages) + 1) + "|")
    for name, (build, *how) in rows.items():
        rounds = [[step_time(build, package, *how) for package in packages] for _ in range(args.rounds)]
        plain, *others = map(median, zip(*rounds, strict=True))
        print(f"| {name} | {plain:.1f} |" + "".join(f" {each - plain:.1f} |" for each in others), flush=True)


if __name__ == "__main__":
    main()
