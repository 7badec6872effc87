"""Several optimizers that step as one, so that `global_step`, clipping and release keep their meaning."""

import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import count
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels.spec import RATIO
from lightning_stable_opt.optim import shards
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.checkpoint import HALF_DONE_WARNING
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.parameters import needs_closure, parameters_in
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.state import State
from lightning_stable_opt.optim.update import Phase, Policy, Stepper, Update, stepper_of
from lightning_stable_opt.torch_private import create_missing_state, hooks_of

ENTRY = "entry"  # the key under which each group names the optimizer that it belongs to
_Loss = TypeVar("_Loss")


class Combined(Optimizer):
    """Its groups are the very dictionaries of its `parts`, and its saved state has torch's usual form.

    `owners` names the part for each parameter, also for frozen ones that a callback may add later.
    """

    def __init__(self, parts: dict[str, Optimizer], owners: dict[Tensor, str]) -> None:
        for name, part in parts.items():
            if needs_closure(part):
                raise ValueError(
                    f"{type(part).__name__} in '{name}' runs the model again in its step, so it cannot share "
                    "one with other optimizers. Use manual optimization"
                )
            for group in part.param_groups:
                group[ENTRY] = name
        first, *others = parts.values()
        defaults = {k: v for k, v in first.defaults.items() if all(k in other.defaults for other in others)}
        groups = [group for part in parts.values() for group in part.param_groups]
        self.__setstate__({"parts": parts, "owners": owners, "defaults": defaults, "_groups": groups})

    def __getstate__(self) -> StateDict:
        return {key: getattr(self, key) for key in ("parts", "owners", "defaults", "_groups")}

    def __setstate__(self, saved: StateDict) -> None:
        self.parts: dict[str, Optimizer] = saved["parts"]
        self.owners: dict[Tensor, str] = saved["owners"]
        self._groups: list[Group] = saved["_groups"]
        super().__setstate__({"defaults": saved["defaults"], "state": _States(self.parts, self.owners)})
        self._stepper = CombinedStepper(self)

    @property
    def param_groups(self) -> list[Group]:
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        """Lightning's fine-tuning callbacks assign the groups on resume."""
        self._groups = groups
        for name, part in self.parts.items():
            part.param_groups[:] = [group for group in groups if group[ENTRY] == name]

    def add_param_group(self, param_group: Group) -> None:
        """Each parameter goes to its own part, so one group may become several."""
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        if strays := [param for param in params if param not in self.owners]:
            raise ValueError(f"No entry of 'optimizers' takes {self._stepper.names.describe(strays[0])}")
        for name, part in self.parts.items():
            if own := [param for param in params if self.owners[param] == name]:
                label = {"name": f"{name}/{param_group['name']}"} if "name" in param_group else {}
                part.add_param_group({**param_group, **label, "params": own, ENTRY: name})
                self._groups.append(part.param_groups[-1])

    @property
    def skipped_tensors(self) -> int:
        self._stepper.latest.count_skips()
        return self._stepper.skips.read()

    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._stepper.step()
        return loss

    def state_dict(self) -> StateDict:
        for hook in hooks_of(self, "state_dict_pre"):
            hook(self)
        _ = self.skipped_tensors  # a save waits for the device anyway, so skips there get reported
        # torch.distributed.checkpoint loads only into state that exists. It would make that itself, but not
        # once any part has state, as ours have from the start.
        for part in self.parts.values():
            if shards.any_distributed([param for param in parameters_in(part) if param.requires_grad]):
                create_missing_state(part)
        saved = {name: part.state_dict() for name, part in self.parts.items()}
        unplaced = {name: iter(own.pop("param_groups")) for name, own in saved.items()}
        numbers, state, groups = count(), {}, []
        for name in (group[ENTRY] for group in self._groups):
            group, own = next(unplaced[name]), saved[name]["state"]
            renumbered = dict(zip(group["params"], numbers, strict=False))
            state.update({new: own.pop(old) for old, new in renumbered.items() if old in own})
            groups.append({**group, "params": list(renumbered.values())})
        # What is left is whatever a class saves beside its parameters' state.
        rest = {"entries": saved, "half_done": self._stepper.latest.half_done}
        return self._through_hooks("state_dict_post", {"state": state, "param_groups": groups, **rest})

    def _through_hooks(self, event: str, state_dict: StateDict) -> StateDict:
        for hook in hooks_of(self, event):
            state_dict = changed if isinstance(changed := hook(self, state_dict), dict) else state_dict
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        state_dict = self._through_hooks("load_state_dict_pre", dict(state_dict))
        groups = state_dict["param_groups"]
        theirs, ours = ([(g.get(ENTRY), len(g["params"])) for g in each] for each in (groups, self._groups))
        if theirs != ours:
            raise ValueError(
                f"The saved parameter groups have the entries and sizes {theirs}, but this optimizer's have "
                f"{ours}. Use the same 'optimizers' as the run that was saved."
            )
        for name, part in self.parts.items():
            own = [group for group in groups if group[ENTRY] == name]
            rest = state_dict.get("entries", {}).get(name, {})
            keys = (key for group in own for key in group["params"] if key in state_dict["state"])
            state = {**rest.get("state", {}), **{key: state_dict["state"][key] for key in keys}}
            part.load_state_dict({**rest, "state": state, "param_groups": own})
        loaded = {name: iter(part.param_groups) for name, part in self.parts.items()}
        self._groups = [next(loaded[group[ENTRY]]) for group in groups]
        self._stepper.latest.finish()
        if state_dict.get("half_done"):
            warn(HALF_DONE_WARNING)
        for hook in hooks_of(self, "load_state_dict_post"):
            hook(self)


