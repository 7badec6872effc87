"""Peak bytes per parameter under a Trainer.

The suites are a 12-layer MLP of 50M parameters with almost no activations, the same on two ranks, and a
25M-parameter transformer with the settings of a real run.

Each variant runs in processes of its own. On a CPU the figure is the peak resident memory above that of the
same process after a tiny model has gone the same way, so imports and compilation do not count. Linux only.
On a GPU it is the peak of what torch has allocated.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from benchmarks import models, running
from benchmarks.timing import describe_machine
from lightning_stable_opt import LARS, GradientRelease, StableAdamW


class OptimiRelease(L.Callback):
    def on_train_start(self, trainer, module):
        import_module("optimi").prepare_for_gradient_release(module, trainer.optimizers[0])


class Sharded(models.Subject):
    def configure_model(self):
        for module in [*self.net, self.net]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def ours(params, algorithm=StableAdamW, lr=1e-4, **options):
    params = list(params)
    return algorithm(params, lr, backend=running.fused_backend(params[0].device), **options)


lars = partial(ours, algorithm=LARS, lr=0.1, momentum=0.9, weight_decay=1e-4)


def fused(params):
    return torch.optim.AdamW(params, 1e-4, fused=True)


def released_optimi(params):
    params = list(params)
    return import_module("optimi").StableAdamW(params, 1e-4, triton=params[0].is_cuda, gradient_release=True)


class ClearEarly(L.Callback):
    """The fair baseline: one line of the user's own frees the last step's gradients ahead of the forward."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches == 0:
            module.zero_grad()


class Variant(NamedTuple):
    build: Callable
    callback: Callable | None = None
    options: Mapping = {}  # of the Trainer
    tokens: int | None = None  # in a batch of the transformer, for each 512 of its width; None for the MLP


def eight_bits(**options):
    return partial(ours, state_dtype=torch.int8, **options)


