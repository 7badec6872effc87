"""A Trainer with our callbacks can be copied at any time, and gets back everything that they replaced."""

import copy
import itertools
import pickle
import signal
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from lightning_stable_opt.backward import heap
from lightning_stable_opt.plugin.timeline import Phase, Timeline
from tests.plugin.harness import QUIET, Model, fit, leftovers, loader
from tests.plugin.spiky import Spiky, train
from tests.plugin.test_exactness import scaled
from tests.plugin.test_faults import Faulty
from tests.support import assert_same

HOOKS = (
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_train_batch_end",
    "on_train_end",
)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def wrappers_of(trainer):
    owners = (
        trainer,
        trainer.strategy,
        trainer.precision_plugin,
        trainer.fit_loop,
        getattr(trainer.precision_plugin, "scaler", 0),
    )
    members = (value for owner in filter(None, owners) for value in vars(owner).values())
    return [each for each in members if type(each).__name__ == "_Wrapper"]


class Copier(pl.Callback):
    """A module leaves its Trainer out of a pickle, but a DataModule in a spawned worker does not."""

    copies = ()

    def __init__(self, clone):
        self.clone = clone

    def take(self, trainer, *_):
        if trainer.global_step in (2, 3):
            Copier.copies += (self.clone(trainer),)


for hook in HOOKS:
    setattr(Copier, hook, Copier.take)


@pytest.mark.parametrize("clone", [pickled, copy.deepcopy])
@pytest.mark.parametrize("options", [dict, scaled])
@pytest.mark.parametrize("optimizer", [StableAdamW, torch.optim.AdamW])
def test_a_copy_of_the_trainer_has_none_of_our_wrappers_and_the_run_is_the_same(clone, options, optimizer):
    weights = []
    for copiers in [], [Copier(clone)]:
        Copier.copies, model = (), Model(optimizer, schedule=None)
        model.training_step = model.loss  # `log` would keep a graph in the Trainer
        release = GradientRelease(
            exact=False, harmless_hooks=[each for each in HOOKS if "before_b" not in each]
        )
        trainer = pl.Trainer(callbacks=[release, SkipSpikes(), *copiers], max_steps=3, **QUIET | options())
        trainer.fit(model, loader())
        weights.append(model.state_dict())
    assert_same(*weights)
    assert release.status.active and len(Copier.copies) >= len(HOOKS)
    for each in Copier.copies:
        assert not wrappers_of(each) and each.strategy.backward.__self__ is each.strategy


def test_each_method_is_wrapped_once_and_the_phases_come_in_order():
    seen = []

    def note(trainer, *_):
        assert not any(type(each.original).__name__ == "_Wrapper" for each in wrappers_of(trainer))
        seen.append(Timeline.of(trainer).phase)

    model = Model()
    model.head.register_forward_hook(lambda *_: note(model.trainer))
    model.head.weight.register_hook(lambda _: note(model.trainer))
    hooks = LambdaCallback(on_before_optimizer_step=note, on_train_batch_end=note)
    fit(model, callbacks=[SkipSpikes(), GradientRelease(), hooks], max_steps=2, limit_val_batches=0)
    assert seen == 2 * [Phase.FORWARD, Phase.BACKWARD, Phase.BEFORE_STEP, Phase.BETWEEN_STEPS]


def test_the_order_of_our_callbacks_does_not_matter():
    outcomes = []
    for order in itertools.permutations((GradientRelease, SkipSpikes, GradNormMonitor)):
        callbacks = {kind: kind() for kind in order}
        trainer, _ = train(model := Spiky({14: 10}), callbacks.values(), 17)
        assert callbacks[GradientRelease].status.active and trainer.callback_metrics["skipped_spikes"] == 1
        outcomes.append(
            (model.state_dict(), dict(trainer.callback_metrics), callbacks[GradNormMonitor].spikes)
        )
    for weights, metrics, spikes in outcomes:
        assert_same((weights, metrics), outcomes[0][:2])
        assert spikes == outcomes[0][2] and len(spikes) == 1


@pytest.mark.parametrize("optimizer", ["stableadamw", torch.optim.AdamW])
def test_all_is_put_back_even_if_an_earlier_callback_fails_while_it_handles_an_error(optimizer):
    model, handler = Faulty(lambda: 1 / 0), signal.getsignal(signal.SIGINT)
    model.optimizer_name = optimizer
    callbacks = [LambdaCallback(on_exception=lambda *_: [][0]), GradientRelease(), SkipSpikes()]
    with pytest.raises(IndexError):
        fit(model, callbacks=callbacks, **scaled() if optimizer == "stableadamw" else {})
    assert not leftovers(model.trainer) and signal.getsignal(signal.SIGINT) == handler


def test_a_method_that_the_user_set_on_the_strategy_is_called_and_put_back():
    trainer = pl.Trainer(callbacks=[GradientRelease()], max_steps=2, **QUIET)
    trainer.strategy.backward = own = mock.Mock(wraps=trainer.strategy.backward)
    trainer.fit(Model(), loader())
    assert own.call_count == 2 and trainer.strategy.backward is own


def test_a_subclass_keeps_its_own_grad_during_and_after_a_fit():
    reads = []

    def read(param):
        reads.append(1)
        return torch.Tensor.grad.__get__(param)

    class Counted(nn.Parameter):
        grad = own = property(read, torch.Tensor.grad.__set__)

    def look(trainer, module):
        reads.clear()
        assert module.first.weight.grad is None and not reads
        assert module.head.weight.grad is None and reads

    model = Model(torch.optim.AdamW)
    model.head.weight = Counted(model.head.weight.data)
    assert fit(model, {}, [LambdaCallback(on_validation_end=look)]).release.status.active
    assert vars(Counted)["grad"] is Counted.own and "_grad" not in vars(Counted)


def test_a_deep_copy_that_trains_shows_in_the_originals_status():
    release = GradientRelease()
    fit(Model(), callbacks=copy.deepcopy([release]), max_epochs=1)
    assert release.status.active
    fit(Model(), callbacks=[release], max_epochs=1, gradient_clip_val=1.0)
    assert not release.status.active


def test_a_pickled_callback_does_not_claim_that_training_has_not_started():
    release = GradientRelease()
    fit(Model(), callbacks=[twin := pickled(release)], max_epochs=1)
    assert twin.status.active and "It was pickled" in release.status.reason


def test_release_works_without_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(heap, "_SIZES", tmp_path / "missing")
    monkeypatch.setattr(heap, "_CHECK_EVERY", 1)
    released = fit(Model(), {})
    assert released.most_alive == 1
    assert_same(released.weights, fit(Model()).weights)
