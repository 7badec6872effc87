"""Exact gradient release for PyTorch Lightning, with fused StableAdamW and LARS."""

from typing import TYPE_CHECKING

from lightning_stable_opt import _moved, functional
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

_moved.forward_names(__name__)


def __dir__() -> list[str]:
    return __all__
