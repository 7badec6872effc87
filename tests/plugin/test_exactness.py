"""The promise, as one table: release changes no weight, and either frees gradients or says why not."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_stable_opt import GradNormMonitor, StableAdamW
from tests.plugin.harness import Model, fit, leftovers
from tests.stand_in import device, internals
from tests.support import OPTIMIZERS, TORCH_OPTIMIZERS, assert_same


@dataclass
class Case:
    model: dict = field(default_factory=dict)
    trainer: Callable = dict  # a function, because callbacks and plugins have state
    release: dict = field(default_factory=dict)
    methods: dict = field(default_factory=dict)  # overrides on the module
    defers: str | None = None  # a pattern for the warning
    saves_nothing: str | None = None  # likewise, where it releases all the same
    alive: int = 1  # gradients at once, when it releases and saves
    called_twice: bool = False  # every gradient then waits in autograd for the earlier call's
    stepless_backward: bool = False  # whether there is a backward that no step follows, which keeps them all


def halve_gradients(module, *_):
    for param in module.parameters():
        if param.grad is not None:
            param.grad.mul_(0.5)


def clip_by_hand(module, optimizer, *args, **kwargs):
    torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)


def step_after_the_closure(module, epoch, batch_idx, optimizer, closure):
    closure()
    optimizer.param_groups[0]["lr"] *= 0.9
    optimizer.step()


def toggle_first_layer(module, batch, batch_idx):
    module.first.requires_grad_(batch_idx % 4 < 2)


class Unfreeze(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.first, module.blocks, module.branch], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(
                [module.first, module.blocks, module.branch], optimizer, lr=0.01
            )


class Halver(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        halve_gradients(module)


class Bystander(pl.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step < 0:
            halve_gradients(module)


class OwnStep(StableAdamW):
    def step(self, closure=None):
        loss = closure()
        self.param_groups[0]["params"][0].grad.mul_(0.5)
        super().step()
        return loss


def with_hook(kind):
    def look(optimizer, *_):
        optimizer.defaults["seen"] = optimizer.param_groups[0]["params"][0].grad is not None

    def build(params):
        optimizer = StableAdamW(params, lr=0.02)
        getattr(optimizer, f"register_{kind}")(look)
        return optimizer

    return build


def borrowing(stop_gradient):
    """A forward that uses the head's weight early on, where autograd does not follow it."""

    def forward(module, x, skip_branch):
        early = torch.nn.functional.linear(module.first(x), stop_gradient(module.head.weight))
        return module.head(module.blocks[0](early))

    return {"forward": forward}


def with_noisy_gradients(module, stage):
    module.head.weight.register_hook(lambda grad: grad + 0.01 * torch.randn_like(grad))


def with_spectral_norm(module, stage):
    torch.nn.utils.parametrizations.spectral_norm(module.blocks[0][0])


def with_a_lazy_layer(module, stage):
    module.branch = torch.nn.LazyLinear(8)


class OwnStrategy(SingleDeviceStrategy):
    pass


class OwnPrecision(Precision):
    def backward(self, tensor, *args, **kwargs):
        super().backward(2 * tensor, *args, **kwargs)


def scaled(**options):
    """16-mixed, with a scale that overflows at first and again each time it has grown."""
    scaler = torch.amp.GradScaler(device.device().type, init_scale=2.0**17, growth_interval=3)
    return {"plugins": MixedPrecision("16-mixed", device.device().type, scaler), **options}


BY_NORM = {"gradient_clip_val": 2.0}
BY_VALUE = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
TWICE = {"two_pass": True}
ACCUMULATION = "gradient accumulation"

