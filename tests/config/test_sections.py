"""What our own form and each dialect mean."""

import dataclasses
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim import lr_scheduler

from lightning_stable_opt import LARS, ConfigError, StableAdamW, load_config
from lightning_stable_opt.config import sections
from lightning_stable_opt.config.classes import NAMED_OPTIMIZERS, classes_in, keywords_of
from lightning_stable_opt.config.schedulers import SHAPES
from lightning_stable_opt.config.schema import TOP_LEVEL_KEYS

ROOT = Path(__file__).parents[2]
CALLS = []


def not_a_class(*args, **kwargs):
    CALLS.append(args)


class NotAnOptimizer:
    __init__ = not_a_class


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("stableadamw", StableAdamW, {"update_clipping": True, "decouple_lr": False}),
        ("decoupled_stableadamw", StableAdamW, {"update_clipping": True, "decouple_lr": True}),
        ("adamw", StableAdamW, {"update_clipping": False, "betas": (0.9, 0.999), "eps": 1e-8}),
        ("decoupled_adamw", StableAdamW, {"update_clipping": False, "decouple_lr": True}),
        ("lars", LARS, {"momentum": 0.9, "trust_clip": False, "nesterov": False}),
        ("larc", LARS, {"momentum": 0.9, "trust_clip": True, "nesterov": False}),
        ("nlars", LARS, {"momentum": 0.9, "trust_clip": False, "nesterov": True}),
        ("nlarc", LARS, {"momentum": 0.9, "trust_clip": True, "nesterov": True}),
        ("sgd", LARS, {"momentum": 0, "adapt": False}),
        ("rmsprop", torch.optim.RMSprop, {"lr": 0.1}),
    ],
)
def test_names(load, name, target, expected):
    config = load(f"optimizer: {{name: {name}, lr: 0.1}}")
    optimizer = config.optimizer.target([torch.zeros(1)], **config.optimizer.arguments)
    assert type(optimizer) is target
    assert {key: optimizer.defaults[key] for key in expected} == expected
    assert (bool(config.gradient_release), bool(config.grad_norms), config.scheduler) == (False, True, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.scheduler = None


@pytest.mark.parametrize(("name", "target"), classes_in(torch.optim, torch.optim.Optimizer).items())
def test_every_torch_optimizer_takes_its_own_defaults(name, target):
    defaults = {key: parameter.default for key, parameter in keywords_of(target).items()}
    config = load_config({"optimizer": {"_target_": f"torch.optim.{name}", **defaults}})
    assert (config.optimizer.target, config.optimizer.arguments) == (target, defaults)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.name=stabeladamw", "optimizer.name: unknown name .* Did you mean 'stableadamw'"),
        ("optimizer.weight_deacy=0", "optimizer.weight_deacy: unknown key. Did you mean 'weight_decay'"),
        ("optimizer.learning_rate=1", "unknown key. Did you mean 'lr'"),
        ("optimizer.wd=0", "unknown key. Did you mean 'weight_decay'"),
        ("optimizer={nmae: lars}", "optimizer: .* add 'name'.* Its keys: nmae"),
        ("optimizer={_target_: optimi.AdamW}", "optimizer.lr: this key is required"),
        ("optimizer=lars", "at the top level.*\n\noptimizer: {name: lars}"),
        ("optimizer=[lars]", "expected a section, as in {name: adamw"),
        ("optimizer.lr=fast", "optimizer.lr: expected a number, not 'fast'"),
        ("optimizer.lr=true", "optimizer.lr: expected a number"),
        ("optimizer.lr=", "optimizer.lr: expected a number, not an empty value"),
        ("optimizer.lr=0,001", "decimal point"),
        ("optimizer.lr=.nan", "optimizer.lr: expected a finite number"),
        ("optimizer.betas=[0.9, 1.5]", "optimizer.betas: .*below 1"),
        ("optimizer.betas=[0.9]", "optimizer.betas: expected a list of 2"),
        ("optimizer.decouple_lr=maybe", "expected true or false"),
        ("optimizer.backend=cuda", "optimizer.backend: backend must be one of"),
        ("optimizer.groups={match: a}", "expected a list of mappings"),
        ("optimizer.groups=[{lr: 1}]", r"groups\[0\].match: this key is required"),
        ("optimizer.groups=[{match: a, lr_scael: 1}]", "Did you mean 'lr_scale'"),
        ("optimizer.groups=[{match: a, lr: 1, lr_scale: 1}]", "either lr or lr_scale"),
        ("optimizer.groups=[{match: a, eps: -1}]", r"groups\[0\].eps: eps must"),
        ("optimizer.groups=[{match: a, backend: torch}]", "whole optimizer"),
        ("optimizer.groups=[{match: a, name: default}]", "already named"),
        ("optimizer={name: lbfgs, filter_bias_norm_wd: true}", "LBFGS has no weight_decay"),
        (
            "optimizer={class_path: Adam, init_args: {lr: -1}}",
            "optimizer.init_args.lr: Invalid learning rate",
        ),
        ("optimizer={class_path: Adam, init_arg: {lr: 1}}", "Did you mean 'init_args'"),
        ("optimizer={_target_: torch.optim.AdamV}", "Did you mean 'Adam"),
        ("optimizer={_target_: torch.optm.AdamW}", "Did you mean 'torch.optim.AdamW'"),
        ("optimizer={_component_: absent_package.Adam}", "cannot import absent_package.Adam"),
        ("optimizer={name: lars, kwargs: {eta: -1}}", "optimizer.kwargs.eta: trust_coeff must"),
        ("optimizer={name: lars, kwargs: {clip_lrr: true}}", "Did you mean 'clip_lr'"),
        ("scheduler.name=cosine_warmup", "Did you mean 'cosine_with_warmup'"),
        ("scheduler.name=CosLR", "Did you mean 'cosine_with_warmup' or .*'CosineAnnealingLR'[?]"),
        ("scheduler.reset_time=true", "scheduler.reset_time: this key belongs at the top level"),
        ("optimizer.skip_spikes=true", "optimizer.skip_spikes: this key belongs at the top level"),
        ("scheduler.warmup=1", "Did you mean 't_warmup'"),
        ("scheduler.t_decay=1", "scheduler.t_decay: unknown key"),
        ("scheduler.t_warmup=0.05", "write 0.05dur"),
        ("scheduler.t_warmup=5dur", "from 0dur to 1dur"),
        ("scheduler.t_warmup=-1", "expected a duration"),
        ("scheduler.t_warmup=5min", "expected a duration"),
        ("scheduler.t_warmup=1.5ba", "whole number"),
        ("scheduler.t_warmup=5tok", "needs the top-level key global_train_batch_size"),
        ("scheduler.alpha_f=2", "from 0 to 1"),
        ("max_duration=0.5dur", "fraction of itself"),
        ("lr_scheduler={name: step}", "either scheduler or lr_scheduler"),
        ("scheduler={name: step}", "lr_decay_steps: this key is required"),
        ("scheduler={name: StepLR}", "step_size: this key is required"),
        ("scheduler={name: StepLR, step_size: 1.5}", "step_size: expected a whole number"),
        ("scheduler={name: StepLR, step_size: 1, interval: batch}", "scheduler.interval: unknown name"),
        ("scheduler={name: LinearLR, start_factor: 2}", "scheduler.start_factor: "),
        ("scheduler={_target_: torch.optim.Adam}", "not a subclass of torch.optim.lr_scheduler.LRScheduler"),
        ("scheduler={name: ReduceLROnPlateau}", "scheduler: .* Add the argument 'monitor: val/loss'"),
        ("scheduler={class_path: ReduceLROnPlateau}", "Add the argument 'monitor"),
        ("gradient_release=1", "expected true, false or a mapping"),
        ("gradient_release.compress=true", "gradient_release.compress: .* needs exact: false"),
        ("gradient_release={exact: false, compress: 8}", "compress: expected true or false"),
        ("gradient_release.strcit=true", "Did you mean 'strict'"),
        ("grad_norms.per_layer=-1", "grad_norms.per_layer: expected"),
        ("grad_norms.tolerance=0", "grad_norms.tolerance: expected a number above 0"),
        ("grad_norms.spike_threshold=0", "grad_norms.spike_threshold: expected"),
    ],
)
def test_bad_values(load, override, message):
    with pytest.raises(ConfigError, match=message):
        load("optimizer: {name: stableadamw, lr: 1}\nscheduler: {name: cosine_with_warmup}", override)


