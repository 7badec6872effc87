"""Scheduler classes: building one for a run, keeping the groups' rates in proportion, and joining several."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau, SequentialLR

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config.classes import error_of, stand_in_parameter
from lightning_stable_opt.config.errors import ConfigError
from lightning_stable_opt.config.schema import ClassSchedule, RunLength
from lightning_stable_opt.config.source.section import is_number

# Arguments that mean the length of the run.
LENGTH_KEYS = ("total_steps", "T_max", "num_training_steps", "max_steps", "max_iters", "max_epochs")
_NAMES_STEPS = re.compile("(total|training|max|warmup)_steps|steps_per_epoch")
_NAMES_A_SPAN = re.compile("step|iter|milestones|^T_")
_MANY_EPOCHS = 2000
MOST_STEPS_AHEAD = 100_000  # A class can only be asked for its rates by stepping it.
# These take a rate for each group. A subclass may not.
_TAKE_LISTS = (OneCycleLR, CyclicLR)
_RATE_KEYS = ("max_lr", "base_lr")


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


def rates_of(optimizer: Optimizer) -> list[float]:
    """Zero for a class that finds its own rate."""
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def in_proportion(schedule: ClassSchedule, optimizer: Optimizer, rates: Sequence[float]) -> ClassSchedule:
    """With a `max_lr` for each group. `rates` are the groups' own, from before any scheduler."""
    base, arguments = optimizer.defaults.get("lr"), schedule.arguments
    given = {key: value for key in _RATE_KEYS if is_number(value := arguments.get(key))}
    has_lists = any(isinstance(arguments.get(key), list) for key in _RATE_KEYS)
    if schedule.target in _TAKE_LISTS and not has_lists and base and set(rates) - {base}:
        # A callback may have added groups since.
        shares = [rate / base for rate in rates] + [1.0] * (len(optimizer.param_groups) - len(rates))
        arguments = arguments | {key: [value * share for share in shares] for key, value in given.items()}
    children = tuple(in_proportion(child, optimizer, rates) for child in schedule.children)
    return replace(schedule, arguments=arguments, children=children)


def announce(given: ClassSchedule, scaled: ClassSchedule, optimizer: Optimizer) -> None:
    """Say what `in_proportion` did."""
    for children in zip(given.children, scaled.children, strict=True):
        announce(*children, optimizer)
    peak, peaks = given.arguments.get("max_lr"), scaled.arguments.get("max_lr")
    if not (is_number(peak) and isinstance(peaks, list)):
        return
    said = (
        f"{given.where}: max_lr stands for the optimizer's lr, and the groups keep their proportions: "
        f"they peak at {min(peaks):g} to {max(peaks):g}, unless a checkpoint has other rates."
    )
    if max(peaks) > peak and peak != optimizer.defaults["lr"]:
        warn(f"{said} Set the optimizer's lr to {peak:g} too, so that a group's own lr is its peak.")
    else:
        inform(said)


def with_peak(schedule: ClassSchedule, peak: float) -> ClassSchedule:
    """With this `max_lr`, for the first group if it is a list. Other rates keep their proportion."""
    arguments, old = dict(schedule.arguments), schedule.arguments.get("max_lr")
    if is_number(old := old[0] if isinstance(old, list) and old else old) and old > 0:
        for key in _RATE_KEYS:
            if isinstance(value := arguments.get(key), list):
                arguments[key] = [each / old * peak for each in value]
            elif is_number(value):
                arguments[key] = value / old * peak
    return replace(
        schedule, arguments=arguments, children=tuple(with_peak(c, peak) for c in schedule.children)
    )


def warn_if_erased(
    schedule: ClassSchedule, built: Sequence[tuple[Optimizer, list[float]]], run: RunLength
) -> None:
    """Run a copy of the schedule ahead on the lowest and the highest rate, to see if they stay in proportion.

    `built` has the optimizer of each entry that follows this schedule, and its groups' rates before it.
    """
    groups = [(rate, optimizer) for optimizer, rates in built for rate in rates if rate]
    if len({rate for rate, _ in groups}) < 2:
        return
    (low, one), (high, other) = min(groups, key=itemgetter(0)), max(groups, key=itemgetter(0))
    length = min(run.scheduler_steps(schedule.interval, schedule.frequency) or math.inf, MOST_STEPS_AHEAD)
    seen: list[list[float]] = []

    def run_ahead() -> None:
        copies = [_copy_for(schedule, one, low, run), _copy_for(schedule, other, high, run)]
        while len(seen) < length:
            seen.append([rates_of(each.optimizer)[0] for each in copies])
            for each in copies:
                take_step(each)

    error_of(run_ahead)  # A list with the rate of each group does not fit a copy, and needs no check.
    a, b = max(seen, key=lambda now: abs(now[0] / low - now[1] / high), default=(low, high))
    if abs(a / low - b / high) > 1e-9:
        peaked = {each.target for each in (schedule, *schedule.children) if "max_lr" in each.arguments}
        remedy = "Set its floor, such as eta_min or min_lr, to 0"
        if peaked and one.defaults.get("lr") != other.defaults.get("lr"):
            remedy = "Give each entry a 'scheduler' of its own"
        elif peaked - set(_TAKE_LISTS):
            remedy = "Give max_lr as a list with a rate for each group"
        warn(
            f"{schedule.where}: {schedule.target.__name__} does not keep the groups' rates in proportion: "
            f"{low:.3g} and {high:.3g} will become {a:.3g} and {b:.3g}. {remedy}, or use a named schedule "
            "such as cosine_with_warmup, whose alpha_f is a share of each rate."
        )


def _copy_for(schedule: ClassSchedule, optimizer: Optimizer, rate: float, run: RunLength) -> LRScheduler:
    """The scheduler on a stand-in for `optimizer`, with one group at this rate."""
    stand_in = SGD([stand_in_parameter()])
    stand_in.defaults = dict(optimizer.defaults)
    stand_in.param_groups[0].update(optimizer.defaults, lr=rate)
    scheduler = instantiate(in_proportion(schedule, stand_in, [rate]), stand_in, run)
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.eps = 0  # It only leaves out changes that are too small to matter.
    return scheduler


def take_step(scheduler: LRScheduler) -> None:
    """A scheduler that watches a metric is told of no progress."""
    scheduler.step(*([0] if isinstance(scheduler, ReduceLROnPlateau) else []))
