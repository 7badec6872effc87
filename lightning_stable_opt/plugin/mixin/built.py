"""The optimizers as they were made, and fitting a checkpoint's moments to groups that have changed."""

import copy
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config import ConfigError
from lightning_stable_opt.config.errors import first_few
from lightning_stable_opt.config.groups import names_by_parameter
from lightning_stable_opt.config.schema import Config
from lightning_stable_opt.optim.combined import ENTRY
from lightning_stable_opt.plugin.mixin.assembly import parts_of


@dataclass(frozen=True)
class Built:
    """From before Lightning loads a checkpoint. The lists have the groups of all entries, in order."""

    config: Config
    optimizer: str
    groups: list[list[str]]
    settings: list[dict[str, object]]
    rates: tuple[list[float], ...] = ()  # of each entry's groups, before its scheduler changed them

    @classmethod
    def of(
        cls, config: Config, optimizers: list[Optimizer], module: nn.Module, rates: tuple[list[float], ...]
    ) -> "Built":
        names, parts = names_by_parameter(module), parts_of(optimizers)
        groups = [group for part in parts for group in part.param_groups]
        classes = (
            type(part).__name__ + (f" as {entry.name}" if entry.name else "")
            for entry, part in zip(config.entries, parts, strict=True)
        )
        return cls(
            config,
            ", ".join(classes),
            [[names[parameter][0] for parameter in group["params"]] for group in groups],
            [copy.deepcopy({key: group[key] for key in group if key != "params"}) for group in groups],
            rates,
        )

    def regroup(self, states: list[StateDict], before: list[list[str]]) -> None:
        """torch pairs saved moments with parameters by position, so new groups need them reordered."""
        saved = [(state, group) for state in states for group in state["param_groups"]]
        if len(saved) != len(before):
            raise ConfigError(
                f"{self.config.optimizer.where}: the groups cannot change on resume, "
                "because a callback has added groups of its own to the checkpoint's."
            )
        moments = {
            (group.get(ENTRY), name): state["state"][index]
            for names, (state, group) in zip(before, saved, strict=True)
            for name, index in zip(names, group["params"], strict=True)
            if index in state["state"]
        }
        for state in states:
            # Keys that only a saved group has, such as its format version, must stay.
            firsts = {group.get(ENTRY): group for group in reversed(state["param_groups"])}
            state["state"], state["param_groups"], size = {}, [], 0
            for settings, names in zip(self.settings, self.groups, strict=True):
                if (entry := settings.get(ENTRY)) not in firsts:
                    continue
                numbered, size = dict(enumerate(names, size)), size + len(names)
                state["param_groups"].append({**firsts[entry], **settings, "params": list(numbered)})
                state["state"] |= {
                    i: moments.pop((entry, n)) for i, n in numbered.items() if (entry, n) in moments
                }
        trained = {name for names in self.groups for name in names}
        if moved := [name for _, name in moments if name in trained]:
            warn(f"These have moved to another entry, and start without moments: {first_few(moved, 10)}.")
