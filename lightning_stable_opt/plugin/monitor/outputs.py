"""What a logger's numbers cannot say: warnings, files beside the logs, and TensorBoard's text and charts."""

import json
import math
import re
import textwrap
from dataclasses import asdict

from lightning.pytorch import Trainer

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels.spec import RATIO
from lightning_stable_opt.optim.stableadamw import SPIKE_RMS
from lightning_stable_opt.optim.update import stepper_of
from lightning_stable_opt.plugin.compat import both
from lightning_stable_opt.plugin.log_folders import LogFolders
from lightning_stable_opt.plugin.monitor.attribution import Finding
from lightning_stable_opt.plugin.monitor.metrics import ratios
from lightning_stable_opt.plugin.monitor.steps import Layers, Row

_SPIKES = "spikes.jsonl"
_RMS_LEAD = 8  # steps by which a high RMS may precede the loss spike that it causes
_BOARDS = both("loggers", "TensorBoardLogger")
_CHARTS = (  # category, title, keys, and what the optimizers must report for it
    ("Gradients", "L2 norm, and its maximum between rows", "l2_norm(_max)?", ""),
    ("Gradients", "L1 norm", "l1_norm", ""),
    ("Gradients", "Spikes so far", "spikes", ""),
    ("Weights", "L2 norm of the weights", "weight_norm", ""),
    ("Updates", "Update over weights", "update_ratio", "update_ratio"),
    ("Updates", "Share of tensors clipped", "clipped_share", "update_ratio"),
    ("Updates", "Skipped non-finite tensors", "skipped_tensors", "update_ratio"),
    ("Updates", "Largest update RMS", "rms_max", "rms"),
    ("Updates", "Trust ratio", "trust_ratio_m(in|ax)", "trust_ratio"),
)


class Outputs:
    def __init__(self, trainer: Trainer, rms_threshold: float | None) -> None:
        """Call it on all ranks."""
        self._trainer, self._rms_threshold = trainer, rms_threshold
        self._boards = [each.experiment for each in trainer.loggers if isinstance(each, _BOARDS)]  # type: ignore[attr-defined]
        self.folders = LogFolders(trainer)
        self._last_spike, self._was_finite = -math.inf, True
        self._high_rms = -math.inf, ""  # the latest step with one, and what to say of it
        if trainer.global_step == 0:
            self.folders.remove(_SPIKES)  # an earlier run's spikes would be drawn into this one

    def add_charts(self, prefix: str, per_layer: bool) -> None:
        """For TensorBoard's Custom Scalars tab, and only of what this run's optimizers report."""
        steppers = list(filter(None, map(stepper_of, self._trainer.optimizers)))
        reported = ["update_ratio"] * any(each.reports_updates for each in steppers)
        reported += sorted({name for each in steppers if (name := each.ratio_name())})
        by_layer = ["l2_norm", "l2_norm_max", "weight_norm", *reported] if per_layer else []
        charts = [*_CHARTS, *(("Layers", f"{name} by layer", f"layers/.*/{name}", "") for name in by_layer)]
        layout: dict[str, dict[str, object]] = {}
        for category, title, keys, needed in charts:
            if needed in ("", *reported):  # the leading .* allows for a prefix of the logger's own
                layout.setdefault(category, {})[title] = ["Multiline", [f".*{re.escape(prefix)}/{keys}$"]]
        for board in self._boards:
            board.add_custom_scalars(layout)

    def announce(self, findings: list[Finding], pooled: bool) -> None:
        """Where the ranks have not pooled their losses, each speaks of its own."""
        for spike, what, of_loss, is_told in findings:
            if not self._trainer.is_global_zero and (pooled or not of_loss):
                continue
            # JSON has no NaN and no infinity, so they become the texts that `float` reads.
            fields = asdict(spike)
            texts = {key: str(fields[key]) for key in ("loss", "norm") if not math.isfinite(fields[key] or 0)}
            self.folders.write(_SPIKES, json.dumps(fields | texts) + "\n", "a")
            rank = f" on rank {spike.rank}" if self._trainer.world_size > 1 else ""
            text = f"Spike at step {spike.step}, batch {spike.batch_idx} of epoch {spike.epoch}{rank}. {what}"
            # TensorBoard reads Markdown, and shows an indented block as it is.
            block = textwrap.fill(text, 80, break_long_words=False, break_on_hyphens=False)
            for board in self._boards:
                board.add_text("spikes", textwrap.indent(block, "    "), spike.step)
            if is_told:
                continue
            # The steps right after a spike are mostly its consequence, unless they turn to NaN.
            if spike.step > self._last_spike + 1 or (texts and self._was_finite):
                records = f"{_SPIKES} beside the logs" if self.folders.paths else "GradNormMonitor.spikes"
                warn(f"{text} All spikes are listed in {records}.", on_any_rank=True)
            self._last_spike, self._was_finite = spike.step, not texts

    def warn_of_rms(self, rows: list[Row], findings: list[Finding], layers: Layers) -> None:
        """Healthy runs pass the default threshold too, so from there up the loss must also spike."""
        if (threshold := self._rms_threshold) is None:
            return
        # A batch that was left out has no norm, and did no harm.
        loss_spikes = {each.spike.step for each in findings if each.of_loss and each.spike.norm is not None}
        for step, reading in ((row.batch.step, each) for row in rows for each in row.readings):
            update = reading.update if reading.ratio == "rms" else None
            if update and (update.stats.numpy()[:, RATIO] > threshold).any():
                rms, place = ratios(update.stats, 0.0).max(0)
                if rms > threshold:
                    name = layers.name(update.params[place])
                    self._high_rms = step, f"The update RMS of {name!r} was {float(rms):.2f} at step {step}"
            since, what = self._high_rms
            if step - since <= _RMS_LEAD and (step in loss_spikes or threshold < SPIKE_RMS):
                loss = f", and the loss spiked at step {step}" if step in loss_spikes else ""
                warn(
                    f"{what}, above the threshold of {threshold:g}{loss}. Unless the data is at fault, lower "
                    "the learning rate. This is said once; rms_max logs the rest."
                )
                self._rms_threshold = None
                return
