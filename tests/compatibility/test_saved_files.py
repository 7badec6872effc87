"""What version 0.1.0 saved still loads, and trains on. `fixtures/write.py` shows how each file was made.

Training is not compared bit for bit, since the files may come from another processor.
"""

import os
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import lightning_stable_opt
from lightning_stable_opt import GradientRelease, GradNormMonitor, load_config
from tests.compatibility import subjects
from tests.compatibility.subjects import BATCHES, OPTIMIZER_SECTIONS, PRECISIONS, Module, config, fit
from tests.support import assert_same, run_python

FIXTURES = Path(__file__).parent / "fixtures"
# Those of later versions too.
PICKLES = sorted(str(path) for path in FIXTURES.rglob("*") if path.suffix in (".pkl", ".pt"))


def load(name):
    path = FIXTURES / name
    return pickle.loads(path.read_bytes()) if path.suffix == ".pkl" else torch.load(path, weights_only=False)


def release_of(trainer):
    (release,) = (each for each in trainer.callbacks if isinstance(each, GradientRelease))
    return release


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("name", OPTIMIZER_SECTIONS)
class TestCheckpoint:
    def test_it_loads_whole(self, name, dtype):
        path = FIXTURES / f"{name}_{dtype}.ckpt"
        saved, module = torch.load(path, weights_only=True), Module(config(name))
        trainer = fit(module, ckpt_path=path, precision=PRECISIONS[dtype])
        assert trainer.global_step == BATCHES and module.dtype is getattr(torch, dtype)
        assert_same(module.state_dict(), saved["state_dict"])

        ours, (theirs,) = trainer.optimizers[0].state_dict(), saved["optimizer_states"]
        assert len(ours["state"]) == len(theirs["state"]) == 4
        for number, state in theirs["state"].items():
            assert_same({key: ours["state"][number][key] for key in state}, state)
        for group, saved_group in zip(ours["param_groups"], theirs["param_groups"], strict=True):
            saved_group.pop("format_version", None)
            assert {key: group[key] for key in saved_group} == saved_group

    def test_it_continues_as_if_never_stopped(self, name, dtype, recwarn):
        resumed, whole = Module(config(name)), Module(config(name))
        trainer = fit(resumed, 2, FIXTURES / f"{name}_{dtype}.ckpt", precision=PRECISIONS[dtype])
        assert not [each.message for each in recwarn if "differ" in str(each.message)]
        assert trainer.global_step == 2 * BATCHES and release_of(trainer).status.active
        (ours,), (theirs,) = trainer.optimizers, fit(whole, 2, precision=PRECISIONS[dtype]).optimizers
        assert_close(resumed.state_dict(), whole.state_dict())
        assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
        assert rates(ours) == pytest.approx(rates(theirs))

    def test_it_stands_in_for_a_lost_configuration(self, name, dtype):
        resumed, whole = Module(None), Module(config(name))
        fit(resumed, 2, FIXTURES / f"{name}_{dtype}.ckpt", precision=PRECISIONS[dtype])
        fit(whole, 2, precision=PRECISIONS[dtype])
        assert_close(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("name", OPTIMIZER_SECTIONS)
def test_an_optimizer_steps_on(name):
    loaded, new = load(f"{name}.pt"), subjects.new_optimizer(name)
    assert type(loaded) is type(new)
    assert (loaded.backend, loaded.return_norms) == (new.backend, new.return_norms)
    assert_close(subjects.take_steps(loaded, [0.5, 3]), subjects.take_steps(new, [1, 2, -1, 0.5, 3]))
    assert_close(loaded.state_dict()["state"], new.state_dict()["state"])
    assert_close(loaded.grad_norms, new.grad_norms)


@pytest.mark.parametrize("name", ["module.pt", "module_resumed.pt"])
def test_a_module_trains_again(name):
    loaded, new = load(name), Module(config())
    fit(new)
    assert_close(loaded.state_dict(), new.state_dict())
    assert loaded.optimizer_config == load_config(config())
    assert loaded.optimizer_config.resolved == load_config(config()).resolved

    ours, theirs = fit(loaded), fit(new)
    assert ours.global_step == BATCHES and release_of(ours).status.active
    assert_close(loaded.state_dict(), new.state_dict())
    assert rates(ours.optimizers[0]) == pytest.approx(rates(theirs.optimizers[0]))


def test_a_module_can_be_saved_again_before_it_trains(tmp_path):
    torch.save(load("module.pt"), tmp_path / "module.pt")
    again = torch.load(tmp_path / "module.pt", weights_only=False)
    assert again.optimizer_config == load_config(config())
    assert fit(again).global_step == BATCHES


def test_a_named_schedule_goes_on_from_its_step():
    loaded, new = load("scheduler.pt"), fit(Module(config())).lr_scheduler_configs[0].scheduler
    for _ in range(2 * BATCHES):
        for scheduler in (loaded, new):
            scheduler.optimizer.step()
            scheduler.step()
        assert rates(loaded.optimizer) == pytest.approx(rates(new.optimizer))
    assert loaded.get_last_lr() == pytest.approx([0.02, 0.02, 0.01, 0.01])


def test_a_configuration_with_a_scheduler_class():
    loaded = load("class_schedule.pkl")
    assert loaded == load_config(subjects.CLASS_SCHEDULE)
    assert rates(fit(Module(loaded)).optimizers[0]) == [0.125]


class Hooked(Module):
    def on_after_backward(self):
        if self.global_step < 0:
            print(self.body.weight.grad)


@pytest.mark.parametrize("name", ["release_new.pkl", "release_used.pkl"])
def test_gradient_release_keeps_each_argument(name):
    bare = {"optimizer": OPTIMIZER_SECTIONS["stableadamw"], "grad_norms": False}
    # The hook needs harmless_hooks, clipping needs two_pass, and accumulation needs optimizer_accumulation.
    for options in ({"gradient_clip_val": 1.0}, {"accumulate_grad_batches": 2}):
        release = load(name)
        trainer = fit(Hooked(bare), callbacks=[release], **options)
        assert release.status.active and release.status.reason is None
        assert not trainer.callback_metrics
    with pytest.raises(RuntimeError, match="strict=True"):
        fit(Module({"optimizer": {"name": "lbfgs"}}), callbacks=[load(name)])


def test_gradient_release_keeps_its_status():
    assert load("release_new.pkl").status == GradientRelease().status
    status = load("release_used.pkl").status
    assert (status.active, status.reason, status.backend) == (True, None, "numba")
    assert status.gradient_bytes == 4 * sum(param.numel() for param in Module(None).parameters())


@pytest.mark.parametrize("name", ["monitor_new.pkl", "monitor_used.pkl"])
def test_the_monitor_keeps_each_argument(name):
    metrics = []
    for monitor in (load(name), GradNormMonitor(per_layer=1, spike_threshold=0.5, prefix="norms")):
        with pytest.warns(UserWarning, match="RMS"):
            metrics.append(fit(Module(config()), callbacks=[monitor]).callback_metrics)
    assert "norms/l2_norm" in metrics[0]
    assert_same(*metrics)


def test_classes_and_functions_pickled_by_name():
    loaded = load("public_names.pkl")
    assert len(loaded) == 8
    assert loaded == {name: getattr(lightning_stable_opt, name) for name in loaded}


# Each file is loaded in a fork of a process that has not imported the package, so that none helps another.
# The libraries are imported beforehand only because they take seconds.
LOAD_EACH = """
import os, pickle, sys
import lightning.pytorch, pytorch_lightning, torch

assert "lightning_stable_opt" not in sys.modules
for path in sys.argv[1:]:
    if os.fork() == 0:
        with open(path, "rb") as file:
            pickle.load(file) if path.endswith(".pkl") else torch.load(file, weights_only=False)
        print("loaded", path, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_pickles_load_in_a_process_that_has_not_imported_the_package():
    output = run_python("-c", LOAD_EACH, *PICKLES)
    assert PICKLES and re.findall(r"^loaded (.+)", output, re.MULTILINE) == PICKLES, output


def test_an_optimizer_loads_without_lightning_or_omegaconf():
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False); print(*sys.modules)"
    modules = set(run_python("-c", program, FIXTURES / "stableadamw.pt").split())
    assert "lightning_stable_opt" in modules
    assert not modules & {"lightning", "pytorch_lightning", "omegaconf"}


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("plugin.gradient_release\nAbsent", AttributeError),
        ("plugin.monitor\nAbsent", AttributeError),
        ("plugin.configured.absent\nBuilt", ModuleNotFoundError),
    ],
)
def test_a_name_that_never_existed_is_not_found(place, error):
    with pytest.raises(error, match=r"(?i)absent"):
        pickle.loads(f"clightning_stable_opt.{place}\n.".encode())
