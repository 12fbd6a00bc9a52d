from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Module
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_module
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes import dce
from hlocc.passes.manager import run_passes
from tests.passes.harness import assert_same_meaning


def test_state_that_is_dead_through_a_chain_of_loops_goes_in_one_round(monkeypatch):
    def step(i, x, y):
        return [build.elementwise(Op.SIN, x), build.elementwise(Op.COS, y)]

    def chain(x, y):
        for _ in range(10):
            x, y = build.for_loop("turn", 2, [x, y], step)
        return x

    rounds, apply_rules = [], dce.apply_rules
    monkeypatch.setattr(dce, "apply_rules", lambda *arguments: rounds.append(1) or apply_rules(*arguments))
    before = Module("chain", build.computation("main", [Shape(DType.F32, (4,))] * 2, chain))
    after = run_passes(before, [dce.DCE], Options(), verify_each=True)
    assert len(rounds) == 1 and "cosine(" not in format_module(after)
    assert_same_meaning(before, after)
