"""What the mixin does at each point of `Trainer.fit`.

Lightning calls `configure_callbacks`, `on_load_checkpoint` (on resume), `configure_optimizers`,
`on_fit_start` and, once it has restored the optimizer, `on_train_start`. `ModelParallelStrategy` reads the
checkpoint only after `on_fit_start`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config import ConfigError, load_config, unread
from lightning_stable_opt.config.build import build_optimizers
from lightning_stable_opt.config.errors import MissingSourceError
from lightning_stable_opt.config.scheduler_classes import rates_of
from lightning_stable_opt.config.schema import Config, Unread
from lightning_stable_opt.config.substitution import as_saved
from lightning_stable_opt.optim.update import name_parameters
from lightning_stable_opt.plugin.code_reach import is_library
from lightning_stable_opt.plugin.compat import attached_trainer
from lightning_stable_opt.plugin.mixin import assembly, callbacks, command_line, overrun, record
from lightning_stable_opt.plugin.mixin.built import Built
from lightning_stable_opt.plugin.mixin.found_rate import Search, at_rate
from lightning_stable_opt.plugin.mixin.resume import Resume
from lightning_stable_opt.plugin.mixin.run_length import Start, accumulation_by_epoch, describe_run
from lightning_stable_opt.plugin.sharded_resume import before_loading, mend_resume
from lightning_stable_opt.plugin.strategies import refuse_unsupported


class ConfiguredFit:
    """The mixin's state. It refers to no module, Trainer or optimizer, so it copies and pickles freely."""

    # On the class, since older pickles lack them.
    _saved_class: str | None = None  # the checkpoint's optimizer, where that is read before the hooks get it
    _timing: record.Timing | None = None
    _search: Search | None = None
    _found_rate: float | None = None

    def __init__(self) -> None:
        # From the latest checkpoint or fit, to stand in for a file that has gone.
        self._remembered: record.Record | None = None
        self._forget_fit()

    def _forget_fit(self) -> None:
        self._config: Config | None = None
        self._awaits_callbacks = True
        self._resume: Resume | None = None
        self._built: Built | None = None
        self._saved_class = None

    def configure_callbacks(
        self, module: LightningModule, users_hook: Callable[[], Sequence[Callback] | Callback | None]
    ) -> list[Callback]:
        given = users_hook() or []
        own = list(given) if isinstance(given, Sequence) else [given]
        trainer = _running_trainer(module)
        if trainer is not None and trainer.state.fn != "fit":
            return own
        self._forget_fit()
        try:
            self._config = _load(module)
        except MissingSourceError:
            # Lightning has not yet said whether there is a checkpoint, and `setup` is still to come.
            return own
        self._awaits_callbacks = False
        return own + callbacks.wanted(self._config, trainer, own)

    def on_load_checkpoint(
        self, module: LightningModule, users_hook: Callable[..., None], checkpoint: dict[str, Any]
    ) -> None:
        users_hook(checkpoint)
        self._remembered = checkpoint.get(record.KEY) or self._remembered
        self._timing = checkpoint.get(record.TIMING_KEY)
        trainer = _running_trainer(module)
        if trainer is not None and trainer.state.fn == "fit":
            manual = not module.automatic_optimization
            self._resume = Resume(self._settle(module, trainer), checkpoint, self._built, manual)
            self._resume.keep_loader_position(trainer)
            self._resume.check_room(trainer)

    def configure_optimizers(self, module: LightningModule) -> object:
        trainer = _running_trainer(module)
        if trainer is None:
            self._forget_fit()
        else:
            refuse_unsupported(trainer)
            mend_resume(trainer)
        config = self._settle(module, trainer)
        saved_class = self._saved_class
        if self._resume is not None:
            config, saved_class = self._resume.config, self._resume.saved_class
        elif trainer is not None and saved_class is None:
            before_loading(trainer, functools.partial(self._rebuild_as_saved, trainer))
        chosen = replace(config, optimizer=as_saved(config.optimizer, saved_class))
        if chosen.optimizer is not config.optimizer:
            inform(f"Resuming with {saved_class} in place of {config.optimizer.target.__name__}, as saved.")
        self._found_rate = self._search.result(module) if self._search else None
        if self._found_rate is not None and self._resume is None:
            chosen = at_rate(chosen, self._found_rate)
        if trainer is not None:
            self._search = self._search or Search.about_to_run(trainer, module)

        start = self._resume.start if self._resume else Start()
        run, manual = describe_run(attached_trainer(module), config, start), not module.automatic_optimization
        optimizers = build_optimizers(chosen, module, run, as_one=not manual)
        for optimizer in optimizers:
            name_parameters(optimizer, module)
        rates = tuple(map(rates_of, assembly.parts_of(optimizers)))
        result = assembly.with_schedulers(chosen, optimizers, run, manual)

        self._built = Built.of(config, optimizers, module, rates)
        if self._resume is not None and trainer is not None:
            self._resume.keep_loader_position(trainer)
            self._resume.fit_state_to(self._built)
            for optimizer in optimizers:
                self._resume.expect_saved_precision(optimizer)
        self._remember(config, self._built, start)
        return result

    def _remember(self, config: Config, built: Built, start: Start) -> None:
        self._remembered = record.make(config, built.optimizer, built.groups)
        self._timing = record.timing(config, start)

    def on_fit_start(self, module: LightningModule, users_hook: Callable[[], None]) -> None:
        trainer = _running_trainer(module)
        if trainer is not None and self._search and self._search.result(module) != self._found_rate:
            # `LearningRateFinder` has just run. What it resumed from was its own copy of the start.
            self._resume = None
            trainer.strategy.setup_optimizers(trainer)
        users_hook()

    def _rebuild_as_saved(self, trainer: Trainer, path: str | Path) -> None:
        """For a strategy that builds the optimizer before it says that there is a checkpoint."""
        saved_class = record.saved_class(path)
        if (
            self._config
            and self._saved_class is None
            and as_saved(self._config.optimizer, saved_class) is not self._config.optimizer
        ):
            self._saved_class = saved_class
            trainer.strategy.setup_optimizers(trainer)

    def on_train_start(self, module: LightningModule, users_hook: Callable[[], None]) -> None:
        trainer = _running_trainer(module)
        if trainer is not None and self._awaits_callbacks:
            # The module makes its own optimizer, so nothing has yet reported the missing configuration.
            _load(module)
            raise ConfigError("optimizer_config was set too late to add its callbacks. Set it in __init__.")
        if trainer is not None and self._config is not None and self._built is None:
            warn(
                f"The optimizer and scheduler in {self._config.source} are not used, because "
                f"{type(module).__name__} has a configure_optimizers of its own. Delete that method, "
                "or return super().configure_optimizers() from it."
            )
        resume, self._resume = self._resume, None
        if trainer is not None and resume is not None and self._built is not None:
            resume.finish(trainer, self._built)
            self._remember(resume.config, self._built, resume.start)
        if trainer is not None and self._config is not None and self._built is not None:
            start = resume.start if resume else Start(trainer.global_step, trainer.current_epoch)
            overrun.check(trainer, resume.config if resume else self._config, start, resumes=bool(resume))
            command_line.warn_of_lost_keys(self._config)
            unread.warn_unless(self._config, functools.partial(_holds, trainer=trainer))
        users_hook()

    def on_save_checkpoint(
        self, module: LightningModule, users_hook: Callable[..., None], checkpoint: dict[str, Any]
    ) -> None:
        users_hook(checkpoint)
        entry = self._remembered
        if entry is None:
            # No optimizer was built here: the module has only been evaluated, or trained in a child process.
            with contextlib.suppress(ConfigError):
                entry = record.make(self._config or _load(module))
        record.write(checkpoint, entry, module.hparams)
        if self._timing is not None:
            checkpoint[record.TIMING_KEY] = dict(self._timing)

    def _settle(self, module: LightningModule, trainer: Trainer | None) -> Config:
        """The configuration, now that it cannot wait any longer."""
        if self._config is None:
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
        if trainer is not None and self._awaits_callbacks:
            self._awaits_callbacks = False
            callbacks.add_late(self._config, trainer, module)
        return self._config


def _holds(setting: Unread, trainer: Trainer) -> bool:
    """Whether the Trainer has this setting, or the module does such things by itself."""
    module = trainer.lightning_module
    if setting.kind not in unread.ON_THE_TRAINER:
        return False
    if not module.automatic_optimization:
        return True
    if setting.kind == "accumulation":
        return setting.value in accumulation_by_epoch(trainer)
    return setting.value == trainer.gradient_clip_val or not is_library(module.configure_gradient_clipping)


def _running_trainer(module: LightningModule) -> Trainer | None:
    trainer = attached_trainer(module)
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
