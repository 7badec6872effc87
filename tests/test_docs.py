"""The Python samples in the README and the docs run, and their links lead somewhere."""

import re
import shutil
import sys

import lightning as L
import pytest
import torch

import lightning_stable_opt
from tests.plugin.harness import loader
from tests.support import ROOT, assert_same

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def samples(page):
    return [] if page == TUTORIAL else blocks(page.read_text("utf-8"), "python")


def tutorial_programs():
    """The first program, and then what each section's changes make of it."""
    text = TUTORIAL.read_text("utf-8")
    (program,) = blocks(text, "python")
    yield program
    for changes in filter(None, (blocks(section, "diff") for section in text.split("\n## "))):
        for change in changes:
            lines = change.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            assert program.count(old) == 1
            program = program.replace(old, new)
        yield program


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
        if "from_pretrained" not in sample:  # which needs the network
            exec(compile(sample, str(page), "exec"), names)
    assert not [each.message for each in recwarn if "Gradient release" in str(each.message)]


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_repeats_the_measured_peaks():
    def figures(page, heading):
        section = page.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n#")[0]
        return set(re.findall(r"\| (\d+\.\d) ", section))

    repeated = figures(ROOT / "README.md", "What it saves")
    assert repeated and repeated <= figures(ROOT / "docs" / "performance.md", "Memory")


@pytest.mark.skipif(sys.platform == "win32", reason="the program imports resource")
def test_the_tutorial_at_a_small_width(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainers = []
    for program in tutorial_programs():
        exec(program.replace("= 1024, ", "= 32, "), names := {})
        trainers.append(names["trainer"])
    plain, exact, inexact, eight_bits = trainers
    assert_same(*(list(each.lightning_module.parameters()) for each in (plain, exact)))
    assert "clipping by norm" in exact.callbacks[0].status.reason
    for trainer in inexact, eight_bits:
        assert trainer.callbacks[0].status.reasons == () and trainer.global_step == plain.global_step
    states = eight_bits.optimizers[0].state.values()
    assert any(state["exp_avg"].dtype is torch.int8 for state in states)
