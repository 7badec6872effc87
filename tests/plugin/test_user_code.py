"""Users' hooks and unusual backwards: release stays exact, and defers only for code that needs it to."""

import random
import re
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils import clip_grad_norm_ as shorten
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_stable_opt.plugin.release import savings
from tests.plugin.harness import Model, fit
from tests.plugin.test_exactness import BY_NORM, TWICE, Case, check, halve_gradients
from tests.support import TORCH_OPTIMIZERS, assert_same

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


HARMLESS = {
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
    check(Case({"schedule": None}, methods=HARMLESS[name], alive=2 if "penalty" in name else 1), ADAMW)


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


def test_a_weight_that_is_first_used_before_a_later_step_is_reported_then():
    kind = type(
        "Custom", (Model,), {"on_after_backward": later(lambda m: m.change()), "setup": with_shortcuts}
    )
    outcome = fit(kind(ADAMW), {})
    assert "Code uses parameter 'head.bias' after gradient release has taken the step" in outcome.warnings[0]
    assert list(map(bool, outcome.left_at_batch_end)) == [step > 5 for step in range(14)]


def test_the_declaration_can_be_pasted_from_the_message():
    kind = type("Custom", (Model,), {"on_after_backward": lambda m: m.global_step < 0 and halve_gradients(m)})
    advice = re.search(r"GradientRelease\((harmless_hooks=.*?)\)", fit(kind(), {}).warnings[0])[1]
    assert fit(kind(), eval(f"dict({advice})")).release.status.active


class Registry(dict):
    """As those of transformers, which import a module for each item."""

    def values(self):
        raise SystemExit

    __iter__ = items = values


def test_reading_code_runs_none_of_it():
    registry = Registry(one=1)
    check(Case(methods={"on_train_batch_end": lambda *_: registry.get("one")}), ADAMW)


class KeepsItsModule(torch.autograd.Function):
    @staticmethod
    def forward(context, x, layer):
        context.layer = layer
        return x * layer.bias

    @staticmethod
    def backward(context, grad):
        return grad * context.layer.bias, None


def saved_on_cpu(module, h):
    with torch.autograd.graph.save_on_cpu():
        return F.linear(h, module.head.weight.detach())


def in_a_slice(module, h):
    h[:, :4] *= module.head.bias.data[:4]
    return h


def masked_in_a_checkpoint(module, h):
    def block(h):
        with torch.no_grad():
            mask = module.head.weight.sum(0)
        return (h * mask).tanh()

    return checkpoint(block, h, use_reentrant=False)


def in_a_tensor_hook(module, h):
    if h.requires_grad:
        h.register_hook(lambda grad: grad * (1 + module.head.bias.detach()))
    return h


LATE_READS = {
    "saved on the CPU": saved_on_cpu,
    "in a slice": in_a_slice,
    "foreach": lambda module, h: torch._foreach_mul([h], [module.head.bias.data.expand_as(h)])[0],
    "a Function that keeps its module": lambda module, h: KeepsItsModule.apply(h, module.head),
    "a mask in a checkpoint": masked_in_a_checkpoint,
    "a tensor's hook": in_a_tensor_hook,
}


def reading_late(name, start=0):
    def forward(module, x, skip_branch):
        h = module.first(x)
        h = LATE_READS[name](module, h) if module.global_step >= start else h
        return module.head(module.blocks[0](h))

    return {"forward": forward}


@pytest.mark.parametrize("name", LATE_READS)
def test_a_weight_that_backward_reads_late_waits(name):
    check(Case(methods=reading_late(name), alive=2), TORCH_OPTIMIZERS["SGD"])


@pytest.mark.parametrize("name", [name for name in LATE_READS if "hook" not in name])
def test_a_late_read_that_begins_later_is_watched_then(name):
    kind = type("Custom", (Model,), reading_late(name, start=4))
    released = fit(kind(ADAMW), {})
    assert_same(released.weights, fit(kind(ADAMW)).weights)
    assert not released.warnings and max(released.alive_by_step[5:]) == 2


def test_with_no_room_to_hold_gradients_a_late_read_is_said_and_a_resume_remembers_it(monkeypatch, tmp_path):
    monkeypatch.setattr(savings, "_SMALL", 0)
    kind = type("Custom", (Model,), reading_late("a Function that keeps its module"))
    stateless = fit(kind(TORCH_OPTIMIZERS["SGD"]), {})
    assert (
        len(stateless.warnings) == 1
        and "'head.bias' after gradient release had stepped" in stateless.warnings[0]
    )
    assert max(stateless.alive_by_step) == 2
    for release in None, {}:
        saver = ModelCheckpoint(tmp_path / str(release), "{epoch}", save_top_k=-1)
        whole = fit(kind(ADAMW), release, [saver], enable_checkpointing=True)
        resumed = fit(kind(ADAMW), {}, ckpt_path=f"{saver.dirpath}/epoch=0.ckpt")
        assert_same(resumed.weights, whole.weights)
        assert not whole.warnings and not resumed.warnings
        assert (resumed.alive_by_step[0] == 2) == (release is not None)


def overlapping(module, stage):
    whole = torch.randn(12, 8) / 3
    module.branch.weight.data, module.head.weight.data = whole[:8], whole[4:]


def chunked(module, stage):
    for layer, part in zip(
        (module.first, module.branch, module.head), (torch.randn(24, 8) / 3).chunk(3), strict=True
    ):
        layer.weight = nn.Parameter(part)


def with_rebound_buffer(module, x, skip_branch):
    def block(h):
        module.mean = 0.9 * module.mean + 0.1 * h.detach().mean(0)
        module.calls += 1
        return module.blocks[0][0](h).tanh()

    return module.head(checkpoint(block, module.first(x), use_reentrant=False)) + module.mean / module.calls


def prepare_buffer(module, stage):
    module.register_buffer("mean", torch.zeros(8))
    module.calls = 0


def with_noise(module, stage):
    generator = torch.Generator().manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    module.head.bias.register_hook(lambda g: g + 0.1 * torch.randn(8, generator=generator))
    module.first.bias.register_hook(lambda g: g * (random.random() + np.random.rand()))


def selectively(module, x, skip_branch):
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return module.head(
        checkpoint(
            lambda x: module.blocks[0](module.branch(module.first(x))),
            x,
            use_reentrant=False,
            context_fn=policy,
        )
    )


def forward_mode(module, batch, batch_idx):
    layers = nn.Sequential(module.first, nn.Tanh(), module.head)
    return torch.func.jvp(layers, (batch[0],), (batch[1],))[1].square().mean()


def with_products(module, x, skip_branch):
    h = module.first(x).sigmoid() + 0.5
    return module.head(h.cumprod(1) + h.prod(1, keepdim=True))


UNUSUAL = {
    "overlapping parameters": Case(methods={"setup": overlapping}, defers="share their memory"),
    "parameters cut from one tensor": Case(methods={"setup": chunked}),
    "forward-mode differentiation": Case(methods={"training_step": forward_mode}),
    "products, whose backward an observer would change": Case(methods={"forward": with_products}),
    "attributes, twice": Case(
        {}, lambda: BY_NORM, TWICE, {"setup": prepare_buffer, "forward": with_rebound_buffer}
    ),
    "other generators, twice": Case({}, lambda: BY_NORM, TWICE, {"setup": with_noise}),
    "selective checkpointing": Case(methods={"forward": selectively}),
    "selective checkpointing, twice": Case(
        {}, lambda: BY_NORM, TWICE, {"forward": selectively}, "same gradients twice"
    ),
}


@pytest.mark.parametrize("optimizer", ["stableadamw", ADAMW], ids=["ours", "torch's"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models(name, optimizer):
    check(UNUSUAL[name], optimizer)
