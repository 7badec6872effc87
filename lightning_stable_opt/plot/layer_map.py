"""The map of the layers: each one's gradient norm against its own median, so that a faulty one stands out."""

import math
import re
from itertools import takewhile

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure

from lightning_stable_opt.plot.logs import LoggedRun, Series

_MOST_LABELS = 48
_LONGEST_LABEL = 48
_MOST_ROWS, _MOST_COLUMNS = 300, 200  # so that no cell is thinner than a pixel, and lost
_LEAST_RANGE, _MOST_RANGE = 10.0, 100.0  # of the colours, as a factor on either side of the median
# Without the darkest ends, which look too much like black.
_COLOURS = ListedColormap(colormaps["RdBu_r"](np.linspace(0.1, 0.9, 255))).with_extremes(
    over="black", bad="lightgrey"
)


def norms_by_layer(ours: dict[str, Series], labels: dict[str, str]) -> dict[str, Series]:
    """In the model's order, if that was recorded. Maxima since the last row, if those were logged."""
    found: dict[str, Series] = {}
    for kind in ("l2_norm", "l2_norm_max"):
        matches = ((re.fullmatch(f"layers/(.+)/{kind}", key), series) for key, series in ours.items())
        found |= {match[1]: found.get(match[1], {}) | series for match, series in matches if match}
    by_name = sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    return {name: found[name] for name in [*labels.values(), *by_name] if name in found}


def height(layers: dict[str, Series]) -> float:
    return 1.2 + 0.12 * min(len(layers), _MOST_LABELS)


def shortened(name: str) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"


def draw(figure: Figure, axis: Axes, layers: dict[str, Series], run: LoggedRun) -> None:
    steps = sorted({step for series in layers.values() for step in series})
    growth = np.array([_over_median(series, steps) for series in layers.values()])
    # A cell covers the steps since the row before. Where there are too many, it shows the largest of several.
    step_edges = np.array([steps[0] - (steps[1] - steps[0] if steps[1:] else 1), *steps]) + 0.5
    rows, columns = _starts(len(layers), _MOST_ROWS), _starts(len(steps), _MOST_COLUMNS)
    cells = np.fmax.reduceat(np.fmax.reduceat(growth, rows, axis=0), columns, axis=1)
    reach = np.clip(cells[np.isfinite(cells)].max(initial=1), _LEAST_RANGE, _MOST_RANGE)
    # Only what is not finite lies above the colours' range, and so is black.
    cells = np.where(np.isinf(cells), 2 * reach, cells.clip(1 / reach, 0.999 * reach))
    mesh = axis.pcolormesh(
        step_edges[[*columns, -1]],
        np.array([*rows, len(layers)]) - 0.5,
        cells,
        norm=LogNorm(1 / reach, reach),
        cmap=_COLOURS,
    )
    title = "Gradient norm / the layer's median\n(black: not finite; grey: no gradient)"
    figure.colorbar(mesh, cax=axis.inset_axes((1.015, 0, 0.02, 1)), label=title, format="%g×")

    places = {name: place for place, name in enumerate(layers)}
    blamed = [
        (spike.step, places[label])
        for spike in run.spikes
        if spike.layer is not None and (label := run.labels.get(spike.layer, spike.layer)) in places
    ]
    if blamed:
        x, y = zip(*blamed, strict=True)
        axis.scatter(x, y, s=170, facecolors="none", edgecolors="darkorange", lw=1.5, clip_on=False)
    _label_rows(axis, list(layers), [place for _, place in blamed])
    axis.set_ylim(len(layers) - 0.5, -0.5)


def _over_median(series: Series, steps: list[int]) -> np.ndarray:
    """Infinite where the norm is not finite, and NaN where there was no gradient."""
    norms = np.array([series.get(step, 0.0) for step in steps])
    finite = np.isfinite(norms)
    known = finite & (norms > 0)
    with np.errstate(all="ignore"):
        ratios = np.minimum(norms / (np.quantile(norms[known], 0.5) if known.any() else 1), _MOST_RANGE)
    return np.select([known, ~finite], [ratios, math.inf], math.nan)


def _starts(count: int, most: int) -> list[int]:
    return list(range(0, count, math.ceil(count / most)))


def _label_rows(axis: Axes, names: list[str], blamed: list[int]) -> None:
    """As many as fit, and first those of the layers that a spike names."""
    every = math.ceil(len(names) / _MOST_LABELS)
    places: list[int] = []
    for place in dict.fromkeys([*blamed, *range(len(names))]):
        if all(abs(place - other) >= every for other in places):
            places.append(place)
    parents = zip(*(name.split(".")[:-1] for name in names), strict=False)
    common = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, parents))
    texts = [shortened(names[place].removeprefix(f"{common}.")) for place in places]
    axis.set_yticks(places, texts, fontsize="x-small", parse_math=False)
    axis.set_ylabel(f"Layers of {shortened(common)}" if common else "Layers", parse_math=False)
    for place, label in zip(places, axis.get_yticklabels(), strict=True):
        if place in blamed:
            label.set(color="crimson", fontweight="bold")
