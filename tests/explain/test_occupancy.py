import itertools
import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from hlocc.hardware.occupancy import RESIDENT, Occupancy, occupancy
from hlocc.target import TARGETS
from hlocc.tools import ptxas
from tests.explain.support import TWO_LAYERS, explain
from tests.support import needs_ptxas

LARGE_GRID = 1 << 20
CALCULATOR = r"""
#include <cstdio>
#include "cuda_occupancy.h"
int main() {
  int capability, warps, most_shared, threads, registers, shared;
  while (scanf("%d %d %d %d %d %d", &capability, &warps, &most_shared, &threads, &registers, &shared) == 6) {
    cudaOccDeviceProp gpu;
    gpu.computeMajor = capability / 10, gpu.computeMinor = capability % 10, gpu.numSms = 1, gpu.warpSize = 32;
    gpu.maxThreadsPerBlock = 1024, gpu.maxThreadsPerMultiprocessor = 32 * warps;
    gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
    gpu.sharedMemPerBlock = 48 << 10, gpu.sharedMemPerBlockOptin = most_shared;
    gpu.reservedSharedMemPerBlock = 1024, gpu.sharedMemPerMultiprocessor = most_shared + 1024;
    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = most_shared;
    cudaOccDeviceState state;
    cudaOccResult result;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, shared)) return 1;
    printf("%d\n", result.activeBlocksPerMultiprocessor);
  }
}
"""


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ((LARGE_GRID, 256, 32, 0), Occupancy(8, 1.0, "threads")),
        ((LARGE_GRID, 256, 33, 0), Occupancy(6, 0.75, "registers")),
        ((LARGE_GRID, 32, 32, 0), Occupancy(32, 0.5, "blocks")),
        ((LARGE_GRID, 256, 32, 114 << 10), Occupancy(1, 0.125, "shared memory")),
        ((133, 256, 32, 0), Occupancy(2, 0.25, "grid")),
    ],
)
def test_each_limit_is_named(kernel, expected):
    assert occupancy(*kernel, TARGETS["sm_90a"]) == expected


def test_it_agrees_with_cudas_calculator(tmp_path):
    wheels = find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else ()
    headers = [header for folder in folders for header in Path(folder).glob("*/*/cuda_occupancy.h")]
    if not headers or not shutil.which("c++"):
        pytest.skip("it needs cuda_occupancy.h (the extra 'dev') and a C++ compiler")
    (tmp_path / "main.cc").write_text(CALCULATOR)
    subprocess.run(["c++", f"-I{headers[0].parent}", "main.cc"], cwd=tmp_path, check=True)
    kernels = list(itertools.product([32, 96, 256, 384, 1024], [16, 33, 72, 168, 255], [0, 7000, 32768, 100_000]))
    cases = list(itertools.product(TARGETS.values(), kernels))
    rows = [(x.capability, RESIDENT[x.capability][0], x.shared_bytes, *kernel) for x, kernel in cases]
    lines = "\n".join(" ".join(map(str, row)) for row in rows)
    printed = subprocess.run([tmp_path / "a.out"], input=lines, capture_output=True, text=True, check=True).stdout
    assert [occupancy(LARGE_GRID, *kernel, x).blocks for x, kernel in cases] == list(map(int, printed.split()))


@needs_ptxas
def test_the_report_has_registers_spills_and_occupancy(monkeypatch):
    assemble = ptxas.assemble

    def spilling(ptx):
        assembly = assemble(ptx)
        assembly.kernels.update(dict.fromkeys(assembly.kernels, ptxas.Resources(200, 48, 24)))
        return assembly

    monkeypatch.setattr(ptxas, "assemble", spilling)
    (kernel,) = json.loads(explain("-", "--json", stdin=TWO_LAYERS).stdout)["launches"][0]["kernels"]
    assert (kernel["resident_blocks"], kernel["occupancy_limit"]) == (1, "grid")
    assert kernel["occupancy"] == kernel["threads"] / 2048
    text = explain("-", stdin=TWO_LAYERS).stdout
    assert "200+spill" in text and f"occupancy {kernel['occupancy']:.0%}, limited by grid; 48 B spilled" in text