CASES = {
    "schedule by step": Case(),
    "schedule by epoch": Case({"schedule": "epoch"}),
    "one cycle": Case({"schedule": "onecycle"}),
    "plateau": Case({"schedule": "plateau"}),
    "torch back end": Case({"options": {"backend": "torch"}}),
    "bf16-true": Case(trainer=lambda: {"precision": "bf16-true"}),
    "bf16-mixed": Case(trainer=lambda: {"precision": "bf16-mixed"}),
    "16-true": Case(trainer=lambda: {"precision": "16-true"}),
    "64-true": Case(trainer=lambda: {"precision": "64-true"}),
    "tied": Case({"tied": True}),
    "tied through .data": Case({"aliased": True}, defers="share their memory"),
    "unused": Case({"unused": True}),
    "None loss": Case({"none_loss": 2}),
    "iterable": Case(trainer=lambda: {"iterable": True}),
    "saliency in validation": Case({"saliency": True}, stepless_backward=True),
    "checkpointing": Case({"reentrant": False}),
    "compiled blocks": Case({"compile_blocks": True}, alive=4),
    "requires_grad toggles": Case(methods={"on_train_batch_start": toggle_first_layer}),
    "fine-tuning": Case({"head_only": True, "schedule": None}, lambda: {"callbacks": [Unfreeze()]}),
    "SWA": Case(
        {"schedule": "epoch"},
        lambda: {"callbacks": [stock.StochasticWeightAveraging(0.01, 2, 1)], "max_epochs": 3},
    ),
    "EMA": Case(trainer=lambda: {"callbacks": [stock.EMAWeightAveraging(decay=0.8)]}),
    "accumulation": Case(trainer=lambda: {"accumulate_grad_batches": 3}, saves_nothing=ACCUMULATION),
    "accumulation schedule": Case(
        trainer=lambda: {"callbacks": [stock.GradientAccumulationScheduler({0: 1, 1: 2})]},
        saves_nothing=ACCUMULATION,
    ),
    "accumulation, awkwardly": Case(
        {"unused": True, "none_loss": 3},
        lambda: {"accumulate_grad_batches": 2, "iterable": True, **BY_VALUE},
        saves_nothing=ACCUMULATION,
    ),
    "clip by value": Case(trainer=lambda: BY_VALUE),
    "clip by value in bfloat16": Case(trainer=lambda: BY_VALUE | {"precision": "bf16-true"}),
    "clip by norm": Case(trainer=lambda: BY_NORM, defers="clipping by norm.*exact=False"),
    "clip by norm, twice": Case({}, lambda: BY_NORM, TWICE),
    "clip by norm in bfloat16, twice": Case({}, lambda: BY_NORM | {"precision": "bf16-true"}, TWICE),
    "clip by norm with checkpointing, twice": Case({"reentrant": False}, lambda: BY_NORM, TWICE),
    "clip by norm with accumulation, twice": Case(
        {}, lambda: BY_NORM | {"accumulate_grad_batches": 2}, TWICE, defers="two_pass.*accumulation"
    ),
    "clip by norm, compiled, twice": Case({"compile_blocks": True}, lambda: BY_NORM, TWICE, defers="compile"),
    "16-mixed": Case(trainer=scaled, defers="gradient scaler.*exact=False"),
    "16-mixed, twice": Case({}, scaled, TWICE),
    "16-mixed and clip by norm, twice": Case({}, lambda: scaled(**BY_NORM), TWICE),
    "16-mixed and clip by value, twice": Case({}, lambda: scaled(**BY_VALUE), TWICE),
    "reentrant checkpointing": Case({"reentrant": True, "tied": True}, defers="use_reentrant=False"),
    "LBFGS": Case(
        {"optimizer": lambda params: torch.optim.LBFGS(params, 0.1, max_iter=2)},
        defers="LBFGS needs all gradients at once",
    ),
    "an optimizer subclass": Case(
        {"optimizer": lambda params: OwnStep(params, 0.02)}, defers=r"OwnStep\.step"
    ),
    **{
        kind: Case({"optimizer": with_hook(kind)}, defers=kind)
        for kind in ("step_pre_hook", "step_post_hook")
    },
    "a weight used through detach()": Case(methods=borrowing(torch.Tensor.detach), alive=2),
    "a weight used through .data": Case(methods=borrowing(lambda weight: weight.data), alive=2),
    "noisy gradients, twice": Case({}, lambda: BY_NORM, TWICE, {"setup": with_noisy_gradients}),
    "spectral norm in a checkpoint, twice": Case(
        {"reentrant": False}, lambda: BY_NORM, TWICE, {"setup": with_spectral_norm}
    ),
    "a lazy layer": Case(methods={"setup": with_a_lazy_layer}),
    "unknown strategy": Case(
        trainer=lambda: {"strategy": OwnStrategy(device.device())}, defers="OwnStrategy"
    ),
    "unknown precision": Case(trainer=lambda: {"plugins": OwnPrecision()}, defers="OwnPrecision"),
    "a callback edits gradients": Case(
        trainer=lambda: {"callbacks": [Halver()]}, defers=r"Halver\.on_before"
    ),
    "a harmless hook": Case(
        {}, lambda: {"callbacks": [Bystander()]}, {"harmless_hooks": ["on_after_backward"]}
    ),
    **{
        f"own {name}": Case(methods={name: method}, defers=rf"Custom\.{name}")
        for name, method in {
            "on_after_backward": halve_gradients,
            "on_before_optimizer_step": halve_gradients,
            "configure_gradient_clipping": clip_by_hand,
            "backward": lambda module, loss: (loss.backward(), halve_gradients(module)),
            "optimizer_step": step_after_the_closure,
            "optimizer_zero_grad": halve_gradients,
        }.items()
    },
}


def run(case, optimizer, release):
    model = type("Custom", (Model,), case.methods)(**{"optimizer": optimizer} | case.model)
    options = dict(case.trainer())
    if release is None:
        options["callbacks"] = [GradNormMonitor(), *options.get("callbacks", ())]
    return fit(model, release, **options)


