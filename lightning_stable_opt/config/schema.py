"""What a configuration means, whichever dialect it was written in.

A `where` field is the place in the file, for errors that only show once there is a model or a Trainer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from lightning_stable_opt._moved import forward_names
from lightning_stable_opt.config.errors import ConfigError

forward_names(__name__)

# What YAML can hold, and a checkpoint can load with `weights_only`.
Value: TypeAlias = "bool | int | float | str | list[Value] | dict[str, Value] | None"

SECTIONS = ("optimizer", "optimizers", "scheduler", "lr_scheduler")
FLAGS = ("skip_spikes", "memory_report", "restart_override", "reset_time")
SWITCHES = ("gradient_release", "grad_norms", *FLAGS, "optimizer_in_bwd")
TOP_LEVEL_KEYS = (*SECTIONS, *SWITCHES, "max_duration", "global_train_batch_size", "max_seq_len")


@dataclass(frozen=True)
class RunLength:
    """What the Trainer knows. None and () stand for endless or unknown."""

    total_steps: int | None = None
    # Optimizer steps in each of the first epochs; the last entry holds for all later ones.
    epoch_steps: tuple[int, ...] = ()
    world_size: int = 1
    accumulation: int = 1
    epochs: int | None = None
    # What had passed before the schedules began.
    first_step: int = 0
    first_epoch: int = 0
    # Under automatic optimization, the batches in an epoch; and those in a step, from the Trainer's epoch 0.
    epoch_batches: int | None = None
    step_batches: tuple[int, ...] = (1,)

    def scheduler_steps(self, interval: str | None, frequency: int, span: int | None = None) -> int | None:
        """How often a scheduler is stepped in its first `span` steps or epochs, by default in all."""
        if span is None and (span := self.total_steps if interval == "step" else self.epochs) is None:
            return None
        if interval != "step":
            return (self.first_epoch + span) // frequency - self.first_epoch // frequency
        return self._stepped(self.first_step + span, frequency) - self._stepped(self.first_step, frequency)

    def _stepped(self, steps: int, frequency: int) -> int:
        """Lightning steps a scheduler after a step whose batch number in its epoch `frequency` divides."""
        count, batches = 0, self.epoch_batches
        for epoch, size in enumerate(self.step_batches, 1):
            period = math.lcm(size, frequency)
            if not batches or steps < (epoch_steps := math.ceil(batches / size)):
                break
            epochs = 1 if epoch < len(self.step_batches) else steps // epoch_steps
            # An epoch's last batch always ends a step, even a short one.
            count += epochs * (batches // period + (batches % size > 0 and batches % frequency == 0))
            steps -= epochs * epoch_steps
        return count + steps * size // period

    def steps_in(self, epochs: float) -> int:
        listed = min(int(epochs), len(self.epoch_steps) - 1)
        return sum(self.epoch_steps[:listed]) + int((epochs - listed) * self.epoch_steps[listed])


@dataclass(frozen=True)
class Duration:
    """An `amount` of steps (`ba`), epochs (`ep`) or whole runs (`dur`)."""

    amount: float
    unit: str = "ba"
    from_tokens: bool = field(default=False, compare=False, repr=False)
    where: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.amount:.15g}{self.unit}"

    def steps(self, run: RunLength, total: int | None) -> int:
        if self.unit == "ba" or self.amount == 0:
            return int(self.amount)
        if self.unit == "ep":
            if not run.epoch_steps:
                raise ConfigError(
                    f"{self.where}: {self} needs the length of an epoch, and the training data has none. "
                    "Give the duration in steps."
                )
            return run.steps_in(self.amount)
        if total is None:
            raise endless_run(self.where)
        return int(self.amount * total)


def endless_run(where: str, what: str = "the schedule", key: str = "t_max in steps") -> ConfigError:
    return ConfigError(
        f"{where}: {what} needs the length of the run, which is endless or unknown. "
        f"Set {key}, or the Trainer's max_steps (for a class that advances by epoch, max_epochs)."
    )


@dataclass(frozen=True)
class GroupConfig:
    """Parameters whose name fits one of the shell-style `patterns` get these `arguments`."""

    name: str
    patterns: tuple[str, ...]
    arguments: dict[str, object]
    filter_bias_norm_wd: bool
    where: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class OptimizerConfig:
    target: type
    arguments: dict[str, object]
    groups: tuple[GroupConfig, ...] = ()
    filter_bias_norm_wd: bool = False
    # solo-learn: arguments for tensors of at most one dimension, and the batch size that scales the rates.
    vector_arguments: dict[str, object] = field(default_factory=dict)
    batch_size: int | None = None
    where: str = field(default="", compare=False, repr=False)
    layer_decay: float = 1.0
    layer_stack: tuple[str, ...] = ()  # stacks that follow one another
    parallel_stacks: tuple[tuple[str, ...], ...] = ()  # more such chains, which run beside the first
    chains_stated: bool = field(default=False, compare=False, repr=False)  # by `layer_stack` as a mapping


@dataclass(frozen=True)
class NamedSchedule:
    """One of the formulas in `schedulers.py`."""

    name: str
    t_warmup: Duration
    t_decay: Duration | None = None
    t_max: Duration | None = None
    max_duration: Duration | None = None
    alpha_f: float = 0.0
    power: float = 2.0
    # solo-learn's `warmup_cosine` only.
    warmup_start_lr: float = 0.0
    min_lr: float = 0.0
    interval: str = "step"
    where: str = field(default="", compare=False, repr=False)
    # What `dur` is a share of, where that is not the schedule's own length: `max_duration` beside `t_max`.
    one_dur: Duration | None = None
    num_cycles: float = 0.5
    # `cosine_inverse_sqrt` only.
    t_cosine: Duration | None = None
    t_cooldown: Duration | None = None
    alpha_s: float = 0.0
    warmup_schedule: str = "linear"
    cooldown_schedule: str = "linear"
    label: str | None = field(default=None, compare=False)  # for `LearningRateMonitor`

    @property
    def durations(self) -> list[Duration]:
        parts = (self.t_warmup, self.t_decay, self.t_cosine, self.t_cooldown)
        return [d for d in (*parts, self.t_max, self.max_duration, self.one_dur) if d is not None]


@dataclass(frozen=True)
class ClassSchedule:
    """A subclass of torch's `LRScheduler`. `children` are the `schedulers` of one that combines others."""

    target: type
    arguments: dict[str, object]
    children: tuple["ClassSchedule", ...] = ()
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    where: str = field(default="", compare=False, repr=False)
    length_key: str | None = None  # the argument that gets the run's length from the Trainer
    label: str | None = field(default=None, compare=False)  # for `LearningRateMonitor`
    strict: bool = field(default=True, compare=False)  # whether `monitor` must have been logged
    interval_stated: bool = field(default=True, compare=False, repr=False)

    @property
    def family(self) -> list["ClassSchedule"]:
        """This one and all that it holds."""
        return [self, *(each for child in self.children for each in child.family)]

    @property
    def needs_length(self) -> bool:
        return any(each.length_key for each in self.family)

    @property
    def has_group_lists(self) -> bool:
        """Whether an argument has an entry for each parameter group, whose number depends on the model."""
        arguments = (item for each in self.family for item in each.arguments.items())
        return any(isinstance(value, list) for key, value in arguments if key != "milestones")


