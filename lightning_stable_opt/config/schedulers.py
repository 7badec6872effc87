"""A schedule as a torch scheduler for one run: a named curve, a class, or several that step as one."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau, SequentialLR

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config.classes import error_of, stand_in_parameter
from lightning_stable_opt.config.errors import ConfigError, first_line
from lightning_stable_opt.config.schema import (
    ClassSchedule,
    Duration,
    NamedSchedule,
    RunLength,
    Schedule,
    endless_run,
)
from lightning_stable_opt.config.source import is_number, walk
from lightning_stable_opt.optim.checks import Group

_NAMES_STEPS = re.compile("(total|training|max|warmup)_steps|steps_per_epoch")
_NAMES_A_SPAN = re.compile("step|iter|milestones|^T_")
_MANY_EPOCHS = 2000
MOST_STEPS_AHEAD = 100_000  # A class can only be asked for its rates by stepping it.
# These take a rate for each group. A subclass may not.
_TAKE_LISTS = (OneCycleLR, CyclicLR)
_RATE_KEYS = ("max_lr", "base_lr")


class Shape(NamedTuple):
    # The share of the way from the final rate to the peak, given the decay's progress x.
    height: Callable[[float, NamedSchedule], float]
    keys: tuple[str, ...]


def _cosine(x: float) -> float:
    return (1 + math.cos(math.pi * x)) / 2


# Ways to fall from 1 to 0.
RAMPS: dict[str, Callable[[float], float]] = {"linear": lambda x: 1 - x, "cosine": _cosine}
_LENGTHS = ("t_warmup", "t_max")
_DECAY = (*_LENGTHS, "alpha_f")
_CYCLES = (*_DECAY, "num_cycles")
SHAPES = {
    "constant_with_warmup": Shape(lambda x, _: 1.0, _LENGTHS),
    "linear_decay_with_warmup": Shape(lambda x, _: 1 - x, _DECAY),
    "cosine_with_warmup": Shape(lambda x, s: _cosine(2 * s.num_cycles * x), _CYCLES),
    "cosine_with_restarts": Shape(lambda x, s: _cosine(s.num_cycles * x % 1 if x < 1 else 1), _CYCLES),
    "polynomial_with_warmup": Shape(lambda x, s: (1 - x) ** s.power, (*_DECAY, "power")),
    "warmup_stable_decay": Shape(lambda x, _: 1 - x, (*_DECAY, "t_decay")),
    "one_minus_sqrt": Shape(lambda x, _: 1 - math.sqrt(x), (*_DECAY, "t_decay")),
    "cosine_inverse_sqrt": Shape(
        lambda x, s: RAMPS[s.cooldown_schedule](x),
        (*_DECAY, "alpha_s", "t_cosine", "t_cooldown", "warmup_schedule", "cooldown_schedule"),
    ),
}


@dataclass(frozen=True)
class Curve:
    """A named schedule with its lengths worked out, in units of its `interval`."""

    schedule: NamedSchedule
    warmup: int
    decay_start: int
    total: int | None
    accumulation: int = 1
    cosine: int = 0  # the length of the first fall of `cosine_inverse_sqrt`

    @classmethod
    def fit(cls, schedule: NamedSchedule, run: RunLength) -> "Curve":
        total = run.total_steps
        for length in (schedule.max_duration, schedule.t_max):
            total = total if length is None else length.steps(run, total)
        one_dur = total if schedule.one_dur is None else schedule.one_dur.steps(run, None)
        warmup = schedule.t_warmup.steps(run, one_dur)
        if total is None:
            if schedule.name != "constant_with_warmup":
                raise endless_run(schedule.where)
            return cls(schedule, warmup, warmup, None)
        if schedule.interval == "epoch":
            per_epoch = Duration(1, "ep", where=schedule.where).steps(run, total)
            warmup, total = warmup // per_epoch, math.ceil(total / per_epoch)
        decay = schedule.t_decay or schedule.t_cooldown
        start = warmup if decay is None else total - decay.steps(run, one_dur)
        cosine = 0 if schedule.t_cosine is None else max(1, schedule.t_cosine.steps(run, one_dur))
        return cls(schedule, warmup, start, total, run.accumulation, cosine)

    def rate(self, peak: float, t: int) -> float:
        """The learning rate after `t` steps, of a group whose configured rate is `peak`."""
        schedule = self.schedule
        is_solo_learn = schedule.name == "warmup_cosine"
        if t < self.warmup:
            # solo-learn reaches the peak one step sooner.
            length = max(1, self.warmup - 1) if is_solo_learn else self.warmup
            first = schedule.warmup_start_lr * self.accumulation + peak * schedule.alpha_s
            if schedule.warmup_schedule == "cosine":
                return peak - (peak - first) * _cosine(t / length)
            return first + (peak - first) * t / length
        top = peak * self._before_decay(min(t, self.decay_start) - self.warmup)
        if self.total is None or t < self.decay_start:
            return top
        x = 1.0 if t >= self.total else (t - self.decay_start) / (self.total - self.decay_start)
        height = SHAPES["cosine_with_warmup" if is_solo_learn else schedule.name].height(x, schedule)
        last = peak * schedule.alpha_f + schedule.min_lr * self.accumulation
        return top if height == 1 else last + (top - last) * height

    def _before_decay(self, t: int) -> float:
        """Half of a cosine's fall, and then the inverse square root that continues it with the same slope."""
        if not self.cosine or t <= 0:
            return 1.0
        alpha, x = self.schedule.alpha_f, t / self.cosine
        if x <= 1:
            return alpha + (1 - alpha) * _cosine(x / 2)
        return (1 + alpha) / 2 / math.sqrt(1 + (x - 1) * math.pi * (1 - alpha) / (1 + alpha))

    def peak_for(self, rate: float, t: int) -> float:
        """The inverse of `rate`, which is linear in the peak. Where that has none, the rate itself."""
        slope = self.rate(1.0, t) - self.rate(0.0, t)
        return max(0.0, (rate - self.rate(0.0, t)) / slope) if slope > 0 else rate


