"""Every key and name that a YAML file may use, and what each does to a run. A new one is one more row."""

import dataclasses
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_stable_opt import LARS, ConfigError, GradientRelease, MemoryReport, StableAdamW, load_config
from tests.compatibility.subjects import Module, fit

SHARED = {
    "lr: 0.5": {"lr": 0.5},
    "weight_decay: 0.3": {"weight_decay": 0.3},
    "eps: 1e-3": {"eps": 1e-3},
    "kahan_sum: false": {"kahan_sum": False},
    "state_dtype: float32": {"state_dtype": torch.float32},
    "state_dtype: bfloat16": {"state_dtype": torch.bfloat16},
    "state_dtype: int8": {"state_dtype": torch.int8},
    "state_dtype: float64": {"state_dtype": torch.float64},
    "skip_nonfinite: false": {"skip_nonfinite": False},
}
# Keys of the optimizer section and of its groups.
ARGUMENTS = {
    "stableadamw": {
        **SHARED,
        "betas: [0.5, 0.6]": {"betas": (0.5, 0.6)},
        "decouple_lr: true": {"decouple_lr": True},
        "max_lr: 2": {"max_lr": 2},
        "update_clipping: false": {"update_clipping": False},
    },
    "lars": {
        **SHARED,
        "momentum: 0.5": {"momentum": 0.5},
        "dampening: 0.2": {"dampening": 0.2},
        "nesterov: true": {"nesterov": True},
        "trust_coeff: 0.02": {"trust_coeff": 0.02},
        "trust_clip: true": {"trust_clip": True},
        "always_adapt: true": {"always_adapt": True},
        "adapt: false": {"adapt": False},
    },
}
SETTINGS = {
    "backend: auto": ("backend", "auto"),
    "backend: torch": ("backend", "torch"),
    "backend: numba": ("backend", "numba"),
    "backend: triton": ("backend", "triton"),
    "return_norms: false": ("return_norms", False),
}

