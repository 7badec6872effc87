"""Finding and reading what Lightning's CSV and TensorBoard loggers wrote."""

import csv
import io
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

Series = dict[int, float]  # by step
# The first line with a column named step. The delimiter is what stands before that word, or after it.
_HEADER = re.compile(r'(?im)^(?:.*([,;\t|]) *"?step"? *(?=\1|$)| *"?step"? *([,;\t|]))')


class PlotError(Exception):
    """The message says what is wrong and what to do."""


class LoggedSpike(NamedTuple):
    """A line of spikes.jsonl. A loss or norm that it lacks is None."""

    step: int
    batch_idx: int
    epoch: int
    rank: int
    layer: str | None
    loss: float | None
    norm: float | None


class LoggedRun(NamedTuple):
    folder: Path
    prefix: str  # the monitor's, with any of the logger's own
    series: dict[str, Series]
    spikes: list[LoggedSpike]
    labels: dict[str, str]  # what each layer is logged under, in the model's order
    memory: dict[str, list[float]]  # the bytes of each kind over the step that `MemoryReport` measured


def latest_run(logdir: Path) -> LoggedRun:
    files = [logdir] if logdir.is_file() else [*logdir.rglob("metrics.csv"), *logdir.rglob("*tfevents*")]
    if not files:
        problem = "holds no metrics.csv and no TensorBoard events" if logdir.exists() else "does not exist"
        raise PlotError(f"{logdir} {problem}. Pass the folder that a logger wrote, such as lightning_logs.")
    newest_first = sorted(files, key=lambda file: file.stat().st_mtime, reverse=True)
    # A folder's event files are one run: each resume adds another.
    for source in dict.fromkeys(file.parent if "tfevents" in file.name else file for file in newest_first):
        series = _read_events(source) if source.is_dir() else _read_csv(source)
        folder = source if source.is_dir() else source.parent
        memory = _read_memory(folder)
        prefixes = [key.removesuffix("/l2_norm") for key in series if key.endswith("/l2_norm")]
        if prefixes or memory:
            labels = {name: str(own) for name, own in _json_object(_text_of(folder / "layers.json")).items()}
            prefix = min(prefixes, key=len, default="")  # a layer's or an optimizer's is longer than this
            return LoggedRun(folder, prefix, series, _read_spikes(folder), labels, memory)
    raise PlotError(
        f"the logs in {logdir} hold no gradient norms: no key ending in /l2_norm has a value. Train with "
        "GradientRelease or GradNormMonitor, for at least the Trainer's log_every_n_steps."
    )


def _read_memory(folder: Path) -> dict[str, list[float]]:
    saved = _json_object(_text_of(folder / "memory.json"))
    curves = {kind: [_number(x) or 0 for x in each] for kind, each in saved.items() if isinstance(each, list)}
    if len(set(map(len, curves.values()))) > 1:
        raise PlotError(f"the lists in {folder / 'memory.json'} differ in length. Delete that file.")
    return curves


def _read_csv(file: Path) -> dict[str, Series]:
    """As Lightning wrote it, or as a spreadsheet saved it again."""
    text = _text_of(file)
    if not (header := _HEADER.search(text)):
        if "l2_norm" in text or file.suffix != ".csv":
            raise PlotError(f"{file} is not a CSV table with a column named step.")
        return {}
    lines = io.StringIO(text[header.start() :])
    names, *rows = csv.reader(lines, delimiter=header[1] or header[2], skipinitialspace=True)
    keys = ["step" if name.strip().lower() == "step" else name.strip() for name in names]
    point = "." if any("." in cell and _number(cell) for row in rows for cell in row) else ","
    series: dict[str, Series] = defaultdict(dict)
    latest = 0
    for row in rows:
        cells = dict(zip(keys, map(str.strip, row), strict=False))
        numbers = {key: _number(cell.replace(point, ".")) for key, cell in cells.items()}
        if re.fullmatch(r"\d+[.,]\d{3}", cells.get("step", "")):
            numbers["step"] = None  # 1,000 and 1.000 are surely not step 1.
        odd = [key for key, cell in cells.items() if numbers[key] is None and re.match(r"\W*\d", cell)]
        step = _step(numbers.pop("step", None))
        if row is rows[-1] and text[-1] != "\n" and (odd or len(row) < len(keys) or (step or 0) < latest):
            break  # It is still being written.
        if key := next((key for key in odd if re.search("^step$|norm|loss", key)), None):
            raise PlotError(
                f"{file}: {cells[key]!r} in the column {key} is not a plain number. Save the table without "
                "thousands separators or units, and with one kind of decimal mark."
            )
        for key, value in numbers.items():
            if step is not None and value is not None:
                series[key][step], latest = value, step
    return dict(series)


def _number(cell: object) -> float | None:
    """None for an empty or missing cell, and for text."""
    try:
        return float(cell) if isinstance(cell, str | int | float) else None
    except (ValueError, OverflowError):
        return None


def _step(number: float | None) -> int | None:
    return int(number) if number is not None and number.is_integer() and abs(number) < 2**48 else None


def _read_spikes(folder: Path) -> list[LoggedSpike]:
    """In order, and each once: a resumed run may meet the same one again."""
    spikes = {}
    for fields in map(_json_object, _text_of(folder / "spikes.jsonl").splitlines()):
        step, batch, epoch, rank = (_step(_number(fields.get(key))) for key in LoggedSpike._fields[:4])
        if step is not None and batch is not None and epoch is not None and rank is not None:
            layer = None if fields.get("layer") is None else str(fields["layer"])
            loss, norm = _number(fields.get("loss")), _number(fields.get("norm"))
            spikes[step, batch, epoch, rank] = LoggedSpike(step, batch, epoch, rank, layer, loss, norm)
    return [spikes[place] for place in sorted(spikes)]


def _text_of(file: Path) -> str:
    raw = file.read_bytes() if file.exists() else b""
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()


def _json_object(text: str) -> dict[str, object]:
    """Empty for one that is half written."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _read_events(folder: Path) -> dict[str, Series]:
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}).Reload()  # 0: no sampling
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()[SCALARS]}