def set_rate(group: Group, rate: float) -> None:
    """A rate that is a tensor stays one: torchao's optimizers and captured CUDA graphs depend on that."""
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


class CurveScheduler(LRScheduler):
    """Sets each group's rate from a `Curve`. Unlike `LambdaLR`, it lets groups be added on the way."""

    def __init__(self, optimizer: Optimizer, curve: Curve) -> None:
        self.curve = curve
        self._first_added = len(optimizer.param_groups)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        self._adopt_added_groups(self.last_epoch - 1)
        return self._rates()

    def move_to(self, t: int) -> None:
        self.last_epoch = t
        groups = self.optimizer.param_groups
        if any("initial_lr" not in group for group in groups):
            for group in groups[: self._first_added]:
                group.setdefault("initial_lr", float(group["lr"]))  # Restored from a run with no scheduler.
            self._adopt_added_groups(t)
        self._last_lr = self._rates()
        for group, rate in zip(groups, self._last_lr, strict=True):
            set_rate(group, float(rate))

    def state_dict(self) -> dict[str, object]:
        # The peaks are in the optimizer's groups, and the curve is made anew from the configuration.
        return {"last_epoch": self.last_epoch, "total": self.curve.total}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.move_to(state_dict.get("last_epoch", 0))

    def _rates(self) -> list[float | Tensor]:
        self.base_lrs = [group["initial_lr"] for group in self.optimizer.param_groups]
        return [self.curve.rate(float(peak), self.last_epoch) for peak in self.base_lrs]

    def _adopt_added_groups(self, t: int) -> None:
        """A fine-tuning callback gives the rate for now, so the curve is scaled to pass through it."""
        for group in self.optimizer.param_groups[self._first_added :]:
            is_new, rate = "initial_lr" not in group, float(group["lr"])
            if is_new and rate == 0:
                warn(
                    "A parameter group was added with a learning rate of 0, and will not train. If the rate "
                    "was derived from another group's at the start of warm-up, pass lr= when adding it."
                )
            # A tensor has rounded the rate that it was given.
            if is_new or not math.isclose(rate, self.curve.rate(float(group["initial_lr"]), t), rel_tol=1e-6):
                group["initial_lr"] = self.curve.peak_for(rate, t)


