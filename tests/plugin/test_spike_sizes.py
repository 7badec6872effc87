"""A loss is judged against what is usual for its batch's size, through a real Trainer."""

import dataclasses
import math
import pickle
from collections import UserDict

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from lightning_stable_opt.plugin.monitor.history import LossHistory
from lightning_stable_opt.plugin.monitor.sizes import Sample, Size
from tests.plugin.harness import QUIET, WEIGHTS_ONLY
from tests.plugin.spiky import train

LONG = [400 if number == 29 else 20 + number % 3 for number in range(48)]


class Scripted(pl.LightningModule):
    """`result` turns a loss of about 2, whose gradient is about 1, into what `training_step` returns."""

    def __init__(self, result):
        super().__init__()
        self.weight, self.result = torch.nn.Parameter(torch.zeros(1)), result
        self.random = np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        loss = (2 + self.weight.sum() - self.weight.sum().detach()) * (1 + 0.01 * self.random.normal())
        return self.result(loss, batch_idx, self.trainer)

    def configure_optimizers(self):
        return StableAdamW(self.parameters())


def named(result, batches, callbacks=(), ckpt_path=None, **options):
    """The batches that the monitor names. `SkipSpikes` must have left out as many."""
    monitor = GradNormMonitor()
    trainer = pl.Trainer(callbacks=[monitor, SkipSpikes(), *callbacks], **QUIET | {"max_epochs": 1} | options)
    loader = DataLoader(range(len(batches)), None, collate_fn=batches.__getitem__)
    trainer.fit(Scripted(result), loader, ckpt_path=ckpt_path, **WEIGHTS_ONLY)
    assert trainer.callback_metrics["skipped_spikes"] == len(monitor.spikes)
    return [spike.batch_idx for spike in monitor.spikes]


def rows(sizes):
    return [torch.ones(size, 2) for size in sizes]


@dataclasses.dataclass
class Padded:
    ids: torch.Tensor
    mask: torch.Tensor


def mask(size):
    return (torch.arange(400) < size).long()[None]


IDS = torch.full((1, 400), 7)
FORMS = {
    "rows": lambda size: torch.ones(size, 2),
    "frames": lambda size: (torch.ones(2, size, 3), torch.zeros(2)),
    "tokens": lambda size: IDS[:, :size],
    "tuple with a mask": lambda size: (IDS, mask(size).bool()),
    "labels": lambda size: {"input_ids": IDS, "labels": IDS.where(mask(size) > 0, -100)},
    "BatchEncoding": lambda size: UserDict(input_ids=IDS, token_type_ids=mask(3), attention_mask=mask(size)),
    "dataclass": lambda size: Padded(IDS, mask(size)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_summed_loss_and_its_gradient_may_grow_with_the_batch_but_no_further(form):
    batches = list(map(FORMS[form], LONG))
    assert named(lambda loss, i, _: loss * LONG[i] * (3 if i == 20 else 1), batches) == [20]
    assert named(lambda loss, i, _: loss * LONG[i] * (3 if i == 29 else 1), batches) == [29]


@pytest.mark.parametrize("parts", [2, 8])
@pytest.mark.parametrize("sizes", [LONG, [32] * 41, [32] * 47 + [1]], ids=["long", "window", "last batch"])
def test_losses_weighted_by_their_share_of_the_step_are_no_spikes(sizes, parts):
    def weighted(loss, i, _):
        return loss * parts * sizes[i] / sum(sizes[i - i % parts :][:parts])

    assert (
        named(weighted, rows(sizes), [GradientRelease()], accumulate_grad_batches=parts, max_epochs=3) == []
    )


@pytest.mark.parametrize("parts", [4, 8])
def test_a_short_history_allows_for_shares_that_it_has_not_seen(parts):
    for seed in range(60):
        sizes, history = (4 * 16 ** np.random.default_rng(seed).random(48)).astype(int), LossHistory()
        shares = (steps := sizes.reshape(-1, parts)) / steps.mean(1, keepdims=True)
        for size, share in zip(sizes.tolist(), shares.flat, strict=True):
            assert history.judge([Sample(5 * share, Size(1, size, size, size, parts))]) == [False]


@pytest.mark.parametrize("power", [-1, 0, 1])
def test_a_changing_accumulation_is_no_spike_and_hides_none(power):
    def weighted(loss, i, trainer):
        return (
            loss
            * trainer.accumulate_grad_batches**power
            * (2 if (trainer.current_epoch, i) == (2, 30) else 1)
        )

    schedule = GradientAccumulationScheduler({0: 1, 1: 4, 3: 1})
    assert named(weighted, rows([8] * 40), [schedule], max_epochs=4) == [30]


def test_a_large_corrupt_batch_is_found_once_the_run_has_shown_that_its_loss_is_a_mean():
    sizes = [400 if number == 29 else 10 + number * 7 % 30 for number in range(32)]
    assert named(lambda loss, i, _: loss * (2 if i == 29 else 1), rows(sizes)) == [29]


def test_a_negative_sum_is_higher_for_a_smaller_batch():
    sizes = [2 if number == 29 else 30 for number in range(32)]
    assert named(lambda loss, i, _: -loss * sizes[i] / (3 if i == 20 else 1), rows(sizes)) == [20]


@pytest.mark.parametrize("seed", range(3))
def test_short_batches_may_be_high_and_noisy_and_hide_nothing_in_a_long_one(seed):
    random, history = np.random.default_rng(seed), LossHistory()
    counts = random.choice([4, 16, 64, 64, 64], 600)
    counts[[200, 400]] = 64
    losses = 2 + (8 + 3 * random.normal(size=600)) / np.sqrt(counts)
    losses[[200, 400]] = 8  # which is usual for 4 items
    samples = (Sample(loss, Size(items=count), True) for loss, count in zip(losses, counts, strict=True))
    assert [number for number, each in enumerate(samples) if history.judge([each])[0]] == [200, 400]


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor, lambda x: torch.tensor([x])])
def test_the_given_mean_is_judged_whatever_the_weight_and_the_result_stays_as_it_is(kind):
    results, seen = [], []

    def result(loss, i, _):
        mean = loss.item() * (2 if i == 29 else 1)  # the size alone would excuse this
        results.append({"loss": loss * (1 + (i == 20)), "mean_loss": kind(mean), "count": kind(LONG[i])})
        return results[-1]

    spy = pl.callbacks.LambdaCallback(on_train_batch_end=lambda _, __, outputs, *___: seen.append(outputs))
    assert named(result, rows(LONG), [spy]) == [29]
    for given, outputs in zip(results, seen, strict=True):
        assert list(given) == list(outputs) == ["loss", "mean_loss", "count"]
        assert given["count"] is outputs["count"] and given["mean_loss"] is outputs["mean_loss"]


