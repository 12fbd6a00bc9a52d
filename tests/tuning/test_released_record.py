"""A record from the first release still picks its tiles, also where the cost model would now split otherwise."""

from pathlib import Path

import pytest

from hlocc.compiler import Compilation
from hlocc.lowering.launches import kernel_fusions
from hlocc.options import Options
from hlocc.program.tuning import choices, read_record
from hlocc.target import TARGETS
from hlocc.tiling.plan import plan_fusion
from hlocc.tiling.tuning import fusion_key, products_of
from tests.support import graph_of

HERE = Path(__file__).parent


def picked(options):
    fusions = kernel_fusions(Compilation(graph_of((HERE / "products.hlo").read_text()), options).schedule)
    return {
        fusion_key(x, options): str(tiling.tiles) for x in fusions for tiling in products_of(plan_fusion(x, options)[1])
    }


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_each_entry_picks_its_tiles(arch):
    entries = read_record(HERE / "format_1.json")
    wanted = {entry.fusion: entry.choice for entry in entries if entry.arch == arch}
    assert picked(Options(TARGETS[arch], tuned=choices(entries, arch, None))) == wanted
    assert picked(Options(TARGETS[arch])).keys() != wanted.keys()
