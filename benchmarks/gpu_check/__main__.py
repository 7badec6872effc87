"""Run the tests, the demo and the benchmarks on this machine's GPU, and write one Markdown report."""

import argparse
import signal
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check import parts
from benchmarks.gpu_check.processes import GRACE, run
from benchmarks.gpu_check.report import Report

NO_GPU = (
    "No GPU: torch finds no CUDA or ROCm device, so nothing was checked. To try the check itself on the CPU, "
    "run `make gpu-check ARGS=--rehearse`."
)
# A part may run this much over its share of the time that is left, since most need less than theirs.
_OVERRUN = 1.5


def run_in_order(queue, report, deadline, environment, share_of_later=0):
    """Run each part that can run. Time that one does not use goes to those after it."""
    report.expect(queue)
    queue = [part for part in queue if not part.skipped]
    for place, part in enumerate(queue):
        left = deadline - time.monotonic() - 2 * GRACE
        shares = sum(each.share for each in queue[place:]) + share_of_later
        limit = left * min(_OVERRUN * part.share / shares, 1)
        print(f"{part.title} (at most {max(limit, 0):.0f} s): ", end="", flush=True)
        report.begin(part)
        outcome = run(part.arguments, limit, environment)
        print(report.end(part, outcome), flush=True)
        if outcome.interrupted:
            raise KeyboardInterrupt


def check(args, report):
    deadline = time.monotonic() + args.seconds
    if missing := [name for name in ("torch", "lightning") if not find_spec(name)]:
        return report.stop(
            f"This Python lacks {' and '.join(missing)}, so nothing was checked. Name another, as in "
            "`make gpu-check PYTHON=.venv/bin/python`."
        )
    environment = parts.environment(args.rehearse)
    first = parts.machine(args.rehearse)
    run_in_order([first], report, deadline, environment, share_of_later=9 * first.share)
    facts = parts.read_facts(report.outcomes[first.title].output)
    if facts is None:
        return report.stop("torch could not describe this machine, so nothing was checked.")
    if not (facts.gpus or args.rehearse):
        return report.stop(NO_GPU)
    with tempfile.TemporaryDirectory() as folder:
        return run_in_order(parts.others(facts, folder), report, deadline, environment)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=470, help="for all parts; default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a small size")
    args = parser.parse_args()
    report = Report(args.report, args.rehearse)
    try:
        report.write()
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        check(args, report)
    except KeyboardInterrupt:
        report.stop("The check was interrupted.")
    print(f"{report.verdict()}\nThe report is in {args.report}")
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
