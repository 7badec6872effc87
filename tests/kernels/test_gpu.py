"""What only a GPU can show of the Triton back end. The other kernel tests also use one if they can."""

import copy

import lightning as L
import pytest
import torch
from torch import nn

import lightning_stable_opt
from lightning_stable_opt import LARS, StableAdamW
from lightning_stable_opt.kernels import rounding
from lightning_stable_opt.kernels.spec import ABS, SQUARES, Batch, Item
from tests.kernels import kinds
from tests.support import peek

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")

DEVICE = torch.device("cuda", 0)
OPTIMIZERS = {
    "adam": lambda params: StableAdamW(params, lr=1e-2, backend="triton"),
    "lars": lambda params: LARS(params, momentum=0.9, weight_decay=0.1, backend="triton"),
}
both_optimizers = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def parameters(sizes=(100_000, 4096, 7), device=DEVICE):
    generator = torch.Generator().manual_seed(0)
    params = [nn.Parameter(torch.randn(size, generator=generator).to(device)) for size in sizes]
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(device)
    return params


def after_steps(make, steps, device=DEVICE):
    """Weights after steps that each had the device to themselves."""
    params = parameters(device=device)
    optimizer = make(params)
    for _ in range(steps):
        optimizer.step()
        torch.cuda.synchronize(device)
    return params


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def keep_busy():
    """Queue most of a second of waiting, so that the host runs ahead of the current stream."""
    torch.cuda._sleep(1_000_000_000)


@both_optimizers
def test_a_step_does_not_wait_for_the_device(make):
    params = parameters()
    optimizer = make(params)
    optimizer.step()  # the probe does wait, once
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step(param=params[0])
        norm = optimizer.grad_norms["l2_norm"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert norm.is_cuda


@both_optimizers
def test_queued_steps_keep_their_own_tables(make):
    expected, params = after_steps(make, 20), parameters()
    optimizer = make(params)
    keep_busy()
    for _ in range(20):
        optimizer.step()
    assert_equal(params, expected)


@both_optimizers
def test_kernels_run_in_the_current_stream(make):
    expected, params = after_steps(make, 1), parameters()
    grads = [param.grad.clone() for param in params]
    for param in params:
        param.grad.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()  # a kernel in any other stream would see the zeros
        for param, grad in zip(params, grads, strict=True):
            param.grad.copy_(grad)
        make(params).step()
    torch.cuda.synchronize()
    assert_equal(params, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
@both_optimizers
def test_tensors_on_a_device_that_is_not_the_current_one(make):
    with torch.cuda.device(0):
        assert_equal(after_steps(make, 2, torch.device("cuda", 1)), after_steps(make, 2))
        assert torch.cuda.current_device() == 0


@both_optimizers
def test_a_large_tensor_has_accurate_norms_and_no_large_temporary(make):
    (param,) = parameters([50_000_000])
    optimizer = make([param])
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < param.nbytes / 100
    for name, order in ("l1_norm", 1), ("l2_norm", 2):
        expected = param.grad.double().norm(order).item()
        assert optimizer.grad_norms[name].item() == pytest.approx(expected, rel=1e-5)


def test_more_elements_than_an_int32_counts():
    from lightning_stable_opt.kernels.triton_backend import TritonBackend

    start, tail = 2**31, 5000
    if torch.cuda.mem_get_info()[0] < 4 * start + 2**30:
        pytest.skip("needs 9 GiB of free device memory")
    weight = torch.ones(start + tail, dtype=torch.bfloat16, device=DEVICE)
    grad = torch.zeros_like(weight)
    grad[start:] = 2
    rule = kinds.LARS._replace(lr=0.1, weight_decay=0.0, adapt=False)
    kind = kinds.kind_of(rule, torch.bfloat16, None)

    stats = TritonBackend(kind).step(
        Batch.of(kind, [Item({"weight": weight, "grad": grad}, rule, 5, start + tail)], None)
    )

    assert stats[0, [ABS, SQUARES]].tolist() == [2 * tail, 4 * tail]
    assert [extreme.item() for extreme in weight[:start].aminmax()] == [1, 1]
    seed = (5 + start * rounding.STRIDE) % 2**32
    exact = 1 - 0.1 * torch.full((tail,), 2.0)
    assert_equal(
        weight[start:], rounding.round_stochastically(exact, weight.dtype, seed, rounding.WEIGHT_SHIFT)
    )


class Regression(L.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.make, self.gradients_left = make, []
        self.net = nn.Sequential(nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, 64))

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    def on_after_backward(self):
        self.gradients_left.append(any(peek(param) is not None for param in self.parameters()))

    def configure_optimizers(self):
        return self.make(self.parameters())


@both_optimizers
def test_release_under_a_trainer_gives_the_weights_of_an_ordinary_run(make):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.randn(40, 64), batch_size=8)
    ordinary = Regression(make)
    released = copy.deepcopy(ordinary)
    release = lightning_stable_opt.GradientRelease(strict=True, harmless_hooks=["on_after_backward"])
    for model, callbacks in (ordinary, []), (released, [release]):
        L.Trainer(
            accelerator="cuda",
            devices=1,
            max_epochs=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, loader)
    assert ordinary.gradients_left == [True] * 5
    assert released.gradients_left == [True] + [False] * 4  # the first step is watched
    assert_equal(released.state_dict(), ordinary.state_dict())
