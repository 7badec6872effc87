"""The rate at every step of a real Trainer, against the formula written out again here."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning, GradientAccumulationScheduler
from torch.optim import lr_scheduler

from lightning_stable_opt import ConfigError
from tests.config.training import Handwritten, Model, SaveAfterEpoch, Stream, assert_same_weights, fit

LR = 0.01
NAMES = {
    "constant_with_warmup": {},
    "linear_decay_with_warmup": {"alpha_f": 0.1},
    "cosine_with_warmup": {"alpha_f": 0.1},
    "polynomial_with_warmup": {"alpha_f": 0.1, "power": 3},
    "warmup_stable_decay": {"alpha_f": 0.1, "t_decay": 4},
    "one_minus_sqrt": {"alpha_f": 0.1, "t_decay": 4},
}
LINEAR = "linear_decay_with_warmup"


def formula(name, t, warmup, total, alpha=0.1, decay=4):
    if t < warmup:
        return LR * t / warmup
    x = min(1, (t - warmup) / (total - warmup))
    late = min(1, max(0, t - total + decay) / decay)
    return (
        LR
        * {
            "constant_with_warmup": 1,
            "linear_decay_with_warmup": 1 - x * (1 - alpha),
            "cosine_with_warmup": alpha + (1 - alpha) * (1 + math.cos(math.pi * x)) / 2,
            "polynomial_with_warmup": alpha + (1 - alpha) * (1 - x) ** 3,
            "warmup_stable_decay": 1 - late * (1 - alpha),
            "one_minus_sqrt": alpha + (1 - alpha) * (1 - math.sqrt(late)),
        }[name]
    )


def model_with(name, top=None, **keys):
    scheduler = {"name": name, **NAMES.get(name, {}), **keys}
    return Model({"optimizer": {"name": "stableadamw", "lr": LR}, "scheduler": scheduler, **(top or {})})


def assert_follows(model, name, warmup, total, steps=None):
    expected = [formula(name, t, warmup, total) for t in steps or range(total)]
    assert model.first_rates() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("t_warmup", "options", "warmup", "total"),
    [
        ("0.3dur", {"max_epochs": 2}, 3, 12),
        ("1.5ep", {"max_epochs": 5, "accumulate_grad_batches": 4}, 3, 10),
        ("1ep", {"max_steps": 14}, 6, 14),
        ("0.25dur", {"max_steps": 9, "data": Stream()}, 2, 9),
        (0, {"max_epochs": 3, "max_steps": 8}, 0, 8),
    ],
    ids=["epochs", "accumulation", "max_steps", "iterable", "both_limits"],
)
def test_rates_match_the_formula(name, t_warmup, options, warmup, total):
    model = model_with(name, t_warmup=t_warmup)
    fit(model, **options)
    assert_follows(model, name, warmup, total)


@pytest.mark.parametrize("name", NAMES)
def test_resume_continues_the_curve(name, tmp_path):
    whole, resumed = (model_with(name, {"gradient_release": True}, t_warmup=8) for _ in range(2))
    fit(whole, max_epochs=3, callbacks=[SaveAfterEpoch(tmp_path / "c.ckpt")])
    fit(resumed, max_epochs=3, ckpt_path=tmp_path / "c.ckpt")
    assert_follows(resumed, name, 8, 18, range(6, 18))
    assert_same_weights(resumed, whole)


def test_accumulation_that_changes():
    model = model_with(LINEAR, t_warmup="2ep")
    fit(model, max_epochs=4, callbacks=[GradientAccumulationScheduler({1: 2, 3: 6})])
    assert_follows(model, LINEAR, 6 + 3, 6 + 3 + 3 + 1)


def test_file_sets_the_length_and_a_disagreement_is_reported():
    model = model_with(
        LINEAR, {"max_duration": "320tok", "global_train_batch_size": 4, "max_seq_len": 10}, t_warmup="8sp"
    )
    with pytest.warns(
        UserWarning, match="max_duration: the schedule lasts 8 steps, but the Trainer will take 12"
    ):
        fit(model, max_epochs=2)
    assert_follows(model, LINEAR, 2, 8, range(12))


def test_zero_lengths():
    model = model_with("warmup_stable_decay", t_decay="0tok", t_warmup="0dur")
    fit(model, max_steps=3)
    assert model.first_rates() == [LR] * 3
    model = model_with(LINEAR, t_warmup="1dur")
    fit(model, max_steps=2)
    assert model.first_rates() == [0, LR / 2]


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {"max_epochs": -1}, "endless or unknown"),
        ({}, {"max_epochs": 2, "data": Stream()}, "endless or unknown"),
        (
            {"t_warmup": "1ep"},
            {"max_steps": 5, "data": Stream()},
            "t_warmup: 1ep needs the length of an epoch",
        ),
    ],
)
def test_unknown_lengths_are_errors_before_training(keys, options, message):
    model = model_with(LINEAR, **keys)
    with pytest.raises(ConfigError, match=message):
        fit(model, **options)
    assert not model.rates


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_solo_learn_warmup_cosine(interval, caplog):
    optimizer = {"name": "lars", "lr": 0.4, "classifier_lr": 0.1, "batch_size": 64}
    scheduler = {"name": "warmup_cosine", "warmup_epochs": 2, "min_lr": 1e-3, "interval": interval}
    model = Model({"optimizer": optimizer, "scheduler": scheduler})
    fit(model, max_epochs=5, accumulate_grad_batches=2)
    unit = 3 if interval == "epoch" else 1
    warmup, total, start, least = 6 // unit, 15 // unit, 6e-5, 2e-3

    def rate(peak, t):
        if t < warmup:
            return start + t * (peak - start) / (warmup - 1)
        return least + (peak - least) * (1 + math.cos(math.pi * (t - warmup) / (total - warmup))) / 2

    assert model.rates == {t: pytest.approx([rate(0.2, t // unit), rate(0.05, t // unit)]) for t in range(15)}
    assert caplog.text.count("rates are multiplied by 0.5: batch_size") == 1


def test_solo_learn_linear_evaluation_is_torchs_sgd():
    def configure(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [lr_scheduler.MultiStepLR(optimizer, [1, 2])]

    optimizer = {"name": "sgd", "lr": 0.05, "batch_size": 512, "weight_decay": 0}
    ours = Model({"optimizer": optimizer, "scheduler": {"name": "step", "lr_decay_steps": [1, 2]}})
    theirs = Handwritten(configure)
    for model in (ours, theirs):
        fit(model, max_epochs=3)
    assert ours.rates == theirs.rates
    assert_same_weights(ours, theirs, 1e-6)


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        ({"name": "StepLR", "step_size": 1, "gamma": 0.5}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"name": "ExponentialLR", "gamma": 0.5, "frequency": 2}, [1, 1, 1, 1, 0.5, 0.5]),
        *(
            (
                {"class_path": path, "init_args": {"monitor": "loss", "patience": 0, "threshold": 0.99}},
                [1, 1, 1, 1, 0.1, 0.1],
            )
            for path in ("ReduceLROnPlateau", "lightning.pytorch.cli.ReduceLROnPlateau")
        ),
        (
            {
                "_target_": "torch.optim.lr_scheduler.SequentialLR",
                "interval": "step",
                "milestones": [2],
                "schedulers": [
                    {"name": "ConstantLR", "factor": 0.1},
                    {"name": "ExponentialLR", "gamma": 0.5},
                ],
            },
            [0.1, 0.1, 1, 0.5, 0.25, 0.125],
        ),
    ],
)
def test_scheduler_classes(scheduler, factors):
    model = Model({"optimizer": {"name": "lars", "lr": LR}, "lr_scheduler": scheduler})
    fit(model, max_epochs=3, limit_train_batches=2)
    assert model.first_rates() == pytest.approx([LR * factor for factor in factors])


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)
        elif epoch > 1:
            self.make_trainable(module.backbone)  # On resume Lightning restores the group, but frozen.


def test_group_added_by_finetuning_follows_the_curve_also_after_resume(tmp_path):
    whole, resumed = (model_with(LINEAR, {"gradient_release": True}, t_warmup=8) for _ in range(2))
    fit(whole, max_epochs=3, callbacks=[Unfreeze(), SaveAfterEpoch(tmp_path / "c.ckpt", epoch=1)])
    for t, rates in whole.rates.items():
        rate = formula(LINEAR, t, 8, 18)
        assert rates == pytest.approx([rate] if t < 6 else [rate, rate / 10])
    fit(resumed, max_epochs=3, callbacks=[Unfreeze()], ckpt_path=tmp_path / "c.ckpt")
    assert_same_weights(resumed, whole)


def test_backbone_finetuning_keeps_control_of_its_rate():
    model = model_with("constant_with_warmup")
    fit(model, max_epochs=3, callbacks=[BackboneFinetuning(1, backbone_initial_lr=1e-3)])
    assert [model.rates[t][1] for t in range(6, 18)] == pytest.approx([1e-3] * 6 + [2e-3] * 6)


class TensorRate(torch.optim.SGD):
    """Like torchao's optimizers, it makes each rate a tensor and refuses any other."""

    def add_param_group(self, group):
        super().add_param_group(group)
        self.param_groups[-1]["lr"] = torch.as_tensor(self.param_groups[-1]["lr"]).clone()

    def step(self, closure=None):
        assert all(torch.is_tensor(group["lr"]) for group in self.param_groups)
        return super().step(closure)


