"""Saving, loading and resuming, with Lightning's default arguments."""

import io
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from omegaconf import DictConfig, OmegaConf

from lightning_stable_opt import ConfigError, MemoryReport, OptimizerConfigMixin, load_config
from tests.config.training import (
    Model,
    Regression,
    SaveAfterEpoch,
    Stateful,
    assert_same_weights,
    fit,
    save_at,
)

CONFIG = {
    "optimizer": {"name": "stableadamw", "lr": 0.01, "betas": [0.9, 0.95]},
    "scheduler": {"name": "linear_decay_with_warmup"},
    "gradient_release": True,
}


FIXTURE = Path(__file__).parent / "fixtures" / "mixin_format_1.ckpt"
# What the file that the fixture names, run.yaml, held.
FIXTURE_CONFIG = {
    "optimizer": {
        "name": "stableadamw",
        "lr": 0.01,
        "filter_bias_norm_wd": True,
        "groups": [{"match": "classifier.*", "lr_scale": 2}],
    },
    "scheduler": {"name": "cosine_with_warmup", "t_warmup": "0.25dur", "alpha_f": 0.1},
    "gradient_release": True,
}


def changed(*overrides):
    return load_config(CONFIG, overrides).resolved


@pytest.fixture
def ckpt(tmp_path):
    return tmp_path / "first_epoch.ckpt"


def train_and_save(model, ckpt):
    fit(model, max_epochs=2, callbacks=[SaveAfterEpoch(ckpt)])
    return model


def resume(config, ckpt, max_epochs=2):
    model = Model(config)
    fit(model, max_epochs=max_epochs, ckpt_path=ckpt)
    return model


def test_format_is_plain_and_versioned(ckpt):
    train_and_save(Model({**CONFIG, "seed": "${nowhere}"}), ckpt)
    assert torch.load(ckpt, weights_only=True)["lightning_stable_opt"] == {
        "version": 1,
        "config": CONFIG,
        "source": "optimizer_config",
        "optimizer": "StableAdamW",
        "groups": [["backbone.weight", "backbone.bias", "classifier.weight", "classifier.bias"]],
        "omegaconf": [],
    }


def test_a_record_of_format_1_stands_in_for_its_file():
    """Never write the fixture again: it stands for the checkpoints that users already have."""
    model = Model.load_from_checkpoint(FIXTURE)
    fit(model, max_epochs=2, ckpt_path=FIXTURE)
    whole = Model(FIXTURE_CONFIG)
    fit(whole, max_epochs=2)
    assert model.rates == {step: whole.rates[step] for step in range(6, 12)}
    assert model.kept_gradients == {False}
    assert_same_weights(model, whole, 1e-6)  # not bit for bit, since the file may come from another processor


def test_newer_format_gives_its_weights_but_does_not_resume(ckpt):
    train_and_save(Model(CONFIG), ckpt)
    checkpoint = torch.load(ckpt)
    checkpoint["lightning_stable_opt"]["version"] = 2
    torch.save(checkpoint, ckpt)
    torch.testing.assert_close(Model.load_from_checkpoint(ckpt).state_dict(), checkpoint["state_dict"])
    with pytest.raises(ConfigError, match="format version 2"):
        resume(CONFIG, ckpt)


def test_after_the_file_has_gone(tmp_path, ckpt):
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(CONFIG))
    whole = train_and_save(Model(path), ckpt)
    path.unlink()
    for model in (Model(path), Model.load_from_checkpoint(ckpt)):
        trainer = fit(model, max_epochs=2, ckpt_path=ckpt)
        assert_same_weights(model, whole)
        assert model.kept_gradients == {False} and "gradient_norms/l2_norm" in trainer.callback_metrics
    afresh = Model.load_from_checkpoint(ckpt)
    fit(afresh, max_epochs=2)
    assert afresh.rates == whole.rates
    with pytest.warns(UserWarning, match=r"typo\.yaml: no such file.* Using the configuration saved"):
        fit(Model.load_from_checkpoint(ckpt, optimizer_config="typo.yaml"), max_steps=1)


