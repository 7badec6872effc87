"""Files, mappings, overrides and interpolation."""

import codecs
import copy
import functools
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

from lightning_stable_opt import ConfigError, load_config
from lightning_stable_opt.config.errors import Origin
from lightning_stable_opt.config.source.yaml_text import read_text

PLAIN = """\
# Größe
optimizer:
  name: stableadamw
  lr: 0.001
  betas: [0.9, 0.98]
  max_lr: null
scheduler:
  name: cosine_with_warmup
  t_warmup: 10
"""


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("0.001", "1e-3"),
        PLAIN.replace("0.001", '"1e-3"'),
        PLAIN.replace("0.001", "1.E-3"),
        PLAIN.replace("null", "None"),
        PLAIN.replace("[0.9, 0.98]", "(0.9, 0.98)"),
        PLAIN.replace("[0.9, 0.98]", "!!python/tuple [0.9, '0.98']"),
        PLAIN.replace("stableadamw", "Stable-AdamW").replace("cosine_with_warmup", "CosineWithWarmup"),
        PLAIN.replace(": 10", ": 010"),
        PLAIN.replace(": 10", ": 1_0BA"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", " \t\n\t\n"),
        f"---\n{PLAIN}---\n",
        "base: &base {name: lars, lr: 0.001}\n" + PLAIN.replace("  lr: 0.001", "  <<: *base"),
        PLAIN + "a: ${nowhere}\nb: ???\nc: echo ${#x\nd: !ref <x>\ne: 2024-13-45\n~: {1: 2}\nf: 10\u00a0km\n",
        PLAIN + "grad_norm: 1.0\noptimize: true\noptimizer_d: {lr: 1}\nwd_scheduler: {a: 1}\nschedule: [1]\n",
        PLAIN + "a: &x 1\nb: &x [*x]\nc: {{ template }}\nd: {<<: {e: 1}, <<: {e: 2}}\n",
        PLAIN + "a: |\n  text\n# less indented\n  more\nb: >\n    # more indented\n  text\n",
        codecs.BOM_UTF8 + PLAIN.encode(),
        *(PLAIN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
    ],
    ids=lambda _: "",
)
def test_other_spellings_mean_the_same(load, content):
    config = load(content)
    assert config.optimizer.arguments == {"lr": 0.001, "betas": (0.9, 0.98), "max_lr": None}
    assert config == load(PLAIN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "run.yaml: .* it is empty"),
        ("# only a comment\n", "it is empty"),
        ("- a\n", "expected sections"),
        (PLAIN.replace("  lr", "\tlr"), "line 4: there is a tab"),
        (PLAIN.replace("  lr", "\u00a0\u00a0lr"), "line 4: there is a no-break space"),
        (PLAIN.replace("lr: 0", "lr:\u00a00"), "line 4: there is a no-break space"),
        (PLAIN.replace("0.001", "0.001\u00a0# peak"), "line 4: optimizer.lr: there is a no-break space"),
        (PLAIN.replace("  max", "\u00a0\u00a0max").encode("cp1252"), "line 6: .* bytes that are not UTF-8"),
        (f"```yaml\n{PLAIN}```\n", "line 1: this is a Markdown code fence"),
        (PLAIN + "  t_warmup: 5\n", "line 10: duplicate key 't_warmup'; it is also on line 9"),
        (PLAIN + "---\n" + PLAIN, "line 10: a second YAML document"),
        (PLAIN.replace("0.98]", "0.98"), "not valid YAML"),
        (PLAIN + "x: \x07\n", "line 10: not valid YAML"),
        (PLAIN.replace("max_lr: null", "groups:\n  - match: *.bias"), "Quote a pattern"),
        (PLAIN + "a: &a [*a]\n", "no complete anchor"),
        (PLAIN.replace("scheduler", "schedular"), "line 7: schedular: unknown key. Did you mean 'scheduler'"),
        (PLAIN.replace("optimizer", "Optimiser"), "Did you mean 'optimizer'"),
        (PLAIN + "gradient-release: true\n", "Did you mean 'gradient_release'"),
        (PLAIN + "grad_norm: false\n", "Did you mean 'grad_norms'"),
        (PLAIN + "gradient_norms: {per_layer: true}\n", "line 10: .*Did you mean 'grad_norms'"),
        ("optimizer:\n  name: lars\n  lr:1e-3\n", "line 3: .*space after the colon in 'lr:1e-3'"),
        (PLAIN + "max_duraton: 5ba\n", "Did you mean 'max_duration'"),
        (PLAIN.replace("0.001", "???"), r"optimizer.lr: it is still \?\?\?"),
        (PLAIN.replace("0.001", "${peak}"), "line 4: optimizer.lr: cannot resolve .*'peak' not found"),
        (PLAIN.replace("0.001", "${peak"), "line 4: optimizer.lr: cannot resolve"),
        (PLAIN.replace("0.001", "${a}") + "a: ${optimizer.lr}\n", "Recursive interpolation"),
        (PLAIN.replace("0.001", "${oc.select:optimizer.lr}" * 2), "optimizer.lr: cannot resolve"),
    ],
    ids=lambda _: "",
)
def test_bad_files_are_named_with_their_place(load, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(content)
    assert "run.yaml" in str(caught.value)


@pytest.mark.parametrize(
    ("section", "stray"),
    [
        ("optimizer: {name: lars}", "weight_decay: 0.1"),
        ("optimizer: {name: lars}", "filter_bias_norm_wd: true"),
        ("optimizer: {class_path: SGD, init_args: {lr: 1}}", "momentum: 0.9"),
        ("optimizer: {name: lars}\nscheduler: {name: cosine_with_warmup}", "alpha_f: 0.1"),
        ("optimizer: {name: lars}\nlr_scheduler: {name: StepLR, step_size: 1}", "interval: step"),
        ("optimizer: {name: lars}\ngradient_release:", "two_pass: true"),
        ("optimizer: {name: lars}\ngrad_norms: true", "per_layer: true"),
    ],
)
def test_a_key_that_lost_its_indentation_is_pointed_out(load, section, stray):
    with pytest.warns(UserWarning, match=rf"run.yaml, line \d: {stray.split(':')[0]}: .* indent it"):
        load(f"{section}\n{stray}\n")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "text",
    [
        "optimizer:\n  name: lars\n  lr: ${lr}\nlr: 2\n",
        "optimizer: {name: lars, lr: 2}\nseed: 1\neps: 0.1\n",
        "optimizer: {name: lars, lr: 2}\ngradient_release: true\n",
    ],
)
def test_a_top_level_key_that_is_in_its_place_is_not(load, text):
    assert load(text).optimizer.arguments["lr"] == 2


