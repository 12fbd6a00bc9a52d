"""`hlocc check`"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hlocc.cli.flags import FOLDER, INPUT, compile_flags, device_flag, infeed_flag, inputs_flag, seed_flag, will_write
from hlocc.cli.terminal import progress, report
from hlocc.diagnostics import InputError
from hlocc.ir.printer import format_module
from hlocc.options import Options
from hlocc.tools.files import make_folder, write_text

if TYPE_CHECKING:
    from hlocc.ir.graph import Module
    from hlocc.tools.check.cases import Case
    from hlocc.tools.check.findings import Finding

REPRODUCER_FILES = ("repro.hlo", "repro.in.npz")
FINDINGS_SHOWN = 3  # Of the NaNs and infinities that reach a result, and again of the harmless.


@click.command()
@click.argument("file", type=INPUT)
@inputs_flag
@seed_flag
@click.option("--reproducer", type=FOLDER, metavar="DIR", help="Write a small repro.hlo and repro.in.npz here.")
@click.option("--results-only", is_flag=True, help="Leave out each NaN or infinity that reaches no result.")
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
    results_only: bool,
    rtol: float | None,
    atol: float | None,
    device: str,
    infeed: str | None,
    options: Options,
) -> None:
    """Find where the module in FILE (- for standard input) goes wrong.

    It names the instruction whose NaN or infinity reaches a result, and the first at which the compiled program departs
    from the reference evaluator, with the pass or kernel to blame. Those that reach no result follow, as harmless. Any
    of these gives exit status 1.

    \b
    Examples:
      hlocc check m.hlo -i in.npz
      hlocc check m.hlo -i in.npz --reproducer bug
      hlocc check m.hlo -i in.npz --results-only
      hlocc check m.hlo --no-tf32 --rtol 1e-5 --atol 1e-6
    """
    from hlocc.cli.request import input_arrays
    from hlocc.devices import usable_gpu
    from hlocc.ir.ranks import Ranks, with_rank_counts
    from hlocc.passes.inline import noting_callers
    from hlocc.program.signature import parameter_specs
    from hlocc.tools.arrays import read_in_order
    from hlocc.tools.check.cases import Case
    from hlocc.tools.check.checker import Checker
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

    with progress("checking") as show, noting_callers():
        found = Checker(options, device, tolerance, show).findings(case)
        findings = _told((finding for finding in found if not (results_only and finding.is_harmless)), module)
        if findings and reproducer:
            show("shrinking")
            _write(next((finding for finding in findings if finding.culprit), findings[0]).reproducer(), reproducer)
    if not all(finding.is_harmless for finding in findings):
        click.get_current_context().exit(1)
    where = "on the GPU" if device == "cuda" else "in the simulator"
    clean = "that is made reaches a result" if findings or results_only else "is made"
    click.echo(f"no NaN or infinity {clean}, and the results {where} match the reference")
    if findings:
        report("--results-only leaves out what is harmless, and then the exit status is 0")
        click.get_current_context().exit(1)


def _told(findings: Iterable["Finding"], module: "Module") -> list["Finding"]:
    """Prints each as it is found."""
    from hlocc.ir.metadata import HOW_TO_GET_LINES, has_source_lines
    from hlocc.tools.check.findings import format_finding

    told = []
    kinds: Counter[str] = Counter()
    for finding in findings:
        told.append(finding)
        kind = "departure" if finding.culprit else "harmless" if finding.is_harmless else "reaching a result"
        kinds[kind] += 1
        if kinds[kind] <= FINDINGS_SHOWN:
            click.echo(format_finding(finding, module))
    if rest := [f"{count - FINDINGS_SHOWN:,} more {kind}" for kind, count in kinds.items() if count > FINDINGS_SHOWN]:
        click.echo(f"... and {', and '.join(rest)}")
    if told and not has_source_lines(module):
        report(HOW_TO_GET_LINES)
    return told


def _write(case: "Case", folder: Path) -> None:
    from hlocc.ir.metadata import with_own_source
    from hlocc.ir.rewrite import map_computations, rebuild
    from hlocc.tools.arrays import write_arrays
    from hlocc.tools.reporting import instruction_count

    text, arrays = (folder / name for name in REPRODUCER_FILES)
    write_arrays(arrays, case.arrays)
    write_text(
        text, format_module(map_computations(case.module, lambda computation: rebuild(computation, with_own_source)))
    )
    report(f"wrote {text} ({instruction_count(case.module):,} instructions) and {arrays}")
