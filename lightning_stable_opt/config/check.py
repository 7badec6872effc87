"""What the `check` command prints: a configuration in words, and its learning rate at a few points."""

import inspect
import math
import textwrap
import warnings
from collections.abc import Mapping

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_stable_opt.config import unread
from lightning_stable_opt.config.build import build_optimizer, build_scheduler
from lightning_stable_opt.config.classes import parameters_of, stand_in_parameter
from lightning_stable_opt.config.errors import first_line
from lightning_stable_opt.config.schedules import SHAPES, CurveScheduler
from lightning_stable_opt.config.schema import (
    CallbackConfig,
    ClassSchedule,
    Config,
    Entry,
    NamedSchedule,
    OptimizerConfig,
    RunLength,
    Schedule,
)

_ASSUMED_STEPS = 10_000
_ASSUMED_EPOCH_STEPS = 100
# A scheduler class can only be asked by stepping it.
_MOST_REPLAYED = 100_000


def summarise(config: Config, steps: int | None = None, epoch_steps: int | None = None) -> str:
    """`steps` and `epoch_steps` stand for the Trainer. What is assumed in their place is printed."""
    lines = [f"found under: {config._home}"] if config._home else []
    for entry in config.entries:
        own = [*_optimizer_lines(entry.optimizer), f"scheduler: {_schedule_line(entry.scheduler)}"]
        lines += [_entry_line(entry), *(f"  {line}" for line in own)] if config.optimizers else own
    lines += [
        f"gradient_release: {_switch(config.gradient_release)}",
        f"grad_norms: {_switch(config.grad_norms)}",
        f"skip_spikes: {str(config.skip_spikes).lower()}",
        f"restart_override: {str(config.restart_override).lower()}",
        f"reset_time: {str(config.reset_time).lower()}",
    ]
    # Without a Trainer, there is no telling whether its settings are in effect.
    trainers = [each for each in config._unread_settings if each.kind in unread.ON_THE_TRAINER]
    unread.warn_unless(config, lambda setting: setting in trainers)
    lists = {
        "for you to give to the Trainer": list(map(str, trainers)),
        "ignored, unless ${...} refers to them": list(config._unread),
    }
    for heading, keys in lists.items():
        lines += textwrap.wrap(f"{heading}: {', '.join(keys)}", 100, subsequent_indent="  ") if keys else []
    for entry in config.entries:
        lines += ["", *_preview(entry, steps, epoch_steps)]
    return "\n".join(lines)


def _entry_line(entry: Entry) -> str:
    taken = "the rest" if entry.patterns == ("*",) else ", ".join(entry.patterns)
    ndim = f", with ndim {' or '.join(map(str, entry.ndim))}" if entry.ndim else ""
    return f"entry {entry.name}: {taken}{ndim}"


def _settings(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in arguments.items())


def _switch(callback: CallbackConfig) -> str:
    return (_settings(callback.arguments) or "true") if callback else "false"


def _optimizer_lines(config: OptimizerConfig) -> list[str]:
    defaults = {name: parameter.default for name, parameter in parameters_of(config.target)[0].items()}
    defaults.pop("gradient_release", None)  # It has a line of its own.
    arguments = {**defaults, **config.arguments}
    lines = [f"optimizer: {config.target.__name__}"]
    lines += [f"  {key}: {value}" for key, value in arguments.items() if value is not inspect.Parameter.empty]
    if config.filter_bias_norm_wd:
        lines.append("  biases and 1-D tensors: weight_decay=0.0")
    if config.vector_arguments:
        lines.append(f"  1-D tensors: {_settings(config.vector_arguments)}")
    if config.layer_decay != 1:
        stack = ", ".join(config.layer_stack) or "the model's stack"
        lines.append(f"  layer_decay: {config.layer_decay} for each block of {stack}, from the top down")
    for entry in config.groups:
        own = dict(entry.arguments)
        if entry.filter_bias_norm_wd != config.filter_bias_norm_wd:
            own["filter_bias_norm_wd"] = entry.filter_bias_norm_wd
        lines.append(f"  group {entry.name} ({', '.join(entry.patterns)}): {_settings(own)}")
    return lines


def _schedule_line(schedule: Schedule | None) -> str:
    if schedule is None:
        return "none"
    if isinstance(schedule, ClassSchedule):
        keys = {"interval": schedule.interval, "frequency": schedule.frequency, "monitor": schedule.monitor}
        return f"{_call(schedule)}, {_settings({key: value for key, value in keys.items() if value})}"
    own = SHAPES[schedule.name].keys if schedule.name in SHAPES else ("warmup_start_lr", "min_lr", "interval")
    values = {key: getattr(schedule, key) for key in ("t_warmup", *own, "t_max")}
    values["max_duration"] = schedule.max_duration or schedule.one_dur
    return f"{schedule.name}, {_settings({key: value for key, value in values.items() if value is not None})}"