def test_a_given_count_excuses_a_sum_where_the_batch_shows_no_size():
    assert named(lambda loss, i, _: {"loss": loss * LONG[i], "count": LONG[i]}, ["text"] * 32) == []
    assert named(lambda loss, i, _: loss * LONG[i], ["text"] * 32) == [29]


def test_a_batch_without_items_is_not_judged_but_a_loss_of_nan_always_is():
    def result(loss, i, _):
        if 12 <= i < 20:  # these zeros would otherwise become the level
            return {"loss": loss * 0, "mean_loss": math.nan, "count": 0}
        return {"loss": loss * (math.nan if i in (24, 26) else 1), "mean_loss": loss, "count": 5 * (i != 26)}

    assert named(result, rows([5] * 30)) == [24, 26]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("count", -1),
        ("count", torch.tensor(math.nan)),
        ("count", 1e300),
        ("count", "7"),
        ("count", [1, 2]),
        ("mean_loss", torch.ones(3)),
        ("mean_loss", torch.tensor(1j)),
        ("mean_loss", True),
    ],
    ids=str,
)
def test_a_key_that_means_something_else_is_warned_of_once_and_ignored(key, value):
    def result(loss, i, _):
        return {
            "loss": loss * (1 + (i == 12)),
            key: value.to(loss.device) if torch.is_tensor(value) else value,
        }

    _, messages = train(model := Scripted(result), [GradientRelease()], batches=3)
    assert sum(f"'{key}' that training_step returns" in each for each in messages) == 1 and model.weight < 0
    with pytest.warns(UserWarning, match="rename the key") as caught:
        assert named(result, rows([5] * 14)) == [12]
    assert sum("rename the key" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(("tolerance", "steps"), [(0.2, [15, 20, 25]), (1, [20, 25]), (30, [])])
def test_the_tolerance_moves_the_thresholds_of_losses_and_gradients(tolerance, steps):
    def result(loss, i, _):
        return loss + {15: 0.15, 20: 1}.get(i, 0) + (loss - loss.detach()) * 9 * (i == 25)

    callbacks = [each(tolerance=tolerance) for each in (GradNormMonitor, SkipSpikes)]
    trainer, _ = train(Scripted(result), callbacks := pickle.loads(pickle.dumps(callbacks)))
    assert [spike.step for spike in callbacks[0].spikes] == steps
    assert trainer.callback_metrics["skipped_spikes"] == len(steps)


@pytest.mark.parametrize("callback", [GradNormMonitor, SkipSpikes])
@pytest.mark.parametrize("tolerance", [0, -1, math.nan, math.inf, "2", None, True])
def test_a_bad_tolerance_is_refused(callback, tolerance):
    with pytest.raises(ValueError, match="tolerance must be"):
        callback(tolerance=tolerance)


def test_a_resume_remembers_that_the_loss_is_a_mean(tmp_path):
    def result(loss, i, trainer):
        return loss * (2 if (trainer.current_epoch, i) == (1, 0) else 1)

    batches = rows([40, 10, 20, 12] * 5)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "first")
    assert named(result, batches, [saver], enable_checkpointing=True) == []
    assert named(result, batches, ckpt_path=tmp_path / "first.ckpt", max_epochs=2) == [0]


@pytest.mark.parametrize("callback", [GradNormMonitor, SkipSpikes])
def test_two_callbacks_that_would_log_the_same_keys_are_refused(callback):
    with pytest.raises(ValueError, match=f"Two {callback.__name__} callbacks"):
        train(Scripted(None), [callback(), callback()])
