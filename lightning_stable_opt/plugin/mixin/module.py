"""`OptimizerConfigMixin`: a LightningModule's optimizer, schedule and callbacks from YAML."""

import functools
from collections.abc import Callable
from typing import Any, cast

from lightning.pytorch import LightningModule

from lightning_stable_opt.config.schema import Config
from lightning_stable_opt.plugin.mixin import record
from lightning_stable_opt.plugin.mixin.fit import ConfiguredFit

# `ConfiguredFit` takes part in these hooks, by its methods of the same names: before the module's, or after.
_BEFORE = ("on_fit_start", "on_train_start")
_AFTER = ("configure_callbacks", "on_save_checkpoint", "on_load_checkpoint")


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


def _fit_of(module: object) -> ConfiguredFit:
    # Made on first use: the mixin has no `__init__`, which `save_hyperparameters` would inspect.
    return vars(module).setdefault("_configured_fit", ConfiguredFit())
