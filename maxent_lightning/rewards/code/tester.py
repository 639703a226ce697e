"""Scoring a program by the share of its tests that it passes."""

import os

from maxent_lightning.config.rewards import CodeConfig
from maxent_lightning.rewards.code.suites import InputOutput, fingerprint, program_in, read_suite
from maxent_lightning.rewards.pool import Outcome, Pending, WorkerPool
from maxent_lightning.rollout import Prompt


class CodeTester:
    """Runs programs in worker processes, several at once."""

    def __init__(self, config: CodeConfig) -> None:
        self._config = config
        self._pool = WorkerPool("maxent_lightning.rewards.code.worker", config.workers or min(8, os.cpu_count() or 1))

    def start(self, text: str, prompt: Prompt, *, all_or_nothing: bool) -> Pending:
        """Begin testing the program in a completion."""
        suite = read_suite(prompt)
        if suite is None:
            return lambda: Outcome(None)
        if isinstance(suite, InputOutput):
            expected: list[object] = [fingerprint(text.encode(errors="replace")) for text in suite.outputs]
            suite = InputOutput(suite.inputs, ())
        else:
            expected = [True] * len(suite.tests)
        pending = self._pool.submit((program_in(text), suite, self._config), self._config.timeout)

        def finish() -> Outcome:
            results, failure = pending()
            share = sum(got == wanted for got, wanted in zip(results or [], expected, strict=False)) / len(expected)
            return Outcome(float(share > 0.99) if all_or_nothing else share, failure)

        return finish

    def close(self) -> None:
        """End the workers, and any program that is running."""
        self._pool.close()
