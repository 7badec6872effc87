"""Interrupts, errors, and long runs."""

import gc
import signal
import sys
import tracemalloc

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, register_gradient_release
from lightning_stable_opt.plugin.release import decision
from tests.plugin.harness import QUIET, Model, dataset, fit, leftovers
from tests.support import assert_same


class Faulty(Model):
    """Calls `fault` in the middle of the fourth backward."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x, skip_branch=False):
        hidden = self.blocks[0](self.first(x))
        if self.training and self.global_step == 3:
            hidden.register_hook(lambda grad: self.fault())
        return self.head(hidden)


@pytest.fixture
def _default_interrupt():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def half_done(path):
    return torch.load(path, weights_only=True)["optimizer_states"][0]["param_groups"][0]["half_done"]


@pytest.mark.usefixtures("_default_interrupt")
def test_ctrl_c_in_backward_leaves_a_whole_step(tmp_path):
    model, saver = Faulty(lambda: signal.raise_signal(signal.SIGINT)), OnExceptionCheckpoint(tmp_path)
    with pytest.raises(SystemExit):
        fit(model, {}, [saver], enable_checkpointing=True, default_root_dir=tmp_path)
    saved = torch.load(saver.ckpt_path, weights_only=True)
    assert_same(saved["state_dict"], fit(Faulty(lambda: None), max_steps=4).weights)
    assert saved["global_step"] == saved["lr_schedulers"][0]["last_epoch"] == 4
    assert not half_done(saver.ckpt_path) and not leftovers(model.trainer)


@pytest.mark.usefixtures("_default_interrupt")
def test_a_handler_that_lets_training_go_on_gets_one_ctrl_c_once():
    model, steps = Faulty(lambda: signal.raise_signal(signal.SIGINT)), []
    signal.signal(signal.SIGINT, lambda *_: steps.append(model.global_step))
    assert fit(model, {}, max_steps=6).trainer.global_step == 6
    assert steps == [4]


def interrupt_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.usefixtures("_default_interrupt")
@pytest.mark.parametrize(
    ("fault", "error"), [(lambda: 1 / 0, ZeroDivisionError), (interrupt_twice, SystemExit)]
)
def test_a_checkpoint_from_inside_backward_is_marked_and_warns(fault, error, tmp_path):
    model, saver = Faulty(fault), OnExceptionCheckpoint(tmp_path)
    with pytest.raises(error):
        fit(model, {}, [saver], enable_checkpointing=True, default_root_dir=tmp_path)
    assert half_done(saver.ckpt_path) and not leftovers(model.trainer)
    assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
    resumed = fit(Faulty(lambda: None), ckpt_path=saver.ckpt_path)
    assert len(resumed.warnings) == 1 and "interrupted a step" in resumed.warnings[0]
    resumed.trainer.save_checkpoint(tmp_path / "later.ckpt")
    assert not half_done(tmp_path / "later.ckpt")


class Spoiler(torch.autograd.Function):
    """Overwrites what it saved, unseen by autograd, as some fused kernels do."""

    @staticmethod
    def forward(context, x):
        context.factor = torch.ones(())
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * context.factor.mul_(3)


def test_two_passes_notice_a_backward_that_cannot_be_repeated(monkeypatch):
    kind = type("Spoilt", (Model,), {"loss": lambda self, *args: Spoiler.apply(Model.loss(self, *args))})
    outcome = fit(kind(), {"two_pass": True}, gradient_clip_val=1.0)
    assert_same(outcome.weights, fit(kind(), gradient_clip_val=1.0).weights)
    assert "same gradients twice" in outcome.release.status.reason
    monkeypatch.setattr(decision, "may_hold_gradients", lambda context: False)
    with pytest.raises(RuntimeError, match="cannot be repeated"):
        fit(kind(), {"two_pass": True}, gradient_clip_val=1.0)


def test_a_sparse_embedding_is_refused_by_name_before_training():
    model = Model()
    model.table = torch.nn.Embedding(4, 8, sparse=True)
    with pytest.raises(ValueError, match=r"'table\.weight'.*sparse"):
        fit(model, {})
    assert_same(model.head.weight, Model().head.weight)


def test_plain_hooks_and_the_callback_together_are_refused():
    def build(params):
        optimizer = Model().build_optimizer(params)
        register_gradient_release(model, optimizer)
        return optimizer

    with pytest.raises(RuntimeError, match="register_gradient_release"):
        fit(model := Model(build), {})


@pytest.mark.parametrize("callback", [GradientRelease, GradNormMonitor])
@pytest.mark.parametrize(("strategy", "name"), [(FSDPStrategy, "FSDP1"), (DeepSpeedStrategy, "DeepSpeed")])
def test_fsdp1_and_deepspeed_are_refused_by_name(callback, strategy, name):
    trainer = pl.Trainer(accelerator="cpu", logger=False)
    # Neither can be set up on a CPU, and the refusal comes before they would be.
    trainer._accelerator_connector.strategy = strategy.__new__(strategy)
    with pytest.raises(RuntimeError, match=f"^{strategy.__name__} .*{name}.*ModelParallelStrategy"):
        callback().setup(trainer, Model(), "fit")


@pytest.mark.parametrize(
    ("callback", "options"),
    [
        (GradientRelease, {"strict": "yes"}),
        (GradientRelease, {"harmless_hooks": ["on_after_backwards"]}),
        (GradNormMonitor, {"per_layer": -1}),
        (GradNormMonitor, {"spike_threshold": "high"}),
        (GradNormMonitor, {"prefix": ""}),
    ],
)
def test_bad_arguments_are_named(callback, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        callback(**options)


@pytest.mark.slow
def test_memory_is_flat_over_two_thousand_steps():
    readings = []

    class Census(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1650:  # early enough for the history of spikes to be replaced
                tracemalloc.start()
            if trainer.global_step in (200, 1800, 2000):
                gc.collect()
                sys._clear_type_cache()  # it holds on to thousands of attribute names that C code made
                tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
                readings.append((tensors, tracemalloc.get_traced_memory()[0]))

    model = Model(schedule=None)
    model.blocks = torch.nn.ModuleList()
    trainer = pl.Trainer(max_steps=2000, callbacks=[GradientRelease(), Census()], **QUIET)
    try:
        trainer.fit(model, DataLoader(dataset(8000), batch_size=4))
    finally:
        tracemalloc.stop()
    (tensors, _), (_, before), (tensors_at_end, after) = readings
    assert tensors_at_end <= tensors
    assert after - before < 8_000  # 40 bytes a step, less than any one object that a step could leak
