"""`make gpu-check`: run the tests' kernels and the shared cases on the GPU, time the workloads, and leave a report.

Every step is a process of its own, so that a kernel that faults or hangs costs that step alone.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from hlocc.diagnostics import DeviceError
from hlocc.runtime.cuda.gpus import Gpu, find_gpu
from hlocc.support.frozen import frozen

ROOT = Path(__file__).parent.parent
# Each folder of cases, and the fraction of them that must pass.
SUITES = {
    "workloads/small": 1.0,
    "ptx-calibration": 1.0,
    "pitfalls": 1.0,
    "forms": 1.0,
    "conformance/stablehlo": 0.995,
    "conformance/xla": 0.995,
}
STEP_SECONDS = 120  # To compile a workload, and again to time it.
TIMING_SHARE = 0.4  # Of the time allowed. What the checks leave over goes to timing too.


@frozen
class Outcome:
    name: str
    passed: bool
    seconds: float
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]


def python(name: str, arguments: list[Any], deadline: float) -> Outcome:
    """Runs Python on the checkout, which need not be installed. At the deadline it is stopped, with its children."""
    started = time.monotonic()
    if started >= deadline:
        return Outcome(name, False, 0, "not run: no time was left")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-u", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=deadline - started)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nstopped: out of time"
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return Outcome(name, process.returncode == 0, time.monotonic() - started, output)


def check_all(gpu: Gpu, tests: list[str], shared: Path, jobs: int, deadline: float) -> list[Outcome]:
    commands: dict[str, list[Any]] = {"tests": ["-m", "pytest", "-q", "--on-gpu", "-n", jobs, *tests]}
    commands["collectives"] = ["-m", "scripts.check_collectives"]
    for suite, need in SUITES.items():
        if (shared / suite).is_dir():
            flags = ["--device", "cuda", "--arch", gpu.arch, "--jobs", jobs, "--need", need, "--timeout", 60]
            commands[suite] = [shared / "score.py", shared / suite, *flags]
    outcomes = []
    for done, (name, arguments) in enumerate(commands.items()):
        # No step may take more than half of what is left, but the last.
        share = (deadline - time.monotonic()) / min(2, len(commands) - done)
        outcomes.append(python(name, arguments, time.monotonic() + share))
        print(f"{name}: {outcomes[-1].last_line}", flush=True)
    return outcomes


def time_all(gpu: Gpu, workloads: Path, jobs: int, deadline: float) -> list[Outcome]:
    """Workloads are compiled side by side, into the cache, but each is timed with the GPU to itself."""
    if not workloads.is_dir():
        return []
    manifest, tolerances = (json.loads((workloads / f"{name}.json").read_text()) for name in ("manifest", "tolerances"))

    def hlocc(name: str, command: str, flags: list[Any], seconds: float) -> Outcome:
        arguments = ["-m", "hlocc", command, workloads / "full" / f"{name}.hlo", "--arch", gpu.arch, *flags]
        return python(name, arguments, min(deadline, time.monotonic() + seconds))

    with ThreadPoolExecutor(jobs) as threads:
        compiled = list(threads.map(lambda name: hlocc(name, "compile", ["-o", os.devnull], STEP_SECONDS), manifest))
    outcomes = []
    for outcome in compiled:
        if outcome.passed:
            draws = [f"--draw={distribution}" for distribution in manifest[outcome.name]["full_inputs"]]
            flags = [*draws, "--rtol", max(tolerances[outcome.name]), "--json"]
            outcome = hlocc(outcome.name, "bench", flags, STEP_SECONDS)
        outcomes.append(outcome)
        print(f"{outcome.name}: {'timed' if outcome.passed else outcome.last_line}", flush=True)
    return outcomes


def figures_of(timing: Outcome) -> Any:
    """The JSON of `hlocc bench`, from among its messages. A comparison that fails leaves it too."""
    found = re.search(r"^\{$.*?^\}$", timing.output, re.MULTILINE | re.DOTALL)
    return json.loads(found[0])["files"][0] if found else None


def row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def format_report(gpu: Gpu, checks: list[Outcome], timings: list[Outcome], figures: dict[str, Any]) -> str:
    lines = [f"# hlocc on {gpu}", "", row("Check", "Result", "Seconds", "Summary"), row(*["---"] * 4)]
    for check in checks:
        lines.append(row(check.name, "passed" if check.passed else "FAILED", f"{check.seconds:.0f}", check.last_line))
    if absent := [suite for suite in SUITES if suite not in {check.name for check in checks}]:
        lines += ["", f"Not run, since the shared data lacks them: {', '.join(absent)}."]
    if timings:
        lines += ["", "Medians from `hlocc bench`, on a cold cache.", ""]
        lines += [row("Workload", "hlocc (us)", "XLA (us)", "Speedup", "Problem"), row(*["---"] * 5)]
    for timing in timings:
        times, problem = ["", "", ""], ""
        if found := figures.get(timing.name):
            times[0] = f"{found['median_us']:.1f}"
            if xla := found["xla"]:
                times[1:] = f"{xla['median_us']:.1f}", f"{xla['speedup']:.2f}"
            problem = "FAILED: a result has NaN" if found["has_nan"] else found["xla_problem"] or ""
        lines.append(row(timing.name, *times, problem if timing.passed else f"FAILED: {timing.last_line}"))
    if speedups := [found["xla"]["speedup"] for found in figures.values() if found["xla"]]:
        lines.append(row(f"Geometric mean of {len(speedups)}", "", "", f"{geometric_mean(speedups):.2f}", ""))
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the folder with score.py")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check", help="the folder to write to")
    parser.add_argument("--minutes", type=float, default=9, help="the time allowed for everything")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes at a time")
    parser.add_argument("tests", nargs="*", help="what pytest is to run (default: all that runs kernels)")
    args = parser.parse_args()
    started, seconds = time.monotonic(), 60 * args.minutes
    try:
        gpu = find_gpu()
    except DeviceError as error:
        print(f"gpu-check needs a GPU, and there is none: {error}", file=sys.stderr)
        return 1
    args.report.mkdir(parents=True, exist_ok=True)

    checks = check_all(gpu, args.tests, args.shared.resolve(), args.jobs, started + seconds * (1 - TIMING_SHARE))
    timings = time_all(gpu, args.shared.resolve() / "workloads", args.jobs, started + seconds)
    figures = {timing.name: found for timing in timings if (found := figures_of(timing))}
    outcomes = [*checks, *timings]
    report = format_report(gpu, checks, timings, figures)
    (args.report / "report.md").write_text(report)
    (args.report / "timings.json").write_text(json.dumps({"gpu": str(gpu), "workloads": figures}, indent=2) + "\n")
    (args.report / "log.txt").write_text("".join(f"=== {outcome.name}\n{outcome.output}\n" for outcome in outcomes))
    print(f"\n{report}\nThe report, the timings and the log are in {args.report}.")
    return int(not all(outcome.passed for outcome in outcomes) or any(found["has_nan"] for found in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
