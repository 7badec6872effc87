"""How a file differs from the configuration that a checkpoint holds."""

import dataclasses

from lightning_stable_opt.config.errors import dotted
from lightning_stable_opt.config.schema import SWITCHES, Config, Duration
from lightning_stable_opt.config.source.section import parsed
from lightning_stable_opt.config.source.tree import walk


def differences(saved: Config, current: Config) -> list[str]:
    """Empty if the two mean the same. Otherwise in the keys that the user wrote, where those differ."""
    in_meaning = _compare(_settings(saved), _settings(current))
    return in_meaning and (_compare(_written(saved), _written(current)) or in_meaning)


def _compare(before: dict[str, object], now: dict[str, object]) -> list[str]:
    return [
        f"{key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]


def _written(config: Config) -> dict[str, object]:
    """The switches are left out, since they always follow the file."""
    return {
        dotted(path): parsed(value) if isinstance(value, str) else value
        for path, value in walk(config.resolved)
        if not isinstance(value, dict | list) and path[0] not in SWITCHES and path[-1] not in SWITCHES
    }


def _settings(config: Config) -> dict[str, object]:
    if not config.optimizers:
        return {**_leaves(config.optimizer, "optimizer"), **_leaves(config.scheduler, "scheduler")}
    by_name = {entry.name: entry for entry in config.optimizers}
    return {"optimizers": list(by_name), **_leaves(by_name, "optimizers")}


def _leaves(value: object, name: str) -> dict[str, object]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Duration):
        parts = {
            name if field.name == "arguments" else f"{name}.{field.name}": getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.compare
        }
    elif isinstance(value, dict):
        parts = {f"{name}.{key}": item for key, item in value.items()}
    elif isinstance(value, tuple) and all(map(dataclasses.is_dataclass, value)):
        parts = {f"{name}[{index}]": item for index, item in enumerate(value)}
    else:
        return {name: getattr(value, "__name__", value)}
    return {key: leaf for part, item in parts.items() for key, leaf in _leaves(item, part).items()}
