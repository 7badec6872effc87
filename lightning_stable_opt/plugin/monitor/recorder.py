"""The monitor's work during one fit. The callback holds none of it between fits, and so pickles."""

import json
import math
from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.plugin import compat
from lightning_stable_opt.plugin.monitor import tensorboard
from lightning_stable_opt.plugin.monitor.aggregates import Aggregates
from lightning_stable_opt.plugin.monitor.detector import Detector
from lightning_stable_opt.plugin.monitor.files import log_folders, write_beside_logs
from lightning_stable_opt.plugin.monitor.layer_values import LayerPeaks, layer_values
from lightning_stable_opt.plugin.monitor.layers import Layers
from lightning_stable_opt.plugin.monitor.readings import Reading, Readings, ratio_name, reports_updates
from lightning_stable_opt.plugin.monitor.rms_warning import RmsWarning
from lightning_stable_opt.plugin.monitor.sizes import size_values, sizes_of

_MOST_UNDIGESTED = 64  # readings; each holds 72 bytes a tensor on the device


class Recorder:
    def __init__(
        self, trainer: Trainer, per_layer: bool | int, spike_threshold: float | None, prefix: str, saved: dict
    ) -> None:
        self._trainer = trainer
        self._logs_layers = bool(per_layer) and trainer.is_global_zero
        self._depth = None if per_layer is True else per_layer
        self._prefix = prefix
        self._layers = Layers(trainer.lightning_module, saved.get("layers", ()))
        self._aggregates = Aggregates()
        self._rms_warning = RmsWarning(spike_threshold, self._layers)
        folders = log_folders(trainer)
        self.detector = Detector(trainer, self._layers, folders, saved)
        self._peaks = LayerPeaks(self._layers, self._depth)
        if self._logs_layers:  # loggers keep no order, and `plot` needs the model's
            labels = json.dumps(self._layers.labels(self._depth), indent=0)
            write_beside_logs(folders, "layers.json", labels, "w")
        self._latest: dict[int, Reading] = {}  # of each optimizer, in this batch
        self._undigested: list[Reading] = []
        self._l2_norms: list[Tensor] = []  # likewise undigested
        self._has_aggregates = False
        self._unwritten_step: int | None = None  # the latest, where it came after the last row
        self.readings = Readings(trainer, self._read, self.detector.note_loss)
        ratios = {name for optimizer in trainer.optimizers if (name := ratio_name(optimizer))}
        has_updates = any(map(reports_updates, trainer.optimizers))
        tensorboard.add_layout(trainer.loggers, prefix, ratios, has_updates, bool(per_layer))

    def _read(self, reading: Reading) -> None:
        if (earlier := self._latest.get(reading.number)) is not None:  # stepped twice in one batch
            self._l2_norms.append(earlier.gradients.norms()[1])
        self._latest[reading.number] = reading
        self._undigested.append(reading)
        self.detector.add(reading)

    def end_batch(self, had_loss: bool) -> None:
        latest, self._latest = self._latest, {}
        left_out = self.readings.end_batch()
        if latest or left_out:
            # On every step, though few are written: callbacks that monitor a key fail if it is missing.
            self._log(self._norms(latest, left_out, math.inf if had_loss else 0.0))
            self._unwritten_step = compat.logged_step(self._trainer)
        writes_row = compat.writes_row(self._trainer)
        if writes_row or self.detector.is_full():
            self._find_spikes(together=True)
        if writes_row or (latest and not self._has_aggregates):
            self._digest()
            self._log(values := self._aggregates.values())
            self._log({"spikes": float(len(self.detector.spikes))})
            self._has_aggregates = bool(values)
        elif len(self._undigested) >= _MOST_UNDIGESTED:
            self._digest()
        if writes_row:
            self._unwritten_step = None
            self._aggregates.reset()
            self._rms_warning.flush()
            self._log_sizes_and_layers(list(latest.values()))

    def _find_spikes(self, together: bool) -> None:
        gradients = self.detector.flush(together)
        if self._logs_layers:
            self._peaks.add(gradients)

    def _log_sizes_and_layers(self, readings: list[Reading]) -> None:
        sizes = sizes_of(self._trainer.optimizers, readings)
        self._log(size_values(sizes))
        if self._logs_layers:
            layers = layer_values(self._layers, self._depth, readings, sizes) | self._peaks.take()
            compat.log_now(self._trainer, {f"{self._prefix}/layers/{k}": v for k, v in layers.items()})

    def close(self, together: bool) -> None:
        """`together` says that all ranks are here, which they need not be after an error."""
        self.readings.close()
        self._find_spikes(together)
        self._digest()
        self._rms_warning.flush()
        if self._unwritten_step is not None and self._trainer.log_every_n_steps:  # type: ignore[attr-defined]
            # The last steps matter most where they are what ended the run.
            values = {name: value.item() for name, value in self._aggregates.values().items()}
            values |= {f"layers/{name}": value for name, value in self._peaks.take().items()}
            values["spikes"] = len(self.detector.spikes)
            row = {f"{self._prefix}/{name}": value for name, value in values.items()}
            compat.log_now(self._trainer, row, self._unwritten_step)

    def _digest(self) -> None:
        readings, self._undigested = self._undigested, []
        l2_norms, self._l2_norms = self._l2_norms, []
        self._aggregates.add(l2_norms, readings)
        self._rms_warning.add(readings)

    def _norms(self, latest: dict[int, Reading], left_out: list[int], stand_in: float) -> dict[str, Tensor]:
        """`stand_in` is the norm of a step that the gradient scaler left out."""
        several = len(self._trainer.optimizers) > 1
        by_owner = {"": Report.join([reading.gradients for reading in latest.values()]).norms()}
        if latest:
            self._l2_norms.append(by_owner[""][1])
        if several:
            by_owner |= {f"optimizer_{number}/": each.gradients.norms() for number, each in latest.items()}
        if left_out:
            value = torch.full((), stand_in, device=self._trainer.strategy.root_device)
            owners = ["", *(f"optimizer_{number}/" for number in left_out if several)]
            by_owner |= dict.fromkeys(owners, (value, value))
        return {
            owner + name: norm
            for owner, norms in by_owner.items()
            for name, norm in zip(("l1_norm", "l2_norm"), norms, strict=True)
        }

    def _log(self, values: Mapping[str, Tensor | float]) -> None:
        module = self._trainer.lightning_module
        for name, value in values.items():
            module.log(f"{self._prefix}/{name}", value, on_step=True, on_epoch=False, batch_size=1)
