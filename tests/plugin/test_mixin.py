"""The mixin's optimizer and callbacks under a real Trainer."""

import csv
import inspect

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger

from lightning_stable_opt import (
    LARS,
    ConfigError,
    GradientRelease,
    GradNormMonitor,
    MemoryReport,
    OptimizerConfigMixin,
    SkipSpikes,
    StableAdamW,
    load_config,
)
from lightning_stable_opt.config import sections
from tests.config.training import Handwritten, Model, Regression, assert_same_weights, fit

RELEASED = {"optimizer": {"name": "adamw", "lr": 0.01}, "gradient_release": True}


def of_type(trainer, kind):
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


@pytest.mark.parametrize("lightning", [L, pytorch_lightning])
def test_equals_handwritten_adamw_and_releases(lightning):
    class Ours(OptimizerConfigMixin, Regression, lightning.LightningModule):
        optimizer_config = load_config(
            RELEASED,
            ["optimizer.filter_bias_norm_wd=true", "optimizer.groups=[{match: back*, lr_scale: 0.1}]"],
        )

    def configure(module):
        return torch.optim.AdamW(
            {"params": [p], "lr": 0.001 if "back" in name else 0.01, "weight_decay": 0.01 * (p.ndim > 1)}
            for name, p in module.named_parameters()
        )

    ours, theirs = Ours(), Handwritten(configure)
    trainer = fit(ours, lightning=lightning, max_epochs=2)
    fit(theirs, max_epochs=2)
    assert_same_weights(ours, theirs, 1e-6)
    assert (ours.kept_gradients, theirs.kept_gradients) == ({False}, {True})
    assert trainer.callback_metrics["gradient_norms/l2_norm"] > 0


def test_logger_shows_group_names_and_norms(tmp_path):
    config = load_config(RELEASED, ["optimizer.groups=[{match: 'backbone.*'}]", "grad_norms.prefix=g"])
    logger = CSVLogger(tmp_path)
    fit(
        Model(config),
        max_steps=2,
        logger=logger,
        log_every_n_steps=1,
        callbacks=[LearningRateMonitor()],
    )
    with open(logger.experiment.metrics_file_path) as file:
        columns = set(next(csv.reader(file)))
    assert {"lr-StableAdamW/default", "lr-StableAdamW/backbone", "g/l1_norm", "g/l2_norm"} <= columns
    assert "gradient_norms/l2_norm" not in columns


def test_keys_are_the_callbacks_arguments():
    assert set(sections.RELEASE_KEYS) == set(inspect.signature(GradientRelease).parameters)
    assert set(sections.MONITOR_KEYS) == set(inspect.signature(GradNormMonitor).parameters)


def test_norms_can_be_switched_off():
    trainer = fit(Model({**RELEASED, "grad_norms": False}), max_steps=1)
    assert of_type(trainer, GradientRelease) and not of_type(trainer, GradNormMonitor)
    trainer = fit(Model(RELEASED), max_steps=1, callbacks=[GradientRelease(log_norms=False)])
    assert not of_type(trainer, GradNormMonitor)


def test_users_own_callbacks_win():
    release, monitor, skip = GradientRelease(), GradNormMonitor(), SkipSpikes()

    class Child(Model):
        def configure_callbacks(self):
            return [*super().configure_callbacks(), release]

    trainer = fit(Child({**RELEASED, "skip_spikes": True}), max_steps=1, callbacks=[monitor, skip])
    assert of_type(trainer, SkipSpikes) == [skip]
    assert (of_type(trainer, GradientRelease), of_type(trainer, GradNormMonitor)) == ([release], [monitor])


def test_the_users_own_memory_report_is_the_only_one():
    trainer = fit(Model({**RELEASED, "memory_report": True}), max_steps=2, callbacks=[own := MemoryReport()])
    assert of_type(trainer, MemoryReport) == [own]


def test_hooks_overridden_without_super_lose_nothing(tmp_path):
    own, calls = L.Callback(), []

    class Hooks:
        def on_load_checkpoint(self, checkpoint):
            calls.append(checkpoint["mine"])

    class Child(Hooks, Model):
        def configure_callbacks(self):
            return own

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 1

    model = Child()
    model.optimizer_config = RELEASED
    trainer = fit(model, max_epochs=1)
    trainer.save_checkpoint(tmp_path / "c.ckpt")
    loaded = Child.load_from_checkpoint(tmp_path / "c.ckpt")
    fit(loaded, max_steps=1)
    assert own in trainer.callbacks and calls == [1]
    assert model.kept_gradients == loaded.kept_gradients == {False}


