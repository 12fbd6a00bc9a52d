"""The `hlocc` command: its subcommands, and how every failure becomes a message and an exit status."""

import atexit
import gc
import keyword
import os
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from hlocc.cli.terminal import report, warn
from hlocc.diagnostics import CompileError, DeviceError, Error, InputError, InternalError, suggestion
from hlocc.support.interrupts import resend_dropped_interrupts
from hlocc.version import VERSION

# Each is the function of its name in the module of its name, which is imported only when it is used.
COMMANDS = {
    "compile": "Compile HLO text to a program, or show a stage of that.",
    "run": "Run HLO text or a compiled program.",
    "dump-passes": "Show the module after each pass that changed it.",
    "check": "Find the NaN that reaches a result, or a departure from the reference.",
    "explain": "Show where time and memory go, and why kernels were not fused.",
    "bench": "Time HLO on the GPU, beside XLA where JAX is installed.",
    "import": "Turn StableHLO or a binary HLO proto into HLO text.",
    "run-ptx": "Launch a PTX kernel from any compiler.",
    "doctor": "Show the driver, GPU, tools and libraries that were found.",
}

# As a shell reports a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141
YOUNG_OBJECTS = 200_000  # Between searches for cycles. Importing makes about as many.


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_") + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = getattr(import_module(f"hlocc.cli.{name}"), name)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"unknown command '{args[0]}'{suggestion(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> None:
        try:
            if sys.stdout is None:
                raise InputError("standard output is closed")
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: warn(str(message))
                super().invoke(ctx)
            sys.stdout.flush()
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            report("interrupted")
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
            ctx.exit(PIPE_CLOSED)
        except Exception as exception:
            if os.environ.get("HLOCC_TRACEBACK"):
                traceback.print_exc()
            error = as_error(exception)
            click.echo(error_message(error), err=True)
            ctx.exit(error.exit_status)


def error_message(error: Error) -> str:
    if isinstance(error, CompileError) and error.span:
        return str(error)
    return f"hlocc: {'internal error' if isinstance(error, InternalError) else 'error'}: {error}"


def as_error(exception: Exception) -> Error:
    if isinstance(exception, Error):
        return exception
    if isinstance(exception, MemoryError):
        return DeviceError(f"the host is out of memory. {exception}".strip())
    if isinstance(exception, OSError):  # The surroundings failed: a full disk behind standard output, say.
        return InputError(str(exception))
    place = traceback.extract_tb(exception.__traceback__)[-1]
    return InternalError(
        f"{type(exception).__name__}: {exception} ({Path(place.filename).name}:{place.lineno})\n"
        "This is a fault of hlocc, not of your input. HLOCC_TRACEBACK=1 shows where it arose."
    )


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, message="hlocc %(version)s")
def hlocc() -> None:
    """Compile XLA HLO text to PTX, and run it on an NVIDIA GPU or in a PTX simulator.

    \b
    Examples:
      hlocc run model.hlo                       seeded inputs, a summary of the results
      hlocc run model.hlo -i in.npz -o out.npz
      hlocc compile model.hlo -o model.ptx
      eval "$(_HLOCC_COMPLETE=bash_source hlocc)"   completion; also zsh_source, fish_source

    Exit status: 0 done, 1 a comparison or check failed, 2 bad input or usage, 3 a fault of hlocc or the device.
    """


def main() -> None:
    """The process is hlocc's own here, so it may change settings that a library must leave alone."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Else NumPy's idle threads spin as it starts.
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # Spares a last search for cycles.
    resend_dropped_interrupts()
    hlocc(prog_name="hlocc")
