import re

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn

from lightning_stable_opt import ConfigError, load_config
from lightning_stable_opt.config.build import build_groups
from tests.config.training import Model, fit


def block():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))


def stack(size):
    return nn.ModuleList(block() for _ in range(size))


def rates(model, **keys):
    config = load_config({"optimizer": {"name": "adamw", "lr": 1, "layer_decay": 0.5, **keys}})
    groups = build_groups(config.optimizer, model)
    assert len({group["name"] for group in groups}) == len(groups)
    by_parameter = {param: group["lr"] for group in groups for param in group["params"]}
    return {name: by_parameter[param] for name, param in model.named_parameters() if param.requires_grad}


def test_before_in_and_after_the_stack(caplog):
    parts = {"embed": nn.Embedding(2, 2), "blocks": stack(2), "position": nn.Embedding(2, 2), "head": block()}
    model = nn.ModuleDict({**parts, "out": nn.Linear(2, 2), "teacher": stack(3).requires_grad_(False)})
    model.out.weight = model.embed.weight
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    found = rates(model, filter_bias_norm_wd=True, groups=[{"match": "blocks.0.2.*", "lr_scale": 3}])
    expected = {
        "embed.weight": 0.125,
        "position.weight": 0.125,
        "blocks.0.0.bias": 0.25,
        "blocks.0.2.weight": 0.75,
        "blocks.1._orig_mod.0.weight": 0.5,
        "head.0.weight": 1,
        "out.bias": 1,
    }
    assert {name: found[name] for name in expected} == expected
    assert "2 blocks in blocks. Before them: embed, position." in caplog.text


def test_a_sequential_with_its_own_ends():
    found = rates(nn.Sequential(nn.Conv1d(2, 2, 1), block(), block(), nn.Linear(2, 2)))
    assert [found[name] for name in ("0.bias", "1.0.bias", "2.0.bias", "3.bias")] == [0.125, 0.25, 0.5, 1]


def test_several_stacks_are_listed_and_can_be_named():
    model = nn.ModuleDict({"encoder": stack(2), "bridge": nn.Linear(2, 2), "decoder": stack(3)})
    with pytest.raises(ConfigError, match=r"encoder \(2 blocks\), decoder \(3 blocks\)\. Set layer_stack"):
        rates(model)
    names = "encoder.0.0.bias", "bridge.bias", "decoder.2.0.bias"
    assert list(map(rates(model, layer_stack="encoder").get, names)) == [0.25, 1, 1]
    assert list(map(rates(model, layer_stack={"a": "*coder"}).get, names)) == [0.5**5, 0.5**4, 0.5]
    with pytest.raises(ConfigError, match="Did you mean 'encoder'"):
        rates(model, layer_stack="encodr")
    with pytest.raises(ConfigError, match="no ModuleList or Sequential"):
        rates(nn.Linear(2, 2))
    with pytest.raises(ConfigError, match="above 0 and up to 1"):
        rates(model, layer_decay=75)


def test_a_star_crosses_dots_and_the_log_counts_what_it_leaves_out(caplog):
    heads = {f"head{i}": nn.Linear(2, 2) for i in range(10)}
    inner = nn.ModuleList(nn.ModuleDict({"layers": stack(3)}) for _ in range(2))
    model = nn.ModuleDict({"net": nn.ModuleDict({"layers": inner}), **heads})
    assert rates(model, layer_stack="*layers") == rates(model, layer_stack="net.layers")
    assert "2 blocks in net.layers." in caplog.text and "head7 and 2 more." in caplog.text


def test_towers_side_by_side_as_the_error_shows_them():
    def tower(size):
        return nn.ModuleDict({"patch": nn.Linear(2, 2), "layers": stack(size), "norm": nn.LayerNorm(2)})

    model = nn.ModuleDict({"text_model": tower(2), "image_model": tower(3), "projection": nn.Linear(2, 2)})
    model.scale = nn.Parameter(torch.ones(()))
    with pytest.raises(ConfigError, match="if each feeds the next") as caught:
        rates(model)
    found = rates(model, layer_stack=yaml.safe_load(re.search("{tower.*}", str(caught.value))[0]))
    for name in ("text_model", "image_model"):
        alone = rates(model[name])
        assert {key: found[f"{name}.{key}"] for key in alone} == alone
    assert found["scale"] == found["projection.bias"] == 1
    with pytest.raises(ConfigError, match="layer_stack: expected"):
        rates(model, layer_stack={"text": [], "image": "image_model.layers"})


