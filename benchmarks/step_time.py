"""The optimizer step, norms included, beside torch's fused step and every peer."""

import math
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

import lightning_stable_opt
from benchmarks import other_checkout, running, shapes
from benchmarks.peers import timm_lars
from benchmarks.running import fused_backend
from benchmarks.timing import describe_machine, interleaved

ADAM = {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 1e-2, "eps": 1e-6}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}
NO_PEERS = ("ours", "torch fused", "other")


def stableadamw_field(device, package=lightning_stable_opt):
    """Builders of optimizers. A peer's name starts with that of its package."""

    def peer(name, **options):
        return lambda p: import_module(name).StableAdamW(p, **options, **ADAM)

    return {
        "ours": lambda p: package.StableAdamW(p, backend=fused_backend(device), **ADAM),
        "torch fused": lambda p: torch.optim.AdamW(p, fused=True, **ADAM),
        "optimi": peer("optimi", triton=device != "cpu"),
        "optimi foreach": peer("optimi", triton=False, foreach=True),
        "pytorch_optimizer": peer("pytorch_optimizer", foreach=False),
        "pytorch_optimizer foreach": peer("pytorch_optimizer", foreach=True),
    }


def lars_field(device, package=lightning_stable_opt):
    return {
        "ours": lambda p: package.LARS(p, backend=fused_backend(device), **SGD),
        "torch fused": lambda p: torch.optim.SGD(p, fused=True, **SGD),
        "timm": lambda p: timm_lars()(p, foreach=False, **SGD),
        "timm foreach": lambda p: timm_lars()(p, foreach=True, **SGD),
    }


def smallest_field(device, package=lightning_stable_opt):
    """Our smallest mode has bfloat16 weights, and the others keep float32."""
    return {
        "ours": lambda p: package.StableAdamW(
            narrowed(p), state_dtype=torch.int8, kahan_sum=False, backend=fused_backend(device), **ADAM
        ),
        "torch fused": lambda p: torch.optim.AdamW(p, fused=True, **ADAM),
        "bitsandbytes": lambda p: import_module("bitsandbytes").optim.AdamW8bit(p, **ADAM),
    }


def narrowed(params):
    result = [param.detach().bfloat16().requires_grad_() for param in params]
    for narrow, param in zip(result, params, strict=True):
        narrow.grad = param.grad.bfloat16()
    return result


SMALLEST = "StableAdamW, ours in bfloat16 and int8"
CASES = {
    "adam-resnet": ("StableAdamW", "ResNet-50", stableadamw_field, shapes.resnet50, torch.float32),
    "adam-gpt2": ("StableAdamW", "GPT-2 124M", stableadamw_field, shapes.gpt2, torch.float32),
    "adam-gpt2-bf16": ("StableAdamW", "GPT-2 124M", stableadamw_field, shapes.gpt2, torch.bfloat16),
    "adam-small": (
        "StableAdamW",
        "1000 small tensors",
        stableadamw_field,
        shapes.small_tensors,
        torch.float32,
    ),
    "adam-gpt2-int8": (SMALLEST, "GPT-2 124M", smallest_field, shapes.gpt2, torch.float32),
    "lars-resnet": ("LARS", "ResNet-50", lars_field, shapes.resnet50, torch.float32),
    "lars-gpt2": ("LARS", "GPT-2 124M", lars_field, shapes.gpt2, torch.float32),
}


def transformer_cases(width, depth):
    sizes = partial(shapes.transformer, width, depth)
    model = shapes.describe(sizes())
    return {
        "adam-transformer": ("StableAdamW", model, stableadamw_field, sizes, torch.float32),
        "adam-transformer-bf16": ("StableAdamW", model, stableadamw_field, sizes, torch.bfloat16),
        "adam-transformer-int8": (SMALLEST, model, smallest_field, sizes, torch.float32),
        "lars-transformer": ("LARS", model, lars_field, sizes, torch.float32),
    }


def stepper(build, sizes, dtype=torch.float32, device="cpu"):
    """A function that takes one step, with parameters and gradients of its own."""
    torch.manual_seed(0)
    params = [torch.empty(size, dtype=dtype, device=device).uniform_(-0.05, 0.05) for size in sizes]
    for param in params:
        param.requires_grad_().grad = torch.empty_like(param).uniform_(-0.01, 0.01)
    optimizer = build(params)

    def step():
        optimizer.step()
        return getattr(optimizer, "grad_norms", None)

    return step


def side_by_side(builders, make_step, args):
    steps = {name: make_step(build) for name, build in builders.items()}
    if "other" in steps:  # a step's time depends on what ran before it, so both checkouts follow torch's
        fused = steps["torch fused"]
        steps = {"before other": fused, "other": steps["other"], "torch fused": fused} | steps
    times = interleaved(steps, args.rounds, args.device)
    return {name: times[name] for name in builders}


def one_by_one(builders, make_step, args, attempts):
    def alone(name):
        return interleaved({name: make_step(builders[name])}, args.rounds, args.device)[name]

    times = {name: attempts.run(name, partial(alone, name), name not in NO_PEERS) for name in builders}
    return {name: seconds for name, seconds in times.items() if seconds}


def row(case, other, args, attempts):
    algorithm, model, field, sizes, dtype = case
    builders = {}
    for name, build in field(args.device).items():
        if name in NO_PEERS or (not args.no_peers and find_spec(name.split()[0])):
            builders[name] = build
        elif not args.no_peers:
            attempts.not_installed(name.split()[0])
    if other:
        builders["other"] = field(args.device, other)["ours"]
    make_step = partial(stepper, sizes=sizes(), dtype=dtype, device=args.device)
    if args.one_by_one:
        times = one_by_one(builders, make_step, args, attempts)
    else:
        times = side_by_side(builders, make_step, args)

    ours, fused, theirs = (times.pop(name, math.nan) for name in NO_PEERS)
    best = min(times, key=times.get, default=None)
    cells = [algorithm, f"{model}, {str(dtype).removeprefix('torch.')}", f"{ours * 1e3:.1f}"]
    cells += [f"{ours / fused:.2f}", f"{times[best] / ours:.1f} ({best})" if best else ""]
    return cells + [f"{theirs / fused:.2f}"] * bool(other)


def main():
    parser = running.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *transformer_cases(0, 0)], default=list(CASES))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-peers", action="store_true", help="time only ours and torch's fused step")
    other_checkout.add_argument(parser)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*foreach.*deprecated")
    other = args.against and other_checkout.load(args.against)
    cases = CASES | transformer_cases(args.width, args.depth)

    print(describe_machine(args.device))
    columns = ["Step", "Shapes", "Ours, ms", "× torch fused", "× faster than the best peer"]
    columns += ["The other checkout, × torch fused"] * bool(other)
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with running.Attempts() as attempts:
        for name in args.cases:
            print(f"| {' | '.join(row(cases[name], other, args, attempts))} |", flush=True)


if __name__ == "__main__":
    main()
