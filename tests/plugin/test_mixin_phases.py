"""Schedules that take their length from the Trainer, second phases, and rates from Lightning's finder."""

import math
from pathlib import Path

import lightning as L
import optimi
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from lightning_stable_opt import ConfigError, load_config
from tests.config.training import DATA, Handwritten, Model, SaveAfterEpoch, Stream, assert_same_weights, fit

ADAMW = {"name": "stableadamw", "lr": 0.01}
FIXTURES = Path(__file__).parent / "fixtures"


def factors(scheduler, steps, **top):
    built = Model(
        {"optimizer": {"name": "sgd", "lr": 1}, "scheduler": scheduler, **top}
    ).configure_optimizers()
    return [built["lr_scheduler"]["scheduler"].curve.rate(1.0, t) for t in steps]


def test_cosine_inverse_sqrt():
    keys = {"name": "cosine_inverse_sqrt", "t_warmup": 10, "t_cooldown": 10, "t_max": 100, "alpha_f": 0.1}
    # The square root's two constants make it meet the cosine with the same value and slope.
    shift = 25 * (1.1 / (0.9 * math.pi) - 1)
    root = [0.55 * math.sqrt((25 + shift) / (t + shift)) for t in (26, 80)]
    expected = [0.5, 1, 0.1 + 0.45 * (1 + math.cos(0.2 * math.pi)), 0.55, *root, (root[1] + 0.1) / 2, 0.1]
    assert factors(keys, [5, 10, 20, 35, 36, 90, 95, 100]) == pytest.approx(expected)
    ramps = {"alpha_s": 0.2, "warmup_schedule": "cosine", "cooldown_schedule": "cosine"}
    fall = (1 + math.cos(0.2 * math.pi)) / 2
    assert factors(keys | ramps, [2, 92]) == pytest.approx([1 - 0.8 * fall, 0.1 + (root[1] - 0.1) * fall])


def test_dur_is_a_share_of_max_duration():
    keys = {"name": "one_minus_sqrt", "t_max": "0.5dur", "t_decay": "0.1dur"}
    assert factors(keys, [400, 425, 500], max_duration=1000) == [1, 0.5, 0]
    assert factors(keys | {"t_max": 500}, [400, 425], max_duration=1000) == [1, 0.5]
    assert factors(keys | {"t_max": 1000}, [900, 925]) == [1, 0.5]


# What transformers 5.27 gives at steps 3 to 10, after a warm-up of 0, 0.5 and 1.
TRANSFORMERS_CURVES = [
    ("constant", {}, [1, 1, 1, 1, 1, 1, 1, 1]),
    ("linear", {}, [0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125, 0]),
    ("cosine", {"num_cycles": 1}, [0.853553, 0.5, 0.146447, 0, 0.146447, 0.5, 0.853553, 1]),
    (
        "cosine_with_hard_restarts",
        {"num_cycles": 2},
        [0.853553, 0.5, 0.146447, 1, 0.853553, 0.5, 0.146447, 0],
    ),
    (
        "cosine_with_min_lr",
        {"min_lr": 0.2},
        [0.969552, 0.882843, 0.753073, 0.6, 0.446927, 0.317157, 0.230448, 0.2],
    ),
    ("polynomial_decay", {"lr_end": 0.2, "power": 2}, [0.8125, 0.65, 0.5125, 0.4, 0.3125, 0.25, 0.2125, 0.2]),
    ("polynomial_decay", {}, [0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125, 1e-7]),
]


def transformers_call(function, keys):
    """The function's name, its arguments, and our curve for them."""
    name = f"get_{function}_schedule_with_warmup"
    keys = {"num_warmup_steps": 2, **keys} | ({} if function == "constant" else {"num_training_steps": 10})
    return name, keys, factors({"_target_": f"transformers.{name}", **keys}, range(11))


@pytest.mark.parametrize(("function", "keys", "recorded"), TRANSFORMERS_CURVES)
def test_transformers_functions(function, keys, recorded):
    assert transformers_call(function, keys)[2] == pytest.approx([0, 0.5, 1, *recorded], rel=1e-5)


def test_transformers_functions_beside_the_installed_package():
    optimization = pytest.importorskip("transformers.optimization")
    for function, keys, _ in TRANSFORMERS_CURVES:
        name, arguments, ours = transformers_call(function, keys)
        theirs = getattr(optimization, name)(torch.optim.SGD([torch.zeros(1)], lr=1), **arguments)
        assert ours == pytest.approx(list(map(theirs.lr_lambdas[0], range(11))))