Schedule = NamedSchedule | ClassSchedule


@dataclass(frozen=True)
class Entry:
    """An optimizer with its schedule, for the parameters that fit one of `patterns` and of `ndim`."""

    name: str
    optimizer: OptimizerConfig
    scheduler: Schedule | None
    patterns: tuple[str, ...] = ("*",)
    ndim: tuple[int, ...] = ()
    where: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Unread:
    """A key that looks like a training setting of some `kind`, and that we do not read."""

    key: str
    kind: str
    value: float | None = None

    def __str__(self) -> str:
        return self.key if self.value is None else f"{self.key} ({self.value:g})"


@dataclass(frozen=True)
class CallbackConfig:
    """Whether to add a callback, and its arguments. True where it is enabled."""

    enabled: bool
    arguments: dict[str, object] = field(default_factory=dict)
    stated: bool = field(default=False, compare=False, repr=False)

    def __bool__(self) -> bool:
        return self.enabled


@dataclass(frozen=True)
class Config:
    """The result of `load_config`. Loading `resolved`, which holds plain values, gives an equal one.

    For a file with `optimizers`, `optimizer` and `scheduler` are those of its first entry.
    """

    optimizer: OptimizerConfig
    scheduler: Schedule | None
    gradient_release: CallbackConfig
    grad_norms: CallbackConfig
    restart_override: bool
    source: str = field(compare=False)
    resolved: dict[str, Value] = field(compare=False, repr=False)
    _unread: tuple[str, ...] = field(default=(), compare=False, repr=False)  # top-level keys
    optimizers: tuple[Entry, ...] = ()
    reset_time: bool = False
    _unread_settings: tuple[Unread, ...] = field(default=(), compare=False, repr=False)
    _home: str = field(default="", compare=False, repr=False)  # the section that holds ours, if it is nested
    skip_spikes: bool = False
    memory_report: bool = False

    @property
    def entries(self) -> tuple[Entry, ...]:
        """Those of `optimizers`, or one without a name."""
        return self.optimizers or (Entry("", self.optimizer, self.scheduler),)

    def with_entries(self, change: Callable[[Entry], Entry]) -> "Config":
        first, several = change(self.entries[0]), tuple(map(change, self.optimizers))
        return replace(self, optimizer=first.optimizer, scheduler=first.scheduler, optimizers=several)
