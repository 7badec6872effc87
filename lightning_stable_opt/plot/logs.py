"""Finding and reading what Lightning's CSV and TensorBoard loggers wrote."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

Series = dict[int, float]  # by step
INSTALL = "Install this package's plot extra, or: pip install matplotlib tensorboard"


class PlotError(Exception):
    """The message says what is wrong and what to do."""


class LoggedRun(NamedTuple):
    folder: Path
    prefix: str  # the monitor's, with any of the logger's own
    series: dict[str, Series]


def latest_run(logdir: Path) -> LoggedRun:
    if not logdir.exists():
        raise PlotError(f"{logdir} does not exist")
    files = [logdir] if logdir.is_file() else [*logdir.rglob("metrics.csv"), *logdir.rglob("*tfevents*")]
    if not files:
        raise PlotError(
            f"{logdir} holds no metrics.csv and no TensorBoard events. Pass the folder that a CSVLogger or "
            "TensorBoardLogger wrote to, such as lightning_logs."
        )
    newest_first = sorted(files, key=lambda file: file.stat().st_mtime, reverse=True)
    # A folder's event files are one run: each resume adds another.
    for source in dict.fromkeys(file.parent if "tfevents" in file.name else file for file in newest_first):
        series = _read_events(source) if source.is_dir() else _read_csv(source)
        # Of the keys that end so, a layer's and a single optimizer's are longer than the monitor's own.
        if key := min((key for key in series if key.endswith("/l2_norm")), key=len, default=None):
            return LoggedRun(
                source if source.is_dir() else source.parent, key.removesuffix("/l2_norm"), series
            )
    raise PlotError(
        f"the logs in {logdir} hold no gradient norms. Train with GradientRelease or GradNormMonitor, for at "
        "least the Trainer's log_every_n_steps."
    )


def _read_csv(file: Path) -> dict[str, Series]:
    series: dict[str, Series] = defaultdict(dict)
    try:
        with file.open(newline="", encoding="utf-8-sig", errors="replace") as text:
            for row in csv.DictReader(text):
                if (step := _number(row.pop("step", None))) is None or not step.is_integer():
                    continue
                for key, cell in row.items():
                    if (value := _number(cell)) is not None:
                        series[key][int(step)] = value
    except (OSError, csv.Error) as error:
        raise PlotError(f"cannot read {file}: {error}") from error
    return dict(series)


def _number(cell: object) -> float | None:
    """None for an empty cell, for text, and for the gaps in a row that is still being written."""
    try:
        return float(cell) if isinstance(cell, str) else None
    except ValueError:
        return None


def _read_events(folder: Path) -> dict[str, Series]:
    try:
        from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
    except ImportError as error:
        raise PlotError(f"reading {folder} needs tensorboard ({error}). {INSTALL}") from error
    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}).Reload()  # 0: no sampling
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()[SCALARS]}
