"""A gradient above its tensor's limit is left out exactly as a NaN is, and its true norm is reported."""

import math
from functools import partial

import pytest
import torch

from lightning_stable_opt.kernels.spec import SKIPPED, SQUARES, Clipping
from lightning_stable_opt.optim import adapter
from lightning_stable_opt.optim.combined import Combined
from lightning_stable_opt.optim.one_pass import OnePass
from lightning_stable_opt.optim.update import Policy
from tests.support import OPTIMIZERS, TORCH_OPTIMIZERS, assert_same, parameters

SHAPES = [(7, 9), (5, 4), (3, 3)]
SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9)
# Clean gradients have the norm 1, and a spike has 1.5.
LIMIT, SPIKE, SCALE = 1.25, 1.5, 64.0
POLICIES = {  # the limit of clipping by norm, the micro-batches in a step, and the loss's scale
    "exact": None,
    "one pass": (None, 1, 1),
    "one pass, clipping and scaling": (0.5, 1, SCALE),
    "one pass, accumulating too": (0.5, 2, SCALE),
}

pytestmark = pytest.mark.filterwarnings("ignore:The gradient of")


def combined(params):
    parts = {"ours": OPTIMIZERS["stableadamw"](params[:1]), "torch's": SGD(params[1:])}
    return Combined(parts, dict(zip(params, ["ours", "torch's", "torch's"], strict=True)))


def train(build, setting, bad, device="cpu", backend="auto"):
    """The second step's first backward has `bad` times the gradient, for all but the last tensor."""
    params = parameters(SHAPES, device=device)
    optimizer, one_pass = build(params), OnePass(params, backend)
    stepper, reports = adapter.adapt(optimizer, in_trainer=True), []
    clip, size, scale = setting or (None, 1, SCALE)
    policy = one_pass if setting else Policy(Clipping(1 / scale, limit=0.1), skips_nonfinite=True)
    if not math.isnan(bad):
        policy.norm_limits = {id(param): LIMIT for param in params[:2]}
    for number in range(3 * size):
        factors = [bad, bad, 10] if number == size else [1, 1, 1]
        grads = [each.detach() for each in parameters(SHAPES, device=device, seed=1 + number)]
        grads = [grad / grad.norm() * factor * scale for grad, factor in zip(grads, factors, strict=True)]
        unscale = None if scale == 1 else torch.tensor(1 / scale, device=device)
        one_pass.begin(clip, set(map(id, params)), unscale, (number + 1) % size == 0, size)
        update = stepper.begin_update(policy)
        update.step(params[:1], grads[:1])
        update.step(params[1:], grads[1:])
        policy.end_backward(update)
        update.finish()
        reports.append(update.report().in_order_of(params).stats)
        assert not one_pass.overflowed or math.isnan(bad)
    return [params, optimizer.state_dict()["state"], one_pass.state()], reports[2 * size - 1]


def check(run, size):
    (spiked, report), (with_nan, nan_report) = run(SPIKE), run(math.nan)
    assert_same(spiked, with_nan)
    assert_same(report[:, SKIPPED], nan_report[:, SKIPPED])
    if size == 1:
        assert report[:, SQUARES].sqrt().tolist() == pytest.approx([SPIKE, SPIKE, 10], rel=1e-5)
    else:
        assert report[:, SKIPPED].tolist() == [1, 1, 0] and report[:, SQUARES].isfinite().all()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("policy", POLICIES)
def test_our_optimizers_leave_a_spike_out_as_a_nan(policy, optimizer, backend, device):
    setting, build = POLICIES[policy], partial(OPTIMIZERS[optimizer], backend=backend)
    check(partial(train, build, setting, device=device, backend=backend), setting[1] if setting else 1)


OTHERS = {"SGD": SGD, "combined": combined} | {
    name: TORCH_OPTIMIZERS[name] for name in ("AdamW, foreach", "Muon") if name in TORCH_OPTIMIZERS
}


@pytest.mark.parametrize("optimizer", OTHERS)
@pytest.mark.parametrize("policy", POLICIES)
def test_other_optimizers_leave_a_spike_out_as_a_nan(policy, optimizer):
    size = POLICIES[policy][1] if POLICIES[policy] else 1
    if size > 1 and optimizer not in ("SGD", "combined"):
        pytest.skip("it cannot accumulate in its state")
    check(partial(train, OTHERS[optimizer], POLICIES[policy]), size)
