"""What the check runs, and at what size."""

import json
import os
import re
import shutil
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks import shapes
from benchmarks.gpu_check.processes import ROOT

FACTS = "Facts: "  # starts the line on which `machine` prints them
TABLE = r"\| .* \|$|\|---|Left out: |Failed: "

WIDTH, DEPTH = 2048, 20  # 1B parameters
# Weights, gradients and moments take 16. The rest is for activations, or for a peer's temporaries.
_BYTES_PER_PARAMETER = 28

# The files that test the Triton back end on a GPU where there is one, and what else they import.
KERNEL_TESTS = {
    "tests/kernels/test_int8.py": (),
    "tests/kernels/test_probe.py": (),
    "tests/kernels/test_triton_backend.py": (),
    "tests/optim/test_compressed.py": (),
    "tests/optim/test_int8.py": (),
    "tests/optim/test_interface.py": (),
    "tests/optim/test_low_precision.py": (),
    "tests/optim/test_norm_limits.py": (),
    "tests/optim/test_parity.py": ("optimi", "timm"),
    "tests/optim/test_plan.py": (),
    "tests/optim/test_properties.py": ("optimi", "timm"),
    "tests/optim/test_sizes.py": (),
    "tests/plugin/test_one_pass.py": (),
}


class Facts(NamedTuple):
    gpus: int  # 0 in a rehearsal
    free_bytes: int  # on the first GPU
    has_bfloat16: bool


class Part(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    share: int  # of the time: about the seconds that it may need
    results: str = TABLE  # matches the lines of its output that go into the report
    must_say: str = ""
    notes: tuple[str, ...] = ()
    skipped: str = ""  # why it cannot run


def environment(rehearsal):
    # All ranks are on this machine, which may have no other interface and no name that resolves.
    defaults = (
        {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if os.uname().sysname == "Linux" else {}
    )
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",  # the user's own may need a plugin, or change the lines that the report reads
        "TRITON_INTERPRET": "0",
        "TORCH_NCCL_NAN_CHECK": "1",
    }
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return defaults | os.environ | settings | (on_cpu if rehearsal else {})


def machine(rehearsal):
    return Part("Describing the machine", ["-m", "benchmarks.gpu_check.machine", _device(not rehearsal)], 40)


def read_facts(output):
    found = re.search(f"^{FACTS}(.*)", output, re.MULTILINE)
    return found and Facts(*json.loads(found[1]))


def others(facts, folder):
    """The most telling come first. The last takes longest, and gets whatever time is left.

    A rehearsal collects all the tests, and runs one in each part: the test suite runs the rest.
    """
    gpu = facts.gpus > 0
    several = _distributed(gpu, max(facts.gpus, 2))
    return [
        _tests("GPU tests", ["tests/kernels/test_gpu.py", *([] if gpu else ["-k", "int32"])], 50),
        _one_device(facts),
        _distributed(gpu, 1),
        several._replace(skipped="there is only one GPU") if facts.gpus == 1 else several,
        _demo(gpu, folder),
        *_benchmarks(facts),
        _kernel_tests(gpu),
    ]


def _device(gpu):
    return "--device=cuda" if gpu else "--device=cpu"


def _lacking(*packages):
    missing = [name for name in packages if not find_spec(name)]
    return f"this Python lacks {' and '.join(missing)}" if missing else ""


def _tests(title, arguments, share, notes=()):
    # The project's own options need pytest-xdist.
    pytest = ["-m", "pytest", "-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider"]
    pytest += ["-q", "-rfEs", "--tb=short", "--disable-warnings"]
    results = r"FAILED |ERROR |SKIPPED |\d+ \w+.* in [\d.]+s"
    return Part(title, pytest + arguments, share, results, " passed", notes, _lacking("pytest", "triton"))


def _kernel_tests(gpu):
    lacking = {path: _lacking(*needs) for path, needs in KERNEL_TESTS.items()}
    notes = tuple(f"Left out: `{path}`, since {why}." for path, why in lacking.items() if why)
    chosen = "triton" if gpu else "triton and first_step_is_not_clipped"
    paths = [path for path, why in lacking.items() if not why]
    if any(lacking.values()):
        notes += ("Parity with float64 and with torch's optimizers is still checked, under GPU tests.",)
    return _tests("Triton's kernels against the references", ["-k", chosen, *paths], 90, notes)


def _one_device(facts):
    notes = (
        "Where a cell has two figures, the first is the ordinary run's and the second the released one's.",
    )
    if facts.gpus:
        arguments = ["--device=cuda", *([] if facts.has_bfloat16 else ["--without-bfloat16"])]
    elif shutil.which(os.environ.get("CXX", "c++")):
        arguments = ["--device=stand-in", "--width=64"]
        notes += ("This ran on the test suite's stand-in for an accelerator.",)
    else:
        arguments = ["--device=cpu", "--width=64"]
    return Part(
        "Each feature on one device", ["-m", "benchmarks.gpu_check.one_device", *arguments], 60, notes=notes
    )


def _distributed(gpu, ranks):
    arguments = ["-m", "benchmarks.gpu_check.distributed", _device(gpu), f"--ranks={ranks}"]
    title = f"DDP and FSDP2 on {'one rank' if ranks == 1 else 'several ranks'}"
    note = "The errors are against the same training in float64, in a plain loop in one process."
    return Part(title, arguments + ([] if gpu else ["--width=37"]), 60, notes=(note,))


def _demo(gpu, folder):
    program, notes = ["examples/language_model.py"], ()
    if why := _lacking("omegaconf"):
        program = ["-m", "benchmarks.gpu_check.demo_without_yaml"]
        notes = (f"The YAML file's settings are written out in Python, since {why}.",)
    return Part(
        "The demo",
        [*program, f"--steps={800 if gpu else 2}", f"--logs={folder}"],
        40,
        results="Validation loss|Back end|Gradients alive",
        must_say=f"Back end: {'triton' if gpu else 'numba'}. Gradient release: on",
        notes=notes,
    )


def _benchmarks(facts):
    gpu = facts.gpus > 0
    fitting = facts.free_bytes // (_BYTES_PER_PARAMETER * 12 * WIDTH**2)
    width, depth = (WIDTH, max(min(fitting, DEPTH), 1)) if gpu else (64, 1)
    model = f"The transformer has {shapes.describe(shapes.transformer(width, depth))}."
    if not gpu:
        model += " At this size the figures mean nothing."
    elif depth < DEPTH:
        model += " One of 1B would not fit in this card's free memory."

    def benchmark(title, module, *arguments):
        shared = [_device(gpu), "--one-by-one", f"--width={width}", f"--depth={depth}"]
        return Part(title, ["-m", f"benchmarks.{module}", *shared, *arguments], 60, notes=(model,))

    cases = ["adam-transformer", "adam-transformer-bf16", "adam-transformer-int8", "lars-transformer"]
    step = ["--cases", *cases, "adam-small"] if gpu else ["--rounds=1", "--cases", *cases]
    trainer = ["--steps=20", "--log-every=5"] if gpu else ["--steps=3", "--log-every=2"]
    # Without bfloat16 a card is so much slower that the full batch would outlast the time limit.
    trainer += [f"--tokens={2048 if facts.has_bfloat16 else 128}"]
    if facts.has_bfloat16 or not gpu:
        trainer += ["--precision=bf16-mixed"]
    return [
        benchmark("The optimizer step", "step_time", *step),
        benchmark("A whole Trainer step", "trainer_step", *trainer),
        benchmark("Memory", "memory", "--transformer", "--steps=4"),
    ]
