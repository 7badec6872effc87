"""Exact gradient release for PyTorch Lightning, with fused StableAdamW and LARS."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_stable_opt import _moved, functional  # noqa: F401  # `_moved` serves old pickles
from lightning_stable_opt.backward.handle import register_gradient_release
from lightning_stable_opt.optim.lars import LARS
from lightning_stable_opt.optim.stableadamw import StableAdamW

if TYPE_CHECKING:
    from lightning_stable_opt.config import ConfigError, load_config
    from lightning_stable_opt.plugin.memory.callback import MemoryReport
    from lightning_stable_opt.plugin.mixin.module import OptimizerConfigMixin
    from lightning_stable_opt.plugin.monitor.callback import GradNormMonitor
    from lightning_stable_opt.plugin.release.callback import GradientRelease
    from lightning_stable_opt.plugin.skip.callback import SkipSpikes

__all__ = [
    "LARS",
    "ConfigError",
    "GradNormMonitor",
    "GradientRelease",
    "MemoryReport",
    "OptimizerConfigMixin",
    "SkipSpikes",
    "StableAdamW",
    "functional",
    "load_config",
    "register_gradient_release",
]

# Lightning takes seconds to import, and a plain PyTorch program needs neither it nor OmegaConf.
_IMPORTED_ON_USE = {
    "ConfigError": "config",
    "load_config": "config",
    "GradientRelease": "plugin.release.callback",
    "GradNormMonitor": "plugin.monitor.callback",
    "MemoryReport": "plugin.memory.callback",
    "OptimizerConfigMixin": "plugin.mixin.module",
    "SkipSpikes": "plugin.skip.callback",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
