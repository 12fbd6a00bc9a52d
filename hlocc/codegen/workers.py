"""Shares out LLVM's work. It holds one global lock and aborts on a fault, so the workers are processes."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

from hlocc.codegen import nvptx
from hlocc.diagnostics import InternalError
from hlocc.support.machine import available_cores

LINES_PER_WORKER = 15_000  # LLVM takes four times as long over this much IR as a worker takes to start.


class _Worker:
    def __init__(self) -> None:
        # Unlike multiprocessing, a plain child needs no `__main__` guard in the user's script; a daemon may have one.
        command = [sys.executable, "-P", nvptx.__file__]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with ExitStack() as resources:
            self._log = resources.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            pipe = subprocess.PIPE
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment, text=True)
            self.process = resources.enter_context(child)
            self._resources = resources.pop_all()

    def compile(self, name: str, text: str, arch: str) -> str:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([text, arch]), file=self.process.stdin, flush=True)
        if (reply := self.process.stdout.readline()).endswith("\n"):
            return str(json.loads(reply))
        status = self.process.wait()
        self._log.seek(0)
        raise _failure(name, text, f"its process ended with status {status}\n{self._log.read()}")

    def close(self) -> None:
        self.process.kill()  # The end of its input would not come while a fork of this process holds the pipe.
        with suppress(BrokenPipeError):
            self._resources.close()


# Kept between compilations, since a worker takes longer to start than to compile a small kernel.
_idle: deque[_Worker] = deque()


@atexit.register
def _close_idle_workers() -> None:
    while _idle:
        _idle.pop().close()


def compile_modules(modules: Mapping[str, str], arch: str) -> dict[str, str]:
    """The PTX of each one-kernel module, by the kernel's name."""
    workers_wanted = sum(text.count("\n") for text in modules.values()) // LINES_PER_WORKER
    count = min(max(workers_wanted, 1), len(modules), available_cores())
    return compile_in_workers(modules, arch, count) if modules else {}


def compile_in_workers(modules: Mapping[str, str], arch: str, count: int) -> dict[str, str]:
    pending = deque(sorted(modules.items(), key=lambda item: len(item[1])))  # The longest is taken first.
    with ThreadPoolExecutor(count) as threads:
        try:
            shares = [threads.submit(_drive_worker, pending, arch) for _ in range(count)]
            return {name: ptx for share in shares for name, ptx in share.result().items()}
        finally:
            pending.clear()  # After a fault or an interrupt, the others stop too.


def _drive_worker(pending: deque[tuple[str, str]], arch: str) -> dict[str, str]:
    with ExitStack() as ending:
        worker = ending.enter_context(closing(_live_worker()))
        ending.callback(pending.clear)
        done = {name: worker.compile(name, text, arch) for name, text in _take(pending)}
        if not _idle:
            ending.pop_all()
            _idle.append(worker)
    return done


def _live_worker() -> _Worker:
    """An idle one may have been interrupted. To a fork of this process, its parent's workers look ended too."""
    with suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.close()
        return worker
    return _Worker()


def _take(pending: deque[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    with suppress(IndexError):
        while True:
            yield pending.pop()


def _failure(name: str, text: str, cause: str) -> InternalError:
    with tempfile.NamedTemporaryFile("w", prefix="hlocc-", suffix=".ll", delete=False) as reproducer:
        reproducer.write(text)
    return InternalError(f"LLVM failed on kernel '{name}', whose IR is in {reproducer.name}: {cause.strip()}")
