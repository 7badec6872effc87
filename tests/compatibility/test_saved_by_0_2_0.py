"""What version 0.2.0 saved still loads, and trains on to the weights that 0.2.0 itself reached.

`fixtures/0.2.0/write.py` shows how each file was made. Training is not compared bit for bit, since the files
may come from another processor.
"""

import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close

import lightning_stable_opt
from lightning_stable_opt import GradientRelease, GradNormMonitor, load_config
from tests.compatibility import subjects_0_2_0 as subjects
from tests.compatibility.subjects import OPTIMIZER_SECTIONS, fit
from tests.compatibility.subjects_0_2_0 import ADAMW, GRADIENT_SPIKES, LOSS_SPIKES, RUNS, Module
from tests.plugin.test_exactness import OwnStrategy
from tests.support import assert_same

FIXTURES = Path(__file__).parent / "fixtures" / "0.2.0"
REACHED = torch.load(FIXTURES / "reached.pt", weights_only=True)
SPIKES = sorted([*LOSS_SPIKES, *GRADIENT_SPIKES])


def load(name, weights_only=False):
    path = FIXTURES / name
    if path.suffix == ".pkl":
        return pickle.loads(path.read_bytes())
    return torch.load(path, weights_only=weights_only)


def assert_close_in_8_bits(ours, theirs, start):
    """Another processor may round a few codes the other way. Another hash would change a third of them."""
    assert (ours - theirs).norm() < 2e-4 * (theirs - start).norm()


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_loads_whole(name):
    saved = load(f"{name}.ckpt", weights_only=True)
    trainer = RUNS[name].fit(RUNS[name].epochs, FIXTURES / f"{name}.ckpt")
    assert trainer.global_step == saved["global_step"]
    assert_same(trainer.lightning_module.state_dict(), saved["state_dict"])

    ours, (theirs,) = trainer.optimizers[0].state_dict(), saved["optimizer_states"]
    assert len(ours["state"]) == len(theirs["state"]) == 4
    for number, state in theirs["state"].items():
        assert_same({key: ours["state"][number][key] for key in state}, state)
    for group, saved_group in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        saved_group.pop("format_version", None)
        assert {key: group[key] for key in saved_group} == saved_group


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes(name, recwarn):
    path = FIXTURES / f"{name}.ckpt"
    ours, theirs = RUNS[name].resume(path).lightning_module.state_dict(), dict(REACHED[path.name])
    assert not [each.message for each in recwarn if "differ" in str(each.message)]
    if "int8" in name:
        start = load(path.name)["state_dict"]["body.weight"]
        assert_close_in_8_bits(ours.pop("body.weight"), theirs.pop("body.weight"), start)
    assert_close(ours, theirs)


def test_a_checkpoints_histories_show_the_next_spikes():
    monitor = GradNormMonitor()
    trainer = RUNS["spikes"].fit(5, FIXTURES / "spikes.ckpt", [monitor])
    assert trainer.callback_metrics["skipped_spikes"] == len(SPIKES)
    assert [spike.step for spike in monitor.spikes] == SPIKES
    assert monitor.spikes[-1].layer == "head"


@pytest.mark.parametrize("name", OPTIMIZER_SECTIONS)
def test_an_optimizer_with_8_bit_state_steps_on(name):
    optimizer = load(f"{name}_int8.pt")
    ((param, state),) = optimizer.state.items()
    start = param.detach().clone()
    assert_close_in_8_bits(*subjects.step_on(optimizer), *REACHED[f"{name}_int8.pt"], start)
    assert state["exp_avg" if name == "stableadamw" else "momentum_buffer"].dtype is torch.int8


def test_several_optimizers_step_on():
    assert_close(subjects.step_on(load("combined.pt")), REACHED["combined.pt"])
    assert_close(subjects.step_on(*load("combined_scheduler.pt")), REACHED["combined_scheduler.pt"])


@pytest.mark.parametrize("name", ["module.pt", "module_resumed.pt"])
def test_a_module_with_several_optimizers_trains_again(name):
    module = pickle.loads(pickle.dumps(load(name)))
    assert load_config(module.optimizer_config) == load_config(subjects.SEVERAL)
    fit(module)
    assert_close(module.state_dict(), REACHED[name])


@pytest.fixture(params=["pickle", "weights_only"])
def callbacks(request):
    """Gives a callback's copies from before and after a fit."""
    suffix = ".pkl" if request.param == "pickle" else ".pt"
    return lambda name: load(name + suffix, weights_only=True)


class Hooked(Module):
    def on_after_backward(self):
        if self.global_step < 0:
            print(self.body.weight.grad)


@pytest.mark.parametrize("age", ["new", "used"])
def test_gradient_release_keeps_each_argument(callbacks, age):
    # The hook needs harmless_hooks, and clipping needs exact=False.
    bare, release = {"optimizer": ADAMW, "grad_norms": False}, callbacks("release")[age]
    trainer = fit(Hooked(bare), callbacks=[release], **subjects.CLIPPING)
    assert release.status.active and not trainer.callback_metrics
    with pytest.raises(RuntimeError, match="strict=True"):
        fit(Module(bare), callbacks=[callbacks("release")[age]], strategy=OwnStrategy("cpu"))


def test_gradient_release_keeps_its_status(callbacks):
    assert callbacks("release")["new"].status == GradientRelease().status
    status = callbacks("release")["used"].status
    assert (status.active, status.reason, status.backend) == (True, None, "numba")
    assert status.gradient_bytes == 4 * sum(param.numel() for param in Module(None).parameters())
    assert load("records.pkl")["status"] == status


@pytest.mark.parametrize("age", ["new", "used"])
def test_the_monitor_keeps_each_argument(callbacks, age, tmp_path):
    logs = []
    for monitor in (callbacks("monitor")[age], subjects.new_callbacks()["monitor"]):
        fit(Module({"optimizer": ADAMW}), callbacks=[monitor], logger=(logger := CSVLogger(tmp_path)))
        logs.append(Path(logger.log_dir, "metrics.csv").read_text())
    assert "norms/layers/head/l2_norm" in logs[0] and logs[0] == logs[1]


def test_used_callbacks_keep_their_histories_and_records(callbacks):
    monitor, skipper = callbacks("monitor")["used"], callbacks("skipper")["used"]
    assert [spike.step for spike in monitor.spikes] == SPIKES[:1]
    assert monitor.spikes == load("records.pkl")["spikes"]
    trainer = subjects.train_past_spikes([monitor, skipper])
    assert trainer.callback_metrics["skipped_spikes"] == len(SPIKES)
    assert [spike.step for spike in monitor.spikes] == SPIKES


def test_a_new_skipper_skips(callbacks):
    module = Module({"optimizer": ADAMW}, spiky=True)
    trainer = fit(module, 5, callbacks=[callbacks("skipper")["new"]])
    assert trainer.callback_metrics["skipped_spikes"] == len(SPIKES)
    assert_close(module.state_dict(), REACHED["spikes.ckpt"])


def test_classes_and_functions_pickled_by_name():
    loaded = load("public_names.pkl")
    assert len(loaded) == 9
    assert loaded == {name: getattr(lightning_stable_opt, name) for name in loaded}
