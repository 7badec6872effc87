"""Every private name of the package that the stand-in device and its tests use."""

import torch

from lightning_stable_opt.backward import collectors
from lightning_stable_opt.kernels import spec

# A real bundle would hold all gradients of the tests' models. With this least size, it grows to a sixteenth
# of the harness's 1,568 bytes. So at most three gradients of 32 bytes wait in one for the next.
BUNDLE_BYTES, MOST_WAITING = 48, 3


def treat_as_cuda(device_type):
    """Have the package choose for this device what it chooses for CUDA by name, except Triton."""
    collectors.BUNDLE_BYTES[device_type] = BUNDLE_BYTES
    # The function's code, since other modules have imported it by name.
    spec.stats_dtype.__code__ = (lambda device: torch.float64).__code__
