"""8-bit state under FSDP2 and tensor parallel, against one process with float32 state."""

import pytest
import torch

from tests.distributed import int8_jobs
from tests.distributed.launch import run_ranks
from tests.support import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("int8_sharded")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By rank count. Three ranks resume the four ranks' checkpoints."""
    folder, found = tmp_path_factory.mktemp("int8"), {}
    int8_jobs.train(save=str(folder / "single"))
    for ranks, job in [(4, "four_ranks"), (3, "three_ranks")]:
        codes, output = run_ranks("tests.distributed.int8_jobs", job, ranks, folder)
        assert codes == [0] * ranks, output
        found[ranks] = torch.load(folder / f"{job}.pt")
    found[1] = {"both_full": int8_jobs.train(resume=folder / "both_full")}
    return found


def test_every_mesh_and_every_resume_follows_float32(results):
    start = int8_jobs.Net().state_dict()
    references = {name: int8_jobs.train(optimizer=name, state_dtype=None) for name in ("stableadamw", "lars")}
    for ranks, cases in results.items():
        for case, result in cases.items():
            for name, wanted in references["lars" if case == "lars" else "stableadamw"]["weights"].items():
                error = (result["weights"][name] - wanted).norm() / (wanted - start[name]).norm()
                assert error < 0.05, (ranks, case, name)


@pytest.mark.parametrize("layout", ["fsdp", "tensor", "both"])
def test_the_same_mesh_resumes_bit_for_bit(results, layout):
    assert_same(results[4][layout, "resumed"], results[4][layout])


def test_each_rank_keeps_two_bytes_for_each_of_its_elements(results):
    for case, result in results[4].items():
        assert all(result["bytes"][f"{layer}.weight"] <= 2.1 for layer in ("up", "down", "head")), case
    assert results[4]["fsdp"]["bytes"]["wide.weight"] == 8  # rows of two elements
