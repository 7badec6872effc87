"""What saving and resuming hold in the host's memory, and the remedy that the manual gives."""

import copy
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy

from benchmarks.checkpoints import DirectIO
from tests.checkpoint_memory import CASES, ELEMENTS, Stack, fit, peaks, section
from tests.support import assert_same


@pytest.mark.parametrize("case", CASES)
def test_a_resume_holds_the_model_and_the_loaded_file_and_no_more(case, tmp_path):
    """The model is still in float32 when Lightning reads the file."""
    path, precision = tmp_path / "saved.ckpt", CASES[case][2]
    resuming, _ = peaks(case, path, release=case != "8 bits")
    fit(Stack(CASES[case][0]), 1, precision=precision).save_checkpoint(path)
    assert resuming == pytest.approx(4 + path.stat().st_size / ELEMENTS, abs=0.15)


def test_a_checkpoint_that_the_user_holds_is_left_as_it_was(tmp_path):
    class InMemory(TorchCheckpointIO):
        def load_checkpoint(self, *args, **kwargs):
            return held

    fit(Stack(section()), 1).save_checkpoint(path := tmp_path / "saved.ckpt")
    untouched = copy.deepcopy(held := torch.load(path))
    fit(Stack(section()), 2, path, plugins=[InMemory()])
    assert_same(held["state_dict"], untouched["state_dict"])
    assert_same(held["optimizer_states"][0]["state"], untouched["optimizer_states"][0]["state"])


def test_after_a_resume_load_state_dict_leaves_its_argument_alone_again(tmp_path):
    fit(Stack(section()), 1).save_checkpoint(path := tmp_path / "saved.ckpt")
    (optimizer,) = fit(Stack(section()), 2, path).optimizers
    optimizer.load_state_dict(saved := torch.load(path)["optimizer_states"][0])
    next(iter(optimizer.state.values()))["exp_avg"].zero_()
    assert saved["state"][0]["exp_avg"].all()


def test_a_strategy_of_the_users_still_finds_the_weights(tmp_path):
    class Reading(SingleDeviceStrategy):
        def load_optimizer_state_dict(self, checkpoint):
            self.names = list(checkpoint["state_dict"])
            super().load_optimizer_state_dict(checkpoint)

    fit(Stack(section()), 1).save_checkpoint(path := tmp_path / "saved.ckpt")
    trainer = fit(module := Stack(section(), release=False), 2, path, strategy=Reading("cpu"))
    assert trainer.strategy.names == list(module.state_dict())


def test_the_manuals_checkpoint_io_saves_without_a_buffer(tmp_path):
    def buffered(*plugins):
        trainer = fit(Stack(section()), 1, plugins=list(plugins))
        trainer.save_checkpoint(tmp_path / "warm-up.ckpt")
        tracemalloc.start()
        trainer.save_checkpoint(tmp_path / "new" / "saved.ckpt")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / ELEMENTS

    assert buffered(DirectIO()) < 1 < 12 < buffered()
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["saved.ckpt"]


@pytest.mark.parametrize("case", ["8 bits", "torch's AdamW"])
def test_a_run_may_save_over_the_file_that_it_has_mapped(case, tmp_path):
    config, path = CASES[case][0], tmp_path / "last.ckpt"

    class Overwriting(Stack):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(path)

    for epochs in (1, 3, 4):
        fit(module := Overwriting(config), epochs, path if epochs > 1 else None, plugins=[DirectIO()])
    assert_same(module.state_dict(), fit(Stack(config), 4).lightning_module.state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_our_optimizer_keeps_nothing_of_a_mapped_file(tmp_path):
    class Looking(Stack):
        def on_train_start(self):
            self.is_mapped = str(path) in Path("/proc/self/maps").read_text()

    for case, is_mapped in ("8 bits", False), ("torch's AdamW", True):
        fit(Stack(CASES[case][0]), 1).save_checkpoint(path := tmp_path / f"{is_mapped}.ckpt")
        fit(module := Looking(CASES[case][0]), 2, path, plugins=[DirectIO()])
        assert module.is_mapped == is_mapped
