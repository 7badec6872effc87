"""What version 0.3.0.dev0 saved still loads, and trains on to the weights that it reached itself.

`fixtures/0.3.0.dev0/write.py` shows how each file was made.
"""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close

import lightning_stable_opt
from lightning_stable_opt import GradientRelease, GradNormMonitor, load_config
from tests.compatibility import subjects_0_3_0_dev0 as subjects
from tests.compatibility.subjects import fit
from tests.compatibility.subjects_0_2_0 import ADAMW, Module, step_on, train_past_spikes
from tests.compatibility.subjects_0_3_0_dev0 import RUNS
from tests.compatibility.test_saved_by_0_2_0 import SPIKES, assert_close_in_8_bits

FIXTURES = Path(__file__).parent / "fixtures" / "0.3.0.dev0"
MODES = {"never_compressed": "released", "spikes": None}


def load(name, weights_only=False):
    return torch.load(FIXTURES / name, weights_only=weights_only)


REACHED = load("reached.pt", weights_only=True)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_in_its_own_mode(name, recwarn):
    path = FIXTURES / f"{name}.ckpt"
    trainer = RUNS[name].resume(path)
    mode = next((each.status.mode for each in trainer.callbacks if isinstance(each, GradientRelease)), None)
    assert mode == MODES.get(name, "compressed")
    assert not [each.message for each in recwarn if "differ" in str(each.message)]
    ours, theirs = trainer.lightning_module.state_dict(), dict(REACHED[path.name])
    if RUNS[name].module.get("wide"):
        start = load(path.name, weights_only=True)["state_dict"]["body.weight"]
        assert_close_in_8_bits(ours.pop("body.weight"), theirs.pop("body.weight"), start)
    assert_close(ours, theirs)


def test_a_checkpoints_histories_show_the_next_spikes():
    trainer = RUNS["spikes"].fit(5, FIXTURES / "spikes.ckpt", [monitor := GradNormMonitor()])
    assert trainer.callback_metrics["skipped_spikes"] == len(SPIKES)
    assert [spike.step for spike in monitor.spikes] == SPIKES


def test_an_optimizer_and_its_scheduler_step_on():
    assert_close(step_on(*load("combined_scheduler.pt")), REACHED["combined_scheduler.pt"])


def test_a_module_trains_again():
    module = load("module.pt")
    assert module.optimizer_config == load_config(RUNS["several_optimizers"].config)
    assert_close(fit(module).lightning_module.state_dict(), REACHED["module.pt"])


def test_a_configuration_keeps_its_parallel_stacks():
    module = subjects.Towers(load("towers_config.pt"))
    assert_close(fit(module).lightning_module.state_dict(), REACHED["towers_config.pt"])


@pytest.mark.parametrize("age", ["new", "used"])
def test_callbacks_keep_their_arguments(age, tmp_path):
    logs = []
    for callbacks in (load("callbacks.pt", weights_only=True)[age], subjects.new_callbacks()):
        logger = CSVLogger(tmp_path)
        fit(Module({"optimizer": ADAMW}, wide=True), callbacks=list(callbacks.values()), logger=logger)
        assert callbacks["release"].status.mode == "compressed"
        logs.append(Path(logger.log_dir, "metrics.csv").read_text())
    assert "norms/layers/head/l2_norm" in logs[0] and "skipped_spikes" in logs[0] and logs[0] == logs[1]


def test_used_callbacks_keep_their_histories_and_records():
    used, records = load("callbacks.pt", weights_only=True)["used"], load("records.pt")
    assert used["release"].status == records["status"] and records["status"].mode == "compressed"
    assert used["monitor"].spikes == records["spikes"] and len(records["spikes"]) == 1
    trainer = train_past_spikes([used["monitor"], used["skipper"]])
    assert trainer.callback_metrics["skipped_spikes"] == len(SPIKES)
    assert [spike.step for spike in used["monitor"].spikes] == SPIKES


def test_classes_and_functions_pickled_by_name():
    loaded = load("public_names.pt")
    assert len(loaded) == 9
    assert loaded == {name: getattr(lightning_stable_opt, name) for name in loaded}
