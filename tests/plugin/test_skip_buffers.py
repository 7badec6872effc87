"""What a bad batch leaves in the model's buffers, against a run that never had that batch."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_stable_opt import GradientRelease, SkipSpikes
from tests.plugin.spiky import Absent, Spiky, train
from tests.support import assert_same

LARGE = 8192  # rows of 16 numbers


class Centre(nn.Module):
    """It subtracts a running mean, which it updates from its `first` call with the run's batch number on."""

    def __init__(self, width, how, rows=1, first=0, persistent=True):
        super().__init__()
        self.how, self.first, self.number = how, first, 0
        self.register_buffer("centre", None if how == "created" else torch.zeros(rows, width), persistent)

    def forward(self, x):
        result, mean = x if self.centre is None else x - self.centre[-1], x.detach().mean(0)
        if self.number < self.first:
            return result
        if self.how == "in place":
            self.centre.lerp_(mean, 0.1)
        elif self.how == "one element":
            self.centre[-1, -1] = mean[0]
        elif self.how == "data":
            self.centre.data.lerp_(mean, 0.1)
        elif self.how == "new data":
            self.centre.data = self.centre.lerp(mean, 0.1)
        elif self.how == "growing":
            self.centre = torch.cat([self.centre, mean[None]])
        else:
            self.centre = mean[None] if self.centre is None else self.centre.lerp(mean, 0.1)
        return result


def with_norm(kind, *args, norm, **options):
    model = kind(*args, norm=norm, **options)

    def on_train_batch_start(batch, batch_idx):
        model.blocks[3].number = batch_idx

    model.on_train_batch_start = on_train_batch_start
    return model


def everything(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_as_if_absent(norm, bad, batches=14, callbacks=(), **options):
    trainer, said = train(
        model := with_norm(Spiky, bad, norm=norm), [SkipSpikes(), *callbacks], batches, **options
    )
    train(reference := with_norm(Absent, zeroed=bad, norm=norm), [], batches, **options)
    assert trainer.callback_metrics["skipped_spikes"] == len(bad) and not said
    assert_same(everything(model), everything(reference))


@pytest.mark.parametrize(("rows", "first"), [(1, 0), (1, 11), (LARGE, 0), (LARGE, 10)])
@pytest.mark.parametrize("how", ["in place", "one element", "data", "new data", "rebound"])
def test_a_buffer_is_put_back_however_it_was_changed(how, rows, first):
    assert_as_if_absent(
        partial(Centre, how=how, rows=rows, first=first, persistent=False), {11: 30, 12: math.nan}
    )


@pytest.mark.parametrize("norm", [partial(Centre, how="created"), partial(Centre, how="growing"), "lazy"])
def test_so_is_one_that_the_bad_batch_gave_its_shape(norm):
    assert_as_if_absent((lambda _: nn.LazyBatchNorm1d()) if norm == "lazy" else norm, {0: math.nan}, 3)


def test_under_accumulation_the_sound_micro_batches_changes_stay():
    norm, release = partial(Centre, how="in place"), GradientRelease(exact=False, compress=True)
    assert_as_if_absent(norm, {4: math.nan, 8: math.nan}, 12, [release], accumulate_grad_batches=3)


def test_a_step_that_is_left_out_takes_all_its_micro_batches_changes_along():
    model, reference = Spiky(faults={12: ("head", 1000)}, norm=nn.BatchNorm1d), Spiky(norm=nn.BatchNorm1d)
    train(model, [SkipSpikes()], 26, accumulate_grad_batches=2)
    train(reference, [], 24, accumulate_grad_batches=2)
    assert_same(model.state_dict(), reference.state_dict())


def test_a_compiled_forwards_changes_are_put_back():
    def compiled(width):
        (layers := nn.Sequential(nn.BatchNorm1d(width), Centre(width, "rebound"))).compile(
            backend="aot_eager"
        )
        return layers

    assert_as_if_absent(compiled, {0: math.nan, 2: math.nan}, 4)


def test_a_change_after_a_manual_backward_is_put_back():
    class Manual(Spiky):
        def training_step(self, batch, batch_idx):
            self.manual_backward(loss := self.loss(batch_idx))
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.total += loss.detach()

    model, totals = Manual({11: 30}), []
    model.automatic_optimization, model.total = False, nn.Buffer(torch.zeros(()))
    model.on_train_batch_end = lambda *_: totals.append(float(model.total))
    train(model, [SkipSpikes()], 13)
    assert totals[10] == totals[11] < totals[12]


@pytest.mark.parametrize("returns_loss", [True, False])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_batch_that_is_kept_leaves_no_nan_behind_and_a_mask_may_hold_minus_infinity(value, returns_loss):
    class Leaking(Spiky):
        def training_step(self, batch, batch_idx):
            self.total += value if batch_idx == 2 else 1
            self.mask[batch_idx] = -math.inf
            return self.loss(batch_idx) if returns_loss or batch_idx != 2 else None

    model = Leaking()
    model.total, model.mask = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(5))
    trainer, (said,) = train(model, [SkipSpikes()], 5)
    assert model.total == 4 and model.mask.isneginf().all() and "out of Leaking.total" in said
    assert trainer.callback_metrics["skipped_spikes"] == 0


def test_large_constant_buffers_are_not_copied_for_each_batch():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if (
                isinstance(result, torch.Tensor)
                and result.numel() >= 2**19
                and "cop" in str(func).replace("clone", "cop")
            ):
                copied.append(result.dtype)
            return result

    model, copied = Spiky({3: math.nan}), []
    model.mask, model.table = nn.Buffer(torch.ones(2**10, 2**10).tril().bool()), nn.Buffer(torch.rand(2**19))
    with Copies():
        train(model, [SkipSpikes()], 6)
    assert copied == []


def test_a_large_buffer_whose_very_first_change_brings_a_nan_is_named():
    model = with_norm(Spiky, {3: math.nan}, norm=partial(Centre, how="data", rows=LARGE, first=3))
    _, (said,) = train(model, [SkipSpikes()], 9)
    assert "nothing is learnt" in said and "NaN or an infinity in 'blocks.3.centre'" in said