class _States(MutableMapping[Tensor, State]):
    """The parts' states as one mapping."""

    def __init__(self, parts: Mapping[str, Optimizer], owners: Mapping[Tensor, str]) -> None:
        self._parts, self._owners = parts, owners

    def __contains__(self, param: object) -> bool:
        return any(param in part.state for part in self._parts.values())

    def get(self, param: Tensor, default: State | None = None) -> State | None:  # type: ignore[override]
        return super().get(param) if param in self else default  # which alone would create the entry

    def __getitem__(self, param: Tensor) -> State:
        return self._parts[self._owners[param]].state[param]

    def __setitem__(self, param: Tensor, state: State) -> None:
        self._parts[self._owners[param]].state[param] = state

    def __delitem__(self, param: Tensor) -> None:
        del self._parts[self._owners[param]].state[param]

    def __iter__(self) -> Iterator[Tensor]:
        return (key for part in self._parts.values() for key in part.state if isinstance(key, Tensor))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class CombinedStepper(Stepper):
    """Hands each tensor to its part's stepper. Another project's optimizer has one only under release."""

    def __init__(self, optimizer: Combined) -> None:
        super().__init__()
        self._optimizer = weakref.proxy(optimizer)  # a cycle would keep a deleted optimizer's memory
        self.survey_parts()
        self.names.followers = [each.names for each in self._steppers.values()]
        self.reports_updates = bool(self._steppers)

    def survey_parts(self) -> None:
        """Call this when a part has gained or lost its stepper."""
        parts = self._optimizer.parts
        self._steppers = {name: own for name, part in parts.items() if (own := stepper_of(part))}
        steppers = self._steppers.values()
        for stepper in steppers:
            stepper.readers.add(self)
        self.can_step_moments_only = all(stepper.can_step_moments_only for stepper in steppers)
        self.takes_sparse = any(stepper.takes_sparse for stepper in steppers)
        obstacles = (
            f"holds {type(parts[name]).__name__} in '{name}', which {obstacle}"
            for name, stepper in self._steppers.items()
            if (obstacle := stepper.obstacle or _replaces_our_step(parts[name]))
        )
        self.obstacle = next(obstacles, None)

    @property
    def skips_nonfinite(self) -> bool:
        return all(stepper.skips_nonfinite for stepper in self._steppers.values())

    def begin_update(self, policy: Policy | None = None) -> Update:
        for stepper in self._steppers.values():
            stepper.begin_update(policy)
        return super().begin_update(policy)

    def apply(self, params: list[Tensor], grads: list[Tensor], update: Update) -> list[Report]:
        owners = self._optimizer.owners
        shares: dict[str, dict[Tensor, Tensor]] = {}
        for param, grad in zip(params, grads, strict=True):
            shares.setdefault(owners[param], {})[param] = grad
        return [
            self._in_one_unit(name, report)
            for name, share in shares.items()
            for report in self._steppers[name].apply(list(share), list(share.values()), update)
        ]

    def step(self) -> None:
        """Each part's own step, for the gradients that are on the parameters. This completes the update."""
        params = [param for param in parameters_in(self._optimizer) if param.grad is not None]
        if not self.latest.can_take(params):
            self.latest.finish()
            self.latest = Update(self, Phase.AWAITING_STEP)
            for stepper in self._steppers.values():
                stepper.latest.finish()
        self.latest.refuse_repeats(params)
        for name, part in self._optimizer.parts.items():
            part.step()
            if isinstance(part, FusedOptimizer) and (report := self._steppers[name].latest.report()).params:
                self.latest.record([self._in_one_unit(name, report)], [])
        self.latest.finish()

    def _in_one_unit(self, name: str, report: Report) -> Report:
        """The RATIO column has one meaning, so a trust ratio must not pass for an RMS."""
        if self._steppers[name].ratio_name() in (None, self.ratio_name()):
            return report
        stats = report.stats.clone()
        stats[:, RATIO] = math.nan
        return Report(report.params, stats)

    def backend_name(self) -> str:
        return " and ".join(dict.fromkeys(filter(None, (s.backend_name() for s in self._steppers.values()))))

    def state_to_come(self) -> float:
        sizes = {
            name: sum(param.nbytes for param in parameters_in(part) if param.requires_grad)
            for name, part in self._optimizer.parts.items()
        }
        coming = sum(sizes[name] * stepper.state_to_come() for name, stepper in self._steppers.items())
        return coming / max(sum(sizes.values()), 1)

    def obstacle_to_accumulating(self) -> str | None:
        obstacles = ((name, stepper.obstacle_to_accumulating()) for name, stepper in self._steppers.items())
        return next((f"in '{name}', {obstacle}" for name, obstacle in obstacles if obstacle), None)

    def ratio_name(self) -> str | None:
        return next(filter(None, (stepper.ratio_name() for stepper in self._steppers.values())), None)


def _replaces_our_step(part: Optimizer) -> str | None:
    """Release would step such a subclass's tensors without calling its `step`."""
    is_ours = inspect.unwrap(type(part).step) is inspect.unwrap(FusedOptimizer.step)
    return "has a step of its own" if isinstance(part, FusedOptimizer) and not is_ours else None
