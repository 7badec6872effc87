"""Process groups of our own, beside the one that trains the model."""

from datetime import timedelta
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lightning_stable_opt._messages import warn
from lightning_stable_opt.torch_private import timeout_of

_CPU = torch.device("cpu")
_TIME_TO_CONNECT = timedelta(seconds=60)
_for_gradients: "WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = WeakKeyDictionary()
_for_votes: "WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None]" = WeakKeyDictionary()


class RankAgreement(NamedTuple):
    """Ranks that take decisions together, and the device on which their group takes tensors."""

    group: "dist.ProcessGroup"
    device: torch.device

    def largest(self, values: list[int]) -> list[int]:
        """The maximum of each value over the ranks."""
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()


def for_gradients(parent: "dist.ProcessGroup", device: torch.device) -> "dist.ProcessGroup":
    """A group of the same ranks, so that a user's collectives in backward cannot pair up with ours.

    Under NCCL its communicator takes hundreds of MiB, so ask for it only where there may be such collectives.
    """
    if parent not in _for_gradients:
        _for_gradients[parent] = _same_ranks(parent, dist.get_backend(parent), timeout_of(parent, device))
    return _for_gradients[parent]


def agreement(parent: "dist.ProcessGroup", device: torch.device) -> RankAgreement:
    """They vote between the hosts. On a GPU, reading the result would wait for the whole forward."""
    on_device = RankAgreement(parent, device)
    if parent not in _for_votes:
        works = dist.get_backend(parent) != "fake" and _gloo_connects(on_device)
        _for_votes[parent] = _same_ranks(parent, "gloo", timeout_of(parent, device)) if works else None
    return on_device if (group := _for_votes[parent]) is None else RankAgreement(group, _CPU)


def _gloo_connects(ranks: RankAgreement) -> bool:
    """A cluster that is set up for NCCL alone may not let it. That must not stop a run, or hang it."""
    ranks.largest([0])  # so that all start their clocks together
    problem = ""
    try:
        trial = _same_ranks(ranks.group, "gloo", _TIME_TO_CONNECT)
    except (RuntimeError, ValueError) as error:
        trial, problem = None, f" ({error})"
    failed = ranks.largest([trial is None])[0]
    if trial is not None:
        dist.destroy_process_group(trial)
    if failed:
        warn(
            f"The ranks cannot reach each other through gloo{problem}, so under gradient release every step "
            "waits once for the device. Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
        )
    return not failed


def _same_ranks(parent: "dist.ProcessGroup", backend: str, timeout: timedelta | None) -> "dist.ProcessGroup":
    ranks = dist.get_process_group_ranks(parent)
    return dist.new_group(
        ranks, timeout, backend, use_local_synchronization=len(ranks) < dist.get_world_size()
    )
