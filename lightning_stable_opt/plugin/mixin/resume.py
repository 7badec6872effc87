"""Resuming where the file and the checkpoint may disagree: the checkpoint wins, unless `restart_override`."""

import copy
import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config import ConfigError
from lightning_stable_opt.config.build import names_by_parameter
from lightning_stable_opt.config.schedules import Curve, CurveScheduler
from lightning_stable_opt.config.schema import Config, Duration, NamedSchedule, Schedule
from lightning_stable_opt.plugin.compat import forget_train_data
from lightning_stable_opt.plugin.mixin import record
from lightning_stable_opt.plugin.mixin.run_length import describe_run


@dataclass(frozen=True)
class Built:
    """An optimizer as it was made, before Lightning loads a checkpoint into it."""

    config: Config
    optimizer: str
    groups: list[list[str]]
    settings: list[dict[str, object]]

    @classmethod
    def of(cls, config: Config, optimizer: Optimizer, module: nn.Module) -> "Built":
        names = names_by_parameter(module)
        groups = optimizer.param_groups
        return cls(
            config,
            type(optimizer).__name__,
            [[names[parameter][0] for parameter in group["params"]] for group in groups],
            [copy.deepcopy({key: group[key] for key in group if key != "params"}) for group in groups],
        )


class Resume:
    """One resume. `config` is the side that wins; `built` is given where the optimizer already exists."""

    def __init__(self, current: Config, checkpoint: dict[str, Any], built: Built | None) -> None:
        self._record: record.Record = checkpoint.get(record.KEY, {})
        saved = record.config_in(self._record) if "config" in self._record else None
        changes = ", ".join(_differences(saved, current)) if saved else ""
        # With nothing changed there is nothing to override, and a scheduler keeps what it has learned.
        self._restarts = current.restart_override and (saved is None or bool(changes))
        self._saved = saved
        self.config = saved if saved and changes and not self._restarts else current
        self._scheduler_state = dict(next(iter(checkpoint.get("lr_schedulers", ())), {}))
        self._has_loader_state = "combined_loader" in checkpoint.get("loops", {}).get("fit_loop", {}).get(
            "state_dict", {}
        )
        # Lightning is yet to restore from these two lists, so `fit_state_to` edits them in place.
        self._pending = [checkpoint.get(key, []) for key in ("optimizer_states", "lr_schedulers")]

        if self._restarts:
            inform(
                f"restart_override: {current.source} replaces the checkpoint's hyperparameters "
                f"({changes or 'all'})."
            )
        elif changes or saved is None:
            found = f"differs from the checkpoint ({changes})" if saved else "was not saved in the checkpoint"
            warn(
                f"{current.source} {found}. The checkpoint's hyperparameters win. "
                "Set restart_override: true to use the file's and keep the moments."
            )
        if built is not None:
            self._check_structure(built)
            self.fit_state_to(built)

    @property
    def saved_class(self) -> str | None:
        return self._record.get("optimizer")

    def keep_loader_position(self, trainer: Trainer) -> None:
        """Asking for the run's length has started the loaders, before Lightning could restore their state."""
        if self._has_loader_state:
            forget_train_data(trainer)

    def expect_saved_precision(self, optimizer: Optimizer) -> None:
        """`finish` will put the file's back, so the optimizer need not warn that the checkpoint's wins."""
        for group in optimizer.param_groups if self._restarts else ():
            group.update({"state_dtype": None} if "state_dtype" in group else {})

    def fit_state_to(self, built: Built) -> None:
        """Check that the saved state can go into this optimizer, and drop what the file overrides."""
        self._check_class(built)
        (optimizer_states, scheduler_states), self._pending = self._pending, [[], []]
        if not self._restarts:
            return
        scheduler_states.clear()
        before = self._record.get("groups")
        if optimizer_states and before is not None and before != built.groups:
            self._regroup(optimizer_states[0], before, built)

    def _regroup(self, state: dict[str, Any], before: list[list[str]], built: Built) -> None:
        """torch pairs saved moments with parameters by position, so new groups need them reordered."""
        if len(state["param_groups"]) != len(before):
            raise ConfigError(
                f"{self.config.optimizer.where}: the groups cannot change on resume, "
                "because a callback has added groups of its own to the checkpoint's."
            )
        moments = {
            name: state["state"][index]
            for names, group in zip(before, state["param_groups"], strict=True)
            for name, index in zip(names, group["params"], strict=True)
            if index in state["state"]
        }
        indices = {name: index for index, name in enumerate(name for names in built.groups for name in names)}
        state["state"] = {index: moments[name] for name, index in indices.items() if name in moments}
        # Keys that only a saved group has, such as its format version, must stay.
        state["param_groups"] = [
            {**state["param_groups"][0], **settings, "params": [indices[name] for name in names]}
            for settings, names in zip(built.settings, built.groups, strict=True)
        ]

    def finish(self, trainer: Trainer, built: Built) -> None:
        """Put right what Lightning has restored."""
        if self._restarts:
            for group, settings in zip(trainer.optimizers[0].param_groups, built.settings, strict=False):
                group.pop("initial_lr", None)
                group.update(copy.deepcopy(settings))
        schedule = self.config.scheduler
        if schedule is None or not trainer.lr_scheduler_configs:
            return
        scheduler = trainer.lr_scheduler_configs[0].scheduler
        if isinstance(scheduler, CurveScheduler) and isinstance(schedule, NamedSchedule):
            if schedule != scheduler.curve.schedule:
                scheduler.curve = Curve.fit(schedule, describe_run(trainer, schedule))
            scheduler.move_to(self._position(trainer, schedule))
            before, now = self._scheduler_state.get("total"), scheduler.curve.total
            if not self._restarts and None not in (before, now) and before != now:
                warn(
                    f"The schedule lasted {before} {schedule.interval}s in the checkpoint, and with this "
                    f"Trainer it lasts {now}, so the rate may jump. Set scheduler.t_max to fix its length."
                )
        elif self._restarts and not isinstance(scheduler, ReduceLROnPlateau):
            # Most of torch's schedulers derive each rate from the one before, so they are replayed.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(self._position(trainer, schedule)):
                    scheduler.step()

    def _position(self, trainer: Trainer, schedule: Schedule) -> int:
        """How many times the scheduler would have stepped by now."""
        interval, frequency = _pace(schedule)
        same_pace = self._saved is not None and _pace(self._saved.scheduler) == (interval, frequency)
        if same_pace and "last_epoch" in self._scheduler_state:
            return self._scheduler_state["last_epoch"]
        return (trainer.global_step if interval == "step" else trainer.current_epoch) // frequency

    def _check_class(self, built: Built) -> None:
        before = self._record.get("optimizer")
        if before not in (None, built.optimizer):
            raise ConfigError(
                f"{built.config.optimizer.where}: the checkpoint holds the state of {before}, which "
                f"{built.optimizer} cannot continue from. To take only the weights, use load_from_checkpoint."
            )

    def _check_structure(self, built: Built) -> None:
        """Once the optimizer exists, values can be exchanged, but not groups or the kind of scheduler."""
        if self._record.get("groups") not in (None, built.groups):
            raise ConfigError(
                f"{built.config.optimizer.where}: the parameter groups differ from the checkpoint's, and "
                "this strategy builds them before the checkpoint is read. Put the old groups back."
            )
        kinds = [
            (type(s), getattr(s, "target", None), _pace(s))
            for s in (self.config.scheduler, built.config.scheduler)
        ]
        if kinds[0] != kinds[1]:
            raise ConfigError(
                f"{built.config.source} has another kind of scheduler than the checkpoint, and this "
                "strategy builds it before the checkpoint is read. Put the old one back, "
                "or set restart_override: true."
            )


def _pace(schedule: Schedule | None) -> tuple[str | None, int]:
    return getattr(schedule, "interval", None), getattr(schedule, "frequency", 1)


def _differences(saved: Config, current: Config) -> list[str]:
    before, now = (
        {**_leaves(c.optimizer, "optimizer"), **_leaves(c.scheduler, "scheduler")} for c in (saved, current)
    )
    return [
        f"{key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]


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
