"""A run that saves and resumes, and a count of the bytes that its tensors take on one device."""

import weakref

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_stable_opt import OptimizerConfigMixin
from tests.plugin.harness import QUIET
from tests.stand_in import device

WIDTH, DEPTH = 128, 24
ELEMENTS = DEPTH * WIDTH**2
SCALES = 2 * 2 / 128  # bytes for each parameter: a 16-bit scale for each moment and block


def section(**options):
    return {"optimizer": {"name": "stableadamw", "lr": 0.01, "backend": "torch", **options}}


ADAMW = {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.01}}
# The file that saves, the file that resumes, the precision, and the bytes of a parameter with its state.
CASES = {
    "float32": (section(), None, "32-true", 12),
    "bfloat16 with Kahan": (section(), None, "bf16-true", 8),
    "8 bits": (section(state_dtype="int8"), None, "32-true", 6 + SCALES),
    "bfloat16 and 8 bits": (section(state_dtype="int8"), None, "bf16-true", 5 + SCALES),
    "to 8 bits": (section(), section(state_dtype="int8"), "32-true", 6 + SCALES),
    "without Kahan from now on": (section(), section(kahan_sum=False), "bf16-true", 6),
    "torch's AdamW": (ADAMW, None, "32-true", 12),
    "two optimizers": (
        {"optimizers": {"a": {"match": "*0.*", **ADAMW}, "b": section()}},
        None,
        "32-true",
        12,
    ),
}


class LiveBytes(TorchDispatchMode):
    """Counts the storages on a type of device that operators have returned, until each is freed."""

    def __init__(self, device_type):
        super().__init__()
        self.device_type, self.sizes, self.peak = device_type, {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if tensor.device.type == self.device_type and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result

    def take_peak(self):
        """In bytes for each parameter."""
        peak, self.peak = self.peak, sum(self.sizes.values())
        return peak / ELEMENTS


class Stack(OptimizerConfigMixin, pl.LightningModule):
    def __init__(self, config, release=True):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))
        self.optimizer_config = config | {"gradient_release": release, "grad_norms": False}

    def training_step(self, batch):
        return sum((param.float() - 1).square().sum() for param in self.parameters())


def fit(module, epochs, path=None, **options):
    trainer = pl.Trainer(**device.placed(QUIET | {"max_epochs": epochs} | options))
    trainer.fit(module, range(1), ckpt_path=path)
    return trainer


def peaks(case, path, release=True):
    """Those of a resumed run: until it starts to train, and while it saves."""
    before, after, precision, _ = CASES[case]
    fit(Stack(before), 1, precision=precision).save_checkpoint(path)

    class Probe(pl.Callback):
        def on_train_start(self, trainer, module):
            resuming = live.take_peak()
            trainer.save_checkpoint(path)
            raise InterruptedError(resuming, live.take_peak())

    with LiveBytes(device.device().type) as live, pytest.raises(InterruptedError) as stop:
        module = Stack(after | {"restart_override": True} if after else before, release)
        fit(module, 2, path, precision=precision, callbacks=[Probe()])
    return stop.value.args