@pytest.mark.parametrize("both", [["a_tower", "b_tower"], "*_tower"])
def test_a_chain_that_may_mean_towers_is_pointed_out_and_both_remedies_work(both, recwarn):
    model = nn.ModuleDict({"a_tower": stack(2), "b_tower": stack(3)})
    with pytest.raises(ConfigError) as caught:
        rates(model)
    chained = rates(model, layer_stack=both)
    message = str(recwarn.pop().message)
    assert [chained["a_tower.1.0.bias"], chained["b_tower.2.0.bias"]] == [0.0625, 0.5]
    assert "chains a_tower, then b_tower, so the earlier ones get lower rates." in message
    forms = re.findall("{.*?}", message)
    assert forms == re.findall("{.*?}", str(caught.value))
    chain, towers = (rates(model, layer_stack=yaml.safe_load(form)) for form in forms)
    assert chain == chained and towers["a_tower.1.0.bias"] == towers["b_tower.2.0.bias"] == 0.5
    assert not recwarn.list


def test_stating_a_chain_is_no_change_for_a_resume():
    listed, stated = (
        load_config({"optimizer": {"name": "adamw", "layer_decay": 0.5, "layer_stack": value}})
        for value in (["a", "b"], {"chain": ["a", "b"]})
    )
    assert listed == stated


def stage(size):
    return nn.ModuleDict({"down": nn.Linear(2, 1), "blocks": stack(size)})


def test_stages_are_pointed_out_and_both_remedies_work(recwarn):
    model = nn.ModuleDict({"stages": nn.ModuleList([stage(1), stage(3)])})
    by_stage = rates(model)
    inner, outer = re.findall(r"layer_stack: (.*?['}])\.(?: |$)", str(recwarn.pop().message))
    assert inner == "{chain: ['stages.*.blocks']}"
    assert rates(model, layer_stack=yaml.safe_load(outer)) == by_stage
    by_block = rates(model, layer_stack=yaml.safe_load(inner))
    assert [by_block[f"stages.{name}.0.bias"] for name in ("0.blocks.0", "1.blocks.2")] == [0.5**4, 0.5]
    assert not recwarn.list


def test_the_remedy_for_stages_that_no_one_pattern_finds_is_quiet(recwarn):
    model = nn.Sequential(*(nn.Sequential(block(), block()) for _ in range(2)))
    rates(model)
    advice = re.search("{.*}", str(recwarn.pop().message))[0]
    assert set(rates(model, layer_stack=yaml.safe_load(advice)).values()) == {0.5, 0.25, 0.125, 0.0625}
    assert not recwarn.list


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("key", "width"), [("experts", 1), ("heads", 50)])
def test_what_runs_side_by_side_in_a_block_is_no_stage(key, width):
    blocks = (nn.ModuleDict({key: stack(3), "mlp": nn.Linear(2, width)}) for _ in range(2))
    assert set(rates(nn.ModuleList(blocks)).values()) == {0.25, 0.5}


@pytest.mark.parametrize(
    ("frozen", "unfreezes", "warns"),
    [("", True, True), ("backbone", False, True), ("backbone.0", False, False)],
)
def test_a_backbone_that_is_added_later_is_pointed_out(frozen, unfreezes, warns, recwarn):
    model = Model({"optimizer": {"name": "adamw", "layer_decay": 0.5}})
    model.backbone = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if frozen:
        model.get_submodule(frozen).requires_grad_(False)
    fit(model, max_steps=1, callbacks=[BackboneFinetuning(1)] * unfreezes)
    assert sum("added later: backbone.0.weight" in str(each.message) for each in recwarn) == warns
