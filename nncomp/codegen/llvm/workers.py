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
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import llvmlite

from nncomp.codegen.llvm import machine

_WORTH_A_PROCESS = 100_000  # characters, which take LLVM longer than a process takes to start
_log = logging.getLogger("nncomp.codegen")

Job = tuple[machine.Machine, str, Mapping[str, str]]  # the arguments of `compile_object`


class Workers:
    """Processes start as jobs pile up, at most one for each core. If there is little to do, or one
    cannot start or dies, this process does the job, and gets the same bytes."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0))
        usable = cores > 1 and sys.executable and not hasattr(sys, "frozen")  # as by PyInstaller
        self._threads = ThreadPoolExecutor(cores) if usable else None
        self._own = threading.local()  # each thread talks to one process
        self._processes: list[subprocess.Popen[bytes]] = []
        self._jobs: list[Job] = []
        self._futures: list[Future[bytes | None]] = []  # for all of the jobs, or none
        self._characters = 0

    def submit(self, job: Job) -> Callable[[], bytes]:
        """The function that it gives waits for the object file."""
        number = len(self._jobs)
        self._jobs.append(job)
        self._characters += len(job[1])
        if self._threads and self._characters >= _WORTH_A_PROCESS:
            waiting = self._jobs[len(self._futures) :]
            self._futures += (self._threads.submit(self._ask, each) for each in waiting)

        def result() -> bytes:
            code = self._futures[number].result() if self._futures else None
            return code or machine.compile_object(*job)

        return result

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.kill()  # so that an interrupt need not wait for a job
            self._threads.shutdown()
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _ask(self, job: Job) -> bytes | None:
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
        # Not all of `sys.path`, which may hold the current folder and anything that lies there.
        libraries = Path(llvmlite.__file__).parents[1]
        process = subprocess.Popen(
            [sys.executable, "-P", "-S", machine.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": str(libraries)},
        )
        self._processes.append(process)
        return process
