"""The picture of a run: panels over one step axis with its spikes marked, and a map of the layers."""

import math
import re
from itertools import takewhile

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure

from lightning_stable_opt.plot.logs import LoggedRun, LoggedSpike, Series

_MOST_LOSSES = 6
_MOST_LISTED = 8
_OFF_SCALE = 1e6  # times a line's usual size; one such value would flatten all the others
_DRAWABLE = 1e-100, 1e100  # matplotlib overflows on its way to the ticks of much more
_RED = "crimson"
_MOST_LABELS = 48
_LONGEST_LABEL = 48
_MOST_ROWS, _MOST_COLUMNS = 300, 200  # so that no cell is thinner than a pixel, and lost
_LEAST_RANGE, _MOST_RANGE = 10.0, 100.0  # of the colours, as a factor on either side of the median
# Without the darkest ends, which look too much like black.
_COLOURS = ListedColormap(colormaps["RdBu_r"](np.linspace(0.1, 0.9, 255))).with_extremes(
    over="black", bad="lightgrey"
)
_PANELS = {
    "Gradient norm": ("l2_norm", "l2_norm_max", "l1_norm"),
    "Update RMS": ("rms_max",),
    "Trust ratio": ("trust_ratio_max", "trust_ratio_min"),
    "Update ratio": ("update_ratio",),
    "Weight norm": ("weight_norm",),
}


def draw(run: LoggedRun, spike_threshold: float) -> Figure:
    start = f"{run.prefix}/"
    ours = {key.removeprefix(start): series for key, series in run.series.items() if key.startswith(start)}
    losses = [key for key in sorted(run.series) if "loss" in key.lower() and not key.startswith(start)]
    panels = {"Loss": {key: run.series[key] for key in losses[:_MOST_LOSSES]}}
    panels |= {title: {key: ours[key] for key in keys if key in ours} for title, keys in _PANELS.items()}
    panels = {title: lines for title, lines in panels.items() if lines}
    layers = _norms_by_layer(ours, run.labels)
    listing = _listing(run.spikes)
    heights = [1.7 if title in ("Loss", "Gradient norm") else 1.1 for title in panels]
    heights += [1.2 + 0.12 * min(len(layers), _MOST_LABELS)] if layers else []
    above, below = (sum(heights) + 0.6 + 0.16 * len(listing)) * bool(heights), 2.4 * bool(run.memory)
    figure = Figure(figsize=(10, above + below), layout="constrained")
    grid = figure.add_gridspec(len(heights) + bool(below), height_ratios=heights + [1.7] * bool(below))
    if below:
        _draw_memory(figure.add_subplot(grid[-1]), run.memory)
    if not heights:
        return figure
    axes = [figure.add_subplot(grid[0])]
    axes += [figure.add_subplot(grid[row], sharex=axes[0]) for row in range(1, len(heights))]
    for axis in axes[:-1]:
        axis.tick_params(labelbottom=False)
    axes[0].set_title("\n".join(listing), loc="left", color=_RED, fontsize="small", parse_math=False)
    at_spikes = {
        "Loss": [(spike.step, spike.loss) for spike in run.spikes if spike.loss is not None],
        "Gradient norm": [(spike.step, spike.norm) for spike in run.spikes if spike.norm is not None],
    }
    for axis, (title, lines) in zip(axes, panels.items(), strict=False):
        _draw_panel(axis, title, lines, at_spikes.get(title, []))
        if title == "Update RMS" and abs(spike_threshold) < _DRAWABLE[1]:
            label = f"threshold {spike_threshold:g}"
            axis.axhline(spike_threshold, color="grey", linestyle="--", linewidth=0.8, label=label)
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
        steps = [spike.step for spike in run.spikes]
        axis.vlines(steps, 0, 1, transform=axis.get_xaxis_transform(), color=_RED, alpha=0.25, zorder=1)
    if layers:
        _draw_layers(figure, axes[-1], layers, run)
    axes[-1].set_xlabel("Step" if layers else "Step (log with per_layer=True for a map of the layers)")
    return figure


