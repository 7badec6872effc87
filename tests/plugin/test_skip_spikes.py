"""A run that leaves spikes out, against one that never had them."""

import copy
import math
import pickle
from functools import partial

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_stable_opt import LARS, GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from tests.plugin.harness import leftovers
from tests.plugin.spiky import Absent, Behaviour, Spiky, train
from tests.support import assert_same


class Counting(torch.optim.SGD):
    """Like several published optimizers, it counts steps in its groups, with or without gradients."""

    def step(self, closure=None):
        loss = super().step(closure)
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        return loss


class States(pl.Callback):
    def __init__(self):
        self.after = []

    def on_train_batch_end(self, trainer, module, *_):
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        state = [module.state_dict(), trainer.optimizers[0].state_dict(), scaler and scaler.state_dict()]
        self.after.append(copy.deepcopy(state))


def scaled():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))}


def count(trainer):
    return trainer.callback_metrics["skipped_spikes"]


SETTINGS = {
    "ordinary": (None, dict),
    "released": ({}, dict),
    "two passes": ({"two_pass": True}, partial(dict, gradient_clip_val=0.5)),
    "16-mixed": (None, scaled),
    "16-mixed in one pass": ({"exact": False}, scaled),
}


@pytest.mark.parametrize("optimizer", [StableAdamW, partial(torch.optim.AdamW, fused=True), Counting])
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_skipped_step_changes_nothing(setting, optimizer):
    release, options = SETTINGS[setting]
    callbacks = [SkipSpikes(), *([] if release is None else [GradientRelease(**release, strict=True)])]
    bad = {0: math.nan, 14: 10, 15: math.inf, 17: 10}
    model = Spiky(bad, optimizer=optimizer, norm=nn.BatchNorm1d)
    trainer, _ = train(
        model, [*callbacks[:: 1 if optimizer is StableAdamW else -1], states := States()], 20, **options()
    )
    assert count(trainer) == 4 and not leftovers(trainer)
    assert not states.after[0][1]["state"]
    for step in range(1, 20):
        if step in bad:
            assert_same(states.after[step], states.after[step - 1])
        else:
            assert not states.after[step][0]["head.weight"].equal(states.after[step - 1][0]["head.weight"])
    assert all(value.isfinite().all() for value in model.state_dict().values())


@pytest.mark.parametrize("release", [None, {}, {"exact": False}], ids=str)
@pytest.mark.parametrize("optimizer", [StableAdamW, partial(LARS, momentum=0.9)], ids=["stableadamw", "lars"])
def test_under_accumulation_only_the_bad_micro_batch_is_dropped(optimizer, release):
    # The first, middle and last of a step, a whole step, and all but a step's first.
    bad = {15: 10, 19: math.nan, 23: math.nan, 27: 10, 28: 10, 29: 10, 34: 10, 35: 10}
    models = Spiky(bad, optimizer=optimizer), Absent(zeroed=bad, optimizer=optimizer)
    for model, skip in zip(models, ([SkipSpikes()], []), strict=True):
        releases = [] if release is None else [GradientRelease(**release, strict=True)]
        train(model, [*releases, *skip], 39, accumulate_grad_batches=3)
    assert_same(*(model.state_dict() for model in models))


@pytest.mark.parametrize("factor", [1000, math.nan])
@pytest.mark.parametrize("setting", ["ordinary", "clipped", "deferred"])
def test_held_gradients_are_judged_too(setting, factor):
    options = {} if setting == "ordinary" else {"gradient_clip_val": 0.5}
    models = Spiky(faults={20: ("blocks.1.0", factor)}), Absent(zeroed=[20])
    callbacks = [SkipSpikes(), monitor := GradNormMonitor(), *[GradientRelease()] * (setting == "deferred")]
    trainer, _ = train(models[0], callbacks, **options)
    train(models[1], [], **options)
    assert_same(*(model.state_dict() for model in models))
    assert count(trainer) == 1 and [(s.step, s.layer) for s in monitor.spikes] == [(20, "blocks.1.0")]