# An optimizer section, its class, and what every group then holds.
OPTIMIZERS = {
    "name: stableadamw, lr: 1": (StableAdamW, {"update_clipping": True, "decouple_lr": False}),
    "name: decoupled_stableadamw, lr: 1": (StableAdamW, {"update_clipping": True, "decouple_lr": True}),
    "name: adamw": (StableAdamW, {"update_clipping": False, "lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}),
    "name: decoupled_adamw, lr: 1": (StableAdamW, {"update_clipping": False, "decouple_lr": True}),
    "name: lars": (LARS, {"momentum": 0.9, "nesterov": False, "trust_clip": False, "adapt": True}),
    "name: larc": (LARS, {"momentum": 0.9, "nesterov": False, "trust_clip": True}),
    "name: nlars": (LARS, {"momentum": 0.9, "nesterov": True, "trust_clip": False}),
    "name: nlarc": (LARS, {"momentum": 0.9, "nesterov": True, "trust_clip": True}),
    "name: sgd": (LARS, {"lr": 1e-3, "momentum": 0, "adapt": False}),
    "name: Stable-AdamW, lr: 1": (StableAdamW, {"lr": 1}),
    "name: adam, amsgrad: true": (torch.optim.Adam, {"amsgrad": True}),
    "name: rmsprop, alpha: 0.5": (torch.optim.RMSprop, {"alpha": 0.5}),
    "_target_: lightning_stable_opt.LARS, lr: 2": (LARS, {"lr": 2, "momentum": 0}),
    "_target_: Adam, _partial_: true, _convert_: all, _recursive_: false": (torch.optim.Adam, {"lr": 1e-3}),
    "_target_: Adam, params: '???', lr: 2": (torch.optim.Adam, {"lr": 2}),
    "_component_: torch.optim.AdamW, lr: 2": (torch.optim.AdamW, {"lr": 2}),
    "class_path: Adam, init_args: {lr: 2}, dict_kwargs: {eps: 3}": (torch.optim.Adam, {"lr": 2, "eps": 3}),
    "name: lars, lr: 2, batch_size: 64": (LARS, {"lr": 0.5, "always_adapt": True}),
    "name: lars, kwargs: {eta: 0.02, clip_lr: true}": (LARS, {"trust_coeff": 0.02, "trust_clip": True}),
}

# More keys for `name: lars, lr: 1, weight_decay: 0.5`, and each group's rate, decay and adaptation.
PLAIN, EXEMPT = (1, 0.5, True), (1, 0, True)
GROUPS = {
    "filter_bias_norm_wd: true": {"default": PLAIN, "default_no_decay": EXEMPT},
    "groups: [{match: 'body.*', lr_scale: 0.25}]": {"default": PLAIN, "body": (0.25, 0.5, True)},
    "groups: [{match: ['body.bias', 'classifier.bias'], name: own}]": {"default": PLAIN, "own": PLAIN},
    "groups: [{match: '*', filter_bias_norm_wd: true}]": {"all": PLAIN, "all_no_decay": EXEMPT},
    "classifier_lr: 3": {"default": PLAIN, "classifier": (3, 0, True)},
    "exclude_bias_n_norm_wd: true": {"default": PLAIN, "default_no_decay": EXEMPT},
    "kwargs: {exclude_bias_n_norm: true}": {"default": PLAIN, "default_no_decay": (1, 0, False)},
}

# The rest of a file whose rate is 1, and the rate at each step of two epochs of four.
SCHEDULES = [
    ("scheduler: {name: constant_with_warmup, t_warmup: 2}", "0 0.5 1 1 1 1 1 1"),
    (
        "scheduler: {name: linear_decay_with_warmup, t_warmup: 2ba, alpha_f: 0.4}",
        "0 0.5 1 0.9 0.8 0.7 0.6 0.5",
    ),
    (
        "scheduler: {name: cosine_with_warmup, t_warmup: 1ep, alpha_f: 0.5}",
        "0 0.25 0.5 0.75 1 0.927 0.75 0.573",
    ),
    ("scheduler: {name: polynomial_with_warmup, t_warmup: 0.5dur}", "0 0.25 0.5 0.75 1 0.562 0.25 0.0625"),
    (
        "scheduler: {name: polynomial_with_warmup, power: 3, alpha_f: 0.2, t_max: 2}",
        "1 0.3 0.2 0.2 0.2 0.2 0.2 0.2",
    ),
    ("scheduler: {name: warmup_stable_decay, t_decay: 4, alpha_f: 0.2}", "1 1 1 1 1 0.8 0.6 0.4"),
    ("scheduler: {name: one_minus_sqrt, t_decay: 4, alpha_f: 0.2}", "1 1 1 1 1 0.6 0.434 0.307"),
    ("lr_scheduler: {name: linear_decay_with_warmup}, max_duration: 4", "1 0.75 0.5 0.25 0 0 0 0"),
    (
        "scheduler: {name: constant_with_warmup, t_warmup: 40sp}, global_train_batch_size: 10",
        "0 0.25 0.5 0.75 1 1 1 1",
    ),
    (
        "scheduler: {name: constant_with_warmup, t_warmup: 40tok}, global_train_batch_size: 4, "
        "max_seq_len: 5",
        "0 0.5 1 1 1 1 1 1",
    ),
    ("scheduler: {name: StepLR, step_size: 1}", "1 1 1 1 0.1 0.1 0.1 0.1"),
    ("scheduler: {name: StepLR, step_size: 1, interval: step, frequency: 3}", "1 1 1 0.1 0.1 0.1 0.1 0.01"),
    (
        "scheduler: {name: ReduceLROnPlateau, monitor: worsens, patience: 0, interval: step}",
        "1 1 0.1 0.01 0.001 0.0001 1e-05 1e-06",
    ),
    (
        "scheduler: {name: ChainedScheduler, schedulers: [{name: ExponentialLR, gamma: 0.5}]}",
        "1 1 1 1 0.5 0.5 0.5 0.5",
    ),
    (
        "scheduler: {name: SequentialLR, milestones: [1], schedulers: [{name: StepLR, step_size: 1}, "
        "{name: ConstantLR, factor: 0.5}]}",
        "1 1 1 1 0.5 0.5 0.5 0.5",
    ),
    (
        "scheduler: {_target_: torch.optim.lr_scheduler.StepLR, optimizer: '???', step_size: 1}",
        "1 1 1 1 0.1 0.1 0.1 0.1",
    ),
    ("lr_scheduler: {class_path: StepLR, init_args: {step_size: 1}}", "1 1 1 1 0.1 0.1 0.1 0.1"),
    (
        "lr_scheduler: {_component_: torchtune.training.get_cosine_schedule_with_warmup, "
        "num_warmup_steps: 2, num_training_steps: 6, num_cycles: 0.5}",
        "0 0.5 1 0.854 0.5 0.146 0 0",
    ),
    (
        "lr_scheduler: {_target_: transformers.get_cosine_schedule_with_warmup, num_warmup_steps: 4}",
        "0 0.25 0.5 0.75 1 0.854 0.5 0.146",
    ),
    (
        "scheduler: {name: warmup_cosine, warmup_epochs: 1, warmup_start_lr: 0.4, min_lr: 0.2}",
        "0.4 0.6 0.8 1 1 0.883 0.6 0.317",
    ),
    ("scheduler: {name: warmup_cosine, warmup_epochs: 0, interval: epoch}", "1 1 1 1 0.5 0.5 0.5 0.5"),
    ("scheduler: {name: step, lr_decay_steps: [1]}", "1 1 1 1 0.1 0.1 0.1 0.1"),
]

# The rest of a file, the Trainer's options, whether the last step is released, and a metric that is logged.
L2, CLIP = "gradient_norms/l2_norm", {"gradient_clip_val": 1.0}
CALLBACKS = [
    ("", {}, False, L2),
    ("gradient_release: true", {}, True, L2),
    ("gradient_release: true", CLIP, False, L2),
    ("gradient_release: {two_pass: true}", CLIP, True, L2),
    ("gradient_release: {log_norms: false}", {}, True, None),
    ("optimizer_in_bwd: true", {}, True, L2),
    ("grad_norms: false", {}, False, None),
    ("grad_norms: {prefix: own}", {}, False, "own/l2_norm"),
]


class Classifier(Module):
    def __init__(self, optimizer_config):
        super().__init__(optimizer_config)
        self.classifier = self._modules.pop("head")

    def training_step(self, batch, batch_idx):
        self.log("worsens", float(self.global_step))
        return super().training_step(batch, batch_idx)


@pytest.fixture
def module_from(tmp_path):
    def build(optimizer="name: stableadamw, lr: 1", rest=""):
        (path := tmp_path / "run.yaml").write_text(f"{{optimizer: {{{optimizer}}}, {rest}}}")
        return Classifier(str(path))

    return build


def optimizer_of(module):
    return module.configure_optimizers()["optimizer"]


def holds(group, expected):
    return {key: group[key] for key in expected} == expected


def status_of(trainer):
    return next((each.status for each in trainer.callbacks if isinstance(each, GradientRelease)), None)


@pytest.mark.parametrize(("name", "text"), [(name, text) for name in ARGUMENTS for text in ARGUMENTS[name]])
def test_argument(name, text, module_from):
    rate = "" if text.startswith("lr:") else "lr: 1,"
    (group,) = optimizer_of(module_from(f"name: {name}, {rate} {text}")).param_groups
    assert holds(group, ARGUMENTS[name][text])
    optimizer = optimizer_of(module_from(f"name: {name}, lr: 1, groups: [{{match: 'body.*', {text}}}]"))
    assert [holds(group, ARGUMENTS[name][text]) for group in optimizer.param_groups] == [False, True]


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("text", SETTINGS)
def test_setting(name, text, module_from):
    key, value = SETTINGS[text]
    assert getattr(optimizer_of(module_from(f"name: {name}, lr: 1, {text}")), key) == value


@pytest.mark.parametrize("text", OPTIMIZERS)
def test_optimizer(text, module_from):
    algorithm, expected = OPTIMIZERS[text]
    optimizer = optimizer_of(module_from(text))
    (group,) = optimizer.param_groups
    assert type(optimizer) is algorithm and holds(group, expected)


@pytest.mark.parametrize("text", GROUPS)
def test_groups(text, module_from):
    groups = optimizer_of(module_from(f"name: lars, lr: 1, weight_decay: 0.5, {text}")).param_groups
    assert {each["name"]: (each["lr"], each["weight_decay"], each["adapt"]) for each in groups} == GROUPS[
        text
    ]


@pytest.mark.parametrize(("text", "expected"), SCHEDULES)
def test_schedule(text, expected, module_from):
    rates = []

    def note(trainer, *_):
        rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    fit(module_from(rest=text), 2, callbacks=[LambdaCallback(on_train_batch_start=note)])
    assert " ".join(f"{rate:.3g}" for rate in rates) == expected


@pytest.mark.parametrize(("text", "options", "releases", "metric"), CALLBACKS)
def test_callbacks(text, options, releases, metric, module_from):
    trainer = fit(module_from(rest=text), **options)
    status = status_of(trainer)
    assert (status is not None and status.active) == releases
    assert [key for key in trainer.callback_metrics if key.endswith("/l2_norm")] == (
        [metric] if metric else []
    )


def test_callbacks_from_the_optimizer_section(module_from):
    assert status_of(fit(module_from("name: lars, gradient_release: true"))).active
    assert L2 not in fit(module_from("name: lars, log_grad_norm: false")).callback_metrics


def test_strict(module_from):
    with pytest.raises(RuntimeError, match="strict=True"):
        fit(module_from(rest="gradient_release: {strict: true}"), **CLIP)


@pytest.mark.parametrize("value", [False, True])
def test_optimizer_accumulation(value, module_from):
    module = module_from(rest=f"gradient_release: {{optimizer_accumulation: {value}}}")
    assert (status_of(fit(module, accumulate_grad_batches=2)).saved_bytes > 0) == value


@pytest.mark.parametrize(
    ("value", "accumulate", "mode"),
    [("true", 1, "compressed"), ("null", 1, "released"), ("null", 2, "compressed"), ("false", 2, "released")],
)
def test_compress(value, accumulate, mode, module_from):
    module = module_from(rest=f"gradient_release: {{exact: false, compress: {value}}}")
    assert status_of(fit(module, accumulate_grad_batches=accumulate, **CLIP)).mode == mode


@pytest.mark.parametrize("hooks", [[], ["on_after_backward"], ["Watcher.on_after_backward"]])
def test_harmless_hooks(hooks, module_from):
    class Watcher(pl.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step < 0:
                print(module.body.weight.grad)

    module = module_from(rest=f"gradient_release: {{harmless_hooks: {hooks}}}")
    assert status_of(fit(module, callbacks=[Watcher()])).active == bool(hooks)


@pytest.mark.parametrize("value", [False, True, 1])
def test_per_layer(value, module_from, tmp_path):
    fit(module_from(rest=f"grad_norms: {{per_layer: {value}}}"), logger=(logger := CSVLogger(tmp_path)))
    assert ("layers/body/l2_norm" in Path(logger.log_dir, "metrics.csv").read_text()) == bool(value)


@pytest.mark.parametrize(("value", "warns"), [("0.5", True), ("1000", False), ("null", False)])
def test_spike_threshold(value, warns, module_from, recwarn):
    fit(module_from(rest=f"grad_norms: {{spike_threshold: {value}}}"))
    assert any("update RMS" in str(each.message) for each in recwarn) == warns


def test_tolerance(module_from):
    trainer = fit(module_from(rest="grad_norms: {tolerance: 2.5}"))
    assert [each._tolerance for each in trainer.callbacks if hasattr(each, "spikes")] == [2.5]


@pytest.mark.parametrize("value", [False, True])
def test_memory_report(value, module_from):
    callbacks = fit(module_from(rest=f"memory_report: {value}")).callbacks
    assert [each.result.peak > 0 for each in callbacks if isinstance(each, MemoryReport)] == [True] * value


def test_a_key_that_only_looks_like_memory_report_still_loads(module_from):
    with pytest.warns(UserWarning, match=r"memory_reporter \(ours is memory_report\)"):
        fit(module_from(rest="memory_reporter: {every: 5}"))


@pytest.mark.parametrize(("value", "rate"), [(False, 1), (True, 2)])
def test_restart_override(value, rate, module_from, tmp_path):
    fit(module_from("name: lars, lr: 1")).save_checkpoint(tmp_path / "last.ckpt")
    trainer = fit(module_from("name: lars, lr: 2", f"restart_override: {value}"), 2, tmp_path / "last.ckpt")
    assert trainer.optimizers[0].param_groups[0]["lr"] == rate


def test_timms_keys_are_refused_with_their_equivalent(tmp_path):
    (path := tmp_path / "timm.yaml").write_text("opt: adamw\nlr: 0.5\nsched: cosine\nepochs: 3\n")
    with pytest.raises(ConfigError, match=r"(?s)timm.*name: adamw.*name: cosine_with_warmup"):
        load_config(path)


def test_the_documented_parts_of_a_result(module_from):
    config = load_config(module_from("name: lars, lr: 1").optimizer_config, ["optimizer.lr=2"])
    assert config.optimizer.arguments == {"momentum": 0.9, "lr": 2}
    assert config.resolved == {"optimizer": {"name": "lars", "lr": 2}}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.resolved = {}
