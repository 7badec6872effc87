"""A ready-made layout for TensorBoard's Custom Scalars tab."""

import re

from lightning.pytorch.loggers import Logger

from lightning_stable_opt.plugin.compat import both

_LOGGERS = both("loggers", "TensorBoardLogger")
_CHARTS = {
    "Gradients": {
        "L2 norm, and its maximum between rows": "l2_norm(_max)?",
        "L1 norm": "l1_norm",
        "Skipped non-finite tensors": "skipped_tensors",
    },
    "Updates": {"Share of tensors clipped": "clipped_share"},
}
_RATIO_CHARTS = {
    "rms": ("Largest update RMS", "rms_max"),
    "trust_ratio": ("Trust ratio", "trust_ratio_m(in|ax)"),
}


def add_layout(loggers: list[Logger], prefix: str, ratios: set[str], per_layer: bool) -> None:
    """`ratios` holds the kinds that this run's optimizers report, so that no chart is empty."""
    charts = {category: dict(patterns) for category, patterns in _CHARTS.items()}
    charts["Updates"].update(_RATIO_CHARTS[ratio] for ratio in sorted(ratios))
    if per_layer:
        charts["Layers"] = {f"{name} by layer": f"layers/.*/{name}" for name in ("l2_norm", *sorted(ratios))}
    # The leading .* allows for a prefix of the logger's own.
    layout = {
        category: {title: ["Multiline", [f".*{re.escape(prefix)}/{tag}$"]] for title, tag in patterns.items()}
        for category, patterns in charts.items()
    }
    for logger in loggers:
        if isinstance(logger, _LOGGERS):
            logger.experiment.add_custom_scalars(layout)  # type: ignore[attr-defined]
