"""Names that are imported only when they are asked for: some public ones, and those of moved classes."""

import os
import pkgutil
import sys
from types import ModuleType

# Name: its place, within this package. An old module that is gone gets a stub in `sys.modules`.
# One that still exists must call `forward_names(__name__)` itself.
_MOVED = {
    # Lightning takes seconds to import, and a plain PyTorch program needs neither it nor OmegaConf.
    "ConfigError": "config.ConfigError",
    "load_config": "config.load_config",
    "GradientRelease": "plugin.release.callback.GradientRelease",
    "GradNormMonitor": "plugin.monitor.callback.GradNormMonitor",
    "MemoryReport": "plugin.memory.callback.MemoryReport",
    "OptimizerConfigMixin": "plugin.mixin.module.OptimizerConfigMixin",
    "SkipSpikes": "plugin.skip.callback.SkipSpikes",
    # A pickle names a class by its module, so the old names must still lead to it.
    "config.curves.Curve": "config.schedulers.Curve",
    "config.curves.CurveScheduler": "config.schedulers.CurveScheduler",
    "config.durations.Duration": "config.schema.Duration",
    "config.load.load_config": "config.load_config",
    "config.schedules.Curve": "config.schedulers.Curve",
    "config.schedules.CurveScheduler": "config.schedulers.CurveScheduler",
    "config.schema.GroupRule": "config.schema.GroupConfig",
    "plugin.configured.fit.ConfiguredFit": "plugin.mixin.module.ConfiguredFit",
    "plugin.configured.resume.Built": "plugin.mixin.optimizers.BuiltOptimizers",
    "plugin.configured.resume.Resume": "plugin.mixin.resume.ResumePlan",
    "plugin.gradient_release.GradientRelease": "plugin.release.callback.GradientRelease",
    "plugin.mixin.OptimizerConfigMixin": "plugin.mixin.module.OptimizerConfigMixin",
    "plugin.mixin.built.Built": "plugin.mixin.optimizers.BuiltOptimizers",
    "plugin.mixin.fit.ConfiguredFit": "plugin.mixin.module.ConfiguredFit",
    "plugin.mixin.found_rate.Search": "plugin.mixin.optimizers.RateSearch",
    "plugin.mixin.resume.Resume": "plugin.mixin.resume.ResumePlan",
    "plugin.mixin.run_length.Start": "plugin.mixin.optimizers.Start",
    "plugin.monitor.GradNormMonitor": "plugin.monitor.callback.GradNormMonitor",
    "plugin.monitor.spikes.Spike": "plugin.monitor.attribution.Spike",
    "plugin.releasing.deferral.Options": "plugin.release.context.Options",
    "plugin.releasing.status.ReleaseStatus": "plugin.release.status.ReleaseStatus",
    "release.handle.register_gradient_release": "backward.handle.register_gradient_release",
}
_PLACES = {f"{__package__}.{old}": f"{__package__}.{new}" for old, new in _MOVED.items()}


def forward_names(module: str) -> None:
    """Have the module give its names from the table."""

    def look_up(name: str) -> object:
        if (place := _PLACES.get(f"{module}.{name}")) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(":".join(place.rsplit(".", 1)))

    vars(sys.modules[module])["__getattr__"] = look_up


def _exists(module: str) -> bool:
    """Without importing the packages above it. A folder left behind with only its cache does not count."""
    _, *packages, name = module.split(".")
    folder = os.path.join(os.path.dirname(__file__), *packages)
    return any(each.name == name for each in pkgutil.iter_modules([folder]))


for _place in _PLACES:
    while (_place := _place.rpartition(".")[0]) not in sys.modules and not _exists(_place):
        sys.modules[_place] = ModuleType(_place)
        forward_names(_place)
