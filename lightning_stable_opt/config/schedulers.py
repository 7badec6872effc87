"""Scheduler classes: building one for a run, and letting several entries' schedulers step as one."""

import math
import re

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, SequentialLR

from lightning_stable_opt.config.errors import ConfigError
from lightning_stable_opt.config.schema import ClassSchedule, RunLength

# Arguments that mean the length of the run.
LENGTH_KEYS = ("total_steps", "T_max", "num_training_steps", "max_steps", "max_iters", "max_epochs")
_NAMES_STEPS = re.compile("(total|training|max|warmup)_steps|steps_per_epoch")
_NAMES_A_SPAN = re.compile("step|iter|milestones|^T_")
_MANY_EPOCHS = 2000


def instantiate(schedule: ClassSchedule, optimizer: Optimizer, run: RunLength) -> LRScheduler:
    length = run.scheduler_steps(schedule.interval, schedule.frequency)
    in_epoch = (
        run.scheduler_steps("step", schedule.frequency, run.epoch_steps[0]) if run.epoch_steps else None
    )
    known = {"steps_per_epoch": in_epoch, "max_epochs": run.epochs}
    return _instantiate(schedule, optimizer, known, None if length is None else max(1, length))


def counted_in_steps(schedule: ClassSchedule) -> str | None:
    """An argument that, by its name or its size, was probably meant as a number of steps."""
    for key, value in schedule.arguments.items():
        counts = [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]
        least = 1 if _NAMES_STEPS.search(key) else _MANY_EPOCHS if _NAMES_A_SPAN.search(key) else math.inf
        if counts and max(counts) >= least:
            return key
    return next(filter(None, map(counted_in_steps, schedule.children)), None)


def _instantiate(
    schedule: ClassSchedule, optimizer: Optimizer, known: dict[str, int | None], length: int | None
) -> LRScheduler:
    """`length` is how often this scheduler will be stepped."""
    arguments = dict(schedule.arguments)
    if key := schedule.length_key:
        arguments[key] = known.get(key, length)
        if arguments[key] is None:
            raise ConfigError(
                f"{schedule.where}: {schedule.target.__name__} needs the length of the run, which is endless "
                f"or unknown. Set {key}, or the Trainer's max_steps (max_epochs with interval: epoch)."
            )
    if not schedule.children:
        return schedule.target(optimizer, **arguments)
    spans = [length] * len(schedule.children)
    if issubclass(schedule.target, SequentialLR) and isinstance(ends := arguments.get("milestones"), list):
        for at, start in enumerate([0, *ends][: len(spans)]):
            end = ends[at] if at < len(ends) else length
            spans[at] = end and max(1, end - start)
    children = [
        _instantiate(c, optimizer, known, span) for c, span in zip(schedule.children, spans, strict=False)
    ]
    return schedule.target(optimizer=optimizer, schedulers=children, **arguments)


class JointScheduler(LRScheduler):
    """The schedulers of those parts of a combined optimizer that advance at the same moments."""

    def __init__(self, optimizer: Optimizer, parts: dict[str, LRScheduler]) -> None:
        # Not torch's own, which would take a first step: the parts have taken theirs.
        self.optimizer, self.parts = optimizer, parts

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return next(iter(self.parts.values())).last_epoch

    def step(self, *metric: float) -> None:  # type: ignore[override]
        for part in self.parts.values():
            part.step(*metric)  # type: ignore[arg-type]

    def get_last_lr(self) -> list:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, object]:
        return {"entries": {name: part.state_dict() for name, part in self.parts.items()}}

    def load_state_dict(self, state_dict: dict) -> None:
        for name, state in state_dict.get("entries", {}).items():
            if name in self.parts:
                self.parts[name].load_state_dict(state)
