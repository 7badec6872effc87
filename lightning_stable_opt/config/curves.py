"""The named learning-rate schedules, and the torch scheduler that follows one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config.schema import Duration, NamedSchedule, RunLength, endless_run
from lightning_stable_opt.optim.checks import Group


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