DDP, FSDP = {"strategy": "ddp", "devices": 2}, {"strategy": "fsdp", "devices": 2}
CLIP = {"gradient_clip_val": 1.0}
FOUR = CLIP | {"accumulate_grad_batches": 4}
BF16 = FOUR | {"precision": "bf16-true"}
inexact = partial(GradientRelease, exact=False)
SUITES = {
    "mlp": {
        "StableAdamW with release": Variant(ours, GradientRelease),
        "StableAdamW": Variant(ours),
        "optimi with release": Variant(released_optimi, OptimiRelease),
        "torch's fused AdamW with release": Variant(fused, GradientRelease),
        "torch's fused AdamW": Variant(fused),
        "torch's fused AdamW, cleared early": Variant(fused, ClearEarly),
        "LARS with release": Variant(lars, GradientRelease),
    },
    "distributed": {
        "DDP, StableAdamW with release": Variant(ours, GradientRelease, DDP),
        "DDP, StableAdamW": Variant(ours, None, DDP),
        "DDP, torch's fused AdamW": Variant(fused, None, DDP),
        "FSDP2, StableAdamW with release": Variant(ours, GradientRelease, FSDP),
        "FSDP2, StableAdamW": Variant(ours, None, FSDP),
    },
    "transformer": {
        "plain: fused AdamW": Variant(fused, None, {}, 64),
        "plain: fused AdamW and the callback": Variant(fused, GradientRelease, {}, 64),
        "plain: StableAdamW with release": Variant(ours, GradientRelease, {}, 64),
        "plain: the same in 8 bits": Variant(eight_bits(), GradientRelease, {}, 64),
        "plain: optimi with release": Variant(released_optimi, OptimiRelease, {}, 64),
        "plain: LARS with release": Variant(lars, GradientRelease, {}, 64),
        "clipping: fused AdamW": Variant(fused, None, CLIP, 448),
        "clipping: fused AdamW, cleared early": Variant(fused, ClearEarly, CLIP, 448),
        "clipping: fused AdamW and the callback": Variant(fused, GradientRelease, CLIP, 448),
        "clipping: fused AdamW, exact=False": Variant(fused, inexact, CLIP, 448),
        "clipping: StableAdamW, exact=False": Variant(ours, inexact, CLIP, 448),
        "clipping: the same in 8 bits": Variant(eight_bits(), inexact, CLIP, 448),
        "4 micro-batches: fused AdamW": Variant(fused, None, FOUR, 64),
        "4 micro-batches: fused AdamW and the callback": Variant(fused, GradientRelease, FOUR, 64),
        "4 micro-batches: fused AdamW, exact=False": Variant(fused, inexact, FOUR, 64),
        "4 micro-batches: StableAdamW, exact=False": Variant(ours, inexact, FOUR, 64),
        "4 micro-batches: the same in 8 bits": Variant(eight_bits(), inexact, FOUR, 64),
        "4 micro-batches: the same with compress=False": Variant(
            eight_bits(), partial(inexact, compress=False), FOUR, 64
        ),
        "4 micro-batches, bf16-true: fused AdamW": Variant(fused, None, BF16, 64),
        "4 micro-batches, bf16-true: 8 bits, exact=False": Variant(eight_bits(), inexact, BF16, 64),
        "4 micro-batches, bf16-true: the same without Kahan": Variant(
            eight_bits(kahan_sum=False), inexact, BF16, 64
        ),
    },
}
VARIANTS = {name: variant for suite in SUITES.values() for name, variant in suite.items()}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(name, args, tiny=False):
    """Returns the number of parameters, and the stopwatch."""
    build, callback, options, tokens = VARIANTS[name]
    if tokens:
        width, depth = (96, min(args.depth, 8)) if tiny else (args.width, args.depth)
        net = models.transformer(tokens * max(width // 512, 1), width, depth, args.device)
    else:
        net = models.mlp(192 if tiny else 2048)
    sharded = options.get("strategy") == "fsdp"
    model = (Sharded if sharded else models.Subject)(*net, build)
    count = sum(param.numel() for param in model.parameters())
    options = options | ({"strategy": ModelParallelStrategy(2, 1)} if sharded else {})
    stopwatch = models.Stopwatch()
    callbacks = [callback(), stopwatch] if callback else [stopwatch]
    models.fit(model, 3 if tiny else args.steps, callbacks, args.device, **options)
    return count, stopwatch


def measure(name, args):
    """Peak bytes per parameter, and the seconds of a step."""
    train(name, args, tiny=True)
    gc.collect()
    if args.device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    count, stopwatch = train(name, args)
    peak = resident("VmHWM") if args.device == "cpu" else torch.cuda.max_memory_allocated()
    return (peak - before) / count, median(stopwatch.steps())


def launch(name, steps, args, **environment):
    command = ["-m", "benchmarks.memory", f"--variant={name}", f"--steps={steps}", f"--device={args.device}"]
    command += [f"--width={args.width}", f"--depth={args.depth}"]
    if "strategy" in VARIANTS[name].options:
        command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *command]
    result = subprocess.run(
        [sys.executable, *command], env=os.environ | environment, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"its process ended with {result.returncode}\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def print_table(names, args, attempts):
    rounds = [
        {name: launch(name, 15, args)[1] for name in names} for _ in range(args.rounds * args.distributed)
    ]
    print(describe_machine(args.device))
    print("| Variant | Peak bytes per parameter |" + (" Step, ms |\n|---" if rounds else "\n") + "|---|---|")
    # A fixed threshold makes glibc hand freed tensors back at once. That slows allocation, so times are
    # taken in other processes.
    allocator = {} if args.default_allocator else {"MALLOC_MMAP_THRESHOLD_": "65536"}
    apart = partial(launch, steps=args.steps, **allocator)
    for name in names:
        run = partial(measure if args.one_by_one else apart, name, args=args)
        if result := attempts.run(name, run, peer="optimi" in name):
            step = f" {median(times[name] for times in rounds) * 1e3:.0f} |" if rounds else ""
            print(f"| {name} | {result[0]:.2f} |{step}", flush=True)


def main():
    parser = running.parser(__doc__)
    parser.add_argument(
        "--distributed", action="store_true", help="two ranks under DDP and FSDP2, with times"
    )
    parser.add_argument("--transformer", action="store_true", help="with clipping and accumulation")
    parser.add_argument("--rounds", type=int, default=3, help="of timing, with --distributed")
    parser.add_argument("--variant", help=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--default-allocator", action="store_true", help="count what glibc keeps for reuse")
    args = parser.parse_args()
    if args.one_by_one and args.distributed:
        parser.error("--distributed needs processes of its own, so it cannot go with --one-by-one")
    if args.variant:
        result = measure(args.variant, args)
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps(result))
        return

    names = list(SUITES["distributed" if args.distributed else "transformer" if args.transformer else "mlp"])
    with running.Attempts() as attempts:
        if not (args.distributed or find_spec("optimi")):
            names = [name for name in names if "optimi" not in name]
            attempts.not_installed("optimi")
        print_table(names, args, attempts)


if __name__ == "__main__":
    main()
