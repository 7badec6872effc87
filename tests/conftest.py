import gc
import logging
import os
import zlib

import pytest
import torch

# Without a GPU, Triton's kernels run in its interpreter. This must be set before Triton is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Parallel test workers that each spin a thread pool starve one another, and take five times as long. The
# variable reaches their child processes, and keeps Lightning's DDP from raising the count again.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--slow",
        action="store_true",
        help="also run the tests marked slow, and thousands of steps in Triton's interpreter",
    )
    parser.addoption("--stand-in", choices=["cuda", "mps"], help="train on the device of tests/stand_in")
    parser.addoption("--part", choices=["sample", "rest"], help="a tenth of each table, or the others")


def pytest_configure(config):
    if form := config.getoption("--stand-in"):
        from tests.stand_in import device

        device.install(form)


def is_drawn(item, one_in):
    """By a hash, so that a new row in a table moves no other."""
    return zlib.crc32(item.name.encode()) % one_in == 0


def in_sample(item):
    return item.path.name == "checks.py" or is_drawn(item, 10)


def mark_most_interpreted_cases_slow(items):
    """Triton's interpreter takes seconds for a case. A test's first and a third of its others stay quick."""
    seen = set()
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            if item.function in seen and not is_drawn(item, 3):
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        mark_most_interpreted_cases_slow(items)
    if part := config.getoption("--part"):
        items[:] = [item for item in items if in_sample(item) == (part == "sample")]
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="takes long; pass --slow"))
    gc.freeze()  # or each full collection would search all of torch and Lightning


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(autouse=True)
def _quiet_lightning():
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(params=["torch", "numba", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
        too_slow = request.node.get_closest_marker("many_steps") and not torch.cuda.is_available()
        if too_slow and not request.config.getoption("--slow"):
            pytest.skip("takes minutes in Triton's interpreter; pass --slow")
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