def _draw_memory(axis: Axes, curves: dict[str, list[float]]) -> None:
    sizes = np.array(list(curves.values())) / 2**20
    axis.stackplot(np.linspace(0, 100, sizes.shape[1]), sizes, labels=list(curves), linewidth=0)
    axis.axhline(peak := sizes.sum(0).max(), color="black", lw=0.6, label=f"peak, {peak:,.4g}")
    axis.set(xlim=(0, 100), xlabel="Share of one step's operators (%)", ylabel="Memory (MiB)")
    axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", reverse=True)


def _listing(spikes: list[LoggedSpike]) -> list[str]:
    lines = []
    for spike in spikes[:_MOST_LISTED]:
        rank = f" on rank {spike.rank}" if any(each.rank for each in spikes) else ""
        facts = [f"layer '{_shortened(spike.layer)}'"] if spike.layer is not None else []
        facts += [f"loss {spike.loss:.3g}"] if spike.loss is not None else []
        place = f"step {spike.step}, batch {spike.batch_idx} of epoch {spike.epoch}{rank}"
        lines.append(", ".join([f"Spike at {place}", *facts]))
    if len(spikes) > _MOST_LISTED:
        lines.append(f"and {len(spikes) - _MOST_LISTED} more in spikes.jsonl")
    return lines


def _draw_panel(axis: Axes, title: str, lines: dict[str, Series], spikes: list[tuple[int, float]]) -> None:
    usual = max(map(_usual_size, lines.values()))
    limit = min(_OFF_SCALE * usual, _DRAWABLE[1]) if usual else _DRAWABLE[1]
    off_scale: set[float] = set()
    shown: list[float] = []

    def drawable(points: list[tuple[int, float]]) -> tuple[np.ndarray, np.ndarray]:
        steps, values = np.array(points).T
        values[np.abs(values) < _DRAWABLE[0]] = 0
        fits = np.abs(values) <= limit
        off_scale.update(steps[~fits])
        shown.extend(values[fits])
        return steps, np.where(fits, values, math.nan)

    for key, series in lines.items():
        # A legend leaves out a label that starts with an underscore, and reads dollars as mathematics.
        label = " " * key.startswith("_") + _shortened(key).replace("$", r"\$")
        axis.plot(*drawable(sorted(series.items())), label=label, lw=1.2, marker="." * (len(series) < 20))
    if spikes:
        axis.scatter(*drawable(spikes), color=_RED, s=22, zorder=3, label="spike")
    if off_scale:  # a gap in a line is easy to miss
        top, edge = [1] * len(off_scale), axis.get_xaxis_transform()
        axis.plot(sorted(off_scale), top, "k^", label="NaN or huge", transform=edge, clip_on=False)
    is_wide = max(map(abs, shown), default=0) > 20 * usual
    takes_log = title in ("Gradient norm", "Trust ratio") or (is_wide and min(shown) > 0)
    if takes_log and max(shown, default=0) > 0:
        axis.set_yscale("log", nonpositive="mask")
    elif is_wide:
        axis.set_yscale("symlog", linthresh=usual)
    else:
        axis.ticklabel_format(axis="y", useOffset=False)
    axis.set_ylabel(title)
    axis.grid(alpha=0.25)


def _usual_size(series: Series) -> float:
    """The median, or the first value where the line has fallen from there. 0 if it has neither."""
    sizes = np.abs([series[step] for step in sorted(series)])
    sizes = sizes[(sizes >= _DRAWABLE[0]) & (sizes <= _DRAWABLE[1])]
    return float(max(sizes[0], np.median(sizes))) if sizes.size else 0.0


