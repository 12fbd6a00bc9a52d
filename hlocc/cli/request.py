"""What `hlocc run` does around a run, for one device or for each of several: arrays in, arrays out, and a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

import click

from hlocc.cli.paths import for_rank, name_and_file
from hlocc.cli.terminal import report, table, warn
from hlocc.ir.attrs import Array
from hlocc.program.executable import Executable
from hlocc.program.signature import ArraySpec
from hlocc.runtime.executor import check_runnable
from hlocc.runtime.host import Host
from hlocc.support.closures import closed_over
from hlocc.support.frozen import frozen
from hlocc.tools.arrays import Given, assigned, bind, check_holds, read_in_order, read_inputs
from hlocc.tools.compare import Tolerance, differences, format_shape, summary, uses_tensor_cores, uses_tf32
from hlocc.tools.files import check_writable
from hlocc.tools.inputs import seeded_inputs

RESULTS_SHOWN = 20


@dataclass(slots=True)
class Run:
    """One rank's arrays."""

    rank: int
    inputs: list[Array]
    fed: list[Array] | None
    expected: list[Array]
    results: list[Array] = field(default_factory=list)
    outfed: list[Array] = field(default_factory=list)
    profile: str = ""

    def describe(self) -> str:
        rows = [(str(i), format_shape(array), summary(array)) for i, array in enumerate(self.results[:RESULTS_SHOWN])]
        text = table(("result", "type", "values"), rows, text_columns=3) if rows else "no results"
        if rest := len(self.results) - len(rows):
            text += f"\n... and {rest:,} more"
        return f"{text}\n\n{self.profile}" if self.profile else text


@frozen
class Request:
    """The flags that each rank needs, under their own names."""

    input: tuple[str, ...]
    seed: int
    output: str | None
    expect: str | None
    rtol: float | None
    atol: float | None
    device: str
    sanitize: bool
    profile: bool
    infeed: str | None
    outfeed: str | None

    def flags(self) -> Iterator[str]:
        for name, value in asdict(self).items():
            if value is True:
                yield f"--{name}"
            elif isinstance(value, tuple):
                yield from (f"--{name}={item}" for item in value)
            elif value is not None and value is not False:
                yield f"--{name}={value}"

    def read(self, parameters: Sequence[ArraySpec], rank: int = 0, *, among_several: bool = False) -> Run:
        for path in filter(None, (self.output, self.outfeed)):
            check_writable(for_rank(path, rank))
        inputs = input_arrays(self.input, parameters, self.seed, rank, among_several=among_several)
        fed = read_in_order(for_rank(self.infeed, rank)) if self.infeed else None
        return Run(rank, inputs, fed, read_in_order(for_rank(self.expect, rank)) if self.expect else [])

    def host(self, run: Run, executable: Executable) -> Host:
        """It refuses a run that could not finish, or whose results could not be saved."""
        host = Host.of(self.seed, run.fed, run.outfed.extend, None)
        check_runnable(executable, host)
        if self.output:
            check_holds(self.output, len(executable.results))
        return host

    def outputs(self, run: Run) -> list[tuple[str, list[Array]]]:
        """Each file to write, with its arrays."""
        wanted = (self.output, run.results), (self.outfeed, run.outfed)
        return [(for_rank(path, run.rank), arrays) for path, arrays in wanted if path]

    def problems(self, run: Run, executable: Executable | None) -> list[str]:
        """How the results differ from those expected. The reference has no executable."""
        if not self.expect:
            return []
        tensor_cores = executable is not None and uses_tensor_cores(executable)
        problems = differences(run.results, run.expected, Tolerance(self.rtol, self.atol, tensor_cores))
        if executable and uses_tf32(executable) and any("values differ" in problem for problem in problems):
            problems.append(
                "the program rounds the operands of f32 products to TF32; compile it with --no-tf32 for full f32"
            )
        return problems


def input_arrays(
    sources: Sequence[str], parameters: Sequence[ArraySpec], seed: int, rank: int = 0, *, among_several: bool = False
) -> list[Array]:
    """Those of `-i`, or else made up."""
    if sources:
        return bind(_given(sources, rank), parameters)
    if rank == 0 and (cause := closed_over([spec.name for spec in parameters])):
        warn(cause)
    if parameters and rank == 0:
        report(f"no -i given, so the inputs are random (seed {seed}{' plus the rank' if among_several else ''})")
    return seeded_inputs(parameters, seed + rank)


def input_sizes(sources: Sequence[str], parameters: Sequence[str]) -> list[tuple[int, ...]]:
    """The arrays are kept for the run, since a stream can be read only once."""
    given = click.get_current_context().meta[__name__] = _given(sources, 0)
    return [array.shape for array in assigned(given, parameters)]


def _given(sources: Sequence[str], rank: int) -> list[Given]:
    kept: list[Given] | None = click.get_current_context().meta.pop(__name__, None)
    files = (name_and_file(for_rank(source, rank)) for source in sources)
    return kept or [given for name, path in files for given in read_inputs(path, name)]
