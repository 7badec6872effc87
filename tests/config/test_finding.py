"""Where the section is, which forms it may have, and what else in the file is pointed out."""

import functools

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from torch.optim import lr_scheduler

from lightning_stable_opt import LARS, ConfigError, load_config
from tests.config.training import Model, fit

ADAMW = "optimizer: {_target_: torch.optim.AdamW, lr: 0.5}\n"


@pytest.mark.parametrize(
    "text",
    [
        "optimizer: {name: AdamW, args: {lr: 0.5}}",
        "optimizer: {name: torch.optim.AdamW, lr: 0.5}",
        "optimizer: {type: AdamW, lr: 0.5}",
        "optimizer: {type: AdamW, kwargs: {lr: 0.5}}",
        "optimizer: {target: torch.optim.AdamW, params: {lr: 0.5}}",
        "_target_: torch.optim.AdamW\n_partial_: true\nlr: 0.5",
        "class_path: AdamW\ninit_args: {lr: 0.5}",
        "rate: 0.5\nmodel: {class_path: my.Net, init_args: {optimizer: {class_path: AdamW, lr: '${rate}'}}}",
        "stages: [{optimizer: {type: AdamW, lr: 0.5}}]\nother: {optimizer: null}",
        "optimizer: {optimizer: {_target_: AdamW, lr: 0.5}}",
    ],
)
def test_forms_and_places_mean_the_same(load, text):
    config = load(text)
    assert config == load(ADAMW) == load_config(config.resolved)
    changed = load(text, "optimizer.eps=1", "gradient_release=true", "scheduler.name=cosine_with_warmup")
    assert changed.optimizer.arguments == {"lr": 0.5, "eps": 1}
    assert changed.gradient_release and changed.scheduler


def test_a_nested_section_says_where_it_is(load, caplog):
    text = "max_duration: 9ba\na:\n  b:\n    optimizer: {name: lars}\n    scheduler: {name: one_minus_sqrt}"
    assert str(load(text).scheduler.max_duration) == "9ba"
    assert "section that is under a.b" in caplog.text
    with pytest.raises(ConfigError, match=r"line 4: a\.b\.optimizer\.name: unknown name"):
        load(text.replace("lars", "larz"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "g: {optimizer: {name: adam}}\nd: {optimizer: {name: my.Own}}",
            r"Not guessed at: g\.optimizer, d\.optimizer\.",
        ),
        ("model: {optim: {name: adamw}}", r"Not guessed at: model\.optim\."),
        ("optim_g: {type: Adam}\noptim_d: {type: Adam}", "under 'optimizers'.*optim_g, optim_d"),
        ("train: {optimizer: adam, lr: 1}", r"train\.optimizer: the settings around this name are not read"),
        ("optim_g: {type: Adam}\npixel_opt: {type: L1Loss}", r"Not guessed at: optim_g\."),
        ("train: {learning_rate: 0.1, warmup: 5}", r"guessed at: train\.learning_rate, train\.warmup"),
        ("optimizer: {name: sgd, grad_clip: 1}", "grad_clip: unknown key. Clipping is the Trainer's"),
        ("optimizer: {name: sgd, warmup_steps: 9}", "warmup_steps: unknown key. .* goes in 'scheduler'"),
        ("optimizer: {type: SGD, params: [{lr: 1}]}", "params: unknown key. Did you mean 'groups'"),
        ("optimizer: {type: SGD, batch_size: 8}", "batch_size: unknown key"),
        (ADAMW + "scheduler: {name: cosine}", "Did you mean 'cosine_with_warmup'"),
        (ADAMW + "scheduler: {name: LambdaLR, lr_lambda: {_target_: my.curve}}", "needs a Python function"),
        ("_target_: my.Model\nlr: 1", "there is no top-level 'optimizer' section"),
        ("defaults: [{optimizer: adam}]", "'defaults' list is not followed.* Hydra"),
        ("defaults: [base]\noptimizer: {lr: 1}", "say what to build.*'defaults' list is not followed"),
        (
            "defaults: [base]\noptimizer: {name: sgd, lr: '${a.b}'}",
            "not found.*'defaults' list is not followed",
        ),
        ("optimizer: {name: sgd, lr: '${mul:1,2}'}", "mul.* resolver is not registered"),
        ("optimizer: {name: sgd, sched: {name: cosine}}", "sched: a schedule goes beside"),
        (ADAMW + "scheduler: {_target_: transformers.get_wsd_schedule}", "get_wsd_schedule is not read"),
        (ADAMW + "scheduler: {scheduler: {name: one_minus_sqrt}, interval: epoch}", "counts steps"),
    ],
)
def test_what_stands_in_the_way_is_named(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (
            "learning_rate: 0.004\noptimizer_name: Adam\noptimizer_betas: [0.9, 0.99]",
            "{name: adam, lr: 0.004, betas: [0.9, 0.99]}",
        ),
        (
            "optimizer: adamw\nlr: 2\nadam_beta2: 0.95\nadam_epsilon: 1e-6\nmomentum: 0.5\nbackend: nccl",
            "{name: adamw, lr: 2, betas: [0.9, 0.95], eps: 1e-6}",
        ),
        ("optimization: {optimizer_name: adam, lr: 2}", "{name: adam, lr: 2}"),
        ("wd: 0.5\nlr: 9\ntrain: {optim: sgd, lr: 1}", "{name: sgd, lr: 1, weight_decay: 0.5}"),
        (
            "opt: nesterov\nlr: 1",
            "{name: sgd, lr: 1, momentum: 0.9, nesterov: true, filter_bias_norm_wd: true}",
        ),
    ],
    ids=lambda _: "",
)
def test_a_flat_file_is_refused_with_the_section_that_it_means(load, text, meant):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert load(str(caught.value).split("\n\n")[1]) == load(f"optimizer: {meant}")