def build_scheduler(schedule: Schedule, optimizer: Optimizer, run: RunLength) -> LRScheduler:
    if isinstance(schedule, NamedSchedule):
        curve = Curve.fit(schedule, run)
        _warn_of_odd_lengths(curve, run)
        return CurveScheduler(optimizer, curve)
    if schedule.interval == "epoch" and not schedule.interval_stated and (key := _counted_in_steps(schedule)):
        warn(
            f"{schedule.where}: {key} looks like a count of steps, but {schedule.target.__name__} will "
            "advance once an epoch. Add 'interval: step', or 'interval: epoch' if that is what you mean."
        )
    try:
        return instantiate(schedule, optimizer, run, rates_of(optimizer), announces=True)
    except ConfigError:
        raise
    except Exception as error:  # The class may be anybody's.
        raise ConfigError(f"{schedule.where}: {schedule.target.__name__}: {first_line(error)}.") from error


def _warn_of_odd_lengths(curve: Curve, run: RunLength) -> None:
    schedule, total = curve.schedule, curve.total
    if any(duration.from_tokens for duration in schedule.durations):
        inform("A step counts as global_train_batch_size x max_seq_len tokens, which includes padding.")
    if total is None:
        return
    stated = schedule.t_max or schedule.max_duration
    if stated is not None and run.total_steps not in (None, total):
        warn(
            f"{stated.where}: the schedule lasts {total:,} steps, but the Trainer will take "
            f"{run.total_steps:,}. The schedule follows the file; the Trainer decides when to stop."
        )
    problem, last_part = None, "t_cooldown" if curve.cosine else "t_decay"
    if curve.warmup > total:
        problem = f"the warm-up of {curve.warmup:,} outlasts the schedule's {total:,} {schedule.interval}s"
    elif curve.decay_start < curve.warmup:
        problem = f"t_warmup and {last_part} exceed its {total:,} steps, so the decay starts below the peak"
    elif curve.cosine and curve.decay_start < total and curve.rate(1, curve.decay_start) < schedule.alpha_f:
        problem = "the rate falls below alpha_f before the cooldown, which then raises it again"
    if problem:
        warn(f"{schedule.where}: {problem}.")


def _counted_in_steps(schedule: ClassSchedule) -> str | None:
    """An argument that, by its name or its size, was probably meant as a number of steps."""
    for key, value in (item for each in schedule.family for item in each.arguments.items()):
        least = 1 if _NAMES_STEPS.search(key) else _MANY_EPOCHS if _NAMES_A_SPAN.search(key) else math.inf
        if any(type(count) is int and count >= least for _, count in walk(value)):
            return key
    return None


def instantiate(
    schedule: ClassSchedule, optimizer: Optimizer, run: RunLength, rates: list[float], announces: bool = False
) -> LRScheduler:
    """`rates` are the groups' own, from before any scheduler."""

    def create(part: ClassSchedule, length: int | None) -> LRScheduler:
        """`length` is how often this part will be stepped."""
        arguments = part.arguments | _by_group(part, optimizer, rates, announces)
        if key := part.length_key:
            arguments[key] = known.get(key, None if length is None else max(1, length))
            if arguments[key] is None:
                raise endless_run(part.where, part.target.__name__, key)
        if not part.children:
            return part.target(optimizer, **arguments)
        spans = [length] * len(part.children)
        if issubclass(part.target, SequentialLR) and isinstance(ends := arguments.get("milestones"), list):
            bounds = zip([0, *ends], [*ends, length], strict=True)
            spans[: len(ends) + 1] = [end and end - start for start, end in bounds]
        children = list(map(create, part.children, spans))
        return part.target(optimizer=optimizer, schedulers=children, **arguments)

    known = {"steps_per_epoch": None, "max_epochs": run.epochs}
    if run.epoch_steps:
        known["steps_per_epoch"] = run.scheduler_steps("step", schedule.frequency, run.epoch_steps[0])
    return create(schedule, run.scheduler_steps(schedule.interval, schedule.frequency))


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


