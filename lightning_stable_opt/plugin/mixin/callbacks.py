"""The callbacks that a configuration asks for. A user's own instance of either wins."""

from typing import Any

from lightning_stable_opt.config import ConfigError
from lightning_stable_opt.config.schema import Config
from lightning_stable_opt.plugin.monitor.callback import GradNormMonitor
from lightning_stable_opt.plugin.release.callback import GradientRelease

_MARK = "_added_by_optimizer_config"


def wanted(config: Config, trainer: Any, from_module: list[Any]) -> list[Any]:
    """The callbacks to add to those of the Trainer and the module's own `configure_callbacks`."""
    present = list(from_module)
    if trainer is not None:
        # A Trainer keeps what an earlier fit added, perhaps for another configuration.
        trainer.callbacks = [callback for callback in trainer.callbacks if not hasattr(callback, _MARK)]
        present += trainer.callbacks
    users_release = next((callback for callback in present if isinstance(callback, GradientRelease)), None)
    monitors = bool(config.grad_norms)
    if users_release is not None and not config.grad_norms.stated:
        monitors = monitors and users_release._log_norms

    callbacks: list[Any] = []
    try:
        if config.gradient_release and users_release is None:
            callbacks.append(GradientRelease(**{**config.gradient_release.arguments, "log_norms": monitors}))
        if monitors and not any(isinstance(callback, GradNormMonitor) for callback in present):
            callbacks.append(GradNormMonitor(**config.grad_norms.arguments))
    except ValueError as error:
        raise ConfigError(f"{config.source}: {error}") from None
    for callback in callbacks:
        setattr(callback, _MARK, True)
    return callbacks


def add_late(config: Config, trainer: Any, module: Any) -> None:
    """For a configuration that arrives after Lightning has set its callbacks up."""
    callbacks = wanted(config, trainer, [])
    # Checkpoint callbacks stay last, as Lightning orders them.
    last = trainer.checkpoint_callbacks
    trainer.callbacks = [other for other in trainer.callbacks if other not in last] + callbacks + last
    for callback in callbacks:
        callback.log, callback.log_dict = module.log, module.log_dict
        callback.setup(trainer, module, "fit")


def releases(trainer: Any) -> bool:
    return any(isinstance(callback, GradientRelease) for callback in trainer.callbacks)
