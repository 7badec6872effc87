"""Features drawn at random and used together, against the run without release and the unbroken run."""

import math
import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_stable_opt import GradNormMonitor, SkipSpikes
from tests.plugin.harness import Model, fit, leftovers
from tests.plugin.test_exactness import BY_NORM, BY_VALUE, scaled
from tests.stand_in import device
from tests.support import OPTIMIZERS, assert_same

QUICK_SEEDS, ALL_SEEDS = 40, 240
STEPS, BATCHES = 16, 7  # in the run, and in an epoch
FIRST_SPIKE = 12  # the step from which the histories are long enough to show one
ACCUMULATING = {  # with exact=False they take micro-batches into their state
    **OPTIMIZERS,
    "stableadamw, 8 bits": partial(OPTIMIZERS["stableadamw"], state_dtype=torch.int8),
    "SGD": partial(torch.optim.SGD, lr=0.005, momentum=0.9),
}
CHOICES = ACCUMULATING | {
    "AdamW": partial(torch.optim.AdamW, lr=0.02),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.02),
}
TAKE_SPARSE = ("SGD", "Adagrad")
CLIPPING = {None: {}, "value": BY_VALUE, "norm": BY_NORM}
MODES = {
    "default": {},
    "two_pass": {"two_pass": True},
    "inexact": {"exact": False, "compress": False},
    "compressed where needed": {"exact": False},
    "compressed": {"exact": False, "compress": True},
}


@dataclass(frozen=True)
class Combination:
    optimizer: str
    precision: str
    clipping: str | None
    accumulation: int
    mode: str
    skips_spikes: bool
    oddities: frozenset
    loss_spike: tuple[int, float] | None  # a step, and a factor for the loss of its first micro-batch
    gradient_spike: int | None  # a step
    resume_at: int
    callbacks_reversed: bool

    @property
    def needs_whole_gradient(self):
        return self.clipping == "norm" or self.precision == "16-mixed"

    @property
    def compresses(self):
        has_rule = (
            self.clipping != "norm" and self.optimizer in ACCUMULATING and "sparse" not in self.oddities
        )
        lacks_rule = self.accumulation > 1 and not has_rule
        return self.mode == "compressed" or (self.mode == "compressed where needed" and lacks_rule)

    @property
    def is_exact(self):
        approximates = self.compresses or self.needs_whole_gradient or self.accumulation > 1
        return MODES[self.mode].get("exact", True) or not approximates

    @property
    def must_release(self):
        if self.compresses:
            return False
        if "exact" in MODES[self.mode]:
            return self.accumulation == 1 or self.optimizer in ACCUMULATING
        return not self.needs_whole_gradient or (self.mode == "two_pass" and self.accumulation == 1)

    @property
    def skips_single_tensors(self):
        """A known difference from the run without release, which leaves that whole step out."""
        judges_whole = self.mode == "two_pass" and self.needs_whole_gradient
        return (
            self.skips_spikes and self.gradient_spike is not None and self.must_release and not judges_whole
        )


def draw_combination(seed):
    draw = random.Random(seed)
    optimizer, clipping = draw.choice(list(CHOICES)), draw.choice([None, None, "value", "norm", "norm"])
    precision = draw.choice(["32-true", "32-true", "bf16-true", "bf16-mixed", "16-mixed"])
    oddities = {each for each in ("0-d", "tied", "frozen", "unused") if draw.random() < 0.4}
    # torch can neither clip a sparse gradient, nor add two of them in 16 bits.
    if optimizer in TAKE_SPARSE and draw.random() < 0.4:
        oddities, clipping, precision = oddities | {"sparse"}, None, "32-true"
    skips_spikes = draw.random() < 0.6
    first, second = draw.sample(range(FIRST_SPIKE, STEPS), 2)
    factor = draw.choice([1e3, math.nan]) if skips_spikes else 30.0
    return Combination(
        optimizer,
        precision,
        clipping,
        accumulation=draw.choice([1, 1, 2, 3]),
        mode=draw.choice(list(MODES)),
        skips_spikes=skips_spikes,
        oddities=frozenset(oddities),
        loss_spike=(first, factor) if draw.random() < 0.6 else None,
        gradient_spike=second if draw.random() < 0.4 else None,
        resume_at=draw.randrange(1, STEPS),
        callbacks_reversed=draw.random() < 0.5,
    )


