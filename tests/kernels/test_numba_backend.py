import os
import shutil

import pytest
import torch

from tests.support import OPTIMIZERS, ROOT, assert_same, parameters, run_python, train

STEP = """
import os, torch
from lightning_stable_opt import LARS

def step():
    param = torch.ones(300_000)
    param.grad = param.clone()
    return LARS([param], lr=0.25, adapt=False, backend="numba"), param
"""


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_do_not_depend_on_the_thread_count(name, dtype):
    results, original = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            optimizer = OPTIMIZERS[name](parameters([(300_001,), (7,), (90, 500), (20_000,)], dtype))
            results.append((train(optimizer, [0, 6]), optimizer.grad_norms))
    finally:
        torch.set_num_threads(original)
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_torchs_thread_count_is_left_alone_and_a_forked_child_steps():
    script = """
torch.set_num_threads(3)
optimizer, param = step()
optimizer.step()
assert torch.get_num_threads() == 3
import numba
numba.set_num_threads(1)
step()[0].step()
assert numba.get_num_threads() == 1
if (child := os.fork()) == 0:
    optimizer.step()
    os._exit(0 if (param.numpy() == 0.5).all() else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    assert "steps on one thread" in run_python("-c", STEP + script)


def test_the_cache_serves_a_second_process_but_not_changed_sources(tmp_path):
    shutil.copytree(
        ROOT / "lightning_stable_opt", tmp_path / "lightning_stable_opt", ignore=lambda *_: ["__pycache__"]
    )
    script = """
from lightning_stable_opt.kernels.numba_backend import _compiled_schedule
step()[0].step()
print("hits:", sum(_compiled_schedule().stats.cache_hits.values()))
"""
    assert "hits: 0" in run_python("-c", STEP + script, cwd=tmp_path)
    assert "hits: 1" in run_python("-c", STEP + script, cwd=tmp_path)
    with (tmp_path / "lightning_stable_opt/kernels/values.py").open("a") as source:
        source.write("# changed\n")
    assert "hits: 0" in run_python("-c", STEP + script, cwd=tmp_path)


@pytest.mark.slow
def test_kernels_cached_by_different_processes_do_not_get_mixed_up(tmp_path):
    script = """
import sys, torch
from lightning_stable_opt import LARS, StableAdamW
for name in sys.argv[1:]:
    param = torch.ones(100_000)
    param.grad = torch.full_like(param, 2)
    (LARS([param], 0.25, 0.9) if name == "lars" else StableAdamW([param], 0.25, weight_decay=0)).step()
    print(name, round(param[0].item(), 4))
"""
    for names in (["adam"], ["lars"], ["adam", "lars"]):
        output = run_python("-c", script, *names, NUMBA_CACHE_DIR=str(tmp_path))
    assert "adam 0.75\nlars 0.5\n" in output


@pytest.mark.slow
def test_a_damaged_cache_is_made_anew(tmp_path):
    def zero_the_middle(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 8 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 8)
        path.write_bytes(data)

    script = (
        STEP
        + """
optimizer, param = step()
optimizer.step()
assert (param == 0.75).all()
from lightning_stable_opt.kernels.numba_backend import _compiled_schedule
print("hits:", sum(_compiled_schedule().stats.cache_hits.values()))
"""
    )
    for pattern, damage in {"*.nbi": lambda path: os.truncate(path, 100), "*.nbc": zero_the_middle}.items():
        if not any(tmp_path.iterdir()):
            run_python("-c", script, NUMBA_CACHE_DIR=str(tmp_path))
        for path in tmp_path.rglob(pattern):
            damage(path)
        assert run_python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)) == "hits: 0\n"
    assert run_python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)) == "hits: 1\n"


def test_with_nowhere_to_cache_it_says_so_and_steps():
    # Permissions do not bind root, so the folders are made unwritable where Numba tries them.
    script = """
import tempfile
def refuse(*args, **kwargs):
    raise PermissionError
optimizer, param = step()
tempfile.TemporaryFile = refuse
optimizer.step()
assert (param == 0.75).all()
"""
    assert "NUMBA_CACHE_DIR" in run_python("-c", STEP + script)
