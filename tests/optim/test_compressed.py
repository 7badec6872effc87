"""The store of 8-bit gradient sums, against sums in float64 and against autograd's accumulation."""

import math

import pytest
import torch
from torch.nn import Parameter

from lightning_stable_opt.kernels.spec import ABS, SQUARES
from lightning_stable_opt.optim.compressed import GradientStore
from tests.support import assert_same, parameters

F32, BF16, F16 = DTYPES = torch.float32, torch.bfloat16, torch.float16
pytestmark = pytest.mark.filterwarnings("ignore:Some tensors are read by the slower")


def noise(like, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator).to(like.device, like.dtype)


def summed(param, grads, backend="auto", seed=0):
    store = GradientStore(backend)
    for grad in grads:
        store.add([param], [grad], [seed])
    return store.decode([param])[0]


def error(found, true):
    return ((found.double() - true).norm() / true.norm()).item()


def norms_of(totals):
    return torch.stack([torch.stack([each.abs().sum(), each.abs().square().sum()]) for each in totals]).cpu()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_odd_sizes_and_strides_come_back_as_gradients(dtype, backend, device):
    params = parameters([(4097,), (7,), (67, 71), (9, 8, 8, 8), (64, 64)], dtype, device)
    params[2].data, params[3].data = params[2].T, params[3].to(memory_format=torch.channels_last)
    steps = [[noise(param, step) for param in params] for step in range(2)]
    steps[0][0], steps[1][4] = steps[0][0][:1].expand(4097), steps[1][4].T
    before, store = [[grad.clone() for grad in grads] for grads in steps], GradientStore(backend)
    for grads in steps:
        store.add(params, grads, range(5))
    true = [first.double() + second.double() for first, second in zip(*steps, strict=True)]
    for param, grad, expected in zip(params, store.decode(params), true, strict=True):
        param.grad = grad
        assert grad.stride() == param.stride() and error(grad, expected) < 0.015
    report = store.report(params[::-1])
    assert list(map(id, report.params)) == list(map(id, params[::-1]))
    torch.testing.assert_close(report.stats[:, [ABS, SQUARES]].cpu(), norms_of(true[::-1]), rtol=4e-3, atol=0)
    assert_same(steps, before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("additions", [1, 4, 32, 128])
def test_the_error_grows_as_the_root_of_the_additions(additions, dtype):
    (param,) = parameters([(4200,)], dtype)
    grads = [noise(param, step) for step in range(additions)]
    assert error(summed(param, grads), sum(grad.double() for grad in grads)) < 0.011 * additions**0.5


@pytest.mark.parametrize(("backend", "dtype"), [("numba", F32), ("numba", BF16), ("torch", F16)], ids=str)
def test_the_mean_of_many_encodings_is_the_true_sum(backend, dtype):
    """An embedding with four rows to a block, which differ up to a thousandfold. Half are seen only once."""
    (table,), draws = parameters([(128, 32)], dtype), 1600 if backend == "numba" else 400
    sizes = torch.tensor([1, 1e-3, 0.03, 1e-3] * 32)[:, None]
    grads = [(noise(table, step) * sizes).to(dtype) for step in range(4)]
    for grad in grads[1:]:
        grad[2::4], grad[3::4] = 0, 0
    true = sum(grad.double() for grad in grads)
    errors = torch.stack([summed(table, grads, backend, seed) - true for seed in range(draws)])
    for row in range(4):
        mean, spread = errors[:, row::4].mean(0), errors[:, row::4].std(0)
        # One seed rounds all elements, so chance moves their means together, by about this much.
        assert mean.norm() < 2.5 * spread.norm() / draws**0.5
        lean = (errors[:, row::4] * true[row::4].sign()).sum((1, 2))  # away from 0
        assert lean.mean().abs() < 4 * lean.std() / draws**0.5
        assert spread.norm() < true[row::4].norm()  # even steps would drown the smallest rows fivefold


def test_zeros_leave_a_sum_as_it_is_and_stay_zero():
    (table,) = parameters([(64, 128)])
    grad = noise(table, 0)
    grad[::2], grad[:, 5] = 0, 0
    first = summed(table, [grad])
    assert not first[grad == 0].any()
    assert (summed(table, [grad, *[torch.zeros_like(grad)] * 127]) != first).float().mean() < 0.002


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_back_ends_agree(dtype, backend, device):
    (param,) = parameters([(4200,)], dtype, device)
    grads = [noise(param, step) for step in range(3)]
    found, expected = summed(param, grads, backend, 7), summed(param, grads, "torch", 7)
    assert (~found.isclose(expected, rtol=1e-5, atol=0)).float().mean() < 0.002
    assert_same(summed(param, grads, backend, 7), found)
    assert (summed(param, grads, backend, 8) != found).float().mean() > 0.3


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [(F32, math.nan), (F32, -math.inf), (BF16, math.nan), (BF16, math.inf), (F16, 4e4)],
    ids=str,
)
def test_what_is_not_finite_stays_visible(dtype, bad, backend, device):
    params, store = parameters([(4100,), (4100,)], dtype, device), GradientStore(backend)
    for step in range(3):
        grads = [noise(param, step) for param in params]
        grads[0][-1] = bad if step < 2 else 1  # float16 overflows only in the sum
        store.add(params, grads, [0, 1])
    assert [grad.isfinite().all() for grad in store.decode(params)] == [False, True]
    assert store.report(params).stats[:, [ABS, SQUARES]].isfinite().tolist() == [[False] * 2, [True] * 2]


