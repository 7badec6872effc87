"""Users' code around a step, and whether release could change what it sees."""

from enum import Enum, auto
from typing import NamedTuple

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.parameters import innermost
from lightning_stable_opt.plugin.code_reach import Reach, is_library, reach_of
from lightning_stable_opt.plugin.compat import both, callbacks_of


class When(Enum):
    BEFORE_STEP = auto()  # from backward to the step: release has already moved the weights
    AFTER_STEP = auto()  # until the next forward: the gradients are gone
    BEFORE_CLEARING = auto()  # from there until Lightning clears them


_SHARED = {
    "on_after_backward": When.BEFORE_STEP,
    "on_before_optimizer_step": When.BEFORE_STEP,
    "on_train_batch_end": When.AFTER_STEP,
    "on_train_epoch_end": When.AFTER_STEP,
    "on_train_end": When.AFTER_STEP,
    "on_train_batch_start": When.AFTER_STEP,
    "on_before_zero_grad": When.BEFORE_CLEARING,
}
_MODULE = _SHARED | {
    "backward": When.BEFORE_STEP,
    "clip_gradients": When.BEFORE_STEP,
    "configure_gradient_clipping": When.BEFORE_STEP,
    "optimizer_step": When.AFTER_STEP,  # if it leaves the closure to `step`, which is checked
    "lr_scheduler_step": When.AFTER_STEP,
    "training_step": When.BEFORE_CLEARING,
    "optimizer_zero_grad": When.BEFORE_CLEARING,
}
HOOK_NAMES = _MODULE | {
    "step": When.BEFORE_STEP,
    "zero_grad": When.BEFORE_CLEARING,
    "step_pre_hook": When.BEFORE_STEP,
    "step_post_hook": When.AFTER_STEP,
    "backward_hook": When.AFTER_STEP,  # weights that these read are found by watching the backward
}

_MODE_SWITCHES = ("no_grad", "enable_grad", "grad_enabled", "requires_grad", "retain_grad", "autograd")
_WEIGHT_CALLS = {
    "parameters",
    "named_parameters",
    "state_dict",
    "load_state_dict",
    "save_checkpoint",
    "step",
    "apply",
    "update_parameters",
}
_PRECISION_METHODS = (
    *("backward", "pre_backward", "post_backward", "optimizer_step"),
    *("clip_gradients", "clip_grad_by_norm", "clip_grad_by_value", "main_params"),
)
_PRECISIONS = both("plugins.precision", "Precision", "MixedPrecision")


class Hook(NamedTuple):
    owner: str
    name: str
    function: object

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}"

    @property
    def when(self) -> When:
        return HOOK_NAMES[self.name]


def hooks_around(trainer: Trainer, optimizer: Optimizer) -> list[Hook]:
    """The hooks of the module, the callbacks and the optimizer that are not a library's."""
    owners = [(trainer.lightning_module, _MODULE), *((each, _SHARED) for each in callbacks_of(trainer))]
    found = [
        Hook(type(owner).__name__, name, getattr(owner, name)) for owner, names in owners for name in names
    ]
    found.append(Hook(type(optimizer).__name__, "zero_grad", optimizer.zero_grad))
    if (inner := innermost(optimizer)) is not optimizer:  # the wrapper stands where `optimizer_step` does
        found.append(Hook(type(optimizer).__name__, "optimizer_step", optimizer.step))
    optimizer, kind = inner, type(inner).__name__
    # Another class's own `step` is judged by a trial.
    if "step" in vars(optimizer) or isinstance(optimizer, FusedOptimizer):
        found.append(Hook(kind, "step", optimizer.step))
    for name, hooks in torch_private.step_hooks(optimizer).items():
        found += (Hook(kind, name, hook) for hook in hooks)
    tried = None if isinstance(optimizer, FusedOptimizer) else type(optimizer).step
    return [hook for hook in found if not _is_only_library(hook, tried)]


def _is_only_library(hook: Hook, tried: object) -> bool:
    """Whether it is a library's beneath all wrappers, or there comes to the step that a trial has judged."""
    function = hook.function
    while is_library(function):
        function = getattr(function, "__wrapped__", None)
        if function is None or (hook.name == "step" and getattr(function, "__func__", function) is tried):
            return True
    return False


class HookChecker:
    """Reads each hook's code once in a fit."""

    def __init__(self, trainer: Trainer, harmless: tuple[str, ...]) -> None:
        self._trainer = trainer
        self._harmless = harmless
        self._reaches: dict[tuple[str, object], Reach] = {}
        self._searched = False
        self.backward_hooks: list[Hook] = []

    def find_backward_hooks(self, again: bool) -> None:
        """This walks the whole model, so it is not done on every step."""
        if self._searched and not again:
            return
        self._searched = True
        hooks = torch_private.backward_hooks(self._trainer.lightning_module)
        names = {getattr(hook, "__name__", type(hook).__name__): hook for hook in hooks}
        self.backward_hooks = [Hook(name, "backward_hook", hook) for name, hook in names.items()]

    def is_vouched_for(self, hook: Hook) -> bool:
        return hook.name in self._harmless or str(hook) in self._harmless

    def suspects(self, hooks: list[Hook]) -> list[Hook]:
        """Those that may see what release changes."""
        manual = not self._trainer.lightning_module.automatic_optimization
        return [
            hook
            for hook in (*hooks, *self.backward_hooks)
            # Under manual optimization, marking a backward vouches for the code around it.
            if not (self.is_vouched_for(hook) or (manual and hook.name == "training_step"))
            and _may_interfere(hook, self.reach(hook))
        ]

    def reach(self, hook: Hook) -> Reach:
        key = str(hook), getattr(hook.function, "__func__", id(hook.function))
        if key not in self._reaches:
            trainer, module = self._trainer, self._trainer.lightning_module
            functions = [hook.function]
            if hook.name == "training_step":
                functions += {type(each): each.forward for each in module.modules()}.values()
            schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
            passed = [module, trainer, trainer.strategy, trainer.precision_plugin]
            self._reaches[key] = reach_of(functions, [*passed, *trainer.optimizers, *schedulers])
        return self._reaches[key]


def _may_interfere(hook: Hook, reach: Reach) -> bool:
    calls = {name for name in reach.calls if not any(switch in name for switch in _MODE_SWITCHES)}
    about_gradients = {name for name in calls if "grad" in name or name == "unscale_"} - {"grad"}
    clears = {name for name in about_gradients if name.endswith("zero_grad")}
    # Gradients that are cleared to zeros, not to None, still move the weights that the next batch leaves out.
    if reach.attributes & {"grad", "_grad"} or about_gradients - clears or reach.passes_false:
        return True
    if hook.name in ("optimizer_zero_grad", "zero_grad"):  # it may keep gradients, so as to accumulate them
        return not clears or reach.branches
    if hook.when is not When.BEFORE_STEP:
        return False
    return bool(
        hook.name == "step"  # it may decide not to step at all
        or clears
        or reach.backward_calls > (hook.name == "backward")
        or reach.raises  # to keep a bad step from the weights
        or reach.touches_step
        or calls & _WEIGHT_CALLS
        or "params" in reach.attributes
    )


def is_custom_precision(plugin: object) -> bool:
    """Whether the plugin's class does backward, clipping or the step in a way of its own."""
    return any(
        all(getattr(type(plugin), name) is not getattr(base, name) for base in _PRECISIONS)
        for name in _PRECISION_METHODS
    )
