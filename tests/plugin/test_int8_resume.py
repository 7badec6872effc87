"""8-bit state through YAML, a Trainer and its checkpoints."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_stable_opt import OptimizerConfigMixin
from tests.config.training import SaveAfterEpoch
from tests.plugin.harness import QUIET
from tests.support import assert_same


class Net(OptimizerConfigMixin, L.LightningModule):
    def __init__(self, config):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer_config, self.layer = config, torch.nn.Linear(70, 70)

    def training_step(self, batch):
        x = torch.randn(8, 70, generator=torch.Generator().manual_seed(self.global_step))
        return (self.layer(x) - x).square().mean()


def fit(state_dtype, *callbacks, resume=None, release=True, **options):
    optimizer = {"name": "stableadamw", "lr": 0.01, "state_dtype": state_dtype}
    net = Net({"optimizer": optimizer, "gradient_release": release, "restart_override": True})
    trainer = L.Trainer(**QUIET | {"max_epochs": 2, "devices": 1, "callbacks": list(callbacks)} | options)
    trainer.fit(net, DataLoader(range(3)), ckpt_path=resume)
    return net.layer.weight.detach(), trainer.optimizers[0].state[net.layer.weight]["exp_avg"].dtype


@pytest.mark.parametrize(("before", "after"), [("int8", "int8"), ("float32", "int8"), ("int8", "float32")])
@pytest.mark.filterwarnings("error:state_dtype")
def test_a_fit_resumes_in_either_precision(before, after, tmp_path):
    whole, _ = fit(before, SaveAfterEpoch(tmp_path / "first.ckpt"))
    resumed, dtype = fit(after, resume=tmp_path / "first.ckpt")
    assert dtype is getattr(torch, after)
    assert (resumed - whole).norm() <= 0.02 * (before != after) * (whole - Net({}).layer.weight).norm()


def test_release_with_clipping_by_value_equals_the_ordinary_fit():
    clipping = {"gradient_clip_val": 0.005, "gradient_clip_algorithm": "value"}
    assert_same(fit("int8", **clipping)[0], fit("int8", release=False, **clipping)[0])
