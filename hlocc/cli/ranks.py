"""`hlocc run` for several ranks: starting them, being one of them, or evaluating them all in one process."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar, cast

import click

from hlocc.api import parameters_of
from hlocc.cli.flags import warn_of_compile_flags
from hlocc.cli.main import as_error, error_message
from hlocc.cli.paths import RANK
from hlocc.cli.profile import format_profile
from hlocc.cli.request import Request, Run
from hlocc.cli.terminal import progress, report
from hlocc.compiler import Compilation
from hlocc.devices import open_device
from hlocc.diagnostics import CheckError, DeviceError, InputError
from hlocc.ir.graph import Module
from hlocc.ir.ranks import with_rank_counts
from hlocc.options import Options
from hlocc.program.executable import Executable
from hlocc.program.file import format_program, parse_program
from hlocc.program.obstacles import wrong_rank_count
from hlocc.program.signature import parameter_specs
from hlocc.runtime.collectives.job import Job, join_job, launched_ranks
from hlocc.runtime.executor import Executor
from hlocc.tools.arrays import arrays_written
from hlocc.tools.files import STANDARD_STREAM, write_text
from hlocc.tools.launcher import python_on_ranks, run_job
from hlocc.tools.partitioning import awaits_partitioning, partitioned
from hlocc.tools.sources import read_module, read_module_or_program

RANKS_SHOWN = 8

Runnable = TypeVar("Runnable", bound=Module | Executable)


def run_ranks(file: str, ranks: int | None, request: Request, options: Options) -> None:
    if launched_ranks() > 1:
        _be_a_rank(file, ranks, request, options, join_job())
        return
    assert ranks
    _check_names(request, ranks)
    if request.device == "reference":
        _evaluate(_for_ranks(read_module(file), ranks), ranks, request)
    else:
        _launch(file, ranks, request, options)


def _evaluate(module: Module, count: int, request: Request) -> None:
    from hlocc.reference.evaluator import evaluate_ranks

    runs = [request.read(parameter_specs(module), rank, among_several=True) for rank in range(count)]
    with progress("evaluating"):
        results = evaluate_ranks(
            module,
            [run.inputs for run in runs],
            seed=request.seed,
            infeed=[run.fed or () for run in runs],
            outfeed=lambda rank, arrays: runs[rank].outfed.extend(arrays),
        )
    with ExitStack() as drafts:
        for run in runs:
            run.results = results[run.rank]
            _draft_outputs(request, run, drafts)
    _conclude(request, [_findings(request, run, None) for run in runs])


def _launch(file: str, count: int, request: Request, options: Options) -> None:
    """The module is compiled once, here."""
    source = _for_ranks(read_module_or_program(file), count)
    command = python_on_ranks(count, ["-m", "hlocc", "run", *request.flags()])
    with tempfile.TemporaryDirectory(prefix="hlocc-") as folder:
        write_text(program := Path(folder, "program.ptx"), _program_text(source, options))
        status = run_job([*command, str(program)])
    if status not in range(4):
        raise DeviceError(f"a rank died, so the job was ended (the launcher's status is {status})")
    raise click.exceptions.Exit(status)


def _be_a_rank(file: str, ranks: int | None, request: Request, options: Options, job: Job) -> None:
    text = ""
    with _agreed(job):
        if job.rank == 0:
            if ranks not in (None, job.size):
                raise InputError(f"--ranks is {ranks}, but the launcher started {job.size}")
            if request.device == "reference":
                raise InputError("the device 'reference' runs all ranks in one process: use --ranks, and no launcher")
            _check_names(request, job.size)
            text = _program_text(_for_ranks(read_module_or_program(file), job.size), options)
    text = job.from_first(text)

    with _agreed(job):
        executable = parse_program(text)
        run = request.read(parameters_of(executable), job.rank, among_several=True)
        host = request.host(run, executable)
    with _agreed(job):
        device = open_device(request.device, sanitize=request.sanitize, profile=request.profile, job=job)
    if request.device == "auto" and job.rank == 0:
        report(f"running {job.size} ranks, each on {device.description}")

    # The guard inside keeps a failing rank from tidying up, which would wait for the others.
    with _aborting(job), Executor(executable, device) as executor, _aborting(job):
        run.results = executor.run(run.inputs, host)
        run.profile = format_profile(device) if request.profile else ""
    job.gather(None)
    with _aborting(job), ExitStack() as drafts, _agreed(job):  # No file takes its name until every rank has written.
        findings = _findings(request, run, executable)
        _draft_outputs(request, run, drafts)
    everyone = job.gather(findings)
    if job.rank == 0:
        _conclude(request, everyone)


@contextmanager
def _agreed(job: Job) -> Iterator[None]:
    """If the block fails on any rank, all end after it, and each distinct message is shown once."""
    failure = None
    try:
        yield
    except Exception as exception:
        error = as_error(exception)
        failure = error_message(error), error.exit_status
    if not (failures := list(dict.fromkeys(filter(None, job.gather(failure))))):
        return
    if job.rank == 0:
        for message, _ in failures[:RANKS_SHOWN]:
            click.echo(message, err=True)
    raise click.exceptions.Exit(max(status for _, status in failures))


@contextmanager
def _aborting(job: Job) -> Iterator[None]:
    """For where the other ranks may be waiting for this one."""
    try:
        yield
    except click.exceptions.Exit:
        raise
    except Exception as exception:
        error = as_error(exception)
        click.echo(f"{error_message(error)}\nhlocc: rank {job.rank} failed, so the job is ended", err=True)
        job.abort(error.exit_status)


def _check_names(request: Request, count: int) -> None:
    if STANDARD_STREAM in (*request.input, request.output, request.expect, request.infeed, request.outfeed):
        raise InputError("ranks cannot share a standard stream for their arrays: name files")
    for path in filter(None, (request.output, request.outfeed)):
        if RANK not in path:
            raise InputError(f"all {count} ranks would write {path}: put {RANK} in the name, as in 'out{RANK}.npz'")


def _for_ranks(source: Runnable, count: int) -> Runnable:
    if isinstance(source, Module):
        module: Module = source
        if awaits_partitioning(module):
            module = partitioned(module, count)
            report(f"partitioned for {count} devices: each rank takes and gives its own shards")
        source = cast(Runnable, with_rank_counts(module, count))
    if problem := wrong_rank_count(source.replica_count, source.num_partitions, count):
        raise InputError(problem)
    return source


def _program_text(source: Module | Executable, options: Options) -> str:
    if isinstance(source, Executable):
        warn_of_compile_flags(source.arch)
        return format_program(source)
    with progress("compiling") as show:
        return format_program(Compilation(source, options, progress=show).executable)


def _draft_outputs(request: Request, run: Run, drafts: ExitStack) -> None:
    for path, arrays in request.outputs(run):
        drafts.enter_context(arrays_written(path, arrays))


def _findings(request: Request, run: Run, executable: Executable | None) -> tuple[str, list[str]]:
    """The text to show, and how the results differ from those expected."""
    problems = [f"rank {run.rank}: {problem}" for problem in request.problems(run, executable)]
    return f"rank {run.rank}\n{run.describe()}", problems


def _conclude(request: Request, findings: list[tuple[str, list[str]]]) -> None:
    rest = [f"... and {len(findings) - RANKS_SHOWN:,} more ranks"] * (len(findings) > RANKS_SHOWN)
    click.echo("\n\n".join([text for text, _ in findings[:RANKS_SHOWN]] + rest))
    if problems := [problem for _, found in findings for problem in found]:
        raise CheckError("\n  ".join([f"the results do not match {request.expect}", *problems]))
    if request.expect:
        report(f"the results of all {len(findings)} ranks match {request.expect}")
