"""Running a Python process under a time limit, and leaving none of its children behind."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE = 3  # seconds that a process gets to end after each signal


class Outcome(NamedTuple):
    output: str
    seconds: float
    code: int | None  # None if it had to be stopped
    interrupted: bool = False


def run(arguments, limit, environment):
    start, code, interrupted = time.monotonic(), None, False
    if limit <= 0:
        return Outcome("", 0, None)
    # A file, since a pipe stays open for as long as any child lives.
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            pass
        except KeyboardInterrupt:
            interrupted = True
        finally:
            # On SIGINT pytest sums up what it has run, and Python says where it was.
            for number in signal.SIGINT, signal.SIGKILL:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired, KeyboardInterrupt):
                    os.killpg(process.pid, number)
                    process.wait(GRACE)
        log.seek(0)
        return Outcome(log.read().decode(errors="replace"), time.monotonic() - start, code, interrupted)
