"""The passes, together and alone, on the shared cases."""

import json
from collections import Counter

import numpy as np
import pytest

from hlocc.ir.ops import Op
from hlocc.ir.queries import trip_count
from hlocc.options import Options
from hlocc.passes.manager import run_passes
from hlocc.passes.merge_dots import MERGE_DOTS
from hlocc.passes.pipeline import OPTIMISING, PREPARING
from hlocc.reference.evaluator import evaluate
from hlocc.syntax.parser import parse_module
from tests.passes.harness import assert_matches
from tests.support import SHARED, needs_shared

pytestmark = needs_shared
BEFORE_FUSION = (*PREPARING, *OPTIMISING[: OPTIMISING.index(MERGE_DOTS) + 1])


def optimised(module):
    return run_passes(module, BEFORE_FUSION, Options(), verify_each=True)


def module_and_inputs(stem):
    with np.load(SHARED / f"{stem}.in.npz") as stored:
        return parse_module((SHARED / f"{stem}.hlo").read_text()), [stored[f"arr_{n}"] for n in range(len(stored))]


def check_against_reference(stem, tolerance):
    module, inputs = module_and_inputs(stem)
    for got, want in zip(evaluate(optimised(module), inputs), evaluate(module, inputs), strict=True):
        assert_matches(got, want, tolerance)


def test_pitfalls_are_unchanged_exactly():
    index = json.loads((SHARED / "pitfalls/index.json").read_text())
    names = [name for name, case in index.items() if not case.get("needs_fusion")]
    assert names
    for name in names:
        check_against_reference(f"pitfalls/{name}", 0)


@pytest.mark.parametrize(("name", "tolerance"), [("dropout", 0), ("llama_decode", 1e-2), ("lstm", 1e-5)])
def test_workloads_keep_their_meaning(name, tolerance):
    check_against_reference(f"workloads/small/{name}", tolerance)


@pytest.mark.parametrize("name", ["sort", "top_k", "cumsum", "embedding", "fft_filter", "attention"])
def test_each_optimising_pass_runs_alone(name):
    module, inputs = module_and_inputs(f"workloads/small/{name}")
    wanted = evaluate(module, inputs)
    for pass_ in dict.fromkeys(OPTIMISING):
        if (after := run_passes(module, [pass_], Options(), verify_each=True)) is not module:
            for got, want in zip(evaluate(after, inputs), wanted, strict=True):
                assert_matches(got, want, 1e-2 if name == "attention" else 1e-5)


def full_workload(name):
    return optimised(parse_module((SHARED / f"workloads/full/{name}.hlo").read_text()))


def test_softmax_keeps_only_its_mathematics():
    ops = Counter(str(node.op) for node in full_workload("softmax").entry.instructions if node.operands)
    assert ops == {"reduce": 2, "broadcast": 2, "subtract": 1, "exponential": 1, "divide": 1}


def test_a_recurrence_is_a_counted_loop_of_one_dot():
    [loop] = [node for node in full_workload("lstm").entry.instructions if node.op is Op.WHILE]
    assert trip_count(loop) == 256
    assert sum(node.op is Op.DOT for node in loop.calls[1].instructions) == 1
