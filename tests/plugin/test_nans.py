"""A NaN is planted in the forward pass, and the message must say where."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes
from lightning_stable_opt.plugin.monitor.nans import origin_of
from tests.plugin.spiky import Spiky, train


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.embed, self.norm = nn.Linear(8, 4), nn.Embedding(4, 8), nn.LayerNorm(8)
        self.q, self.k, self.v, self.mix, self.up, self.down = (nn.Linear(8, 8, bias=False) for _ in range(6))
        self.act = nn.GELU()

    def forward(self, tokens, checkpoints=False):
        x = self.embed(tokens)
        q, k, v = (layer(normed) for normed in [self.norm(x)] for layer in (self.q, self.k, self.v))
        x = x + self.mix((q @ k.mT + torch.full((4, 4), -math.inf).triu(1)).softmax(-1) @ v)
        mlp = nn.Sequential(self.up, self.act, self.down)
        x = x + (checkpoint(mlp, x, use_reentrant=False) if checkpoints else mlp(x))
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def spoilt(name, factor=math.nan, **options):
    model, tokens = Net(), torch.arange(4).repeat(2, 1)
    model.get_submodule(name).register_forward_hook(lambda module, inputs, output: output * factor)
    return origin_of(model(tokens, **options), tokens, model)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["embed", "norm", "q", "k", "v", "mix", "up", "down"])
def test_the_layer_is_found(name, autocast):
    with torch.autocast("cpu", enabled=autocast):
        assert spoilt(name)[1] == name


def test_a_module_without_weights_is_placed_by_the_layer_before_it():
    assert spoilt("act", math.inf)[1] == "up"


def test_of_two_branches_that_are_added_the_later_one_is_not_blamed():
    model, tokens = Net(), torch.arange(4)[None]
    x = model.embed(tokens)
    what, layer = origin_of(model.head(model.q(x) * math.nan + model.k(x)).sum(), tokens, model)
    assert layer is None and what.endswith("from 'q' to 'k'.")


def test_inside_a_checkpoint_the_message_is_wider_and_still_true():
    what, layer = spoilt("up", checkpoints=True)
    assert layer is None and what.endswith("to 'down'.")


def test_the_batch_the_weights_and_the_loss_come_before_any_layer():
    model, tokens = Net(), torch.arange(4)[None]
    what, layer = origin_of(model(tokens) * math.nan, tokens, model)
    assert layer is None and "how the loss is computed" in what
    batch = {"labels": tokens, "x": torch.tensor([math.nan])}
    assert origin_of(model(tokens), batch, model) == ("There is a NaN or an infinity in the batch.", None)
    model.k.weight.data[0, 0] = math.nan
    assert origin_of(model(tokens), tokens, model) == ("There is a NaN or an infinity in 'k.weight'.", None)


@pytest.mark.parametrize("callbacks", [[], [GradientRelease], [SkipSpikes], [GradientRelease, SkipSpikes]])
def test_a_run_says_it_once_and_records_it(callbacks, caplog):
    model, monitor = Spiky(), GradNormMonitor()
    model.blocks[1][0].register_forward_hook(lambda _, __, y: y * math.nan if model.global_step == 2 else y)
    _, said = train(model, [monitor, *(each() for each in callbacks)], 4)
    (text,) = [each for each in said + caplog.messages if "NaN or" in each]
    assert "first gave a NaN or an infinity in 'blocks.1.0'" in text and "head" not in text
    assert [(spike.step, spike.layer) for spike in monitor.spikes] == [(2, "blocks.1.0")]
