"""`python -m scripts.gpu_kit`, which `make gpu-check` and a kit's `run.py` both start."""

import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import click

from hlocc.support.machine import available_cores
from scripts.gpu_kit import machine
from scripts.gpu_kit.cases import FAILED, NOT_RUN, PASSED, ROOT, Case, Setting, Step, Task
from scripts.gpu_kit.journal import Journal
from scripts.gpu_kit.report import UNFINISHED, standings, write_report
from scripts.gpu_kit.schedule import run_tasks, tasks_for
from scripts.gpu_kit.selection import WHOLE_STEP, select
from scripts.gpu_kit.steps import STEPS

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
REHEARSAL_PATIENCE = 3
REPORT_EVERY_SECONDS = 2
STATUS_FAILED, STATUS_NO_GPU, STATUS_UNFINISHED = 1, 3, 4


@click.command(epilog=f"Steps, in order: {', '.join(step.name for step in STEPS)}.")
@click.option("--report", type=FOLDER, required=True, help="Where the report goes, or the report to go on with.")
@click.option("--only", multiple=True, metavar="A,B", help="Steps, cases or STEP/CASE. Globs are allowed.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="At most the first N cases of each step.")
@click.option("--minutes", type=click.FloatRange(0), default=9, show_default=True, metavar="M", help="Then it stops.")
@click.option("--retry", is_flag=True, help="Also run again the cases that the report has as failed.")
@click.option("--rehearse", is_flag=True, help="A few small cases of each step, over the stand-in driver.")
@click.option("--jobs", type=click.IntRange(1), default=min(available_cores(), 16), metavar="N", help="Processes.")
@click.option("--shared", type=FOLDER, default=ROOT.parent / "shared", help="The shared test data.")
@click.option("--scratch", type=FOLDER, hidden=True)
@click.option("--spent", type=float, default=0, hidden=True)  # The seconds that run.py took to unpack.
def main(
    report: Path,
    only: tuple[str, ...],
    sample: int | None,
    minutes: float,
    retry: bool,
    rehearse: bool,
    jobs: int,
    shared: Path,
    scratch: Path | None,
    spent: float,
) -> None:
    """Check and time hlocc on this machine's GPU, the most valuable first.

    Exit status: 0 all passed or could not be run here, 1 a step failed, 2 bad usage, 3 no GPU, 4 cases are left.
    """
    deadline = time.monotonic() + 60 * minutes - spent
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    journal = Journal(report)
    if any(result.rehearsal != rehearse for result in journal.results.values()):
        raise click.UsageError(f"a rehearsal and a real run cannot share {report}: name another folder")
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        setting = Setting(shared, Path(folder), rehearse)
        cases = select(STEPS, setting, [name for names in only for name in names.split(",")], sample)
        os.environ.update(machine.environment(setting))
        sys.exit(run(cases, setting, journal, retry, jobs, deadline))


def run(
    cases: Sequence[tuple[Step, Case]], setting: Setting, journal: Journal, retry: bool, jobs: int, deadline: float
) -> int:
    """The exit status."""
    probe = Task("", "", machine.identify_gpu, seconds=120)
    ((_, found),) = run_tasks([probe], 1, float("inf"), setting.scratch)
    if found.status != PASSED:
        click.echo(found.message.removeprefix("DeviceError: "), err=True)
        return STATUS_NO_GPU
    gpu = found.figures["gpu"]

    wanted = defaultdict(list)
    for step, case in cases:
        wanted[step.name].append(case.name)
        journal.results.pop((step.name, WHOLE_STEP), None)  # What was absent may be here now.
        known = journal.results.get((step.name, case.name))
        if known and (known.status == NOT_RUN or (retry and known.status == FAILED)):
            del journal.results[step.name, case.name]
    left = [(step, case) for step, case in cases if (step.name, case.name) not in journal.results]
    click.echo(f"{len(left):,} of {len(cases):,} cases are left to run on {gpu}.")

    journal.folder.mkdir(parents=True, exist_ok=True)
    tasks = tasks_for(left, REHEARSAL_PATIENCE if setting.rehearsal else 1)
    started, written = time.monotonic(), 0.0
    with suppress(KeyboardInterrupt), closing(run_tasks(tasks, jobs, deadline, setting.scratch)) as endings:
        for task, outcome in endings:
            if task.is_ahead:
                journal.log(f"ahead of {task.step}/{task.case}", outcome)
                continue
            result = journal.record(task.step, task.case, outcome, gpu, setting.rehearsal)
            if result.status == FAILED:
                click.echo(f"{task.step}/{task.case} FAILED: {result.message}")
            step_is_done = all((task.step, name) in journal.results for name in reversed(wanted[task.step]))
            if step_is_done:
                click.echo(f"{task.step} is done, at {time.monotonic() - started:.0f} s.")
            if step_is_done or time.monotonic() > written + REPORT_EVERY_SECONDS:
                write_report(standings(STEPS, wanted, journal), journal)
                written = time.monotonic()

    reached = standings(STEPS, wanted, journal)
    click.echo(f"\n{write_report(reached, journal)}They are in {journal.folder}.")
    statuses = {standing.status for standing in reached if standing.step.name in wanted}
    if any(standing.left for standing in reached):
        click.echo("Cases are left: the same command goes on with them.")
    return STATUS_FAILED if FAILED in statuses else STATUS_UNFINISHED if UNFINISHED in statuses else 0


if __name__ == "__main__":
    main()
