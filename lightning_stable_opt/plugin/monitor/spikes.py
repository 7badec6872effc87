"""The record of a spike, and how it reaches the user: a warning, and a line in a file beside the logs."""

import json
import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_stable_opt._messages import warn
from lightning_stable_opt.plugin.monitor import tensorboard
from lightning_stable_opt.plugin.monitor.files import remove_beside_logs, write_beside_logs

_FILE = "spikes.jsonl"


@dataclass(frozen=True)
class Spike:
    """Steps, batches and epochs count from 0."""

    step: int  # as the loggers count
    batch_idx: int
    epoch: int
    rank: int
    layer: str | None  # None if the batch gave no gradient, or none with a history
    loss: float | None  # of that batch on that rank
    norm: float | None  # of the step's whole gradient, before clipping


class Finding(NamedTuple):
    spike: Spike
    what: str  # the sentences of the warning that follow the place
    of_loss: bool  # else only the gradient shows it, which is the same on all ranks


class Announcer:
    def __init__(self, trainer: Trainer, folders: list[str]) -> None:
        self._trainer = trainer
        self._folders = folders
        self._last_step = -math.inf
        self._was_finite = True
        if trainer.global_step == 0 and trainer.is_global_zero:
            remove_beside_logs(folders, _FILE)  # or an earlier run's spikes would be drawn into this one

    def announce(self, findings: list[Finding], together: bool) -> None:
        """Where the ranks have not pooled their losses, each speaks of its own."""
        if not self._trainer.is_global_zero:
            findings = [each for each in findings if each.of_loss and not together]
        if not findings:
            return
        self._write([each.spike for each in findings])
        for spike, what, _ in findings:
            finite = all(math.isfinite(value or 0) for value in (spike.loss, spike.norm))
            # The steps right after a spike are mostly its consequence, unless they turn to NaN.
            follows = spike.step <= self._last_step + 1 and (finite or not self._was_finite)
            self._last_step, self._was_finite = spike.step, finite
            rank = f" on rank {spike.rank}" if self._trainer.world_size > 1 else ""
            text = f"Spike at step {spike.step}, batch {spike.batch_idx} of epoch {spike.epoch}{rank}. {what}"
            tensorboard.add_spike(self._trainer.loggers, spike.step, text)
            if not follows:
                records = f"{_FILE} beside the logs" if self._folders else "GradNormMonitor.spikes"
                warn(f"{text} All spikes are listed in {records}.", on_any_rank=True)

    def _write(self, spikes: list[Spike]) -> None:
        lines = [json.dumps({k: _plain(v) for k, v in asdict(spike).items()}) + "\n" for spike in spikes]
        write_beside_logs(self._folders, _FILE, "".join(lines), "a")


def _plain(value: object) -> object:
    """JSON has no NaN and no infinity, so they become the texts that `float` reads."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