def _by_group(schedule: ClassSchedule, optimizer: Optimizer, rates: list[float], announces: bool) -> dict:
    """A `max_lr` and `base_lr` for each group, where the class takes that and the groups need it."""
    base = optimizer.defaults.get("lr")
    given: dict[str, Any] = {key: value for key, value in schedule.arguments.items() if key in _RATE_KEYS}
    takes_shares = schedule.target in _TAKE_LISTS and all(map(is_number, given.values()))
    if not (takes_shares and base and set(rates) - {base}):
        return {}
    # A callback may have added groups since.
    shares = [rate / base for rate in rates] + [1.0] * (len(optimizer.param_groups) - len(rates))
    if announces:
        peak = given["max_lr"]
        (warn if max(shares) > 1 and peak != base else inform)(
            f"{schedule.where}: max_lr stands for the optimizer's lr, and the groups keep their proportions: "
            f"they peak at {peak * min(shares):g} to {peak * max(shares):g}, unless a checkpoint has others. "
            f"A group's own lr is its peak where the optimizer's lr is {peak:g} too."
        )
    return {key: [value * share for share in shares] for key, value in given.items()}


def with_peak(schedule: ClassSchedule, peak: float) -> ClassSchedule:
    """With this `max_lr`, for the first group if it is a list. Other rates keep their proportion."""
    arguments, old = dict(schedule.arguments), schedule.arguments.get("max_lr")
    if is_number(old := old[0] if isinstance(old, list) and old else old) and old > 0:
        for key in _RATE_KEYS:
            if isinstance(value := arguments.get(key), list):
                arguments[key] = [each / old * peak for each in value]
            elif is_number(value):
                arguments[key] = value / old * peak
    children = tuple(with_peak(child, peak) for child in schedule.children)
    return replace(schedule, arguments=arguments, children=children)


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
    length = run.scheduler_steps(schedule.interval, schedule.frequency) or MOST_STEPS_AHEAD
    ahead = _rates_ahead(schedule, one.defaults, low, run), _rates_ahead(schedule, other.defaults, high, run)
    seen: list[tuple[float, float]] = []
    # A list with the rate of each group does not fit a copy, and needs no check.
    error_of(lambda: seen.extend(islice(zip(*ahead, strict=True), min(length, MOST_STEPS_AHEAD))))
    a, b = max(seen, key=lambda now: abs(now[0] / low - now[1] / high), default=(low, high))
    if abs(a / low - b / high) > 1e-9:
        warn(
            f"{schedule.where}: {schedule.target.__name__} does not keep the groups' rates in proportion: "
            f"{low:.3g} and {high:.3g} will become {a:.3g} and {b:.3g}. Set a floor such as eta_min or "
            "min_lr to 0. For max_lr, give each entry a 'scheduler' of its own, or each group a rate in a "
            "list. Or use a named schedule such as cosine_with_warmup, whose alpha_f is a share of each rate."
        )


def try_a_step(schedule: ClassSchedule) -> None:
    list(islice(_rates_ahead(schedule, {"momentum": 0.9}, 1.0, RunLength(10**9, (1000,), epochs=10**6)), 2))


def _rates_ahead(schedule: ClassSchedule, defaults: dict, rate: float, run: RunLength) -> Iterator[float]:
    """Step after step, what becomes of this rate in a stand-in for an optimizer with these `defaults`."""
    stand_in = Optimizer([{"params": [stand_in_parameter()], "lr": rate}], dict(defaults))
    scheduler, metric = instantiate(schedule, stand_in, run, [rate]), []
    if isinstance(scheduler, ReduceLROnPlateau):
        # It is told of no progress. `eps` only leaves out changes that are too small to matter.
        scheduler.eps, metric = 0, [0]
    while True:
        yield rates_of(stand_in)[0]
        scheduler.step(*metric)
