"""`exact=False` without compression: against its rules in float64, and against the ordinary run."""

import logging
import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_stable_opt import LARS, GradientRelease, GradNormMonitor, StableAdamW
from lightning_stable_opt.kernels.spec import SKIPPED, USED_SQUARES
from lightning_stable_opt.optim.one_pass import OnePass
from lightning_stable_opt.optim.update import stepper_of
from tests.plugin.harness import L1, L2, QUIET, Model, dataset, fit
from tests.plugin.test_exactness import BY_NORM, BY_VALUE, scaled
from tests.support import OPTIMIZERS, ROOT, TORCH_OPTIMIZERS, assert_same, parameters

INEXACT = {"exact": False, "compress": False}
ADAMW = TORCH_OPTIMIZERS["AdamW, fused"]
SGDS = {
    "ours": partial(LARS, lr=0.02, momentum=0.9, dampening=0.2, weight_decay=0.1, adapt=False),
    "torch's": partial(torch.optim.SGD, lr=0.02, momentum=0.9, dampening=0.2, weight_decay=0.1),
}
SHAPES = [(70, 65), (5,)]


def gradients(number, shapes=SHAPES):
    generator = torch.Generator().manual_seed(number)
    return [0.3 + torch.randn(shape, generator=generator) * (1 + number % 3) for shape in shapes]


def backward(optimizer, one_pass, grads, limit=None, last=True, size=1, unscale=None):
    """One released backward, without a Trainer. A gradient of None is absent."""
    pairs = [
        (param, grad.to(param))
        for param, grad in zip(one_pass.params, grads, strict=True)
        if grad is not None
    ]
    one_pass.begin(limit, {id(param) for param, _ in pairs}, unscale, last, size)
    update = stepper_of(optimizer).begin_update(one_pass)
    for param, grad in pairs:
        update.step([param], [grad])
    one_pass.end_backward(update)
    update.finish()
    return update.report()


@pytest.mark.parametrize("update_clipping", [True, False])
def test_accumulation_in_the_moments_follows_its_rule(update_clipping, backend, device):
    params = parameters(SHAPES, device=device)
    optimizer = StableAdamW(
        params, 0.1, (0.8, 0.9), 0.1, 1e-6, update_clipping=update_clipping, backend=backend
    )
    one_pass = OnePass(params, backend)
    w = params[0].detach().cpu().double()
    m = v = torch.zeros_like(w)
    for step, size in enumerate((3, 3, 2), 1):
        rest1, rest2 = (0.2 / (1 - 0.8**step)), (0.1 / (1 - 0.9**step))
        m, v, rms_squared = (1 - rest1) * m, (1 - rest2) * v, 0
        for part in range(size):
            grads = [grad * step**2 / size for grad in gradients(10 * step + part)]
            backward(optimizer, one_pass, grads, last=part == size - 1, size=size)
            m = m + rest1 * grads[0].double()
            square = grads[0].double().square() + (part == size - 1) * (1 - 1 / size) * m.square()
            v = v + rest2 * square
            rms_squared += (square / v).mean()
            if part < size - 1:
                assert_same(params[0].double(), w, 1e-6)
        rate = 0.1 / max(1, rms_squared.sqrt() if update_clipping else 1)
        w = w - rate * 0.1 * w - rate * m / (v.sqrt() + 1e-6)
        assert rms_squared > 1 and optimizer.state[params[0]]["step"] == step
    assert_same(params[0].double(), w, 1e-5)
    assert_same(optimizer.state[params[0]]["exp_avg"].double(), m, 1e-5)


