"""The models that the Trainer benchmarks train, on random data."""

import logging
import time
import warnings

import lightning as L
import torch
from torch import nn


class Subject(L.LightningModule):
    def __init__(self, net, make_batch, build_optimizer):
        super().__init__()
        self.net, self.make_batch, self.build_optimizer = net, make_batch, build_optimizer

    def training_step(self, batch):
        inputs, targets = (part.to(self.device) for part in self.make_batch())
        loss = nn.functional.cross_entropy(self.net(inputs).flatten(0, -2), targets.flatten())
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return self.build_optimizer(self.parameters())


def mlp(width=2048):
    """12 layers, and 50M parameters at the default width. Returns the network and a maker of batches."""
    net = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(12)))
    return net, lambda: (torch.randn(16, width), torch.randint(width, (16,)))


def transformer(tokens, width=512):
    """25M parameters in 99 tensors at the default width, with batches of `tokens` in rows of 64."""
    layers = (
        nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        for _ in range(8)
    )
    net = nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256))
    return net, lambda: torch.randint(256, (2, tokens // 64, 64)).unbind()


class Stopwatch(L.Callback):
    """Each step's whole time, and the part of it that falls outside forward and backward."""

    def __init__(self, pause):
        self.pause = pause  # called between steps, and not timed
        self.starts, self.ends, self.inside = [], [], []

    def now(self, module):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches:
            return
        if self.starts:
            self.ends.append(self.now(module))
        self.pause()
        self.starts.append(self.now(module))

    def on_before_backward(self, trainer, module, loss):
        def note_end():
            self.inside.append(self.now(module) - self.starts[-1])

        engine = torch.autograd.Variable._execution_engine
        if len(self.inside) < len(self.starts):
            hook = loss.register_hook(lambda _: (hook.remove(), engine.queue_callback(note_end))[1])

    def steps(self, skip=2):
        return [end - start for start, end in zip(self.starts, self.ends, strict=False)][skip:]

    def outside(self, skip=2):
        return [whole - inside for whole, inside in zip(self.steps(0), self.inside, strict=False)][skip:]


def fit(model, steps, callbacks=(), device="cpu", pause=lambda: None, **options):
    """Train quietly, and return the stopwatch."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    stopwatch = Stopwatch(pause)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}
    trainer = L.Trainer(
        max_steps=steps,
        accelerator=device,
        enable_model_summary=False,
        callbacks=[*callbacks, stopwatch],
        **quiet | options,
    )
    trainer.fit(model, range(steps * trainer.accumulate_grad_batches))
    return stopwatch
