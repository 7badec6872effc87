"""If one of these fails, Lightning has changed a private API: mend `plugin/compat.py`."""

import re

import lightning.pytorch as pl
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


def test_no_other_file_reaches_into_lightning():
    private = re.compile(r"\b(trainer|strategy|fit_loop|precision_plugin|pl_module|lightning_module)\._[a-z]")
    for path in (ROOT / "lightning_stable_opt").rglob("*.py"):
        assert path.name == "compat.py" or not private.search(path.read_text("utf-8")), path
