"""Finding users' code that runs between backward and the step, where it may read or change gradients."""

from collections.abc import Iterable

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stable_opt.optim.update import stepper_of
from lightning_stable_opt.plugin.compat import both, callbacks_of
from lightning_stable_opt.torch_private import step_hooks

_CALLBACK_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_MODULE_HOOKS = (
    *_CALLBACK_HOOKS,
    "backward",
    "clip_gradients",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
)
_OPTIMIZER_HOOKS = ("step", "zero_grad")
_REGISTERED_HOOKS = ("step_pre_hook", "step_post_hook")
HOOK_NAMES = (*_MODULE_HOOKS, *_OPTIMIZER_HOOKS, *_REGISTERED_HOOKS)

_PRECISION_METHODS = (
    "backward",
    "pre_backward",
    "post_backward",
    "optimizer_step",
    "clip_gradients",
    "clip_grad_by_norm",
    "clip_grad_by_value",
    "main_params",
)
_MODULES = both("core", "LightningModule")
_CALLBACKS = both("callbacks", "Callback")
_PRECISIONS = both("plugins.precision", "Precision", "MixedPrecision")
_OURS = __name__.partition(".")[0] + "."


def _is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_OURS)


def _overridden(instance: object, names: Iterable[str], bases: Iterable[type]) -> list[str]:
    found = []
    for name in names:
        method = getattr(instance, name)
        function = getattr(method, "__func__", method)
        inherited = any(function is getattr(base, name) for base in bases)
        if not inherited and not _is_ours(function):
            found.append(f"{type(instance).__name__}.{name}")
    return found


def gradient_hooks(trainer: Trainer, optimizer: Optimizer) -> list[str]:
    """Such code's names, each as `Class.hook`."""
    found = _overridden(trainer.lightning_module, _MODULE_HOOKS, _MODULES)
    for callback in callbacks_of(trainer):
        found += _overridden(callback, _CALLBACK_HOOKS, _CALLBACKS)
    owner = type(optimizer)
    if stepper_of(optimizer) is not None:
        # By module, since torch and its schedulers wrap `step` on both the class and the instance.
        found += [
            f"{owner.__name__}.{name}" for name in _OPTIMIZER_HOOKS if not _is_ours(getattr(owner, name))
        ]
    for name, hooks in step_hooks(optimizer).items():
        if not all(map(_is_ours, hooks)):
            found.append(f"{owner.__name__}.{name}")
    return found


def is_custom_precision(plugin: object) -> bool:
    """Whether the plugin's class does backward, clipping or the step in a way of its own."""
    return any(
        all(getattr(type(plugin), name) is not getattr(base, name) for base in _PRECISIONS)
        for name in _PRECISION_METHODS
    )