def check(case, optimizer):
    ordinary, released = run(case, optimizer, None), run(case, optimizer, case.release)
    assert_same(released.weights, ordinary.weights)
    assert (released.model.first.weight - Model().first.weight).abs().max() > 1e-3
    torch.testing.assert_close(released.norms, ordinary.norms, rtol=1e-5, atol=0)
    assert len(released.norms) == released.trainer.global_step
    assert not any(norm < 0 for norms in released.norms for norm in norms), "a step logged no norm"
    assert not leftovers(released.trainer)

    status, expected = released.release.status, case.defers or case.saves_nothing
    assert status.active == (case.defers is None)
    if expected:
        assert len(released.warnings) == 1 and re.search(expected, released.warnings[0]), released.warnings
        assert status.saved_bytes == 0 and status.peak_gradient_bytes > status.gradient_bytes / 2
    else:
        assert not released.warnings and status.reason is None
        alive = case.alive + internals.MOST_WAITING * (device.form == "cuda")
        assert 0 < max(released.alive_by_step[1:]) <= alive < max(ordinary.alive_by_step)
        assert (released.most_alive > alive) == case.stepless_backward
        if case.model.get("tied"):  # the head's gradient waits, while autograd adds up two of a block's
            head = released.model.head
            # Under autocast the block's weight is complete first, so its bias waits too.
            bias = head.bias.nbytes if released.trainer.precision.endswith("mixed") else 0
            assert 0 < status.peak_gradient_bytes <= (1 + 3) * head.weight.nbytes + bias
        elif case.called_twice:
            assert status.peak_gradient_bytes > status.gradient_bytes and status.saved_bytes == 0
        else:
            assert 0 < status.peak_gradient_bytes < status.gradient_bytes / 2
    if case.defers:
        assert released.left_at_batch_end == ordinary.left_at_batch_end
    elif not (case.saves_nothing and case.model.get("none_loss")):  # a window may then end with no backward
        assert not any(released.left_at_batch_end) and any(ordinary.left_at_batch_end)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "torch's AdamW"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, optimizer):
    if optimizer not in OPTIMIZERS:
        # With eps=1e-8 torch's own float16 step gives NaN.
        optimizer = partial(torch.optim.AdamW, lr=0.02, eps=1e-3 if name == "16-true" else 1e-8)
    if name == "EMA" and not hasattr(stock, "EMAWeightAveraging"):
        pytest.skip("this Lightning has no EMA callback")
    if name.startswith("a weight used") and not hasattr(torch._C._autograd.SavedTensor, "data"):
        pytest.skip("this torch does not show what a node has saved")
    if name == "64-true" and device.form == "mps":
        pytest.skip("MPS has no float64")
    check(CASES[name], optimizer)


SETTINGS = ("schedule by step", "unused", "clip by value", "clip by norm, twice", "16-mixed, twice")


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("optimizer", TORCH_OPTIMIZERS)
def test_every_class_of_torchs(optimizer, name):
    check(CASES[name], TORCH_OPTIMIZERS[optimizer])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.defers])
def test_strict_raises_before_any_weight_changes(name):
    case = CASES[name]
    model = type("Custom", (Model,), case.methods)(**case.model)
    before = [param.clone() for param in model.parameters()]
    with pytest.raises(RuntimeError, match=f"(?s)strict=True.*{case.defers}"):
        fit(model, case.release | {"strict": True}, **case.trainer())
    assert_same(list(model.parameters()), before)
    assert not leftovers(model.trainer)


def combination(draw):
    """Independent choices, and what the documentation says of them together."""
    precision = draw.choice(["32-true", "32-true", "bf16-true", "bf16-mixed", "16-mixed"])
    clip = draw.choice([{}, BY_VALUE, BY_NORM])
    accumulate, two_pass = draw.choice([1, 1, 2, 3]), draw.random() < 0.7
    model = {
        "schedule": draw.choice(["step", "epoch", "onecycle", "plateau"]),
        "tied": draw.random() < 0.4,
        "unused": draw.random() < 0.4,
        "reentrant": draw.choice([None, None, False, False, True]),
        # Lightning's own clip by value fails on a step with no gradients.
        "none_loss": draw.choice([None, 3]) if clip is not BY_VALUE and precision != "16-mixed" else None,
    }
    options = clip | {"accumulate_grad_batches": accumulate, "iterable": draw.random() < 0.3}
    case = Case(model, release={"two_pass": two_pass})
    case.trainer = lambda: (
        scaled(**options) if precision == "16-mixed" else options | {"precision": precision}
    )
    if (precision == "16-mixed" or clip is BY_NORM) and (not two_pass or accumulate > 1):
        case.defers = "must see every gradient"
    elif model["reentrant"]:
        case.defers = "use_reentrant"
    elif accumulate > 1:
        case.saves_nothing = ACCUMULATION
    return case


@pytest.mark.parametrize("seed", range(60))
def test_random_combination(seed):
    draw = random.Random(seed)
    check(combination(draw), draw.choice([*OPTIMIZERS, TORCH_OPTIMIZERS["SGD, Nesterov"]]))
