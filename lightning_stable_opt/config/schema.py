"""What a configuration means, whichever dialect it was written in.

A `where` field is the place in the file, for errors that only show once there is a model or a Trainer.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from lightning_stable_opt.config.errors import ConfigError

# What YAML can hold, and a checkpoint can load with `weights_only`.
Value: TypeAlias = "bool | int | float | str | list[Value] | dict[str, Value] | None"

SECTIONS = ("optimizer", "scheduler", "lr_scheduler")
SWITCHES = ("gradient_release", "grad_norms", "restart_override", "optimizer_in_bwd")
TOP_LEVEL_KEYS = (*SECTIONS, *SWITCHES, "max_duration", "global_train_batch_size", "max_seq_len")


@dataclass(frozen=True)
class RunLength:
    """What the Trainer knows. None and () stand for endless or unknown."""

    total_steps: int | None = None
    # Optimizer steps in each of the first epochs; the last entry holds for all later ones.
    epoch_steps: tuple[int, ...] = ()
    world_size: int = 1
    accumulation: int = 1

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


def endless_run(where: str) -> ConfigError:
    return ConfigError(
        f"{where}: the schedule needs the length of the run, which is endless or unknown. "
        "Set scheduler.t_max or max_duration in steps, or Trainer(max_steps=...)."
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


@dataclass(frozen=True)
class NamedSchedule:
    """One of the formulas in `schedules.py`."""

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

    @property
    def durations(self) -> list[Duration]:
        return [d for d in (self.t_warmup, self.t_decay, self.t_max, self.max_duration) if d is not None]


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

    @property
    def has_group_lists(self) -> bool:
        """Whether an argument has an entry for each parameter group, whose number depends on the model."""
        own = any(isinstance(value, list) for key, value in self.arguments.items() if key != "milestones")
        return own or any(child.has_group_lists for child in self.children)


Schedule = NamedSchedule | ClassSchedule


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
    """The result of `load_config`. Loading `resolved`, which holds plain values, gives an equal one."""

    optimizer: OptimizerConfig
    scheduler: Schedule | None
    gradient_release: CallbackConfig
    grad_norms: CallbackConfig
    restart_override: bool
    source: str = field(compare=False)
    resolved: dict[str, Value] = field(compare=False, repr=False)
    _unread: tuple[str, ...] = field(default=(), compare=False, repr=False)  # top-level keys
