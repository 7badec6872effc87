"""`OptimizerConfigMixin`, and what it does at each point of `Trainer.fit`.

Lightning calls `configure_callbacks`, `on_load_checkpoint` (on resume), `configure_optimizers`,
`on_fit_start` and, once it has restored the optimizer, `on_train_start`. `ModelParallelStrategy` reads the
checkpoint only after `on_fit_start`.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config import ConfigError, load_config, unread
from lightning_stable_opt.config.errors import MissingSourceError
from lightning_stable_opt.config.schema import Config, Unread
from lightning_stable_opt.plugin import compat, migration
from lightning_stable_opt.plugin.code_reach import is_library
from lightning_stable_opt.plugin.compat import callbacks_of, set_callbacks
from lightning_stable_opt.plugin.memory.callback import MemoryReport
from lightning_stable_opt.plugin.mixin import optimizers, record, resume
from lightning_stable_opt.plugin.mixin.optimizers import BuiltOptimizers, RateSearch, Start
from lightning_stable_opt.plugin.monitor.callback import GradNormMonitor
from lightning_stable_opt.plugin.release.callback import GradientRelease
from lightning_stable_opt.plugin.restoring import mend_resume
from lightning_stable_opt.plugin.skip.callback import SkipSpikes
from lightning_stable_opt.plugin.strategies import refuse_unsupported

# `ConfiguredFit` takes part in these hooks, by its methods of the same names: before the module's, or after.
_BEFORE = ("on_fit_start", "on_train_start")
_AFTER = ("configure_callbacks", "on_save_checkpoint", "on_load_checkpoint")
_Callbacks = Sequence[Callback] | Callback
_MARK = "_added_by_optimizer_config"
_DOTTED_OPTION = re.compile(r"--[\w.]*\boptimizer_config\.(\w+)\.([\w.]+)")


class _LoadFromCheckpoint:
    """Lightning's class method, with the arguments that were saved as plain values made DictConfigs again."""

    def __get__(self, instance: object, owner: type) -> Callable[..., object]:
        # Taken from an instance, Lightning's own refuses to be called, and says why.
        holder = owner if instance is None else instance
        inherited = super(OptimizerConfigMixin, holder).load_from_checkpoint  # type: ignore[misc]

        @functools.wraps(inherited)
        def load_from_checkpoint(checkpoint_path: str, *args: object, **kwargs: object) -> object:
            has_hparams_file = (len(args) > 1 and args[1] is not None) or kwargs.get("hparams_file")
            if not has_hparams_file:
                kwargs = {**record.omegaconf_arguments(checkpoint_path, kwargs), **kwargs}
            return inherited(checkpoint_path, *args, **kwargs)

        return load_from_checkpoint


class OptimizerConfigMixin:
    """Gives a LightningModule the optimizer, schedule and callbacks that its `optimizer_config` describes.

    `self.optimizer_config`, else `self.hparams.optimizer_config`, is anything that `load_config` takes.
    It is read when `fit` starts, and a resolved copy goes into every checkpoint::

        class Model(OptimizerConfigMixin, L.LightningModule):
            optimizer_config = "configs/stableadamw.yaml"

    The module may override any hook without calling `super()`, apart from `configure_optimizers`.
    """

    load_from_checkpoint: Any = _LoadFromCheckpoint()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(OptimizerConfigMixin)]
        # By name, since `lightning.pytorch` and `pytorch_lightning` each have their own class.
        if any(base.__name__ == "LightningModule" for base in earlier[1:]):
            raise TypeError(
                "OptimizerConfigMixin must come before LightningModule, or its methods are hidden: "
                f"write class {cls.__name__}(OptimizerConfigMixin, {cls.__bases__[0].__name__})."
            )
        for name in (*_BEFORE, *_AFTER):
            if hasattr(cls, name):
                setattr(cls, name, _shared_hook(cls, name))

    @property
    def hparams_initial(self) -> Any:
        """What Lightning sends to the loggers, which fail on a frozen dataclass."""
        hparams = super().hparams_initial  # type: ignore[misc]
        for key, value in hparams.items() if isinstance(hparams, dict) else ():
            hparams[key] = value.resolved if isinstance(value, Config) else value
        return hparams

    def configure_optimizers(self) -> Any:
        """`{"optimizer": ...}`, with `"lr_scheduler"` where the configuration has a schedule.

        With several optimizers or schedulers, a list of each.
        """
        return _fit_of(self).configure_optimizers(cast(LightningModule, self))


