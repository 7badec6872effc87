"""A whole Trainer step on a transformer, by default of 25M parameters: release, clipping and norms.

Each variant trains in a process of its own. They take turns step by step, so that drift hits all alike.
With --one-by-one they train one after another, and the host does not wait for a GPU between steps.
"""

import math
import multiprocessing
import re
import tempfile
import time
from functools import partial
from statistics import mean, median

import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_stable_opt
from benchmarks import models, other_checkout, running
from benchmarks.timing import describe_machine

BASELINE, SILENT = "torch's fused AdamW, no norms", "release, no norms"
CLIP = {"gradient_clip_val": 1.0}
FOUR = CLIP | {"accumulate_grad_batches": 4}
OTHER = "the other checkout: "
# Each takes the package, and gives callbacks and Trainer options.
VARIANTS = {
    BASELINE: lambda ours: ([], {}),
    SILENT: lambda ours: ([ours.GradientRelease(log_norms=False)], {}),
    "release and norms": lambda ours: ([ours.GradientRelease()], {}),
    "release and per_layer": lambda ours: (
        [ours.GradientRelease(), ours.GradNormMonitor(per_layer=True)],
        {},
    ),
    "norms, no release": lambda ours: ([ours.GradNormMonitor()], {}),
    "torch's fused AdamW, release and norms": lambda ours: ([ours.GradientRelease()], {}),
    "clip by norm, exact=False": lambda ours: ([ours.GradientRelease(exact=False)], CLIP),
    "clip by norm, deferred": lambda ours: ([ours.GradientRelease()], CLIP),
    "clip by norm, two_pass": lambda ours: ([ours.GradientRelease(two_pass=True)], CLIP),
    "torch's fused AdamW, clip, 4 micro-batches": lambda ours: ([], FOUR),
    "torch's fused AdamW, clip, 4 micro-batches, exact=False": lambda ours: (
        [ours.GradientRelease(exact=False)],
        FOUR,
    ),
    "exact=False, clip, 4 micro-batches": lambda ours: ([ours.GradientRelease(exact=False)], FOUR),
    "compress=False, clip, 4 micro-batches": lambda ours: (
        [ours.GradientRelease(exact=False, compress=False)],
        FOUR,
    ),
}


def possible(precision):
    """Under mixed precision, Lightning refuses to clip for a fused optimizer."""
    return [name for name in VARIANTS if not ("mixed" in precision and "fused AdamW, clip" in name)]


def train(name, args, timer):
    """Returns whether gradients were released, since `fit` hides the warning that they were not."""
    ours = other_checkout.load(args.against) if name.startswith(OTHER) else lightning_stable_opt
    name = name.removeprefix(OTHER)

    def build(params):
        if name.startswith("torch"):
            return torch.optim.AdamW(params, 1e-4, fused=True)
        return ours.StableAdamW(params, 1e-4, backend=running.fused_backend(args.device))

    callbacks, options = VARIANTS[name](ours)
    model = models.Subject(*models.transformer(args.tokens, args.width, args.depth, args.device), build)
    with tempfile.TemporaryDirectory() as folder:
        options = options | {"logger": CSVLogger(folder), "log_every_n_steps": args.log_every}
        models.fit(model, args.steps, [*callbacks, timer], args.device, precision=args.precision, **options)
    releases = (callback for callback in callbacks if isinstance(callback, ours.GradientRelease))
    return "".join("on" if release.status.active else "deferred" for release in releases)


def train_in_turns(name, args, pipe):
    def wait_for_turn():
        pipe.send(None)
        pipe.recv()

    train(name, args, stopwatch := models.Stopwatch(wait_for_turn))
    pipe.send((stopwatch.steps(), stopwatch.outside()))


def take_turns(names, args):
    """Each variant's times for whole steps, and for their parts outside forward and backward."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        context.Process(target=train_in_turns, args=(name, args, theirs), daemon=True).start()
        theirs.close()
        pipes[name].recv()
    times = {}
    for _ in range(args.steps):
        for name, pipe in pipes.items():
            time.sleep(0.03)  # the last process's threads spin for a while before they sleep
            pipe.send(None)
            times[name] = pipe.recv()
    return times


def print_one_by_one(names, args):
    print("| Variant | Step, ms | × the first | Release |\n|---|---|---|---|")
    times = {}
    with running.Attempts() as attempts:
        for name in names:
            timer = models.Throughput(warm_up=args.log_every)  # the first logged step loads more kernels
            status = attempts.run(name, partial(train, name, args, timer))
            if status is not None:
                times[name] = timer.seconds
                ratio = times[name] / times.get(BASELINE, math.nan)
                print(f"| {name} | {times[name] * 1e3:.1f} | {ratio:.2f} | {status} |", flush=True)


def print_in_turns(names, args):
    times = take_turns(names, args)
    print("| Variant | Step, ms | × the first | Monitor's share |\n|---|---|---|---|")
    for name, (steps, outside) in times.items():
        ratio = median(ours / theirs for ours, theirs in zip(steps, times[BASELINE][0], strict=True))
        share = ""
        if name.startswith("release and") and SILENT in times:
            # The monitor works outside forward and backward. Timing that alone leaves out their noise.
            share = f"{(mean(outside) - mean(times[SILENT][1])) / median(steps):.2%}"
        print(f"| {name} | {median(steps) * 1e3:.0f} | {ratio:.2f} | {share} |")


def main():
    parser = running.parser(__doc__)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--steps", type=int, default=103)
    parser.add_argument("--tokens", type=int, default=128, help="in a batch; a multiple of 64")
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--variants", type=int, default=len(VARIANTS), help="take only the first so many")
    parser.add_argument("--without", default="^$", metavar="PATTERN", help="leave these variants out")
    other_checkout.add_argument(parser)
    args = parser.parse_args()
    chosen = [
        name for name in possible(args.precision)[1 : args.variants] if not re.search(args.without, name)
    ]
    chosen += [OTHER + name for name in chosen if args.against and "release and norms" in name]
    if args.one_by_one and args.steps <= args.log_every:
        parser.error("with --one-by-one, --steps must exceed --log-every: that many steps warm up")

    print(describe_machine(args.device))
    (print_one_by_one if args.one_by_one else print_in_turns)([BASELINE, *chosen], args)


if __name__ == "__main__":
    main()
