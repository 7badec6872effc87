"""Norms on a CPU without Numba, against float64 and against Numba's."""

import math

import pytest
import torch

from lightning_stable_opt.kernels.algorithms import NORMS
from lightning_stable_opt.kernels.numba_backend import NumbaBackend
from lightning_stable_opt.kernels.spec import ABS, SQUARES, Batch, Clipping, Item, Kind
from lightning_stable_opt.kernels.torch_backend import NormsBackend
from tests.kernels.kinds import BF16, CPU, F16, F32
from tests.kernels.test_torch_backend import LargestTemporary
from tests.support import assert_same, parameters, run_python


def sums(grads, backend=NormsBackend, clipping=None):
    kind = Kind(NORMS, CPU, grads[0].dtype, ())
    items = [Item({"weight": grad, "grad": grad}, (), 0, grad.numel()) for grad in grads]
    return backend(kind).measure(Batch.of(kind, items, clipping))[:, [ABS, SQUARES]]


@pytest.mark.parametrize("unscale", [1.0, 2.0**-10])
@pytest.mark.parametrize("dtype", [F32, BF16, F16, torch.float64], ids=str)
def test_the_sums_are_float64s_and_the_gradients_stay(dtype, unscale):
    grads = parameters([(), (0,), (4096,), (4099,), (700, 401), (5000,)], dtype)
    grads[-2:] = grads[-2].T, grads[-1][3:]
    before = [grad.double().detach().clone() for grad in grads]
    expected = [[(g * unscale).abs().sum(), (g * unscale).square().sum()] for g in before]
    found = sums(grads, clipping=Clipping(unscale, factor=0.1))
    torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.float64), rtol=1e-6, atol=0)
    assert_same([grad.double() for grad in grads], before)


def test_a_large_tensor_is_summed_accurately_and_without_a_large_temporary():
    grad = torch.full((50_000_000,), 0.1, dtype=BF16)  # equal terms round the same way each time
    with LargestTemporary() as largest:
        found = sums([grad])[0].tolist()
    assert found == pytest.approx([5e7 * grad[0].item(), 5e7 * grad[0].item() ** 2], rel=1e-6)
    assert largest.elements <= 2**18


@pytest.mark.parametrize("value", [2.8e17, 3e17, 1e19, 2e19, 8e34, 9e34, math.inf, math.nan])
def test_the_same_sums_are_finite_as_with_numba(value):
    grads = [torch.full((size,), value) for size in (1, 3, 4096, 2**18 + 5)]
    assert sums(grads).isfinite().equal(sums(grads, NumbaBackend).isfinite())


def test_neither_threads_nor_other_tensors_change_a_bit():
    grads, threads = parameters([(300_001,), (7,), (9, 4096)]), torch.get_num_threads()
    together = sums(grads)
    try:
        torch.set_num_threads(threads + 2)
        assert_same(torch.cat([sums([grad]) for grad in grads]), together)
    finally:
        torch.set_num_threads(threads)


def test_only_a_run_that_asks_for_numba_imports_it():
    script = """
import sys, torch
from lightning_stable_opt.kernels.selection import LIGHT
from lightning_stable_opt.optim import norms
grads = [torch.ones(9), torch.ones(8, 4)[:, ::2], torch.ones(24, dtype=torch.float16)]
for backend in LIGHT, "auto":
    print(norms.measure(grads, grads, backend).norms()[1].item(), "numba" in sys.modules)
"""
    assert "7.0 False\n7.0 True\n" in run_python("-c", script)
