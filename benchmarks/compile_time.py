"""What compiling costs, for docs/internals/compile-time.md. No GPU is involved.

    python -m benchmarks.compile_time [--xla-python PYTHON] [SECTION...]

Times are CPU seconds, with those of child processes. The exit status is 1 if an aim is missed.
"""

import argparse
import compileall
import gzip
import math
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import hlocc
from benchmarks import growing
from hlocc.tools.ptxas import find_tool

ROOT = Path(__file__).parents[1]
WORKLOADS = ("gpt2_forward", "train_step", "llama_decode", "resnet18")
LARGEST = "hlo_llama31_8b_bf16_1x8"
# The smaller of two counts.
GROWING = {growing.chain: 2000, growing.fan_out: 500, growing.layers: 100, growing.updates: 200}
MEGABYTE = 10**6
RUNS = 3  # Of whatever has an aim. The median counts.
# The timed part of xla_baseline.py, which would go on to compile twice more for its dumps.
XLA_TIMING = """
import sys, pathlib, xla_baseline as xla
gpu = xla.absent_gpu(pathlib.Path("h100_sxm.txtpb").read_text())
xla.compile_for(gpu, xla.to_stablehlo(xla.WARM_UP))
print(xla.timing_record(pathlib.Path(sys.argv[1]).read_text(), gpu)["compile_cpu_s"])
"""


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    most: float | None = None


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # Of the largest process.


def cost_of(*command: object, **environment: str) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(process.args)} failed:\n{log.read()}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / MEGABYTE)


def typical(measure: Callable[..., Cost], *arguments: object) -> Cost:
    return Cost(*map(median, zip(*(measure(*arguments) for _ in range(RUNS)))))


def compiling_cold(source: Path, scratch: Path) -> Cost:
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    return compiling(source, scratch)


def compiling(source: Path, scratch: Path) -> Cost:
    command = [sys.executable, "-m", "hlocc", "compile", source, "--arch", "sm_90a", "-o", scratch / "out.ptx"]
    return cost_of(*command, HLOCC_CACHE_DIR=str(scratch / "cache"))


def assembling(scratch: Path) -> Cost:
    ptxas = find_tool("ptxas") or sys.exit("ptxas is needed: install hlocc with its extra 'sass'")
    return cost_of(ptxas, "-arch=sm_90a", scratch / "out.ptx", "-o", scratch / "out.cubin")


def xla_seconds(arguments: argparse.Namespace, source: Path) -> float:
    if not arguments.xla_python:
        return math.nan
    command = [os.path.abspath(arguments.xla_python), "-B", "-c", XLA_TIMING, str(source.resolve())]
    return float(subprocess.check_output(command, cwd=arguments.shared / "workloads"))


def workloads(arguments: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    ratios = []
    for name in WORKLOADS:
        source = arguments.shared / "workloads" / "full" / f"{name}.hlo"
        # In turns, so that a machine whose speed drifts favours neither.
        rounds = [
            (compiling_cold(source, scratch).seconds, assembling(scratch).seconds, xla_seconds(arguments, source))
            for _ in range(RUNS)
        ]
        to_ptx, ptxas, xla = map(median, zip(*rounds))
        cold = to_ptx + ptxas
        yield Figure(f"{name}, cold, to PTX", to_ptx, "s")
        yield Figure(f"{name}, cold, through ptxas", cold, "s")
        yield Figure(f"{name}, warm", typical(compiling, source, scratch).seconds, "s", 1.5)
        if arguments.xla_python:
            ratios.append(cold / xla)
            yield Figure(f"{name}, XLA", xla, "s")
            yield Figure(f"{name}, cold against XLA", ratios[-1], "x", 1)
    if ratios:
        yield Figure("geometric mean against XLA", geometric_mean(ratios), "x", 0.5)


def large(arguments: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    for source in sorted((arguments.shared / "conformance" / "large").glob("*.hlo.gz")):
        name = source.name.removesuffix(".hlo.gz")
        cost = typical(compiling_cold, source, scratch) if name == LARGEST else compiling_cold(source, scratch)
        yield Figure(f"{name}, to PTX", cost.seconds, "s", 25 if name == LARGEST else None)
        yield Figure(f"{name}, memory", cost.megabytes, "MB", 1000 if name == LARGEST else None)
        yield Figure(f"{name}, ptxas", assembling(scratch).seconds, "s")
        if name == LARGEST:
            text = gzip.decompress(source.read_bytes()).decode()
            yield Figure(f"{name}, parsing", typical(added_cost, hlocc.parse, text).seconds, "s", 3)


def scaling(arguments: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    for module, count in GROWING.items():
        small, big = (typical(added_cost, to_program, module(size)) for size in (count, 10 * count))
        yield Figure(f"{module.__name__} of {10 * count}", big.seconds, "s")
        yield Figure(f"{module.__name__}, time against a tenth", big.seconds / small.seconds, "x", 12)
        yield Figure(f"{module.__name__}, memory against a tenth", big.megabytes / small.megabytes, "x", 12)
    (source := scratch / "constant.hlo").write_text(growing.constant(10 * MEGABYTE))
    yield Figure("a constant of 10 MB", typical(compiling_cold, source, scratch).seconds, "s", 3)


def to_program(text: str) -> str:
    return str(hlocc.compile(text, arch="sm_90a", cache=False))


def added_cost(work: Callable[[str], object], text: str) -> Cost:
    """In a new process, without what starting up costs, which would flatter a ratio. LLVM's workers do not count."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(_added_cost, (work, text))


def _added_cost(work: Callable[[str], object], text: str) -> Cost:
    work(growing.layers(1))
    before = resource.getrusage(resource.RUSAGE_SELF)
    work(text)
    after = resource.getrusage(resource.RUSAGE_SELF)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Cost(seconds, (after.ru_maxrss - before.ru_maxrss) * 1024 / MEGABYTE)


def install(arguments: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    venv = scratch / "venv"
    cost_of(sys.executable, "-m", "venv", venv)
    empty = megabytes_in(venv)
    cost_of(venv / "bin" / "pip", "install", ROOT)
    yield Figure("the default install", megabytes_in(venv) - empty, "MB", 350)
    yield Figure("hlocc --help", typical(cost_of, venv / "bin" / "hlocc", "--help").seconds, "s", 0.2)


def megabytes_in(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*")) / MEGABYTE


SECTIONS = {section.__name__: section for section in (workloads, large, scaling, install)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the folder of test data")
    parser.add_argument("--xla-python", help="the path of a Python that has JAX for CUDA, to time XLA:GPU too")
    arguments = parser.parse_args()
    chosen = arguments.sections or list(SECTIONS)
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"unknown section '{unknown[0]}'")
    if {"workloads", "large"}.intersection(chosen) and not arguments.shared.is_dir():
        parser.error(f"the sections 'workloads' and 'large' need the test data, and {arguments.shared} is absent")

    compileall.compile_dir(Path(hlocc.__file__).parent, quiet=1)  # As pip does when it installs a wheel.
    misses = 0
    for section in chosen:
        print(f"{section} ({os.cpu_count()} cores, load {os.getloadavg()[0]:.1f})", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            for name, value, unit, most in SECTIONS[section](arguments, Path(scratch)):
                missed = most is not None and value > most
                misses += missed
                aim = "" if most is None else f"at most {most:g}{'  MISSED' * missed}"
                print(f"  {name:64} {value:8.2f} {unit:2}  {aim}".rstrip(), flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
