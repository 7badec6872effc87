"""A ready-made layout for TensorBoard's Custom Scalars tab."""

import re

from lightning.pytorch.loggers import Logger

from lightning_stable_opt.plugin.compat import both

_LOGGERS = both("loggers", "TensorBoardLogger")
_CHARTS = {
    "Gradients": {
        "L2 norm, and its maximum between rows": "l2_norm(_max)?",
        "L1 norm": "l1_norm",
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
        names = ["l2_norm", "weight_norm", *["update_ratio"] * has_updates, *sorted(ratios)]
        charts["Layers"] = {f"{name} by layer": f"layers/.*/{name}" for name in names}
    # The leading .* allows for a prefix of the logger's own.
    layout = {
        category: {title: ["Multiline", [f".*{re.escape(prefix)}/{tag}$"]] for title, tag in patterns.items()}
        for category, patterns in charts.items()
    }
    for logger in loggers:
        if isinstance(logger, _LOGGERS):
            logger.experiment.add_custom_scalars(layout)  # type: ignore[attr-defined]
