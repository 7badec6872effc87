"""Kinds of batch, for tests that call a back end directly."""

import torch

from lightning_stable_opt.kernels.algorithms import (
    ADD_TO_SUM,
    DECODE_SUM,
    STABLEADAMW,
    SUM_SLOTS,
    AdamScalars,
)
from lightning_stable_opt.kernels.algorithms import LARS as LARS_ALGORITHM
from lightning_stable_opt.kernels.spec import COMPENSATION, Floats, Int8, Kind

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
F32, BF16, F16, I8 = torch.float32, torch.bfloat16, torch.float16, torch.int8
ADAM, LARS = STABLEADAMW.examples[0], LARS_ALGORITHM.examples[0]


def kind_of(rule, weight=F32, state=F32, compensated=False, device=DEVICE):
    """`rule` is the scalars of either algorithm. A `state` of None is LARS without momentum."""
    algorithm = STABLEADAMW if isinstance(rule, AdamScalars) else LARS_ALGORITHM
    slots = algorithm.slots({"momentum": state is not None}, Floats(state))
    slots += (COMPENSATION,) * compensated
    return Kind(algorithm, device, weight, Int8.slots(slots) if state is I8 else slots)


def sum_kinds(weight, device=DEVICE):
    return [Kind(algorithm, device, weight, SUM_SLOTS) for algorithm in (ADD_TO_SUM, DECODE_SUM)]
