"""From the dataclasses to torch objects for a model: its groups, their optimizer, and its scheduler."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config.classes import default_of
from lightning_stable_opt.config.errors import ConfigError, best_guess, first_line
from lightning_stable_opt.config.schedules import Curve, CurveScheduler, instantiate
from lightning_stable_opt.config.schema import (
    GroupConfig,
    NamedSchedule,
    OptimizerConfig,
    RunLength,
    Schedule,
)
from lightning_stable_opt.optim.parameters import plain_name

_SOLO_LEARN_BATCH = 256


def names_by_parameter(module: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Each parameter once, with every name that it has: a tied one has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(plain_name(name))
    return names


def build_groups(config: OptimizerConfig, module: nn.Module) -> list[dict[str, Any]]:
    """Named groups of the trainable parameters, none of them empty.

    The default group comes first, because fine-tuning callbacks derive their rates from the first.
    """
    names = names_by_parameter(module)
    default = GroupConfig("default", ("*",), {}, config.filter_bias_norm_wd)
    members: dict[str, list[nn.Parameter]] = {entry.name: [] for entry in (default, *config.groups)}
    for parameter, aliases in names.items():
        first_match = next(entry for entry in (*config.groups, default) if _fits(entry, aliases))
        members[first_match.name].append(parameter)
    all_names = [name for aliases in names.values() for name in aliases]
    for entry in config.groups:
        # Frozen parameters count here: a pattern for them is no typing error.
        if not _fits(entry, all_names):
            raise _no_match(entry, all_names)
        if not members[entry.name]:
            warn(
                f"{entry.where}: earlier groups take every parameter that this matches; the first match wins."
            )

    groups = []
    for entry in (default, *config.groups):
        ordinary: dict[str, Any] = {"params": [], "name": entry.name, **entry.arguments}
        exempt = {**ordinary, "params": [], "name": f"{entry.name}_no_decay", "weight_decay": 0.0}
        vectors = {**exempt, "params": [], **config.vector_arguments}
        for parameter in members[entry.name]:
            if not parameter.requires_grad:
                continue
            is_vector = not nn.parameter.is_lazy(parameter) and parameter.ndim <= 1
            is_bias = any(name.rpartition(".")[2] == "bias" for name in names[parameter])
            if is_vector and config.vector_arguments:
                vectors["params"].append(parameter)
            elif entry.filter_bias_norm_wd and (is_vector or is_bias):
                exempt["params"].append(parameter)
            else:
                ordinary["params"].append(parameter)
        if exempt["params"]:
            vectors["name"] = f"{entry.name}_1d"
        groups += [group for group in (ordinary, exempt, vectors) if group["params"]]
    if not groups:
        raise ConfigError(f"{config.where}: {type(module).__name__} has no trainable parameters.")
    return groups


def _fits(entry: GroupConfig, names: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in entry.patterns)


def _no_match(entry: GroupConfig, names: list[str]) -> ConfigError:
    pattern = entry.patterns[0]
    modules = {".".join(name.split(".")[:depth]) + ".*" for name in names for depth in (1, 2, 3)}
    candidates = [*names, *(module for module in sorted(modules) if module[:-2] not in names)]
    close = best_guess(pattern, candidates)
    advice = f"Did you mean '{close}'?" if close else f"Their names begin {', '.join(names[:3])}."
    return ConfigError(f"{entry.where}: the pattern '{pattern}' matches no parameter. {advice}")


def build_optimizer(config: OptimizerConfig, groups: list[dict[str, Any]], run: RunLength) -> Optimizer:
    arguments = dict(config.arguments)
    if config.batch_size is not None:
        scale = config.batch_size * run.world_size * run.accumulation / _SOLO_LEARN_BATCH
        arguments["lr"] = default_of(config, "lr") * scale
        groups = [{**group, "lr": group["lr"] * scale} if "lr" in group else group for group in groups]
        rates = {entry.name: entry.arguments.get("lr") for entry in config.groups}
        others = "".join(
            f", {name} {lr * scale:g}" for name, lr in rates.items() if isinstance(lr, int | float)
        )
        inform(
            f"Learning rate {arguments['lr']:g}{others}: the file's, times batch_size {config.batch_size} "
            f"x {run.world_size} processes x {run.accumulation} accumulated batches / {_SOLO_LEARN_BATCH}."
        )
    try:
        return config.target(groups, **arguments)
    except Exception as error:  # The class may be anybody's.
        raise ConfigError(f"{config.where}: {config.target.__name__}: {first_line(error)}.") from error


def build_scheduler(schedule: Schedule, optimizer: Optimizer, run: RunLength) -> LRScheduler:
    if isinstance(schedule, NamedSchedule):
        curve = Curve.fit(schedule, run)
        _remark_on(curve, run)
        return CurveScheduler(optimizer, curve)
    try:
        return instantiate(schedule, optimizer)
    except Exception as error:
        raise ConfigError(f"{schedule.where}: {schedule.target.__name__}: {first_line(error)}.") from error


def _remark_on(curve: Curve, run: RunLength) -> None:
    schedule, total = curve.schedule, curve.total
    if any(duration.from_tokens for duration in schedule.durations):
        inform(
            "Durations in tokens are counted as global_train_batch_size x max_seq_len for each step. "
            "That is approximate where padding is not counted."
        )
    if total is None:
        return
    stated = schedule.t_max or schedule.max_duration
    if stated is not None and run.total_steps not in (None, total):
        warn(
            f"{stated.where}: the schedule lasts {total:,} steps, but the Trainer will take "
            f"{run.total_steps:,}. The schedule follows the file; the Trainer decides when to stop."
        )
    if curve.warmup > total:
        warn(
            f"{schedule.where}: the warm-up of {curve.warmup:,} "
            f"outlasts the schedule's {total:,} {schedule.interval}s."
        )
    elif curve.decay_start < curve.warmup:
        warn(
            f"{schedule.where}: t_warmup and t_decay together exceed the schedule's {total:,} steps, "
            "so the rate starts its decay below the peak."
        )
