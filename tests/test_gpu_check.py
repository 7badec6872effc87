"""`make gpu-check`: its rehearsal on the CPU, and what it does when things go wrong."""

import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lightning_stable_opt
from benchmarks import models, running, shapes, trainer_step
from benchmarks.gpu_check import one_device, parts
from benchmarks.gpu_check.__main__ import run_in_order
from benchmarks.gpu_check.gpu_memory import GpuMemory
from benchmarks.gpu_check.parts import Facts, Part
from benchmarks.gpu_check.report import Report
from tests.support import ROOT, run_python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the memory benchmark reads /proc"),
    pytest.mark.xdist_group("gpu_check"),  # groups start first, so the suite does not end on this alone
]

# Ignores the polite signal, as a process inside NCCL does, and so does its child.
HANGS = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if os.fork() == 0:
    print("| child |", os.getpid(), "|", flush=True)
time.sleep(60)
"""


def make(report, *arguments):
    arguments = shlex.join([f"--report={report}", *arguments])
    command = ["make", "gpu-check", f"PYTHON={shlex.quote(sys.executable)}", f"ARGS={arguments}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return done, report.read_text()


def is_alive(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.slow
def test_the_rehearsal_passes_every_part(tmp_path):
    done, report = make(tmp_path / "report.md", "--rehearse", "--seconds=580")
    assert done.returncode == 0 and "10 passed, 0 skipped" in report, report
    assert f"torch {torch.__version__}" in report
    assert len(re.findall(r"^\| (DDP|FSDP2).* \| on \| .* \| yes \|", report, re.MULTILINE)) == 2 * 9
    assert all(f"\n| {name} | on | " in report for name in one_device.SETTINGS)
    assert "--precision=bf16-mixed" in report
    for row in "LARS", "release and norms", "plain: StableAdamW with release":
        assert f"\n| {row} | " in report
    assert "nan" not in report.split() and "Failed" not in report


def test_a_machine_without_a_gpu_is_told_so(tmp_path):
    done, report = make(tmp_path / "report.md")
    assert done.returncode != 0 and "No GPU" in done.stdout and "No GPU" in report


def test_it_goes_on_past_a_failure_and_a_hang_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu_check.processes.GRACE", 0.2)
    queue = [
        Part("crashes", ["-c", "print('```'); raise KeyError('the cause')"], 5),
        Part("is silent", ["-c", ""], 5, must_say="release: on"),
        Part("hangs", ["-c", HANGS], 1),
        Part("cannot run", ["-c", "raise SystemExit(1)"], 1, skipped="there is only one GPU"),
        Part("works", ["-c", "print('noise'); print('| a | b |')"], 9),
    ]
    report = Report(tmp_path / "report.md", rehearsal=False)
    run_in_order(queue, report, time.monotonic() + 20, os.environ)

    text = report.path.read_text()
    assert list(report.results.values()) == [
        "FAILED: exit status 1",
        'FAILED: it did not say "release: on"',
        "FAILED: out of time",
        "skipped: there is only one GPU",
        "passed",
    ]
    assert not report.passed and "3 did not pass (crashes; is silent; hangs)" in text
    assert "--seconds=" in report.verdict()
    assert "KeyError: 'the cause'\n````\n" in text and text.endswith("```\n\n| a | b |\n")
    assert not is_alive(re.search(r"\| child \| (\d+)", text)[1])


def test_an_interrupted_check_leaves_its_report(tmp_path):
    path = tmp_path / "report.md"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", f"--report={path}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (path.exists() and "did not end" in path.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 1 and "The check was interrupted" in path.read_text()


@pytest.mark.parametrize(("gibibytes", "gpus", "millions"), [(79, 8, 1008), (39, 1, 1008), (14, 1, 504)])
def test_the_model_has_a_billion_parameters_if_they_fit(gibibytes, gpus, millions):
    queue = parts.others(Facts(gpus, gibibytes * 2**30, True), "logs")
    memory = next(part for part in queue if part.title == "Memory")
    width, depth = (
        int(re.search(rf"--{name}=(\d+)", str(memory.arguments))[1]) for name in ("width", "depth")
    )
    sizes = [param.shape for param in models.transformer(64, width, depth, "meta")[0].parameters()]
    assert sizes == shapes.transformer(width, depth) and sum(map(math.prod, sizes)) // 10**6 == millions
    assert ("would not fit" in memory.notes[0]) == (millions < 1000)
    ranks = [part.arguments[-1] for part in queue if part.title.startswith("DDP") and not part.skipped]
    assert ranks == ["--ranks=1", "--ranks=8"][: 1 + (gpus > 1)]


def test_what_needs_a_missing_package_is_skipped_with_its_name(monkeypatch):
    monkeypatch.setattr(parts, "find_spec", lambda name: name not in ("omegaconf", "optimi"))
    *queue, kernels = parts.others(Facts(2, 2**36, True), "logs")
    assert not any(part.skipped for part in queue)
    assert "lacks omegaconf" in next(part for part in queue if part.title == "The demo").notes[0]
    assert "tests/plugin/test_one_pass.py" in kernels.arguments
    assert "tests/optim/test_parity.py" not in kernels.arguments
    assert "Left out: `tests/optim/test_parity.py`, since this Python lacks optimi." in kernels.notes


@pytest.mark.slow
def test_without_omegaconf_or_the_peers_it_checks_inexact_release_parity_and_the_demo(tmp_path):
    lacking = ("omegaconf", "optimi", "timm")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({lacking}))")
    without = partial(run_python, PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)]))
    paths = ["tests/kernels/test_gpu.py", *(path for path, needs in parts.KERNEL_TESTS.items() if not needs)]
    chosen = "parity_with_float64 and StableAdamW or moments_follows_its_rule and triton"
    assert "3 passed" in without(
        "-m", "pytest", "-q", "--slow", "-p", "no:cacheprovider", "-k", chosen, *paths
    )
    assert "Failed" not in without("-m", "benchmarks.gpu_check.one_device", "--device=cpu", "--width=64")

    arguments = ["--steps=40", f"--logs={tmp_path}"]
    outputs = (
        without("-m", "benchmarks.gpu_check.demo_without_yaml", *arguments),
        run_python("examples/language_model.py", *arguments),
    )
    ours, theirs = (re.findall(r"^(?:Validation loss|Back end).*", each, re.MULTILINE) for each in outputs)
    assert ours == theirs and "Gradient release: on" in ours[1]


def test_no_timed_variant_on_a_card_is_one_that_lightning_refuses():
    (part,) = (each for each in parts.others(Facts(1, 2**36, True), "logs") if "Trainer" in each.title)
    given = dict(each.split("=", 1) for each in part.arguments if "=" in each)
    assert given["--precision"] == "bf16-mixed"
    clipping = [
        name
        for name, variant in trainer_step.VARIANTS.items()
        if "gradient_clip_val" in variant(lightning_stable_opt)[1]
        and name in trainer_step.possible(given["--precision"])
    ]
    assert clipping and not any("fused" in name for name in clipping)


def test_the_drivers_count_shows_memory_that_torch_does_not_see(monkeypatch):
    def measured(outside):
        counts = {"max_memory_allocated": 200, "memory_reserved": 250, "max_memory_reserved": 300}
        for name, size in counts.items():
            monkeypatch.setattr(torch.cuda, name, lambda device, size=size: size * 2**20)
        free = 1000 - 250 - outside
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * 2**20, 1000 * 2**20))
        (memory := GpuMemory()).on_train_end(None, SimpleNamespace(device=torch.device("cuda", 0)))
        return memory

    assert measured(600).beside(measured(100)) == ["200 → 200", "600 → 100", "100 → 600"]


def test_every_test_that_can_use_a_gpu_is_in_the_check():
    asks_for_a_device = re.compile(r"def test_\w+\([^)]*\bdevice\b")
    paths = [path for path in ROOT.glob("tests/**/*.py") if asks_for_a_device.search(path.read_text("utf-8"))]
    assert paths and {path.relative_to(ROOT).as_posix() for path in paths} <= parts.KERNEL_TESTS.keys()


def test_a_benchmark_fails_for_our_contender_and_not_for_a_peer(capsys):
    with running.Attempts() as attempts:
        assert attempts.run("timm", lambda: 1 / 0, peer=True) is None
    with pytest.raises(SystemExit, match="1"), running.Attempts() as attempts:
        attempts.run("ours", lambda: 1 / 0)
        assert attempts.run("next", lambda: 2) == 2
    output = capsys.readouterr().out
    assert "Left out: timm (ZeroDivisionError" in output and "Failed: ours (ZeroDivisionError" in output


def test_every_cuda_name_that_no_rehearsal_reaches_exists():
    paths = [*(ROOT / "benchmarks").rglob("*.py"), ROOT / "tests/kernels/test_gpu.py"]
    names = {name for path in paths for name in re.findall(r"torch\.(cuda\.[\w.]+)", path.read_text())}
    assert len(names) > 10 and all(callable(reduce(getattr, name.split("."), torch)) for name in names)
