"""Where the time of a step goes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    """Times one step. Each phase ends by reading results from the device, so its queued work is counted."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds = dict.fromkeys(["sample", "reward", "weigh", "update"], 0.0)
        self._tokens = 0

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add({phase: time.perf_counter() - started})

    def add(self, seconds: Mapping[str, float], tokens: int = 0) -> None:
        """Count phases that were timed elsewhere, and the completion tokens drawn in them."""
        for phase, spent in seconds.items():
            self._seconds[phase] = self._seconds.get(phase, 0.0) + spent
        self._tokens += tokens

    def metrics(self) -> dict[str, float]:
        whole = time.perf_counter() - self._started
        phases = {f"time/{phase}": spent for phase, spent in self._seconds.items()}
        return phases | {"time/step": whole, "time/tokens_per_second": self._tokens / whole}