class AsArgument(OptimizerConfigMixin, Regression, L.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters()
        self.optimizer_config, self.width = cfg, cfg.net.width


class AsHparams(OptimizerConfigMixin, Regression, L.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(cfg)
        self.optimizer_config, self.width = cfg, cfg.net.width


@pytest.mark.parametrize("cls", [Model, AsArgument, AsHparams])
def test_dictconfig_in_hyperparameters(cls, ckpt):
    node = {**CONFIG, "optimizer": {**CONFIG["optimizer"], "lr": "${lr}"}, "net": {"width": 3, "data": "???"}}
    whole = train_and_save(cls(OmegaConf.create({"lr": 0.01, "model": node}).model), ckpt)
    for source in (ckpt, io.BytesIO(ckpt.read_bytes())):
        loaded = cls.load_from_checkpoint(source)
        assert isinstance(
            loaded.hparams.optimizer_config if cls is Model else loaded.optimizer_config, DictConfig
        )
    fit(loaded, max_epochs=2, ckpt_path=ckpt)
    assert_same_weights(loaded, whole)
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        loaded.load_from_checkpoint(ckpt)


def test_loaded_configuration_in_hyperparameters(ckpt):
    train_and_save(Model(load_config(CONFIG)), ckpt)
    assert Model.load_from_checkpoint(ckpt).hparams.optimizer_config == CONFIG


def test_unchanged_file_resumes_in_silence(ckpt):
    whole = train_and_save(Model(CONFIG), ckpt)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_stable_opt")
        assert_same_weights(
            resume(changed("optimizer.name=Stable_AdamW", "restart_override=true"), ckpt), whole
        )


@pytest.mark.parametrize("first", [True, False])
def test_memory_report_follows_the_file_and_is_no_change(ckpt, first, recwarn):
    whole = train_and_save(Model({**CONFIG, "memory_report": True} if first else CONFIG), ckpt)
    trainer = fit(model := Model({**CONFIG, "memory_report": not first}), max_epochs=2, ckpt_path=ckpt)
    assert any(isinstance(each, MemoryReport) for each in trainer.callbacks) != first
    assert not [each for each in recwarn if "differs from the checkpoint" in str(each.message)]
    assert_same_weights(model, whole)


def test_checkpoint_wins_and_stays_the_record(ckpt, tmp_path):
    whole = train_and_save(Model(CONFIG), ckpt)
    model = Model(changed("optimizer.lr=1", "optimizer.filter_bias_norm_wd=true", "scheduler=null"))
    with pytest.warns(UserWarning, match=r"optimizer\.lr: 0\.01 -> 1, .*restart_override"):
        trainer = fit(model, max_epochs=2, ckpt_path=ckpt)
    assert_same_weights(model, whole)
    trainer.save_checkpoint(tmp_path / "second.ckpt")
    assert torch.load(tmp_path / "second.ckpt")["lightning_stable_opt"]["config"] == CONFIG


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        ("{name: linear_decay_with_warmup, alpha_f: 0.5}", [1 - t / 24 for t in range(6, 12)]),
        ("null", [1] * 6),
        ("{name: ExponentialLR, gamma: 0.5}", [0.5] * 6),
        ("{name: ExponentialLR, gamma: 0.5, interval: step}", [0.5**t for t in range(6, 12)]),
    ],
)
def test_restart_override_takes_the_files_rates(ckpt, scheduler, factors):
    train_and_save(Model(CONFIG), ckpt)
    model = resume(changed("restart_override=true", "optimizer.lr=0.1", f"scheduler={scheduler}"), ckpt)
    assert model.first_rates() == pytest.approx([0.1 * factor for factor in factors])


def test_restart_override_keeps_each_parameters_moments_in_new_groups(ckpt):
    whole = train_and_save(Model(CONFIG), ckpt)
    # The same settings in another order, with tensors of equal shapes: only the moments can go wrong.
    model = resume(changed("restart_override=true", "optimizer.groups=[{match: 'backbone.*'}]"), ckpt)
    assert len(model.rates[6]) == 2
    assert_same_weights(model, whole)


def test_restart_override_cannot_change_the_class(ckpt):
    train_and_save(Model(CONFIG), ckpt)
    with pytest.raises(ConfigError, match="holds the state of StableAdamW"):
        resume(changed("restart_override=true", "optimizer={name: lars}"), ckpt)


def test_longer_trainer_stretches_the_schedule(ckpt):
    train_and_save(Model(CONFIG), ckpt)
    with pytest.warns(
        UserWarning, match="lasted 12 steps in the checkpoint, and with this Trainer it lasts 18"
    ):
        model = resume(CONFIG, ckpt, max_epochs=3)
    assert model.first_rates() == pytest.approx([0.01 * (1 - t / 18) for t in range(6, 18)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("released_first", [True, False])
def test_torch_class_resumes_as_it_was_built(ckpt, released_first):
    config = changed("optimizer={class_path: AdamW}")
    whole = train_and_save(Model({**config, "gradient_release": released_first}), ckpt)
    assert_same_weights(resume({**config, "gradient_release": not released_first}, ckpt), whole)


def test_checkpoint_from_before_the_mixin(ckpt):
    whole = train_and_save(Model(CONFIG), ckpt)
    checkpoint = torch.load(ckpt)
    del checkpoint["lightning_stable_opt"]
    torch.save(checkpoint, ckpt)
    with pytest.warns(UserWarning, match="was not saved in the checkpoint"):
        assert_same_weights(resume(changed("optimizer.lr=1"), ckpt), whole)


def test_a_stateful_loader_goes_on_from_its_position(tmp_path):
    whole, resumed, data = Model(CONFIG), Model(CONFIG), Stateful()
    fit(whole, Stateful(), max_epochs=2, enable_checkpointing=True, callbacks=[save_at(4, tmp_path)])
    fit(resumed, data, max_epochs=2, ckpt_path=tmp_path / "step=4.ckpt")
    assert data.given == [4, 5, *range(6)]
    assert_same_weights(resumed, whole)


def test_restart_override_leaves_a_modules_own_scheduler_its_state(ckpt):
    class Own(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

    with pytest.warns(UserWarning, match="has a configure_optimizers of its own"):
        train_and_save(Own(CONFIG), ckpt)
        fit(model := Own(changed("restart_override=true", "optimizer.lr=1")), max_epochs=3, ckpt_path=ckpt)
    assert model.first_rates() == 6 * [0.05] + 6 * [0.025]
