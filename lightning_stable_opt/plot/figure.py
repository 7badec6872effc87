"""The picture of a run: panels over one step axis, with its spikes listed above and marked in each."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_stable_opt.plot import layer_map
from lightning_stable_opt.plot.logs import LoggedRun, LoggedSpike, Series

_MOST_LOSSES = 6
_MOST_LISTED = 8
_OFF_SCALE = 1e6  # times a line's usual size; one such value would flatten all the others
_DRAWABLE = 1e-100, 1e100  # matplotlib overflows on its way to the ticks of much more
_RED = "crimson"


def draw(run: LoggedRun, spike_threshold: float) -> Figure:
    start = f"{run.prefix}/"
    ours = {key.removeprefix(start): series for key, series in run.series.items() if key.startswith(start)}
    losses = [key for key in sorted(run.series) if "loss" in key.lower() and not key.startswith(start)]
    panels = {
        "Loss": {key: run.series[key] for key in losses[:_MOST_LOSSES]},
        "Gradient norm": _pick(ours, "l2_norm", "l2_norm_max", "l1_norm"),
        "Update RMS": _pick(ours, "rms_max"),
        "Trust ratio": _pick(ours, "trust_ratio_max", "trust_ratio_min"),
        "Update ratio": _pick(ours, "update_ratio"),
        "Weight norm": _pick(ours, "weight_norm"),
    }
    panels = {title: lines for title, lines in panels.items() if lines}
    layers = layer_map.norms_by_layer(ours, run.labels)
    listing = _listing(run.spikes)
    heights = [1.7 if title in ("Loss", "Gradient norm") else 1.1 for title in panels]
    heights += [layer_map.height(layers)] if layers else []
    figure = Figure(figsize=(10, sum(heights) + 0.6 + 0.16 * len(listing)), layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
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
        layer_map.draw(figure, axes[-1], layers, run)
    axes[-1].set_xlabel("Step" if layers else "Step (log with per_layer=True for a map of the layers)")
    return figure


def _pick(series: dict[str, Series], *keys: str) -> dict[str, Series]:
    return {key: series[key] for key in keys if key in series}


def _listing(spikes: list[LoggedSpike]) -> list[str]:
    lines = []
    for spike in spikes[:_MOST_LISTED]:
        rank = f" on rank {spike.rank}" if any(each.rank for each in spikes) else ""
        facts = [f"layer '{layer_map.shortened(spike.layer)}'"] if spike.layer is not None else []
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
        label = " " * key.startswith("_") + layer_map.shortened(key).replace("$", r"\$")
        axis.plot(*drawable(sorted(series.items())), label=label, lw=1.2, marker="." * (len(series) < 20))
    if spikes:
        axis.scatter(*drawable(spikes), color=_RED, s=22, zorder=3, label="spike")
    if off_scale:  # a gap in a line is easy to miss
        top, edge = [1] * len(off_scale), axis.get_xaxis_transform()
        axis.plot(sorted(off_scale), top, "k^", label="NaN or huge", transform=edge, clip_on=False)
    is_wide = max(map(abs, shown), default=0) > 20 * usual
    if title in ("Gradient norm", "Trust ratio") and max(shown, default=0) > 0:
        axis.set_yscale("log", nonpositive="mask")
    elif is_wide and min(shown) > 0:
        axis.set_yscale("log")
    elif is_wide:
        axis.set_yscale("symlog", linthresh=usual)
    else:
        axis.ticklabel_format(axis="y", useOffset=False)
    axis.set_ylabel(title)
    axis.grid(alpha=0.25)


def _usual_size(series: Series) -> float:
    """The median, or the first value where the line has fallen from there. 0 if it has neither."""
    sizes = [
        size for _, value in sorted(series.items()) if _DRAWABLE[0] <= (size := abs(value)) <= _DRAWABLE[1]
    ]
    return max(sizes[0], float(np.median(sizes))) if sizes else 0.0
