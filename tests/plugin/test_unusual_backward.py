"""Backwards that read weights late, share memory or cannot be repeated: release stays exact, or defers."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_stable_opt.plugin.release import decision
from tests.plugin.harness import Model, fit
from tests.plugin.test_exactness import BY_NORM, TWICE, Case, check
from tests.support import TORCH_OPTIMIZERS, assert_same

ADAMW = TORCH_OPTIMIZERS["AdamW, fused"]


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
    monkeypatch.setattr(decision, "SMALL", 0)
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
