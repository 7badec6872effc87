"""Loading the peers' state, and refusing what does not fit."""

import copy
import math

import optimi
import pytest
import torch

from benchmarks.peers import timm_lars
from lightning_stable_opt import LARS, StableAdamW
from tests.support import OPTIMIZERS, assert_same, give_gradients, parameters, train

ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.1, "eps": 1e-7}
SGD = {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}
PEERS = {
    "optimi": (lambda p: optimi.StableAdamW(p, triton=False, **ADAM), lambda p: StableAdamW(p, lr=9)),
    "optimi, decoupled": (
        lambda p: optimi.StableAdamW(p, triton=False, **ADAM | {"decouple_lr": True, "weight_decay": 9e-4}),
        lambda p: StableAdamW(p, lr=9),
    ),
    "adamw": (lambda p: torch.optim.AdamW(p, **ADAM), lambda p: StableAdamW(p, lr=9, update_clipping=False)),
    "fused adamw": (
        lambda p: torch.optim.AdamW(p, fused=True, **ADAM),
        lambda p: StableAdamW(p, lr=9, update_clipping=False),
    ),
    "timm": (lambda p: timm_lars()(p, trust_coeff=0.02, trust_clip=True, **SGD), LARS),
    "sgd": (lambda p: torch.optim.SGD(p, **SGD), lambda p: LARS(p, adapt=False)),
    "sgd without momentum": (lambda p: torch.optim.SGD(p, lr=0.1), lambda p: LARS(p, adapt=False)),
}


@pytest.mark.parametrize("peer", PEERS)
def test_a_peers_run_continues(peer):
    theirs = PEERS[peer][0](parameters())
    ours = PEERS[peer][1](copy.deepcopy(train(theirs, range(5))))
    ours.load_state_dict(theirs.state_dict())
    assert_same(train(ours, range(5, 12)), train(theirs, range(5, 12)), 1e-5)


def test_a_run_of_optimi_with_release_continues(tmp_path):
    shapes = [(37, 19), (19,)]  # optimi's hooks fail on a scalar
    model = torch.nn.ParameterList(parameters(shapes))
    theirs = optimi.StableAdamW(model.parameters(), triton=False, gradient_release=True, **ADAM)
    optimi.prepare_for_gradient_release(model, theirs)

    def backward(steps):
        for step in steps:
            twins = parameters(shapes)
            give_gradients(twins, step)
            sum((param * twin.grad).sum() for param, twin in zip(model, twins, strict=True)).backward()

    backward(range(5))
    torch.save(theirs.state_dict(), tmp_path / "state.pt")
    ours = StableAdamW([param.detach().clone() for param in model], lr=9)
    ours.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    backward(range(5, 12))
    assert_same(train(ours, range(5, 12)), [param.detach() for param in model], 1e-5)


def test_optimis_kahan_compensation_is_taken_over():
    theirs = optimi.StableAdamW(parameters(dtype=torch.bfloat16), triton=False, **ADAM)
    ours = StableAdamW(copy.deepcopy(train(theirs, range(3))), lr=9)
    ours.load_state_dict(theirs.state_dict())
    loaded, saved = (each.state_dict()["state"][0]["kahan_comp"] for each in (ours, theirs))
    assert saved.any() and torch.equal(loaded, saved)


def test_a_change_of_algorithm_is_pointed_out():
    theirs = torch.optim.AdamW(parameters())
    with pytest.warns(UserWarning, match="update_clipping=False"):
        StableAdamW(train(theirs, [0]), lr=1).load_state_dict(theirs.state_dict())


def saved_by(build, shapes=None, edit=lambda saved: None):
    optimizer = build(parameters(*[shapes] if shapes else []))
    train(optimizer, [0])
    edit(saved := optimizer.state_dict())
    return saved


