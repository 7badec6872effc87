"""Spikes on one of two ranks, under DDP and FSDP2."""

import json

import pytest
import torch

from lightning_stable_opt import GradientRelease
from tests.distributed.launch import run_ranks
from tests.distributed.spike_jobs import BAD, CASES, FAULTS
from tests.plugin.spiky import Spiky, train
from tests.support import assert_same

pytestmark = pytest.mark.xdist_group("spikes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spikes")
    codes, output = run_ranks("tests.distributed.spike_jobs", "two_ranks", 2, folder)
    assert codes == [0, 0], output
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank_{rank}.pt") for rank in range(2)]


class BothRanks(Spiky):
    """One process that has both ranks' data, and never sees the bad batches."""

    def training_step(self, batch, batch_idx):
        return None if batch_idx in BAD else (self.loss(batch_idx, 0) + self.loss(batch_idx, 1)) / 2


@pytest.mark.parametrize("case", CASES)
def test_all_ranks_leave_out_what_is_bad_on_one(case, ranks):
    release = [] if CASES[case] is None else [GradientRelease(**CASES[case])]
    train(reference := BothRanks(), release, 24, accumulate_grad_batches=2)
    weights, steps, count = ranks[0]["skip", case]
    assert steps == {11} and count == 4
    assert_same(ranks[1]["skip", case][0], weights)
    torch.testing.assert_close(weights, dict(reference.state_dict()), rtol=0, atol=1e-5)


def test_ranks_with_different_counts_decide_alike(ranks):
    for spikes, count, weights in (results["counts"] for results in ranks):
        assert spikes == [(18, 1)] and count == 1
        assert_same(weights, ranks[0]["counts"][2])


def test_all_ranks_leave_out_a_bad_gradient(ranks):
    for results in ranks:
        assert_same(*results["norm"])


@pytest.mark.parametrize("case", ["ddp, released", "fsdp, released"])
def test_under_release_all_ranks_leave_out_the_same_tensors(case, ranks):
    weights, unmoved, said, count = ranks[0]["tensors", case]
    assert {name.rpartition(".")[0] for name in unmoved} == {"embed", "blocks.0.0", "blocks.1.0"}
    assert len(unmoved) == 6 and count == 1 and sum("all the same" in text for text in said) == 1
    assert_same(ranks[1]["tensors", case][0], weights)


@pytest.mark.parametrize("case", ["ddp", "ddp, released", "fsdp"])
def test_a_nan_on_one_rank_leaves_no_trace_in_a_buffer(case, ranks):
    for centre, count in (results["buffer", case] for results in ranks):
        assert count == 1 and centre.isfinite().all() and centre.any()


@pytest.mark.parametrize("case", ["ddp", "ddp, released", "fsdp, released"])
def test_the_monitor_names_the_rank_and_speaks_once(case, ranks, folder):
    spikes, said, weight_norm, weights = ranks[0]["watch", case]
    assert [spikes[0][key] for key in ("step", "batch_idx", "rank")] == [11, 22, 1]
    layers = [(step, layer) for step, (layer, _) in FAULTS.items()]
    assert [(spike["step"], spike["layer"]) for spike in spikes[1:]] == layers
    assert repr(ranks[1]["watch", case][:2]) == repr((spikes, []))
    assert sum("step 11, batch 22 of epoch 0 on rank 1" in text for text in said) == 1
    lines = (folder / case / "lightning_logs/version_0/spikes.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [spike["step"] for spike in spikes]
    whole = torch.cat([each.flatten() for each in weights.values()]).norm()
    assert weight_norm.item() == pytest.approx(whole.item(), rel=0.01)  # one step earlier