@pytest.mark.parametrize(
    ("scheduler", "stated"),
    [
        ({"name": "CosineAnnealingLR"}, {"T_max": 3}),
        ({"_target_": "CosineAnnealingLR", "T_max": "???", "interval": "step"}, {"T_max": 9}),
        ({"name": "OneCycleLR", "max_lr": 0.1}, {"total_steps": 9, "interval": "step"}),
        ({"name": "OneCycleLR", "max_lr": 0.1, "epochs": 4}, {"steps_per_epoch": 3, "interval": "step"}),
        (
            {
                "name": "SequentialLR",
                "interval": "step",
                "milestones": [2],
                "schedulers": [{"name": "LinearLR"}, {"name": "CosineAnnealingLR"}],
            },
            {"schedulers": [{"name": "LinearLR"}, {"name": "CosineAnnealingLR", "T_max": 7}]},
        ),
    ],
)
def test_a_class_gets_the_runs_length(scheduler, stated):
    models = [Model({"optimizer": ADAMW, "scheduler": keys}) for keys in (scheduler, scheduler | stated)]
    for model in models:
        fit(model, max_epochs=3, accumulate_grad_batches=2)
    assert models[0].rates == models[1].rates and len(set(models[0].first_rates())) > 2


def test_a_class_and_a_length_that_is_unknown_or_has_changed(tmp_path):
    config = {"optimizer": ADAMW, "scheduler": {"name": "CosineAnnealingLR", "interval": "step"}}
    with pytest.raises(ConfigError, match="CosineAnnealingLR needs the length of the run"):
        fit(Model(config), Stream(), max_epochs=1)
    fit(Model(config), max_epochs=2, callbacks=[SaveAfterEpoch(tmp_path / "c.ckpt")])
    with pytest.warns(UserWarning, match="keeps the checkpoint's T_max of 12"):
        fit(Model(config), max_epochs=3, ckpt_path=tmp_path / "c.ckpt")


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ({"name": "linear_decay_with_warmup"}, [1 - t / 12 for t in range(12)]),
        ({"name": "CosineAnnealingLR"}, [1] * 6 + [0.5] * 6),
    ],
)
def test_reset_time_restarts_once_and_keeps_the_moments(scheduler, expected, tmp_path):
    first, second = tmp_path / "first.ckpt", tmp_path / "second.ckpt"
    fit(Model({"optimizer": ADAMW}), max_epochs=1, callbacks=[SaveAfterEpoch(first)])
    config = {"optimizer": ADAMW, "scheduler": scheduler, "reset_time": True}
    trainer = fit(
        whole := Model(config), max_epochs=3, ckpt_path=first, callbacks=[SaveAfterEpoch(second, 1)]
    )
    assert whole.first_rates() == pytest.approx([0.01 * factor for factor in expected])
    assert trainer.optimizers[0].state[whole.backbone.weight]["step"] == 18
    for again in (config, {**config, "reset_time": False}):
        fit(resumed := Model(again), max_epochs=3, ckpt_path=second)
        assert_same_weights(resumed, whole)
    with pytest.raises(ConfigError, match="Add the checkpoint's steps to max_steps"):
        fit(Model(config), max_steps=6, ckpt_path=first)


def test_the_log_of_a_reset_has_only_keys_that_the_user_wrote(tmp_path, caplog):
    config = {"optimizer": ADAMW, "scheduler": {"name": "constant_with_warmup"}}
    fit(Model(config), max_epochs=1).save_checkpoint(tmp_path / "c.ckpt")
    config |= {"scheduler": {"name": "CosineAnnealingLR"}, "reset_time": True}
    fit(Model(config), max_epochs=2, ckpt_path=tmp_path / "c.ckpt")
    assert "at step 6 (scheduler.name: constant_with_warmup -> CosineAnnealingLR)." in caplog.text


def test_reset_time_alone_repeats_the_same_schedule(tmp_path):
    config = {"optimizer": ADAMW, "scheduler": {"name": "cosine_with_warmup", "t_max": 6}}
    fit(first := Model(config), max_epochs=1).save_checkpoint(tmp_path / "c.ckpt")
    fit(second := Model({**config, "reset_time": True}), max_epochs=2, ckpt_path=tmp_path / "c.ckpt")
    assert second.first_rates() == first.first_rates()


@pytest.mark.parametrize(("interval", "positions"), [("epoch", [1] * 6), ("step", range(6, 12))])
def test_a_scheduler_that_is_new_in_a_second_phase_counts_from_its_start(interval, positions, tmp_path):
    first, second = tmp_path / "first.ckpt", tmp_path / "second.ckpt"
    fit(Model({"optimizer": ADAMW}), max_epochs=1, callbacks=[SaveAfterEpoch(first)])
    phase = Model({"optimizer": ADAMW, "reset_time": True})
    fit(phase, max_epochs=2, ckpt_path=first, callbacks=[SaveAfterEpoch(second, 1)])
    halving = {"name": "ExponentialLR", "gamma": 0.5, "interval": interval}
    model = Model({"optimizer": ADAMW, "scheduler": halving, "restart_override": True})
    fit(model, max_epochs=3, ckpt_path=second)
    assert model.first_rates() == pytest.approx([0.01 * 0.5**position for position in positions])


