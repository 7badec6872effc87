"""What the mixin does at each point of `Trainer.fit`.

Lightning calls `configure_callbacks`, `on_load_checkpoint` (on resume), `configure_optimizers`, and,
once it has restored the optimizer, `on_train_start`. `ModelParallelStrategy` swaps the middle two.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config import ConfigError, load_config
from lightning_stable_opt.config.build import build_groups, build_optimizer, build_scheduler
from lightning_stable_opt.config.errors import MissingSourceError
from lightning_stable_opt.config.schema import ClassSchedule, Config
from lightning_stable_opt.config.substitution import as_saved
from lightning_stable_opt.optim.update import name_parameters
from lightning_stable_opt.plugin.compat import attached_trainer
from lightning_stable_opt.plugin.mixin import callbacks, record
from lightning_stable_opt.plugin.mixin.resume import Built, Resume
from lightning_stable_opt.plugin.mixin.run_length import describe_run
from lightning_stable_opt.plugin.sharded_resume import before_loading, mend_resume
from lightning_stable_opt.plugin.strategies import refuse_unsupported


class ConfiguredFit:
    """The mixin's state. It refers to no module, Trainer or optimizer, so it copies and pickles freely."""

    _saved_class: str | None = (
        None  # of the checkpoint's optimizer, where that is read before the hooks get it
    )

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
        trainer = _running_trainer(module)
        if trainer is not None and trainer.state.fn == "fit":
            self._resume = Resume(self._settle(module, trainer), checkpoint, self._built)
            self._resume.keep_loader_position(trainer)

    def configure_optimizers(self, module: LightningModule) -> dict[str, object]:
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
        chosen = as_saved(config.optimizer, saved_class)
        if chosen is not config.optimizer:
            inform(f"Resuming with {saved_class} in place of {config.optimizer.target.__name__}, as saved.")

        run = describe_run(attached_trainer(module), config.scheduler)
        optimizer = build_optimizer(chosen, build_groups(chosen, module), run)
        name_parameters(optimizer, module)
        result: dict[str, object] = {"optimizer": optimizer}
        if (schedule := config.scheduler) is not None:
            scheduler = build_scheduler(schedule, optimizer, run)
            entry: dict[str, object] = {"scheduler": scheduler, "interval": schedule.interval}
            result["lr_scheduler"] = entry
            if isinstance(schedule, ClassSchedule):
                entry["frequency"] = schedule.frequency
                if schedule.monitor is not None:
                    entry["monitor"] = schedule.monitor

        self._built = Built.of(config, optimizer, module)
        if self._resume is not None and trainer is not None:
            self._resume.keep_loader_position(trainer)
            self._resume.fit_state_to(self._built)
            self._resume.expect_saved_precision(optimizer)
        self._remembered = record.make(config, self._built.optimizer, self._built.groups)
        return result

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
            self._remembered = record.make(resume.config, self._built.optimizer, self._built.groups)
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
