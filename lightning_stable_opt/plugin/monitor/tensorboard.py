"""What only TensorBoard can show: a layout for its Custom Scalars tab, and spikes in its Text tab."""

import re
import textwrap

from lightning.pytorch.loggers import Logger

from lightning_stable_opt.plugin.compat import both

_LOGGERS = both("loggers", "TensorBoardLogger")
_CHARTS = {
    "Gradients": {
        "L2 norm, and its maximum between rows": "l2_norm(_max)?",
        "L1 norm": "l1_norm",
        "Spikes so far": "spikes",
    },
    "Weights": {"L2 norm of the weights": "weight_norm"},
}
_UPDATE_CHARTS = {
    "Update over weights": "update_ratio",
    "Share of tensors clipped": "clipped_share",
    "Skipped non-finite tensors": "skipped_tensors",
}
_RATIO_CHARTS = {
    "rms": ("Largest update RMS", "rms_max"),
    "trust_ratio": ("Trust ratio", "trust_ratio_m(in|ax)"),
}


def add_layout(
    loggers: list[Logger], prefix: str, ratios: set[str], has_updates: bool, per_layer: bool
) -> None:
    """`ratios` and `has_updates` say what this run's optimizers report, so that no chart is empty."""
    charts = {category: dict(patterns) for category, patterns in _CHARTS.items()}
    if has_updates:
        charts["Updates"] = _UPDATE_CHARTS | dict(_RATIO_CHARTS[ratio] for ratio in sorted(ratios))
    if per_layer:
        names = ["l2_norm", "l2_norm_max", "weight_norm", *["update_ratio"] * has_updates, *sorted(ratios)]
        charts["Layers"] = {f"{name} by layer": f"layers/.*/{name}" for name in names}
    # The leading .* allows for a prefix of the logger's own.
    layout = {
        category: {title: ["Multiline", [f".*{re.escape(prefix)}/{tag}$"]] for title, tag in patterns.items()}
        for category, patterns in charts.items()
    }
    for logger in loggers:
        if isinstance(logger, _LOGGERS):
            logger.experiment.add_custom_scalars(layout)  # type: ignore[attr-defined]


def add_spike(loggers: list[Logger], step: int, text: str) -> None:
    # TensorBoard reads Markdown, and shows an indented block as it is.
    block = textwrap.indent(textwrap.fill(text, 80, break_long_words=False, break_on_hyphens=False), "    ")
    for logger in loggers:
        if isinstance(logger, _LOGGERS):
            logger.experiment.add_text("spikes", block, step)  # type: ignore[attr-defined]
