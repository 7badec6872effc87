"""Optimizers that are wrapped, compiled or particular: released or deferred, with the same weights."""

import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_stable_opt import GradientRelease, SkipSpikes, StableAdamW
from lightning_stable_opt.optim.combined import Combined
from tests.plugin.harness import QUIET, Model, fit, loader
from tests.plugin.test_exactness import Case, check
from tests.support import assert_same, parameters

UNSCHEDULED = {"schedule": None}


class WithoutHooks(torch.optim.Optimizer):
    """Like Opacus's, it skips `Optimizer.__init__`."""

    def __init__(self, params):
        self.inner = torch.optim.AdamW(params, 0.02)

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)
    defaults = property(lambda self: self.inner.defaults)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        return self.inner.step(closure)


def test_a_wrapper_without_hooks_is_deferred_and_has_its_norms_logged():
    check(Case(UNSCHEDULED, defers="WithoutHooks is a wrapper that hides"), WithoutHooks)


class Forwarding(torch.optim.Optimizer):
    """Like NeMo's for an EMA."""

    def __init__(self, inner):
        self.inner, self.steps = inner, 0

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.steps += 1
        return loss


class SkipsEveryOther(Forwarding):
    def step(self, closure=None):
        closure()
        self.steps += 1
        if self.steps % 2:
            self.inner.step()


class Wrap(pl.Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_fit_start(self, trainer, module):
        trainer.optimizers = list(map(self.kind, trainer.optimizers))


@pytest.mark.parametrize("optimizer", ["stableadamw", torch.optim.AdamW])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", [Forwarding, SkipsEveryOther])
def test_a_wrapper_that_a_callback_adds_is_treated_alike_wherever_that_stands(kind, order, optimizer):
    outcome = fit(Model(optimizer, None), callbacks=[release := GradientRelease(), Wrap(kind)][::order])
    assert_same(outcome.weights, fit(Model(optimizer, None), callbacks=[Wrap(kind)]).weights)
    assert release.status.active == (outcome.most_alive == 1) == (kind is Forwarding)
    assert kind is Forwarding or "calls the closure itself" in release.status.reason


def compiled(params):
    optimizer = torch.optim.AdamW(params, 0.02)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    return optimizer


def test_a_compiled_step_is_deferred():
    outcomes = []
    for callbacks in [], [SkipSpikes(), release := GradientRelease()]:
        torch.compiler.reset()
        model = Model(compiled, None, head_only=True)
        trainer = pl.Trainer(max_steps=3, callbacks=callbacks, **QUIET)
        trainer.fit(model, loader())
        outcomes.append(model.state_dict())
    assert_same(*outcomes)
    assert "optimizer.step is compiled" in release.status.reason


class SkipsNonFiniteSteps(torch.optim.AdamW):
    def step(self, closure=None):
        loss = closure() if closure else None
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        if all(each.isfinite().all() for each in grads):
            super().step()
        return loss


def test_the_trial_has_a_nan_gradient():
    check(Case(defers="other results for a NaN gradient"), partial(SkipsNonFiniteSteps, lr=0.02))


class NeedsTrainMode(torch.optim.SGD):
    def step(self, closure=None):
        if not self.param_groups[0].get("training"):
            raise RuntimeError("call train() first")
        return super().step(closure)


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_start", "on_before_zero_grad"])
def test_a_trial_that_raised_is_repeated_after_the_users_hooks(hook):
    def enter_train_mode(module, *_):
        module.trainer.optimizers[0].param_groups[0]["training"] = True

    def build(params):
        return type("Late", (NeedsTrainMode,), {"step": step_after_closure})(params, 0.02)

    def step_after_closure(optimizer, closure=None):
        loss = closure and closure()
        NeedsTrainMode.step(optimizer)
        return loss

    check(Case(UNSCHEDULED, methods={hook: enter_train_mode}), build)


def test_a_group_for_each_parameter_keeps_each_ones_options():
    def build(params):
        options = [{"lr": 0.02}, {"lr": torch.tensor(0.01)}, {"weight_decay": 0.5}, {"momentum": 0.5}]
        groups = [{"params": param, **options[number % 4]} for number, param in enumerate(params)]
        return torch.optim.SGD(groups, 0.02, momentum=0.9)

    def with_many_layers(module, stage):
        module.blocks.extend(nn.LayerNorm(8) for _ in range(80))

    kind = type("Deep", (Model,), {"setup": with_many_layers})
    released = fit(kind(build), {}, max_epochs=1)
    assert_same(released.weights, fit(kind(build), max_epochs=1).weights)
    assert 1 < released.most_alive < 20  # so some were bundled


def test_combined_optimizers_run_the_state_dict_hooks():
    a, b = parameters([(2,), (2,)])
    both, calls = Combined({"a": StableAdamW([a]), "b": torch.optim.SGD([b], 0.1)}, {a: "a", b: "b"}), []

    def halve_the_rate(_, saved):
        return saved | {"param_groups": [group | {"lr": group["lr"] / 2} for group in saved["param_groups"]]}

    both.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    both.register_state_dict_post_hook(halve_the_rate)
    both.register_load_state_dict_pre_hook(halve_the_rate)
    both.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    both.load_state_dict(both.state_dict())
    assert calls == ["saving", "loaded"] and math.isclose(both.parts["b"].param_groups[0]["lr"], 0.025)
