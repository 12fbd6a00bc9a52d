"""`hlocc explain`"""

import json
import sys

import click

from hlocc.cli.flags import INPUT, OUTPUT, compile_flags, sizes_flag
from hlocc.cli.terminal import progress, warn
from hlocc.options import Options
from hlocc.tools.files import write_text


@click.command()
@click.argument("file", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, metavar="REPORT", help="Write an HTML page here; with --json, the JSON.")
@click.option("--json", "as_json", is_flag=True, help="Give every row, as JSON.")
@click.option(
    "--limit", type=click.IntRange(min=0), default=10, metavar="N", help="Rows in each list; 0 for all. [default: 10]"
)
@sizes_flag
@compile_flags
def explain(
    file: str, output: str | None, as_json: bool, limit: int, inputs: tuple[str, ...], options: Options
) -> None:
    """Show where the time and the memory of the module in FILE go, and why its kernels were not fused further.

    Nothing is run: times are estimates of the cost model. If ptxas is installed, each kernel's registers, spills and
    occupancy are shown.

    \b
    Examples:
      hlocc explain m.hlo
      hlocc explain m.hlo -o report.html
      hlocc explain m.hlo --json | jq '.memory.at_peak[:5]'
    """
    from hlocc.compiler import Compilation
    from hlocc.passes.inline import noting_callers
    from hlocc.tools.explain.diffs import History
    from hlocc.tools.explain.explanation import Explanation
    from hlocc.tools.sources import read_module

    module = read_module(file)
    with progress("compiling") as show, noting_callers():
        history = History(module) if output and not as_json else None
        explanation = Explanation(Compilation(module, options, observe=history.add if history else None, progress=show))
        if as_json:
            text = json.dumps(explanation.as_json(), indent=2) + "\n"
        elif history:
            from hlocc.tools.explain.page import format_page

            text = format_page(explanation, history)
        else:
            from hlocc.tools.explain.text import format_text

            text = format_text(explanation, limit or None, sys.stdout)
    for message in explanation.compilation.warnings:
        warn(message)
    write_text(output or "-", text)
