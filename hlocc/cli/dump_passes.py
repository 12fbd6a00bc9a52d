"""`hlocc dump-passes`"""

import difflib
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hlocc.cli.flags import FOLDER, INPUT, compile_flags, sizes_flag, will_write
from hlocc.cli.terminal import styled, table, warn
from hlocc.ir.printer import format_module
from hlocc.options import Options
from hlocc.tools.files import make_folder, write_text

if TYPE_CHECKING:
    from hlocc.ir.graph import Module
    from hlocc.passes.manager import PassRun

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@click.argument("file", type=INPUT, required=False)
@click.option("--diff", is_flag=True, help="Show only what each pass changed.")
@click.option("--to", "folder", type=FOLDER, metavar="DIR", help="Write a file for each pass.")
@click.option("--list", "list_only", is_flag=True, help="List the passes, and stop.")
@sizes_flag
@compile_flags
def dump_passes(
    file: str | None, diff: bool, folder: Path | None, list_only: bool, inputs: tuple[str, ...], options: Options
) -> None:
    """Show the module in FILE after each pass that changed it, with the rules that fired, then every pass's time.

    The module is verified after each pass.

    \b
    Examples:
      hlocc dump-passes --list
      hlocc dump-passes m.hlo --diff
      hlocc dump-passes m.hlo --to dumps --disable-pass fusion
    """
    from hlocc.compiler import Compilation
    from hlocc.tools.sources import read_module

    if list_only:
        click.echo(_pass_list())
        return
    if file is None:
        raise click.UsageError("give a FILE, or --list")
    for path in _dumps_in(folder):
        will_write(path)
    module = read_module(file)
    dump = _Dump(module, diff, folder)
    Compilation(module, options, observe=dump.add, verify_each=True).optimised  # noqa: B018
    if stale := [path.name for path in _dumps_in(folder) if path not in dump.written]:
        warn(f"{folder} also holds files of an earlier dump: {', '.join(stale)}")
    times = table(("", "pass", "instructions", "ms"), dump.rows, text_columns=2)
    click.echo(times if folder else "\n".join(f"// {line}" for line in times.splitlines()))


def _dumps_in(folder: Path | None) -> list[Path]:
    """The files that a dump might replace."""
    from hlocc.passes.pipeline import PASSES

    names = re.compile(rf"\d\d+-(input|{'|'.join(PASSES)})\.(hlo|diff)")
    return sorted(path for path in folder.glob("*") if names.fullmatch(path.name)) if folder else []


class _Dump:
    """Writes each step as it happens, so that a pass that fails leaves all that came before it."""

    def __init__(self, module: "Module", diff: bool, folder: Path | None) -> None:
        self.diff, self.folder = diff, folder
        self.name, self.text = "00-input", format_module(module)
        self.written: set[Path] = set()
        self.rows = [("00", "input", _size(module), "")]
        if folder:
            make_folder(folder)
        if folder or not diff:
            self._write(f"{self.name}.hlo", ["// 00 input"], self.text.splitlines())

    def add(self, step: "PassRun") -> None:
        number, milliseconds = f"{len(self.rows):02}", f"{step.seconds * 1000:.1f}"
        text = format_module(step.after) if step.changed else self.text
        self.rows.append(
            (number, step.pass_.name, "unchanged" if text == self.text else _size(step.after), milliseconds)
        )
        if text == self.text:
            return
        name = f"{number}-{step.pass_.name}"
        heading = [f"// {number} after {step.pass_.name} ({milliseconds} ms)"]
        heading += [f"//   {rule} x{count}" for rule, count in step.fired.most_common()]
        if self.diff:
            lines = difflib.unified_diff(self.text.splitlines(), text.splitlines(), self.name, name, n=2, lineterm="")
            self._write(f"{name}.diff", heading, list(lines))
        else:
            self._write(f"{name}.hlo", heading, text.splitlines())
        self.name, self.text = name, text

    def _write(self, filename: str, heading: list[str], lines: list[str]) -> None:
        if self.folder:
            self.written.add(self.folder / filename)
            write_text(self.folder / filename, "\n".join([*heading, *lines, ""]))
            return
        if self.diff:
            lines = [styled(line, DIFF_COLOURS[line[0]]) if line[0] in DIFF_COLOURS else line for line in lines]
        click.echo("\n".join([*(styled(line, bold=True) for line in heading), *lines, ""]))


def _size(module: "Module") -> str:
    from hlocc.tools.reporting import instruction_count

    return f"{instruction_count(module):,}"


def _pass_list() -> str:
    from hlocc.passes.pipeline import OPTIMISING, PASSES

    rows = [(p.name, "optimising" if p in OPTIMISING else "required", p.summary) for p in PASSES.values()]
    return table(("pass", "role", "what it does"), rows, text_columns=3)