def _shared_hook(cls: type, name: str) -> Callable[..., object]:
    """Wrap a hook. Lightning's own are empty, so people override them without `super()`.

    An inherited method would then be lost, and with it, in silence, gradient release or the saved copy.
    """
    own = cls.__dict__.get(name)

    @functools.wraps(getattr(cls, name))
    def hook(self: object, *args: object, **kwargs: object) -> object:
        users_hook = own.__get__(self) if own else getattr(super(cls, self), name)
        # Every subclass gets a wrapper. The outermost does the work, so that it is done once.
        ours = getattr(_fit_of(self), name) if type(self) is cls else None
        if ours and name in _BEFORE:
            ours(self)
        result = users_hook(*args, **kwargs)
        if ours and name in _AFTER:  # It gets the checkpoint, or else the module's own callbacks.
            return ours(self, *(args or kwargs.values() or [result]))
        return result

    return hook


def _fit_of(module: object) -> "ConfiguredFit":
    # Made on first use: the mixin has no `__init__`, which `save_hyperparameters` would inspect.
    return vars(module).setdefault("_configured_fit", ConfiguredFit())


class ConfiguredFit:
    """The mixin's state. A copy or a pickle leaves out what belongs to the running fit."""

    _LASTING = ("_remembered", "_timing", "_search")
    # From the latest checkpoint or fit, to stand in for a file that has gone.
    _remembered: record.Record | None = None
    _timing: record.Timing | None = None
    _search: RateSearch | None = None

    _config: Config | None = None
    _built: BuiltOptimizers | None = None
    _found_rate: float | None = None
    _plan: resume.ResumePlan | None = None
    # The checkpoint's own lists, which Lightning is yet to restore from, until there are optimizers.
    _states: resume.States = ([], [])

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._LASTING}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = {name: state.get(name) for name in self._LASTING}

    def _forget_fit(self) -> None:
        self.__dict__ = self.__getstate__()

    def configure_callbacks(self, module: LightningModule, given: _Callbacks | None) -> list[Callback]:
        own = list(given) if isinstance(given, Sequence) else [given] if given else []
        trainer = _running_trainer(module)
        if trainer is not None and trainer.state.fn != "fit":
            return own
        self._forget_fit()
        try:
            self._config = _load(module)
        except MissingSourceError:
            # Lightning has not yet said whether there is a checkpoint, and `setup` is still to come.
            return own
        return own + callbacks_to_add(self._config, trainer, own)

    def on_load_checkpoint(self, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._remembered = checkpoint.get(record.KEY) or self._remembered
        self._timing = checkpoint.get(record.TIMING_KEY)
        trainer = _running_trainer(module)
        if trainer is None or trainer.state.fn != "fit":
            return
        saved, current = migration.migrate(checkpoint, self._settle(module, trainer))
        plan = resume.plan_resume(saved, current, not module.automatic_optimization, trainer.max_steps)
        if plan.note:
            (warn if plan.warns else inform)(plan.note)
        self._plan = plan
        self._states = checkpoint.get("optimizer_states", []), checkpoint.get("lr_schedulers", [])
        if self._built is not None and resume.can_restore(plan, self._built):
            self._prepare_restoring(plan, self._built, trainer, trainer.optimizers)
        elif self._built is not None:  # Building again follows the plan, or says why it cannot.
            trainer.strategy.setup_optimizers(trainer)

    def configure_optimizers(self, module: LightningModule) -> object:
        trainer = _running_trainer(module)
        if trainer is None:
            self._forget_fit()
        else:
            refuse_unsupported(trainer)
            mend_resume(trainer)
        config = to_build = self._settle(module, trainer)
        plan, start = self._plan, Start()
        self._found_rate = self._search.result(module) if self._search else None
        if plan is not None:
            config, start = plan.config, plan.start
            to_build = migration.with_saved_class(config, plan.saved)
        elif self._found_rate is not None:
            to_build = optimizers.with_found_rate(config, self._found_rate)
        if trainer is not None and not self._search and (names := compat.rate_finder_attributes(trainer)):
            self._search = RateSearch({name: optimizers.rate_in(module, name) for name in names})

        result, own, self._built = optimizers.build(to_build, module, start)
        if plan is not None and trainer is not None:
            self._prepare_restoring(plan, self._built, trainer, own)
        self._remember(config, self._built, start)
        return result

    def _prepare_restoring(
        self, plan: resume.ResumePlan, built: BuiltOptimizers, trainer: Trainer, own: list[Optimizer]
    ) -> None:
        if plan.saved.has_loader_state:
            # Asking for the run's length has started the loaders, before Lightning could restore their state.
            compat.forget_train_data(trainer)
        states, self._states = self._states, ([], [])
        resume.before_restoring(plan, built, states, own)

    def _remember(self, config: Config, built: BuiltOptimizers, start: Start) -> None:
        self._remembered = record.make(config, built.classes, built.groups)
        shares = any(getattr(entry.scheduler, "one_dur", None) for entry in config.entries)
        step, epoch = start
        self._timing = record.Timing(version=1, global_step=step, epoch=epoch, dur_of_max_duration=shares)

    def on_fit_start(self, module: LightningModule) -> None:
        trainer = _running_trainer(module)
        if trainer is not None and self._search and self._search.result(module) != self._found_rate:
            # `LearningRateFinder` has just run. What it resumed from was its own copy of the start.
            self._plan = None
            trainer.strategy.setup_optimizers(trainer)

    def on_train_start(self, module: LightningModule) -> None:
        if (trainer := _running_trainer(module)) is None:
            return
        plan, self._plan, self._states = self._plan, None, ([], [])
        if self._config is None:
            # The module makes its own optimizer, so nothing has yet reported the missing configuration.
            _load(module)
            raise ConfigError("optimizer_config was set too late to add its callbacks. Set it in __init__.")
        if self._built is None:
            warn(
                f"The optimizer and scheduler in {self._config.source} are not used, because "
                f"{type(module).__name__} has a configure_optimizers of its own. Delete that method, "
                "or return super().configure_optimizers() from it."
            )
            return
        config = self._config if plan is None else plan.config
        # Only now has Lightning counted the epoch that a checkpoint completed.
        start = plan.start if plan and not plan.resets else Start(trainer.global_step, trainer.current_epoch)
        run = optimizers.describe_run(trainer, config, start, has_data=True)
        if plan is not None:
            resume.after_restoring(plan, self._built, trainer, run)
            self._remember(config, self._built, start)
        optimizers.check_cycle_lengths(trainer, config, run, resumes=plan is not None)
        optimizers.report_rates(trainer, self._built, run)
        _warn_of_lost_keys(self._config)
        unread.warn_unless(self._config, functools.partial(_is_in_effect, trainer=trainer))

    def on_save_checkpoint(self, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        entry = self._remembered
        if entry is None:
            # No optimizer was built here: the module has only been evaluated, or trained in a child process.
            with contextlib.suppress(ConfigError):
                entry = record.make(self._config or _load(module))
        record.write(checkpoint, entry, module.hparams)
        if self._timing is not None:
            checkpoint[record.TIMING_KEY] = dict(self._timing)

    def _settle(self, module: LightningModule, trainer: Trainer | None) -> Config:
        """The configuration. If it was missing earlier, load it now or take the checkpoint's copy."""
        if self._config is not None:
            return self._config
        try:
            self._config = _load(module)
        except MissingSourceError as error:
            if not self._remembered or "config" not in self._remembered:
                raise
            self._config = record.config_in(self._remembered)
            # Another path than the checkpoint's is more likely a typing error than a lost file.
            given = _given_source(module)
            is_same = given is None or str(Path(given)) == self._remembered["source"]
            (inform if is_same else warn)(f"{error} Using the configuration saved with the model.")
        if trainer is not None:
            _add_callbacks_late(self._config, trainer, module)
        return self._config


def callbacks_to_add(config: Config, trainer: Trainer | None, from_module: list[Callback]) -> list[Callback]:
    """Those that the configuration asks for, unless the Trainer or the module has the user's own."""
    present = list(from_module)
    if trainer is not None:
        # A Trainer keeps what an earlier fit added, perhaps for another configuration.
        kept = [callback for callback in callbacks_of(trainer) if not hasattr(callback, _MARK)]
        set_callbacks(trainer, kept)
        present += kept
    users_release = next((callback for callback in present if isinstance(callback, GradientRelease)), None)
    release, monitors = config.gradient_release, bool(config.grad_norms)
    if users_release is not None and not config.grad_norms.stated:
        monitors = monitors and users_release._log_norms

    asked: list[tuple[object, type, dict[str, object]]] = [
        (release, GradientRelease, {**release.arguments, "log_norms": monitors}),
        (monitors, GradNormMonitor, config.grad_norms.arguments),
        (config.skip_spikes, SkipSpikes, {}),
        (config.memory_report, MemoryReport, {}),
    ]
    lacking = [row for row in asked if not any(isinstance(callback, row[1]) for callback in present)]
    try:
        callbacks = [kind(**arguments) for is_wanted, kind, arguments in lacking if is_wanted]
    except ValueError as error:
        raise ConfigError(f"{config.source}: {error}") from None
    for callback in callbacks:
        setattr(callback, _MARK, True)
    return callbacks


def _add_callbacks_late(config: Config, trainer: Trainer, module: LightningModule) -> None:
    """For a configuration that arrives after Lightning has set its callbacks up."""
    callbacks = callbacks_to_add(config, trainer, [])
    # Checkpoint callbacks stay last, as Lightning orders them.
    last = trainer.checkpoint_callbacks
    first = [other for other in callbacks_of(trainer) if other not in last]
    set_callbacks(trainer, [*first, *callbacks, *last])
    for callback in callbacks:
        vars(callback).update(log=module.log, log_dict=module.log_dict)
        callback.setup(trainer, module, "fit")


def _warn_of_lost_keys(config: Config) -> None:
    """LightningCLI replaces a section of a `dict` argument by the one key that its command line gives.

    The other keys are gone before the module sees them, so only the command line can tell.
    """
    for match in filter(None, map(_DOTTED_OPTION.match, sys.argv)):
        section, key = match.groups()
        if isinstance(values := config.resolved.get(section), dict) and list(values) == [key]:
            warn(
                f"{match[0]} has replaced the whole '{section}' section, so its other keys are back at their "
                f"defaults. Pass '{section}.{key}=...' to load_config as an override instead."
            )


def _is_in_effect(setting: Unread, trainer: Trainer) -> bool:
    """Whether the Trainer has this setting, or the module does such things by itself."""
    module = trainer.lightning_module
    if setting.kind not in unread.ON_THE_TRAINER:
        return False
    if not module.automatic_optimization:
        return True
    if setting.kind == "accumulation":
        return setting.value in optimizers.accumulation_by_epoch(trainer)
    return setting.value == trainer.gradient_clip_val or not is_library(module.configure_gradient_clipping)


def _running_trainer(module: LightningModule) -> Trainer | None:
    trainer = compat.attached_trainer(module)
    return trainer if trainer is not None and trainer.state.status == "running" else None


def _given_source(module: LightningModule) -> Any:
    source = getattr(module, "optimizer_config", None)
    return module.hparams.get("optimizer_config") if source is None else source


def _load(module: LightningModule) -> Config:
    source = _given_source(module)
    if source is None:
        raise MissingSourceError(
            f"{type(module).__name__} has no optimizer_config. Set that attribute or hyperparameter "
            "to the path of a YAML file, a mapping or a DictConfig."
        )
    return load_config(source)
