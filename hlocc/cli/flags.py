"""The arguments that several commands share."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from hlocc.cli.paths import for_rank, name_and_file
from hlocc.cli.terminal import warn
from hlocc.diagnostics import InputError
from hlocc.options import Options
from hlocc.target import DEFAULT_ARCH, TARGETS, find_target
from hlocc.tools.files import STANDARD_STREAM, check_writable
from hlocc.tools.formats import module_in_dump

Command = Callable[..., None]

OTHER_FORMATS = (".safetensors", ".gz")  # Names that promise what no command writes.
BYTE_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "kB": 10**3, "MB": 10**6, "GB": 10**9}


def will_read(path: str | Path) -> None:
    _claim(str(path), writes=False)


def will_write(path: str | Path) -> None:
    check_writable(path)
    if suffix := next(filter(str(path).endswith, OTHER_FORMATS), None):
        raise InputError(f"cannot write {path}: hlocc does not write {suffix} files")
    _claim(str(path), writes=True)


def _claim(path: str, *, writes: bool) -> None:
    """Only reading a file can be done twice."""
    claims: dict[str, bool] = click.get_current_context().meta.setdefault(__name__, {})
    if path == STANDARD_STREAM:
        stream = f"standard {'output' if writes else 'input'}"
        if stream in claims:
            raise InputError(f"'-' is given twice, and {stream} can serve only one file")
        claims[stream] = writes
    elif os.path.isfile(path) or not os.path.exists(path):  # Not /dev/null, say.
        file = os.path.realpath(path)
        if file in claims and (writes or claims[file]):
            clash = "two outputs" if writes and claims[file] else "both an input and an output"
            raise InputError(f"{path} is named as {clash}: give the output a name of its own")
        claims[file] = writes


class _File(click.Path):
    """A mistake among the names is refused before any work is done, and before any file is lost."""

    def __init__(self, *, writes: bool = False, named: bool = False) -> None:
        super().__init__()
        self._writes, self._named = writes, named

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if ctx and not ctx.resilient_parsing:  # Not while the shell completes a word.
            if isinstance(param, click.Argument) and param.name in ("file", "files") and os.path.isdir(value):
                value = module_in_dump(value)
            path = for_rank(name_and_file(value)[1] if self._named else value, 0)
            if not path:
                self.fail("the name of the file is empty", param, ctx)
            (will_write if self._writes else will_read)(path)
        return value


INPUT, NAMED_INPUT, OUTPUT = _File(), _File(named=True), _File(writes=True)
FOLDER = click.Path(path_type=Path)

_arrays_flag = functools.partial(
    click.option, "-i", "--input", "inputs", type=NAMED_INPUT, multiple=True, metavar="ARRAYS"
)
inputs_flag = _arrays_flag(help="An .npy, .npz or .safetensors file, or NAME=FILE for one parameter. May be repeated.")
sizes_flag = _arrays_flag(help="For a module with symbolic sizes: arrays, as for run, that have the sizes wanted.")
seed_flag = click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of made-up inputs and `rng`.")
infeed_flag = click.option("--infeed", type=INPUT, metavar="ARRAYS", help="The arrays that infeeds take, in order.")
sanitize_flag = click.option(
    "--sanitize", is_flag=True, help="Simulate, looking for races and reads of unwritten memory."
)
profile_flag = click.option("--profile", is_flag=True, help="Show each kernel's counters (simulator) or time (GPU).")
device_flag = click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "sim"]),
    default="auto",
    metavar="NAME",
    help="cuda, sim or auto: the GPU, else the simulator. [default: auto]",
)


def _pass_names(ctx: click.Context, param: click.Parameter, lists: tuple[str, ...]) -> tuple[str, ...] | None:
    """None if the flag is absent: `--passes ''` asks for no pass at all."""
    return tuple(name.strip() for name in ",".join(lists).split(",") if name.strip()) if lists else None


def _byte_count(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    parts = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([A-Za-z]*)", text)
    if not parts or parts[2] not in BYTE_UNITS or (size := int(float(parts[1]) * BYTE_UNITS[parts[2]])) < 1:
        raise click.BadParameter(f"'{text}' is not a size such as 512MiB, 1.5GiB or 40GB")
    return size


def _complete_arch(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    return [arch for arch in TARGETS if arch.startswith(start)]


_COMPILE_FLAGS = {
    "arch": click.option(
        "--arch",
        metavar="ARCH",
        shell_complete=_complete_arch,
        help=f"{', '.join(TARGETS)}. [default: the GPU present, else {DEFAULT_ARCH}]",
    ),
    "passes": click.option(
        "--passes", metavar="A,B", multiple=True, callback=_pass_names, help="Run these, not the optimising pipeline."
    ),
    "disable_pass": click.option(
        "--disable-pass", metavar="A", multiple=True, callback=_pass_names, help="Leave a pass out. May be repeated."
    ),
    "no_tf32": click.option("--no-tf32", is_flag=True, help="Keep f32 dots and convolutions in full f32."),
    "no_libraries": click.option("--no-libraries", is_flag=True, help="Generate every kernel; call no vendor library."),
    "cublas": click.option("--cublas", is_flag=True, help="Hand every dot that suits it to cuBLASLt."),
    "fast_math": click.option("--fast-math", is_flag=True, help="Allow rewrites that change rounding, NaN or -0."),
    "deterministic": click.option("--deterministic", is_flag=True, help="Give the same bits on every run."),
    "no_cache": click.option(
        "--no-cache", is_flag=True, help="Neither read nor write compiled programs and kernels on disk."
    ),
    "tuning": click.option("--tuning", type=INPUT, metavar="FILE", help="Follow this tuning record."),
    "memory_limit": click.option(
        "--memory-limit",
        metavar="SIZE",
        callback=_byte_count,
        help="Run kernels again to fit, say, 40GiB. [default: the GPU present]",
    ),
}


def compile_flags(command: Command) -> Command:
    """The flags of whatever compiles. The command receives them as `options: Options`.

    If it has `-i`, a module that it reads takes its symbolic sizes from those arrays.
    """

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        from hlocc.tools.sources import symbolic_sizes_from

        options = _options(**{name: arguments.pop(name) for name in _COMPILE_FLAGS})
        with symbolic_sizes_from(functools.partial(_sizes, arguments.get("inputs", ()))):
            command(options=options, **arguments)

    decorated: Command = with_options
    for flag in reversed(_COMPILE_FLAGS.values()):
        decorated = flag(decorated)
    return decorated


def _sizes(sources: Sequence[str], parameters: Sequence[str]) -> list[tuple[int, ...]] | None:
    from hlocc.cli.request import input_sizes

    return input_sizes(sources, parameters) if sources else None


def warn_of_compile_flags(arch: str) -> None:
    """For when the command is given a compiled program."""
    source = click.get_current_context().get_parameter_source
    if given := [name for name in (*_COMPILE_FLAGS, "autotune") if source(name) is ParameterSource.COMMANDLINE]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        warn(f"ignoring {flags}: the program is already compiled, for {arch}")


def _options(
    arch: str | None,
    passes: tuple[str, ...] | None,
    disable_pass: tuple[str, ...] | None,
    no_tf32: bool,
    no_libraries: bool,
    cublas: bool,
    fast_math: bool,
    deterministic: bool,
    no_cache: bool,
    tuning: str | None,
    memory_limit: int | None,
) -> Options:
    from hlocc.compiler import check_pass_names
    from hlocc.devices import default_arch, default_memory_limit, tuned_choices

    if cublas and no_libraries:
        raise InputError("--cublas and --no-libraries exclude each other")
    if tuning and click.get_current_context().params.get("autotune") and not os.path.exists(tuning):
        tuning = None  # It is about to be made.
    target = find_target(default_arch() if arch is None else arch)
    options = Options(
        target=target,
        passes=passes,
        disabled_passes=disable_pass or (),
        tf32=not no_tf32,
        libraries=not no_libraries,
        cublas=cublas,
        fast_math=fast_math,
        deterministic=deterministic,
        memory_limit=memory_limit or default_memory_limit(target.arch),
        cache=not no_cache,
        tuned=tuned_choices(tuning, target.arch) if tuning else (),
    )
    check_pass_names(options)  # Before any input is read.
    return options
