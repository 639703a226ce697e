"""The worker's side. A worker only supervises: each job runs in a fork of it, which it can kill at any moment.

A process that is busy in C, with a tower of exponents say, can notice neither a deadline nor the trainer's death.
Its supervisor notices both, and a new fork costs milliseconds where a new interpreter would cost seconds.
"""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from maxent_lightning.rewards.pool import Outcome

FORK = multiprocessing.get_context("fork")
_GLANCE_SECONDS = 0.05


class Supervisor:
    """The link to the trainer, whose socket and process id are the command's arguments."""

    def __init__(self) -> None:
        self.connection = Connection(int(sys.argv[1]))
        self._trainer = int(sys.argv[2])

    def serve(self, run: Callable[[Any, float], Outcome]) -> None:
        """Answer each job with `run(job, timeout)`, until the trainer hangs up or dies."""
        with suppress(EOFError, ConnectionError):
            self.connection.send(True)
            while os.getppid() == self._trainer:  # The socket alone may be kept open by a fork of a dead trainer.
                if self.connection.poll(0.5):
                    self.connection.send(run(*self.connection.recv()))

    def wait_until(self, done: Callable[[], bool], wake_on: Connection | int, seconds: float) -> bool:
        """Whether `done()` came true in time. Raises EOFError once the trainer has gone."""
        deadline = time.monotonic() + seconds
        while not done():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            woken = wait([self.connection, wake_on], min(left, _GLANCE_SECONDS))
            if self.connection in woken or os.getppid() != self._trainer:
                raise EOFError
        return True


def cap(limit: int, value: int) -> None:
    """Lower one of this process's resource limits for good."""
    _, ceiling = resource.getrlimit(limit)
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(limit, (value, value))


def cap_memory(megabytes: int) -> None:
    """Limit the address space, which only Linux enforces, and leave no core dump."""
    cap(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        cap(resource.RLIMIT_AS, megabytes << 20)
