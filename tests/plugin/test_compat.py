"""If one of these fails, Lightning has changed a private API: mend `plugin/compat.py`."""

import ast
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy

from lightning_stable_opt.plugin import compat
from tests.plugin.harness import Model, fit
from tests.support import ROOT


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows += [(name, step) for name in ("loss", "probe") if name in metrics]

    def log_hyperparams(self, *args, **kwargs):
        pass


def test_the_loops_private_state_means_what_we_take_it_to():
    seen = []

    class Probe(pl.Callback):
        def on_before_backward(self, trainer, module, loss):
            assert compat.attached_trainer(module) is trainer
            seen.append(compat.is_accumulating(trainer))

        def on_train_batch_end(self, trainer, *_):
            if compat.writes_row(trainer):
                compat.log_now(trainer, {"probe": 1.0})
                assert logger.rows[-1] == ("probe", compat.logged_step(trainer))

    logger = Rows()
    assert compat.attached_trainer(Model()) is None
    fit(Model(), callbacks=[Probe()], accumulate_grad_batches=3, logger=logger, log_every_n_steps=2)
    assert seen == 2 * [True, True, False, True, True, False, False], "is_accumulating has changed"
    expected = [(name, step) for step in (1, 3, 5) for name in ("probe", "loss")]
    assert logger.rows == expected, "writes_row, logged_step or log_now has changed"


def test_ddps_communication_options_are_where_we_look():
    assert not compat.customises_ddp(DDPStrategy())
    assert compat.customises_ddp(DDPStrategy(ddp_comm_hook=print))


NAMES_A_LIGHTNING_OBJECT = re.compile(r"trainer|module|model|strategy|loop|plugin|logger|precision")


def defined_by(source):
    """The private names of its functions, classes, variables and attributes of `self`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(ast.unparse(node).removeprefix("self."))
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def defined_in(*folders):
    paths = [path for folder in folders for path in folder.rglob("*.py")]
    return {name for path in paths for name in defined_by(path.read_text("utf-8"))}


@pytest.fixture(scope="module")
def private_uses():
    """Gives a function that lists the private names of Lightning which some source text uses."""
    root = Path(pl.__file__).parent.parent
    # torch's own are left to `torch_private.py`, also where Lightning overrides them.
    lightnings = defined_in(root / "pytorch", root / "fabric") - set(dir(torch.nn.Module()))
    ours = defined_in(ROOT / "lightning_stable_opt")

    def uses(source):
        own, found = defined_by(source), []

        def is_ours(name, owner):
            if owner in ("self", "super()"):
                return name in ours
            return name in own and not NAMES_A_LIGHTNING_OBJECT.search(owner)

        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
                found += [path for path in paths if re.match(r"(pytorch_)?lightning(_fabric)?\b.*\._", path)]
            elif isinstance(node, ast.Attribute):
                if node.attr in lightnings and not is_ours(node.attr, ast.unparse(node.value)):
                    found.append(node.attr)
            elif not isinstance(node, ast.JoinedStr):  # a whole string may go to getattr, vars or a wrapper
                for child in ast.iter_child_nodes(node):
                    name = child.value if isinstance(child, ast.Constant) else None
                    if name in lightnings and not is_ours(name, ast.unparse(node)):
                        found.append(name)
        return found

    return uses


@pytest.mark.parametrize(
    "source",
    [
        "trainer._logger_connector",
        "self._trainer.fit_loop.epoch_loop._batches_that_stepped",
        "loop = trainer.fit_loop; loop._should_accumulate()",
        "getattr(wrapper, '_strategy', None)",
        "vars(each)['_ddp_comm_hook']",
        "NAMES = ('_ddp_comm_state', 'other')",
        "self._trainer = 1\nmodule._trainer",
        "self._trainer = 1\ngetattr(module, '_trainer')",
        "self._current_fx_name",
        "from lightning.pytorch.loops import _FitLoop",
    ],
)
def test_a_private_name_is_found_however_it_is_reached(private_uses, source):
    assert len(private_uses(source)) == 1


def test_no_other_file_reaches_into_lightning(private_uses):
    package = ROOT / "lightning_stable_opt"
    found = {
        str(path.relative_to(package)): private_uses(path.read_text("utf-8"))
        for path in package.rglob("*.py")
    }
    assert found.pop(str(Path("plugin/compat.py")))
    del found["torch_private.py"]  # whose objects are torch's, and may have a name in common with Lightning's
    assert not {name: uses for name, uses in found.items() if uses}