@pytest.mark.parametrize("name", ["not_a_class", "NotAnOptimizer"])
def test_nothing_is_called_before_it_is_known_to_be_an_optimizer(name):
    with pytest.raises(ConfigError, match=r"not a subclass of torch\.optim\.Optimizer"):
        load_config({"optimizer": {"_target_": f"{__name__}.{name}"}})
    assert not CALLS


def test_class_dialects_agree(load):
    hydra = load("""
        optimizer: {_target_: torch.optim.AdamW, _partial_: true, params: '???', lr: 1e-4}
        scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 3, monitor: val/loss}
    """)
    cli = load("""
        optimizer: {class_path: AdamW, init_args: {lr: 1.e-4}}
        lr_scheduler: {class_path: ReduceLROnPlateau, init_args: {patience: 3, monitor: val/loss}}
    """)
    torchtune = load("""
        optimizer: {_component_: torch.optim.AdamW, lr: 1e-4}
        lr_scheduler: {_component_: ReduceLROnPlateau, patience: 3, monitor: val/loss}
    """)
    assert hydra == cli == torchtune
    assert (cli.optimizer.target, cli.optimizer.arguments) == (torch.optim.AdamW, {"lr": 1e-4})
    assert (cli.scheduler.target, cli.scheduler.arguments) == (
        lr_scheduler.ReduceLROnPlateau,
        {"patience": 3},
    )
    assert (cli.scheduler.monitor, cli.scheduler.interval) == ("val/loss", "epoch")


