"""Manual optimization with several optimizers, and accumulation inside the optimizer."""

import math

import optimi
import pytest
import torch

from lightning_stable_opt import GradientRelease, GradNormMonitor, StableAdamW
from tests.plugin.harness import L2, Model, fit, loader
from tests.plugin.test_other_optimizers import CountsOnItself
from tests.support import OPTIMIZERS, assert_same, peek


class Alternating(Model):
    """Two players, as in a GAN: each backward also reaches the other one's parameters."""

    def __init__(self, second=OPTIMIZERS["lars"], marked=True, after=lambda module, optimizer: None):
        super().__init__()
        self.automatic_optimization = False
        self.second, self.marked, self.after = second, marked, after
        self.true_norms = {}

    def configure_optimizers(self):
        rest = [param for name, param in self.named_parameters() if not name.startswith("head")]
        return [OPTIMIZERS["stableadamw"](rest), self.second(self.head.parameters())]

    def training_step(self, batch, batch_idx):
        for number, optimizer in enumerate(self.optimizers()):
            optimizer.zero_grad()
            params = optimizer.param_groups[0]["params"]
            self.manual_backward(0.1 * self.loss(batch))
            with GradientRelease.releasing(optimizer if self.marked else None):
                self.manual_backward(self.loss(batch) * (number + 1))
            grads = [grad for grad in map(peek, params) if grad is not None]
            self.true_norms[number] = float(torch.nn.utils.get_total_norm(grads))
            self.after(self, optimizer)
            optimizer.step()


def test_marked_backwards_release_exactly():
    ordinary, released = (
        fit(Alternating(), callbacks=[GradNormMonitor()]),
        fit(Alternating(), {"strict": True}),
    )
    assert_same(released.weights, ordinary.weights)
    assert not released.warnings and not any(released.model.true_norms.values())
    metrics, truth = released.trainer.callback_metrics, ordinary.model.true_norms
    for number in (0, 1):
        assert metrics[f"gradient_norms/optimizer_{number}/l2_norm"] == pytest.approx(truth[number], rel=1e-5)
    assert metrics[L2] == pytest.approx(math.hypot(truth[0], truth[1]), rel=1e-5)


def test_unmarked_backwards_defer():
    ordinary, deferred = fit(Alternating(marked=False)), fit(Alternating(marked=False), {})
    assert_same(deferred.weights, ordinary.weights)
    assert len(deferred.warnings) == 1 and "releasing(optimizer)" in deferred.warnings[0]
    with pytest.raises(RuntimeError, match=r"strict=True.*manual optimization"):
        fit(model := Alternating(marked=False), {"strict": True})
    assert_same(list(model.parameters()), list(Model().parameters()))


def test_another_optimizer_beside_ours_defers_alone_and_has_its_norms_logged():
    ordinary, released = fit(Alternating(CountsOnItself)), fit(Alternating(CountsOnItself), {})
    assert_same(released.weights, ordinary.weights)
    assert len(released.warnings) == 1 and "CountsOnItself" in released.warnings[0]
    assert released.model.true_norms[0] == 0
    logged = released.trainer.callback_metrics["gradient_norms/optimizer_1/l2_norm"]
    assert logged == pytest.approx(ordinary.model.true_norms[1], rel=1e-5)


def clip(module, optimizer):
    module.clip_gradients(optimizer, 0.01, "norm")


def test_norms_are_from_before_a_manual_clip():
    outcome = fit(Alternating(marked=False, after=clip), callbacks=[GradNormMonitor()])
    logged = outcome.trainer.callback_metrics["gradient_norms/optimizer_0/l2_norm"]
    assert logged == pytest.approx(outcome.model.true_norms[0], rel=1e-5) and logged > 1


def backward_again(module, optimizer):
    module.manual_backward(module.first.weight.sum())


def marked_again(module, optimizer):
    with GradientRelease.releasing(optimizer):
        backward_again(module, optimizer)


@pytest.mark.parametrize(
    ("after", "message"),
    [(clip, "unclipped"), (backward_again, "second gradient"), (marked_again, "Mark only")],
)
def test_a_wrong_mark_raises(after, message):
    with pytest.raises(RuntimeError, match=message):
        fit(
            Alternating(after=lambda module, optimizer: module.global_step > 3 and after(module, optimizer)),
            {},
        )


def forward_again(module, optimizer):
    module.log("later", module.head(module.first(torch.ones(8))).sum())


@pytest.mark.parametrize(
    ("after", "cause"),
    [(clip, "clip_gradients"), (backward_again, "several parts"), (forward_again, "code uses")],
)
def test_a_mark_that_is_wrong_from_the_first_step_defers(after, cause):
    outcome = fit(Alternating(after=after), {})
    assert_same(outcome.weights, fit(Alternating(after=after)).weights)
    assert cause in outcome.warnings[0] and all(outcome.model.true_norms.values())


def test_optimizer_accumulation_equals_optimis_and_keeps_the_saving():
    outcome = fit(Model(schedule=None), {"optimizer_accumulation": True}, accumulate_grad_batches=3)
    assert outcome.most_alive == 1 and not outcome.warnings

    model = Model()
    optimizer = optimi.StableAdamW(model.parameters(), lr=0.02, triton=False, gradient_release=True)
    optimi.prepare_for_gradient_release(model, optimizer)
    for _ in range(2):
        for index, batch in enumerate(loader()):
            optimizer.optimizer_accumulation = index not in (2, 5, 6)
            (model.loss(batch) / 3).backward()
    # A bias in front of a batch norm has a gradient of pure rounding error, which Adam magnifies.
    names = [name for name, _ in model.named_parameters() if name not in NOISE]
    assert_same(*([each.get_parameter(name) for name in names] for each in (outcome.model, model)), 1e-5)


NOISE = ("first.bias", "blocks.0.0.bias", "blocks.1.0.bias")


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ("lars", {}, "needs StableAdamW"),
        (lambda p: StableAdamW(p, 0.02), {"gradient_clip_val": 1.0}, "clipping"),
    ],
)
def test_optimizer_accumulation_defers_where_it_has_no_meaning(optimizer, options, message):
    ordinary, deferred = (
        fit(Model(optimizer), release, accumulate_grad_batches=2, **options)
        for release in (None, {"optimizer_accumulation": True})
    )
    assert_same(deferred.weights, ordinary.weights)
    assert len(deferred.warnings) == 1 and message in deferred.warnings[0]


def test_a_loop_that_never_clears_its_gradients_is_reported():
    def training_step(module, batch, batch_idx):
        with GradientRelease.releasing(optimizer := module.optimizers()):
            module.manual_backward(module.loss(batch))
        optimizer.step()

    model = type("Uncleared", (Model,), {"training_step": training_step})(schedule=None)
    model.automatic_optimization = False
    outcome = fit(model, {})
    assert "were not cleared" in outcome.warnings[0] and "no zero_grad" in outcome.release.status.reason
