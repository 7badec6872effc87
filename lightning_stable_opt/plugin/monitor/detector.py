"""Keeping each step's losses and gradient norms on the device, until a logged row has them judged."""

from dataclasses import asdict

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stable_opt.kernels.spec import SKIPPED, SQUARES
from lightning_stable_opt.plugin import compat
from lightning_stable_opt.plugin.monitor.batches import Batches, as_number
from lightning_stable_opt.plugin.monitor.findings import Gradient, Loss, find_spikes
from lightning_stable_opt.plugin.monitor.history import Histories
from lightning_stable_opt.plugin.monitor.layers import Layers
from lightning_stable_opt.plugin.monitor.readings import Reading
from lightning_stable_opt.plugin.monitor.spikes import Announcer, Spike

_MOST_WAITING = 1000  # steps; where rows are logged seldom or never, this many are read anyway
_UNREAD = np.zeros(0)


class Detector:
    def __init__(self, trainer: Trainer, layers: Layers, folders: list[str], saved: dict) -> None:
        self.spikes = [Spike(**fields) for fields in saved.get("spikes", ())]
        self.batches = Batches(trainer)
        self._trainer, self._layers = trainer, layers
        self._histories = Histories(saved)
        self._announcer = Announcer(trainer, folders)
        self._losses: list[tuple[Loss, Tensor]] = []
        self._gradients: list[tuple[Gradient, Tensor]] = []
        self._surveyed: set[int] = set()
        self._flushed_at = compat.logged_step(trainer)

    def note_loss(self, loss: Tensor, dropped: bool) -> None:
        if (number := self.batches.number_loss()) is not None:
            if number not in self._surveyed:
                self._surveyed.add(number)
                self._layers.learn_order(loss)
            found = Loss(self.batches.current, number, self._trainer.global_rank, dropped=dropped)
            self._losses.append((found, as_number(loss)))

    def add(self, reading: Reading) -> None:
        gradients, update = reading.gradients, reading.update
        if not gradients.params:
            return
        batch, layout = self.batches.current, self._layers.layout(gradients.params)
        found = Gradient(batch, reading.number, layout, _UNREAD, reading.scaled)
        self._gradients.append((found, gradients.stats[:, SQUARES].clone()))
        if update is not None and (update is not gradients or reading.scaled):
            # A gradient can also go bad after it was measured, in a hook of the user's.
            found = found._replace(layout=self._layers.layout(update.params), are_skips=True)
            self._gradients.append((found, update.stats[:, SKIPPED].clone()))

    def is_full(self) -> bool:
        steps = self.batches.current.step - self._flushed_at
        return steps >= _MOST_WAITING and not compat.is_accumulating(self._trainer)

    def flush(self, together: bool) -> list[Gradient]:
        """Judge the waiting steps, and return their gradients' sizes.

        `together` says that all ranks make this call, so that they can pool their losses.
        """
        losses, gradients = self._read_back()
        self._losses, self._gradients, self._flushed_at = [], [], self.batches.current.step
        if together and self._trainer.world_size > 1 and dist.is_initialized():
            by_rank: list[list[Loss]] = [[]] * dist.get_world_size()
            dist.all_gather_object(by_rank, losses)
            losses = [loss for each in by_rank for loss in each]
        findings = find_spikes(self._histories, self._layers, losses, gradients)
        self.spikes += [each.spike for each in findings]
        self._announcer.announce(findings, together)
        return gradients

    def state(self) -> dict[str, object]:
        """With the steps that still wait, judged on a copy: a save on a signal must not need other ranks."""
        histories = Histories(self._histories.state())
        waiting = [each.spike for each in find_spikes(histories, self._layers, *self._read_back())]
        spikes = list(map(asdict, self.spikes + waiting))
        return {"version": 1, "layers": list(self._layers.numbers), "spikes": spikes, **histories.state()}

    def _read_back(self) -> tuple[list[Loss], list[Gradient]]:
        losses, gradients, device = [], [], self._trainer.strategy.root_device
        if self._losses:
            values = torch.stack([value.to(device) for _, value in self._losses]).tolist()
            for (loss, _), value in zip(self._losses, values, strict=True):
                losses.append(loss._replace(value=value * loss.batch.micro_batches))
        if self._gradients:
            joined = torch.cat([values.to(device) for _, values in self._gradients]).cpu().double().numpy()
            start = 0
            for gradient, _ in self._gradients:
                end = start + len(gradient.layout.names)
                gradients.append(gradient._replace(values=joined[start:end]))
                start = end
        return losses, gradients
