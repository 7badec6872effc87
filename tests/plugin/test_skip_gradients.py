"""A gradient that spikes while the loss is as usual, in each mode of release."""

import copy
import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from tests.plugin.spiky import Spiky, train
from tests.support import assert_same

SGD = partial(torch.optim.SGD, momentum=0.9)
CLIPPED, ACCUMULATED = {"gradient_clip_val": 0.5}, {"accumulate_grad_batches": 2}
ONE_PASS, COMPRESSED = {"exact": False, "compress": False}, {"exact": False, "compress": True}
FAULT = {12: ("blocks.1.0", 1e4)}


class Weights(pl.Callback):
    def __init__(self):
        self.after = {}

    def on_train_batch_end(self, trainer, module, *_):
        self.after[trainer.global_step - 1] = copy.deepcopy(module.state_dict())

    def unmoved(self, step):
        return [name for name, each in self.after[step].items() if each.equal(self.after[step - 1][name])]


def count(trainer):
    return trainer.callback_metrics["skipped_spikes"]


@pytest.mark.parametrize("optimizer", [StableAdamW, SGD], ids=["stableadamw", "SGD"])
@pytest.mark.parametrize(
    ("release", "options"),
    [({}, CLIPPED), ({"two_pass": True}, CLIPPED), (COMPRESSED, ACCUMULATED), (COMPRESSED, {})],
    ids=str,
)
def test_where_the_whole_gradient_is_known_in_time_the_whole_step_is_left_out(release, options, optimizer):
    """These tensors are too small to be compressed with a loss, so that mode has the same bits too."""
    models, batches = (
        [Spiky(faults=FAULT, optimizer=optimizer) for _ in range(2)],
        14 * options.get("accumulate_grad_batches", 1),
    )
    trainer, said = train(
        models[0], [GradientRelease(**release), SkipSpikes(), weights := Weights()], batches, **options
    )
    train(models[1], [SkipSpikes()], batches, **options)
    assert_same(*(model.state_dict() for model in models))
    assert count(trainer) == 1 and not any("Spike" in text for text in said)
    assert_same(weights.after[12], weights.after[11])


@pytest.mark.parametrize(
    "optimizer", [StableAdamW, SGD, torch.optim.AdamW], ids=["stableadamw", "SGD", "AdamW"]
)
@pytest.mark.parametrize(("release", "options"), [({}, {}), (ONE_PASS, CLIPPED)], ids=str)
def test_elsewhere_the_tensor_is_and_that_is_said_once(release, options, optimizer, caplog):
    model, monitor = Spiky(faults=FAULT | {14: ("head", 300)}, optimizer=optimizer), GradNormMonitor()
    callbacks = [GradientRelease(**release, strict=True), SkipSpikes(), monitor, weights := Weights()]
    trainer, (said,) = train(model, callbacks, 16, **options)
    assert [weights.unmoved(step) for step in range(11, 16)] == [
        [],
        ["blocks.1.0.weight"],
        [],
        ["head.weight"],
        [],
    ]
    assert said.startswith("SkipSpikes left out 'blocks.1.0.weight' at step 12. The gradient grew most in")
    assert "7 more all the same" in said and "(exact=False, compress=True) would skip the whole" in said
    (line,) = [each for each in caplog.messages if "left out" in each]
    assert line.startswith("SkipSpikes left out 'head.weight' at step 14.") and count(trainer) == 2
    assert [(spike.step, spike.layer) for spike in monitor.spikes] == [(12, "blocks.1.0"), (14, "head")]


@pytest.mark.parametrize("optimizer", [StableAdamW, SGD], ids=["stableadamw", "SGD"])
def test_with_micro_batches_in_the_state_a_spike_counts_as_zero(optimizer):
    models = [Spiky(faults={12: ("head", factor)}, optimizer=optimizer) for factor in (1e4, 0)]
    counts = [
        count(train(each, [GradientRelease(**ONE_PASS, strict=True), SkipSpikes()], 26, **ACCUMULATED)[0])
        for each in models
    ]
    assert counts == [1, 0]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-6)


def test_after_five_in_a_row_the_tensor_is_stepped_again_also_across_a_resume(tmp_path):
    def run(*callbacks, **options):
        model = Spiky(faults=dict.fromkeys(range(18, 26), ("head", 100)))
        callbacks = [GradientRelease(strict=True), SkipSpikes(), *callbacks]
        trainer, said = train(model, callbacks, 7, max_epochs=4, **options)
        assert count(trainer) == 5 and sum("lets steps through" in text for text in said) == 1
        return model.state_dict()

    whole = run(
        weights := Weights(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), enable_checkpointing=True
    )
    assert [step for step in range(1, 28) if weights.unmoved(step)] == [18, 19, 20, 21, 22]
    assert_same(run(ckpt_path=tmp_path / "step=14.ckpt"), whole)
    run(ckpt_path=tmp_path / "step=21.ckpt")  # whose first step is watched, and so is left out whole


class Uneven(Spiky):
    """A LoRA pair that starts at zero, experts of which some are rarely used, and a layer that is thawed."""

    def __init__(self):
        super().__init__(optimizer=torch.optim.AdamW)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.embed.register_forward_hook(self.adapt)

    def adapt(self, module, inputs, x):
        step = self.global_step
        rows = (32, 32 if step == 50 else step % 2, 32 * (step % 23 == 22))
        x = x + self.up(self.down(x))
        for expert, used in zip(self.experts, rows, strict=True):
            x = torch.cat([x[:used] + expert(x[:used]), x[used:]]) if used else x
        return x

    def on_train_batch_start(self, batch, batch_idx):
        self.head.requires_grad_(batch_idx >= 30)
        self.trainer.optimizers[0].param_groups[0]["lr"] = 3e-3 * min(1, batch_idx / 40) ** 2


def test_healthy_tensors_are_never_held_back():
    trainer, said = train(model := Uneven(), [GradientRelease(strict=True), SkipSpikes()], 70)
    train(reference := Uneven(), [], 70)
    assert count(trainer) == 0 and not any("SkipSpikes" in text for text in said)
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("release", "options"),
    [
        (None, {}),
        (None, CLIPPED),
        ({}, {}),
        ({"two_pass": True}, CLIPPED),
        (ONE_PASS, CLIPPED),
        (ONE_PASS, ACCUMULATED),
        (COMPRESSED, {}),
    ],
    ids=str,
)
def test_a_nan_gradient_is_spoken_of_once(release, options, skips, caplog):
    callbacks = [SkipSpikes()] * skips + ([] if release is None else [GradientRelease(**release)])
    model = Spiky(faults={2: ("blocks.1.0", math.nan)})
    _, said = train(model, callbacks, 8, **options)
    assert sum("NaN" in text for text in said + [each for each in caplog.messages if "left out" in each]) == 1
    assert all(param.isfinite().all() for param in model.parameters())
