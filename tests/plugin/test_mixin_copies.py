"""A Trainer can be pickled and copied during a fit, as spawned DataLoader workers need."""

import copy
import pickle
import pickletools

import lightning as L
import pytest

from tests.config.training import Model, SaveAfterEpoch, assert_same_weights, fit
from tests.plugin.test_mixin_distributed import CONFIG, ENTRIES

HOOKS = ("setup", "on_fit_start", "on_train_start", "on_after_backward", "on_train_batch_end", "teardown")


class Copier(L.Callback):
    """Notes the names in the pickles of the Trainer."""

    def __init__(self):
        self.names = set()

    def __getstate__(self):
        return {}

    def copy(self, trainer, *_, **__):
        if trainer.fit_loop.epoch_loop.batch_idx < 2:
            pickle.loads(saved := pickle.dumps(trainer))
            copy.deepcopy(trainer)
            self.names |= {text for _, text, _ in pickletools.genops(saved) if isinstance(text, str)}


for hook in HOOKS:
    setattr(Copier, hook, Copier.copy)


class Manual(Model):
    def __init__(self, optimizer_config):
        super().__init__(optimizer_config)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            optimizer.step()
            scheduler.step()


PLAIN = {"gradient_release": False, "grad_norms": False}
ALL = {"gradient_release": True, "skip_spikes": True}


@pytest.mark.parametrize("callbacks", [PLAIN, ALL], ids=["plain", "callbacks"])
@pytest.mark.parametrize(("kind", "config"), [(Model, CONFIG), (Model, ENTRIES), (Manual, ENTRIES)])
def test_copies_change_nothing_and_leave_the_running_fit_behind(kind, config, callbacks, tmp_path):
    path, copier = tmp_path / "c.ckpt", Copier()
    fit(whole := kind(config | callbacks), max_epochs=2, callbacks=[SaveAfterEpoch(path)])
    fit(resumed := kind(config | callbacks), max_epochs=2, ckpt_path=path, callbacks=[copier])
    assert_same_weights(resumed, whole)
    assert "ConfiguredFit" in copier.names and not copier.names & {"BuiltOptimizers", "ResumePlan"}