OURS = OPTIMIZERS["stableadamw"]
REFUSED = {
    "format version 3": lambda: saved_by(OURS, edit=lambda saved: saved.update(format_version=3)),
    "format version 7": lambda: saved_by(OURS, edit=lambda s: s["param_groups"][0].update(format_version=7)),
    r"sizes \[2\]": lambda: saved_by(OURS, [(37, 19), (19,)]),
    r"'exp_avg'.*\(4201,\)": lambda: saved_by(OURS, [(37, 19), (19,), (3, 4, 2, 2), (), (4201,)]),
    "lacks 'exp_avg_sq'": lambda: saved_by(OURS, edit=lambda saved: saved["state"][4].pop("exp_avg_sq")),
    "lr must": lambda: saved_by(OURS, edit=lambda saved: saved["param_groups"][0].update(lr=-1)),
    **{
        f"step count.*{word}": lambda step=step: saved_by(
            OURS, edit=lambda s: s["state"][4].update(step=step)
        )
        for word, step in {
            "at least 0": -5,
            "whole": 1.5,
            "finite": torch.tensor(math.nan),
            "number": "3",
        }.items()
    },
    "an entry for '0'": lambda: saved_by(
        OURS, edit=lambda saved: saved.update(state={"0": saved["state"][0]})
    ),
    "an entry for 9": lambda: saved_by(
        OURS, edit=lambda saved: saved["state"].update({9: saved["state"][0]})
    ),
    "twice": lambda: saved_by(
        OURS, edit=lambda saved: saved["param_groups"][0].update(params=[0, 1, 2, 3, 3])
    ),
    "'exp_avg_sq'.*negative": lambda: saved_by(
        OURS, edit=lambda saved: saved["state"][4]["exp_avg_sq"][7].neg_()
    ),
    "'exp_avg'.*NaN": lambda: saved_by(
        OURS, edit=lambda saved: saved["state"][4]["exp_avg"][7].fill_(math.nan)
    ),
    "torch.int64": lambda: saved_by(
        OURS, edit=lambda saved: saved["state"][3].update(exp_avg=torch.tensor(1))
    ),
    "written by LARS": lambda: saved_by(OPTIMIZERS["lars"]),
    "amsgrad": lambda: saved_by(lambda params: torch.optim.AdamW(params, amsgrad=True)),
    "not decoupled": lambda: saved_by(lambda params: torch.optim.Adam(params, weight_decay=0.1)),
    "alpha": lambda: saved_by(torch.optim.RMSprop),
    "'param_groups'": lambda: {"weight": torch.zeros(1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_does_not_fit_is_refused_by_name_and_changes_nothing(message):
    optimizer, untouched = OURS(parameters(), lr=0.3), OURS(parameters(), lr=0.3)
    for each in (optimizer, untouched):
        train(each, range(3))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(REFUSED[message]())
    assert_same(train(optimizer, [4]), train(untouched, [4]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_that_we_do_not_know_survives(name, tmp_path):
    saving = OPTIMIZERS[name](params := parameters(dtype=torch.bfloat16))
    give_gradients(params[:-1], 0)
    saving.step()
    extra = {"average": torch.arange(3, dtype=torch.float64), "notes": {"seen": [1, 2]}}
    saving.state[params[0]].update(extra)
    saving.state[params[-1]].update(extra)  # which has never been stepped
    saving.state["epochs"] = 4
    torch.save(saving.state_dict(), tmp_path / "state.pt")
    loading = OPTIMIZERS[name](copy.deepcopy(params))
    loading.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_same(train(loading, [1]), train(saving, [1]))
    assert_same(loading.state_dict()["state"], saving.state_dict()["state"])


def test_state_that_we_do_not_know_is_not_shared_with_what_was_loaded():
    saving, loading = OURS(params := parameters()), OURS(others := parameters())
    saving.state["seen"], saving.state[params[0]]["seen"] = [1], [1]
    loading.load_state_dict(saving.state_dict())
    saving.state["seen"].append(2)
    saving.state[params[0]]["seen"].append(2)
    assert loading.state["seen"] == loading.state[others[0]]["seen"] == [1]


def test_nan_moments_load_where_the_run_let_them_in():
    saved = saved_by(lambda params: OURS(params, skip_nonfinite=False))
    saved["state"][0]["exp_avg"].fill_(math.nan)
    optimizer = OURS(parameters())
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["state"][0]["exp_avg"].isnan().all()


def test_a_state_dtype_that_the_checkpoint_overrides_is_pointed_out_and_the_advice_works():
    optimizer = OURS(parameters(), state_dtype=torch.int8)
    with pytest.warns(UserWarning, match="gives way to the checkpoint's.*param_groups"):
        optimizer.load_state_dict(saved_by(OURS))
    optimizer.param_groups[0]["state_dtype"] = torch.int8
    assert optimizer.state[train(optimizer, [1])[-1]]["exp_avg"].dtype is torch.int8