def _norms_by_layer(ours: dict[str, Series], labels: dict[str, str]) -> dict[str, Series]:
    """In the model's order, if that was recorded. Maxima since the last row, if those were logged."""
    found: dict[str, Series] = {}
    for kind in ("l2_norm", "l2_norm_max"):
        matches = ((re.fullmatch(f"layers/(.+)/{kind}", key), series) for key, series in ours.items())
        found |= {match[1]: found.get(match[1], {}) | series for match, series in matches if match}
    by_name = sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    return {name: found[name] for name in [*labels.values(), *by_name] if name in found}


def _shortened(name: str) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"


def _draw_layers(figure: Figure, axis: Axes, layers: dict[str, Series], run: LoggedRun) -> None:
    """Each layer's gradient norm against its own median, so that a faulty one stands out."""
    steps = sorted({step for series in layers.values() for step in series})
    growth = np.array([_over_median(series, steps) for series in layers.values()])
    # A cell covers the steps since the row before. Where there are too many, it shows the largest of several.
    step_edges = np.array([steps[0] - (steps[1] - steps[0] if steps[1:] else 1), *steps]) + 0.5
    rows = range(0, len(layers), math.ceil(len(layers) / _MOST_ROWS))
    columns = range(0, len(steps), math.ceil(len(steps) / _MOST_COLUMNS))
    cells = np.fmax.reduceat(np.fmax.reduceat(growth, rows, axis=0), columns, axis=1)
    reach = np.clip(cells[np.isfinite(cells)].max(initial=1), _LEAST_RANGE, _MOST_RANGE)
    # Only what is not finite lies above the colours' range, and so is black.
    cells = np.where(np.isinf(cells), 2 * reach, cells.clip(1 / reach, 0.999 * reach))
    edges = step_edges[[*columns, -1]], np.array([*rows, len(layers)]) - 0.5
    mesh = axis.pcolormesh(*edges, cells, norm=LogNorm(1 / reach, reach), cmap=_COLOURS)
    title = "Gradient norm / the layer's median\n(black: not finite; grey: no gradient)"
    figure.colorbar(mesh, cax=axis.inset_axes((1.015, 0, 0.02, 1)), label=title, format="%g×")

    places = {name: place for place, name in enumerate(layers)}
    named = ((s.step, run.labels.get(s.layer, s.layer)) for s in run.spikes if s.layer is not None)
    blamed = [(step, places[label]) for step, label in named if label in places]
    x, y = [step for step, _ in blamed], [place for _, place in blamed]
    axis.scatter(x, y, s=170, facecolors="none", edgecolors="darkorange", lw=1.5, clip_on=False)
    _label_rows(axis, list(layers), y)
    axis.set_ylim(len(layers) - 0.5, -0.5)


def _over_median(series: Series, steps: list[int]) -> np.ndarray:
    """Infinite where the norm is not finite, and NaN where there was no gradient."""
    norms = np.array([series.get(step, 0.0) for step in steps])
    finite = np.isfinite(norms)
    known = finite & (norms > 0)
    with np.errstate(all="ignore"):
        ratios = np.minimum(norms / (np.quantile(norms[known], 0.5) if known.any() else 1), _MOST_RANGE)
    return np.select([known, ~finite], [ratios, math.inf], math.nan)


def _label_rows(axis: Axes, names: list[str], blamed: list[int]) -> None:
    """As many as fit, and first those of the layers that a spike names."""
    every = math.ceil(len(names) / _MOST_LABELS)
    places: list[int] = []
    for place in dict.fromkeys([*blamed, *range(len(names))]):
        if all(abs(place - other) >= every for other in places):
            places.append(place)
    parents = zip(*(name.split(".")[:-1] for name in names), strict=False)
    common = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, parents))
    texts = [_shortened(names[place].removeprefix(f"{common}.")) for place in places]
    axis.set_yticks(places, texts, fontsize="x-small", parse_math=False)
    axis.set_ylabel(f"Layers of {_shortened(common)}" if common else "Layers", parse_math=False)
    for place, label in zip(places, axis.get_yticklabels(), strict=True):
        if place in blamed:
            label.set(color="crimson", fontweight="bold")
