"""`hlocc bench`"""

import json
import statistics
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from hlocc.cli.flags import INPUT, compile_flags
from hlocc.cli.terminal import progress, report, table, warn
from hlocc.cli.tuning import AUTOTUNE, autotuned
from hlocc.diagnostics import CheckError, DeviceError
from hlocc.options import Options
from hlocc.tools.files import display_name

if TYPE_CHECKING:
    from hlocc.tools.bench import Figures

KERNELS_SHOWN = 15


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=INPUT)
@click.option("--runs", type=click.IntRange(1), default=25, metavar="N", help="Timed runs. [default: 25]")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the inputs.")
@click.option(
    "--draw",
    multiple=True,
    metavar="'KIND A B'",
    help="Once for each parameter: 'normal MEAN STD', 'uniform LOW HIGH' or 'integers LOW END'.",
)
@click.option("--rtol", type=click.FloatRange(0), metavar="R", help="Against XLA. [default: follows the types]")
@click.option("--json", "as_json", is_flag=True, help="Print every figure, as JSON.")
@AUTOTUNE
@compile_flags
def bench(
    files: tuple[str, ...],
    runs: int,
    seed: int,
    draw: tuple[str, ...],
    rtol: float | None,
    as_json: bool,
    autotune: bool,
    options: Options,
) -> None:
    """Time the HLO text in each FILE on the GPU, beside XLA where JAX is installed, and compare their results.

    \b
    Examples:
      hlocc bench m.hlo
      hlocc bench *.hlo --json > times.json
      hlocc bench m.hlo --autotune --tuning h100.json
    """
    from hlocc.compiler import Compilation
    from hlocc.devices import needed_gpu
    from hlocc.program.signature import parameter_specs
    from hlocc.tools.inputs import drawn_inputs, seeded_inputs
    from hlocc.tools.sources import read_module

    modules = [read_module(file) for file in files]
    gpu = needed_gpu("hlocc bench")

    from hlocc.tools.bench import Bench
    from hlocc.tools.measure import copy_bandwidth, default_tolerance
    from hlocc.tools.xla import Xla

    try:
        xla: Xla | str = Xla()
    except DeviceError as error:
        xla = str(error)
    measured: list[Figures] = []
    bandwidth = copy_bandwidth(gpu, runs)
    if not as_json:
        click.echo(f"Timed on {gpu}, where a copy moves {bandwidth / 1e3:,.0f} GB/s. Medians, from a cold cache.")
    try:
        for file, module in zip(map(display_name, files), modules):
            with progress(f"compiling {file}") as show:
                specs = parameter_specs(module)
                arrays = drawn_inputs(specs, draw, seed) if draw else seeded_inputs(specs, seed)
                chosen = autotuned(module, options, show) if autotune else options
                tolerance = default_tolerance(module, options) if rtol is None else rtol
                compilation = Compilation(module, chosen, progress=show)
                measured.append(Bench(gpu, bandwidth, xla, runs).measure(file, compilation, arrays, tolerance))
            if not as_json:
                click.echo(f"\n{_kernel_table(measured[-1])}")
    finally:  # A file that fails does not cost the figures of those before it.
        about = {
            "gpu": str(gpu),
            "copy_bytes_per_us": bandwidth,
            "jax": None if isinstance(xla, str) else xla.version,
        }
        if measured:
            whole = about | {"files": list(map(asdict, measured))}
            click.echo(json.dumps(whole, indent=2) if as_json else f"\n{_summary(measured)}")
    _conclude(measured)


def _kernel_table(figures: "Figures") -> str:
    rows = [
        [
            k.name,
            f"{k.runs:,}",
            f"{k.us:,.1f}",
            f"{k.share_of_bandwidth:.0%}",
            f"{k.share_of_peak:.0%}" if k.flops else "",
        ]
        for k in figures.kernels[:KERNELS_SHOWN]
    ]
    if rest := figures.kernels[KERNELS_SHOWN:]:
        rows.append(
            [f"{len(rest):,} more", f"{sum(k.runs for k in rest):,}", f"{sum(k.us for k in rest):,.1f}", "", ""]
        )
    return table([figures.file, "runs", "us alone", "of copy", "of peak"], rows)


def _summary(measured: "list[Figures]") -> str:
    rows = []
    for figures in measured:
        row = [figures.file, *(f"{us:,.1f}" for us in (figures.median_us, figures.min_us, figures.max_us))]
        if xla := figures.xla:
            row += [f"{xla.median_us:,.1f}", f"{xla.speedup:.2f}", "agree" if xla.agrees else "DIFFER"]
        rows.append([*row, "", "", ""][:7])
    if len(speedups := [figures.xla.speedup for figures in measured if figures.xla]) > 1:
        rows.append(["geometric mean", "", "", "", "", f"{statistics.geometric_mean(speedups):.2f}", ""])
    return table(["file", "hlocc us", "least", "most", "XLA us", "speedup", "results"], rows)


def _conclude(measured: "list[Figures]") -> None:
    for problem in dict.fromkeys(figures.xla_problem for figures in measured if figures.xla_problem):
        names = ", ".join(figures.file for figures in measured if figures.xla_problem == problem)
        report(f"not timed with XLA: {names}: {problem}")
    differing = []
    for figures in measured:
        if figures.has_nan:
            warn(f"a result of {figures.file} has NaN, so the inputs may not suit it; --draw chooses others")
        if (xla := figures.xla) and not xla.agrees:
            how = f"by {xla.deviation:.2g}, over {xla.tolerance:.2g}" if xla.deviation else "in integers or NaNs"
            differing.append(f"the results of {figures.file} differ from XLA's {how}")
    if differing:
        raise CheckError("\n  ".join(differing))