@pytest.mark.parametrize("header", ["|", "|-", "|+", ">", "|2", "| # comment"])
@pytest.mark.parametrize(
    "body",
    [
        "  a\n  # b\n  c\n",
        "  # only\n",
        "  #!first\n    deeper\n  last\n",
        "  a \t\n     \n\n  \u00a0b\u00a0\n  ```\n",
    ],
)
@pytest.mark.parametrize("after", ["", "# comment\nother: 1\n"])
def test_a_block_scalar_is_read_as_written(header, body, after):
    text = f"note: {header}\n{body}{after}"
    assert read_text(text, Origin("")) == yaml.safe_load(text)


def test_a_block_scalar_keeps_its_text_in_a_file_with_padded_lines(load):
    content = (
        PLAIN.replace("\n", " \t\n\u00a0\n\t# comment\n") + "grad_norms:\n  prefix: |\n    a\n    # b\n\t\n"
    )
    assert load(content.encode()).grad_norms.arguments == {"prefix": "a\n# b"}


def test_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "lars.yaml").touch()
    with pytest.raises(ConfigError, match=r"lars\.yml: no such file. Did you mean 'lars.yaml'"):
        load_config(tmp_path / "lars.yml")


@pytest.mark.parametrize(
    "source", [None, 3, ["a"], ".", PLAIN, "a\0b", {"optimizer": object()}], ids=lambda _: ""
)
def test_other_sources_are_refused(source):
    with pytest.raises(ConfigError):
        load_config(source)


def _levels(line, count):
    return "".join(line.format(this=f"a{n + 1}", last=f"a{n}") for n in range(count))


