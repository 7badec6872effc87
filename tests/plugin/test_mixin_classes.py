"""Scheduler classes that set absolute rates, that fail past their end, or that have a `frequency`."""

import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateFinder
from torch.optim import AdamW, lr_scheduler

from lightning_stable_opt import ConfigError
from tests.config.training import Handwritten, Model, SaveAfterEpoch, Stream, fit

PLAIN = {"name": "adamw", "lr": 0.01}
GROUPED = {**PLAIN, "groups": [{"match": "back*", "lr_scale": 0.25}]}
ONE_CYCLE = {"name": "OneCycleLR", "max_lr": 0.04}
CYCLIC = {"name": "CyclicLR", "base_lr": 0.004, "max_lr": 0.04, "step_size_up": 3, "interval": "step"}
SEQUENCE = {
    "name": "SequentialLR",
    "interval": "step",
    "milestones": [2],
    "schedulers": [{"name": "ConstantLR"}, ONE_CYCLE],
}


class Subclass(lr_scheduler.OneCycleLR):
    pass


def proportions(model):
    return [second / first for first, second in model.rates.values()]


def said(recwarn, text):
    return [str(each.message) for each in recwarn if text in str(each.message)]


@pytest.mark.parametrize("scheduler", [ONE_CYCLE, CYCLIC, SEQUENCE])
def test_groups_keep_their_proportions_also_in_a_second_phase(scheduler, tmp_path, recwarn):
    config = {"optimizer": GROUPED, "scheduler": scheduler}
    fit(model := Model(config), max_epochs=1).save_checkpoint(tmp_path / "c.ckpt")
    fit(plain := Model({**config, "optimizer": PLAIN}), max_epochs=1)
    fit(second := Model({**config, "reset_time": True}), max_epochs=2, ckpt_path=tmp_path / "c.ckpt")
    assert model.first_rates() == plain.first_rates()
    assert proportions(model) + proportions(second) == pytest.approx([0.25] * 12)
    assert max(second.first_rates()) == pytest.approx(max(model.first_rates()))
    assert not said(recwarn, "max_lr") and not said(recwarn, "in proportion")


@pytest.mark.parametrize("scheduler", [ONE_CYCLE | {"total_steps": 12, "interval": "step"}, CYCLIC])
def test_a_run_that_began_with_one_rate_for_all_groups_keeps_it(scheduler, tmp_path):
    def configure(module):
        groups = [{"params": each.parameters()} for each in (module.classifier, module.backbone)]
        keys = {key: value for key, value in scheduler.items() if key not in ("name", "interval")}
        built = getattr(lr_scheduler, scheduler["name"])(optimizer := AdamW(groups), **keys)
        return [optimizer], [{"scheduler": built, "interval": "step"}]

    fit(old := Handwritten(configure), max_epochs=2, callbacks=[SaveAfterEpoch(tmp_path / "c.ckpt")])
    model = Model({"optimizer": GROUPED | {"name": "torch.optim.AdamW"}, "scheduler": scheduler})
    fit(model, max_epochs=2, ckpt_path=tmp_path / "c.ckpt")
    assert list(model.rates.values()) == list(old.rates.values())[6:]


@pytest.mark.parametrize("scheduler", [ONE_CYCLE, CYCLIC])
def test_the_finders_rate_is_the_peak(scheduler, tmp_path):
    model, plain = (Model({"optimizer": GROUPED, "scheduler": scheduler}) for _ in range(2))
    model.lr = 7.0
    fit(model, max_epochs=4, callbacks=[LearningRateFinder(num_training_steps=20)], default_root_dir=tmp_path)
    fit(plain, max_epochs=4)
    assert model.first_rates() == pytest.approx([rate * model.lr / 0.04 for rate in plain.first_rates()])
    assert proportions(model) == pytest.approx([0.25] * 24)


def test_rates_that_cannot_be_kept_are_pointed_out_and_the_advice_works(recwarn):
    def warnings_of(**config):
        recwarn.clear()
        fit(model := Model(config), max_steps=4)
        return " ".join(said(recwarn, "scheduler: ")), proportions(model)[0]

    entries = {"a": {"match": "class*", "optimizer": PLAIN}, "b": {"optimizer": PLAIN | {"lr": 0.02}}}
    for shared in (ONE_CYCLE, CYCLIC):
        assert (
            "give each entry a 'scheduler' of its own" in warnings_of(optimizers=entries, scheduler=shared)[0]
        )
    entries["b"]["scheduler"] = ONE_CYCLE | {"max_lr": 0.08}
    assert warnings_of(optimizers=entries, scheduler=ONE_CYCLE) == ("", pytest.approx(2))

    own = ONE_CYCLE | {"name": f"{__name__}.Subclass"}
    assert "each group a rate in a list" in warnings_of(optimizer=GROUPED, scheduler=own)[0]
    assert warnings_of(optimizer=GROUPED, scheduler=own | {"max_lr": [4, 2]}) == ("", pytest.approx(0.5))

    higher = {**PLAIN, "groups": [{"match": "back*", "lr": 0.08}]}
    assert "peak at 0.04 to 0.32" in warnings_of(optimizer=higher, scheduler=ONE_CYCLE)[0]
    assert warnings_of(optimizer=higher | {"lr": 0.04}, scheduler=ONE_CYCLE) == ("", pytest.approx(2))