def test_torchtune(load):
    content = """
        optimizer: {_component_: torch.optim.AdamW}
        lr_scheduler:
          _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
          num_warmup_steps: 7
        optimizer_in_bwd: True
    """
    ours = "optimizer: {_target_: AdamW}\nscheduler: {name: cosine_with_warmup, t_warmup: 7}"
    assert load(content) == load(ours, "gradient_release=true")
    assert not load(content, "gradient_release=false").gradient_release


def test_modernbert(load):
    config = load("""
        max_seq_len: 100
        global_train_batch_size: 10
        max_duration: 50_000tok
        eval_interval: 99999999999999999999999999ba
        optimizer: {name: decoupled_stableadamw, lr: 8e-4, log_grad_norm: false}
        scheduler: {name: warmup_stable_decay, t_warmup: 2_001tok, t_decay: 70sp}
    """)
    assert [str(duration) for duration in config.scheduler.durations] == ["3ba", "7ba", "50ba"]
    assert not config.grad_norms
    assert load_config(config.resolved) == config


def test_timm_is_refused_with_a_block_that_loads(load):
    with pytest.raises(ConfigError, match="timm's flat form") as caught:
        load(
            "opt: adamw\nlr: 5e-4\nmin_lr: 1e-5\nweight_decay: 0.05\n"
            "sched: cosine\nepochs: 30\nwarmup_epochs: 2"
        )
    config = load_config(yaml.safe_load(str(caught.value).split("\n\n")[1]))
    assert config.optimizer.arguments["weight_decay"] == 0.05
    assert [str(duration) for duration in config.scheduler.durations] == ["2ep", "30ep"]
    assert config.scheduler.alpha_f == 0.02


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_shipped_files(path):
    if path.stem == "muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("torch has Muon from 2.9 on")
    config = load_config(path)
    assert config.entries[-1].optimizer.target.__name__ == ("LARS" if path.stem == "lars" else "StableAdamW")
    assert config.gradient_release and not config.optimizer.groups and not config._unread_settings


def test_every_key_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    keys = {
        *TOP_LEVEL_KEYS,
        *NAMED_OPTIMIZERS,
        *SHAPES,
        *keywords_of(LARS),
        *keywords_of(StableAdamW),
    }
    keys |= {*sections.RELEASE_KEYS, *sections.MONITOR_KEYS}
    # The loader lists the keys that it takes wherever it meets one that it does not.
    for override in [
        "optimizer.unknown=1",
        "optimizer.groups=[{unknown: 1}]",
        "scheduler={name: step, unknown: 1}",
        "scheduler={_component_: torchtune.get_cosine_schedule_with_warmup, unknown: 1}",
        *(f"scheduler={{name: {name}, unknown: 1}}" for name in SHAPES),
    ]:
        with pytest.raises(ConfigError) as caught:
            load_config({"optimizer": {"name": "lars"}}, [override])
        keys.update(str(caught.value).split("Valid here: ")[1].rstrip(".").split(", "))
    assert [key for key in sorted(keys) if f"`{key}`" not in manual] == []
