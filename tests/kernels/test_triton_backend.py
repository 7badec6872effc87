"""The Triton back end against the torch back end: on the GPU if there is one, else in the interpreter."""

import math
import warnings

import pytest
import torch

from lightning_stable_opt.kernels import probe
from lightning_stable_opt.kernels.probe import RAGGED, copy_to, sample
from lightning_stable_opt.kernels.spec import (
    CLIPPED,
    COLUMNS,
    OWN_SUM,
    RATIO,
    SKIPPED,
    SUMS,
    USED_SQUARES,
    Batch,
    Clipping,
)
from lightning_stable_opt.kernels.torch_backend import TorchBackend
from tests.kernels.kinds import ADAM, BF16, CPU, DEVICE, F16, F32, I8, LARS, kind_of

pytest.importorskip("triton")

from lightning_stable_opt.kernels.triton_backend import TritonBackend, Variant, block, upload

BLOCK = block.BLOCK.value
TRITON, TORCH = TritonBackend, TorchBackend
SGD = LARS._replace(adapt=False)

both_rules = pytest.mark.parametrize("rule", [ADAM, LARS], ids=["adam", "lars"])


def batch_of(kind, rule, *sizes, clipping=None):
    return Batch.of(kind, [sample(kind, rule, size) for size in sizes], clipping)


def stepped(batch, backend=TRITON, offset=0):
    batch = copy_to(batch, DEVICE if backend is TRITON else CPU, offset)
    return batch.items, backend(batch.kind).step(batch).cpu()


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_same_items(ours, theirs, names=None):
    for one, other in zip(ours, theirs, strict=True):
        assert_equal(*({key: each.tensors[key] for key in names or one.tensors} for each in (one, other)))


def test_takes_only_what_it_has_kernels_for():
    kind = kind_of(ADAM)
    assert TRITON.takes(kind)
    assert not TRITON.takes(kind._replace(flat=False))
    assert not TRITON.takes(kind._replace(weight_dtype=torch.float64))
    assert not TRITON.takes(kind_of(ADAM, state=F16))
    assert not TRITON.takes(kind._replace(device=torch.device("cuda") if DEVICE == CPU else CPU))


@pytest.mark.parametrize(
    ("dtypes", "rule"),
    [
        ((), ADAM._replace(update_clipping=False)),
        ((F32, BF16), ADAM._replace(update_clipping=False)),
        ((BF16, BF16), ADAM._replace(update_clipping=False)),
        ((BF16, BF16, True), ADAM._replace(update_clipping=False)),
        ((F16, F32, True), ADAM._replace(update_clipping=False)),
        ((BF16, BF16, True), SGD),
        ((F16, F32), SGD),
        ((F16, None, True), SGD),
        ((F32, I8), ADAM._replace(update_clipping=False)),
        ((BF16, I8, True), ADAM._replace(update_clipping=False)),
        ((F16, I8, True), SGD),
    ],
)
def test_bits_are_the_torch_back_ends_where_no_sum_scales_the_step(dtypes, rule):
    kind = kind_of(rule, *dtypes)
    batch = batch_of(kind, rule, RAGGED + BLOCK, 9)
    if "exp_avg_sq" in batch.items[0].tensors:
        # Squares of short numbers: torch's square root on a CPU need not be correctly rounded otherwise.
        rule = rule._replace(beta2=0.0, one_minus_beta2=1.0)
        batch = batch._replace(scalars=[rule, rule])
        for item in batch.items:
            item.tensors["grad"].copy_(item.tensors["grad"].bfloat16())
    assert_same_items(stepped(batch)[0], stepped(batch, TORCH)[0])


