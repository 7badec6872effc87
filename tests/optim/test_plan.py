"""Steps reuse a plan, for one tensor as for many, and make a new one for anything unusual."""

import gc
import weakref

import pytest
import torch

from lightning_stable_opt import LARS, StableAdamW, functional, torch_private
from lightning_stable_opt.optim import norms, plan
from lightning_stable_opt.optim.update import Phase, stepper_of
from tests.support import OPTIMIZERS, assert_same, give_gradients, parameters, train

SHAPES = [(6, 5)] * 3 + [(), (0,), (70_000,)]


def pair(name, dtype=torch.float32):
    def build():
        params = parameters(SHAPES, dtype)
        return OPTIMIZERS[name]([{"params": params[:2]}, {"params": params[2:], "lr": 0.003}])

    ours, theirs = build(), build()
    params = train(ours, [0])
    give_gradients(params, 1)
    step_one_by_one(ours, params)
    return (ours, params), (theirs, train(theirs, range(2)))


def step_one_by_one(optimizer, params):
    update = stepper_of(optimizer).begin_update()
    for param in params:
        update.step([param], [param.grad])
    update.finish()


@pytest.fixture
def builds(monkeypatch):
    """The number of tensors in each plan that is made."""
    sizes, build = [], plan.Planner._build
    monkeypatch.setattr(
        plan.Planner,
        "_build",
        lambda self, work, *rest: (sizes.append(len(work.params)), build(self, work, *rest))[1],
    )
    return sizes