class Clamped(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, least=0.0):
        self.least = least
        super().__init__(optimizer)

    def get_lr(self):
        return [max(self.least, rate / 2**self.last_epoch) for rate in self.base_lrs]


@pytest.mark.parametrize(
    ("scheduler", "key"),
    [
        ({"name": "CosineAnnealingLR"}, "eta_min"),
        ({"name": "CosineAnnealingWarmRestarts", "T_0": 4}, "eta_min"),
        ({"name": "ReduceLROnPlateau", "monitor": "loss", "patience": 0, "threshold": 0.99}, "min_lr"),
        ({"name": f"{__name__}.Clamped"}, "least"),
    ],
)
@pytest.mark.parametrize("floor", [0, 1e-3])
def test_a_warning_comes_exactly_if_the_run_loses_its_proportions(scheduler, key, floor, recwarn):
    model = Model({"optimizer": GROUPED, "scheduler": {**scheduler, key: floor, "interval": "epoch"}})
    fit(model, max_epochs=5, limit_train_batches=1)
    assert (proportions(model) != pytest.approx([0.25] * 5)) == bool(floor)
    assert len(messages := said(recwarn, "in proportion")) == bool(floor)
    become = [f"0.0025 and 0.01 will become {low:.3g} and {high:.3g}." for high, low in model.rates.values()]
    assert all(any(pair in message for pair in become) for message in messages)


def test_a_floor_that_the_run_does_not_reach_is_not_pointed_out(recwarn):
    scheduler = {"name": f"{__name__}.Clamped", "least": 1e-5, "interval": "step"}
    fit(Model({"optimizer": GROUPED, "scheduler": scheduler}), max_steps=4)
    assert not said(recwarn, "in proportion")


@pytest.mark.parametrize(
    ("frequency", "options"),
    [
        (2, {"max_epochs": 2, "accumulate_grad_batches": 2}),
        (4, {"max_epochs": 3}),
        (3, {"max_epochs": 3, "accumulate_grad_batches": 4}),
        (2, {"max_steps": 7, "accumulate_grad_batches": 3, "limit_train_batches": 4}),
        (2, {"max_steps": 11, "callbacks": [GradientAccumulationScheduler({0: 4, 1: 1, 2: 2})]}),
        (2, {"max_steps": 5, "accumulate_grad_batches": 2, "data": Stream()}),
    ],
)
def test_the_length_is_how_often_lightning_steps_the_scheduler(frequency, options):
    scheduler = {"name": "CosineAnnealingLR", "interval": "step", "frequency": frequency}
    trainer = fit(Model({"optimizer": PLAIN, "scheduler": scheduler}), **options)
    built = trainer.lr_scheduler_configs[0].scheduler
    assert built.T_max == built.last_epoch > 1


@pytest.mark.parametrize(("scheduler", "needed"), [(ONE_CYCLE, 12), (SEQUENCE, 10)])
def test_one_cycle_under_a_longer_trainer_is_refused_and_the_advice_works(scheduler, needed, tmp_path):
    def resumed(scheduler, **top):
        model = Model({"optimizer": GROUPED, "scheduler": scheduler, **top})
        fit(model, max_epochs=2, ckpt_path=tmp_path / "c.ckpt")
        return model

    fit(Model({"optimizer": GROUPED, "scheduler": scheduler}), max_epochs=1).save_checkpoint(
        tmp_path / "c.ckpt"
    )
    with pytest.raises(
        ConfigError, match=f"'total_steps: {needed}' and 'interval: step', with restart_override"
    ):
        resumed(scheduler)
    longer = ONE_CYCLE | {"total_steps": needed}
    if scheduler is SEQUENCE:
        longer = SEQUENCE | {"schedulers": [{"name": "ConstantLR"}, longer]}
    else:
        with pytest.raises(ConfigError, match=r"would advance once an epoch\. Add 'interval: step'"):
            resumed(longer, restart_override=True)
    fit(whole := Model({"optimizer": GROUPED, "scheduler": scheduler}), max_epochs=2)
    model = resumed(longer | {"interval": "step"}, restart_override=True)
    assert list(model.rates.values()) == list(whole.rates.values())[6:]


def test_a_stated_cycle_that_is_too_short_is_pointed_out_at_the_start():
    model = Model({"optimizer": PLAIN, "scheduler": ONE_CYCLE | {"total_steps": 5, "interval": "step"}})
    with (
        pytest.warns(UserWarning, match="past its 5 steps"),
        pytest.raises(ValueError, match="Tried to step"),
    ):
        fit(model, max_epochs=1)
