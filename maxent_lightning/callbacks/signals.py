"""Turning SIGTERM and Ctrl-C into a request that is answered between two steps."""

import os
import signal
import threading
from contextlib import suppress
from signal import Signals
from types import FrameType

_NOTICE = b"\nStopping after this step, with a checkpoint. Press Ctrl-C to stop at once, without one.\n"


class StopRequest:
    """The handler only takes note: saving from inside it would catch a step half done, and on one rank alone."""

    def __init__(self) -> None:
        self.signal: Signals | None = None

    def listen(self) -> None:
        """Lightning puts the previous handlers back when `fit` ends, however it ends."""
        if threading.current_thread() is threading.main_thread():
            for number in (Signals.SIGTERM, Signals.SIGINT):
                signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal is None:
            self.signal = Signals(number)
            with suppress(OSError):  # Ctrl-C also ends the `tee` that the output was piped to
                os.write(2, _NOTICE)  # `print` fails if the signal arrived during another
        elif number == Signals.SIGINT:
            raise KeyboardInterrupt