def step_both(ours, theirs, disturb=lambda optimizer, param: None):
    """Step one optimizer tensor by tensor and the other whole."""
    for optimizer, params in (ours, theirs):
        give_gradients(params, 6)
        disturb(optimizer, params[1])
    theirs[0].step()
    step_one_by_one(*ours)
    assert_same(ours[1], theirs[1])
    assert_same(ours[0].state_dict()["state"], theirs[0].state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore:Some tensors are stepped by the slower")
def test_plans_are_reused_and_exact(name, dtype, builds):
    ours, theirs = pair(name, dtype)
    builds.clear()
    step_both(ours, theirs)
    assert builds == []
    torch.testing.assert_close(ours[0].grad_norms, theirs[0].grad_norms, rtol=1e-6, atol=0)


def test_every_back_end_and_the_functions_reuse_their_plans(backend, device, builds):
    params = train(LARS(parameters([(5,), (3,)], device=device), backend=backend), range(3))
    for step in range(3):
        functional.lars(params, [torch.ones_like(p) for p in params], None, lr=0.1, step=torch.tensor(step))
    assert builds in ([2, 2], [2])  # an earlier test's tensors may have had the same ids and shapes


def test_measuring_reuses_its_plan_until_a_gradient_changes_its_form(builds):
    params = parameters([(5, 13), (3,)])
    for dtype, value in (torch.float32, 1), (torch.float32, 2), (torch.float32, 3), (torch.bfloat16, 4):
        grads = [torch.full_like(param, value, dtype=dtype) for param in params]
        assert norms.measure(params, grads, "auto").norms()[0] == 68 * value
    assert builds == [2, 2]
    grads[1].untyped_storage().resize_(2)
    with pytest.raises(ValueError, match=r"'grad' of the parameter of shape \(3,\) has no memory"):
        norms.measure(params, grads, "auto")


def test_momentum_that_is_switched_on_gets_its_buffer():
    optimizer = LARS(parameters(), adapt=False)
    train(optimizer, [0])
    optimizer.param_groups[0]["momentum"] = 0.9
    param = train(optimizer, [1])[0]
    assert_same(optimizer.state[param]["momentum_buffer"], param.grad)


def test_without_torchs_guards_every_step_plans_anew(builds, monkeypatch):
    expected = train(OPTIMIZERS["stableadamw"](parameters()), range(3))
    monkeypatch.setattr(torch_private, "_TensorGuards", None)
    assert_same(train(OPTIMIZERS["stableadamw"](parameters()), range(3)), expected)
    assert len(builds) == 1 + 3


def moment_key(optimizer):
    return {StableAdamW: "exp_avg", LARS: "momentum_buffer"}[type(optimizer)]


def state_in_another_dtype(optimizer, param):
    own, key = optimizer.state[param], moment_key(optimizer)
    own[key] = own[key].double()


def transposed_gradient(optimizer, param):
    param.grad = param.grad.t().contiguous().t()


def missing_moment(optimizer, param):
    del optimizer.state[param][moment_key(optimizer)]


def state_kept_in_bfloat16(optimizer, param):
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16


def cleared_state(optimizer, param):
    optimizer.state[param].clear()


@pytest.mark.parametrize(
    "disturb",
    [state_in_another_dtype, transposed_gradient, missing_moment, state_kept_in_bfloat16, cleared_state],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_unusual_tensor_gets_a_new_plan(name, disturb, builds):
    both = pair(name)
    builds.clear()
    step_both(*both, disturb)
    assert builds == ([6, 1, 1] if disturb is state_kept_in_bfloat16 else [6, 1])


def test_the_compensation_goes_when_it_is_no_longer_wanted():
    optimizer = LARS(parameters(dtype=torch.bfloat16))
    state = optimizer.state[train(optimizer, [0])[0]]
    assert "kahan_comp" in state
    optimizer.param_groups[0]["kahan_sum"] = False
    train(optimizer, [1])
    assert "kahan_comp" not in state


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_of_the_wrong_shape_never_reaches_a_kernel(name):
    (optimizer, params), (_, untouched) = pair(name)
    optimizer.state[params[1]][moment_key(optimizer)] = torch.zeros(2)
    update = stepper_of(optimizer).begin_update()
    update.step(params[:1], [params[0].grad])
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        update.step(params[1:2], [params[1].grad])
    assert_same(params[1], untouched[1])


@pytest.mark.parametrize("left", [0, 8], ids=["freed", "shrunk"])
@pytest.mark.parametrize("key", ["weight", "grad", "exp_avg", "exp_avg_sq"])
def test_a_tensor_whose_memory_was_taken_away_raises_before_any_write(key, left, backend, device):
    optimizer = StableAdamW(parameters([(5,), (1000,)], device=device), lr=0.1, backend=backend)
    first, second = train(optimizer, range(2))
    before = first.clone()
    {"weight": second, "grad": second.grad, **optimizer.state[second]}[key].untyped_storage().resize_(left)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"'{key}'.*no memory"):
            optimizer.step()
    assert_same(first, before)


def test_an_update_goes_through_its_phases():
    optimizer = LARS(params := parameters())
    give_gradients(params, 0)
    update = stepper_of(optimizer).begin_update()
    assert update.phase is Phase.OPEN and not update.half_done
    update.step(params[:1], [params[0].grad])
    assert update.half_done
    with pytest.raises(RuntimeError, match="already stepped"):
        optimizer.step()
    params[0].grad = None
    update.pause()
    assert update.phase is Phase.AWAITING_STEP and not update.half_done
    optimizer.step()
    assert update.phase is Phase.DONE and len(update.report().params) == len(params)
    update = stepper_of(optimizer).begin_update()
    update.step(params[1:], [param.grad for param in params[1:]])
    update.abort()
    assert update.phase is Phase.INTERRUPTED and optimizer.state_dict()["param_groups"][0]["half_done"]


def test_a_deleted_optimizer_frees_its_memory_at_once():
    train(LARS(parameters(), momentum=0.9), [0])  # compiling leaves garbage that refers to its callers
    gc.disable()
    try:
        optimizer = LARS(parameters(), momentum=0.9)
        param = train(optimizer, [0])[0]
        step_one_by_one(optimizer, [param])
        references = weakref.ref(param), weakref.ref(optimizer.state[param]["momentum_buffer"])
        del optimizer, param
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
