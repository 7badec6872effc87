"""The `Int8` encoding itself, and Numba's kernels for it against the torch back end."""

import pytest
import torch

from lightning_stable_opt.kernels import probe
from lightning_stable_opt.kernels.numba_backend import NumbaBackend
from lightning_stable_opt.kernels.spec import Batch, noise_seed
from lightning_stable_opt.kernels.torch_backend import Piece
from tests.kernels.kinds import ADAM, BF16, CPU, F32, I8, LARS, kind_of, sum_kinds
from tests.support import OPTIMIZERS


@pytest.mark.parametrize("rule", [ADAM, LARS], ids=["adam", "lars"])
@pytest.mark.parametrize(
    ("weight", "compensated"), [(F32, False), (torch.float64, False), (BF16, False), (BF16, True)], ids=str
)
def test_numba_agrees_with_torch(rule, weight, compensated):
    kind = kind_of(rule, weight, I8, compensated, CPU)
    probe.check(NumbaBackend(kind))
    # Rows that end early, across several of the schedule's blocks, and through the clipped copy.
    items = [probe.sample(kind, rule, 70 * width, rows=70) for width in (41, 129, 200)]
    probe.compare(NumbaBackend(kind), Batch.of(kind, items, probe.CLIPPING))


@pytest.mark.parametrize("weight", [F32, BF16], ids=str)
def test_numba_agrees_with_torch_on_a_sum_of_gradients(weight):
    for kind in sum_kinds(weight, CPU):
        probe.check(NumbaBackend(kind))


def stored(seed, **state):
    kind = kind_of(ADAM, F32, I8, device=CPU)
    values = Piece(probe.sample(kind, ADAM, 200)._replace(seed=seed), kind.tensors)
    for key, value in state.items():
        values[key] = value
    values.flush()
    return values


def test_rounding_is_close_and_unbiased():
    root = torch.logspace(-4, 0, 200)[None]
    m = root * torch.linspace(-1, 1, 200)
    draws = [stored(noise_seed(step, 0), exp_avg=m, exp_avg_sq=root**2) for step in range(400)]
    for errors, step in (
        (torch.cat([each["exp_avg_sq"].sqrt() - root for each in draws]) / root, 1 / 16),
        (torch.cat([each["exp_avg"] - m for each in draws]) / root, 1.2 / 127),
    ):
        assert errors.abs().max() <= step
        assert errors.mean(0).abs().max() <= step / 8


def test_a_second_moment_is_never_stored_as_zero():
    v = torch.zeros(1, 200)
    v[0, 0] = 1
    assert (stored(0, exp_avg=v, exp_avg_sq=v)["exp_avg_sq"] > 0).all()


def test_a_compensation_just_beyond_half_a_gap_keeps_its_sign(backend, device):
    """In float32 the new weight is a tie, which goes down to 1. That leaves 127.002 steps of the code."""
    change = 2**-8 + 0.9 * 2**-24
    weight = torch.ones(4 * 4096, dtype=BF16, device=device)
    weight.grad = -weight.clone()
    optimizer = OPTIMIZERS["lars"](
        [weight], lr=change, weight_decay=0, adapt=False, state_dtype=I8, backend=backend
    )
    optimizer.step()
    assert (weight == 1).all() and (optimizer.state[weight]["kahan_comp"] == 127).all()
