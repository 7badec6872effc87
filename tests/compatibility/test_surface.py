"""Everything that a user's program, file, dashboard or script can name.

Add to these tables as the package grows. To remove or change an entry breaks someone who relies on it.
"""

import dataclasses
import inspect
import re
import runpy
import sys
from operator import attrgetter

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_stable_opt
from lightning_stable_opt import (
    LARS,
    ConfigError,
    GradientRelease,
    GradNormMonitor,
    OptimizerConfigMixin,
    SkipSpikes,
    StableAdamW,
    functional,
    register_gradient_release,
)
from tests.compatibility.subjects import Layers, Module, fit

NAMES = {
    "ConfigError",
    "GradNormMonitor",
    "GradientRelease",
    "LARS",
    "MemoryReport",
    "OptimizerConfigMixin",
    "SkipSpikes",
    "StableAdamW",
    "functional",
    "load_config",
    "register_gradient_release",
}
FUNCTIONAL_NAMES = {"lars", "stableadamw"}

SIGNATURES = {
    "StableAdamW": """
        params, lr=0.001, betas=(0.9, 0.99), weight_decay=0.01, eps=1e-06, decouple_lr=False, max_lr=None,
        kahan_sum=None, return_norms=True, *, update_clipping=True, gradient_release=False, state_dtype=None,
        skip_nonfinite=True, backend='auto'
    """,
    "LARS": """
        params, lr=1.0, momentum=0, dampening=0, weight_decay=0, nesterov=False, trust_coeff=0.001, eps=1e-08,
        trust_clip=False, always_adapt=False, *, adapt=True, kahan_sum=None, return_norms=True,
        gradient_release=False, state_dtype=None, skip_nonfinite=True, backend='auto'
    """,
    "GradientRelease": """
        *, exact=True, compress=None, strict=False, two_pass=False, optimizer_accumulation=False,
        log_norms=True, harmless_hooks=()
    """,
    "GradNormMonitor": "*, per_layer=False, spike_threshold=2.3, prefix='gradient_norms', tolerance=1.0",
    "SkipSpikes": "*, tolerance=1.0",
    "MemoryReport": "",
    "load_config": "source, overrides=()",
    "register_gradient_release": "model, optimizer",
    "functional.stableadamw": """
        params, grads, exp_avgs, exp_avg_sqs, eps_sqs, kahan_comps=None, *, lr, beta1, beta2, weight_decay,
        eps, step, decouple_lr=False, max_lr=None, kahan_sum=False, return_norms=True
    """,
    "functional.lars": """
        params, grads, momentum_buffers, kahan_comps=None, *, lr, step, momentum=0, dampening=0,
        weight_decay=0, nesterov=False, trust_coeff=0.001, eps=1e-08, trust_clip=False, always_adapt=False,
        adapt=True, kahan_sum=False, return_norms=True
    """,
}

# A method has its parameters, and what is only read has None.
VALUE = None
OPTIMIZER_MEMBERS = {
    "add_param_group": "param_group",
    "backend": VALUE,
    "grad_norms": VALUE,
    "gradient_release": VALUE,
    "load_state_dict": "state_dict",
    "return_norms": VALUE,
    "skipped_tensors": VALUE,
    "state_dict": "",
    "step": "closure=None, param=None",
    "zero_grad": "set_to_none=True, param=None",
}
RELEASE_MEMBERS = {"releasing": "optimizer", "status": VALUE}
MONITOR_MEMBERS = {"spikes": VALUE}
MIXIN_MEMBERS = {"configure_optimizers": "", "hparams_initial": VALUE}
HANDLE_MEMBERS = {"remove": ""}
STATUS_FIELDS = {
    "active": False,
    "reason": "training has not started.",
    "backend": None,
    "gradient_bytes": 0,
    "saved_bytes": 0,
    "peak_gradient_bytes": 0,
    "reasons": ("training has not started.",),
    "mode": "ordinary",
}

NORMS = {"l1_norm", "l2_norm"}
COUNTS = {"clipped_share", "skipped_tensors"}
SIZES = {"weight_norm", "update_ratio"}
METRICS = {
    "stableadamw": {*NORMS, "l2_norm_max", "spikes", *COUNTS, *SIZES, "rms_max"},
    "lars": {*NORMS, "l2_norm_max", "spikes", *COUNTS, *SIZES, "trust_ratio_min", "trust_ratio_max"},
    "rmsprop": {*NORMS, "l2_norm_max", "spikes", "weight_norm"},
}
LAYER_METRICS = {
    "stableadamw": {*NORMS, "l2_norm_max", *SIZES, "rms"},
    "lars": {*NORMS, "l2_norm_max", *SIZES, "trust_ratio"},
    "rmsprop": {*NORMS, "l2_norm_max", "weight_norm"},
}

