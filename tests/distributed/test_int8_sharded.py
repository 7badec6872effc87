"""8-bit state under FSDP2 and tensor parallel, against one process with float32 state."""

import pytest
import torch

from tests.distributed import int8_jobs
from tests.distributed.launch import run_ranks
from tests.support import assert_same

pytestmark = pytest.mark.xdist_group("int8_sharded")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("int8"), {}
    int8_jobs.train(save=str(folder / "single"))
    for ranks, job in ((3, "three_ranks"), (4, "four_ranks")):
        codes, output = run_ranks("tests.distributed.int8_jobs", job, ranks, folder)
        assert codes == [0] * ranks, output
        found[ranks] = torch.load(folder / f"{job}.pt")
    found[1] = {saved: int8_jobs.train(resume=folder / saved) for saved in ("fsdp_full", "tensor_full")}
    return found


def test_every_mesh_and_every_resume_follows_float32(results):
    start = int8_jobs.Net().state_dict()
    references = {name: int8_jobs.train(optimizer=name, state_dtype=None) for name in ("stableadamw", "lars")}
    for ranks, cases in results.items():
        for case, result in cases.items():
            for name, wanted in references["lars" if case == "lars" else "stableadamw"]["weights"].items():
                error = (result["weights"][name] - wanted).norm() / (wanted - start[name]).norm()
                assert error < 0.05, (ranks, case, name)


def test_the_same_mesh_resumes_bit_for_bit(results):
    for layout in ("fsdp", "tensor"):
        for form in ("sharded", "full"):
            assert_same(results[3][layout, "from", f"{layout}_{form}"], results[3][layout])
    assert_same(results[3]["built with floats"], results[3]["fsdp"])
    assert_same(results[4]["both", "from", "both_sharded"], results[4]["both"])


def test_each_rank_keeps_two_bytes_for_each_of_its_elements(results):
    for ranks in (3, 4):
        for case, result in results[ranks].items():
            assert all(result["bytes"][f"{layer}.weight"] <= 2.1 for layer in ("up", "down", "head")), case
    assert results[3]["fsdp"]["bytes"]["wide.weight"] == 8  # rows of two elements
