import os
import subprocess
import sys

import pytest

from lightning_stable_opt.cli import main

OURS = """
optimizer: {name: lars, lr: 2, groups: [{match: "tête.*", lr_scale: 0.5}]}
scheduler: {name: linear_decay_with_warmup, t_warmup: 2ep}
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(OURS, encoding="utf-8")
    return str(path)


def words(text):
    return " ".join(text.split())


def test_prints_settings_and_rates(file, capsys):
    assert main(["check", file, "--steps", "100", "optimizer.lr=4", "--steps-per-epoch", "10"]) == 0
    out = words(capsys.readouterr().out)
    assert "optimizer: LARS lr: 4.0 momentum: 0.9" in out
    assert "step 20 4 (default) 2 (tête) step 60 2 (default) 1 (tête) step 100 0 (default)" in out
    assert "assuming" not in out


def test_lists_the_keys_that_are_not_ours(tmp_path, capsys):
    (path := tmp_path / "run.yaml").write_text(OURS + "release: true\nseed: 1\n", encoding="utf-8")
    assert main(["check", str(path)]) == 0
    assert "refers to them: release, seed\n" in capsys.readouterr().out


def test_prints_every_entry(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(
        "optimizers:\n"
        "  probe: {match: 'head.*', ndim: 2, optimizer: {name: sgd, lr: 3}, scheduler: null}\n"
        "  rest: {optimizer: {name: adamw, lr: 2, layer_decay: 0.5}}\n"
        "scheduler: {name: linear_decay_with_warmup, t_max: 10}\n"
        "skip_spikes: true"
    )
    assert main(["check", str(tmp_path / "run.yaml")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for part in ("entry probe: head.*, with ndim 2", "entry rest: the rest", "layer_decay: 0.5"):
        assert part in printed
    assert "rate of probe: every step 3 learning rate of rest: step 0 2 step 5 1 step 10 0" in printed
    assert "skip_spikes: true" in printed


def test_shows_no_step_past_the_end(file, capsys):
    assert main(["check", file, "--steps", "150"]) == 0
    assert "step 150" in (out := capsys.readouterr().out) and "step 200" not in out


def test_says_what_it_assumes(file, capsys):
    assert main(["check", file]) == 0
    assert "assuming --steps 10000 and --steps-per-epoch 100" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["scheduler=null"], "every step 2 (default)"),
        (["scheduler={name: StepLR, step_size: 50}"], "epoch 49 2 (default) 1 (tête) epoch 74 0.2 (default)"),
        (["scheduler={name: ReduceLROnPlateau, monitor: val}"], "then it depends on val"),
        (["optimizer={class_path: SGD}", "gradient_release=true"], "optimizer: SGD"),
    ],
)
def test_other_kinds(file, capsys, overrides, expected):
    assert main(["check", file, *overrides]) == 0
    assert expected in words(capsys.readouterr().out)


def test_warnings_are_plain_lines(file, capsys):
    assert main(["check", file, "max_duration=500ba", "--steps", "600"]) == 0
    assert capsys.readouterr().err.startswith("warning: ")


def test_error_is_one_line_with_a_status(file, capsys):
    assert main(["check", file, "optimizer.lr=-1"]) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith(f"error: {file}, override: optimizer.lr: ") and err.count("\n") == 1


def test_callback_arguments_are_checked(file, capsys):
    assert main(["check", file, "gradient_release.harmless_hooks=[on_after_backwards]"]) == 1
    assert "harmless_hooks takes" in capsys.readouterr().err


def test_as_a_module_in_an_ascii_locale(file):
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "lightning_stable_opt", "check", file]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "group t\\xeate" in result.stdout
