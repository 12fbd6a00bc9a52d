"""`hlocc run`"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from hlocc.cli.flags import (
    INPUT,
    OUTPUT,
    compile_flags,
    infeed_flag,
    inputs_flag,
    profile_flag,
    sanitize_flag,
    seed_flag,
    warn_of_compile_flags,
)
from hlocc.cli.paths import for_rank
from hlocc.cli.terminal import progress, report
from hlocc.cli.tuning import AUTOTUNE, autotuned
from hlocc.diagnostics import CheckError, InputError
from hlocc.options import Options
from hlocc.tools.files import STANDARD_STREAM, display_name

if TYPE_CHECKING:
    from hlocc.cli.request import Request, Run
    from hlocc.program.executable import Executable


@click.command()
@click.argument("file", type=INPUT)
@inputs_flag
@seed_flag
@click.option("-o", "--output", type=OUTPUT, metavar="OUT.npz", help="Save the results as arr_0, arr_1, ...")
@click.option("--expect", type=INPUT, metavar="NPZ", help="Exit with status 1 unless the results match these.")
@click.option("--rtol", type=click.FloatRange(0), metavar="R", help="For --expect. [default: follows the type]")
@click.option("--atol", type=click.FloatRange(0), metavar="A", help="For --expect. [default: follows the values]")
@click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "sim", "reference"]),
    default="auto",
    metavar="NAME",
    help="cuda, sim, reference (NumPy, on the HLO as written) or auto: the GPU, else the simulator. [default: auto]",
)
@sanitize_flag
@profile_flag
@infeed_flag
@click.option("--outfeed", type=OUTPUT, metavar="OUT.npz", help="Save the arrays that outfeeds give, in order.")
@click.option(
    "--ranks",
    type=click.IntRange(1),
    metavar="N",
    help="Run a module for N devices, a process for each. {rank} in the name of a file of arrays is each one's number.",
)
@AUTOTUNE
@compile_flags
def run(
    file: str,
    inputs: tuple[str, ...],
    seed: int,
    output: str | None,
    expect: str | None,
    rtol: float | None,
    atol: float | None,
    device: str,
    sanitize: bool,
    profile: bool,
    infeed: str | None,
    outfeed: str | None,
    ranks: int | None,
    autotune: bool,
    options: Options,
) -> None:
    """Run FILE (- for standard input), which is HLO text or a compiled program, and summarise the results.

    Arrays go to parameters by position (.npy files; arr_0, arr_1, ... in an .npz) or else by name. With no -i, inputs
    are made from the seed.

    \b
    Examples:
      hlocc run m.hlo
      hlocc run m.hlo -i in.npz -o out.npz
      hlocc run m.hlo -i model.safetensors -i tokens=prompt.npy
      hlocc run m.hlo --device reference -o want.npz && hlocc run m.hlo --expect want.npz
      hlocc run sharded.hlo --ranks 4 -i 'in{rank}.npz' -o 'out{rank}.npz'
      hlocc compile m.hlo | hlocc run - --device sim --sanitize --profile
    """
    from hlocc.cli.request import Request
    from hlocc.runtime.collectives.job import launched_ranks

    if device == "reference" and (sanitize or profile or autotune):
        raise InputError("the device 'reference' runs no kernels, so there is nothing to sanitize, profile or tune")
    if not expect and (rtol, atol) != (None, None):
        raise InputError("--rtol and --atol need --expect")
    request = Request(inputs, seed, output, expect, rtol, atol, device, sanitize, profile, infeed, outfeed)
    if max(ranks or 1, launched_ranks()) == 1:
        _run_alone(file, request, options, autotune)
    elif autotune:
        raise InputError("several ranks cannot tune: use 'hlocc compile --autotune', and run that program")
    else:
        from hlocc.cli.ranks import run_ranks

        run_ranks(file, ranks, request, options)


def _run_alone(file: str, request: "Request", options: Options, autotune: bool) -> None:
    from hlocc.api import Program, parameters_of
    from hlocc.compiler import Compilation, verified_module
    from hlocc.program.executable import Executable
    from hlocc.tools.sources import read_unparsed

    source = read_unparsed(file)  # Before progress shows: the command at the other end of a pipe may show its own.
    if isinstance(source, Executable):
        warn_of_compile_flags(source.arch)
    with progress("reading arrays") as show:
        if autotune and not isinstance(source, Executable):
            options = autotuned(verified_module(source), options, show)
        origin = source if isinstance(source, Executable) else Compilation(source, options, progress=show)
        run, executable = request.read(parameters_of(origin)), None
        if request.device == "reference":
            show("evaluating")
            run.results = Program(origin).run(
                run.inputs, "reference", seed=request.seed, infeed=run.fed, outfeed=run.outfed.extend
            )
        else:
            executable = origin if isinstance(origin, Executable) else origin.executable
            _execute(executable, request, run, show)
    _conclude(request, run, executable)


def _execute(executable: "Executable", request: "Request", run: "Run", show: Callable[[str], None]) -> None:
    from hlocc.cli.profile import format_profile
    from hlocc.devices import open_device
    from hlocc.runtime.executor import Executor

    host = request.host(run, executable)
    device = open_device(request.device, sanitize=request.sanitize, profile=request.profile)
    if request.device == "auto":
        report(f"running on {device.description}")
    show("loading kernels")
    with Executor(executable, device, lambda done, total: show(f"running, {done:,} of {total:,}")) as executor:
        run.results = executor.run(run.inputs, host)
        run.profile = format_profile(device) if request.profile else ""


def _conclude(request: "Request", run: "Run", executable: "Executable | None") -> None:
    from hlocc.tools.arrays import write_arrays

    for path, arrays in request.outputs(run):
        write_arrays(path, arrays)
    if run.outfed and not request.outfeed:
        report(f"the outfeeds gave {len(run.outfed):,} arrays; --outfeed saves them")
    click.echo(run.describe(), err=STANDARD_STREAM in (request.output, request.outfeed))
    if request.expect:
        expected = display_name(for_rank(request.expect, 0))
        if problems := request.problems(run, executable):
            raise CheckError("\n  ".join([f"the results do not match {expected}", *problems]))
        report(f"the results match {expected}")
