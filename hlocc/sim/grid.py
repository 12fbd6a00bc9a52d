"""Running the blocks of a launch, on as many cores as it is worth."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

from hlocc.diagnostics import DeviceError
from hlocc.sim import findings
from hlocc.sim.overlap import Running, still_running
from hlocc.sim.profile import COUNTERS, KernelProfile
from hlocc.sim.requests import Requests
from hlocc.sim.scheduler import INSTRUCTIONS_PER_SLICE, run_slice
from hlocc.sim.state import Space, Status
from hlocc.sim.worker import Launch, Worker

LAST_TIME = 0xF0000000  # The sanitizer's 32-bit time must not wrap.


class _Runner:
    def __init__(self, launch: Launch) -> None:
        self.worker = Worker(launch)
        self._requests = Requests(self.worker)
        self._run_slice = run_slice.variant(self.worker.watches_accumulators).from_python

    def advance(self) -> bool:
        """Run for some milliseconds at most. Returns whether there is more to do."""
        worker = self.worker
        if worker.launch.interrupted.is_set():
            raise DeviceError(f"kernel '{worker.launch.call.kernel}' was interrupted")
        status = Status(self._run_slice(worker.address))
        if status is Status.REQUEST:
            self._requests.serve()
        elif status is Status.BLOCK_ENDED:
            self._requests.end_block()
        elif status > Status.FINISHED:
            raise findings.explain(worker, status)
        elif worker.launch.options.sanitize and worker.block["now"] > LAST_TIME:
            raise DeviceError(f"kernel '{worker.launch.call.kernel}' makes more accesses than the sanitizer can follow")
        return status is not Status.FINISHED

    def finish(self, failed: threading.Event) -> None:
        try:
            while not failed.is_set() and self.advance():
                pass
        except BaseException:
            failed.set()
            raise


def run_grid(launch: Launch, cores: int) -> tuple[KernelProfile, list[Running]]:
    """Also gives what may still be in use when a dependent kernel starts, if the sanitizer is on.

    More threads start only once the launch has proved long. The sanitizer needs blocks to run in turn.
    """
    first = _Runner(launch)
    runners = [first]
    while (unfinished := first.advance()) and first.worker.block["instructions"] < INSTRUCTIONS_PER_SLICE:
        pass
    if unfinished:
        unclaimed = math.prod(launch.call.grid) - int(launch.next_block[0])
        runners += [_Runner(launch) for _ in range(0 if launch.options.sanitize else min(cores - 1, unclaimed))]
        _finish_together(runners)
    totals = (sum(int(runner.worker.block[name]) for runner in runners) for name in COUNTERS)
    return KernelProfile(launch.call.kernel, launch.call.label, *totals), _still_running(first.worker)


def _still_running(worker: Worker) -> list[Running]:
    launch, waited, early = worker.launch, bool(worker.block["waited"]), bool(worker.block["released_early"])
    if not launch.options.sanitize:
        return []
    windows = [window for window in launch.windows if window.space is Space.GLOBAL]
    return still_running(launch.running, launch.call.kernel, windows, waited=waited, released_early=early)


def _finish_together(runners: list[_Runner]) -> None:
    failed, started = threading.Event(), threading.Event()

    def help_out(runner: _Runner) -> None:
        started.wait()  # The pool does not wait for a thread whose start was interrupted, so that one must do nothing.
        runner.finish(failed)

    with ThreadPoolExecutor(len(runners)) as pool:
        try:
            others = [pool.submit(help_out, runner) for runner in runners[1:]]
            started.set()
            runners[0].finish(failed)
            for other in others:
                other.result()
        finally:
            failed.set()  # After Ctrl-C too, so that the pool can end.
            started.set()
