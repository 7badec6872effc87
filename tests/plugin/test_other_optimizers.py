"""Release through the user's own optimizer object."""

import copy
from functools import partial

import pytest
import pytorch_optimizer
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn

from lightning_stable_opt import register_gradient_release
from lightning_stable_opt.optim import adapter
from tests.plugin.harness import Model, fit
from tests.plugin.test_exactness import Case, check
from tests.plugin.test_faults import Faulty
from tests.support import TORCH_OPTIMIZERS, assert_same, give_gradients, parameters


class GlobalClip(torch.optim.SGD):
    def step(self, closure=None):
        closure and closure()
        nn.utils.clip_grad_norm_([param for group in self.param_groups for param in group["params"]], 1.0)
        super().step()


class CountsOnItself(torch.optim.SGD):
    """Its count shows in the weights only after more steps than a trial takes."""

    taken = 0

    def step(self, closure=None):
        loss = super().step(closure)
        self.taken += 1
        if self.taken == 100:
            self.param_groups[0]["lr"] = 0
        return loss


class SkipsBadLosses(torch.optim.SGD):
    def step(self, closure=None):
        if closure is None or closure().isfinite():
            super().step()


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        super().step(closure)
        for param in (
            param for group in self.param_groups for param in group["params"] if param.grad is not None
        ):
            param += 1e-3 * torch.randn_like(param)


class ScalesInPlace(torch.optim.SGD):
    def step(self, closure=None):
        closure and closure()
        for param in (
            param for group in self.param_groups for param in group["params"] if param.grad is not None
        ):
            param.grad.mul_(0.5)
        super().step()


@pytest.mark.parametrize("name", ["Lion", "AdaBelief", "Shampoo", "SOAP"])
def test_another_projects_class_that_passes_its_trial_is_released(name):
    check(Case(), partial(getattr(pytorch_optimizer, name), lr=0.02))


@pytest.mark.parametrize(
    "kind", [pytorch_optimizer.Prodigy, GlobalClip, CountsOnItself, SkipsBadLosses, Noisy]
)
def test_one_that_does_not_is_deferred_and_the_trial_leaves_no_trace(kind):
    lr = 30 if kind is pytorch_optimizer.Prodigy else 0.02
    check(Case(defers=f"{kind.__name__} needs all gradients at once"), partial(kind, lr=lr))


@pytest.mark.parametrize("build", [*TORCH_OPTIMIZERS.values(), partial(ScalesInPlace, lr=0.1)])
@pytest.mark.parametrize(
    "options", [{}, {"foreach": True}, {"foreach": True, "maximize": True, "weight_decay": 0.1}]
)
def test_no_gradient_is_written(build, options):
    optimizer = build(parameters([(6, 5), (3, 3)]))
    group = optimizer.param_groups[0]
    group.update({key: value for key, value in options.items() if key in group and not group.get("fused")})
    for step in range(2):
        give_gradients(group["params"], step)
        grads = [param.grad for param in group["params"]]
        before = copy.deepcopy(grads)
        adapter.step_some(optimizer, [0, 0], group["params"], grads)
        assert_same(grads, before)


def test_each_group_keeps_its_own_options():
    def build(params):
        params = list(params)
        return torch.optim.AdamW([{"params": params[:4]}, {"params": params[4:], "lr": 0.001}], 0.02)

    check(Case(), build)


def test_its_own_hooks_run_once_a_step_and_its_state_is_the_ordinary_one():
    calls = []

    def build(params):
        optimizer = torch.optim.Adam(params, 0.02)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    released = fit(Model(build), {})
    assert len(calls) == 14 and released.most_alive == 1
    ours, theirs = (each.trainer.optimizers[0].state_dict() for each in (released, fit(Model(build))))
    assert_same(ours["state"], theirs["state"])
    assert ours["param_groups"] == theirs["param_groups"]


@pytest.mark.parametrize("build", [TORCH_OPTIMIZERS["AdamW, fused"], pytorch_optimizer.AdaBelief])
def test_checkpoints_pass_between_released_and_ordinary_runs(build, tmp_path):
    for saved_with, resumed_with in (None, {}), ({}, None), ({}, {}):
        saver = ModelCheckpoint(tmp_path / f"{saved_with}{resumed_with}", "{epoch}", save_top_k=-1)
        whole = fit(Model(build), saved_with, [saver], enable_checkpointing=True)
        resumed = fit(Model(build), resumed_with, ckpt_path=f"{saver.dirpath}/epoch=0.ckpt")
        assert_same(resumed.weights, whole.weights)
        assert (resumed.most_alive == 1) == (resumed_with is not None) and not resumed.warnings


def test_a_checkpoint_from_inside_backward_warns(tmp_path):
    model, saver = Faulty(lambda: 1 / 0), OnExceptionCheckpoint(tmp_path)
    model.optimizer_name = torch.optim.AdamW
    with pytest.raises(ZeroDivisionError):
        fit(model, {}, [saver], enable_checkpointing=True, default_root_dir=tmp_path)
    (warning,) = fit(Model(torch.optim.AdamW), {}, ckpt_path=saver.ckpt_path).warnings
    assert "interrupted a step" in warning


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients(kind):
    class Sparse(Model):
        def __init__(self):
            super().__init__(lambda _: kind(list(self.tables.parameters()), lr=0.1))
            self.requires_grad_(False)
            self.tables = nn.ModuleList(nn.Embedding(4, 8, sparse=True) for _ in range(2))

        def forward(self, x, skip_branch):
            return sum(table((x[:, 0] > 0).long()) for table in self.tables) * x

    released = fit(Sparse(), {})
    assert_same(released.weights, fit(Sparse()).weights)
    assert released.release.status.active and not any(released.left_at_batch_end)


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_without_a_trainer(name):
    models = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))]
    models.append(copy.deepcopy(models[0]))
    released, ordinary = (TORCH_OPTIMIZERS[name](model.parameters()) for model in models)
    with register_gradient_release(models[0], released):
        for _ in range(3):
            ordinary.zero_grad()
            for model in models:
                model(torch.ones(4)).square().sum().backward()
            ordinary.step()
            assert all(param.grad is None for param in models[0].parameters())
    assert_same(*(model.state_dict() for model in models))
    assert vars(released).keys() - {"_opt_called"} == vars(ordinary).keys()
