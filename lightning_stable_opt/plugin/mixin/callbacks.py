"""The callbacks that a configuration asks for. A user's own instance of any wins."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_stable_opt.config import ConfigError
from lightning_stable_opt.config.schema import Config
from lightning_stable_opt.plugin.compat import callbacks_of, set_callbacks
from lightning_stable_opt.plugin.monitor.callback import GradNormMonitor
from lightning_stable_opt.plugin.release.callback import GradientRelease
from lightning_stable_opt.plugin.skip.callback import SkipSpikes

_MARK = "_added_by_optimizer_config"


def wanted(config: Config, trainer: Trainer | None, from_module: list[Callback]) -> list[Callback]:
    """The callbacks to add to those of the Trainer and the module's own `configure_callbacks`."""
    present = list(from_module)
    if trainer is not None:
        # A Trainer keeps what an earlier fit added, perhaps for another configuration.
        kept = [callback for callback in callbacks_of(trainer) if not hasattr(callback, _MARK)]
        set_callbacks(trainer, kept)
        present += kept
    users_release = next((callback for callback in present if isinstance(callback, GradientRelease)), None)
    monitors = bool(config.grad_norms)
    if users_release is not None and not config.grad_norms.stated:
        monitors = monitors and users_release._log_norms

    asked: list[tuple[type, dict[str, object]]] = []
    if config.gradient_release and users_release is None:
        asked.append((GradientRelease, {**config.gradient_release.arguments, "log_norms": monitors}))
    if monitors and not any(isinstance(callback, GradNormMonitor) for callback in present):
        asked.append((GradNormMonitor, config.grad_norms.arguments))
    if config.skip_spikes and not any(isinstance(callback, SkipSpikes) for callback in present):
        asked.append((SkipSpikes, {}))
    try:
        callbacks = [kind(**arguments) for kind, arguments in asked]
    except ValueError as error:
        raise ConfigError(f"{config.source}: {error}") from None
    for callback in callbacks:
        setattr(callback, _MARK, True)
    return callbacks


def add_late(config: Config, trainer: Trainer, module: LightningModule) -> None:
    """For a configuration that arrives after Lightning has set its callbacks up."""
    callbacks = wanted(config, trainer, [])
    # Checkpoint callbacks stay last, as Lightning orders them.
    last = trainer.checkpoint_callbacks
    first = [other for other in callbacks_of(trainer) if other not in last]
    set_callbacks(trainer, [*first, *callbacks, *last])
    for callback in callbacks:
        vars(callback).update(log=module.log, log_dict=module.log_dict)
        callback.setup(trainer, module, "fit")
