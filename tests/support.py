"""Small things that tests of several layers need."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from lightning_stable_opt import LARS, StableAdamW

ROOT = Path(__file__).parent.parent
SHAPES = [(37, 19), (19,), (3, 4, 2, 2), (), (4200,)]
# Reads `.grad` unseen by the callback, which would defer for code that uses gradients.
peek = torch.Tensor.grad.__get__

OPTIMIZERS = {
    "stableadamw": lambda params, **options: StableAdamW(params, **{"lr": 0.02} | options),
    "lars": lambda params, **options: LARS(
        params, **{"lr": 0.5, "momentum": 0.9, "weight_decay": 0.01, "trust_coeff": 0.02} | options
    ),
}


def _muon(params):
    """It takes matrices only, so the rest are frozen."""
    params = [param.requires_grad_(param.ndim == 2) for param in params]
    return torch.optim.Muon([param for param in params if param.requires_grad], lr=0.02)


TORCH_OPTIMIZERS = {
    **{
        name: partial(getattr(torch.optim, name), lr=1.0 if name == "Adadelta" else 0.02)
        for name in [
            "SGD",
            "Adam",
            "Adamax",
            "NAdam",
            "RAdam",
            "Adagrad",
            "Adadelta",
            "RMSprop",
            "Rprop",
            "ASGD",
            "Adafactor",
        ]
    },
    "SGD, Nesterov": partial(torch.optim.SGD, lr=0.02, momentum=0.9, nesterov=True, foreach=True),
    "AdamW, fused": partial(torch.optim.AdamW, lr=0.02, fused=True),
    "AdamW, foreach": partial(torch.optim.AdamW, lr=0.02, foreach=True, amsgrad=True),
    **({"Muon": _muon} if hasattr(torch.optim, "Muon") else {}),
}


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def give_gradients(params, step):
    """The same gradients for the same step: a spike at step 6, and zeros at step 3."""
    generator = torch.Generator().manual_seed(1000 + step)
    scale = {3: 0.0, 6: 30.0}.get(step, 0.1)
    for param in params:
        param.grad = torch.empty_like(param).copy_(scale * torch.randn(param.shape, generator=generator))


def train(optimizer, steps):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        give_gradients(params, step)
        optimizer.step()
    return params


def assert_same(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, check_device=False)


def run_python(*arguments, cwd=ROOT, timeout=240, **environment):
    """Run a real process to its end, and return its output."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": search_path} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout + result.stderr
