"""The project's tests, a file to a case, with the GPU in the simulator's place."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from scripts.gpu_kit.absence import need_packages
from scripts.gpu_kit.cases import ROOT, Case, Figures, NotRun, Setting
from scripts.gpu_kit.workers import last_line, run_python

# They are quick in the simulator, and need what a machine is likeliest to lack.
FIRST = ("samples/test_samples", "api/test_libraries", "legalise/test_against_xla", "explain/test_command")
MOST_KERNELS = ("kernels/", "scalar/")
TEST_SECONDS = 150
NO_TESTS_STATUS = 5


def cases(setting: Setting) -> list[Case]:
    need_packages("pytest", "xdist", "hypothesis")
    from tests.support import SIMULATOR_ONLY_FOLDERS

    paths = [path.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")]
    names = [path.with_suffix("").as_posix() for path in paths if path.parts[0] not in SIMULATOR_ONLY_FOLDERS]
    names.sort(key=lambda name: (name not in FIRST, not name.startswith(MOST_KERNELS), name))
    return [Case(name, partial(run_file, name, setting.scratch)) for name in names]


def run_file(name: str, scratch: Path) -> Iterator[Figures]:
    need_packages("pytest", "xdist", "hypothesis")
    # xdist replaces its one worker when a kernel has faulted or hung, and goes on with the next test.
    flags = ["-n", 1, "--max-worker-restart", 1000]
    flags += ["-o", f"faulthandler_timeout={TEST_SECONDS}", "-o", "faulthandler_exit_on_timeout=true"]
    flags += ["-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider", "--basetemp", tempfile.mkdtemp(dir=scratch)]
    printed = run_python("-m", "pytest", "--on-gpu", *flags, f"tests/{name}.py", statuses=(0, NO_TESTS_STATUS))
    yield {"summary": last_line(printed)}
    if "passed" not in last_line(printed):
        raise NotRun("every test skipped, or is for the simulator only")