@pytest.mark.parametrize("trust_clip", [False, True])
def test_lars_takes_the_ordinary_step_where_micro_batches_agree_or_have_shown_how_they_cancel(
    trust_clip, backend, device
):
    options = {"backend": backend, "trust_clip": trust_clip}
    ours, theirs = (OPTIMIZERS["lars"](parameters([(40, 25)], device=device), **options) for _ in range(2))
    (param,), (twin,) = (each.param_groups[0]["params"] for each in (ours, theirs))
    one_pass = OnePass([param], backend)
    for step in range(6):
        # Equal parts at first, then independent ones. The rule learns of that change one step late.
        parts = [gradients(3 * (10 * step + part * (step > 1)), [(40, 25)])[0] / 4 for part in range(4)]
        for number, part in enumerate(parts):
            backward(ours, one_pass, [part], last=number == 3, size=4)
        before, twin.grad = twin.detach().clone(), sum(parts).to(twin)
        theirs.step()
        error = (param - twin).norm() / (twin - before).norm()
        assert error < (1e-4 if step < 2 else 0.4 if step == 2 else 0.05)
        twin.data.copy_(param)
        theirs.state[twin]["momentum_buffer"].copy_(ours.state[param]["momentum_buffer"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_clipped_norm_never_exceeds_the_limit_and_is_the_limit_where_all_grow_together(
    dtype, backend, device
):
    shapes = [(30, 20), (5,), (9, 9)]
    params = parameters(shapes, dtype, device)
    optimizer, one_pass = LARS(params, 0.0, backend=backend), OnePass(params, backend)
    steady, draw = gradients(0, shapes), torch.Generator().manual_seed(0)
    for step in range(12):
        scales = [2.0**step] * 3 if step < 4 else (10 ** (2 * torch.randn(3, generator=draw))).tolist()
        grads = [
            None if step > 4 and step % 4 == at else (grad * scale).to(dtype)
            for at, (grad, scale) in enumerate(zip(steady, scales, strict=True))
        ]
        report = backward(optimizer, one_pass, grads, limit=1.5)
        clipped = report.stats[:, USED_SQUARES].sum().sqrt()
        assert (0.97 * 1.5 if step < 4 else 0) < clipped <= 1.5
        true_norm = torch.cat([grad.double().flatten() for grad in grads if grad is not None]).norm()
        assert report.norms()[1].item() == pytest.approx(true_norm.item(), rel=1e-5)


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bad", range(3))
def test_a_non_finite_micro_batch_leaves_the_state_sound(name, bad, state_dtype, backend, device):
    params = parameters(SHAPES, device=device)
    optimizer = OPTIMIZERS[name](params, backend=backend, skip_nonfinite=False, state_dtype=state_dtype)
    stepper_of(optimizer).skips.expect()
    one_pass = OnePass(params, backend)
    for number in range(6):
        grads = gradients(number)
        grads[0][0, 0] = math.nan if number == bad else 1.0
        before = params[0].clone()
        report = backward(optimizer, one_pass, grads, 1.0, number % 3 == 2, 3)
        assert bool(one_pass.overflowed) == (bad <= number < 3)
        assert params[0].equal(before) == (number % 3 != 2), "the good micro-batches must still count"
        assert report.stats[:, SKIPPED].sum() == (number == 2)
    assert optimizer.skipped_tensors == 1 and report.norms()[1].isfinite()
    assert params[0].isfinite().all() and not params[0].equal(before)
    assert all(math.isfinite(number) for row in one_pass.state() for number in row)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_nothing_is_read_back_from_the_device(name):
    """A meta tensor has no values, so any read would raise."""
    params = parameters(SHAPES, device="meta")
    optimizer, one_pass = OPTIMIZERS[name](params), OnePass(params)
    for number in range(4):
        grads = [None if number == 1 and len(shape) == 1 else torch.empty(shape) for shape in SHAPES]
        report = backward(optimizer, one_pass, grads, 1.0, number % 2 == 1, 2, torch.ones((), device="meta"))
    assert report.norms()[1].is_meta and one_pass.overflowed.is_meta


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, ADAMW])
@pytest.mark.parametrize("options", [{}, BY_VALUE])
def test_where_no_approximation_is_needed_it_is_the_default(optimizer, options):
    assert_same(fit(Model(optimizer), INEXACT, **options).weights, fit(Model(optimizer), **options).weights)


@pytest.mark.parametrize("optimizer", SGDS)
@pytest.mark.parametrize(
    ("switches", "options"),
    [
        ({}, lambda: {"accumulate_grad_batches": 3}),
        ({"unused": True, "none_loss": 5}, lambda: {"accumulate_grad_batches": 2, "iterable": True}),
        ({}, lambda: {"callbacks": [GradientAccumulationScheduler({0: 4, 1: 1})]}),
    ],
)
def test_sgd_accumulates_exactly(optimizer, switches, options):
    released = fit(Model(SGDS[optimizer], **switches), INEXACT, **options())
    assert_same(released.weights, fit(Model(SGDS[optimizer], **switches), **options()).weights, 1e-5)
    assert released.most_alive == 1 and not any(released.left_at_batch_end) and not released.warnings


