"""DDP with release against one process on the whole batch. Many cases share a launch, to save time."""

import math
import signal

import pytest
import torch

from tests.distributed import ddp_jobs
from tests.distributed.launch import free_port, run_ranks, run_together
from tests.support import OPTIMIZERS, assert_same

pytestmark = pytest.mark.xdist_group("ddp")
JOBS = "tests.distributed.ddp_jobs"
KEEPS_WRAPPER = {
    "clip by norm": "clipping by norm",
    "comm hook": "ddp_comm_hook",
    "a hook on one rank": "another rank",
}


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return folder, *run_ranks(JOBS, "killed", 3, folder)


@pytest.fixture(scope="module")
def three_ranks(killed):
    folder, *_ = killed
    codes, output = run_ranks(JOBS, "matrix", 3, folder)
    assert codes == [0, 0, 0], output
    return folder


def identical_replicas(folder, name, ranks):
    first, *others = (torch.load(folder / f"{name}.{rank}.pt") for rank in range(ranks))
    for other in others:
        assert_same(other["weights"], first["weights"])
        torch.testing.assert_close(other["norms"], first["norms"], rtol=0, atol=0, equal_nan=True)
    return first


def assert_matches(result, reference):
    assert_same(result["weights"], reference["weights"], 1e-5)
    torch.testing.assert_close(result["norms"], reference["norms"], rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("case", ddp_jobs.CASES)
def test_three_ranks_match_one_process(three_ranks, optimizer, case):
    name = f"{optimizer}, {case}"
    result = identical_replicas(three_ranks, name, 3)
    options = ddp_jobs.CASES[case]() | ({} if case in ("in moments", "one pass") else {"release": None})
    assert_matches(result, ddp_jobs.train(optimizer, 3, **options))
    assert result["skipped"] == (case == "non-finite")

    warned = (three_ranks / f"{name}.txt").read_text("utf-8")
    cause = "needs StableAdamW" if name == "lars, in moments" else KEEPS_WRAPPER.get(case)
    assert result["wrapped"] == bool(cause)
    if cause:
        assert cause in warned and not any(result["freed"])
    elif case == "reentrant on one rank":
        assert "use_reentrant=False" in warned and result["freed"] == [step != 2 for step in range(12)]
    else:
        assert all(result["freed"]) and "release is off" not in warned
        assert "accumulation" in case or case == "order" or result["peak_share"] < 0.6


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_three_replicas_stay_identical_in_bfloat16(three_ranks, optimizer):
    result = identical_replicas(three_ranks, f"{optimizer}, bfloat16", 3)
    assert all(result["freed"]) and result["weights"]["layers.0.weight"].dtype is torch.bfloat16


def test_one_pass_with_clipping_accumulation_and_a_scaler_resumes_bit_for_bit(three_ranks):
    whole, resumed = (
        identical_replicas(three_ranks, name, 3) for name in ("everything", "everything, resumed")
    )
    assert_same(resumed["weights"], whole["weights"])
    assert all(whole["freed"]) and whole["peak_share"] < 0.6
    assert not math.isfinite(whole["norms"][0][1]) and any(math.isfinite(l2) for _, l2 in resumed["norms"])


def test_only_rank_zero_writes_logs(three_ranks):
    assert (
        "gradient_norms/layers/layers.0/l2_norm"
        in next(three_ranks.glob("logs_0/**/metrics.csv")).read_text()
    )
    assert len(list(three_ranks.glob("logs_*/**/metrics.csv"))) == 1


def test_plain_hooks_refuse_a_wrapped_model_however_they_meet_it(three_ranks):
    for rank in range(3):
        messages, unchanged = torch.load(three_ranks / f"refusals.{rank}.pt")
        assert unchanged and len(messages) == 3 and all("drift apart" in message for message in messages)


def test_when_one_rank_falls_back_to_the_torch_back_end_all_do(three_ranks):
    weights, backends, said = zip(
        *(torch.load(three_ranks / f"fallback.{n}.pt") for n in range(3)), strict=True
    )
    assert backends == ("torch",) * 3
    assert_same(weights[1:], weights[:2])
    assert list(map(len, said)) == [1, 1, 0]
    assert "On rank 1" in said[0][0] and "no numba here" in said[0][0] and "no numba here" in said[1][0]


def test_when_a_rank_is_killed_the_others_fail_and_the_checkpoint_resumes_exactly(killed, three_ranks):
    _, codes, output = killed
    assert codes[1] == -signal.SIGKILL and all(codes), output
    result = identical_replicas(three_ranks, "resumed", 3)
    assert len(result["freed"]) == 6 and all(result["freed"])
    assert_same(result["weights"], torch.load(three_ranks / "stableadamw, plain.0.pt")["weights"])


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    torchrun += ["--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    codes, output = run_together(
        [[*torchrun, f"--node-rank={n}", "-m", JOBS, "two_nodes"] for n in (0, 1)], folder
    )
    assert codes == [0, 0], output
    return folder


@pytest.mark.slow
def test_two_nodes_under_torchrun(two_nodes):
    result = identical_replicas(two_nodes, "two nodes", 2)
    assert all(result["freed"])
    assert_matches(result, ddp_jobs.train("stableadamw", 2, release=None))


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "AdamW, fused"])
@pytest.mark.parametrize("case", ddp_jobs.AGAINST_DDP)
def test_two_ranks_equal_plain_ddp_bit_for_bit(two_nodes, optimizer, case):
    result = identical_replicas(two_nodes, f"{optimizer}, {case}", 2)
    assert all(result["freed"])
    assert_same(result["weights"], torch.load(two_nodes / f"{optimizer}, {case}, ordinary.0.pt")["weights"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_replicas_hold_the_same_eight_bit_state_as_without_release(two_nodes, optimizer):
    first, *others = (
        torch.load(two_nodes / f"{optimizer}, int8{end}.pt")["state"] for end in (".0", ".1", ", ordinary.0")
    )
    assert torch.int8 in {getattr(value, "dtype", None) for own in first.values() for value in own.values()}
    assert_same(others, [first, first])


@pytest.mark.slow
def test_processes_that_lightning_starts(tmp_path):
    codes, output = run_together([["-m", JOBS, "launched_by_lightning"]], tmp_path)
    assert codes == [0], output
    reference = ddp_jobs.train("stableadamw", 2, release=None)
    for strategy in ("ddp_fork", "ddp_spawn"):
        result = identical_replicas(tmp_path, strategy, 2)
        assert all(result["freed"]) and not result["wrapped"]
        assert_matches(result, reference)
