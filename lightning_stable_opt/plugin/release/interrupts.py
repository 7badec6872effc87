"""Holding Ctrl-C back while some weights have been stepped and others have not."""

import signal
import threading
from collections.abc import Callable
from types import FrameType


class InterruptHold:
    """Between `begin` and `end`, a first SIGINT is noted and a second one acts at once."""

    def __init__(self) -> None:
        self._previous: Callable[[int, FrameType | None], object] | None = None
        self._noted = False

    def begin(self) -> None:
        if self._previous is not None or threading.current_thread() is not threading.main_thread():
            return
        if callable(previous := signal.getsignal(signal.SIGINT)):
            self._previous, self._noted = previous, False
            signal.signal(signal.SIGINT, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._noted and self._previous is not None:
            self._previous(number, frame)
        self._noted = True

    def end(self, deliver: bool) -> None:
        previous = self._previous
        if previous is None:
            return
        if signal.getsignal(signal.SIGINT) == self._note:  # Lightning sets its own while it shuts down
            signal.signal(signal.SIGINT, previous)
        self._previous = None
        if self._noted and deliver:
            previous(signal.SIGINT, None)
