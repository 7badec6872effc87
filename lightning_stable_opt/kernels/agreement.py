"""Making all ranks fall back to the torch back end if one must, since back ends round differently.

A collective would hang where only some ranks own an optimizer, so they meet in torch.distributed's store.
The first rank to fail, or to stop waiting for the others, writes the verdict, and nobody can change it.
"""

import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch.distributed as dist

from lightning_stable_opt.torch_private import default_store

PATIENCE = 20.0  # seconds
_FINE = "fine"


@dataclass
class _Meetings:
    verdicts: dict[str, str] = field(default_factory=dict)
    all_came: bool = True  # once some have not, waiting again would only cost time


_meetings: "WeakKeyDictionary[dist.ProcessGroup, _Meetings]" = WeakKeyDictionary()


def problem_on_any_rank(subject: str, own: str) -> str:
    """A rank's problem with `subject`, the same on all ranks, or "" if they go ahead with it.

    That can be "" in spite of an `own` problem, if this rank comes after the others have stopped waiting.
    """
    world = dist.group.WORLD if dist.is_available() else None
    if world is None or world.size() == 1 or dist.get_backend() == "fake":
        return own
    meetings = _meetings.setdefault(world, _Meetings())
    if subject not in meetings.verdicts:
        store, key = default_store(), f"lightning_stable_opt/{subject}"
        if not own and store.add(f"{key}/ready", 1) < world.size() and meetings.all_came:
            deadline = time.monotonic() + PATIENCE
            while meetings.all_came and not store.check([key]):
                time.sleep(0.01)
                meetings.all_came = time.monotonic() < deadline
        proposal = f"On rank {world.rank()}: {own}" if own else _FINE
        meetings.verdicts[subject] = store.compare_set(key, "", proposal).decode()
    return "" if meetings.verdicts[subject] == _FINE else meetings.verdicts[subject]
