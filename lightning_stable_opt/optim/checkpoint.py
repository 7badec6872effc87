"""The saved form of an optimizer, and the reading of what other projects' optimizers have saved.

Ours is torch's form, with a format version and a mark for a half-done step.
"""

import copy
from collections.abc import Callable, Mapping, Set
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels.spec import Slot
from lightning_stable_opt.optim import checks, state
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.state import State
from lightning_stable_opt.torch_private import local_shard

if TYPE_CHECKING:
    from lightning_stable_opt.optim.base import FusedOptimizer

FORMAT_VERSION = 2  # which adds 8-bit tensors; state without them is still written as version 1
_VERSION, _HALF_DONE = "format_version", "half_done"
HALF_DONE_WARNING = (
    "This checkpoint was saved after an error interrupted a step under gradient release: some or all "
    "weights hold an update that the step count and the schedule do not. Resume from an earlier "
    "checkpoint to repeat the run exactly."
)
# Set by a caller that alone holds the saved state. Each copy then replaces its original, which frees that.
REPLACES_SAVED = ContextVar("replaces_saved", default=False)
# Keys of a peer's group that say how it runs its step, and those that we keep in another form or refuse.
_EXECUTION = {"foreach", "fused", "capturable", "differentiable", "triton", "setup", "gradient_release"}
_NOT_KEPT = {"return_norms", "step", "beta1", "beta2", "amsgrad", "maximize", "decoupled_weight_decay"}
_Classes = Mapping[str, Set[str]]  # the options of each of our optimizers, by which its state is known


class Peer(NamedTuple):
    """Another project's optimizer, whose saved state one of ours can read."""

    name: str
    keys: Set[str]  # by which its groups are known
    state: Callable[[State, Group], State]  # gives a parameter's saved state in our terms
    lacks: tuple[str, ...] = ()  # the options that must be False for our steps to be the peer's
    foreign_keys: Set[str] = frozenset()  # by which the groups of its relatives are known


def stamp(saved: StateDict, half_done: bool) -> StateDict:
    version = 2 if _has_codes(saved) else 1
    # In the groups too, because torch.distributed.checkpoint drops other top-level keys.
    for group in saved["param_groups"]:
        group.update({_VERSION: version, _HALF_DONE: half_done})
        if group["state_dtype"] is not None:  # by name, since it also refuses a dtype
            group["state_dtype"] = str(group["state_dtype"]).removeprefix("torch.")
    return saved | {_VERSION: version}


def _parameter_states(saved: StateDict) -> dict[object, State]:
    """Users may also keep things of their own in `optimizer.state`, under any key."""
    entries = ((key, entry) for key, entry in saved["state"].items() if isinstance(entry, dict))
    return {key: entry for key, entry in entries if any(map(torch.is_tensor, entry.values()))}


def _has_codes(saved: StateDict) -> bool:
    entries = _parameter_states(saved).values()
    return any(state.is_coded(value) for entry in entries if "step" in entry for value in entry.values())


@torch.no_grad()
def read(
    optimizer: "FusedOptimizer", saved: StateDict, classes: _Classes
) -> tuple[list[Group], dict[Tensor, State]]:
    """Check `saved` against `optimizer`, and return its groups and a copy of its state in our form."""
    _check_outline(saved, optimizer.param_groups)
    groups, states = [], {}
    for current, stored in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        peer = _writer(stored, current, optimizer._PEERS, classes)
        options = _in_our_terms(stored) if peer else stored
        group = {key: current[key] for key in optimizer.defaults if key in current}
        group |= {key: value for key, value in options.items() if key not in (_VERSION, _HALF_DONE)}
        optimizer._settle(group)
        if current["state_dtype"] not in (None, group["state_dtype"]):
            warn(
                f"state_dtype={current['state_dtype']} gives way to the checkpoint's, "
                f"{group['state_dtype']}. To convert the state, set it in each of optimizer.param_groups "
                "after loading, as in on_train_start."
            )
        groups.append(group)
        for param, key in zip(current["params"], stored["params"], strict=True):
            entry = saved["state"].get(key, {})
            if own := peer.state(entry, stored) if peer else entry:
                states[param] = _read_state(optimizer, group, param, own)
                if REPLACES_SAVED.get():
                    entry.update(states[param])
    listed = {key for group in saved["param_groups"] for key in group["params"]}
    states |= {key: copy.deepcopy(value) for key, value in saved["state"].items() if key not in listed}
    if any(group.get(_HALF_DONE) for group in saved["param_groups"]):
        warn(HALF_DONE_WARNING)
    return groups, states


