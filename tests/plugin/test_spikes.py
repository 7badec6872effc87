"""Faults are planted in a real run, and the monitor must say where."""

import dataclasses
import json
import math
import pickle
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from lightning_stable_opt.plugin.monitor.history import Histories, LossHistory, NormHistory
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size
from lightning_stable_opt.plugin.monitor.steps import Layers
from tests.plugin.harness import QUIET
from tests.plugin.spiky import Spiky, train
from tests.support import ROOT, run_python

SETTINGS = {
    "ordinary": (None, {}),
    "clipped": (None, {"gradient_clip_val": 0.1}),
    "released": ({}, {}),
    "accumulated": ({}, {"accumulate_grad_batches": 2}),
    "one pass": (
        {"exact": False, "compress": False},
        {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
    ),
    "compressed": ({"exact": False}, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
}


def watch(model, setting="ordinary", callbacks=(), **options):
    """The spikes, and the warnings about them."""
    release, own = SETTINGS[setting]
    callbacks = [
        monitor := GradNormMonitor(),
        *callbacks,
        *([] if release is None else [GradientRelease(**release)]),
    ]
    _, said = train(model, callbacks, **own | options)
    return monitor.spikes, [text for text in said if text.startswith("Spike")]


def written(logger):
    lines = Path(logger.log_dir, "spikes.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_corrupt_batch_is_named_and_a_large_one_hides_no_smaller(setting, tmp_path):
    parts = SETTINGS[setting][1].get("accumulate_grad_batches", 1)
    loggers = [CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "tb")]
    bad = {24: 300, 31: 5, 39: 5}  # the last comes after the last row
    spikes, said = watch(Spiky(bad), setting, batches=20, max_epochs=2, logger=loggers)
    assert [(s.step, s.epoch, s.batch_idx, s.rank) for s in spikes] == [
        (n // parts, 1, n - 20, 0) for n in bad
    ]
    assert 30 < spikes[1].loss < 70 and spikes[0].norm > 10 * spikes[1].norm
    assert (
        len(said) == 3
        and f"step {31 // parts}, batch 11 of epoch 1" in said[1]
        and spikes[1].layer in said[1]
    )
    assert written(loggers[0]) == written(loggers[1]) == list(map(dataclasses.asdict, spikes))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_faulty_layer_is_named_even_if_the_whole_norm_hardly_shows_it(setting):
    optimizer = torch.optim.AdamW if setting in ("clipped", "released") else StableAdamW
    model = Spiky(faults={15: ("blocks.1.0", 100), 18: ("blocks.3", 30)}, optimizer=optimizer)
    spikes, _ = watch(model, setting, batches=40)
    assert [(spike.step, spike.layer) for spike in spikes] == [(15, "blocks.1.0"), (18, "blocks.3")]


@pytest.mark.parametrize(
    ("layer", "factor", "setting"),
    [
        ("blocks.1.0", math.nan, "clipped"),
        ("blocks.1.0", math.inf, "released"),
        ("blocks.1.0", 1000, "accumulated"),
        ("head", math.nan, "one pass"),
    ],
)
def test_a_fault_that_spreads_is_traced_to_where_backward_met_it(layer, factor, setting):
    def spoil(module, inputs, output):
        if model.global_step == 15:
            output.register_hook(lambda grad: grad * factor)

    model = Spiky()
    model.get_submodule(layer).register_forward_hook(spoil)
    (spike,), (said,) = watch(model, setting, batches=40)
    assert (spike.step, spike.layer) == (15, layer) and layer in said


def test_a_run_that_stays_at_nan_warns_once_and_writes_plain_json(tmp_path):
    logger = CSVLogger(tmp_path)
    spikes, said = watch(Spiky({3: math.nan}, optimizer=torch.optim.AdamW), logger=logger)
    assert [spike.step for spike in spikes] == [3, 4, 5, 6, 7] and len(said) == 1
    assert math.isnan(float(written(logger)[0]["loss"]))


def test_the_scalers_overflow_is_no_spike_but_a_loss_is():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
    (spike,), _ = watch(Spiky({20: 5}, faults={15: ("head", math.inf)}), plugins=plugin)
    assert spike.step == 20 and 30 < spike.loss < 70


def test_a_batch_that_was_left_out_is_still_recorded():
    (spike,), said = watch(Spiky({20: 5}), "released", [SkipSpikes()])
    assert (spike.step, spike.layer, spike.norm) == (20, None, None) and not said


def test_the_spike_that_ends_a_run_is_not_lost(tmp_path):
    class Failing(pl.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 16:
                raise KeyError

    logger = CSVLogger(tmp_path)
    with pytest.raises(KeyError):
        watch(Spiky({16: 5}), callbacks=[Failing()], logger=logger)
    assert [record["step"] for record in written(logger)] == [16]


def test_a_resume_keeps_the_history_and_the_spikes_though_no_row_was_logged(tmp_path):
    bad, options = {12: 5, 15: 5}, {"batches": 15, "max_epochs": 2, "log_every_n_steps": 100}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, _ = watch(Spiky(bad), callbacks=[saver], enable_checkpointing=True, **options)
    resumed, said = watch(Spiky(bad), ckpt_path=tmp_path / "epoch=0.ckpt", **options)
    assert [spike.step for spike in whole] == [12, 15] and resumed == whole and len(said) == 1


def test_a_monitor_pickles_with_its_spikes_and_forgets_them_for_a_new_run():
    train(Spiky({12: 5}), [monitor := GradNormMonitor()], 14)
    assert len(monitor.spikes) == 1 and pickle.loads(pickle.dumps(monitor)).spikes == monitor.spikes
    train(Spiky(), [monitor], 3)
    assert monitor.spikes == []


def test_a_new_run_in_the_same_folder_starts_a_new_list_and_a_resumed_one_adds_to_it(tmp_path):
    logger = TensorBoardLogger(tmp_path, version=0)
    watch(Spiky({11: 5}), batches=14, logger=logger)
    trainer, _ = train(Spiky({12: 5}), [GradNormMonitor()], 14, logger=logger)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    watch(Spiky({20: 5}), batches=14, max_epochs=2, logger=logger, ckpt_path=tmp_path / "last.ckpt")
    assert [record["step"] for record in written(logger)] == [12, 20]
    text = EventAccumulator(logger.log_dir).Reload().Tensors("spikes/text_summary")[-1]
    assert text.step == 20 and b"    Spike at step 20, batch 6 of epoch 1" in text.tensor_proto.string_val[0]


def test_early_stopping_can_end_a_run_after_its_first_spike():
    stopper = EarlyStopping("gradient_norms/spikes", divergence_threshold=0, patience=10**9)
    trainer, _ = train(Spiky({12: 5}), [GradNormMonitor(), stopper], 5, max_epochs=6)
    assert trainer.global_step == 15


@pytest.mark.slow
def test_the_example_counts_what_is_found(tmp_path):
    arguments = ["--seeds", "1", "--steps", "80", "--clean-steps", "80", "--settings", "Clipping"]
    output = run_python(ROOT / "examples/find_spikes.py", *arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
    # So early, the model has learnt too little of the bytes' order for the shuffled batch to stand out.
    assert "| Clipping | 2 of 3 | 3 of 3 | 0 |" in output


def test_unfreezing_and_an_epochs_short_last_batch_are_no_spikes():
    class Thawing(Spiky):
        def training_step(self, batch, batch_idx):
            self.embed.requires_grad_(self.global_step >= 20)
            return (self.head(self.embed(batch[:, :8])) - batch[:, 8:]).square().mean()

    data = torch.randn(20 * 512 + 1, 12, generator=torch.Generator().manual_seed(0))
    data[-1, 8:] = 2  # two deviations out: as one row of many, nothing unusual
    trainer = pl.Trainer(max_epochs=2, callbacks=[monitor := GradNormMonitor(), SkipSpikes()], **QUIET)
    trainer.fit(Thawing(), DataLoader(data, 512))
    assert monitor.spikes == [] and trainer.callback_metrics["skipped_spikes"] == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["falling", "negative", "near zero", "smooth", "waves"])
def test_healthy_curves_are_quiet_and_a_jump_in_them_is_not(kind, seed):
    noise, steps = np.random.default_rng(seed).normal(size=1000), np.arange(1000)
    curve, jump = {
        "falling": (2 + 8 * np.exp(-steps / 30) + 0.2 * noise, 5),
        "negative": (-steps / 100 + 0.2 * noise, 5),
        "near zero": (0.01 * noise**2, 2),
        "smooth": (2 + 0.1 * np.sin(steps / 50), 1),
        "waves": (1 + 0.4 * np.sin(steps / 6) + 0.003 * noise, 1),
    }[kind]
    curve[[300, 302, 700]] += jump
    history, found = LossHistory(), set()
    for step, loss in enumerate(curve.tolist()):
        (is_spike,) = history.judge([Sample(loss, Size())])
        found |= {step} if is_spike else set()
    assert found >= {300, 302, 700} and len(found) <= 4


@pytest.mark.parametrize("seed", range(3))
def test_layers_that_jump_about_in_the_first_steps_are_quiet_and_hide_no_later_fault(seed):
    random, history, found = np.random.default_rng(seed), NormHistory(), []
    spread = np.full((150, 12), 0.2)
    spread[:60, :4] = 1.5  # as attention's do in a small Llama
    norms = np.exp(spread * random.normal(size=spread.shape)) * np.repeat([0.001, 1], [4, 8])
    norms[90, 6] *= 30
    for step, row in enumerate(norms):
        history.note(row, is_spike := history.is_spike(row, Size()), Size())
        found += [step] * is_spike
    assert found == [90]


@pytest.mark.parametrize(
    ("bad_batch", "skips", "warns"),
    [(None, False, False), (28, False, True), (28, True, False), (12, False, False), (29, False, False)],
    ids=["steady loss", "spike follows", "batch left out", "spike came first", "spike long after"],
)
def test_a_high_rms_is_warned_of_only_if_the_loss_then_spikes(bad_batch, skips, warns, monkeypatch):
    monkeypatch.setattr(
        "lightning_stable_opt.plugin.monitor.history.NormHistory.limits", lambda _, n, __: np.full(n, 1e9)
    )  # so the fault gets through
    model = Spiky(targets={bad_batch: 1.7}, faults={20: ("embed", 1000)})
    callbacks = [GradientRelease(), GradNormMonitor(spike_threshold=3.5), *[SkipSpikes()] * skips]
    trainer, messages = train(model, callbacks, log_every_n_steps=21)
    assert trainer.callback_metrics["gradient_norms/rms_max"] > 4
    assert any("The loss was" in text for text in messages) == (bad_batch is not None and not skips)
    about_rms = [text for text in messages if "RMS" in text]
    assert len(about_rms) == warns
    for text in about_rms:
        assert "'embed.weight' was 4." in text
        assert "at step 20" in text and "loss spiked at step 28" in text and "lower the learning rate" in text


def test_saved_norms_follow_their_layers_into_another_order():
    layers = Layers(Spiky())
    layers.numbered(["head", "new", "embed"])
    histories = Histories(
        {"layers": ["embed", "head"], "norms": {0: ([[1.0, 2.0]], 1, [[3.0, 4.0]])}}, layers
    )
    assert histories.state()["norms"] == {0: ([[2.0, 0.0, 1.0]], 1, [[4.0, 0.0, 3.0]], [])}


def test_a_fault_is_traced_to_its_layer_though_an_earlier_one_happens_to_grow_more():
    def spoil(module, inputs, output):
        if model.global_step == 15:
            output.register_hook(lambda grad: grad * 100)

    model = Spiky(faults={15: ("embed", 3)})
    model.blocks[1][0].register_forward_hook(spoil)
    (spike,), _ = watch(model, batches=20)
    assert spike.layer == "blocks.1.0"
