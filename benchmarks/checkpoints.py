"""Peak resident memory, in MiB, of a run that saves a checkpoint and of one that resumes from it.

The model is the 12-layer MLP of `memory.py`: 192 MiB in float32. Each run has a process of its own, and
its figures are above that process's size after a tiny model has gone the same way. CPU and Linux only.
The pages of a mapped file count as resident, although the system can drop them whenever it needs the room.
So resuming is also given without them, from a sample each millisecond.
"""

import argparse
import ctypes
import gc
import logging
import os
import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from threading import Event, Thread

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO

from benchmarks import models
from benchmarks.memory import resident
from benchmarks.timing import describe_machine
from lightning_stable_opt import GradientRelease, OptimizerConfigMixin, StableAdamW


class DirectIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        torch.save(checkpoint, f"{path}.part")
        os.replace(f"{path}.part", path)

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return torch.load(path, "cpu", weights_only=weights_only, mmap=True)


class Configured(OptimizerConfigMixin, models.Subject):
    def __init__(self, net, make_batch, config):
        super().__init__(net, make_batch, None)
        self.optimizer_config = config


def section(**options):
    return {"name": "stableadamw", "lr": 1e-4, **options}


def by_hand(build, callback=None, **options):
    return lambda net, resumes: (models.Subject(*net, build), [callback()] if callback else [], options)


def by_file(config, on_resume=None):
    def make(net, resumes):
        return (
            Configured(*net, {"gradient_release": True} | (on_resume if resumes and on_resume else config)),
            [],
            {},
        )

    return make


ADAMW = partial(torch.optim.AdamW, fused=True)
SEVERAL = {"first": {"match": "net.[0-5].*", "optimizer": section()}, "rest": {"optimizer": section()}}
VARIANTS = {
    "torch's fused AdamW": by_hand(ADAMW),
    "the same with release": by_hand(ADAMW, GradientRelease),
    "StableAdamW": by_hand(StableAdamW),
    "StableAdamW with release": by_hand(StableAdamW, GradientRelease),
    "the same in bf16-true": by_hand(StableAdamW, GradientRelease, precision="bf16-true"),
    "the same with 8-bit state": by_hand(partial(StableAdamW, state_dtype=torch.int8), GradientRelease),
    "the mixin": by_file({"optimizer": section()}),
    "the mixin, two optimizers": by_file({"optimizers": SEVERAL}),
    "the mixin, resumed in 8 bits": by_file(
        {"optimizer": section()}, {"optimizer": section(state_dtype="int8"), "restart_override": True}
    ),
}


class Peaks(L.Callback):
    """The peak until training starts, that of its steps, and that of saving to `path` after them."""

    def __init__(self, path):
        self.path, self.peaks = path, []
        gc.collect()
        self.before = resident("VmRSS")
        self.note()
        self.started, self.unmapped = Event(), [resident("RssAnon")]
        Thread(target=self.sample, daemon=True).start()

    def sample(self):
        while not self.started.wait(0.001):
            self.unmapped.append(resident("RssAnon"))

    def note(self):
        self.peaks.append(round((resident("VmHWM") - self.before) / 2**20))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak

    def on_train_start(self, trainer, module):
        self.started.set()
        self.note()

    def on_train_end(self, trainer, module):
        self.note()
        trainer.save_checkpoint(self.path)
        self.note()


def train(name, folder, direct, width, resumes):
    path = Path(folder, f"{width}.ckpt")
    peaks = Peaks(path)
    model, callbacks, options = VARIANTS[name](models.mlp(width), resumes)
    model.make_batch = partial(batch_like, model, model.make_batch)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    plugins = [LightningEnvironment(), *([DirectIO()] if direct else [])]
    options = quiet | options | {"callbacks": [*callbacks, peaks], "plugins": plugins}
    trainer = L.Trainer(accelerator="cpu", max_epochs=1 + resumes, **options)
    trainer.fit(model, range(3), ckpt_path=path if resumes else None)
    return *peaks.peaks[1:], round((max(peaks.unmapped) - peaks.unmapped[0]) / 2**20)


def batch_like(model, make_batch, device):
    inputs, targets = make_batch(device)
    return inputs.to(model.dtype), targets


def after_warming_up(run, width, resumes):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # A fixed M_MMAP_THRESHOLD makes glibc hand freed tensors back at once.
    ctypes.CDLL(None).mallopt(-3, 65536)
    run(192, resumes)
    return run(width, resumes)


def apart(*arguments):
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        return process.submit(after_warming_up, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--direct", action="store_true", help="with the CheckpointIO of docs/memory.md")
    parser.add_argument("--only", default="", help="a regular expression for the variants' names")
    parser.add_argument("--width", type=int, default=2048)
    args = parser.parse_args()
    import_module("torch._dynamo")  # once for all processes; every optimizer needs it
    print(describe_machine("cpu"))
    print(
        "| Variant | Training | Saving | Resuming | without mapped pages | Later steps |\n" + "|---" * 6 + "|"
    )
    for name in (name for name in VARIANTS if re.search(args.only, name)):
        with tempfile.TemporaryDirectory() as folder:
            run = partial(train, name, folder, args.direct)
            _, training, saving, _ = apart(run, args.width, False)
            resuming, after, _, unmapped = apart(run, args.width, True)
        print(f"| {name} | {training} | {saving} | {resuming} | {unmapped} | {after} |", flush=True)


if __name__ == "__main__":
    main()