def test_a_run_from_0_1_0_keeps_its_curve(tmp_path):
    """Never write the fixture again. It is this file's first epoch, with a decay of 0.5 x 16 steps."""
    decay = {"name": "warmup_stable_decay", "t_max": 16, "t_decay": "0.5dur"}
    top = {"max_duration": 24, "reset_time": True, "restart_override": True}
    config = {"optimizer": ADAMW, "scheduler": decay, **top}
    expected = [0.01 * min(1, max(0, 16 - t) / 8) for t in range(18)]
    saving = [SaveAfterEpoch(tmp_path / "c.ckpt", 1)]
    with pytest.warns(UserWarning, match="reset_time: .* keeps its curve"):
        fit(model := Model(config), max_epochs=3, ckpt_path=FIXTURES / "dur_of_t_max.ckpt", callbacks=saving)
    assert model.first_rates() == pytest.approx(expected[6:])
    fit(model := Model(config), max_epochs=3, ckpt_path=tmp_path / "c.ckpt")
    assert model.first_rates() == pytest.approx(expected[12:])


@pytest.mark.parametrize("decay", [0.1, 0])
def test_state_with_the_undecayed_group_first_as_modernbert_saves_it(decay, tmp_path):
    def configure(module):
        vectors, matrices = ([p for p in module.parameters() if p.ndim == ndim] for ndim in (1, 2))
        groups = [{"params": vectors, "weight_decay": 0.0}, {"params": matrices, "weight_decay": decay}]
        optimizer = optimi.StableAdamW(groups, lr=0.01, decouple_lr=True)
        return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda _: 1)]

    fit(theirs := Handwritten(configure), max_epochs=2, callbacks=[SaveAfterEpoch(tmp_path / "c.ckpt")])
    section = {
        "name": "decoupled_stableadamw",
        "lr": 0.01,
        "weight_decay": decay,
        "filter_bias_norm_wd": True,
    }
    trainer = fit(ours := Model({"optimizer": section}), max_epochs=2, ckpt_path=tmp_path / "c.ckpt")
    assert_same_weights(ours, theirs, 1e-6)
    assert [group["name"] for group in trainer.optimizers[0].param_groups] == ["default", "default_no_decay"]


@pytest.mark.parametrize("way", ["tuner", "by_hand", "callback"])
def test_the_finders_rate_is_used(way, tmp_path):
    optimizer = {**ADAMW, "groups": [{"match": "back*", "lr_scale": 0.5}]}
    scheduler = {"name": "linear_decay_with_warmup"}
    model = Model({"optimizer": optimizer, "scheduler": scheduler, "gradient_release": {"strict": True}})
    model.lr = 7.0
    fit(model, max_steps=1)
    assert model.rates[0] == [0.01, 0.005]  # until a finder has run, the attribute is the user's own

    callbacks = [LearningRateFinder(num_training_steps=20)] * (way == "callback")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=4, callbacks=callbacks, default_root_dir=tmp_path, **quiet
    )
    if way != "callback":
        Tuner(trainer).lr_find(model, DataLoader(DATA, 4), num_training=20, update_attr=way == "tuner")
    model.lr = 0.03 if way == "by_hand" else model.lr
    trainer.fit(model, DataLoader(DATA, 4))
    assert model.lr != 7 and trainer.global_step == 24
    assert [*model.rates[0], model.rates[12][0]] == pytest.approx([model.lr, model.lr / 2, model.lr / 2])


class ForCLI(Model):
    def __init__(self, optimizer_config: str, overrides: list[str] | None = None):
        super().__init__(optimizer_config)
        self.optimizer_config = load_config(optimizer_config, overrides or [])


class WithSections(Model):
    def __init__(self, optimizer_config: dict):
        super().__init__(optimizer_config)


def test_overrides_on_lightningclis_command_line(monkeypatch, tmp_path, capsys):
    def model_from(kind, *arguments):
        monkeypatch.setattr("sys.argv", ["train.py", *(f"--model.{each}" for each in arguments)])
        options = {"run": False, "seed_everything_default": False, "trainer_defaults": {"logger": False}}
        return LightningCLI(kind, **options).model

    (path := tmp_path / "run.yaml").write_text(text := "{optimizer: {name: adamw, eps: 0.5}}")
    model = model_from(ForCLI, f"optimizer_config={path}", "overrides+=optimizer.lr=5e-4")
    assert model.optimizer_config.resolved == {"optimizer": {"name": "adamw", "eps": 0.5, "lr": 5e-4}}
    with pytest.raises(SystemExit):
        model_from(ForCLI, f"optimizer_config={path}", "optimizer_config.optimizer.name=lars")
    assert "optimizer_config" in capsys.readouterr().err

    with pytest.raises(ConfigError, match="dropped the others, use load_config's overrides"):
        fit(model_from(WithSections, f"optimizer_config={text}", "optimizer_config.optimizer.lr=5e-4"))
    model = model_from(WithSections, f"optimizer_config={text}", "optimizer_config.optimizer.name=sgd")
    with pytest.warns(UserWarning, match="has replaced the whole 'optimizer' section"):
        fit(model, max_steps=1)


def test_a_schedule_advances_on_a_skipped_step():
    class Skips(Model):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return {1: None, 2: loss * math.nan}.get(index, loss)

    fit(model := Skips({"optimizer": ADAMW, "scheduler": {"name": "linear_decay_with_warmup"}}), max_epochs=1)
    assert model.first_rates() == pytest.approx([0.01 * (1 - t / 6) for t in range(6)])
