"""The rest of Lightning: both namespaces, the Tuner, the CLI, torch.compile and a second fit."""

import logging
import pickle

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor
from tests.plugin.harness import L2, QUIET, Behaviour, Liveness, Model, dataset, fit, leftovers, loader
from tests.support import OPTIMIZERS, assert_same


class OldNamespace(Behaviour, pytorch_lightning.LightningModule):
    pass


def test_the_pytorch_lightning_namespace():
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    released = fit(OldNamespace(), {"strict": True}, namespace=pytorch_lightning, **options)
    assert_same(released.weights, fit(Model(), **options).weights)
    assert released.most_alive == 1 and released.trainer.callback_metrics[L2] > 0


def test_the_line_at_the_start_and_the_status_agree(caplog):
    with caplog.at_level(logging.INFO, "lightning_stable_opt"):
        status = fit(Model(), {}).release.status
    assert (status.gradient_bytes, status.peak_gradient_bytes, status.backend) == (392 * 4, 64 * 4, "numba")
    assert status.saved_bytes == (392 - 64) * 4
    lines = [record.message for record in caplog.records if record.name == "lightning_stable_opt"]
    assert lines == [
        "Gradient release is on (numba back end): about 1.3 KiB of gradients are no longer held."
    ]


def test_a_second_fit_releases_too_and_the_callback_pickles():
    def twice(release):
        outcome = fit(Model(), release)
        liveness = Liveness(outcome.model)
        outcome.trainer.fit_loop.max_epochs = 3
        outcome.trainer.fit(outcome.model, loader())
        return outcome, liveness.most

    (released, most_alive), (ordinary, _) = twice({"strict": True}), twice(None)
    assert_same(released.weights, ordinary.weights)
    assert most_alive == 1 and released.trainer.global_step == 21
    assert pickle.loads(pickle.dumps(released.release)).status.active


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_learning_rate_monitor(optimizer, tmp_path):
    monitor = LearningRateMonitor("step", log_momentum=True, log_weight_decay=True)
    outcome = fit(
        Model(optimizer), {"strict": True}, [monitor], logger=CSVLogger(tmp_path), log_every_n_steps=1
    )
    (rates,) = monitor.lrs.values()
    assert rates == pytest.approx([rates[0] * 0.9**step for step in range(14)])
    assert list(monitor.last_momentum_values.values()) == [0.9] and outcome.most_alive == 1


class Tunable(Model):
    lr, batch_size = 0.02, 4

    def train_dataloader(self):
        return DataLoader(dataset(256), batch_size=self.batch_size)

    val_dataloader = train_dataloader


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_release_stays_on_while_the_tuner_searches(search, tmp_path):
    def tuned(callbacks):
        model = Tunable(schedule=None)
        liveness = Liveness(model)
        trainer = pl.Trainer(
            max_steps=5, limit_val_batches=0, callbacks=callbacks, default_root_dir=tmp_path, **QUIET
        )
        getattr(Tuner(trainer), search)(
            model, **{"num_training": 30} if search == "lr_find" else {"max_trials": 3}
        )
        searched = liveness.most
        trainer.fit(model)
        for hook in liveness.hooks:
            hook.remove()
        assert not leftovers(trainer)
        return model, searched, liveness.most

    (released, *most_alive), (ordinary, *_) = tuned([GradientRelease(strict=True)]), tuned([])
    assert most_alive == [1, 1]
    assert (released.lr, released.batch_size) == (ordinary.lr, ordinary.batch_size)
    assert_same(released.state_dict(), ordinary.state_dict())


def test_an_error_in_the_tuner_leaves_nothing_behind(tmp_path):
    model = type("Broken", (Tunable,), {"loss": lambda *_: 1 / 0})()
    trainer = pl.Trainer(max_steps=5, callbacks=[GradientRelease()], default_root_dir=tmp_path, **QUIET)
    with pytest.raises(ZeroDivisionError):
        Tuner(trainer).lr_find(model)
    assert not leftovers(trainer)


class Bare(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Model()

    def training_step(self, batch):
        return self.net.loss(batch)


def test_lightning_cli(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])

    def trained(*arguments):
        chosen = [
            "--optimizer=lightning_stable_opt.StableAdamW",
            "--optimizer.lr=0.02",
            "--lr_scheduler=StepLR",
        ]
        arguments = [*chosen, "--lr_scheduler.step_size=1", "--trainer.max_epochs=2", *arguments]
        cli = LightningCLI(Bare, args=arguments, run=False, trainer_defaults=QUIET, save_config_callback=None)
        liveness = Liveness(cli.model)
        cli.trainer.fit(cli.model, loader())
        return cli.model.state_dict(), liveness.most

    released, most_alive = trained(
        "--trainer.callbacks+=lightning_stable_opt.GradientRelease",
        "--trainer.callbacks.strict=true",
        "--trainer.callbacks+=lightning_stable_opt.GradNormMonitor",
        "--trainer.callbacks.per_layer=2",
    )
    assert_same(released, trained()[0])
    assert most_alive == 1


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiling_the_whole_model_is_exact_and_warns(compiler):
    def compiled(release):
        torch._dynamo.reset()
        model = Model()
        model.loss = torch.compile(model.loss, backend=compiler, dynamic=False)
        model.training_step = lambda batch, batch_idx: model.loss(batch)
        return fit(model, release, limit_val_batches=0)

    released = compiled({})
    assert_same(released.weights, compiled(None).weights)
    assert len(released.warnings) == 1 and "Compile each block" in released.warnings[0]
    assert not any(released.left_at_batch_end)


def test_a_compiled_lightning_module():
    def trained(callbacks):
        torch._dynamo.reset()
        model = Bare()
        model.configure_optimizers = lambda: OPTIMIZERS["stableadamw"](model.parameters())
        trainer = pl.Trainer(max_steps=4, callbacks=callbacks, **QUIET)
        trainer.fit(torch.compile(model, backend="aot_eager"), loader())
        return model.state_dict()

    with pytest.warns(UserWarning, match="Compile each block"):
        released = trained([GradientRelease(strict=True), GradNormMonitor(per_layer=True)])
    assert_same(released, trained([]))
