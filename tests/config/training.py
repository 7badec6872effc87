"""A small module, data and Trainer for the tests of the mixin."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_stable_opt import OptimizerConfigMixin
from tests.support import peek

DATA = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


class Regression:
    """Notes every group's rate at each optimizer step, and whether gradients outlived backward."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Linear(4, 4)
        self.classifier = nn.Linear(4, 4)
        self.rates = {}
        self.kept_gradients = set()

    def training_step(self, batch, _):
        self.rates[self.global_step] = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        loss = (self.classifier(self.backbone(batch).tanh()) - batch).square().mean()
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.kept_gradients.add(peek(self.classifier.weight) is not None)

    def first_rates(self):
        return [rates[0] for rates in self.rates.values()]


class Model(OptimizerConfigMixin, Regression, L.LightningModule):
    def __init__(self, optimizer_config=None):
        super().__init__()
        self.save_hyperparameters()


class Handwritten(Regression, L.LightningModule):
    def __init__(self, configure):
        super().__init__()
        self.configure = configure

    def configure_optimizers(self):
        return self.configure(self)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Stateful:
    """A loader that a checkpoint can put back in the middle of an epoch."""

    def __init__(self):
        self.at, self.given = 0, []

    def __len__(self):
        return 6

    def __iter__(self):
        self.at %= 6
        while self.at < 6:
            self.given.append(self.at)
            self.at += 1
            yield DATA[4 * self.at - 4 : 4 * self.at]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def save_at(step, folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=step, save_top_k=-1)


def fit(model, data=DATA, ckpt_path=None, lightning=L, **options):
    """Six batches an epoch."""
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(**{"accelerator": "cpu", **quiet, **options})
    trainer.fit(model, data if isinstance(data, Stateful) else DataLoader(data, 4), ckpt_path=ckpt_path)
    return trainer


class SaveAfterEpoch(L.Callback):
    def __init__(self, path, epoch=0):
        self.path, self.epoch = path, epoch

    def on_train_epoch_end(self, trainer, _):
        if trainer.current_epoch == self.epoch:
            trainer.save_checkpoint(self.path)


def assert_same_weights(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)
