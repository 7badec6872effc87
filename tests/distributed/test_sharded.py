"""FSDP2, HSDP, and tensor and sequence parallelism against one process on the whole batch."""

from functools import partial

import pytest
import torch

from tests.distributed import sharded_jobs
from tests.distributed.launch import run_ranks
from tests.support import OPTIMIZERS, assert_same

pytestmark = pytest.mark.xdist_group("sharded")
WARNINGS = {
    "hsdp": "HSDP holds",
    "root": "root alone",
    "accumulation": "accumulation",
    "clip by norm": "by norm",
}
on_four = partial(pytest.param, 4, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    """By rank count. Four ranks run only with --slow, and also resume from the three ranks' checkpoints."""
    folder, found = tmp_path_factory.mktemp("sharded"), {}
    for ranks, job in [(3, "three_ranks"), (4, "four_ranks")][: 1 + request.config.getoption("--slow")]:
        codes, output = run_ranks("tests.distributed.sharded_jobs", job, ranks, folder)
        assert codes == [0] * ranks, output
        found[ranks] = torch.load(folder / f"{job}.pt")
    return found


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("ranks", "case", "release"),
    [
        *[(3, "fsdp", release) for release in (False, True)],
        *[(3, case, True) for case in ("root", *sharded_jobs.EXTRAS)],
        *[on_four(layout, release) for layout in ("hsdp", "tensor", "sequence") for release in (False, True)],
        on_four("sequence alone", True),
    ],
)
def test_weights_norms_and_ratios_are_those_of_whole_tensors(results, optimizer, ranks, case, release):
    if case == "hsdp" and sharded_jobs.OLD_TORCH:
        pytest.skip("needs a newer torch to run on a CPU")
    result = results[ranks][optimizer, case, release]
    reference = sharded_jobs.train(optimizer, **sharded_jobs.EXTRAS.get(case, {}))
    assert_same(result["weights"], reference["weights"], 1e-5)
    torch.testing.assert_close(result["norms"], reference["norms"], rtol=1e-5, atol=0, equal_nan=True)
    assert result["skipped"] == reference["skipped"] == (2 if case == "non-finite" else 0)
    assert set(result["freed"]) == {release and case != "clip by norm"}
    if release and case in WARNINGS:
        assert WARNINGS[case] in result["warned"]
    else:
        assert "Gradient release" not in result["warned"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("form", ["sharded", "full"])
@pytest.mark.parametrize(("ranks", "tolerance"), [(3, 0), on_four(1e-5)])
def test_checkpoints_resume_also_at_another_world_size(results, optimizer, form, ranks, tolerance):
    resumed = results[ranks][optimizer, "resumed", form]
    assert resumed["freed"] == [True] * 4
    assert_same(resumed["weights"], results[3][optimizer, "fsdp", True]["weights"], tolerance)


@pytest.mark.slow
def test_a_whole_step_takes_one_collective_for_each_mesh_dimension(results):
    assert results[4]["collectives"] == 2


def test_plain_hooks_under_fsdp2(results):
    (freed, *released), (kept_none, *ordinary) = results[3]["plain hooks"]
    assert freed and not kept_none
    assert_same(released, ordinary)


@pytest.mark.parametrize("optimizer", ["AdamW, fused", "RMSprop"])
def test_torchs_classes_release_under_fsdp2(results, optimizer):
    ordinary, released = (results[3][optimizer, "fsdp", release] for release in (False, True))
    assert_same(released["weights"], ordinary["weights"])
    torch.testing.assert_close(released["norms"], ordinary["norms"], rtol=1e-5, atol=0)
    assert all(released["freed"]) and not any(ordinary["freed"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_pass_under_fsdp2_equals_that_of_one_process_and_resumes_bit_for_bit(results, optimizer):
    result = results[3][optimizer, "one pass"]
    reference = sharded_jobs.train(optimizer, None, "one pass", **sharded_jobs.ONE_PASS)
    assert_same(result["weights"], reference["weights"], 1e-5)
    torch.testing.assert_close(result["norms"], reference["norms"], rtol=1e-4, atol=0)
    assert all(result["freed"]) and "Gradient release" not in result["warned"]
    assert_same(results[3][optimizer, "one pass, resumed"]["weights"], result["weights"])


@pytest.mark.parametrize("release", [True, "one pass"])
def test_all_ranks_scalers_notice_an_overflow_in_one_shard(results, release):
    result, reference = results[3]["scaler", release], sharded_jobs.train_with_a_scaler(None, release)
    assert result["scales"] == 3 * reference["scales"] == [2.0**7] * 3
    assert set(result["freed"]) == {release == "one pass"}
    start = sharded_jobs.Net("stableadamw").state_dict()
    for name, wanted in reference["weights"].items():  # each rank rounds its own gradient to float16
        assert (result["weights"][name] - wanted).norm() < 0.01 * (wanted - start[name]).norm(), name
