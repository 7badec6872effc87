"""Users' hooks: release stays exact, and defers only for code that needs it to."""

import re
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import grad_norm
from torch.nn.utils import clip_grad_norm_ as shorten
from torchmetrics.functional.image import image_gradients

from tests.plugin.harness import Model, fit
from tests.plugin.test_exactness import Case, check, halve_gradients
from tests.support import TORCH_OPTIMIZERS

ADAMW = TORCH_OPTIMIZERS["AdamW, fused"]
# As code that no reading of its names can judge.
hidden = {"read": eval("lambda param: param.__getattribute__('gr' + 'ad')"), "set": dict.__setitem__}


def count(module):
    module.step = getattr(module, "step", 0) + 1
    module.log("grad_steps", float(module.step))


def warm_up(module, epoch, batch_idx, optimizer, closure):
    for group in optimizer.param_groups:
        group["lr"] = 0.02 * min(1, (module.global_step + 1) / 5)
    optimizer.step(closure=closure)


class Average:
    def __init__(self, module):
        self.weights = [param.detach().clone() for param in module.parameters()]

    @torch.no_grad()
    def update(self, module):
        for kept, param in zip(self.weights, module.parameters(), strict=True):
            kept.lerp_(param, 0.1)


def with_average(module, stage):
    module.average = Average(module)


def step_then_average(module, *args):
    pl.LightningModule.optimizer_step(module, *args)
    module.average.update(module)


def penalised_step(module, batch, batch_idx):
    inputs = batch[0].requires_grad_()
    loss = module.loss((inputs, batch[1]))
    return loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()


def clear_by_hand(module, *_):
    for param in module.parameters():
        param.grad = None


def log_rates(module, optimizer):
    rates = {}
    for number, group in enumerate(optimizer.param_groups):
        rates[f"lr{number}"] = group["lr"]
    module.log_dict(rates)


def with_an_edge_loss(module, batch, batch_idx):
    return module.loss(batch) + image_gradients(module(batch[0])[None, None])[0].abs().mean()


def halve_rate_through_a_dictionary(module, optimizer):
    groups = {}
    groups["first"] = optimizer.param_groups[0]
    groups["first"]["lr"] = 0.01