class Odd(Model):
    def __init__(self, combination):
        switches = dict.fromkeys(combination.oddities & {"tied", "unused"}, True)
        super().__init__(CHOICES[combination.optimizer], **switches)
        self.combination, oddities = combination, combination.oddities
        self.table = nn.Embedding(512, 8, sparse="sparse" in oddities)  # large enough for 8-bit state
        self.temperature = nn.Parameter(torch.tensor(0.9)) if "0-d" in oddities else 1.0
        self.blocks[0][1].requires_grad_("frozen" not in oddities)

    def on_train_batch_start(self, batch, batch_idx):
        """The data follows from the position, since Lightning restarts a plain loader in mid-epoch."""
        generator = torch.Generator().manual_seed(BATCHES * self.current_epoch + batch_idx)
        x, y = torch.randn(2, 16, 8, generator=generator).to(self.device, self.dtype)
        self.batch = x, y, torch.randint(512, (16,), generator=generator).to(self.device)

    def training_step(self, batch, batch_idx):
        (x, y, tokens), combination = self.batch, self.combination
        loss = self.loss(((x + self.table(tokens)) * self.temperature, y), batch_idx)
        if batch_idx % combination.accumulation:
            return loss
        if combination.loss_spike and self.global_step == combination.loss_spike[0]:
            return loss * combination.loss_spike[1]
        if self.global_step == combination.gradient_spike:
            return loss + 300 * (self.head.bias - self.head.bias.detach()).sum()
        return loss


def run(combination, release, callbacks=(), **options):
    ours = [GradNormMonitor(), *([SkipSpikes()] if combination.skips_spikes else [])]
    options |= CLIPPING[combination.clipping] | {"accumulate_grad_batches": combination.accumulation}
    options |= scaled() if combination.precision == "16-mixed" else {"precision": combination.precision}
    return fit(
        Odd(combination),
        release,
        [*ours, *callbacks],
        reverse_callbacks=combination.callbacks_reversed,
        max_steps=STEPS,
        max_epochs=-1,
        limit_val_batches=0,
        **options,
    )


def skipped(outcome):
    return int(outcome.trainer.callback_metrics.get("skipped_spikes", 0))


def check(combination, folder):
    release = MODES[combination.mode]
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=combination.resume_at, save_top_k=-1)
    whole = run(combination, release, [saver], enable_checkpointing=True)
    assert whole.trainer.global_step == STEPS and not leftovers(whole.trainer)
    assert all(weight.isfinite().all() for weight in whole.weights.values())
    assert (whole.model.first.weight.cpu() - Odd(combination).first.weight).abs().max() > 1e-3
    assert (whole.release.status.mode == "compressed") == combination.compresses
    if combination.must_release:
        assert whole.release.status.active, whole.warnings
    elif combination.is_exact:
        assert not whole.release.status.active and whole.warnings
    if combination.skips_spikes and combination.loss_spike:
        assert skipped(whole) >= 1

    resumed = run(combination, release, ckpt_path=folder / f"step={combination.resume_at}.ckpt")
    assert len(resumed.norms) == STEPS - combination.resume_at
    # A resumed run's first step may be watched, and then its whole gradient is known in time.
    if not (combination.skips_single_tensors and combination.resume_at == combination.gradient_spike):
        assert_same(resumed.weights, whole.weights)
    assert skipped(resumed) == skipped(whole)

    if combination.skips_single_tensors:
        assert any("left out 'head.bias' at step" in text for text in whole.warnings)
        assert skipped(whole) == skipped(run(combination, None))
    elif combination.is_exact:
        ordinary = run(combination, None)
        assert_same(whole.weights, ordinary.weights)
        assert skipped(whole) == skipped(ordinary)
        torch.testing.assert_close(whole.norms, ordinary.norms, rtol=1e-5, atol=0, equal_nan=True)
    elif combination.compresses:
        ordinary = run(combination, None)
        assert skipped(whole) == skipped(ordinary) and not whole.warnings
        # Only the table is large enough to be rounded, and the first step's norms do not yet depend on that.
        torch.testing.assert_close(whole.norms[0], ordinary.norms[0], rtol=0.02, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEEDS)) for seed in range(ALL_SEEDS)],
)
def test_combination(seed, tmp_path):
    combination = draw_combination(seed)
    if device.form and "sparse" in combination.oddities:
        pytest.skip("the stand-in has no sparse tensors")
    print(combination)  # which pytest shows on a failure
    check(combination, tmp_path)
