"""Classes that have moved. A pickle names a class by its module, so the old names must still lead to it."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# Old place: new place, within this package. The old module may be gone, or live on without the class.
_MOVED = {
    "config.durations.Duration": "config.schema.Duration",
    "config.load.load_config": "config.load_config",
    "config.schema.GroupRule": "config.schema.GroupConfig",
    "plugin.configured.fit.ConfiguredFit": "plugin.mixin.fit.ConfiguredFit",
    "plugin.configured.resume.Built": "plugin.mixin.built.Built",
    "plugin.configured.resume.Resume": "plugin.mixin.resume.Resume",
    "plugin.gradient_release.GradientRelease": "plugin.release.callback.GradientRelease",
    "plugin.mixin.OptimizerConfigMixin": "plugin.mixin.module.OptimizerConfigMixin",
    "plugin.monitor.GradNormMonitor": "plugin.monitor.callback.GradNormMonitor",
    "plugin.releasing.deferral.Options": "plugin.release.situation.Options",
    "plugin.releasing.status.ReleaseStatus": "plugin.release.status.ReleaseStatus",
    "release.handle.register_gradient_release": "backward.handle.register_gradient_release",
}
_PLACES = {f"{__package__}.{old}": f"{__package__}.{new}" for old, new in _MOVED.items()}


def _look_up(old_module: str, name: str) -> object:
    if (place := _PLACES.get(f"{old_module}.{name}")) is None:
        raise AttributeError(f"module {old_module!r} has no attribute {name!r}")
    module, _, name = place.rpartition(".")
    return getattr(import_module(module), name)


class _OldModules(Loader):
    """Gives each old module a `__getattr__` as it is imported. One that is gone is otherwise empty."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not any(old.startswith(f"{name}.") for old in _PLACES):
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        spec.loader, spec.loader_state = self, spec.loader
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)
        if (spec := module.__spec__) and (own_loader := spec.loader_state):
            module.__loader__ = spec.loader = own_loader
            own_loader.exec_module(module)


sys.meta_path.insert(0, _OldModules())