def _call(schedule: ClassSchedule) -> str:
    length = {schedule.length_key: "from the Trainer"} if schedule.length_key else {}
    parts = [*map(_call, schedule.children), _settings({**schedule.arguments, **length})]
    return f"{schedule.target.__name__}({', '.join(filter(None, parts))})"


def _preview(entry: Entry, steps: int | None, epoch_steps: int | None) -> list[str]:
    config, schedule = entry.optimizer, entry.scheduler
    run, assumptions = _assume_run(schedule, steps, epoch_steps)
    groups = {"default": {}, **{group.name: group.arguments for group in config.groups}}
    stand_ins = [{"name": name, **own, "params": [stand_in_parameter()]} for name, own in groups.items()]
    optimizer = build_optimizer(config, stand_ins, run)
    heading = f"learning rate of {entry.name}" if entry.name else "learning rate"
    heading += f", assuming {' and '.join(assumptions)}:" if assumptions else ":"
    return [heading, *_rate_lines(schedule, optimizer, run)]


def _assume_run(
    schedule: Schedule | None, steps: int | None, epoch_steps: int | None
) -> tuple[RunLength, list[str]]:
    assumptions = []
    needs_steps = needs_epochs = False
    if isinstance(schedule, NamedSchedule):
        lengths = (schedule.t_max, schedule.max_duration)
        needs_steps = all(length is None or length.unit == "dur" for length in lengths)
        needs_epochs = any(duration.unit == "ep" for duration in schedule.durations)
    elif schedule is not None and not issubclass(schedule.target, ReduceLROnPlateau):
        if steps is None and isinstance(stated := schedule.arguments.get("total_steps"), int):
            steps = stated
        needs_steps, needs_epochs = (
            True,
            schedule.interval == "epoch" or "epoch" in (schedule.length_key or ""),
        )
    if steps is None and needs_steps:
        steps = _ASSUMED_STEPS
        assumptions.append(f"{steps:,} steps (--steps)")
    if epoch_steps is None and needs_epochs:
        assumptions.append(f"{_ASSUMED_EPOCH_STEPS} steps in an epoch (--steps-per-epoch)")
    epoch_steps = epoch_steps or _ASSUMED_EPOCH_STEPS
    return RunLength(steps, (epoch_steps,), epochs=steps and math.ceil(steps / epoch_steps)), assumptions


def _rate_lines(schedule: Schedule | None, optimizer: Optimizer, run: RunLength) -> list[str]:
    def row(label: str) -> str:
        groups = optimizer.param_groups
        rates = (f"{g['lr']:.6g}" + (f" ({g['name']})" if len(groups) > 1 else "") for g in groups)
        return f"  {label:<16} {'  '.join(rates)}"

    if schedule is None:
        return [row("every step")]
    if isinstance(schedule, ClassSchedule) and schedule.has_group_lists:
        return ["  depends on the model, because the scheduler has a value for each parameter group"]
    scheduler = build_scheduler(schedule, optimizer, run)
    if isinstance(schedule, ClassSchedule) and isinstance(scheduler, ReduceLROnPlateau):
        return [row("at first"), f"  then it depends on {schedule.monitor}"]

    lines = []
    if isinstance(scheduler, CurveScheduler):
        curve = scheduler.curve
        total = curve.total or 0
        middle = (curve.decay_start + total) // 2
        points = {0, curve.warmup // 2, curve.warmup, max(0, curve.decay_start), max(0, middle), total}
        points.add(curve.warmup + curve.cosine)
        for t in sorted(t for t in points if curve.total is None or t <= total):
            scheduler.move_to(t)
            lines.append(row(f"{schedule.interval} {t:,}"))
        return lines

    assert isinstance(schedule, ClassSchedule) and run.total_steps is not None
    total = math.ceil(run.total_steps / (run.epoch_steps[0] if schedule.interval == "epoch" else 1))
    last = min(total, _MOST_REPLAYED) - 1
    shown = {0, min(1, last), last // 10, last // 4, last // 2, 3 * last // 4, last}
    for t in range(last + 1):
        if t and t % schedule.frequency == 0 and (problem := _advance(scheduler)):
            return [*lines, f"  at {schedule.interval} {t:,} the scheduler stops: {problem}"]
        if t in shown:
            lines.append(row(f"{schedule.interval} {t:,}"))
    return lines


def _advance(scheduler: LRScheduler) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch objects that the optimizer has not stepped.
            scheduler.step()
    except Exception as error:  # As OneCycleLR does past its last step.
        return first_line(error)
    return None
