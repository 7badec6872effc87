"""Every kernel variant builds for real GPUs, and its assembly is what the design relies on.

Kernels are defined either for the interpreter or for the compiler, so this file runs itself as a script in a
process without TRITON_INTERPRET. There a stand-in driver names the target, and the back end's own calls go
through Triton's argument binding and compiler, stopping just short of the launch.
"""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from lightning_stable_opt.kernels import probe
from lightning_stable_opt.kernels.algorithms import ADD_TO_SUM, CLOSING, DECODE_SUM, NORMS
from lightning_stable_opt.kernels.spec import COLUMNS, Batch, Kind
from tests.kernels.kinds import ADAM, BF16, CPU, F16, F32, I8, LARS, kind_of, sum_kinds

triton = pytest.importorskip("triton")

from lightning_stable_opt.kernels import triton_backend  # noqa: E402

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
PATTERNS = {
    "cuda": {
        "wide_loads": r"ld\.global\S*\.v4\.[bf]32",
        "wide_stores": r"st\.global\S*\.v4\.[bf]32",
        "atomics": r"\b(atom|red)\.",
        "spills": r"\b(ld|st)\.local",
    },
    "hip": {
        "wide_loads": r"global_load_dwordx4",
        "wide_stores": r"global_store_dwordx4",
        "atomics": r"\b(global|buffer|flat)_atomic|\bds_(add|cmpst)",
        "spills": r"\bscratch_(load|store)",
    },
}
# AMD's code generator also merges accesses to the table and to stats, which could hide a narrow one above.
# Before that, in LLVM's IR, every 16-byte access is to a tensor.
AMD_IR = r"{} <(4 x float|8 x half|8 x i16)>.* ptr addrspace\(1\) .*align 16"


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_compiles_once_with_wide_accesses_and_no_atomics(target, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.path.abspath(f"{__file__}/../../..")  # the package need not be installed
    command = [sys.executable, __file__, target, tmp_path / "facts.json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if "TRITON_HIP_LLD_PATH" in done.stderr:
        pytest.skip("this Triton has no linker for AMD; point TRITON_HIP_LLD_PATH at an ld.lld")
    assert done.returncode == 0, done.stderr
    check_facts(json.loads((tmp_path / "facts.json").read_text()))


def check_facts(facts):
    kernels = [variant["kernel"] for variant in facts.values()]
    assert {kernel: kernels.count(kernel) for kernel in kernels} == {
        "stableadamw_measure": 11,
        "stableadamw_apply": 15,
        "lars_measure": 5,
        "lars_apply": 17,
        "block_measure": 9,
        "block_reduce": 1,
    }
    for name, variant in facts.items():
        # Later launches go straight to the first one's machine code.
        assert variant["builds"] == 1, f"{name} was compiled again for other sizes, rules or addresses"
        assert variant["atomics"] == variant["spills"] == 0, name
        assert not variant["fuses"], name
        if variant["has_blocks"]:
            # A thread's eight codes are half a wide access, so only weights and gradients count here.
            assert variant["wide_stores" if variant["decodes"] else "wide_loads"] >= 1, name
        elif variant["kernel"] != "block_reduce":
            loads, stores = variant["wide_needed"]
            assert variant["wide_loads"] >= loads and variant["wide_stores"] >= stores, name
            assert variant["wide_for_tensors"] == [loads, stores], name
        if variant["kernel"].endswith("measure"):
            # One copy of each sum for aligned and misaligned blocks, so one order of summation.
            assert variant["sums"] == 4, name


class CompileOnly:
    """Stands in for a kernel and for its machine code, and keeps what Triton finds to suit each launch."""

    def __init__(self, kernel):
        self.kernel, self.builds, self.options = kernel, {}, {}

    def __getitem__(self, grid):
        def compile_(*arguments, **options):
            self.options = options or self.options
            build = self.kernel.run(*arguments, grid=grid, warmup=True, **self.options)
            self.builds[build.hash] = build
            # Machine code takes no options, but a grid in three dimensions and every argument by position.
            assert options or (len(grid), len(arguments)) == (3, len(build.src.signature))
            return self

        return compile_


def bytes_moved(kernel, kind):
    """How many bytes a kernel reads and writes for each element."""
    sizes = {slot.key: slot.encoding.dtype.itemsize for slot in kind.tensors}
    measured = {"lars_measure": "weight", "stableadamw_measure": "exp_avg_sq"}
    if kernel.endswith("measure"):
        return sizes["grad"] + sizes.get(measured.get(kernel), 0) * (2 if kind.algorithm is CLOSING else 1), 0
    return sum(sizes.values()), sum(sizes.values()) - sizes["grad"]


def exercise(backend, kind):
    """Make the calls that Triton would specialise if it could: counts of 1 and 16, and odd addresses."""
    for count, size, clipping in [(1, 1, None), (16, 4096, probe.CLIPPING), (3, 7, None)]:
        scalars = (count, *kind.algorithm.examples[0][1:])[: len(kind.algorithm.examples[0])]
        batch = Batch.of(kind, [probe.sample(kind, scalars, size)] * count, clipping)
        backend.measure(batch)
        if kind.algorithm.updates:
            backend.step(batch)
            backend.apply(batch, torch.zeros(count + 1, COLUMNS, dtype=torch.float64)[1:])


def compile_all(target):
    from triton.backends.compiler import GPUTarget

    vendor, _, warp_size = TARGETS[target]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*TARGETS[target]),
        )
    )
    triton_backend._running_on = lambda device: contextlib.nullcontext()
    triton_backend._WARPS = 4 if vendor == "hip" else 8
    seen, launch = {}, triton_backend.Variant.launch

    def compile_only(variant, *arguments):
        if not isinstance(variant.kernel, CompileOnly):
            key, fresh = (variant.kernel, variant.constants), CompileOnly(variant.kernel)
            _, variant.kernel, _ = seen.setdefault(key, (variant, fresh, kind))
        launch(variant, *arguments)

    triton_backend.Variant.launch = compile_only
    kinds = [Kind(NORMS, CPU, weight, ()) for weight in triton_backend.WEIGHT_DTYPES]
    for weight, state, compensated in itertools.product(
        triton_backend.WEIGHT_DTYPES, (None, F32, BF16), (0, 1)
    ):
        if not (compensated and weight is F32):
            kinds += [
                kind_of(rule, weight, state, compensated, CPU) for rule in (LARS, ADAM)[: 2 if state else 1]
            ]
    coded = [(ADAM, F32, 0), (ADAM, BF16, 0), (ADAM, BF16, 1), (LARS, F32, 0), (LARS, F16, 1)]
    kinds += [kind_of(rule, weight, I8, compensated, CPU) for rule, weight, compensated in coded]
    kinds += [
        kind_of(ADAM, BF16, state, True, CPU)._replace(algorithm=CLOSING) for state in (BF16, torch.int8)
    ]
    kinds += [kind for weight in triton_backend.WEIGHT_DTYPES for kind in sum_kinds(weight, CPU)]
    for kind in kinds:
        exercise(triton_backend.TritonBackend(kind), kind)

    facts = {}
    for variant, recorder, kind in seen.values():
        build = next(iter(recorder.builds.values()))
        assembly = build.asm["ptx" if vendor == "cuda" else "amdgcn"]
        name = recorder.kernel.fn.__name__
        kernel = f"{kind.algorithm.name if kind.algorithm.updates and name != 'reduce' else 'block'}_{name}"
        per_thread = triton_backend.block.BLOCK.value // (variant.warps * warp_size)
        counts = {name: len(re.findall(pattern, assembly)) for name, pattern in PATTERNS[vendor].items()}
        wide = [counts["wide_loads"], counts["wide_stores"]]
        if vendor == "hip":
            wide = [len(re.findall(AMD_IR.format(access), build.asm["llir"])) for access in ("load", "store")]
        facts[f"{kernel}{variant.constants}"] = {
            "kernel": kernel,
            "has_blocks": kind.has_blocks,
            "decodes": kind.algorithm is DECODE_SUM,
            "builds": len(recorder.builds),
            "fuses": build.metadata.enable_fp_fusion,
            # Encoding also finds each block's largest element, in both arms.
            "sums": build.asm["ttgir"].count('"tt.reduce"') - 2 * (kind.algorithm is ADD_TO_SUM),
            "wide_needed": [size * per_thread / 16 for size in bytes_moved(kernel, kind)],
            "wide_for_tensors": wide,
            **counts,
        }
    return facts


if __name__ == "__main__":
    with open(sys.argv[2], "w") as file:
        json.dump(compile_all(sys.argv[1]), file)
