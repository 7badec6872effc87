"""Drawing a logged run. matplotlib and TensorBoard are extras, imported only when they are needed."""

import csv
from pathlib import Path

from lightning_stable_opt.plot.logs import INSTALL, PlotError, latest_run

__all__ = ["PlotError", "plot"]


def plot(logdir: Path, output: Path, spike_threshold: float) -> Path:
    """Draw the latest run under `logdir` that has gradient norms, and return its folder."""
    try:
        run = latest_run(logdir)
    except (OSError, csv.Error) as error:
        raise PlotError(f"cannot read {logdir}: {error}") from error
    try:
        from lightning_stable_opt.plot.figure import draw
    except ImportError as error:
        raise PlotError(f"drawing needs matplotlib ({error}). {INSTALL}") from error
    figure = draw(run, spike_threshold)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=110, format=output.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise PlotError(f"cannot write {output}: {error}") from error
    return run.folder
