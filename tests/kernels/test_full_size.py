"""What ptxas makes of the full-size workloads that should be one kernel."""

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
