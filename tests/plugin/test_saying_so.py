"""Where a released run can differ from the ordinary one, it defers or says so, with a remedy that fits."""

import math
import re
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from lightning_stable_opt.optim.one_pass import OnePass
from tests.plugin.harness import Model, fit
from tests.plugin.spiky import Spiky, train
from tests.plugin.test_exactness import BY_NORM, TWICE, scaled
from tests.support import assert_same


def differs(messages):
    return [each for each in messages if "differs from an ordinary" in each]


@pytest.mark.parametrize("clip", [None, 1.0])
def test_accumulation_that_changes_within_a_window(clip):
    def ramp(module, batch, batch_idx):
        module.trainer.accumulate_grad_batches = 1 if module.global_step < start else 2

    kind = type("Ramp", (Spiky,), {"on_train_batch_start": ramp})
    for start in 3, 4:  # the remedy is to start at a multiple of 2
        train(ordinary := kind(), [], 12, gradient_clip_val=clip)
        _, said = train(model := kind(), [GradientRelease()], 12, gradient_clip_val=clip)
        if clip is None and start == 3:
            assert "multiple of the new value" in differs(said)[0]
        else:
            assert_same(model.state_dict(), ordinary.state_dict())
            assert not differs(said)


@pytest.mark.parametrize("strength", [lambda step: 2.0, lambda step: step / 8], ids=["at once", "later"])
def test_two_passes_through_a_hook_that_keeps_state(strength):
    model, mean = Spiky(), torch.zeros(4, 16)
    model.head.weight.register_hook(lambda g: g + strength(model.global_step) * mean.lerp_(g, 0.02))
    _, said = train(model, [release := GradientRelease(two_pass=True)], 5, gradient_clip_val=0.1)
    assert len(differs(said)) == 1 and "same gradients twice" in release.status.reason


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, StableAdamW])
@pytest.mark.parametrize("factor", [math.nan, 1000])
def test_with_two_passes_skip_spikes_leaves_out_the_whole_step_as_without_release(optimizer, factor):
    models = [Spiky(faults={20: ("blocks.1.0", factor)}, optimizer=optimizer) for _ in range(2)]
    for model, releases in zip(models, ([], [GradientRelease(two_pass=True, strict=True)]), strict=True):
        callbacks = [SkipSpikes(), monitor := GradNormMonitor(), *releases]
        trainer, _ = train(model, callbacks, 23, gradient_clip_val=0.5)
        assert trainer.callback_metrics["skipped_spikes"] == 1
        assert [(spike.step, spike.layer) for spike in monitor.spikes] == [(20, "blocks.1.0")]
    assert_same(*(model.state_dict() for model in models))


def test_two_passes_do_not_spread_a_nan():
    model = Spiky(faults={3: ("blocks.1.0", math.nan)}, optimizer=torch.optim.AdamW)
    trainer, said = train(model, [GradientRelease(two_pass=True)], 6, gradient_clip_val=0.5)
    assert all(param.isfinite().all() for param in model.parameters()) and len(differs(said)) == 1
    assert trainer.optimizers[0].state[model.head.weight]["step"] == 5


def test_a_hook_behind_a_built_in_callable_is_watched():
    def shrink(trainer, module, optimizer):
        module.head.weight.data.mul_(0.9)

    ordinary, deferred = (
        fit(Model(), release, [LambdaCallback(on_before_optimizer_step=shrink.__call__)])
        for release in (None, {})
    )
    assert_same(deferred.weights, ordinary.weights)
    assert "code uses parameter 'head.weight'" in deferred.release.status.reason


@pytest.mark.parametrize("release", [{}, TWICE, {"optimizer_accumulation": True}], ids=str)
@pytest.mark.parametrize(
    "options",
    [lambda: BY_NORM, scaled, lambda: BY_NORM | {"accumulate_grad_batches": 2}],
    ids=["clipping", "scaler", "accumulation"],
)
def test_the_one_remedy_is_not_set_already_and_turns_release_on(release, options):
    for warning in fit(Model(), release, max_steps=2, **options()).warnings:
        (advice,) = re.findall(r"Use GradientRelease\((.*?)\)(?: in place of (\w+))?", warning)
        assert advice == ("exact=False", next(iter(release), ""))
        mended = fit(Model(), {"exact": False}, max_steps=2, **options())
        assert mended.release.status.active and not mended.warnings


SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9)


def call_the_closure(module, epoch, batch_idx, optimizer, closure):
    closure()
    optimizer.step()


def drop_the_first_window(module, batch, batch_idx):
    if (module.global_step, batch_idx) == (0, 1):
        module.zero_grad()


@pytest.mark.parametrize("compress", [None, False])
@pytest.mark.parametrize(
    "methods", [{"optimizer_step": call_the_closure}, {"on_train_batch_start": drop_the_first_window}]
)
def test_code_that_accumulating_in_the_state_cannot_serve_spoils_one_step_and_is_told_so(
    methods, compress, monkeypatch
):
    kind, three = type("Custom", (Model,), methods), {"accumulate_grad_batches": 3, "max_epochs": 3}
    begun, begin = [], OnePass.begin
    monkeypatch.setattr(OnePass, "begin", lambda *args: (begun.append(model.global_step), begin(*args)))
    outcome = fit(model := kind(SGD), {"exact": False, "compress": compress}, **three)
    assert differs(outcome.warnings) and set(begun) == {0}
    assert outcome.release.status.mode == ("compressed" if compress is None else "ordinary")


@pytest.mark.parametrize("release", [{}, {"exact": False}], ids=str)
def test_a_manual_loop_that_passes_lightning_by_is_told_so(release):
    def training_step(module, batch, batch_idx):
        (optimizer := module.optimizers(use_pl_optimizer=False)).zero_grad()
        module.loss(batch).backward()
        optimizer.step()

    model = type("Raw", (Model,), {"training_step": training_step})(schedule=None)
    model.automatic_optimization = False
    outcome = fit(model, release)
    assert "Call self.manual_backward" in outcome.warnings[0] and outcome.release.status.mode == "ordinary"
