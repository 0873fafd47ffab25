"""Runs LLVM on several cores.

llvmlite lets one thread in at a time, so each core gets a process. `multiprocessing` would fork a
process that has threads, or run the user's script again, and a daemon may not use it at all.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from nncomp.codegen.llvm import machine

_log = logging.getLogger("nncomp.codegen")


class Workers:
    """Processes that start as jobs come, and end with the `with` block. With a count of zero, or
    if one cannot start or dies, this process does the job, and gets the same bytes."""

    def __init__(self, count: int) -> None:
        usable = count and sys.executable and not hasattr(sys, "frozen")  # as by PyInstaller
        self._threads = ThreadPoolExecutor(count) if usable else None
        self._own = threading.local()  # each thread talks to one process
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.kill()  # so that an interrupt need not wait for a job
            self._threads.shutdown()
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def submit(
        self, target: machine.Machine, text: str, functions: Mapping[str, str]
    ) -> Callable[[], bytes]:
        """Starts `machine.compile_object`. The function that it gives waits for the result."""
        job = target, text, functions
        future = self._threads.submit(self._ask, job) if self._threads else None
        return lambda: (future and future.result()) or machine.compile_object(*job)

    def _ask(self, job: Any) -> bytes | None:
        try:
            if not hasattr(self._own, "process"):
                self._own.process = self._start()
            self._own.process.stdin.write(pickle.dumps(job))
            self._own.process.stdin.flush()
            return pickle.load(self._own.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            _log.info("a worker process failed, so this process generates the code: %r", error)
            return None

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-S", machine.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        self._processes.append(process)
        return process