USAGE = {
    "": "[-h] {check,plot} ...",
    "check": "[-h] [--steps N] [--steps-per-epoch N] [--parameters N] [--precision NAME] [--devices N] "
    "[--strategy {ddp,fsdp2}] [--largest N] file [key=value ...]",
    "plot": "[-h] [--output FILE] [--spike-threshold RMS] logdir",
}


def parameters_of(function):
    """Names, kinds and defaults, as Python writes them. Annotations are free to improve."""
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(plain))[1:-1]


def members_of(instance, pinned, inherited=()):
    """Those that are pinned, and any other public one that is not the framework's."""
    names = {name for name in dir(instance) if not name.startswith("_")} - set(inherited) | set(pinned)
    values = {name: getattr(instance, name) for name in names}
    return {name: parameters_of(value) if callable(value) else VALUE for name, value in values.items()}


def test_names():
    assert sorted(lightning_stable_opt.__all__) == sorted(NAMES)
    assert sorted(functional.__all__) == sorted(FUNCTIONAL_NAMES)
    assert issubclass(ConfigError, ValueError)
    unsigned = {"ConfigError", "OptimizerConfigMixin", "functional"}
    assert set(SIGNATURES) == NAMES - unsigned | {f"functional.{name}" for name in FUNCTIONAL_NAMES}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert parameters_of(attrgetter(name)(lightning_stable_opt)) == " ".join(SIGNATURES[name].split())


@pytest.mark.parametrize("algorithm", [StableAdamW, LARS])
def test_members_of_an_optimizer(algorithm):
    optimizer = algorithm(Layers().parameters(), lr=0.1)
    inherited = dir(torch.optim.SGD(Layers().parameters()))
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert members_of(optimizer, OPTIMIZER_MEMBERS, inherited) == OPTIMIZER_MEMBERS
    assert set(optimizer.grad_norms) == NORMS


@pytest.mark.parametrize(
    ("callback", "members"),
    [(GradientRelease, RELEASE_MEMBERS), (GradNormMonitor, MONITOR_MEMBERS), (SkipSpikes, {})],
)
def test_members_of_a_callback(callback, members):
    assert issubclass(callback, pl.Callback) and issubclass(callback, pytorch_lightning.Callback)
    assert members_of(callback(), members, dir(pl.Callback)) == members


def test_members_of_the_mixin():
    module = Module(None)
    assert members_of(module, MIXIN_MEMBERS, [*dir(Layers()), "optimizer_config"]) == MIXIN_MEMBERS
    assert parameters_of(Module.load_from_checkpoint) == parameters_of(Layers.load_from_checkpoint)
    assert parameters_of(OptimizerConfigMixin) == ""


def test_members_of_the_release_handle():
    model = Layers()
    handle = register_gradient_release(model, LARS(model.parameters()))
    with handle as entered:
        assert entered is handle and members_of(handle, HANDLE_MEMBERS) == HANDLE_MEMBERS


def test_fields_of_the_status():
    assert dataclasses.asdict(GradientRelease().status) == STATUS_FIELDS


def logged_names(module, folder, *callbacks):
    logger = CSVLogger(folder)
    fit(module, logger=logger, callbacks=list(callbacks))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return set(file.readline().strip().split(",")) - {"epoch", "step"}


def under(prefix, names):
    return {f"{prefix}/{name}" for name in names}


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("name", METRICS)
def test_metric_names(name, release, tmp_path):
    config = {"optimizer": {"name": name, "lr": 0.1, "weight_decay": 0.1}, "gradient_release": release}
    assert logged_names(Module(config), tmp_path) == under("gradient_norms", METRICS[name])
    layers = under("layers/body", LAYER_METRICS[name]) | under("layers/head", LAYER_METRICS[name])
    monitor = GradNormMonitor(per_layer=True, prefix="own")
    assert logged_names(Module(config), tmp_path, monitor) == under("own", METRICS[name] | layers)


class TwoOptimizers(Layers):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [StableAdamW(self.body.parameters(), 0.1), LARS(self.head.parameters(), weight_decay=0.1)]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()


def test_metric_names_with_several_optimizers(tmp_path):
    names = (
        METRICS["stableadamw"] | METRICS["lars"] | under("optimizer_0", NORMS) | under("optimizer_1", NORMS)
    )
    assert logged_names(TwoOptimizers(), tmp_path, GradNormMonitor()) == under("gradient_norms", names)


@pytest.fixture
def help_of(monkeypatch, capsys):
    def run(*command):
        monkeypatch.setenv("COLUMNS", "500")
        monkeypatch.setattr(sys, "argv", ["lightning-stable-opt", *command, "--help"])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_module("lightning_stable_opt", run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", USAGE)
def test_command(command, help_of):
    usage = help_of(*command.split()).splitlines()[0]
    assert usage.split() == f"usage: lightning-stable-opt {command} {USAGE[command]}".split()


def test_defaults_of_plot(help_of):
    assert re.findall(r"default: (\S+)", help_of("plot")) == ["gradient_norms.png", "2.3"]
