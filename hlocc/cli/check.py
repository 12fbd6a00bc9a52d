"""`hlocc check`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from hlocc.cli.flags import FOLDER, INPUT, compile_flags, device_flag, infeed_flag, inputs_flag, seed_flag, will_write
from hlocc.cli.terminal import progress, report
from hlocc.diagnostics import InputError
from hlocc.options import Options
from hlocc.tools.files import make_folder, write_text

if TYPE_CHECKING:
    from hlocc.tools.check.cases import Case

REPRODUCER_FILES = ("repro.hlo", "repro.in.npz")


@click.command()
@click.argument("file", type=INPUT)
@inputs_flag
@seed_flag
@click.option("--reproducer", type=FOLDER, metavar="DIR", help="Write a small repro.hlo and repro.in.npz here.")
@click.option("--rtol", type=click.FloatRange(0), metavar="R", help="[default: follows what is rounded on the way]")
@click.option("--atol", type=click.FloatRange(0), metavar="A", help="[default: likewise]")
@device_flag
@infeed_flag
@compile_flags
def check(
    file: str,
    inputs: tuple[str, ...],
    seed: int,
    reproducer: Path | None,
    rtol: float | None,
    atol: float | None,
    device: str,
    infeed: str | None,
    options: Options,
) -> None:
    """Find where the HLO text in FILE (- for standard input) goes wrong.

    It names the first instruction that makes a NaN or an infinity from finite operands, and the first at which the
    compiled program departs from the reference evaluator, with the pass or kernel to blame. Either gives exit status 1.

    \b
    Examples:
      hlocc check m.hlo -i in.npz
      hlocc check m.hlo -i in.npz --reproducer bug
      hlocc check m.hlo --no-tf32 --rtol 1e-5 --atol 1e-6
    """
    from hlocc.cli.request import input_arrays
    from hlocc.devices import usable_gpu
    from hlocc.ir.ranks import Ranks, with_rank_counts
    from hlocc.program.signature import parameter_specs
    from hlocc.tools.arrays import read_in_order
    from hlocc.tools.check.cases import Case
    from hlocc.tools.check.checker import Checker
    from hlocc.tools.check.findings import format_finding
    from hlocc.tools.compare import Tolerance
    from hlocc.tools.sources import read_module

    module = with_rank_counts(read_module(file))
    if (ranks := Ranks.of(module).count) > 1:
        raise InputError(f"the module is for {ranks} devices, and check runs one; export it for a single device")
    case = Case(
        module, input_arrays(inputs, parameter_specs(module), seed), seed, read_in_order(infeed) if infeed else ()
    )
    if reproducer:
        make_folder(reproducer)
        for name in REPRODUCER_FILES:
            will_write(reproducer / name)
    if device == "auto":
        device = "cuda" if usable_gpu() else "sim"
    tolerance = None if (rtol, atol) == (None, None) else Tolerance(rtol, atol)

    finding = None
    with progress("checking") as show:
        for finding in Checker(options, device, tolerance, show).findings(case):
            click.echo(format_finding(finding, module))
        if finding and reproducer:
            show("shrinking")
            _write(finding.reproducer(), reproducer)
    if finding:
        click.get_current_context().exit(1)
    where = "on the GPU" if device == "cuda" else "in the simulator"
    click.echo(f"no NaN or infinity is made, and the results {where} match the reference")


def _write(case: "Case", folder: Path) -> None:
    from hlocc.tools.arrays import write_arrays
    from hlocc.tools.reporting import instruction_count

    text, arrays = (folder / name for name in REPRODUCER_FILES)
    write_arrays(arrays, case.arrays)
    write_text(text, str(case.module))
    report(f"wrote {text} ({instruction_count(case.module):,} instructions) and {arrays}")
