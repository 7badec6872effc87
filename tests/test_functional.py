import pytest
import torch

from lightning_stable_opt import LARS, StableAdamW, functional
from tests.support import assert_same, give_gradients, parameters, train

ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-6}
SGD = {"lr": 0.5, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}


def zeros(params):
    return [torch.zeros_like(param) for param in params]


def adam_arguments(params):
    give_gradients(params, 0)
    floors = [torch.tensor(1e-12, dtype=param.dtype) for param in params]
    return [params, [param.grad for param in params], zeros(params), zeros(params), floors, zeros(params)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["stableadamw", "lars"])
def test_a_function_equals_its_class(name, dtype):
    params, grads, moments, *adam_only, comps = adam_arguments(parameters(dtype=dtype))
    state, options = ([moments, *adam_only], ADAM) if name == "stableadamw" else ([moments], SGD)
    step = torch.tensor(0, dtype=torch.int32)
    for number in range(8):
        give_gradients(params, number)
        grads = [param.grad for param in params]
        norms = getattr(functional, name)(params, grads, *state, comps, step=step, kahan_sum=True, **options)
    twins = parameters(dtype=dtype)
    optimizer = StableAdamW(twins, lr=0.01) if name == "stableadamw" else LARS(twins, **SGD)
    assert_same(params, train(optimizer, range(8)))
    assert_same(norms, tuple(optimizer.grad_norms.values()))
    assert step == 8


def test_norms_and_buffers_are_optional():
    param = torch.ones(2)
    norms = functional.lars([param], [torch.ones(2)], None, lr=0.5, step=torch.tensor(0), return_norms=False)
    assert norms == (None, None) and param.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("place", "value", "options", "message"),
    [
        (1, None, {}, "grads"),
        (2, None, {}, "exp_avgs.* is None"),
        (2, torch.zeros(3), {}, "exp_avgs.* shape"),
        (2, torch.zeros(4200).to_sparse(), {}, "exp_avgs.* layout"),
        (3, torch.zeros(4200, device="meta"), {}, "exp_avg_sqs"),
        (3, torch.zeros(4200, dtype=torch.int32), {}, "exp_avg_sqs"),
        (4, torch.tensor(0.5), {}, "eps_sqs"),
        (5, None, {"decouple_lr": True}, "max_lr"),
        (5, None, {"beta2": 1.0}, "betas"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(place, value, options, message):
    arguments, step = adam_arguments(parameters()), torch.tensor(0)
    arguments[place][-1] = value
    with pytest.raises(ValueError, match=message):
        functional.stableadamw(*arguments, step=step, **ADAM | options)
    assert_same(arguments[0], parameters())
    assert step == 0


@pytest.mark.parametrize("place", [1, 2])
def test_a_tensor_without_memory_is_refused(place):
    arguments = adam_arguments(parameters())
    arguments[place][-1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"params\[4\].* no memory"):
        functional.stableadamw(*arguments, step=torch.tensor(0), **ADAM)
    assert_same(arguments[0], parameters())
