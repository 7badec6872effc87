"""The Python samples in the README and the docs run, and their links lead somewhere."""

import re
import shutil

import lightning as L
import pytest
import torch

import lightning_stable_opt
from tests.plugin.harness import loader
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


class MyModule(L.LightningModule):
    """What the docs take the reader to have already."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return lightning_stable_opt.StableAdamW(self.parameters(), lr=1e-3)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_samples_run_and_release_where_they_say_so(page, tmp_path, monkeypatch, recwarn):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    names = {"L": L, "torch": torch, "MyModule": MyModule, "model": MyModule(), "loader": loader()}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), names)
    assert not [each.message for each in recwarn if "Gradient release" in str(each.message)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
