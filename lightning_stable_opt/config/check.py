"""What the `check` command prints: a configuration in words, its learning rates, and its memory."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_stable_opt._messages import mib
from lightning_stable_opt.backward.ddp import BUCKET_BYTES
from lightning_stable_opt.config import schedulers, schema, unread
from lightning_stable_opt.config.build import build_optimizer
from lightning_stable_opt.config.classes import arguments_of, error_of, stand_in_parameter
from lightning_stable_opt.config.errors import ConfigError
from lightning_stable_opt.config.schedulers import SHAPES, CurveScheduler, build_scheduler
from lightning_stable_opt.config.schema import ClassSchedule, Config, Entry, RunLength, Schedule
from lightning_stable_opt.config.source import is_number, walk
from lightning_stable_opt.optim.base import FusedOptimizer

_STEPS, _EPOCH_STEPS = 10_000, 100
_ASSUMPTIONS = f"unless given, assuming --steps {_STEPS} and --steps-per-epoch {_EPOCH_STEPS}"
# By Lightning's names: the dtype of weights and gradients.
PRECISIONS = {
    **dict.fromkeys(("32-true", "bf16-mixed", "16-mixed"), torch.float32),
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "64-true": torch.float64,
}
STRATEGIES = ("ddp", "fsdp2")
_LARGEST_SHARE = 0.05
_COMPRESSED_BYTES = 1.03  # for each element of a gradient: its code, and its share of a scale
_SAMPLE = 512, 512


def summarise(config: Config, steps: int | None = None, epoch_steps: int | None = None) -> str:
    """`steps` and `epoch_steps` stand for the Trainer. What is assumed in their place is printed."""
    lines = [f"found under: {config._home}"] if config._home else []
    for entry in config.entries:
        own = [*_optimizer_lines(entry.optimizer), f"scheduler: {_schedule_line(entry.scheduler)}"]
        taken = "the rest" if entry.patterns == ("*",) else ", ".join(entry.patterns)
        taken += f", with ndim {' or '.join(map(str, entry.ndim))}" if entry.ndim else ""
        lines += ["\n  ".join([f"entry {entry.name}: {taken}", *own])] if config.optimizers else own
    for key in ("gradient_release", "grad_norms", *schema.FLAGS):
        switch = getattr(config, key)
        arguments = _settings(getattr(switch, "arguments", {}))
        lines.append(f"{key}: {(arguments or 'true') if switch else 'false'}")
    # Without a Trainer, there is no telling whether its settings are in effect.
    trainers = [each for each in config._unread_settings if each.kind in unread.ON_THE_TRAINER]
    unread.warn_unless(config, lambda setting: setting in trainers)
    lists = {
        "for you to give to the Trainer": list(map(str, trainers)),
        "ignored, unless ${...} refers to them": list(config._unread),
    }
    for heading, keys in lists.items():
        lines += textwrap.wrap(f"{heading}: {', '.join(keys)}", 100, subsequent_indent="  ") if keys else []
    if not (steps and epoch_steps) and any(entry.scheduler for entry in config.entries):
        lines += ["", _ASSUMPTIONS]
    for entry in config.entries:
        heading = f"learning rate of {entry.name}:" if entry.name else "learning rate:"
        lines += ["", heading, *_rate_lines(entry, _run_for(entry.scheduler, steps, epoch_steps))]
    return "\n".join(lines)


def in_effect(entry: Entry, optimizer: Optimizer) -> str:
    """One line for the log. It reads the groups, since a checkpoint or the finder may have changed them."""
    groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
    settings = {}
    for key in (key for key in optimizer.defaults if key in groups[0]):
        values = [float(v) if torch.is_tensor(v := group.get(key)) and not v.ndim else v for group in groups]
        numbers = sorted(filter(is_number, values))
        ends = [f"{number:g}" for number in numbers[:1] + numbers[-1:]]
        settings[key] = " to ".join(dict.fromkeys(ends)) or " or ".join(dict.fromkeys(map(str, values)))
    name = type(optimizer).__name__ + (f" as {entry.name}" if entry.name else "")
    return f"Training with {name}: {_settings(settings)}. Scheduler: {_schedule_line(entry.scheduler)}."


def _settings(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in arguments.items())


def _optimizer_lines(config: schema.OptimizerConfig) -> list[str]:
    stack = " beside ".join(map(", then ".join, (config.layer_stack, *config.parallel_stacks))) or "the stack"
    extras = {
        "filter_bias_norm_wd": config.filter_bias_norm_wd,
        "1-D tensors": _settings(config.vector_arguments),
        "layer_decay": config.layer_decay != 1 and f"{config.layer_decay} for each block down {stack}",
    }
    rows = arguments_of(config) | {key: value for key, value in extras.items() if value}
    for group in config.groups:
        own = group.arguments | {"filter_bias_norm_wd": group.filter_bias_norm_wd}
        rows[f"group {group.name} ({', '.join(group.patterns)})"] = _settings(own)
    rows.pop("gradient_release", None)  # It has a line of its own.
    return [f"optimizer: {config.target.__name__}", *(f"  {key}: {value}" for key, value in rows.items())]


def _schedule_line(schedule: Schedule | None) -> str:
    if schedule is None:
        return "none"
    if isinstance(schedule, ClassSchedule):
        keys = {"interval": schedule.interval, "frequency": schedule.frequency, "monitor": schedule.monitor}
        return f"{_call(schedule)}, {_settings({key: value for key, value in keys.items() if value})}"
    solo_learn = ("t_warmup", "warmup_start_lr", "min_lr", "interval")
    own = SHAPES[schedule.name].keys if schedule.name in SHAPES else solo_learn
    values = {key: getattr(schedule, key) for key in own}
    values["max_duration"] = schedule.max_duration or schedule.one_dur
    return f"{schedule.name}, {_settings({key: value for key, value in values.items() if value is not None})}"


def _call(schedule: ClassSchedule) -> str:
    length = {schedule.length_key: "from the Trainer"} if schedule.length_key else {}
    parts = [*map(_call, schedule.children), _settings({**schedule.arguments, **length})]
    return f"{schedule.target.__name__}({', '.join(filter(None, parts))})"


def _run_for(schedule: Schedule | None, steps: int | None, epoch_steps: int | None) -> RunLength:
    """No length is assumed where the file states one, since the two would disagree."""
    if isinstance(schedule, ClassSchedule):
        stated = schedule.arguments.get("total_steps")
        steps = steps or (stated if isinstance(stated, int) else _STEPS)
    elif schedule and {each.unit for each in (schedule.t_max, schedule.max_duration) if each} <= {"dur"}:
        steps = steps or _STEPS
    epoch_steps = epoch_steps or _EPOCH_STEPS
    return RunLength(steps, (epoch_steps,), epochs=steps and math.ceil(steps / epoch_steps))


def _rate_lines(entry: Entry, run: RunLength) -> Iterator[str]:
    config, schedule = entry.optimizer, entry.scheduler
    by_name = {"default": {}, **{group.name: group.arguments for group in config.groups}}
    stand_ins = [{"name": name, **own, "params": [stand_in_parameter()]} for name, own in by_name.items()]
    optimizer = build_optimizer(config, stand_ins, run)

    def row(label: str) -> str:
        groups = optimizer.param_groups
        rates = (f"{g['lr']:.6g}" + (f" ({g['name']})" if len(groups) > 1 else "") for g in groups)
        return f"  {label:<16} {'  '.join(rates)}"

    if schedule is None:
        yield row("every step")
    elif isinstance(schedule, schema.NamedSchedule):
        scheduler = cast(CurveScheduler, build_scheduler(schedule, optimizer, run))
        curve, total = scheduler.curve, scheduler.curve.total or 0
        warmup = 0, curve.warmup // 2, curve.warmup, curve.warmup + curve.cosine
        for t in sorted({*warmup, curve.decay_start, (curve.decay_start + total) // 2, total}):
            if t >= 0 and (curve.total is None or t <= total):
                scheduler.move_to(t)
                yield row(f"{schedule.interval} {t:,}")
    elif schedule.has_group_lists:
        yield "  depends on the model, because the scheduler has a value for each parameter group"
    else:
        schedulers.warn_if_erased(schedule, [(optimizer, schedulers.rates_of(optimizer))], run)
        step = build_scheduler(schedule, optimizer, run).step
        if issubclass(schedule.target, ReduceLROnPlateau):
            yield from (row("at first"), f"  then it depends on {schedule.monitor}")
            return
        last = min(run.scheduler_steps(schedule.interval, 1) or 0, schedulers.MOST_STEPS_AHEAD) - 1
        for t in range(last + 1):
            if t and t % schedule.frequency == 0 and (problem := error_of(step)):
                yield f"  at {schedule.interval} {t:,} the scheduler stops: {problem}"
                return
            if t in (0, 1, last // 10, last // 4, last // 2, 3 * last // 4, last):
                yield row(f"{schedule.interval} {t:,}")


def describe_memory(
    config: Config,
    parameters: int,
    precision: str = "32-true",
    devices: int = 1,
    strategy: str = "ddp",
    largest: int | None = None,
) -> str:
    """`largest` counts the elements of the largest tensor, or under FSDP2 of the largest unit."""
    dtype = PRECISIONS[precision]
    elements = largest or round(_LARGEST_SHARE * parameters)
    replicated = devices > 1 and strategy == "ddp"
    shards = 1 if replicated else devices

    weights = parameters * dtype.itemsize / shards
    rates = {f"entry {entry.name}": _state_bytes(entry.optimizer, {}, dtype) for entry in config.entries}
    rate = max(rates.values())
    state = parameters * rate / shards
    kept, released = weights, elements * dtype.itemsize / shards
    if replicated:
        kept, released = 2 * weights, min(3 * max(released, BUCKET_BYTES), weights)
    chosen, compressed = config.gradient_release.arguments, parameters * _COMPRESSED_BYTES / shards
    released += compressed if chosen.get("compress") else 0
    rows = {"weights": (weights, weights), "state": (state, state), "gradients": (kept, released)}
    rows["total"] = weights + state + kept, weights + state + released

    where = f"each of {devices} devices under {strategy}" if devices > 1 else "one device"
    gathered = ", nor are the one or two units that FSDP2 has gathered" if shards > 1 else ""
    notes = [f"Activations are not counted{gathered}.", f"State takes {rate:.3g} bytes a parameter."]
    for entry in config.entries:
        for group in entry.optimizer.groups:
            name = f"group {group.name}" + (entry.name and f" of {entry.name}")
            rates[name] = _state_bytes(entry.optimizer, group.arguments, dtype)
    notes += [f"In {name} it takes {own:.3g} instead." for name, own in rates.items() if own != rate]
    unit = "unit" if shards > 1 else "tensor"
    if largest is None:
        notes.append(f"The largest {unit} is assumed to have {elements:,} elements (--largest).")
    if replicated:
        notes.append("Without release, DDP's buckets are a second copy of the gradients.")
    if chosen.get("exact", True) and not (chosen.get("two_pass") or chosen.get("optimizer_accumulation")):
        notes.append("Release under clipping by norm, accumulation or 16-mixed needs exact: false.")
    elif chosen.get("exact") is False and chosen.get("compress") is None:
        cases = "Where they cannot be released, and under clipping by norm with accumulation"
        notes.append(f"{cases}, gradients are kept in 8 bits, which adds {mib(compressed)}.")
    lines = [f"memory on {where}, for {parameters:,} parameters in {precision}:"]
    lines.append(f"  {'':<10} {'without release':>16} {'with release':>16}")
    lines += [f"  {name:<10} {mib(one):>16} {mib(other):>16}" for name, (one, other) in rows.items()]
    lines += textwrap.wrap(" ".join(notes), 100, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(lines)


def _state_bytes(config: schema.OptimizerConfig, own: Mapping[str, object], dtype: torch.dtype) -> float:
    """For each parameter, found by stepping one matrix, so that any optimizer class can be asked."""
    weight = torch.nn.Parameter(torch.ones(_SAMPLE, dtype=dtype, device="cpu"))
    weight.grad = torch.ones_like(weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # One group alone is not the optimizer that will train.
        optimizer = build_optimizer(config, [{**own, "params": [weight]}], RunLength())
    if isinstance(optimizer, FusedOptimizer):
        optimizer.backend = "torch"  # which needs neither a GPU nor compiling
    if problem := error_of(optimizer.step):
        trial = f"{config.target.__name__} cannot step a {dtype} matrix on the CPU"
        raise ConfigError(f"{config.where}: the size of the state is unknown, since {trial}: {problem}.")
    tensors = (each for _, each in walk(optimizer.state[weight]) if isinstance(each, torch.Tensor))
    return sum(tensor.nbytes for tensor in tensors if tensor.ndim) / weight.numel()
