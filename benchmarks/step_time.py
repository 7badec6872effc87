"""The optimizer step, norms included, beside torch's fused step and every peer."""

import argparse
import warnings
from importlib import import_module
from importlib.util import find_spec

import torch

import lightning_stable_opt
from benchmarks import other_checkout, shapes
from benchmarks.peers import timm_lars
from benchmarks.timing import describe_machine, interleaved

ADAM = {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 1e-2, "eps": 1e-6}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}


def stableadamw_field(gpu, package=lightning_stable_opt):
    """Builders of optimizers. A peer's name starts with that of its package."""

    def peer(name, **options):
        return lambda p: import_module(name).StableAdamW(p, **options, **ADAM)

    return {
        "ours": lambda p: package.StableAdamW(p, **ADAM),
        "torch fused": lambda p: torch.optim.AdamW(p, fused=True, **ADAM),
        "optimi": peer("optimi", triton=gpu),
        "optimi foreach": peer("optimi", triton=False, foreach=True),
        "pytorch_optimizer": peer("pytorch_optimizer", foreach=False),
        "pytorch_optimizer foreach": peer("pytorch_optimizer", foreach=True),
    }


def lars_field(gpu, package=lightning_stable_opt):
    return {
        "ours": lambda p: package.LARS(p, **SGD),
        "torch fused": lambda p: torch.optim.SGD(p, fused=True, **SGD),
        "timm": lambda p: timm_lars()(p, foreach=False, **SGD),
        "timm foreach": lambda p: timm_lars()(p, foreach=True, **SGD),
    }


def smallest_field(gpu, package=lightning_stable_opt):
    """Our smallest mode has bfloat16 weights, and the others keep float32."""
    return {
        "ours": lambda p: package.StableAdamW(narrowed(p), state_dtype=torch.int8, kahan_sum=False, **ADAM),
        "torch fused": lambda p: torch.optim.AdamW(p, fused=True, **ADAM),
        "bitsandbytes": lambda p: import_module("bitsandbytes").optim.AdamW8bit(p, **ADAM),
    }


def narrowed(params):
    result = [param.detach().bfloat16().requires_grad_() for param in params]
    for narrow, param in zip(result, params, strict=True):
        narrow.grad = param.grad.bfloat16()
    return result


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
    "adam-gpt2-int8": (
        "StableAdamW, ours in bfloat16 and int8",
        "GPT-2 124M",
        smallest_field,
        shapes.gpt2,
        torch.float32,
    ),
    "lars-resnet": ("LARS", "ResNet-50", lars_field, shapes.resnet50, torch.float32),
    "lars-gpt2": ("LARS", "GPT-2 124M", lars_field, shapes.gpt2, torch.float32),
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-peers", action="store_true", help="time only ours and torch's fused step")
    other_checkout.add_argument(parser)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*foreach.*deprecated")
    other, gpu = args.against and other_checkout.load(args.against), args.device != "cpu"

    print(describe_machine(args.device))
    columns = ["Step", "Shapes", "Ours, ms", "× torch fused", "× faster than the best peer"]
    columns += ["The other checkout, × torch fused"] * bool(other)
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in args.cases:
        algorithm, model, field, sizes, dtype = CASES[case]
        builders = dict(list(field(gpu).items())[: 2 if args.no_peers else None])
        builders = {
            name: build for name, build in builders.items() if name == "ours" or find_spec(name.split()[0])
        }
        contenders = {name: stepper(build, sizes(), dtype, args.device) for name, build in builders.items()}
        if other:  # a step's time depends on what ran before it, so both checkouts follow torch's
            theirs, fused = (
                stepper(field(gpu, other)["ours"], sizes(), dtype, args.device),
                contenders["torch fused"],
            )
            contenders = {"before other": fused, "other": theirs, "torch fused": fused} | contenders
            del theirs, fused
        times = interleaved(contenders, args.rounds, args.device)
        times.pop("before other", None)
        del contenders
        ours, fused = times.pop("ours"), times.pop("torch fused")
        last = f" {times.pop('other') / fused:.2f} |" if other else ""
        best = min(times, key=times.get, default=None)
        lead = f"{times[best] / ours:.1f} ({best})" if best else ""
        label = f"{model}, {str(dtype).removeprefix('torch.')}"
        print(f"| {algorithm} | {label} | {ours * 1e3:.1f} | {ours / fused:.2f} | {lead} |{last}", flush=True)


if __name__ == "__main__":
    main()
