"""What only a GPU can show of the Triton back end. The other kernel tests also use one if they can.

Without a GPU, most of these run small in Triton's interpreter, with the CPU's one stream. That shows only
that the tests themselves work.
"""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

import lightning_stable_opt
from lightning_stable_opt import LARS, StableAdamW
from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.spec import ABS, SQUARES, Batch, Item
from lightning_stable_opt.kernels.torch_backend import Piece
from tests.kernels import kinds
from tests.kernels.kinds import DEVICE
from tests.support import assert_same, peek, train

pytest.importorskip("triton")

GPU = DEVICE.type == "cuda"
RUNTIME = torch.get_device_module(DEVICE)
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a CUDA or ROCm device")
OPTIMIZERS = {
    "adam": lambda params: StableAdamW(params, lr=1e-2, backend="triton"),
    "lars": lambda params: LARS(params, momentum=0.9, weight_decay=0.1, backend="triton"),
}
both_optimizers = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def parameters(sizes=(100_000, 4096, 7) if GPU else (7,), device=DEVICE):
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
        RUNTIME.synchronize(device)
    return params


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def keep_busy(cycles=1_000_000_000):
    """Queue waiting, by default half a second, so that the host runs ahead of the current stream."""
    if GPU:
        torch.cuda._sleep(cycles)


ADAM = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1, "eps": 1e-6}
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}
LAYERWISE = SGD | {"lr": 0.5, "trust_coeff": 0.02}
# Ours, and a reference that needs no other package. `test_parity` compares the torch back end with the peers.
PARITY = {
    "StableAdamW": (partial(StableAdamW, **ADAM), None),
    "LARS": (partial(LARS, **LAYERWISE), None),
    "LARC, Nesterov": (partial(LARS, trust_clip=True, nesterov=True, **LAYERWISE), None),
    "AdamW": (partial(StableAdamW, update_clipping=False, **ADAM), partial(torch.optim.AdamW, **ADAM)),
    "SGD": (partial(LARS, adapt=False, **SGD), partial(torch.optim.SGD, **SGD)),
}


@pytest.mark.parametrize("name", PARITY)
def test_parity_with_float64_on_the_cpu(name):
    make, reference = PARITY[name]
    params = parameters()
    wide = [nn.Parameter(param.detach().cpu().double()) for param in params]
    train(make(params, backend="triton"), range(8))
    train(reference(wide) if reference else make(wide, backend="torch"), range(8))
    assert_same([param.double() for param in params], wide, 1e-5)
    assert (wide[0] - parameters()[0].cpu()).abs().max() > 0.01


@needs_gpu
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
    steps = 20 if GPU else 2
    expected, params = after_steps(make, steps), parameters()
    optimizer = make(params)
    keep_busy()
    for _ in range(steps):
        optimizer.step()
    assert_equal(params, expected)


@both_optimizers
def test_kernels_run_in_the_current_stream(make):
    expected, params = after_steps(make, 1), parameters()
    grads = [param.grad.clone() for param in params]
    for param in params:
        param.grad.zero_()
    RUNTIME.synchronize()
    with RUNTIME.stream(RUNTIME.Stream()):
        keep_busy()  # a kernel in any other stream would see the zeros
        for param, grad in zip(params, grads, strict=True):
            param.grad.copy_(grad)
        make(params).step()
    RUNTIME.synchronize()
    assert_equal(params, expected)


@needs_gpu
@both_optimizers
def test_a_step_during_graph_capture_raises_and_changes_nothing(make):
    expected, params = after_steps(make, 2), parameters()
    optimizer = make(params)
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="graph capture"):
        torch.zeros(1, device=DEVICE)  # torch warns of an empty graph
        optimizer.step()
    optimizer.step()
    assert_equal(params, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
@both_optimizers
def test_tensors_on_a_device_that_is_not_the_current_one(make):
    with torch.cuda.device(0):
        assert_equal(after_steps(make, 2, torch.device("cuda", 1)), after_steps(make, 2))
        assert torch.cuda.current_device() == 0


@needs_gpu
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

    start, tail = 2**31 if GPU else 2048, 5000
    if GPU and torch.cuda.mem_get_info()[0] < 4 * start + 2**30:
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
    seed = (5 + start * spec.STRIDE) % 2**32
    expected = torch.empty(tail, dtype=weight.dtype)
    Piece(Item({"weight": expected}, (), seed, tail), kind.tensors)["weight"] = 1 - 0.1 * torch.full(
        (tail,), 2.0
    )
    assert_equal(weight[start:], expected)


class Regression(L.LightningModule):
    """On a GPU each large matrix takes 32 MiB. It is more than a bundle, so its own hook steps it."""

    def __init__(self, make, side_stream):
        super().__init__()
        self.make, self.side_stream, self.gradients_left = make, side_stream, []
        width = 2**17 if GPU else 6
        self.large, self.small, self.last = nn.Linear(64, width), nn.Linear(64, 2), nn.Linear(64, width)

    def training_step(self, batch):
        loss = self.large(batch).tanh().square().mean()
        if not self.side_stream:
            return loss + self.small(batch).square().mean() + self.last(batch).square().mean()
        # Backward makes these layers' gradients late and in that stream. It steps `last` there, while
        # `small` waits in a bundle until the hook of `large` steps it in the main stream.
        main, side = RUNTIME.current_stream(), RUNTIME.Stream()
        side.wait_stream(main)
        with RUNTIME.stream(side):
            outputs = [self.small(batch), self.last(batch)]
            for output in outputs:
                output.register_hook(lambda grad: keep_busy(100_000_000))
        RUNTIME.synchronize()
        return loss + sum(output.square().mean() for output in outputs)

    def on_after_backward(self):
        self.gradients_left.append(any(peek(param) is not None for param in self.parameters()))

    def configure_optimizers(self):
        return self.make(self.parameters())


@both_optimizers
@pytest.mark.parametrize("side_stream", [False, True], ids=["one stream", "two streams"])
def test_release_under_a_trainer_gives_the_weights_of_an_ordinary_run(make, side_stream):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.randn(24, 64), batch_size=8)
    ordinary = Regression(make, side_stream)
    released = copy.deepcopy(ordinary)
    release = lightning_stable_opt.GradientRelease(strict=True, harmless_hooks=["on_after_backward"])
    for model, callbacks in (ordinary, []), (released, [release]):
        L.Trainer(
            accelerator=DEVICE.type,
            plugins=[LightningEnvironment()],
            devices=1,
            max_epochs=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, loader)
    assert ordinary.gradients_left == [True] * 3
    assert released.gradients_left == [True] + [False] * 2  # the first step is watched
    assert_equal(released.state_dict(), ordinary.state_dict())
    assert release.status.peak_gradient_bytes < 0.75 * release.status.gradient_bytes, "one bundle held all"
