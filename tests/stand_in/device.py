"""A stand-in for an accelerator, on which the package takes its branches for devices other than the CPU.

Autograd gives it a thread of its own, mixing its tensors with the CPU's raises, and every transfer that would
block the host is seen. It has one stream, no sparse tensors, and the CPU's arithmetic. So it says nothing
about speed, races or NCCL.

A process can have only one, and cannot remove it. `pytest --stand-in=FORM` runs the harness's fits on it:

- "cuda" has sums in float64, and steps gradients in bundles.
- "mps" refuses float64, and its `data_ptr()` is a handle, as on Apple's GPUs.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import traceback
import types
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from lightning.fabric.utilities import apply_func
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.stand_in import internals

FORMS = ("cuda", "mps")
NAME = "standin"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
SOURCE = Path(__file__).with_name("device.cpp")

form = None  # of the device that this process has
_library = None
_autocast_rules = None


def build():
    """The library's path. It is compiled once for each source and each torch."""
    root = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{root} {torch.__version__}".encode()).hexdigest()[:16]
    path = SOURCE.parents[2] / "build" / f"stand-in-{key}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include", f"-L{root}/lib"]
        libraries = ["-ltorch_cpu", "-lc10", f"-Wl,-rpath,{root}/lib"]
        subprocess.run([COMPILER, *options, SOURCE, *libraries, "-o", unfinished], check=True)
        unfinished.replace(path)
    return path


def install(chosen_form):
    global form, _library, _autocast_rules
    form, _library = chosen_form, ctypes.CDLL(str(build()))
    _library.start(ctypes.c_bool(form == "mps"))
    _library.count_freed_too_early.restype = ctypes.c_long
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    _autocast_rules = torch.library.Library("aten", "IMPL")
    _autocast_rules.impl("linear", _autocast_linear, "AutocastPrivateUse1")
    if form == "cuda":
        internals.treat_as_cuda(NAME)
    else:  # what Lightning and torch do only for a device that is called "mps"
        apply_func._BLOCKING_DEVICE_TYPES += (NAME,)
        torch.amp.GradScaler.unscale_ = _float64_allowed()(torch.amp.GradScaler.unscale_)


@contextmanager
def _float64_allowed():
    _library.refuse_float64(ctypes.c_bool(False))
    try:
        yield
    finally:
        _library.refuse_float64(ctypes.c_bool(True))


def _device_module():
    """What torch asks of a module such as `torch.cuda`. Random numbers come from the CPU's generator."""
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda device: nullcontext(),
        _is_in_bad_fork=lambda: False,
        is_current_stream_capturing=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda *device: torch.zeros(1),
        set_rng_state=lambda *state_and_device: None,
    )
    return module


def _autocast_linear(*tensors):
    """The one rule that the tests' models need for their gradients to overflow under 16-mixed."""
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.nn.functional.linear(*(None if each is None else each.to(dtype) for each in tensors))


class StandInAccelerator(Accelerator):
    name = staticmethod(lambda: NAME)
    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [torch.device(NAME, 0)])

    def setup_device(self, device):
        pass

    def teardown(self):
        pass


def device():
    """Where the harness's fits run: on the stand-in if this process has one."""
    return torch.device(NAME, 0) if form else torch.device("cpu")


def placed(options):
    """A Trainer's arguments, changed so that it trains on `device()`."""
    if not form:
        return options
    options = {"strategy": SingleDeviceStrategy(device()), **options}
    if options.get("precision") == "bf16-mixed":  # Lightning would autocast for CUDA
        options["plugins"] = MixedPrecision(options.pop("precision"), NAME)
    return options | {"accelerator": StandInAccelerator(), "devices": 1}


@contextmanager
def waits():
    """Gives a list that gets the end of the call stack each time that the host waits for the device."""
    stacks = []
    note = ctypes.CFUNCTYPE(None)(lambda: stacks.append("".join(traceback.format_stack(limit=7)[:-1])))
    _library.call_on_wait(note)
    try:
        yield stacks
    finally:
        _library.call_on_wait(None)


def freed_too_early():
    """How many host tensors were freed so far while, on MPS, a non-blocking copy could still read them."""
    return _library.count_freed_too_early()