@pytest.mark.parametrize("compensated", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_rounding_at_the_ends_of_the_range(dtype, compensated):
    kind = kind_of(SGD, dtype, BF16, compensated)
    item = sample(kind, SGD._replace(skip_nonfinite=False), 400)
    top, tiny = torch.finfo(dtype).max, torch.finfo(F16).tiny
    ends = torch.tensor([top, -top, tiny, -tiny / 3, 2**-24, 0.0, math.inf, -math.inf, math.nan, 1.0])
    item.tensors["weight"].copy_(ends.repeat(40))
    item.tensors["grad"].copy_(ends.repeat_interleave(40))
    item.tensors["momentum_buffer"].zero_()
    batch = Batch.of(kind, [item], None)
    assert_same_items(stepped(batch)[0], stepped(batch, TORCH)[0])


def test_each_item_follows_its_own_rule():
    adams = [ADAM, ADAM._replace(beta2=0.1, one_minus_beta2=0.9, eps_sq=9.0), ADAM._replace(eps=0, eps_sq=0)]
    larses = [LARS, SGD, LARS._replace(lr=0.0), LARS._replace(lr=0.1), LARS._replace(trust_clip=False)]
    for rules in adams, larses:
        kind = kind_of(rules[0])
        items = [sample(kind, rule, 20 + place) for place, rule in enumerate([*rules, rules[0]])]
        items += [sample(kind, rules[0], size) for size in (0, 5, 6)]
        items[-2].tensors["weight"].zero_()
        items[-1].tensors["grad"].zero_()
        probe.compare(TRITON(kind), Batch.of(kind, items, None))


def test_a_first_step_is_not_clipped():
    first = ADAM._replace(beta2=0.0, one_minus_beta2=1.0, eps_sq=1e-30)
    _, stats = stepped(batch_of(kind_of(first), first, RAGGED))
    assert stats[0, RATIO] == 1
    assert stats[0, CLIPPED] == 0


@both_rules
@pytest.mark.parametrize("place", range(5))
def test_alignment_changes_no_bit_and_neighbours_stay(rule, place):
    batch = batch_of(kind_of(rule, BF16, F32, True), rule, RAGGED)
    place %= len(batch.tensors)
    moved = copy_to(batch, DEVICE)
    tensor = moved.tensors[place]
    padded = torch.nn.functional.pad(tensor, (1, BLOCK), value=7)
    moved.tensors[place] = padded[1:-BLOCK]
    moved = Batch.of(moved.kind, moved.items)

    items, stats = stepped(batch)
    assert_equal(TRITON(moved.kind).step(moved), stats)
    assert_same_items(moved.items, items)
    assert padded[0] == 7
    assert (padded[-BLOCK:] == 7).all()


@both_rules
@pytest.mark.parametrize("state", [F32, I8], ids=str)
def test_the_rest_of_a_batch_changes_no_bit(rule, state):
    kind, sizes = kind_of(rule, F32, state), (0, BLOCK, 1, 0, 2 * BLOCK + 1, 3, 0)
    items, stats = stepped(batch_of(kind, rule, *sizes))
    for place, size in enumerate(sizes):
        alone, row = stepped(batch_of(kind, rule, size))
        assert_same_items(alone, [items[place]])
        assert_equal(row[0], stats[place])


@both_rules
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("clipping", [Clipping(factor=0.3), Clipping(unscale=0.25, limit=0.3)])
def test_clipping_gives_the_bits_of_a_gradient_clipped_beforehand(rule, dtype, clipping):
    batch = batch_of(kind_of(rule, dtype), rule, RAGGED, clipping=clipping)
    items, stats = stepped(batch)
    assert_same_items(items, batch.items, ["grad"])

    batch.items[0].tensors["grad"].mul_(clipping.unscale).mul_(clipping.factor).clamp_(
        -clipping.limit, clipping.limit
    )
    expected_items, expected = stepped(batch._replace(clipping=None))
    assert_same_items(items, expected_items, items[0].tensors.keys() - {"grad"})
    assert_equal(stats[:, USED_SQUARES:], expected[:, USED_SQUARES:])


@both_rules
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_tensor_with_sums_that_are_not_finite_is_left_whole(rule, bad):
    batch = batch_of(kind_of(rule, BF16, BF16, True), rule, RAGGED, 4)
    batch.items[0].tensors["grad"][-1] = bad
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        items, stats = stepped(batch)
    assert stats[:, SKIPPED].tolist() == [1, 0]
    assert_same_items(items[:1], batch.items[:1])
    assert not items[1].tensors["weight"].cpu().equal(batch.items[1].tensors["weight"])


@both_rules
def test_shards_step_as_the_whole_tensor_does(rule):
    whole = batch_of(kind_of(rule), rule, 300)
    shards = []
    for part in slice(0, 299), slice(299, 300), slice(0, 0):
        item = whole.items[0]
        cut = {key: tensor[part] for key, tensor in item.tensors.items()}
        shards.append(item._replace(tensors=cut))
    batch = copy_to(Batch.of(whole.kind, shards), DEVICE)

    stats = TRITON(batch.kind).measure(batch)
    assert not stats[:, SUMS:].any()
    stats[:] = stats.sum(0)
    TRITON(batch.kind).apply(batch, stats)

    (expected,), row = stepped(whole, TORCH)
    torch.testing.assert_close(
        torch.cat([item.tensors["weight"] for item in batch.items]).cpu(), expected.tensors["weight"]
    )
    torch.testing.assert_close(stats.cpu(), row.expand(3, -1), rtol=1e-5, atol=0)


@both_rules
@pytest.mark.parametrize("tensors", [1, 12])
def test_a_step_is_three_launches(rule, tensors, monkeypatch):
    launch, launched = Variant.launch, []
    monkeypatch.setattr(Variant, "launch", lambda *arguments: launched.append(launch(*arguments)))
    stepped(batch_of(kind_of(rule), rule, *range(1, tensors + 1)))
    assert len(launched) == 3


def test_block_sums_of_a_huge_tensor_are_added_in_float64():
    # Too large to interpret, but only the number of elements matters to the reduction.
    kind, blocks = kind_of(ADAM), 25_000
    small = sample(kind, ADAM, 1)
    huge = small._replace(
        tensors=small.tensors | {"weight": small.tensors["weight"].expand(blocks * BLOCK - 1)}
    )
    words = upload(Batch.of(kind, [small, huge, small], None)).words
    partials = torch.rand(blocks + 2, SUMS, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    stats = torch.full((3, COLUMNS), math.nan, dtype=torch.float64, device=DEVICE)
    Variant(block.reduce, (), 4).launch(3, words, partials, stats)
    expected = torch.stack([part.double().sum(0) for part in partials.split([1, blocks, 1])])
    torch.testing.assert_close(stats[:, : OWN_SUM + 1], expected, rtol=1e-12, atol=0)
