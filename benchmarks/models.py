"""The models that the Trainer benchmarks train, on random data."""

import logging
import time
import warnings

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from benchmarks.timing import wait_for


class Subject(L.LightningModule):
    def __init__(self, net, make_batch, build_optimizer):
        super().__init__()
        self.net, self.make_batch, self.build_optimizer = net, make_batch, build_optimizer

    def training_step(self, batch):
        start = time.perf_counter()
        inputs, targets = self.make_batch(self.device)  # a copy from the host would wait for a GPU
        loss = nn.functional.cross_entropy(self.net(inputs).flatten(0, -2), targets.flatten())
        self.log("loss", loss, batch_size=1)
        self.forward_seconds = time.perf_counter() - start
        return loss

    def configure_optimizers(self):
        return self.build_optimizer(self.parameters())

    def on_train_end(self):
        # Lightning would now copy weights and state to the host, which takes longer than a GPU's training.
        self.net = None
        self.trainer.optimizers[0].state.clear()


def mlp(width=2048):
    """12 layers, and 50M parameters at the default width. Returns the network and a maker of batches."""
    net = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(12)))
    return net, lambda device: (
        torch.randn(16, width, device=device),
        torch.randint(width, (16,), device=device),
    )


def transformer(tokens, width=512, depth=8, device="cpu"):
    """25M parameters in 99 tensors at the default size, with batches of `tokens` in rows of 64."""
    heads, options = max(8, width // 128), {"dropout": 0.0, "batch_first": True, "norm_first": True}
    with torch.device(device):
        layers = (nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(depth))
        net = nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256))
    return net, lambda device: torch.randint(256, (2, tokens // 64, 64), device=device).unbind()


class Stopwatch(L.Callback):
    """Each step's whole time, and the part of it that falls outside forward and backward."""

    def __init__(self, pause=lambda: None):
        self.pause = pause  # called between steps, and not timed
        self.starts, self.ends, self.inside = [], [], []

    def now(self, module):
        wait_for(module.device)
        return time.perf_counter()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches:
            return
        if self.starts:
            self.ends.append(self.now(module))
        self.pause()
        self.starts.append(self.now(module))

    def on_before_backward(self, trainer, module, loss):
        def note_start(_):
            hook.remove()
            start = self.now(module) - module.forward_seconds
            torch.autograd.Variable._execution_engine.queue_callback(
                lambda: self.inside.append(self.now(module) - start)
            )

        if len(self.inside) < len(self.starts):
            hook = loss.register_hook(note_start)

    def steps(self, skip=2):
        return [end - start for start, end in zip(self.starts, self.ends, strict=False)][skip:]

    def outside(self, skip=2):
        return [whole - inside for whole, inside in zip(self.steps(0), self.inside, strict=False)][skip:]


class Throughput(L.Callback):
    """The mean time of a step after `warm_up` steps. Between its two readings the host may run ahead."""

    def __init__(self, warm_up):
        self.warm_up, self.start, self.seconds = warm_up, None, None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.warm_up * trainer.accumulate_grad_batches:
            wait_for(module.device)
            self.start = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        wait_for(module.device)
        self.seconds = (time.perf_counter() - self.start) / (trainer.global_step - self.warm_up)


def fit(model, steps, callbacks=(), device="cpu", **options):
    """Train quietly."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}
    trainer = L.Trainer(
        max_steps=steps,
        accelerator=device,
        enable_model_summary=False,
        callbacks=list(callbacks),
        plugins=[LightningEnvironment()],  # this machine alone, even inside a SLURM job or beside MPI
        **quiet | options,
    )
    trainer.fit(model, range(steps * trainer.accumulate_grad_batches))