@pytest.mark.parametrize(
    ("rest", "limit"),
    [
        ("#" * 2_000_000, "1,048,576 bytes"),
        ("a9: " + "[" * 40 + "]" * 40, "32 levels"),
        ("a9: " + "[" * 100_000, "32 levels|maximum nesting depth"),
        ("a9: [" + "1," * 400_000 + "]", "20,000 keys"),
        ("a0: &a0 x\n" + _levels("{this}: &{this} [" + "*{last}," * 9 + "]\n", 9), "20,000 keys"),
        ("a0: &a0 x\n" + _levels("{this}: &{this} [*{last}]\n", 100), "32 levels"),
        ("a0: x\n" + _levels("{this}: " + "${{{last}}}" * 9 + "\n", 9), "200,000 characters"),
        ("a0: x\n" + _levels("{this}: " + "${{oc.select:{last}}}" * 9 + "\n", 9), "200,000 characters"),
        ("a0: x\n" + _levels("{this}: [" + "'${{{last}}}'," * 9 + "]\n", 9), "200,000 characters"),
        ("a0: " + "x" * 90_000 + "\na9: ${a0}${a0}\n", "200,000 characters"),
        ("a9: " + "${" * 50_000, "past the limit"),
        (
            "a9: ${a50}\nb: 1\n" + "".join(f"a{n}: ${{a{n + 1}}}\n" for n in range(50, 99)),
            "16 interpolations",
        ),
        ("a9: ['${a9}']\n", "limit"),
        ("a9: ${a:" + "1," * 50_000 + "}", "1,000 characters"),
        ("a0: &a0 {" + _levels("{this}: 1,", 5_000) + "}\na9: {<<: [" + "*a0," * 5_000 + "]}", "20,000 keys"),
    ],
    ids=lambda _: "",
)
def test_limits_refuse_quickly(load, rest, limit):
    start = time.process_time()
    with pytest.raises(ConfigError, match=limit):
        load(("optimizer:\n  name: lars\n  lr: ${a9}\n" + rest).encode())
    assert time.process_time() - start < 2


def test_mapping_that_contains_itself():
    source = {"optimizer": {"name": "lars"}}
    source["self"] = source
    with pytest.raises(ConfigError, match="32 levels"):
        load_config(source)


def test_interpolations_see_the_whole_file_and_the_overrides(load, monkeypatch):
    monkeypatch.setenv("DECAY", "1e-2")
    content = """
        size: big
        rates: {small: 1, big: 2, unused: "${nowhere}"}
        warm: 3
        shared: {name: lars, lr: "${rates.${size}}", eps: "${.lr}", weight_decay: "${oc.env:DECAY}"}
        optimizer: ${shared}
        scheduler: {name: constant_with_warmup, t_warmup: "${warm}ep"}
    """
    config = load(content, "rates.big=5", "optimizer.momentum=0.5")
    assert config.optimizer.arguments == {"lr": 5, "eps": 5, "weight_decay": 0.01, "momentum": 0.5}
    assert str(config.scheduler.t_warmup) == "3ep"


def test_dictconfig_node_interpolates_from_its_parent_and_is_not_changed():
    whole = OmegaConf.create(
        {"lr": 2, "other": "???", "runs": [{"optimizer": {"name": "lars", "lr": "${lr}"}}]}
    )
    OmegaConf.set_struct(whole, True)
    OmegaConf.set_readonly(whole, True)
    before = OmegaConf.to_container(whole)
    node = whole.runs[0]
    for source in (node, copy.deepcopy(node), {"optimizer": node.optimizer}):
        assert load_config(source, ["optimizer.momentum=0"]).optimizer.arguments == {"lr": 2, "momentum": 0}
    assert OmegaConf.to_container(whole) == before


def test_python_values_become_plain():
    optimizer = {"name": "lars", "lr": np.float64(2), "state_dtype": torch.float32}
    config = load_config({"optimizer": optimizer, "model": torch.nn.ReLU(), "root": Path()})
    assert config.resolved == {"optimizer": {"name": "lars", "lr": 2.0, "state_dtype": "float32"}}
    assert type(config.resolved["optimizer"]["lr"]) is float
    assert pickle.loads(pickle.dumps(config)) == config == load_config(config.resolved)


def test_partial_as_hydra_instantiates_it():
    config = load_config({"optimizer": functools.partial(torch.optim.Adam, lr=0.5)})
    assert (config.optimizer.target, config.optimizer.arguments) == (torch.optim.Adam, {"lr": 0.5})


def test_overrides(load):
    config = load(PLAIN, "optimizer.betas[1]=0.5", "scheduler=null", "+grad_norms.per_layer=2")
    assert config.optimizer.arguments["betas"] == (0.9, 0.5)
    assert config.scheduler is None
    assert config.grad_norms.arguments == {"per_layer": 2}
    assert load_config(config, ["optimizer.lr=1"]).optimizer.arguments["lr"] == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr", "not of the form"),
        ("lr=1", "names no top-level key"),
        ("optimiser.lr=1", "Did you mean 'optimizer'"),
        ("optimizer.lr=-1", "override: optimizer.lr: lr must be at least 0"),
        ("optimizer.betas.2=0", "list of 2"),
        ("optimizer.betas=[1,", "not valid YAML"),
    ],
)
def test_bad_overrides(load, override, message):
    with pytest.raises(ConfigError, match=message):
        load(PLAIN, override)
