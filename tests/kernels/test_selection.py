import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_stable_opt.kernels import selection
from lightning_stable_opt.optim import norms
from lightning_stable_opt.optim.update import stepper_of
from tests.support import OPTIMIZERS, assert_same, parameters, train

build = OPTIMIZERS["stableadamw"]


@pytest.fixture(autouse=True)
def _nothing_remembered():
    def forget():
        selection._tried.cache_clear()
        selection._said.clear()
        norms._planner._plans.clear()

    forget()
    yield
    forget()


def test_a_cpu_gets_numba():
    optimizers = build(parameters()), build(parameters(dtype=torch.float16))
    assert stepper_of(optimizers[0]).backend_name() == "numba"
    assert stepper_of(optimizers[1]).backend_name() == "torch"


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_torch_back_end_never_reads_a_value_back(name, dtype):
    """A meta tensor has no values, so any read would raise."""
    optimizer = OPTIMIZERS[name](parameters(dtype=dtype, device="meta"), kahan_sum=dtype is torch.bfloat16)
    train(optimizer, [0, 1])
    assert optimizer.grad_norms["l2_norm"].is_meta


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_broken_triton_warns_once_under_auto_and_raises_when_named(fault, monkeypatch):
    pytest.importorskip("triton")
    from lightning_stable_opt.kernels.triton_backend import TritonBackend

    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(selection, "_FUSED_FOR", {device: "triton"})
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "lightning_stable_opt.kernels.triton_backend", None)
    else:
        monkeypatch.setattr(TritonBackend, "apply", lambda *_: None)
        monkeypatch.setattr(TritonBackend, "step", TritonBackend.measure)
    with pytest.warns(UserWarning, match="triton back end does not work") as caught:
        params = train(build(parameters(device=device)), [0, 1])
    assert len([each for each in caught if "back end" in str(each.message)]) == 1
    assert_same(params, train(build(parameters(device=device), backend="torch"), [0, 1]))
    named = build(params := parameters(device=device), backend="triton")
    with pytest.raises(RuntimeError, match="triton back end does not work"):
        train(named, [0])
    assert_same(params, parameters())


def test_a_back_end_for_another_device_raises():
    with pytest.raises(RuntimeError, match=r"numba.*meta"):
        train(build(parameters(device="meta"), backend="numba"), [0])


def test_a_large_tensor_on_the_slow_path_is_mentioned_once():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(build([torch.zeros(100, 2)[:, 0]]), [0])
    with pytest.warns(UserWarning, match="gaps in memory") as caught:
        train(build([torch.zeros(100_000, 2)[:, 0]]), [0, 1])
    assert len(caught) == 1


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
        FileNotFoundError(2, "No such file or directory", "/opt/cc"),
        subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"]),  # as without Python.h
    ],
    ids=["none", "CC names none", "it fails"],
)
def test_a_missing_c_compiler_is_named(error, monkeypatch):
    monkeypatch.setenv("CC", "/opt/cc")
    monkeypatch.setattr(selection, "_FUSED_FOR", {"cpu": "triton"})
    monkeypatch.setattr(selection, "_load", mock.Mock(side_effect=error))
    with pytest.warns(UserWarning, match="needs a C compiler and Python's headers") as caught:
        train(build(parameters()), [0])
    assert "suits this torch" not in str(caught[0].message)


@pytest.mark.parametrize("ours", [True, False])
def test_the_backend_argument_is_advised_only_where_there_is_one(ours, monkeypatch):
    monkeypatch.setattr(selection, "_load", mock.Mock(side_effect=ImportError("none")))
    params = parameters([(3, 11)])
    with pytest.warns(UserWarning, match="Install a numba") as caught:
        train(build(params), [0]) if ours else norms.measure(params, [params[0].detach()], "auto")
    assert ('backend="torch"' in str(caught[0].message)) == ours


def test_a_numba_that_is_switched_off_is_named(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    monkeypatch.setattr(selection, "_load", mock.Mock(side_effect=AttributeError("stats")))
    with pytest.warns(UserWarning, match="Unset NUMBA_DISABLE_JIT"):
        train(build(parameters()), [0])


@pytest.fixture
def store(monkeypatch):
    """This process is rank 1 of two, and the other never comes unless the test writes for it."""
    world, store = mock.Mock(**{"size.return_value": 2, "rank.return_value": 1}), dist.HashStore()
    monkeypatch.setattr(selection, "dist", mock.Mock(**{"group.WORLD": world}))
    monkeypatch.setattr(selection, "default_store", lambda: store)
    monkeypatch.setattr(selection, "PATIENCE", 0.05)
    return store


def test_an_optimizer_on_one_rank_alone_waits_once_and_keeps_its_back_end(store, monkeypatch):
    assert stepper_of(build(parameters())).backend_name() == "numba"
    monkeypatch.setattr(selection, "PATIENCE", 1e9)
    assert stepper_of(OPTIMIZERS["lars"](parameters())).backend_name() == "numba"


def test_a_rank_that_fails_after_the_others_have_gone_ahead_raises(store, monkeypatch):
    train(build(parameters()), [0])
    selection._verdicts.clear()
    selection._tried.cache_clear()
    monkeypatch.setattr(selection, "_load", mock.Mock(side_effect=ImportError("no numba")))
    with pytest.raises(RuntimeError, match=r"no numba.*drift"):
        train(build(params := parameters()), [0])
    assert_same(params, parameters())