def test_rates_by_module_are_refused_with_their_groups(load):
    with pytest.raises(ConfigError) as caught:
        load("optimizer: {name: Adam, params: {backbone: {lr: 0.02}, classifier: {lr: 0.002}}}")
    groups = yaml.safe_load(str(caught.value).split("\n\n")[1])
    fit(model := Model({"optimizer": {"name": "Adam", **groups}}), max_steps=1)
    assert model.rates[0] == [0.02, 0.002]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("optimizer: {name: adamw_8bit}", "state_dtype: int8"),
        ("optim: adamw_bnb_8bit\nlr: 1", r"For \?\?\?, give the import path"),
        (ADAMW + "scheduler: {name: NoamAnnealing}", "import path.*cosine_with_warmup.*not a factor"),
    ],
)
def test_a_name_that_is_like_none_of_ours_gets_no_guess(load, text, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        load(text)
    assert "Did you mean" not in str(caught.value)


def test_lightnings_dictionary(load):
    plateau = "{_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 5}"
    config = load(f"{ADAMW}lr_scheduler: {{scheduler: {plateau}, monitor: absent, strict: false, name: r}}")
    given = fit(Model(config), max_epochs=1).lr_scheduler_configs[0]
    assert (given.scheduler.patience, given.monitor, given.strict, given.name) == (5, "absent", False, "r")


@pytest.mark.parametrize(
    ("keys", "function"),
    [
        ("name: linear, num_warmup_steps: 2", "get_linear_schedule_with_warmup, num_warmup_steps: 2"),
        ("name: constant, num_warmup_steps: 2, num_training_steps: 9", "get_constant_schedule"),
        (
            "name: cosine_with_min_lr, num_warmup_steps: 2, scheduler_specific_kwargs: {min_lr: 0.1}",
            "get_cosine_with_min_lr_schedule_with_warmup, num_warmup_steps: 2, min_lr: 0.1",
        ),
    ],
)
def test_get_scheduler_is_the_function_that_it_names(load, keys, function):
    by_name = load(f"{ADAMW}scheduler: {{_target_: transformers.get_scheduler, {keys}}}")
    assert by_name == load(f"{ADAMW}scheduler: {{_target_: transformers.{function}}}")


@pytest.mark.parametrize(
    ("scheduler", "key"),
    [
        ("name: OneCycleLR, max_lr: 1, epochs: 2, steps_per_epoch: 6", "steps_per_epoch"),
        ("name: OneCycleLR, max_lr: 1, total_steps: 12", "total_steps"),
        ("name: MultiStepLR, milestones: [1000, 20000]", "milestones"),
        ("name: ChainedScheduler, schedulers: [{name: CosineAnnealingLR, T_max: 5000}]", "T_max"),
        ("name: MultiStepLR, milestones: [1000, 20000], interval: epoch", None),
        ("name: OneCycleLR, max_lr: 1, total_steps: 12, interval: step", None),
        ("name: StepLR, step_size: 30", None),
    ],
)
def test_a_class_that_counts_steps_but_advances_by_epoch_is_pointed_out(load, scheduler, key, recwarn):
    Model(load(f"{ADAMW}scheduler: {{{scheduler}}}")).configure_optimizers()
    said = [str(each.message) for each in recwarn if "Add 'interval: step'" in str(each.message)]
    assert [f"{key} looks like" in message for message in said] == [True] * bool(key)


def get_linear_schedule_with_warmup(): ...


def test_partials_as_hydra_makes_them(load, monkeypatch, tmp_path):
    def node(value):
        return OmegaConf.create(value, flags={"allow_objects": True})

    adamw = functools.partial(torch.optim.AdamW, lr=0.5)
    children = node([functools.partial(lr_scheduler.ConstantLR)] * 2)
    chained = functools.partial(lr_scheduler.ChainedScheduler, schedulers=children)
    assert len(load_config(node({"optimizer": adamw, "scheduler": chained})).scheduler.children) == 2
    monkeypatch.setattr(get_linear_schedule_with_warmup, "__module__", "transformers.optimization")
    linear = functools.partial(get_linear_schedule_with_warmup, num_warmup_steps=2)
    assert load_config({"optimizer": adamw, "scheduler": linear}).scheduler.name == "linear_decay_with_warmup"
    assert load_config(adamw) == load(ADAMW)

    halving = functools.partial(lr_scheduler.ExponentialLR, gamma=0.5, interval="step")
    fit(Template(adamw, halving), max_epochs=1).save_checkpoint(tmp_path / "c.ckpt")
    fit(resumed := Template.load_from_checkpoint(tmp_path / "c.ckpt"), max_steps=2)
    assert resumed.first_rates() == [0.5, 0.25]


class Template(Model):
    def __init__(self, optimizer, scheduler):
        super().__init__()
        self.optimizer_config = {"optimizer": optimizer, "scheduler": scheduler}


def idle_in(config, recwarn, **options):
    fit(Model(config), max_steps=1, **options)
    return [str(each.message) for each in recwarn if "not in effect" in str(each.message)]


def test_one_warning_names_all_that_is_not_in_effect(load, recwarn):
    config = load("""
        defaults: [{scheduler: cosine}, _self_]
        optimizer: {name: adamw, lr: 0.5, weight_decay: 0.75, groups: [{match: "back*", name: muon}]}
        optimizer_d: {name: adamw}
        train: {lr_warmup_steps: 100, min_lr: 1e-5, max_norm: 1.0, gradientAccumulationSteps: 4}
        algorithms: {gradient_clipping: {clipping_threshold: 2}}
        layer_decay: 0.75
    """)
    (message,) = idle_in(load_config(config, ["optimizer.eps=1"]), recwarn, gradient_clip_val=2)
    assert message.split("not in effect: ")[1].split(". ")[0].split(", ") == [
        "optimizer_d",
        "train.lr_warmup_steps (100)",
        "train.min_lr (1e-05)",
        "train.max_norm (1)",
        "train.gradientAccumulationSteps (4)",
        "layer_decay (0.75)",
        "defaults (scheduler)",
        "the group name 'muon'",
    ]


@pytest.mark.parametrize(
    "setting",
    [
        "learning_rate: {value: 0.01}",
        "text_encoder_lr: 1e-5",
        "adam_beta2: 0.95",
        "lr_policy: poly",
        "lr_drop: 40",
        "decay_epochs: 30",
        "warmup_duration: 5",
        "scheduler_interval: step",
        "grad_acc_steps: 4",
        "bnmscheduler: {type: Lambda}",
    ],
)
def test_settings_are_known_by_their_words(load, setting, recwarn):
    (message,) = idle_in(load(f"{ADAMW}scheduler: {{name: StepLR, step_size: 3}}\n{setting}"), recwarn)
    assert f"not in effect: {setting.partition(':')[0]}" in message


@pytest.mark.parametrize(
    ("name", "rest", "named"),
    [
        (
            "adamw",
            "weight_decay: 0.0\nmodel: {beta_2: 0.99, beta_1: 0.9}",
            "weight_decay (0), model.beta_2 (0.99)",
        ),
        ("adam", "train: {amsgrad: true, betas: [0.5, 0.9], wd: 0}", "train.amsgrad, train.betas"),
        ("sgd", "momentum: 0.9\nbetas: [0.5, 0.9]\nema: {momentum: 0.5}", "momentum (0.9)"),
        ("stableadamw", "backend: nccl\nnorm_kwargs: {eps: 1}\neps: null\nweight_decay: 0.01", None),
    ],
    ids=lambda _: "",
)
def test_arguments_with_another_value_elsewhere_are_named(load, name, rest, named):
    unread = load(f"{rest}\noptimizer: {{name: {name}, lr: 0.5}}")._unread_settings
    assert (", ".join(map(str, unread)) or None) == named


def test_the_settings_in_effect_are_logged_once_and_after_a_resume_are_the_checkpoints(tmp_path, caplog):
    optimizer = {"name": "adamw", "lr": 0.5, "groups": [{"match": "back*", "lr_scale": 0.5}]}
    scheduler = {"name": "constant_with_warmup", "t_warmup": 3}
    config = {"optimizer": optimizer, "scheduler": scheduler}
    fit(Model(config), max_epochs=1).save_checkpoint(tmp_path / "c.ckpt")
    optimizer["weight_decay"] = 0.3
    fit(Model(config), max_epochs=3, ckpt_path=tmp_path / "c.ckpt")
    first, second = (line for line in caplog.messages if line.startswith("Training with StableAdamW: "))
    assert first == second
    for part in ("lr=0.25 to 0.5,", "betas=(0.9, 0.999)", "weight_decay=0.01,", "t_warmup=3ba"):
        assert part in first


def test_our_own_keys_in_another_section_are_pointed_out(load, recwarn):
    config = load("""
        optimizer: {name: adamw, gradient_release: true}
        restart_override: ${run.restart_override}
        run: {restart_override: true, gradient_release: true, skip_spikes: false}
        trainer: {reset_time: true, skip_spikes: yes, gradient_release: {exact: false}}
        logging: {grad_norms: false}
    """)
    (message,) = idle_in(config, recwarn)
    listed = "trainer.reset_time, trainer.skip_spikes, trainer.gradient_release, logging.grad_norms"
    assert f"not in effect: {listed}. " in message and "go at the top level" in message


@pytest.mark.parametrize(("key", "warnings"), [("t_warmup", 1), ("warmup_epochs", 0)])
def test_a_schedule_whose_name_is_left_empty_is_pointed_out(load, key, warnings, recwarn):
    said = idle_in(load(f"{ADAMW}scheduler:\n  name:\n  {key}: 5"), recwarn)
    assert ["scheduler (its name is empty)" in message for message in said] == [True] * warnings


def test_it_is_quiet_where_all_settings_hold(load, recwarn):
    config = load("""
        defaults: [_self_, {data: small}]
        train: {warmup_epochs: 0.5, learning_rate: 0.5, clip_grad_norm: null, min_lr: 0, lr_scheduler: none}
        shared: &shared {name: cosine_with_warmup, t_warmup: "${train.warmup_epochs}ep"}
        scheduler: *shared
        optimizer: {name: adamw, lr: 0.5, groups: [{match: "back*", name: adamw}]}
        trainer: {gradient_clip_val: 1.5, gradient_clip_algorithm: norm, accumulate_grad_batches: 2}
        model: {clip_model: large, noise_scheduler: {beta: 1}, lr: "${optimizer.lr}", warmup_teacher_temp: 3}
        profiler: {warmup_steps: 3}
        sizes: [3, 5]
        images: {lr_size: 32, crop_lr: 64, folder_lr: low}
        repeated: {adam_beta2: 0.999, adam_betas: [0.9, 0.999], wd: 0.01, scheduler_interval: step}
        warmup_iter: -1
        lr_scheduler_type: cosine
    """)
    assert idle_in(config, recwarn, gradient_clip_val=1.5, accumulate_grad_batches=2) == []


@pytest.mark.parametrize(
    ("keys", "warns"),
    [
        ({"name": "lars"}, True),
        ({"name": "lars", "always_adapt": True}, False),
        ({"name": "lars", "weight_decay": 0.1, "filter_bias_norm_wd": True}, False),
        ({"name": "lars", "groups": [{"match": "back*", "weight_decay": 0.1}]}, False),
        ({"name": "sgd"}, False),
    ],
)
def test_lars_says_when_it_is_plain_sgd(keys, warns, recwarn):
    assert isinstance(Model({"optimizer": keys}).configure_optimizers()["optimizer"], LARS)
    assert sum("plain SGD" in str(w.message) and "always_adapt" in str(w.message) for w in recwarn) == warns
