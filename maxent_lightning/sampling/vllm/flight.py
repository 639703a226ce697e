"""Requests that are under way while the caller does something else."""

import time
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool

from maxent_lightning.sampling.vllm.order import Ask
from maxent_lightning.sampling.vllm.remote import Reply

_MOST_AT_ONCE = 256


class Flight:
    """Sends one request per group. Iterating gives each group's place and reply, as they come in."""

    def __init__(self, fetch: Callable[[Ask], Reply], asks: dict[int, Ask], step: int) -> None:
        self.asks, self.step, self._fetch = asks, step, fetch
        self._started = self._last_reply = time.perf_counter()
        self._overlap: float | None = None
        # Unlike an executor's, these threads never keep an interrupted program from ending.
        self._pool = ThreadPool(max(1, min(len(asks), _MOST_AT_ONCE)))
        self._replies = self._pool.imap_unordered(self._send, asks)
        self._pool.close()

    def __iter__(self) -> Iterator[tuple[int, Reply]]:
        return self._replies

    def land(self) -> float:
        """Wait for all replies. Returns the seconds that the server had worked before anyone first waited."""
        waiting_since = time.perf_counter()
        self._pool.join()
        if self._overlap is None:
            self._overlap = min(waiting_since, self._last_reply) - self._started
        return self._overlap

    def abandon(self) -> None:
        self._pool.terminate()

    def _send(self, place: int) -> tuple[int, Reply]:
        reply = self._fetch(self.asks[place])
        self._last_reply = time.perf_counter()
        return place, reply
