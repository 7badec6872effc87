"""Describe the machine, and take a first step with each optimizer's fused back end."""

import argparse
import json
import os
import shutil
import subprocess
import time

import torch

from benchmarks.gpu_check.parts import FACTS, Facts
from benchmarks.gpu_check.processes import ROOT
from benchmarks.timing import describe_machine, wait_for


def first_line(*command):
    if not shutil.which(command[0]):
        return f"no {command[0]}"
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.partition("\n")[0]


def describe():
    """Print the table's first rows, and return the facts that the other parts depend on."""
    print("| What | Here |\n|---|---|")
    print(f"| Commit | {first_line('git', 'describe', '--always', '--dirty')} |")
    print(f"| Host | {describe_machine()} |")
    print(f"| C compiler, which Triton needs | {first_line(os.environ.get('CC', 'cc'), '--version')} |")
    print(f"| torch is built for | {torch.version.hip or torch.version.cuda or 'the CPU alone'} |")
    if not torch.cuda.is_available():
        return Facts(0, 0, False)
    print(f"| Driver | {first_line('nvidia-smi', '--query-gpu=driver_version', '--format=csv,noheader')} |")
    for number in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(number)
        size = f"{card.total_memory / 2**30:.0f} GiB"
        print(f"| GPU {number} | {card.name}, {size}, compute capability {card.major}.{card.minor} |")
    free, _ = torch.cuda.mem_get_info()
    print(f"| Free on GPU 0 | {free / 2**30:.1f} GiB |")
    return Facts(torch.cuda.device_count(), free, torch.cuda.is_bf16_supported(including_emulation=False))


def first_steps(device, backend):
    from lightning_stable_opt import LARS, StableAdamW  # only now, so that the facts outlast a fault in it

    for algorithm in StableAdamW, LARS:
        weight = torch.ones(10_000, device=device)
        weight.grad = torch.ones_like(weight)
        optimizer = algorithm([weight], lr=0.1, backend=backend)
        start = time.perf_counter()
        optimizer.step()
        wait_for(device)
        print(f"| {algorithm.__name__}'s first step, with {backend} | {time.perf_counter() - start:.1f} s |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    facts = describe()
    print(FACTS + json.dumps(facts), flush=True)
    if device == "cpu" or facts.gpus:
        first_steps(device, "numba" if device == "cpu" else "triton")


if __name__ == "__main__":
    main()