def test_a_gradient_spike_leaves_batch_norms_statistics_alone():
    seen = []

    class Note(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append(copy.deepcopy(module.state_dict()))

    train(Spiky(faults={20: ("blocks.1.0", 1000)}, norm=nn.BatchNorm1d), [SkipSpikes(), Note()], 22)
    assert_same(seen[20], seen[19])
    assert not seen[21]["blocks.3.running_mean"].equal(seen[20]["blocks.3.running_mean"])


def test_the_scaler_still_sees_an_overflow_and_its_scale_is_no_spike():
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_factor=64.0, growth_interval=20)
    model = Spiky(faults={24: ("head", math.inf), 27: ("head", 100)})
    trainer, _ = train(model, [SkipSpikes()], plugins=MixedPrecision("16-mixed", "cpu", scaler))
    assert count(trainer) == 1 and scaler.get_scale() == 32
    assert trainer.optimizers[0].state[model.head.weight]["step"] == 28


def test_a_bad_gradient_in_releases_watched_step_leaves_release_on():
    model = Spiky(faults={0: ("head", math.nan)})
    trainer, _ = train(model, [release := GradientRelease(strict=True), SkipSpikes()], 4)
    assert count(trainer) == 1 and release.status.active


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_lasting_change_is_let_through_but_a_nan_never(micro_batches):
    start, end = 14 * micro_batches, 30 * micro_batches
    options = {"accumulate_grad_batches": micro_batches}
    model = Spiky(dict.fromkeys(range(start, end), 5) | {end - 1: 100})
    trainer, (said,) = train(model, [SkipSpikes()], end, **options)
    assert count(trainer) == 5 * micro_batches + 1 and "lets steps through" in said
    trainer, (said,) = train(
        Spiky(dict.fromkeys(range(start, end), math.nan)), [SkipSpikes()], end, **options
    )
    assert count(trainer) == end - start and "nothing is learnt" in said


def test_the_history_and_the_count_survive_a_resume(tmp_path):
    bad = {12: 10, 15: 10}
    train(whole := Spiky(bad), [SkipSpikes()], 15, max_epochs=2)
    trainer, _ = train(Spiky(bad), [skip := SkipSpikes()], 15)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    skip = pickle.loads(pickle.dumps(skip))
    trainer, _ = train(resumed := Spiky(bad), [skip], 15, tmp_path / "last.ckpt", max_epochs=2)
    assert count(trainer) == 2
    assert_same(resumed.state_dict(), whole.state_dict())


def test_each_manual_backward_has_its_own_history_and_optimizer():
    class Two(Behaviour, pytorch_lightning.LightningModule):
        def configure_optimizers(self):
            return [StableAdamW(self.head.parameters()), torch.optim.AdamW(self.embed.parameters())]

        def training_step(self, batch, batch_idx):
            for optimizer, scale in zip(self.optimizers(), (1000, 10 if batch_idx == 20 else 1), strict=True):
                optimizer.zero_grad()
                with GradientRelease.releasing(optimizer):
                    self.manual_backward(self.loss(batch_idx) * scale)
                optimizer.step()

    model = Two()
    model.automatic_optimization = False
    trainer, _ = train(model, [GradientRelease(), SkipSpikes()], namespace=pytorch_lightning)
    steps = [next(iter(each.state.values()))["step"] for each in trainer.optimizers]
    assert steps == [30, 29] and count(trainer) == 1


def test_a_line_search_is_judged_at_its_start_only():
    def lbfgs(params, **_):
        return torch.optim.LBFGS(params, lr=0.05, max_iter=3, history_size=2)

    trainer, _ = train(Spiky({13: 100}, optimizer=lbfgs), [SkipSpikes(), states := States()], 15)
    assert count(trainer) == 1
    assert_same(states.after[13][0], states.after[12][0])


@pytest.mark.parametrize("step", [0, 15])
def test_under_release_a_nan_gradient_does_not_reach_torchs_optimizer(step):
    faults = {step: ("blocks.1.0", math.nan)}
    model, monitor = Spiky(faults=faults, optimizer=torch.optim.AdamW), GradNormMonitor()
    trainer, _ = train(model, [GradientRelease(strict=True), SkipSpikes(), monitor])
    assert all(param.isfinite().all() for param in model.parameters())
    assert [(spike.step, spike.layer) for spike in monitor.spikes] == [(step, "blocks.1.0")]
    assert trainer.optimizers[0].state[model.blocks[1][0].weight]["step"] == trainer.global_step - 1