@pytest.mark.parametrize("optimizer", ["stableadamw", ADAMW, torch.optim.Adafactor])
def test_unscaling_equals_the_ordinary_run_until_something_overflows(optimizer):
    def run(release, scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=5)
        return fit(
            Model(optimizer), release, plugins=pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        ), scaler

    (released, ours), (ordinary, theirs) = run(INEXACT, 16.0), run(None, 16.0)
    assert_same(released.weights, ordinary.weights)
    assert ours.get_scale() == theirs.get_scale() == 64 and released.most_alive == 1
    released, ours = run(INEXACT, 2.0**20)
    overflows = sum(not math.isfinite(l2) for _, l2 in released.norms)
    assert 3 < overflows < 10 and ours.get_scale() <= 2.0 ** (22 - overflows) and not released.warnings
    assert all(value.isfinite().all() for value in released.weights.values())


class Adapted(pl.LightningModule):
    """A frozen layer with LoRA, an expert that one batch in eight uses, and a layer unfrozen later."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.expert, self.late = (nn.Linear(16, 16) for _ in range(3))
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)
        self.base.requires_grad_(False)

    def training_step(self, x, number):
        self.late.requires_grad_(number >= 20)
        h = self.base(x) + self.up(self.down(x)) + (self.expert(x) if number % 8 == 7 else 0)
        return 30 * (self.late(h) - x.flip(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)  # which, unlike Adam, shows how much was clipped


@pytest.mark.parametrize(("micro_batches", "loss_scale"), [(4, None), (1, 1024.0), (4, 1024.0)])
def test_a_clipped_step_is_as_long_as_the_limit(micro_batches, loss_scale):
    """With a rate of 1 and the same batch each time, the first step of SGD is the clipped gradient."""
    model = Model(partial(LARS, lr=1.0, momentum=0.9, adapt=False), None)
    scaler = torch.amp.GradScaler("cpu", init_scale=loss_scale or 1.0)
    trainer = pl.Trainer(
        max_steps=1,
        gradient_clip_val=0.5,
        accumulate_grad_batches=micro_batches,
        plugins=pl.plugins.MixedPrecision("16-mixed", "cpu", scaler) if loss_scale else None,
        callbacks=[GradientRelease(**INEXACT, strict=True)],
        **QUIET,
    )
    before = nn.utils.parameters_to_vector(model.parameters())
    trainer.fit(model, DataLoader([dataset()[:8]] * micro_batches, None))
    assert 0.45 < (nn.utils.parameters_to_vector(model.parameters()) - before).norm() <= 0.5 + 1e-5


def test_rare_late_and_zero_gradients_still_learn():
    start, moved = Adapted().state_dict(), []
    for callbacks in [], [GradientRelease(exact=False, strict=True)]:
        model, batches = Adapted(), torch.randn(60, 8, 16)
        pl.Trainer(max_epochs=1, gradient_clip_val=1.0, callbacks=callbacks, **QUIET).fit(
            model, DataLoader(batches, None)
        )
        moved.append(
            {name: (p - start[name]).norm() for name, p in model.named_parameters() if p.requires_grad}
        )
    assert all(0.5 < moved[1][name] / moved[0][name] < 2 for name in moved[0]), moved


class Wide(Model):
    def __init__(self):
        super().__init__(lambda params: StableAdamW(params, 0.0), None)
        self.first, self.head = (
            nn.Sequential(nn.Linear(8, 96), nn.Tanh(), nn.Linear(96, 96), nn.Linear(96, 8)) for _ in "ab"
        )


@pytest.mark.parametrize(("size", "slack"), [(1, 1e-5), (3, 0.1), (7, 0.1)])
def test_the_logged_norms_are_those_from_before_clipping(size, slack):
    options = BY_NORM | {"accumulate_grad_batches": size}
    released, ordinary = fit(Wide(), INEXACT, **options), fit(Wide(), None, [GradNormMonitor()], **options)
    torch.testing.assert_close(released.norms, ordinary.norms, rtol=slack, atol=0)
    assert {L1, L2} <= released.trainer.callback_metrics.keys() and min(map(min, released.norms)) > 2


def test_small_tensors_have_their_true_norms_where_a_micro_batch_leaves_some_out():
    build = partial(Model, partial(StableAdamW, lr=0.0), None, unused=True)
    options = {"accumulate_grad_batches": 3, "max_epochs": 1}
    released, ordinary = fit(build(), INEXACT, **options), fit(build(), None, [GradNormMonitor()], **options)
    assert released.most_alive == 1
    torch.testing.assert_close(released.norms, ordinary.norms, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "optimizer", [*OPTIMIZERS, SGDS["torch's"], partial(StableAdamW, lr=0.02, state_dtype=torch.bfloat16)]
)
def test_all_three_together_resume_bit_for_bit(optimizer, tmp_path, caplog):
    saver, options = (
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        BY_NORM | {"accumulate_grad_batches": 3},
    )
    with caplog.at_level(logging.INFO, "lightning_stable_opt"):
        whole = fit(
            Model(optimizer), INEXACT, [saver], enable_checkpointing=True, max_epochs=4, **scaled(**options)
        )
    (line,) = caplog.messages
    assert all(word in line for word in ("exact=False", "shares", "accumulation", "overflow"))
    resumed = fit(
        Model(optimizer), INEXACT, ckpt_path=tmp_path / "epoch=1.ckpt", max_epochs=4, **scaled(**options)
    )
    assert_same(resumed.weights, whole.weights)
    assert (
        whole.most_alive == 1 and not any(whole.left_at_batch_end) and not whole.warnings + resumed.warnings
    )
    assert (whole.model.first.weight - Model().first.weight).abs().max() > 1e-3


def test_a_checkpoint_from_inside_a_step_is_flagged(tmp_path):
    class Saver(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.save_checkpoint(tmp_path / f"{batch_idx}.ckpt")

    fit(Model(), INEXACT, [Saver()], accumulate_grad_batches=2, max_epochs=1)
    inside, after = (
        fit(Model(), INEXACT, ckpt_path=tmp_path / f"{n}.ckpt", accumulate_grad_batches=2) for n in (2, 3)
    )
    assert (
        len(inside.warnings) == 1 and "between two micro-batches" in inside.warnings[0] and not after.warnings
    )


@pytest.mark.parametrize("options", [{}, BY_NORM])
def test_where_no_rule_holds_the_gradients_are_kept_and_the_advice_works(options):
    options = options | {"accumulate_grad_batches": 2}
    kept = fit(Model(ADAMW), INEXACT, **options)
    assert_same(kept.weights, fit(Model(ADAMW), **options).weights)
    advice = "StableAdamW(..., betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, update_clipping=False)"
    assert len(kept.warnings) == 1 and advice in kept.warnings[0]
    advised = eval(f"lambda params: {advice.replace('...', 'params, 0.02')}")
    assert fit(Model(advised), INEXACT, **options).most_alive == 1
    assert_same(fit(Model(advised)).model.head.weight, fit(Model(ADAMW)).model.head.weight, 1e-4)
    nesterov = fit(Model("lars", options={"nesterov": True}), INEXACT, **options)
    assert "nesterov=False" in nesterov.warnings[0]


@pytest.mark.parametrize("options", [lambda: BY_NORM, scaled, lambda: {"accumulate_grad_batches": 2}])
def test_the_default_offers_it_and_it_then_releases(options):
    assert "GradientRelease(exact=False)" in fit(Model(), {}, **options()).warnings[0]
    assert fit(Model(), INEXACT, **options()).most_alive == 1


@pytest.mark.parametrize("other", ["two_pass", "optimizer_accumulation"])
def test_it_is_not_combined_with_the_other_ways(other):
    # Only here, since the GPU check runs this file also where OmegaConf is missing.
    from lightning_stable_opt import ConfigError, load_config

    with pytest.raises(ValueError, match=f"Choose either exact=False or {other}"):
        GradientRelease(exact=False, **{other: True})
    assert load_config(ROOT / "configs/one_pass.yaml").gradient_release.arguments == {"exact": False}
    with pytest.raises(ConfigError, match=f"choose either exact: false or {other}"):
        load_config(ROOT / "configs/one_pass.yaml", [f"gradient_release.{other}=true"])


@pytest.mark.parametrize("compress", [None, True, False])
def test_clipping_micro_batches_by_value_is_named_once_unless_it_was_chosen(compress, monkeypatch):
    monkeypatch.setattr("lightning_stable_opt.plugin.release.inexact.warn", (said := []).append)
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 2}
    outcome = fit(Model(), {"exact": False, "compress": compress}, **options)
    assert ["by value" in each and "compress=True" in each for each in said] == [True] * (compress is None)
    if compress:  # tensors this small are summed without rounding
        torch.testing.assert_close(outcome.weights, fit(Model(), **options).weights)
