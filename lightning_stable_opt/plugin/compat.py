"""Lightning's types in both of its namespaces, and every use of its private API.

Lightning ships twice, as `lightning.pytorch` and `pytorch_lightning`, with classes that are unrelated.
Annotations name the first. `test_compat` fails clearly if a private name changes.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that either Trainer accepts."""


RUN_STAGE = "_run_stage"  # the Trainer's method that runs the sanity check and then the training loop


def both(module: str, *names: str) -> tuple[type, ...]:
    """The named classes of a submodule, from both namespaces."""
    modules = [import_module(f"{root}.{module}") for root in ("lightning.pytorch", "pytorch_lightning")]
    return tuple(getattr(each, name) for each in modules for name in names)


def callbacks_of(trainer: Trainer) -> list[lightning.pytorch.Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]  # public, but Lightning does not declare it


def set_callbacks(trainer: Trainer, callbacks: list[lightning.pytorch.Callback]) -> None:
    """Give a new list, since Lightning may be walking the old one."""
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def plain_attributes(callback: lightning.pytorch.Callback) -> dict[str, object]:
    """Without the module's logging methods, which Lightning attaches, and which hold the model."""
    return {name: value for name, value in vars(callback).items() if name not in ("log", "log_dict")}


def attached_trainer(module: LightningModule) -> Trainer | None:
    """The module's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current batch will pass without an optimizer step."""
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def micro_batches_in_step(trainer: Trainer) -> int:
    """An epoch's last step may have fewer than the others, which shows only if the data has a length."""
    size = trainer.accumulate_grad_batches
    first = trainer.fit_loop.epoch_loop.batch_idx // size * size
    return int(max(min(size, trainer.num_training_batches - first), 1))


def writes_row(trainer: Trainer) -> bool:
    """Whether what is logged in this batch goes to the loggers."""
    due = trainer._logger_connector.should_update_logs or bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
    return due and not is_accumulating(trainer)


def logged_step(trainer: Trainer) -> int:
    """The step that loggers show for this batch. `global_step` is one ahead, or more with two optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def log_now(trainer: Trainer, metrics: dict[str, float], step: int | None = None) -> None:
    """Send host values to every logger, by default at `logged_step`. It is far cheaper than `self.log`."""
    trainer._logger_connector.log_metrics(metrics, step)  # type: ignore[arg-type]


def forget_train_data(trainer: Trainer) -> None:
    """Have Lightning set the training data up anew, which is the only time that it loads a loader's state."""
    loop = trainer.fit_loop
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = loop._data_fetcher = None


def rate_finder_attributes(trainer: Trainer) -> tuple[str, ...]:
    """The module's attributes in which a learning rate finder of this Trainer may leave its result."""
    finders = both("callbacks", "LearningRateFinder")
    for callback in callbacks_of(trainer):
        if isinstance(callback, finders):
            return (name,) if (name := callback._attr_name) else ("lr", "learning_rate")  # type: ignore[attr-defined]
    return ()


def customises_ddp(strategy: Strategy) -> bool:
    """Whether the user gave the DDP strategy a say in how gradients are reduced."""
    names = ("_ddp_comm_hook", "_ddp_comm_state", "_ddp_comm_wrapper")
    return any(getattr(strategy, name) is not None for name in names)


def checkpoint_holder(trainer: Trainer) -> tuple[object, str]:
    """The object that restores a checkpoint, and the name of its attribute that holds the loaded one."""
    return trainer._checkpoint_connector, "_loaded_checkpoint"
