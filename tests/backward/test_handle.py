"""`register_gradient_release` in plain PyTorch and under Fabric."""

import copy
import warnings

import lightning
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_stable_opt import register_gradient_release
from lightning_stable_opt.backward import collectors
from tests.support import OPTIMIZERS, assert_same


@pytest.fixture(params=OPTIMIZERS)
def build(request):
    return OPTIMIZERS[request.param]


class Net(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        # Added to an activation of its own shape, so that autograd gives both the same gradient memory.
        self.offset = nn.Parameter(torch.randn(4, 6))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.layers[0](x) + self.offset
        for layer in self.layers[1:]:
            x = checkpoint(layer, x.tanh(), use_reentrant=True) if self.reentrant else layer(x.tanh())
        return x.square().mean()


def batch(step):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(step))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", ["plain", "no step call", "reentrant", "bundled"])
def test_release_equals_the_ordinary_loop(build, dtype, variant, monkeypatch):
    if variant == "bundled":  # as on a GPU
        monkeypatch.setitem(collectors.BUNDLE_BYTES, "cpu", 200)
    released, ordinary = (Net(variant == "reentrant").to(dtype) for _ in range(2))
    ours, theirs = build(released.parameters(), gradient_release=True), build(ordinary.parameters())
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (ours, theirs)]
    with register_gradient_release(released, ours), warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(5):
            ordinary(batch(step).to(dtype)).backward()
            theirs.step()
            theirs.zero_grad()
            released(batch(step).to(dtype)).backward()
            assert all(param.grad is None for param in released.parameters())
            torch.testing.assert_close(ours.grad_norms, theirs.grad_norms, rtol=1e-6, atol=0)
            if variant != "no step call":
                ours.step()
                torch.testing.assert_close(ours.grad_norms, theirs.grad_norms, rtol=1e-6, atol=0)
            for scheduler in schedulers:
                scheduler.step()
    assert_same(released.state_dict(), ordinary.state_dict())
    released(batch(0).to(dtype)).backward()
    assert all(param.grad is not None for param in released.parameters())


def test_a_weight_shared_by_reentrant_checkpoints_raises_and_the_next_backward_works(build):
    model = Net(reentrant=True)
    model.layers[2] = model.layers[1]
    optimizer = build(model.parameters())
    with register_gradient_release(model, optimizer):
        with pytest.raises(RuntimeError, match=r"layers\.1.*use_reentrant=False"):
            model(batch(0)).backward()
        assert optimizer.state_dict()["param_groups"][0]["half_done"]
        model.reentrant = False
        model(batch(0)).backward()
        assert not optimizer.state_dict()["param_groups"][0]["half_done"]


def test_bad_input(build):
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
    with pytest.raises(ValueError, match=r"'0\.weight'.*sparse"):
        register_gradient_release(model, build(model.parameters()))
    with pytest.raises(TypeError, match="LBFGS"):
        register_gradient_release(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="none of this model's"):
        register_gradient_release(model, build(Net().parameters()))
    optimizer = build(model[1].parameters())
    register_gradient_release(model, optimizer)
    with pytest.raises(ValueError, match="already registered"):
        register_gradient_release(model, optimizer)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fabric(build, precision):
    results = []
    for release in (True, False):
        fabric = lightning.Fabric(accelerator="cpu", devices=1, precision=precision)
        net = Net()
        model, optimizer = fabric.setup(net, build(net.parameters()))
        if release:
            register_gradient_release(model, optimizer)
        for step in range(4):
            fabric.backward(model(batch(step)))
            assert all((param.grad is None) == release for param in net.parameters())
            optimizer.step()
            optimizer.zero_grad()
        results.append((copy.deepcopy(net.state_dict()), optimizer.grad_norms))
    assert_same(*results)


def test_fabrics_gradient_scaler_is_refused(build):
    plugin = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu")
    net = Net()
    model, optimizer = lightning.Fabric(accelerator="cpu", plugins=plugin).setup(net, build(net.parameters()))
    with pytest.raises(ValueError, match="16-mixed"):
        register_gradient_release(model, optimizer)
