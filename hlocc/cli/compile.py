"""`hlocc compile`"""

import gc
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from hlocc.cli.flags import INPUT, OUTPUT, compile_flags, sizes_flag
from hlocc.cli.terminal import progress, warn
from hlocc.cli.tuning import AUTOTUNE, autotuned
from hlocc.diagnostics import InputError
from hlocc.options import Options
from hlocc.support.closures import closed_over
from hlocc.support.collector import collector_paused
from hlocc.tools.files import write_text

if TYPE_CHECKING:
    from hlocc.compiler import Compilation

KINDS = ["program", "hlo", "schedule", "llvm", "sass", "thunks", "buffers", "stats", "c"]


@click.command()
@click.argument("file", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, default="-", metavar="OUT", help="Write here, not to standard output.")
@click.option("--emit", type=click.Choice(KINDS), default="program", metavar="KIND", help="See above.")
@sizes_flag
@AUTOTUNE
@compile_flags
def compile(file: str, output: str, emit: str, inputs: tuple[str, ...], autotune: bool, options: Options) -> None:
    """Compile the module in FILE (- for standard input).

    \b
    KIND is one of:
      program   valid PTX that also holds all that `hlocc run` needs (the default)
      hlo       the optimised and scheduled module; with --passes, the module after just those
      schedule  each kernel's steps: what it stages, multiplies, reduces and waits for
      llvm      the kernels' LLVM IR
      sass      the kernels' machine code (needs ptxas and nvdisasm)
      thunks    the launches, copies and loops, in order
      buffers   where each value lives
      stats     launches, memory, traffic and flops, as JSON
      c         one C file that runs the program, and needs only cuda.h and libcuda

    \b
    Examples:
      hlocc compile m.hlo -o m.ptx
      hlocc compile m.hlo --arch sm_80 --emit stats
      hlocc compile m.hlo --passes simplify,dce --emit hlo
    """
    from hlocc.compiler import Compilation, verified_module
    from hlocc.tools.sources import read_hlo

    if emit == "c":
        if options.cublas:
            raise InputError("--emit c calls no vendor library, so it cannot take --cublas")
        options = replace(options, libraries=False)
    source = read_hlo(file)
    with progress("compiling") as show:
        if autotune:
            options = autotuned(verified_module(source), options, show)
        compilation = Compilation(source, options, progress=show)
        with collector_paused():
            text = _emitted(compilation, emit)
            gc.freeze()  # The process is about to end, so what has been made need never be searched.
    if emit == "c" and (cause := closed_over([spec.name for spec in compilation.parameters])):
        warn(cause)
    for message in compilation.warnings:
        warn(message)
    write_text(output, text)


def _emitted(compilation: "Compilation", kind: str) -> str:
    if kind == "sass":
        from hlocc.tools.ptxas import assemble, disassemble

        ptx = compilation.executable.ptx
        compilation.progress("assembling")
        return disassemble(assemble(ptx).cubin)
    if kind == "c":
        from hlocc.tools.c_export import format_c

        return format_c(compilation.executable)
    return compilation.emit(kind)
