"""The order of the work, and its sharing out among processes."""

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from scripts.gpu_kit.cases import FAILED, Case, Outcome, Step, Task
from scripts.gpu_kit.workers import Worker

AHEAD_SECONDS = 200  # The first time waits for the last compilation, so this bounds what one can cost.


def tasks_for(cases: Sequence[tuple[Step, Case]], patience: float = 1) -> list[Task]:
    """The cases in order, with all the work ahead spread among the checks that come before the first timed case.

    None of it may be left for later: XLA tries kernels on the GPU while it compiles. `patience` scales the limits.
    """
    tasks = [Task(step.name, case.name, case.work, step.seconds * patience, step.timed) for step, case in cases]
    ahead = [
        Task(step.name, case.name, work, AHEAD_SECONDS * patience, is_ahead=True)
        for step, case in cases
        for work in case.ahead
    ]
    checks = list(itertools.takewhile(lambda task: not task.timed, tasks))
    alternating = [task for pair in itertools.zip_longest(checks, ahead) for task in pair if task]
    return alternating + tasks[len(checks) :]


def run_tasks(
    tasks: Sequence[Task], jobs: int, deadline: float, logs: Path
) -> Generator[tuple[Task, Outcome], None, None]:
    """Each task as it ends. Those still running at the deadline, by `time.monotonic`, are dropped."""
    new_workers = (Worker(logs / f"worker-{number}.log") for number in itertools.count())
    # Workers keep memory on the GPU, so timed tasks do not share a crew with others.
    for timed, alike in itertools.groupby(tasks, lambda task: task.timed):
        yield from _run_crew(deque(alike), 1 if timed else jobs, deadline, new_workers)


def _run_crew(
    waiting: deque[Task], size: int, deadline: float, new_workers: Iterator[Worker]
) -> Iterator[tuple[Task, Outcome]]:
    idle: list[Worker] = []
    busy: list[Worker] = []
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < size:
                busy.append(idle.pop() if idle else next(new_workers))
                busy[-1].start(waiting.popleft())
            soonest = min(deadline, *(worker.deadline for worker in busy))
            wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
            for worker in list(busy):
                if outcome := worker.poll():
                    busy.remove(worker)
                    if outcome.status == FAILED:  # It may have faulted, died or hung.
                        worker.close()
                    else:
                        idle.append(worker)
                    yield worker.task, outcome
    finally:
        for worker in idle + busy:
            worker.kill()
        for worker in idle + busy:
            worker.close()