def sparse(grad):
    return grad.relu().to_sparse(1)


@pytest.mark.parametrize(
    ("param", "forms"),
    [
        (torch.ones(4095, dtype=BF16), [torch.clone] * 3),
        (torch.ones(()), [torch.clone] * 3),
        (torch.ones(5000, dtype=torch.float64), [torch.clone] * 3),
        (torch.ones(5000, dtype=torch.complex64), [torch.clone] * 3),
        (torch.ones(5000, 2)[:, 0], [torch.clone] * 3),
        (torch.ones(100, 50), [sparse] * 3),
        (torch.ones(100, 50), [sparse, torch.clone, sparse]),
    ],
    ids=["small", "0-d", "float64", "complex", "gaps", "sparse", "sparse and dense"],
)
def test_other_sums_have_autograds_bits(param, forms):
    param, store = Parameter(param), GradientStore()
    grads, originals = ([form(noise(param, step)) for step, form in enumerate(forms)] for _ in range(2))
    for grad in grads:
        store.add([param], [grad], [0])
    assert_same(grads, originals)
    for grad in originals:
        param.backward(grad)
    store.decode([param])[0].zero_()  # the caller may write to it
    found, true = store.decode([param])[0], param.grad.to_dense()
    assert found.layout is param.grad.layout and found.to_dense().equal(true)
    torch.testing.assert_close(
        store.report([param]).stats[:, :2], norms_of([true.abs().double()]), rtol=1e-5, atol=0
    )
    assert store.nbytes >= true.count_nonzero() * true.element_size()


def test_a_sparse_gradient_joins_a_coded_sum():
    (table,) = parameters([(100, 50)])
    dense, rows = noise(table, 0), sparse(noise(table, 1))
    assert error(summed(table, [dense, rows]), (dense + rows).double()) < 0.015


def test_a_sum_takes_a_byte_an_element_until_it_is_dropped():
    params, store = parameters([(256, 256), (10,)]), GradientStore()
    assert store.report([]).stats.shape[0] == store.nbytes == 0
    for value in 1.0, 3.0:
        store.add(params, [torch.full_like(param, value) for param in params], [0, 1])
        assert store.nbytes == 65536 * (1 + 4 / 128) + 40 and params[0] in store and params[1] in store
        assert all((grad == value).all() for grad in store.decode(params))
        store.drop(params)
        assert store.nbytes == 0 and params[0] not in store and params[1] not in store


def test_nothing_is_read_back_from_the_device():
    """A meta tensor has no values, so any read would raise."""
    params, store = parameters([(5000,), (3,)], BF16, "meta"), GradientStore()
    for _ in range(2):
        store.add(params, [torch.empty_like(param) for param in params], [0, 1])
    assert store.nbytes == 5000 + 40 * 4 + 6
    assert store.report(params).stats.is_meta and store.decode(params)[0].is_meta


@pytest.mark.parametrize("sizes", [[5000, 5000], [4999]], ids=["twice", "shape"])
def test_a_wrong_call_is_refused_before_anything_is_added(sizes):
    (param,), store = parameters([(5000,)]), GradientStore()
    with pytest.raises(ValueError, match="once, with a gradient of its own shape"):
        store.add([param] * len(sizes), list(map(torch.ones, sizes)), sizes)
    assert param not in store