def test_configuration_set_in_setup_still_releases():
    class Late(Model):
        def setup(self, stage):
            self.optimizer_config = RELEASED

    model = Late()
    trainer = fit(model, max_steps=2)
    assert model.kept_gradients == {False}
    assert (
        len(of_type(trainer, GradNormMonitor)) == 1 and "gradient_norms/l1_norm" in trainer.callback_metrics
    )


def test_with_a_configuration_set_in_setup_a_checkpoint_monitors_its_own_steps_norm(tmp_path):
    class Late(Model):
        def setup(self, stage):
            self.optimizer_config = RELEASED

    key = "gradient_norms/l2_norm"
    saver = ModelCheckpoint(tmp_path, monitor=key, every_n_train_steps=2)
    trainer = fit(Late(), max_steps=2, callbacks=[saver], enable_checkpointing=True)
    assert saver.best_model_score == trainer.callback_metrics[key]


def test_second_fit_follows_the_new_configuration():
    model = Model(RELEASED)
    trainer = fit(model, max_epochs=1)
    model.optimizer_config = {"optimizer": {"name": "lars"}}
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, trainer.train_dataloader)
    assert isinstance(trainer.optimizers[0], LARS) and model.kept_gradients == {False, True}
    assert not of_type(trainer, GradientRelease) and len(of_type(trainer, GradNormMonitor)) == 1


def test_missing_configuration_stops_the_fit(tmp_path):
    class OwnOptimizer(Model):
        def configure_optimizers(self):
            return LARS(self.parameters())

    with pytest.raises(ConfigError, match="Model has no optimizer_config"):
        fit(Model(), max_steps=1)
    for model in (Model(tmp_path / "gone.yaml"), OwnOptimizer(tmp_path / "gone.yaml")):
        with pytest.raises(ConfigError, match=r"gone\.yaml: no such file"):
            fit(model, max_steps=1)
        assert not model.rates


def test_a_leftover_configure_optimizers_is_pointed_out(recwarn):
    class Extends(Model):
        def configure_optimizers(self):
            return super().configure_optimizers()

    class Replaces(Model):
        def configure_optimizers(self):
            return LARS(self.parameters())

    fit(Extends(RELEASED), max_steps=1)
    assert not [each for each in recwarn if "not used" in str(each.message)]
    with pytest.warns(UserWarning, match="not used, because Replaces has a configure_optimizers"):
        fit(Replaces(RELEASED), max_steps=1)


def test_mixin_after_lightning_module_is_refused():
    with pytest.raises(TypeError, match="must come before LightningModule"):

        class Wrong(L.LightningModule, OptimizerConfigMixin):
            pass


def test_works_without_a_trainer():
    result = Model(
        {**RELEASED, "scheduler": {"name": "cosine_with_warmup", "t_max": 5}}
    ).configure_optimizers()
    assert isinstance(result["optimizer"], StableAdamW) and result["lr_scheduler"]["interval"] == "step"


def test_weight_averaging_copies_the_module():
    models = [Model({**RELEASED, "gradient_release": release}) for release in (True, False)]
    for model in models:
        fit(model, max_epochs=3, callbacks=[StochasticWeightAveraging(1e-3, swa_epoch_start=1, device="cpu")])
    assert_same_weights(*models)


ONE_CYCLE = {"name": "OneCycleLR", "max_lr": 0.05, "total_steps": 12, "interval": "step"}


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        ({"_target_": "AdamW", "lr": 0.01, "fused": True}, None),
        ({"_target_": "AdamW", "amsgrad": True}, ONE_CYCLE),
        ({"_target_": "SGD", "momentum": 0.9, "groups": [{"match": "*.bias", "maximize": True}]}, ONE_CYCLE),
    ],
)
def test_a_named_class_is_built_and_released_as_it_is(optimizer, scheduler, precision):
    config = {"optimizer": optimizer, "scheduler": scheduler}
    ours, theirs = Model({**config, "optimizer_in_bwd": True}), Model(config)
    for model in ours, theirs:
        built = fit(model, max_epochs=2, precision=precision).optimizers[0]
        assert type(built) is getattr(torch.optim, optimizer["_target_"])
    assert ours.kept_gradients == {False}
    assert_same_weights(ours, theirs)
