"""What happens inside the short-lived process that runs a model's program."""

import atexit
import os
import random
import resource
import signal
import sys
import textwrap
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from maxent_lightning.config.rewards import CodeConfig
from maxent_lightning.rewards.code.suites import Asserts
from maxent_lightning.rewards.worker import cap, cap_memory


def confine(folder: str, stdin: IO[bytes], stdout: IO[bytes], config: CodeConfig) -> None:
    """Give this process a group, a folder, streams and limits of its own."""
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.clear()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # A thread for each core would not fit in the address space.
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor, stream in enumerate((stdin, stdout, nowhere)):
            os.dup2(stream.fileno(), descriptor)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.argv = ["solution.py"]
    random.seed(0)  # Some tests draw their inputs, and a resumed run must score as the unbroken one did.
    cap_memory(config.memory_mb)
    cap(resource.RLIMIT_FSIZE, config.output_mb << 20)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.alarm(int(config.timeout) + 5)  # In case the supervisor itself is killed.


def _module(name: str) -> dict[str, Any]:
    sys.modules[name] = ModuleType(name)
    return vars(sys.modules[name])


def run_script(program: str) -> None:
    """Run a program as `python solution.py` would, its threads and exit handlers included."""
    try:
        exec(program, _module("__main__"))
    finally:
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and not thread.daemon:
                thread.join()
        atexit._run_exitfuncs()
        atexit._clear()


def run_asserts(program: str, suite: Asserts, report: int, secret: bytes) -> None:
    """Import the program, run the tests, and only then write the secret and one byte for each test."""
    run, write, leave = exec, os.write, os._exit  # Bound before the program can replace them.
    setup, *tests = (compile(source, "<tests>", "exec") for source in (suite.setup, *suite.tests))
    scope = _module("solution")
    for source in _with_stub(program, suite.stub):
        run(source, scope)
    run(setup, scope)
    passed = b""
    for test in tests:
        try:
            run(test, scope)
            passed += b"1"
        except BaseException:  # noqa: BLE001 - `exit()` fails a test like any other exception.
            passed += b"0"
    sys.stdout.flush()
    write(report, secret + passed)
    leave(0)


def _with_stub(program: str, stub: str) -> list[Any]:
    """A program may go on from the prompt's function header, or restate the function and use the prompt's imports."""
    for sources in ([stub, program], [f"{stub.rstrip()}\n{program}"]):
        with suppress(SyntaxError):
            if len(sources) == 1 or not program.lstrip("\r\n").startswith((" ", "\t")):
                return [compile(source, "solution.py", "exec") for source in sources]
    return [textwrap.dedent(program)]
