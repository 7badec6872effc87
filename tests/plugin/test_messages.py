"""What a deferred step still saves, what the user is told, and what a callback is when it is saved."""

import copy
import io
import logging
import pickle

import lightning.pytorch as pl
import pytest
import torch

from lightning_stable_opt import GradientRelease, GradNormMonitor, StableAdamW
from tests.plugin.harness import Model, fit
from tests.plugin.test_exactness import BY_NORM, halve_gradients, scaled
from tests.support import TORCH_OPTIMIZERS, assert_same, peek

ADAMW = TORCH_OPTIMIZERS["AdamW, foreach"]


class Counting(Model):
    def __init__(self, *args, **switches):
        super().__init__(*args, **switches)
        self.during_forward = []

    def training_step(self, batch, batch_idx):
        self.during_forward.append(sum(peek(param) is not None for param in self.parameters()))
        return super().training_step(batch, batch_idx)


DEFERRED = {
    "clipping": lambda: (Counting(ADAMW), BY_NORM),
    "a scaler": lambda: (Counting(ADAMW), scaled()),
    "compiled": lambda: (Counting(ADAMW, compile_blocks=True), BY_NORM),
    "a missing loss": lambda: (Counting(ADAMW, none_loss=2), BY_NORM),
    "LBFGS": lambda: (Counting(lambda params: torch.optim.LBFGS(params, 0.1, max_iter=3)), {}),
    "an edit": lambda: (type("Editing", (Counting,), {"on_after_backward": halve_gradients})(ADAMW), {}),
}


@pytest.mark.parametrize("name", DEFERRED)
def test_a_deferred_step_frees_the_last_gradients_before_its_forward(name):
    (ordinary, options), (model, more_options) = DEFERRED[name](), DEFERRED[name]()
    outcome = fit(model, {}, **more_options)
    assert_same(outcome.weights, fit(ordinary, **options).weights)
    assert not outcome.release.status.active and len(outcome.warnings) == 1
    assert not any(model.during_forward) and any(ordinary.during_forward)


def test_under_accumulation_only_a_windows_first_forward_finds_none():
    outcome = fit(Counting(ADAMW), {}, accumulate_grad_batches=3, **BY_NORM)
    assert_same(outcome.weights, fit(Counting(ADAMW), accumulate_grad_batches=3, **BY_NORM).weights)
    assert list(map(bool, outcome.model.during_forward)) == [batch % 3 != 0 for batch in range(7)] * 2


def test_gradients_stay_for_code_that_reads_them_before_they_are_cleared():
    seen = []
    hook = {"on_before_zero_grad": lambda module, optimizer: seen.append(module.head.bias.grad is not None)}
    for release in None, {}:
        fit(type("Reading", (Model,), hook)(ADAMW), release, **BY_NORM)
    assert seen[:14] == seen[14:] and sum(seen[14:]) == 12


class Watcher(pl.Callback):
    def on_after_backward(self, trainer, module):
        self.norm = module.head.bias.grad.norm()


def test_one_message_lists_every_cause_and_following_it_turns_release_on():
    troubled = fit(Model(ADAMW, reentrant=True), {}, [Watcher()], accumulate_grad_batches=2, **BY_NORM)
    status, (warning,) = troubled.release.status, troubled.warnings
    words = [
        "Watcher.on_after_backward",
        "clipping by norm",
        "use_reentrant=False",
        "gradient accumulation",
    ]
    assert [word in reason for word, reason in zip(words, status.reasons, strict=True)] == [True] * 4
    # Three share a remedy, which the warning spells out once.
    remedy = "Use GradientRelease(exact=False)" + status.reasons[1].split("(exact=False)")[1]
    assert status.reason == status.reasons[0] and status.reason in warning and warning.count(remedy) == 1
    assert all(reason.replace(remedy, "The same remedy helps.") in warning for reason in status.reasons[1:])
    assert "two_pass" not in warning  # which cannot be combined with accumulation
    mended = fit(Model(ADAMW, reentrant=False), {"two_pass": True}, **BY_NORM)
    assert mended.release.status.active and mended.release.status.reasons == () and not mended.warnings


class Unmarked(Model):
    def __init__(self):
        super().__init__(schedule=None)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.parametrize("build", [lambda: Model(ADAMW), lambda: Model(reentrant=True), Unmarked])
def test_release_is_announced_only_once_a_step_has_confirmed_it(build, caplog):
    class Early(pl.Callback):
        def on_before_backward(self, trainer, module, loss):
            assert trainer.global_step or not caplog.messages

    with caplog.at_level(logging.INFO, "lightning_stable_opt"):
        status = fit(build(), {}, [Early()]).release.status
    line = "Gradient release is on (AdamW's own step): about 1.3 KiB of gradients are no longer held."
    assert caplog.messages == [line] * status.active
    assert status.active == (status.backend == "AdamW")


def through_a_safe_file(value):
    torch.save(value, file := io.BytesIO())
    assert file.tell() < 4000, "the model came along"
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), through_a_safe_file]
)
def test_callbacks_are_saved_as_plain_values_before_during_and_after_a_fit(clone):
    callbacks = [GradientRelease(two_pass=True, harmless_hooks=["backward"]), GradNormMonitor(prefix="own")]
    copies = [clone(callbacks)]

    class Copier(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            copies.append(clone(callbacks))

    fit(Model(), callbacks=[*callbacks, Copier()], max_epochs=1, **BY_NORM)
    copies.append(clone(callbacks))
    assert copies[-1][0].status == callbacks[0].status
    for release, monitor in copies:
        outcome = fit(Model(), callbacks=[release, monitor], max_epochs=1, **BY_NORM)
        assert (
            release.status.active
            and outcome.most_alive == 1
            and "own/l2_norm" in outcome.trainer.callback_metrics
        )


def test_stableadamw_has_a_default_rate():
    assert StableAdamW(Model().parameters()).defaults["lr"] == 1e-3
