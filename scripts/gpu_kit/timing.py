"""A timed case: hlocc's program and a rival's are compiled ahead, into files, and then timed on the same inputs."""

import json
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import hlocc
from hlocc.compiler import Compilation
from hlocc.devices import default_arch, needed_gpu
from hlocc.diagnostics import DeviceError, Source
from hlocc.ir.attrs import Array
from hlocc.lowering.launches import kernel_fusions, launching
from hlocc.options import Options
from hlocc.program.file import parse_program
from hlocc.program.signature import checked_arrays
from hlocc.support.frozen import frozen
from hlocc.target import find_target
from hlocc.tiling import cost, metrics
from hlocc.tiling.plan import plan_alike
from hlocc.tools.arrays import read_in_order
from hlocc.tools.inputs import drawn_inputs
from hlocc.tools.measure import cache_flusher, deviation, time_launches, time_program
from hlocc.tools.xla import Xla
from scripts.gpu_kit.absence import absence_behind, need_packages
from scripts.gpu_kit.cases import Case, Failed, Figures, NotRun, Setting

RUNS = 25
PROFILED_RUNS = 3  # A profile costs far more than the run that it watches.

Hlo = Callable[[], str]  # Called in a worker, since it may take JAX to make the text.
# A distribution for each parameter, a file of arrays, or a function that makes them.
Inputs = Sequence[str] | Path | Callable[[], list[Array]]
Results = list[Array]


@frozen
class Rival:
    name: str
    compile: Callable[[Path], None] | None  # Ahead, into that file.
    # From that file, the inputs and the number of runs. It gives its results, and figures that include "rival_us".
    time: Callable[[Path, Sequence[Array], int], tuple[Results, Figures]]


def timed_case(
    setting: Setting, name: str, hlo: Hlo, inputs: Inputs, tolerance: float | None, rival: Rival, **options: Any
) -> Case:
    """`options` are fields of `Options`. With no tolerance, the values are left for another step to judge."""
    ours, theirs = setting.scratch / f"{name}.ptx", setting.scratch / f"{name}.rival"
    work = partial(_time_both, ours, theirs, rival, inputs, tolerance, 1 if setting.rehearsal else RUNS)
    rival_ahead = [partial(rival.compile, theirs)] if rival.compile else []
    return Case(name, work, (*rival_ahead, partial(_compile_with_hlocc, hlo, options, ours)))


def xla_rival(setting: Setting, name: str, compile: Callable[[Xla], bytes]) -> Rival:
    platform = "cpu" if setting.rehearsal else "cuda"
    return Rival(name, partial(_compile_with_xla, platform, compile), partial(_time_xla, platform))


def library_rival(name: str, hlo: Hlo, **options: Any) -> Rival:
    return Rival(name, partial(_compile_with_hlocc, hlo, options), _time_library)


def own_rival(name: str, hlo: Hlo, **options: Any) -> Rival:
    """hlocc itself, under other options."""
    return Rival(name, partial(_compile_with_hlocc, hlo, options), _time_own)


def launch_terms(compilation: Compilation) -> list[Figures]:
    """What the compiler expects of each launch. Only its own kernels have an estimate."""
    options, kernels, launches = compilation.options, set(kernel_fusions(compilation.schedule)), []
    for node, runs in launching(compilation.schedule.module.entry):
        launch = {"name": compilation.schedule.names[node], "runs": runs, "shape": str(node.shape)}
        launch |= {"bytes": metrics.traffic_bytes(node), "flops": metrics.flops(node)}
        if node in kernels:
            plan = plan_alike(node, options)
            estimate = cost.estimate(plan.region, plan.schedule, options.target)
            launch["kind"] = "+".join(dict.fromkeys(part.title for part in plan.schedule.parts))
            launch["estimate"] = asdict(estimate) | {"bound": estimate.bound, "launch_us": cost.LAUNCH_US}
        launches.append(launch)
    return launches


