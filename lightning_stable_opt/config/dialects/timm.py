"""timm's flat form, recognised by a top-level `opt` and refused with the equivalent block."""

import contextlib

import yaml

from lightning_stable_opt.config.errors import ConfigError, folded
from lightning_stable_opt.config.source import Document

_SCHEDULES = {"cosine": "cosine_with_warmup", "poly": "polynomial_with_warmup"}


def refuse_timm(document: Document) -> None:
    """timm's keys lie among all others and lean on its script's defaults, so they are not guessed at."""
    if not isinstance(document.whole.get("opt"), str):
        return
    keys = ("opt", "lr", "weight_decay", "momentum", "opt_eps", "opt_betas", "sched", "min_lr")
    flat = document.read(*keys, "epochs", "warmup_epochs")
    name = folded(flat.text("opt"))
    optimizer: dict[str, object] = {"name": "sgd" if name in ("momentum", "nesterov") else name}
    if optimizer["name"] == "sgd":
        optimizer.update(momentum=0.9, nesterov=name != "momentum")
    takes_momentum = optimizer["name"] in ("sgd", "rmsprop") or "lar" in name
    for key in ("lr", "weight_decay", "momentum") if takes_momentum else ("lr", "weight_decay"):
        if key in flat:
            optimizer[key] = flat.get(key)
    optimizer.update({key[4:]: flat.get(key) for key in ("opt_eps", "opt_betas") if key in flat})
    block = {"optimizer": {**optimizer, "filter_bias_norm_wd": True}}
    if named := _SCHEDULES.get(str(flat.get("sched", ""))):
        lengths = {"t_warmup": "warmup_epochs", "t_max": "epochs"}
        block["scheduler"] = {"name": named}
        block["scheduler"].update(
            {ours: f"{flat.get(key)}ep" for ours, key in lengths.items() if key in flat}
        )
        with contextlib.suppress(ConfigError, ZeroDivisionError):
            block["scheduler"]["alpha_f"] = round(flat.number("min_lr") / flat.number("lr"), 8)
    raise flat.error(
        "opt",
        "this is timm's flat form, which is not read. Add the equivalent block, whose warm-up starts "
        f"from 0 and is followed by the whole decay:\n\n{yaml.safe_dump(block, sort_keys=False)}",
    )
