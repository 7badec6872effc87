"""Where the CPU step's time goes, how it grows with size, and what a new process pays to start."""

import subprocess
import sys
from statistics import median

from benchmarks.step_time import ADAM, CASES, stepper
from benchmarks.timing import describe_machine, interleaved
from lightning_stable_opt import StableAdamW
from lightning_stable_opt.kernels.numba_backend import NumbaBackend

FIRST_STEP = """
import sys, time, torch
param = torch.ones(100_000)
param.grad = param.clone()
torch.optim.AdamW([param], fused=True).step()  # torch's own first step imports much: that is not ours
start = time.perf_counter()
from lightning_stable_opt import StableAdamW
StableAdamW([param], lr=0.1).step()
print(time.perf_counter() - start)
"""


def phases(field, sizes, dtype):
    """The whole step, its Python alone, and each pass alone over the whole model."""
    step, fused = (stepper(field("cpu")[name], sizes, dtype) for name in ("ours", "torch fused"))
    step()
    run, calls = NumbaBackend._run, []
    NumbaBackend._run = lambda self, passes, batch, stats: (
        calls.append((self, batch)) or run(self, passes, batch, stats)
    )
    step()
    NumbaBackend._run = run
    backend, batch = calls[0]
    stats, kernels = backend.measure(batch), backend._schedule

    def python_alone():
        backend._schedule = lambda *arguments: None
        step()
        backend._schedule = kernels

    contenders = {"whole": step, "Python": python_alone}
    contenders |= {"measure": lambda: backend.measure(batch), "apply": lambda: backend.apply(batch, stats)}
    # torch's step runs before each, as the yardstick and to take the caches from the one before.
    turns = {}
    for name, function in contenders.items():
        turns |= {f"torch before {name}": fused, name: function}
    times = interleaved(turns, 11)
    yardstick = median(times[f"torch before {name}"] for name in contenders)
    return [times[name] / yardstick for name in contenders]


def main():
    print(describe_machine())
    print("| × torch fused | Whole step | Python | Measure alone | Apply alone |\n|---|---|---|---|---|")
    for algorithm, model, field, sizes, dtype in CASES.values():
        cells = " | ".join(f"{ratio:.2f}" for ratio in phases(field, sizes(), dtype))
        print(f"| {algorithm}, {model}, {str(dtype).removeprefix('torch.')} | {cells} |", flush=True)

    def build(params):
        return StableAdamW(params, **ADAM)

    for label, small, large in (
        ("tensors (1,000 to 10,000 of 2,048 elements)", [(2048,)] * 1000, [(2048,)] * 10_000),
        ("elements (10 tensors of 2M to 20M)", [(2_000_000,)] * 10, [(20_000_000,)] * 10),
    ):
        times = interleaved({"small": stepper(build, small), "large": stepper(build, large)}, 11)
        print(f"Ten times the {label}: {times['large'] / times['small']:.1f} times as long")

    seconds = [float(subprocess.check_output([sys.executable, "-c", FIRST_STEP])) for _ in range(5)]
    print(f"Import and first step of a new process, from the compile cache: {median(seconds):.2f} s")


if __name__ == "__main__":
    main()