def _writer(stored: Group, current: Group, peers: tuple[Peer, ...], classes: _Classes) -> Peer | None:
    """None for an optimizer of our own class."""
    keys = stored.keys()
    reader, closest = (
        min(classes, key=lambda name: len(classes[name] ^ g.keys())) for g in (current, stored)
    )

    def refusal(writer: str) -> ValueError:
        readable = " and that of ".join(["its own", *(peer.name for peer in peers)])
        return ValueError(f"{reader} cannot load state written by {writer}. It reads {readable}.")

    if _VERSION in stored:
        if closest != reader:
            raise refusal(closest)
        return None
    for option in ("amsgrad", "maximize"):
        if stored.get(option):
            raise refusal(f"an optimizer with {option}=True")
    peer = next((peer for peer in peers if keys >= peer.keys and not keys & peer.foreign_keys), None)
    if peer is None:
        raise refusal(f"an optimizer with the options {sorted(keys - {'params'})}")
    if "amsgrad" in keys and stored["weight_decay"] and not stored.get("decoupled_weight_decay", True):
        raise refusal("torch's Adam, whose weight decay is not decoupled")
    if differing := [f"{key}=False" for key in peer.lacks if current[key]]:
        warn(
            f"The state of {peer.name} is being loaded, but the coming steps will differ from its own. "
            f"Pass {' and '.join(differing)} to continue that run unchanged."
        )
    return peer


def _in_our_terms(group: Group) -> Group:
    betas = {"betas": (group["beta1"], group["beta2"])} if group.keys() >= {"beta1", "beta2"} else {}
    return {key: value for key, value in group.items() if key not in _EXECUTION | _NOT_KEPT} | betas


def _read_state(optimizer: "FusedOptimizer", group: Group, param: Tensor, own: State) -> State:
    description = optimizer._stepper.names.describe(param)
    slots = state.slots_of(optimizer._ALGORITHM, group, param)
    known = {"step", *state.keys_of(slots)}
    result = {key: _copy(value, param) for key, value in own.items() if key not in known}
    if not known & own.keys():
        return result
    for key in ("step", *(slot.key for slot in slots if slot.required and slot.per != "block")):
        if own.get(key) is None:
            raise ValueError(f"The saved optimizer state of {description} lacks {key!r}")
    result["step"] = checks.step_count(f"The saved step count of {description}", own["step"])
    for slot in state.check_all(own, param, slots, description):
        if problem := _impossibility(slot, local_shard(own[slot.key]), group["skip_nonfinite"]):
            raise ValueError(
                f"The saved optimizer state {slot.key!r} of {description} {problem}, which no step "
                "produces. The checkpoint is damaged: resume from an earlier one."
            )
    return result | state.converted(own, param, slots)


def _check_outline(saved: StateDict, current: list[Group]) -> None:
    groups = saved.get("param_groups", [])
    for version in (holder[_VERSION] for holder in (saved, *groups) if _VERSION in holder):
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"This optimizer state has format version {version!r}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lightning_stable_opt."
            )
    if "state" not in saved or not groups:
        raise ValueError(f"An optimizer's state_dict has 'state' and 'param_groups'; this has {list(saved)}")
    theirs, ours = ([len(group["params"]) for group in each] for each in (groups, current))
    if theirs != ours:
        raise ValueError(
            f"The saved parameter groups have sizes {theirs}, but this optimizer's have {ours}. Build the "
            "optimizer with the same parameters and groups as the run that was saved."
        )
    states, keys = _parameter_states(saved), [key for group in groups for key in group["params"]]
    if states and any(group.get(_VERSION) == 2 for group in groups) and not _has_codes(saved):
        raise ValueError(
            "This optimizer state was saved in 8 bits, but its codes have been cast to floats, as "
            "torch.distributed.checkpoint does. Load it into an optimizer built with state_dtype=torch.int8."
        )
    if len(set(keys)) < len(keys):
        raise ValueError("The saved parameter groups list a parameter twice, so its state cannot be placed")
    if strays := list(states.keys() - keys):
        raise ValueError(
            f"The saved optimizer state has an entry for {strays[0]!r}, but its groups list their parameters "
            f"as {keys[:3]} and so on. Give both the same keys; JSON, for one, turns numbers into text."
        )


def _impossibility(slot: Slot, value: Tensor, skips_nonfinite: bool) -> str | None:
    if state.is_coded(value) and slot.per == "element":
        return None
    if not value.is_floating_point():
        return f"is {value.dtype}"
    if value.is_meta or not value.numel():
        return None
    least, most = value.aminmax()
    if skips_nonfinite and slot.required and not (least.isfinite() and most.isfinite()):
        return "holds NaN or infinity"
    return "holds a negative number" if not slot.signed and least < 0 else None


def _copy(value: object, param: Tensor) -> object:
    """For state that we do not know. As in torch, a tensor goes to its parameter's device."""
    return value.to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
