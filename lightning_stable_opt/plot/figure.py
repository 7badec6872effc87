"""The picture of a run: panels over one step axis."""

import re

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from lightning_stable_opt.plot.logs import LoggedRun, Series

_MOST_LOSSES = 6
_MOST_LAYER_LABELS = 40


def draw(run: LoggedRun, spike_threshold: float) -> Figure:
    start = f"{run.prefix}/"
    ours = {key.removeprefix(start): series for key, series in run.series.items() if key.startswith(start)}
    losses = [key for key in sorted(run.series) if "loss" in key.lower() and not key.startswith(start)]
    layers = {
        match[1]: series
        for key, series in ours.items()
        if (match := re.fullmatch("layers/(.+)/l2_norm", key))
    }
    panels = {
        "Loss": {key: run.series[key] for key in losses[:_MOST_LOSSES]},
        "Gradient norm": _pick(ours, "l2_norm", "l2_norm_max", "l1_norm"),
        "Update RMS": _pick(ours, "rms_max"),
        "Trust ratio": _pick(ours, "trust_ratio_max", "trust_ratio_min"),
    }
    panels = {title: lines for title, lines in panels.items() if lines}
    heights = [1.7] * len(panels) + [1.2 + 0.13 * min(len(layers), _MOST_LAYER_LABELS)] * bool(layers)
    figure = Figure(figsize=(10, sum(heights) + 0.6), layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axis, (title, lines) in zip(axes, panels.items(), strict=False):
        _draw_lines(axis, title, lines)
        if title == "Update RMS":
            _mark_spikes(axis, ours["rms_max"], spike_threshold)
        if title == "Gradient norm":
            _mark_non_finite(axis, ours)
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    if layers:
        _draw_layers(figure, axes[-1], layers)
    axes[-1].set_xlabel("Step" if layers else "Step (log with per_layer=True for a map of the layers)")
    return figure


def _pick(series: dict[str, Series], *keys: str) -> dict[str, Series]:
    return {key: series[key] for key in keys if key in series}


def _draw_lines(axis: Axes, title: str, lines: dict[str, Series]) -> None:
    for label, series in lines.items():
        steps, values = zip(*sorted(series.items()), strict=True)
        axis.plot(
            steps, values, label=label.replace("$", r"\$"), linewidth=1.2, marker="." * (len(steps) < 20)
        )
    has_positive = any(0 < value < np.inf for series in lines.values() for value in series.values())
    if title in ("Gradient norm", "Trust ratio") and has_positive:
        axis.set_yscale("log")
    axis.set_ylabel(title)
    axis.grid(alpha=0.25)


def _mark_spikes(axis: Axes, rms: Series, threshold: float) -> None:
    axis.axhline(threshold, color="grey", linestyle="--", linewidth=0.8, label=f"threshold {threshold:g}")
    if spikes := {step: value for step, value in rms.items() if value > threshold}:
        axis.scatter(list(spikes), list(spikes.values()), color="crimson", s=22, zorder=3, label="spike")


def _mark_non_finite(axis: Axes, ours: dict[str, Series]) -> None:
    """A line cannot show infinity, and a gap is easy to miss."""
    norms = _pick(ours, "l2_norm", "l2_norm_max").values()
    if steps := sorted(
        {step for series in norms for step, value in series.items() if not np.isfinite(value)}
    ):
        axis.vlines(steps, 0, 1, transform=axis.get_xaxis_transform(), color="crimson", label="not finite")


def _draw_layers(figure: Figure, axis: Axes, layers: dict[str, Series]) -> None:
    names = sorted(layers, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    steps = sorted({step for series in layers.values() for step in series})
    grid = np.ma.masked_invalid([[layers[name].get(step, np.nan) for step in steps] for name in names])
    grid = np.ma.masked_less_equal(grid, 0)
    mesh = axis.pcolormesh(
        steps, range(len(names)), grid, norm=LogNorm() if grid.count() else None, shading="nearest"
    )
    every = -(-len(names) // _MOST_LAYER_LABELS)
    axis.set_yticks(range(0, len(names), every), [name[-40:] for name in names[::every]], fontsize="x-small")
    axis.invert_yaxis()
    figure.colorbar(mesh, cax=axis.inset_axes((1.015, 0, 0.02, 1)), label="L2 norm by layer")
