"""The ways to call an optimizer, and what it does with bad input."""

import copy
import doctest
import functools
import math
import pickle
import warnings

import pytest
import torch

from lightning_stable_opt import LARS, StableAdamW
from lightning_stable_opt.backward import handle
from lightning_stable_opt.optim import lars, stableadamw
from tests.support import OPTIMIZERS, assert_same, give_gradients, parameters, train


@pytest.fixture(params=OPTIMIZERS)
def build(request):
    return OPTIMIZERS[request.param]


@pytest.mark.parametrize("module", [stableadamw, lars, handle])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


def test_closure_runs_with_gradients_on_and_its_loss_is_returned(build):
    (param,) = parameters([(3,)])
    optimizer = build([param])

    def closure():
        param.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert optimizer.grad_norms["l1_norm"] == 3
    with pytest.raises(ValueError, match="closure or a param"):
        optimizer.step(closure, param=param)
    with pytest.raises(ValueError, match="does not hold"):
        optimizer.step(param=torch.zeros(1))


def test_each_tensor_has_its_own_step_count_and_can_be_cleared_alone(build):
    optimizer = build(parameters())
    params = train(optimizer, [0])
    optimizer.zero_grad(param=params[0])
    optimizer.zero_grad(set_to_none=False, param=params[1])
    optimizer.step()
    assert params[0].grad is None and not params[1].grad.any() and params[2].grad.any()
    assert [optimizer.state[param]["step"] for param in params] == [1, 2, 2, 2, 2]


def test_norms_can_be_turned_off(build):
    optimizer = build(parameters(), return_norms=False)
    train(optimizer, [0])
    assert optimizer.grad_norms == {"l1_norm": None, "l2_norm": None}


@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [
        *[(StableAdamW, "lr", value) for value in (-1, math.nan, math.inf, "1e-3", None, True)],
        *[(StableAdamW, "betas", value) for value in ((1.0, 0.9), (0.9, -0.1), (0.9,), 0.9, "ab")],
        (StableAdamW, "eps", -1e-8),
        (StableAdamW, "weight_decay", -0.1),
        (StableAdamW, "max_lr", -1),
        (StableAdamW, "update_clipping", "no"),
        (StableAdamW, "state_dtype", torch.float16),
        (StableAdamW, "backend", "cuda"),
        (LARS, "momentum", -0.1),
        (LARS, "dampening", 1.5),
        (LARS, "nesterov", True),
        (LARS, "trust_coeff", math.nan),
    ],
)
def test_an_invalid_hyperparameter_is_named(algorithm, key, value):
    with pytest.raises(ValueError, match=key):
        algorithm(parameters(), **{"lr": 0.1, key: value})
    optimizer = algorithm(parameters(), lr=0.1)
    with pytest.raises(ValueError, match=key):
        optimizer.add_param_group({"params": parameters(), key: value})
    assert len(optimizer.param_groups) == 1


def test_decoupled_decay_needs_a_peak_rate():
    with pytest.raises(ValueError, match="max_lr"):
        StableAdamW(parameters(), lr=0.1, decouple_lr=True, max_lr=0)
    groups = [{"params": parameters(), "lr": 0.5}]
    assert StableAdamW(groups, lr=0.1, decouple_lr=True).param_groups[0]["max_lr"] == 0.5


@pytest.mark.parametrize(
    ("tensor", "word"), [(torch.eye(2).to_sparse(), "sparse"), (torch.ones(2, dtype=torch.cfloat), "complex")]
)
def test_sparse_and_complex_parameters_are_refused_by_name(build, tensor, word):
    with pytest.raises(ValueError, match=rf"'head\.weight'.*{word}"):
        build([("head.weight", torch.nn.Parameter(tensor))])


@pytest.mark.parametrize("fault", ["sparse", "exp_avg|momentum_buffer", "lr"])
def test_a_fault_in_the_last_tensor_stops_the_step_before_the_first(build, fault, backend, device):
    params = parameters(device=device)
    optimizer = build([{"params": params[:-1]}, {"params": params[-1:]}], backend=backend)
    train(optimizer, [0])
    state = optimizer.state[params[-1]]
    if fault == "sparse":
        params[-1].grad = params[-1].grad.to_sparse()
    elif fault == "lr":
        optimizer.param_groups[1]["lr"] = math.nan
    else:
        state["exp_avg" if "exp_avg" in state else "momentum_buffer"] = torch.zeros(5, device=device)
    before = copy.deepcopy((params, optimizer.state[params[0]]))
    with pytest.raises(ValueError, match=fault):
        optimizer.step()
    assert_same((params, optimizer.state[params[0]]), before)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.double, lambda t: t.mT.contiguous().mT, lambda t: torch.stack([t, t], -1)[..., 0]]
)
def test_state_of_another_dtype_or_layout_is_converted(build, spoil, backend, device):
    kept, spoilt = (build(parameters([(6, 5), (7, 3)], device=device), backend=backend) for _ in range(2))
    train(kept, [0])
    state = spoilt.state[train(spoilt, [0])[1]]
    state.update({key: spoil(value) for key, value in state.items() if key != "step"})
    assert_same(train(spoilt, [1, 2]), train(kept, [1, 2]))


