"""A process that does one task after another. After a kernel's fault a process cannot use the GPU again."""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Container
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from scripts.gpu_kit.absence import absence_behind
from scripts.gpu_kit.cases import FAILED, NOT_RUN, PASSED, Failed, Figures, Outcome, Task, Work

DYING_SECONDS = 10  # The driver may hold a killed process while it resets its context.


class Worker:
    def __init__(self, log: Path) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would not be able to use the driver.
        self._log = log.open("w+", errors="replace")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, log))
        self._process.start()
        far_end.close()

    def start(self, task: Task) -> None:
        self.task, self._started = task, time.monotonic()
        self.deadline = self._started + task.seconds
        self._figures: Figures = {}
        with suppress(OSError):  # If it has died, `poll` says so.
            self.pipe.send(task.work)

    def poll(self) -> Outcome | None:
        """How its task ended, if it has."""
        try:
            while self.pipe.poll():
                if not isinstance(message := self.pipe.recv(), dict):
                    return self._outcome(*message)
                self._figures |= message
        except (EOFError, OSError):
            self._process.join(DYING_SECONDS)
            return self._outcome(FAILED, f"its process died with status {self._process.exitcode}")
        if time.monotonic() > self.deadline:
            return self._outcome(FAILED, f"no answer in {self.task.seconds:g} s")
        return None

    def kill(self) -> None:
        """With all that it started."""
        assert self._process.pid
        self._process.kill()
        with suppress(ProcessLookupError):  # It may not have made its group yet.
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.join(DYING_SECONDS)
        self.pipe.close()
        self._log.close()

    def _outcome(self, status: str, message: str) -> Outcome:
        return Outcome(status, message, time.monotonic() - self._started, self._figures, self._log.read())


def run_python(*arguments: object, statuses: Container[int] = (0,)) -> str:
    """For a case that is a command: what it prints, which is logged too."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace")
    print(done.stdout, end="")
    if done.returncode not in statuses:
        raise Failed(f"exit status {done.returncode}: {last_line(done.stdout) or 'see the log'}")
    return done.stdout


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _serve(pipe: Connection, log: Path) -> None:
    os.setpgid(0, 0)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    with suppress(EOFError):
        while True:
            verdict = _attempt(pipe.recv(), pipe)
            sys.stdout.flush()
            pipe.send(verdict)


def _attempt(work: Work, pipe: Connection) -> tuple[str, str]:
    try:
        for figures in work() or ():
            pipe.send(figures)
    except Failed as failure:
        return FAILED, str(failure)
    except Exception as error:
        if absence := absence_behind(error):
            return NOT_RUN, str(absence)
        traceback.print_exc()
        return FAILED, f"{type(error).__name__}: {error}"
    return PASSED, ""
