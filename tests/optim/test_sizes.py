"""The squares of the weights and of their changes, which a step sums when asked."""

import math

import pytest
import torch

from lightning_stable_opt.kernels.spec import UPDATE_SQUARES, WEIGHT_SQUARES
from lightning_stable_opt.optim.update import Wanted, stepper_of
from tests.support import OPTIMIZERS, SHAPES, assert_same, give_gradients, parameters, train

READER = type("Reader", (), {"wanted": Wanted.SIZES})()

PRECISIONS = [(torch.float32, None), (torch.float32, torch.int8), (torch.bfloat16, None)]


def true_weights(optimizer, params):
    return [p.detach().double() + optimizer.state[p].get("kahan_comp", 0) for p in params]


def sizes_of(optimizer, params):
    report = stepper_of(optimizer).latest.report()
    rows = dict(zip(*report, strict=True))
    return torch.stack([rows[param][[WEIGHT_SQUARES, UPDATE_SQUARES]] for param in params]).cpu()


@pytest.mark.parametrize(("dtype", "state_dtype"), PRECISIONS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sizes_are_those_of_the_step_and_change_no_bit(name, dtype, state_dtype, backend, device):
    asked, plain = (
        OPTIMIZERS[name](
            parameters([*SHAPES, (33, 200)], dtype, device), backend=backend, state_dtype=state_dtype
        )
        for _ in range(2)
    )
    params = train(asked, [0])
    weights, before = [p.detach().double() for p in params], true_weights(asked, params)
    stepper_of(asked).readers.add(READER)
    train(asked, [1])

    changes = [new - old for new, old in zip(true_weights(asked, params), before, strict=True)]
    expected = torch.tensor(
        [[w.square().sum(), c.square().sum()] for w, c in zip(weights, changes, strict=True)]
    )
    # The stored compensation has 8 bits.
    tolerance = 1e-5 if dtype is torch.float32 else 2e-2
    torch.testing.assert_close(sizes_of(asked, params), expected.double(), rtol=tolerance, atol=0)
    assert_same(params, train(plain, [0, 1]))
    assert not sizes_of(plain, plain.param_groups[0]["params"]).any()


def test_a_skipped_tensor_has_no_sizes(backend, device):
    params = parameters(device=device)
    optimizer = OPTIMIZERS["stableadamw"](params, backend=backend, skip_nonfinite=True)
    stepper_of(optimizer).readers.add(READER)
    give_gradients(params, 0)
    params[1].grad[0] = math.nan
    optimizer.step()
    assert optimizer.skipped_tensors == 1
    assert sizes_of(optimizer, params).ne(0).sum(1).tolist() == [2, 0, 2, 2, 2]