class Copying(Model):
    def on_train_batch_start(self, *_):
        self.rates[self.global_step] = [
            float(group["lr"]) for group in self.trainer.optimizers[0].param_groups
        ]

    def training_step(self, batch, _):
        return self.classifier(self.backbone(batch)).square().mean()


@pytest.mark.parametrize("phase", [{}, {"reset_time": True}])
@pytest.mark.parametrize(
    ("scheduler", "callbacks"),
    [({"name": LINEAR, "t_warmup": 8}, [Unfreeze]), ({"name": "CosineAnnealingLR", "interval": "step"}, [])],
)
def test_a_rate_that_is_a_tensor_stays_one_after_a_resume(scheduler, callbacks, phase, tmp_path):
    def rates(name):
        config = {"optimizer": {"name": name, "lr": LR}, "scheduler": scheduler}
        saving = SaveAfterEpoch(path := tmp_path / f"{name}.ckpt", epoch=1)
        fit(Copying(config), max_epochs=3, callbacks=[*(each() for each in callbacks), saving])
        fit(
            model := Copying(config | phase),
            max_epochs=3,
            callbacks=[each() for each in callbacks],
            ckpt_path=path,
        )
        return [rate for step in model.rates.values() for rate in step]

    assert rates(f"{__name__}.TensorRate") == pytest.approx(rates("torch.optim.SGD"), rel=1e-5)