def test_state_follows_the_model_to_another_dtype_layout_and_device(build):
    model = torch.nn.Conv2d(3, 4, 3)
    optimizer = build(model.parameters())
    for move in ({"dtype": torch.bfloat16}, {"memory_format": torch.channels_last}, {"dtype": torch.float32}):
        train(optimizer, [0])
        model.to(**move)
        train(optimizer, [1])
        tensors = {key: value for key, value in optimizer.state[model.weight].items() if key != "step"}
        assert ("kahan_comp" in tensors) == (model.weight.dtype is torch.bfloat16)
        assert {(each.dtype, each.stride()) for each in tensors.values()} == {
            (model.weight.dtype, model.weight.stride())
        }
    state = optimizer.state[model.weight]
    state.update({key: value.to("meta") for key, value in state.items() if key != "step"})
    assert train(optimizer, [2])[0].isfinite().all()


def test_channels_last_equals_contiguous(build, backend, device):
    plain = parameters([(4, 3, 5, 5), (4, 3, 1, 1)], device=device)
    last = [torch.nn.Parameter(p.detach().clone(memory_format=torch.channels_last)) for p in plain]
    assert_same(
        train(build(last, backend=backend), range(4)), train(build(plain, backend=backend), range(4)), 1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_gradient_is_skipped_and_reported_once(build, poison, dtype, backend, device):
    params = parameters([(4200,), (5,)], dtype, device)
    optimizer = build(zip(("bad", "good"), params, strict=True), backend=backend)
    train(optimizer, [0])
    before = copy.deepcopy((params, optimizer.state[params[0]]))
    params[0].grad[-1] = poison
    with pytest.warns(UserWarning, match="NaN, infinite") as caught:
        optimizer.step()
        optimizer.step()
        assert optimizer.skipped_tensors == 2
    assert len([each for each in caught if "NaN, infinite" in str(each.message)]) == 1
    assert_same((params[0], optimizer.state[params[0]]), (before[0][0], before[1] | {"step": 3}))
    assert not torch.equal(params[1], before[0][1])
    assert not optimizer.grad_norms["l2_norm"].isfinite()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_without_skipping_a_nan_reaches_the_weight(build, dtype, backend, device):
    (param,) = parameters([(40,)], dtype, device)
    param.grad = torch.full_like(param, math.nan)
    build([param], skip_nonfinite=False, backend=backend).step()
    assert param.isnan().all()


def test_zeros_stay_finite(backend, device):
    for optimizer in (
        LARS(parameters(device=device), lr=0, weight_decay=0.1, trust_clip=True, backend=backend),
        StableAdamW(parameters(device=device), lr=0.1, eps=0, weight_decay=0, backend=backend),
    ):
        assert_same(train(optimizer, [3]), parameters())
        assert optimizer.skipped_tensors == 0


def test_autograd_notices_a_stepped_weight(build, backend, device):
    (param,) = parameters([(3,)], device=device)
    loss = (param * param).sum()
    train(build([param], backend=backend), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_intent_to_release_without_hooks_warns_once(build):
    optimizer = build(parameters(), gradient_release=True)
    with pytest.warns(UserWarning, match="no hooks") as caught:
        train(optimizer, [0, 1])
    assert len(caught) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_keeps_its_settings_and_steps_alike(build, clone):
    optimizer = build(parameters(), backend="torch", return_norms=False)
    train(optimizer, [0])
    twin = clone(optimizer)
    assert (twin.backend, twin.return_norms) == ("torch", False)
    assert_same(train(twin, [1]), train(optimizer, [1]))


def test_one_cycle_drives_the_momentum(build):
    optimizer = build(parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=6)
    seen = set()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(5):
            give_gradients(optimizer.param_groups[0]["params"], step)
            optimizer.step()
            scheduler.step()
            seen.add(optimizer.param_groups[0].get("betas") or optimizer.param_groups[0]["momentum"])
    assert len(seen) == 5


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_option_that_goes_bad_in_mid_run_stops_the_step(build, value):
    optimizer = build(parameters())
    before, group = copy.deepcopy(train(optimizer, [0])), optimizer.param_groups[0]
    for key in [key for key, good in group.items() if isinstance(good, float | tuple)]:
        good, group[key] = group[key], (0.9, value) if key == "betas" else value
        with pytest.raises(ValueError, match=f"{key}.* finite.*group 0"):
            train(optimizer, [1])
        group[key] = good
    assert_same(group["params"], before)
    group["lr"] = -1e-20  # as a schedule's rounding may leave it
    assert_same(train(optimizer, [1]), before)


def test_tensors_among_the_options_are_followed_as_in_torch():
    results = []
    for make in (torch.optim.AdamW, functools.partial(StableAdamW, update_clipping=False)):
        rate = torch.tensor(0.1)
        optimizer = make(parameters(), lr=rate, betas=(0.9, 0.99), eps=1e-6)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(optimizer, [step])
            scheduler.step()
        assert rate == 0.1 / 8
        rate.fill_(0.3)
        results.append(train(optimizer, [4]))
    assert_same(*results, 1e-5)


@pytest.mark.parametrize("eps", [0, 1e-30])
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [("float32", None), ("bfloat16", None), ("float64", "float32")]
)
def test_a_gradient_whose_square_underflows_moves_a_weight_by_about_the_rate(
    eps, dtype, state_dtype, backend, device
):
    param = torch.zeros(6, dtype=getattr(torch, dtype), device=device)
    optimizer = StableAdamW([param], 1e-3, (0.9, 0.999), 0, eps, state_dtype=state_dtype, backend=backend)
    param.grad = torch.tensor([1e-26, 1e-23, 1e-22, 1e-21, 1e-20, 1e-18]).to(param)
    for _ in range(10):
        optimizer.step()
    assert ((param > -0.0105) & (param < -0.009)).all(), param
    param.grad.zero_()
    optimizer.step()
    assert (param > -0.0116).all(), param
