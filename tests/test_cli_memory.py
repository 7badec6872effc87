"""`check --parameters` against the bytes that real fits hold."""

import re

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, OptimizerConfigMixin, load_config
from lightning_stable_opt.cli import main
from tests.plugin.harness import QUIET
from tests.support import ROOT, peek

FILE = str(ROOT / "configs" / "stableadamw.yaml")


def table_in(text):
    """Each row's bytes without and with release."""
    rows = re.findall(r"^  (\w+) +([\d.]+) MiB +([\d.]+) MiB$", text.replace(",", ""), re.MULTILINE)
    return {name: (float(a) * 2**20, float(b) * 2**20) for name, a, b in rows}


class Net(OptimizerConfigMixin, L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.optimizer_config = config
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(6)))

    def training_step(self, batch):
        return self.layers(torch.ones(2, 256, dtype=self.layers[0].weight.dtype)).float().square().mean()

    def on_train_batch_end(self, *_):
        self.held = sum(param.nbytes for param in self.parameters() if peek(param) is not None)


@pytest.mark.parametrize(
    ("file", "precision", "overrides"),
    [
        ("stableadamw.yaml", "32-true", []),
        ("stableadamw.yaml", "bf16-mixed", ["optimizer.state_dtype=int8"]),
        ("stableadamw.yaml", "bf16-true", ["optimizer.state_dtype=int8"]),
        ("lars.yaml", "bf16-true", ["optimizer.state_dtype=int8", "optimizer.kahan_sum=false"]),
        ("stableadamw.yaml", "32-true", ["optimizer.name=adamax"]),
    ],
)
def test_the_table_is_what_a_fit_holds(file, precision, overrides, capsys):
    path = str(ROOT / "configs" / file)
    sizes = ["--parameters", str(6 * 256**2), "--largest", str(256**2), "--precision", precision]
    assert main(["check", path, *overrides, *sizes]) == 0
    printed = table_in(out := capsys.readouterr().out)
    assert "Activations are not counted" in out
    for column, release in enumerate((False, True)):
        net = Net(load_config(path, [*overrides, f"gradient_release={release}"]))
        trainer = L.Trainer(**QUIET | {"max_steps": 2, "devices": 1, "precision": precision})
        trainer.fit(net, DataLoader(range(2)))
        state = [value for own in trainer.optimizers[0].state.values() for value in own.values()]
        peaks = [c.status.peak_gradient_bytes for c in trainer.callbacks if isinstance(c, GradientRelease)]
        measured = {
            "weights": sum(param.nbytes for param in net.parameters()),
            "state": sum(value.nbytes for value in state if torch.is_tensor(value)),
            "gradients": max([net.held, *peaks]),
        }
        measured["total"] = sum(measured.values())
        assert {name: row[column] for name, row in printed.items()} == pytest.approx(measured, rel=0.01)


def test_compressed_gradients_are_what_a_fit_holds(capsys):
    sizes = ["--parameters", str(6 * 256**2), "--largest", str(256**2)]
    always = "gradient_release={exact: false, compress: true}"
    assert main(["check", FILE, always, *sizes]) == 0
    printed = table_in(capsys.readouterr().out)["gradients"][1]
    trainer = L.Trainer(**QUIET | {"max_steps": 2, "devices": 1})
    trainer.fit(Net(load_config(FILE, [always])), DataLoader(range(2)))
    (release,) = (each for each in trainer.callbacks if isinstance(each, GradientRelease))
    assert printed == pytest.approx(release.status.peak_gradient_bytes, rel=0.01)
    assert main(["check", FILE, "gradient_release={exact: false}", *sizes]) == 0
    assert "in 8 bits, which adds 0.386 MiB" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("strategy", "largest", "totals"), [("ddp", "131M", (140e9, 85.6e9)), ("fsdp2", "202M", (14e9, 10.6e9))]
)
def test_several_devices_as_the_manual_calculates_them(strategy, largest, totals, capsys):
    options = ["--parameters", "7B", "--devices", "8", "--strategy", strategy, "--largest", largest]
    assert main(["check", FILE, *options]) == 0
    assert table_in(capsys.readouterr().out)["total"] == pytest.approx(totals, rel=0.001)


@pytest.mark.parametrize("count", ["1.5B", "1500m", "1.5e9", "1,500,000,000", "1_500_000_000"])
def test_ways_to_write_a_count(count, capsys):
    assert main(["check", FILE, "--parameters", count]) == 0
    assert "for 1,500,000,000 parameters" in (out := capsys.readouterr().out)
    assert "assumed to have 75,000,000 elements" in " ".join(out.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[(["--parameters", count], "expected a count") for count in ("0", "7X", "1,5B", "nan", "1e99", "")],
        (["--devices", "8"], "--devices needs --parameters"),
        (["--parameters", "1M", "--largest", "2M"], "cannot be more"),
        (["--parameters", "1M", "--precision", "fp8"], "invalid choice"),
    ],
)
def test_bad_options(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", FILE, *options])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("release", "asks"), [("true", True), ("{exact: false}", False), ("{two_pass: true}", False)]
)
def test_it_asks_for_no_setting_that_the_file_has_or_cannot_take(release, asks, capsys):
    assert main(["check", FILE, f"gradient_release={release}", "--parameters", "1M"]) == 0
    assert ("needs exact: false" in " ".join(capsys.readouterr().out.split())) == asks


def test_a_group_with_other_state_is_named(tmp_path, capsys):
    text = "optimizer: {name: stableadamw, lr: 0.1, groups: [{match: 'body.*', state_dtype: int8}]}"
    (path := tmp_path / "run.yaml").write_text(text)
    assert main(["check", str(path), "--parameters", "1M"]) == 0
    assert "takes 8 bytes a parameter. In group body it takes 2.03" in " ".join(
        capsys.readouterr().out.split()
    )