def _compile_with_hlocc(hlo: Hlo, options: dict[str, Any], path: Path) -> None:
    compilation = Compilation(Source(path.name, hlo()), Options(find_target(default_arch()), **options))
    _write(path.with_name(f"{path.name}.json"), json.dumps(launch_terms(compilation)).encode())
    _write(path, compilation.emit("program").encode())
    with hlocc.load(path.read_text()).open("cuda"):  # The driver assembles the PTX, and keeps that in its cache.
        pass


def _compile_with_xla(platform: str, compile: Callable[[Xla], bytes], path: Path) -> None:
    _write(path, compile(open_xla(platform)))


def compile_file(path: Path, xla: Xla) -> bytes:
    return xla.compile(path.read_text())


def open_xla(platform: str) -> Xla:
    try:
        return Xla(platform)
    except DeviceError as error:
        raise NotRun(str(error)) from None


def _write(path: Path, content: bytes) -> None:
    """A worker may be killed at any moment, and what is there must be whole."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path)


def _read(path: Path, compiler: str) -> bytes:
    if not path.exists():
        raise Failed(f"{compiler} did not compile it: see the work ahead in the log")
    return path.read_bytes()


def _time_both(
    ours: Path, theirs: Path, rival: Rival, inputs: Inputs, tolerance: float | None, runs: int
) -> Iterator[Figures]:
    gpu, executable = needed_gpu("timing"), parse_program(_read(ours, "hlocc").decode())
    specs = [parameter.spec for parameter in executable.parameters]
    if isinstance(inputs, Path):
        arrays = checked_arrays(read_in_order(inputs), specs)
    else:
        arrays = inputs() if callable(inputs) else drawn_inputs(specs, inputs, 0)
    timing = time_program(executable, arrays, gpu, runs)
    yield {"us": timing.median_us, "min_us": min(timing.times_us), "max_us": max(timing.times_us)}

    times = time_launches(executable, arrays, gpu, min(runs, PROFILED_RUNS))
    launches: list[Any] = json.loads(ours.with_name(f"{ours.name}.json").read_text())
    yield {
        "launches": [each | {"us": times[each["name"]] / each["runs"]} for each in launches if each["name"] in times]
    }

    try:
        results, figures = rival.time(theirs, arrays, runs)
    except Exception as error:
        if not (absence := absence_behind(error)):
            raise
        yield {"note": f"not beside {rival.name}: {absence}"}
    else:
        yield {"rival": rival.name} | figures
        if tolerance is not None:
            _compare(timing.results, results, tolerance, rival.name)
    if tolerance is not None and any((result != result).any() for result in timing.results):
        raise Failed("a result has NaN")


def _compare(results: Results, expected: Results, tolerance: float, rival: str) -> None:
    apart = [deviation([got], [want]) for got, want in zip(results, expected, strict=True)]
    print(f"The results differ from those of {rival} by", *(f"{each:.1e}" for each in apart))
    if (most := max(apart)) > tolerance:
        raise Failed(f"result {apart.index(most)} differs from that of {rival} by {most:.2g}, over {tolerance:.2g}")


def _time_xla(platform: str, path: Path, arrays: Sequence[Array], runs: int) -> tuple[Results, Figures]:
    xla = open_xla(platform)
    program = xla.load(_read(path, "XLA"), arrays)
    results = program.results()
    with cache_flusher(needed_gpu("timing")) as flush:
        figures: Figures = {"rival_clock_us": statistics.median(program.clocked_us(runs, flush))}
        try:
            figures["rival_us"] = statistics.median(program.profiled_us(min(runs, PROFILED_RUNS), flush))
        except DeviceError as error:  # Some containers allow no profiler.
            figures["note"] = f"{figures['rival_clock_us']:,.1f} us by the host's clock; {error}"
    return results, figures


def _time_library(path: Path, arrays: Sequence[Array], runs: int) -> tuple[Results, Figures]:
    need_packages("nvmath")
    return _time_own(path, arrays, runs)


def _time_own(path: Path, arrays: Sequence[Array], runs: int) -> tuple[Results, Figures]:
    executable = parse_program(_read(path, "hlocc, with the rival's options,").decode())
    timing = time_program(executable, arrays, needed_gpu("timing"), runs)
    return timing.results, {"rival_us": timing.median_us}
