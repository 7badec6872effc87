import pytest
import torch
from torch import nn

from lightning_stable_opt import ConfigError, load_config
from lightning_stable_opt.config.build import build_groups


@pytest.fixture
def model():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(4, 2),
            "norm": nn.LayerNorm(2),
            "body": nn.Linear(2, 2),
            "head": nn.Linear(2, 4),
        }
    )
    model.head.weight = model.embed.weight
    return model


def groups_of(model, **keys):
    config = load_config({"optimizer": {"name": "lars", "lr": 2, "weight_decay": 0.1, **keys}})
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        group.pop("name"): ([names[parameter] for parameter in group.pop("params")], group)
        for group in build_groups(config.optimizer, model)
    }


def test_first_match_wins_and_a_tied_weight_is_counted_once(model):
    rules = [
        {"match": "head.*", "lr_scale": 0.5},
        {"match": ["embed.*", "body.w*"], "name": "rest", "nesterov": True},
    ]
    assert groups_of(model, groups=rules, filter_bias_norm_wd=True) == {
        "default_no_decay": (["norm.weight", "norm.bias", "body.bias"], {"weight_decay": 0}),
        "head": (["embed.weight"], {"lr": 1}),
        "head_no_decay": (["head.bias"], {"lr": 1, "weight_decay": 0}),
        "rest": (["body.weight"], {"nesterov": True}),
    }


def test_filter_takes_a_bias_of_any_shape_and_a_group_can_opt_out(model):
    model.body.bias = nn.Parameter(torch.zeros(1, 2))
    groups = groups_of(
        model, filter_bias_norm_wd=True, groups=[{"match": "norm.*", "filter_bias_norm_wd": False}]
    )
    assert groups["default_no_decay"][0] == ["body.bias", "head.bias"]
    assert groups["norm"] == (["norm.weight", "norm.bias"], {})


def test_frozen_parameters_are_left_out_but_may_be_matched(model):
    model.body.requires_grad_(False)
    groups = groups_of(model, groups=[{"match": "body.*", "lr": 1}])
    assert groups == {"default": (["embed.weight", "norm.weight", "norm.bias", "head.bias"], {})}
    with pytest.raises(ConfigError, match="no trainable parameters"):
        groups_of(model.requires_grad_(False))


def test_patterns_ignore_what_compile_adds(model):
    model["body"] = torch.compile(model.body, backend="eager")
    assert groups_of(model, groups=[{"match": "body.weight"}])["body_weight"][0] == ["body._orig_mod.weight"]


@pytest.mark.parametrize("pattern", ["embd.*", "embed"])
def test_pattern_that_matches_nothing(model, pattern):
    with pytest.raises(
        ConfigError, match=r"groups\[0\].match: .* matches no parameter. Did you mean 'embed.\*'"
    ):
        groups_of(model, groups=[{"match": pattern}])


def test_pattern_hidden_by_an_earlier_one(model):
    with pytest.warns(UserWarning, match=r"groups\[1\].match: earlier groups .* take all"):
        groups_of(model, groups=[{"match": "*"}, {"match": "body.*"}])


def test_solo_learn_groups(model):
    model["classifier"] = nn.Linear(2, 2)
    exempt = {"weight_decay": 0, "adapt": False}
    assert groups_of(model, classifier_lr=3, kwargs={"exclude_bias_n_norm": True}) == {
        "default": (["embed.weight", "body.weight"], {}),
        "default_no_decay": (["norm.weight", "norm.bias", "body.bias", "head.bias"], exempt),
        "classifier": (["classifier.weight"], {"lr": 3, "weight_decay": 0}),
        "classifier_no_decay": (["classifier.bias"], {"lr": 3, **exempt}),
    }
    assert groups_of(model, exclude_bias_n_norm_wd=True)["default_no_decay"][1] == {"weight_decay": 0}
