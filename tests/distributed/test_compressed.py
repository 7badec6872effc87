"""Gradients in 8 bits under DDP and FSDP2, against the same ranks without the callback."""

import pytest
import torch

from tests.distributed.compressed_jobs import CASES, Net
from tests.distributed.launch import run_ranks
from tests.support import assert_same

pytestmark = pytest.mark.xdist_group("compressed")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    codes, output = run_ranks("tests.distributed.compressed_jobs", "all", 2, folder)
    assert codes == [0, 0], output
    return [torch.load(folder / f"rank_{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_replicas_are_identical_and_follow_the_ordinary_run(ranks, case):
    ours, other_rank, theirs = ranks[0][(*case, True)], ranks[1][(*case, True)], ranks[0][(*case, False)]
    assert_same(ours["weights"], other_rank["weights"])
    for name, start in Net().state_dict().items():
        wanted = theirs["weights"][name]
        assert 0 < (ours["weights"][name] - wanted).norm() < 0.02 * (wanted - start).norm(), name
    torch.testing.assert_close(ours["norms"], theirs["norms"], rtol=0.01, atol=0, equal_nan=True)
    assert ours["mode"] == "compressed" and ours["peak_share"] < 0.5


def test_ddp_averages_once_a_step(ranks):
    parameters, steps = sum(param.numel() for param in Net().parameters()), 6
    assert 1 <= ranks[0]["ddp", None, True]["elements_sent"] / (parameters * steps) < 1.01  # with padding


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_resume_is_bit_for_bit(ranks, strategy):
    assert_same(ranks[0][strategy, "resumed"]["weights"], ranks[0][strategy, "lars", True]["weights"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_memory_report_counts_this_ranks_share_and_changes_no_weight(ranks, strategy):
    whole = sum(param.nbytes for param in Net().parameters())
    for compresses in True, False:
        result = ranks[0][strategy, "reported", compresses]
        assert_same(result["trained"], ranks[0][strategy, "lars", compresses]["weights"])
        if strategy == "ddp":
            assert result["weights"] == result["state"] == whole
            assert compresses or result["gradients"] >= 2 * whole  # with the wrapper's buckets
        else:  # half of each tensor, and at most two gathered layers with the buffers that they arrive in
            assert 0.5 <= result["state"] / whole < 0.52 and 0.5 <= result["weights"] / whole < 0.8
