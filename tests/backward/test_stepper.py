"""The hooks' shortcut for one tensor gives what `step()` gives, and steps aside for anything unusual."""

import pytest
import torch

from lightning_stable_opt import LARS, StableAdamW
from lightning_stable_opt.optim.stepper import Stepper
from tests.support import OPTIMIZERS, assert_same, give_gradients, parameters, train

SHAPES = [(6, 5)] * 3 + [(), (0,), (70_000,)]


def pair(name, dtype=torch.float32):
    def build():
        params = parameters(SHAPES, dtype)
        return OPTIMIZERS[name]([{"params": params[:2]}, {"params": params[2:], "lr": 0.003}])

    optimizers = build(), build()
    return [(optimizer, train(optimizer, range(2))) for optimizer in optimizers]


def step_both(ours, theirs, disturb=lambda optimizer, param: None):
    """Step one optimizer tensor by tensor and the other whole. Returns how many tensors went the long way."""
    for optimizer, params in (ours, theirs):
        give_gradients(params, 6)
        disturb(optimizer, params[1])  # params[0] comes first, and leaves a route that would suit it
    theirs[0].step()
    optimizer, params = ours
    update, long_way = optimizer._update, []
    optimizer._update = lambda *arguments: (long_way.append(1), update(*arguments))
    stepper = Stepper(optimizer)
    for param in params:
        stepper([param], [param.grad])
    del optimizer._update
    assert_same(params, theirs[1])
    assert_same(optimizer.state_dict()["state"], theirs[0].state_dict()["state"])
    return len(long_way)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_shortcut_is_taken_and_exact(name, dtype):
    ours, theirs = pair(name, dtype)
    assert step_both(ours, theirs) == 0
    torch.testing.assert_close(ours[0].grad_norms, theirs[0].grad_norms, rtol=1e-6, atol=0)


def moment_key(optimizer):
    return {StableAdamW: "exp_avg", LARS: "momentum_buffer"}[type(optimizer)]


def state_in_another_dtype(optimizer, param):
    own, key = optimizer.state[param], moment_key(optimizer)
    own[key] = own[key].double()


def transposed_gradient(optimizer, param):
    param.grad = param.grad.t().contiguous().t()


def missing_moment(optimizer, param):
    del optimizer.state[param][moment_key(optimizer)]


def leftover_compensation(optimizer, param):
    optimizer.state[param]["kahan_comp"] = torch.zeros_like(param, dtype=torch.bfloat16)


def cleared_state(optimizer, param):
    optimizer.state[param].clear()


@pytest.mark.parametrize(
    "disturb",
    [state_in_another_dtype, transposed_gradient, missing_moment, leftover_compensation, cleared_state],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_unusual_tensor_goes_the_long_way(name, disturb):
    assert step_both(*pair(name), disturb) == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_of_the_wrong_shape_never_reaches_a_kernel(name):
    (optimizer, params), (_, untouched) = pair(name)
    optimizer.state[params[1]][moment_key(optimizer)] = torch.zeros(2)
    stepper = Stepper(optimizer)
    stepper(params[:1], [params[0].grad])
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        stepper(params[1:2], [params[1].grad])
    assert_same(params[1], untouched[1])
