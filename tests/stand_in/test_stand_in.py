"""The exactness table, the combinations and `checks.py` on each form of the stand-in, in a process each."""

import sys

import pytest

from tests.stand_in import device
from tests.support import run_python

FILES = ["tests/stand_in/checks.py", "tests/plugin/test_exactness.py", "tests/plugin/test_combinations.py"]

pytestmark = [
    pytest.mark.skipif(not device.COMPILER, reason="the stand-in device needs a C++ compiler"),
    pytest.mark.skipif(sys.platform != "linux", reason="the stand-in device is built for Linux only"),
]


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("part", ["sample", pytest.param("rest", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "form",
    # Groups start first, so the suite does not end on one of these alone.
    [pytest.param(form, marks=pytest.mark.xdist_group(f"stand-in {form}")) for form in device.FORMS],
)
def test_on_the_stand_in(form, part):
    options = ["-q", "--tb=short", "--disable-warnings", "--show-capture=stdout", "-p", "no:cacheprovider"]
    output = run_python(
        "-m",
        "pytest",
        f"--stand-in={form}",
        f"--part={part}",
        *options,
        *FILES,
        timeout=1400,
        PYTEST_ADDOPTS="",
    )
    assert " passed" in output
