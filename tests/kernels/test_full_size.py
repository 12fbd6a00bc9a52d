"""What ptxas makes of the full-size workloads."""

import re

import pytest

from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.target import TARGETS
from hlocc.tools.ptxas import assemble, disassemble
from tests.support import SHARED, graph_of, needs_ptxas, needs_shared

WIDE_LOAD = r"LDG\.\S*128"
MATMUL = {"sm_80": [r"LDGSTS\.\S*128", "HMMA"], "sm_90a": ["UTMALDG", "HGMMA"]}
EXPECTED = {
    "bias_gelu": [WIDE_LOAD],
    "softmax": [WIDE_LOAD, "SHFL"],
    "layernorm_fwd": [WIDE_LOAD, "SHFL"],
    "transpose_021": [WIDE_LOAD, "STS", "LDS"],
}


@needs_shared
@needs_ptxas
@pytest.mark.parametrize("arch", MATMUL)
@pytest.mark.parametrize("name", [*EXPECTED, "matmul_bf16", "matmul_tf32_nt"])
def test_it_is_one_launch_with_wide_loads_and_no_spills(name, arch):
    module = graph_of((SHARED / "workloads" / "full" / f"{name}.hlo").read_text())
    compilation = Compilation(module, Options(target=TARGETS[arch]))
    assembly = assemble(compilation.emit("program"))
    (resources,) = assembly.kernels.values()
    assert (compilation.stats["launches"], resources.spill_bytes, resources.stack_bytes) == (1, 0, 0)
    sass = disassemble(assembly.cubin)
    assert [pattern for pattern in EXPECTED.get(name, MATMUL[arch]) if not re.search(pattern, sass)] == []
    assert all("128" in load for load in re.findall(r"\bLDG\.\S*", sass))


@needs_shared
@needs_ptxas
@pytest.mark.parametrize("name", sorted(path.stem for path in (SHARED / "workloads" / "full").glob("*.hlo")))
def test_no_workload_uses_local_memory(name):
    module = graph_of((SHARED / "workloads" / "full" / f"{name}.hlo").read_text())
    assembly = assemble(Compilation(module, Options(libraries=False)).emit("program"))
    kernels = assembly.kernels
    assert not assembly.warnings
    assert kernels
    assert {kernel: used for kernel, used in kernels.items() if used.spill_bytes or used.stack_bytes} == {}


@pytest.mark.parametrize(("length", "is_alone"), [(1000, True), (100_000_000, False)])
def test_ptxas_is_told_when_a_block_has_its_multiprocessor_to_itself(length, is_alone):
    module = graph_of(f"ENTRY e {{ x = f32[{length}] parameter(0) ROOT y = f32[{length}] exponential(x) }}")
    text = Compilation(module, Options()).emit("program")
    assert (".minnctapersm 1" in text, ".reqntid" in text) == (is_alone, is_alone)
