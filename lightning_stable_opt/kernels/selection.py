"""What runs a kind of tensor: which back end, agreed by all ranks, and on how many threads."""

import os
import pkgutil
import subprocess
import sys
import threading
import time
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.kernels import probe
from lightning_stable_opt.kernels.spec import Backend, Kind
from lightning_stable_opt.kernels.torch_backend import NormsBackend, TorchBackend
from lightning_stable_opt.torch_private import default_store

NAMES = ("auto", "torch", "numba", "triton")
# For norms that no weight depends on: "auto", but without importing Numba, so the last bits may differ.
LIGHT = "light"
PATIENCE = 20.0  # seconds to wait for the other ranks

_FUSED_FOR = {"cpu": "numba", "cuda": "triton"}
_SLOW_FROM = 64 * 1024  # elements; the unfused step of a smaller tensor is not worth a warning
_FINE = "fine"
_said: set[str] = set()
_timed_out: "WeakKeyDictionary[dist.ProcessGroup, bool]" = WeakKeyDictionary()  # then nobody waits again
_verdicts: "WeakKeyDictionary[dist.ProcessGroup, dict[str, str]]" = WeakKeyDictionary()
_forked = threading.Event()
if hasattr(os, "register_at_fork"):  # here, since Numba's back end may be imported only after the fork
    os.register_at_fork(after_in_child=_forked.set)


class _Failure(NamedTuple):
    problem: str
    remedy: str


def choose(requested: str, kind: Kind, largest: int = 0) -> Backend:
    """The back end for a kind, with one warning if a tensor of `largest` elements cannot be fused."""
    if requested == LIGHT:
        return _light(kind) if kind.device.type == "cpu" else choose("auto", kind, largest)
    name = _FUSED_FOR.get(kind.device.type, "torch") if requested == "auto" else requested
    if name == "torch":
        return TorchBackend(kind)
    backend = _tried(name, kind, is_demanded=requested != "auto")
    if isinstance(backend, _Failure) or (backend and requested == "auto"):
        return _agreed(name, kind, backend)
    if backend is None and largest >= _SLOW_FROM:
        dtypes = " and ".join(dict.fromkeys(str(slot.encoding.dtype) for slot in kind.tensors))
        cause = (
            f"{kind.algorithm.name} has no {name} kernel for {dtypes}; bfloat16 and float32 are the safest"
            if kind.flat
            else "a weight has gaps in memory, is a tensor subclass, or differs from its gradient or state "
            "in layout or dtype; plain contiguous tensors avoid this"
        )
        verb = "stepped" if kind.algorithm.updates else "read"
        warn_once(f"Some tensors are {verb} by the slower torch back end: {cause}.")
    return backend or TorchBackend(kind)


@cache  # so that a later import of Numba does not change a run's sums
def _light(kind: Kind) -> Backend:
    found = _tried("numba", kind, is_demanded=False) if "numba" in sys.modules else None
    return found if isinstance(found, Backend) else NormsBackend(kind)


def _agreed(name: str, kind: Kind, found: Backend | _Failure) -> Backend:
    """What was `found` if it works on every rank. Otherwise all use torch, so that replicas stay equal."""
    own = " ".join(found) if isinstance(found, _Failure) else ""
    subject = f"{name}/{kind.algorithm.name}/{[slot.encoding for slot in kind.tensors]}"
    problem = _problem_on_any_rank(subject, own)
    if problem:
        warn_once(f"The slower torch back end is used. {own or problem}", key=name, on_any_rank=bool(own))
        return TorchBackend(kind)
    if isinstance(found, _Failure):
        raise RuntimeError(
            f"{found.problem} Other ranks use it already, so with the torch back end this rank's weights "
            f"would drift away from theirs. {found.remedy}"
        )
    return found


def _problem_on_any_rank(subject: str, own: str) -> str:
    """Some rank's problem with `subject`, or "". A rank that comes too late gets "" in spite of its `own`.

    A collective would hang where only some ranks own an optimizer, so they meet in torch.distributed's store.
    The first rank to fail, or to stop waiting for the others, writes the verdict, and nobody can change it.
    """
    world = dist.group.WORLD if dist.is_available() else None
    if world is None or world.size() == 1 or dist.get_backend() == "fake":
        return own
    verdicts = _verdicts.setdefault(world, {})
    if subject not in verdicts:
        store, key = default_store(), f"lightning_stable_opt/{subject}"
        if not own and store.add(f"{key}/ready", 1) < world.size():
            deadline = time.monotonic() + PATIENCE
            while not _timed_out.get(world) and not store.check([key]):
                time.sleep(0.01)
                _timed_out[world] = time.monotonic() >= deadline
        proposal = f"On rank {world.rank()}: {own}" if own else _FINE
        verdicts[subject] = store.compare_set(key, "", proposal).decode()
    return "" if verdicts[subject] == _FINE else verdicts[subject]


@cache
def _tried(name: str, kind: Kind, is_demanded: bool) -> Backend | _Failure | None:
    """The fused back end of this name, or None if it has no such kernel. A demanded one's failure raises."""
    interpreted = name == "triton" and kind.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if _FUSED_FOR.get(kind.device.type) != name and not interpreted:
        raise RuntimeError(f'backend="{name}" cannot step a parameter on {kind.device}. Pass backend="auto".')
    try:
        backend_class = _load(name)
        if not backend_class.takes(kind):
            return None
        backend = backend_class(kind)
        if name == "triton":
            probe.check(backend)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, and must not be remembered
    except Exception as error:
        problem = f"The {name} back end does not work on {kind.device} ({type(error).__name__}: {error})."
        # Only our own optimizers have that argument, and only they update.
        remedy = _remedy(name, error) + (', or pass backend="torch".' if kind.algorithm.updates else ".")
        if is_demanded:
            raise RuntimeError(f"{problem} {remedy}") from error
        return _Failure(problem, remedy)
    return backend


def _remedy(name: str, error: Exception) -> str:
    """Triton builds its launcher on first use. It finds no compiler, cannot start it, or sees it fail."""
    compiler_is_absent = isinstance(error, OSError) and error.filename == os.environ.get("CC", "")
    if compiler_is_absent or isinstance(error, subprocess.CalledProcessError) or "C compiler" in str(error):
        return (
            f"{name.title()} needs a C compiler and Python's headers. Install them (on Debian, `apt install "
            "gcc python3-dev`), and see that CC is unset or names the compiler"
        )
    if name == "numba" and os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return "Unset NUMBA_DISABLE_JIT"
    return f"Install a {name} that suits this torch"


def _load(name: str) -> type[Backend]:
    """Each imports its compiler, which is slow and may be missing."""
    return pkgutil.resolve_name(f"{__package__}.{name}_backend:{name.title()}Backend")


def usable_threads() -> int:
    """torch's thread count, but 1 in a forked child, where GNU OpenMP hangs or kills the process."""
    threads = torch.get_num_threads()
    if _forked.is_set() and threads > 1 and "forked" not in _said:
        _said.add("forked")
        inform(
            "The optimizer steps on one thread, because OpenMP does not survive a fork. "
            "Start the process by spawning to use more."
        )
    return 1 if _forked.is_set() else threads


def warn_once(message: str, key: str | None = None, on_any_rank: bool = True) -> None:
    if (key or message) not in _said:
        _said.add(key or message)
        warn(message, on_any_rank)