HARMLESS = {
    "logging the rates from a dictionary": {"on_before_optimizer_step": log_rates},
    "a library's function of other gradients": {"training_step": with_an_edge_loss},
    "a counter": {"on_after_backward": count},
    "logging the rate": {"on_before_optimizer_step": lambda m, opt: m.log("lr", opt.param_groups[0]["lr"])},
    "a look at a layer's mode": {
        "on_after_backward": lambda module: module.log("mode", float(module.head.training))
    },
    "a warm-up": {"optimizer_step": warm_up},
    "an average": {"setup": with_average, "optimizer_step": step_then_average},
    "an average at the batch's end": {
        "setup": with_average,
        "on_train_batch_end": lambda m, *_: m.average.update(m),
    },
    "a plain backward": {"backward": lambda module, loss: loss.backward()},
    "clearing to None": {
        "optimizer_zero_grad": lambda m, e, i, optimizer: optimizer.zero_grad(set_to_none=True)
    },
    "clearing by hand": {"optimizer_zero_grad": clear_by_hand},
    "a gradient penalty": {"training_step": penalised_step},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_code_that_leaves_gradients_alone_needs_no_declaration(name):
    alive, twice = 2 if "penalty" in name else 1, with_an_edge_loss in HARMLESS[name].values()
    check(Case({"schedule": None}, methods=HARMLESS[name], alive=alive, called_twice=twice), ADAMW)


def later(action):
    def hook(module, *arguments):
        if module.global_step == 5:
            action(module, *arguments)

    return hook


class Clipper:
    def __call__(self, module):
        self.limit(module.head)

    def limit(self, layer):
        layer.weight.grad.clamp_(-0.01, 0.01)


def with_clipper(module, stage):
    module.tools = {"clip": Clipper()}


def import_and_clip(module):
    from torch.nn.utils import clip_grad_value_

    clip_grad_value_(module.kept, 0.01)


def halve_rate(module, optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def step_on_the_last_gradient(module, batch, batch_idx):
    last = module.head.bias.grad
    return module.loss(batch) * (1 if last is None else 1 + float(last.norm()))


def with_editing_hook(module, stage):
    def freeze_rows(layer, *_):
        if layer.weight.grad is not None:
            layer.weight.grad[:4] = 0

    module.branch.register_full_backward_hook(freeze_rows)


def with_clipping_step(params):
    optimizer = ADAMW(params := list(params))
    inner = optimizer.step

    def step(closure):
        closure()
        shorten(params, 0.01)
        inner()

    optimizer.step = step
    return optimizer


def clamp(layer):
    for param in layer._parameters.values():
        param.data.clamp_(-0.2, 0.2)


def refuse_a_bad_loss(module, optimizer):
    if not module.trainer.callback_metrics["loss"].isfinite():
        raise ValueError("The loss is not finite")


def keep_parameters(module, stage):
    module.kept = iter(list(module.parameters()))


SUSPECT = {
    "on a later step": ("on_after_backward", later(halve_gradients)),
    "under another name": ("on_after_backward", later(lambda module: shorten(module.kept, 0.01))),
    "imported in the hook": ("on_after_backward", later(import_and_clip)),
    "through an object": (
        "on_after_backward",
        later(lambda module: module.tools["clip"](module)),
        with_clipper,
    ),
    "by getattr": ("on_train_batch_end", lambda m, *_: m.log("g", getattr(m.head.bias, "grad", None).sum())),
    "Lightning's helper": ("on_train_batch_end", later(lambda m, *_: m.log_dict(grad_norm(m, 2)))),
    "cancelling the step": (
        "on_before_optimizer_step",
        later(lambda module, optimizer: optimizer.zero_grad()),
    ),
    "a clamp through apply": ("on_after_backward", later(lambda module: module.apply(clamp))),
    "new moments": ("on_before_optimizer_step", later(lambda module, optimizer: optimizer.state.clear())),
    "a check that raises": ("on_before_optimizer_step", refuse_a_bad_loss),
    "at the end": ("on_train_end", lambda module: module.head.bias.grad),
    "a new rate, indirectly": ("on_before_optimizer_step", later(halve_rate_through_a_dictionary)),
    "a new rate": ("on_before_optimizer_step", later(halve_rate)),
    "a weight before its step": (
        "on_after_backward",
        later(lambda module: module.head.weight.data.mul_(0.5)),
    ),
    "clearing to zeros": (
        "optimizer_zero_grad",
        lambda m, e, i, optimizer: optimizer.zero_grad(set_to_none=False),
    ),
    "clearing at times": (
        "optimizer_zero_grad",
        lambda m, e, i, optimizer: None if i % 2 else optimizer.zero_grad(),
    ),
    "never clearing": ("optimizer_zero_grad", lambda *_: None),
    "two backwards": ("backward", lambda m, loss: (loss.backward(retain_graph=True), (2 * loss).backward())),
    "the last step's gradient": ("training_step", step_on_the_last_gradient),
}


@pytest.mark.parametrize("name", SUSPECT)
def test_code_that_may_use_gradients_defers_from_the_start(name):
    hook, code, setup = (*SUSPECT[name], keep_parameters)[:3]
    check(Case({"unused": True}, methods={hook: code, "setup": setup}, defers=rf"Custom\.{hook}"), ADAMW)


def test_edits_in_a_modules_hook_or_an_instances_step_defer():
    check(Case(methods={"setup": with_editing_hook}, defers="freeze_rows.backward_hook"), ADAMW)
    check(Case({"schedule": None}, defers=r"AdamW\.step"), with_clipping_step)


def with_shortcuts(module, stage):
    module.change = partial(torch.Tensor.mul_, module.head.bias.data, 0.9)
    module.read = partial(hidden["read"], module.head.bias)


UNSEEN = {
    "a gradient": (
        {"on_after_backward": lambda module: module.read().mul_(0.5)},
        "code in <lambda>.*uses a gradient",
    ),
    "a weight": ({"on_after_backward": lambda module: module.change()}, "code uses parameter 'head.bias'"),
    "the rate": (
        {
            "on_before_optimizer_step": lambda m, opt: hidden["set"](
                opt.param_groups[0], "lr", 0.01 / (1 + m.global_step)
            )
        },
        "the rate or another option changes",
    ),
    "parts": (
        {"backward": lambda m, loss: [loss.backward(retain_graph=True) for _ in range(2)]},
        "arrives in several parts",
    ),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_the_first_step_shows_what_the_code_does_not(name):
    methods, cause = UNSEEN[name]
    check(Case(methods=methods | {"setup": with_shortcuts}, defers=cause), ADAMW)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_train_batch_end", "on_before_zero_grad"])
@pytest.mark.parametrize("declared", [False, True])
def test_reaching_for_a_freed_gradient_is_said_at_once_and_defers(hook, declared):
    found = []

    def look(module, *_):
        if module.global_step >= 5:
            found.append(module.head.bias.grad is not None if declared else module.read() is not None)

    def look_unseen(module, *_):
        if module.global_step >= 5:
            found.append(module.read() is not None)

    kind = type("Custom", (Model,), {hook: look if declared else look_unseen, "setup": with_shortcuts})
    outcome = fit(kind(ADAMW), {"harmless_hooks": [hook] * declared})
    assert "reached for a gradient" in outcome.warnings[0]
    assert ("test_user_code.py" if declared else "<lambda>") in outcome.warnings[0]
    assert not found[0] and found[1] and all(found[3:]) and len(found) > 5  # validation clears in between
    assert not outcome.release.status.active and "uses a gradient" in outcome.release.status.reason
    with pytest.raises(RuntimeError, match=r"reached for a gradient.*strict=True"):
        fit(kind(ADAMW), {"harmless_hooks": [hook] * declared, "strict": True})


@pytest.mark.parametrize("value", [torch.ones(8), None], ids=["another gradient", "None"])
def test_a_write_to_a_gradient_is_noticed(value):
    def with_writer(module, stage):
        module.write = partial(setattr, module.head.bias, "grad", value)

    def write(module):
        module.write()

    check(Case(methods={"on_after_backward": write, "setup": with_writer}, defers="uses a gradient"), ADAMW)
    kind = type("Custom", (Model,), {"on_after_backward": later(write), "setup": with_writer})
    outcome = fit(kind(ADAMW), {})
    assert "reached for a gradient" in outcome.warnings[0] and not outcome.release.status.active


def test_a_weight_that_is_first_used_before_a_later_step_is_reported_then():
    kind = type(
        "Custom", (Model,), {"on_after_backward": later(lambda m: m.change()), "setup": with_shortcuts}
    )
    outcome = fit(kind(ADAMW), {})
    assert "Code uses parameter 'head.bias' after gradient release has taken the step" in outcome.warnings[0]
    assert list(map(bool, outcome.left_at_batch_end)) == [step > 5 for step in range(14)]


def test_the_declaration_can_be_pasted_from_the_message():
    methods = {"on_after_backward": lambda m: m.global_step < 0 and halve_gradients(m)}
    kind = type("Custom", (Model,), methods)
    advice = re.search(r"GradientRelease\((harmless_hooks=.*?)\)", fit(kind(), {}).warnings[0])[1]
    assert fit(kind(), eval(f"dict({advice})")).release.status.active
    check(Case(release=eval(f"dict({advice})"), methods=methods), "stableadamw")


class Registry(dict):
    """As those of transformers, which import a module for each item."""

    def values(self):
        raise SystemExit

    __iter__ = items = values


def test_reading_code_runs_none_of_it():
    registry = Registry(one=1)
    check(Case(methods={"on_train_batch_end": lambda *_: registry.get("one")}), ADAMW)
