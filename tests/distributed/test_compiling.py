"""What collectives compile to. No process is started."""

from dataclasses import replace

import numpy as np
import pytest

import hlocc
from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.program import thunks
from hlocc.program.file import format_program
from hlocc.reference.evaluator import evaluate_ranks
from hlocc.tiling.communication import communication
from tests.distributed.cases import cases, module, reducer
from tests.distributed.rank import inputs
from tests.support import graph_of

FOUR = ", replica_count=4"
SUM = "replica_groups={{0,2},{1,3}}, to_apply=add_f32"
REDUCERS = reducer("add", "f32") + reducer("maximum", "f32")


def compiled(lines, header=FOUR, **options):
    return Compilation(graph_of(module(header, lines, REDUCERS)), Options(**options))


def collectives(compilation):
    return [thunk for thunk in compilation.plan.thunks if isinstance(thunk, thunks.Collective)]


@pytest.mark.parametrize("name", cases(6))
def test_the_scheduled_hlo_means_the_same_on_groups_of_three(name):
    case = cases(6)[name]
    before = graph_of(case.text)
    after = graph_of(Compilation(before, Options(**case.options), verify_each=True).emit("hlo"))
    arrays = [inputs(before, rank) for rank in range(6)]
    np.testing.assert_equal(evaluate_ranks(after, arrays), evaluate_ranks(before, arrays))


def test_a_narrow_operand_of_an_all_reduce_does_not_narrow_the_others():
    lines = f"x = bf16[8] parameter(0)\ny = f32[8] parameter(1)\nr = (bf16[8], f32[8]) all-reduce(x, y), {SUM}"
    compilation = compiled(lines)
    arrays = [[inputs(compilation.module, rank)[0], np.full(8, 1001 + rank, np.float32)] for rank in range(4)]
    np.testing.assert_array_equal(evaluate_ranks(compilation.hlo(), arrays)[0][1], 2004)


ORDERED = ["reducers that do not commute", "reduce-scatter", "all-gather", "all-to-all", "collective-broadcast"]


@pytest.mark.parametrize(
    ("name", "wrong"),
    [(name, "{{3,0},{1,2}}") for name in ["all-reduce", "all-reduce of what NCCL lacks", *ORDERED]]
    + [(name, "{{1,3},{0,2}}") for name in ORDERED],
)
def test_the_cases_would_show_a_wrong_group_or_order(name, wrong):
    text = cases(4)[name].text
    right, other = graph_of(text), graph_of(text.replace("{{3,1},{0,2}}", wrong))
    arrays = [inputs(right, rank) for rank in range(4)]
    with pytest.raises(AssertionError):
        np.testing.assert_equal(evaluate_ranks(other, arrays), evaluate_ranks(right, arrays))


def test_only_small_independent_collectives_of_one_kind_are_combined():
    lines = f"""x = f32[8] parameter(0)
        y = f32[5] parameter(1)
        large = f32[2000000] parameter(2)
        r0 = f32[8] all-reduce(x), {SUM}
        r1 = f32[5] all-reduce(y), {SUM}
        r2 = f32[8] all-reduce(r0), {SUM}
        r3 = f32[5] all-reduce(y), replica_groups={{{{0,1}},{{2,3}}}}, to_apply=add_f32
        r4 = f32[2000000] all-reduce(large), {SUM}"""
    sizes = sorted([array.spec.dims[0] for array in thunk.operands] for thunk in collectives(compiled(lines)))
    assert sizes == [[5], [8], [8, 5], [2000000]]
    assert len(collectives(compiled(lines, disabled_passes=("combine-collectives",)))) == 5


def test_collectives_that_an_effect_orders_are_not_combined():
    lines = f"""x = f32[8] parameter(0)
        first = f32[8] all-reduce(x), {SUM}
        t = token[] after-all()
        shown = token[] outfeed(first, t)
        fed = (f32[8], token[]) infeed(t)
        y = f32[8] get-tuple-element(fed), index=0
        r = f32[8] all-reduce(y), {SUM}"""
    assert [len(thunk.operands) for thunk in collectives(compiled(lines))] == [1, 1]


INDEPENDENT = f"""x = f32[2048,2048] parameter(0)
    y = f32[2048,2048] parameter(1)
    e = f32[2048,2048] exponential(x)
    sum = f32[2048,2048] all-reduce(e), {SUM}
    r0 = f32[2048,2048] sort(sum), dimensions={{1}}, to_apply=less
    t = f32[2048,2048] sort(y), dimensions={{1}}, to_apply=less
    r1 = f32[2048,2048] transpose(t), dimensions={{1,0}}"""
LESS = "less { a = f32[] parameter(0)  b = f32[] parameter(1)  r = pred[] compare(a, b), direction=LT }"


def test_independent_work_runs_before_the_wait_and_leaves_the_collectives_buffers_alone():
    source = graph_of(module(FOUR, INDEPENDENT, REDUCERS + LESS))
    steps = Compilation(source, Options()).plan.thunks
    start, wait = (i for i, thunk in enumerate(steps) if isinstance(thunk, thunks.Collective | thunks.Wait))
    between = [thunk for thunk in thunks.walk(steps[start:wait]) if isinstance(thunk, thunks.Launch)]
    in_use = [array.buffer for array in steps[start].operands + steps[start].results]
    assert between and not any(part.overlaps(used) for thunk in between for part in thunk.writes for used in in_use)

    plain = Compilation(source, Options(disabled_passes=("overlap-collectives",))).plan.thunks
    assert not any(isinstance(thunk, thunks.Wait) for thunk in plain)


@pytest.mark.parametrize(
    ("size", "op", "options", "expected"),
    [
        (8, "add", {}, ["all-reduce"]),
        (8, "add", {"deterministic": True}, ["all-gather"]),
        (10**6, "add", {"deterministic": True}, ["all-to-all", "all-gather"]),
        (8, "maximum", {}, ["all-gather"]),  # NCCL's can lose a NaN.
        (8, "maximum", {"fast_math": True}, ["all-reduce"]),
    ],
)
def test_which_float_reductions_are_left_to_nccl(size, op, options, expected):
    lines = f"x = f32[{size}] parameter(0)\nr = f32[{size}] all-reduce(x), replica_groups={{}}, to_apply={op}_f32"
    assert [thunk.opcode for thunk in collectives(compiled(lines, **options))] == expected


def test_bytes_and_time_follow_a_ring():
    compilation = compiled("x = f32[1000] parameter(0)\nr = f32[1000] all-reduce(x), to_apply=add_f32")
    target = compilation.options.target
    (cost,) = filter(None, (communication(node, target) for node in compilation.optimised.entry.instructions))
    assert (cost.ranks, cost.sent_bytes) == (4, 2 * 3 * 1000)
    assert cost.us == pytest.approx(compilation.stats["cost_model_us"], abs=0.05)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("f32[4] all-reduce(x), replica_groups={{0,1},{2,4}}, to_apply=add_f32", "names device 4"),
        ("f32[4] all-reduce(x), replica_groups={{0,1},{3}}, to_apply=add_f32", "rank 2 is in none"),
        ("f32[8] all-gather(x), replica_groups={}, dimensions={0}", r"gives f32\[16\] among 4 ranks"),
        ("f32[8] all-gather(x), replica_groups={{0,1,2},{3}}, dimensions={0}", "groups of one size"),
        ("(f32[4], f32[4]) all-to-all(x, x), replica_groups={}", "an operand for each of 4 ranks"),
    ],
)
def test_groups_that_do_not_fit_are_refused_with_their_place(line, message):
    with pytest.raises(hlocc.InputError, match=rf"<input>:\d+:\d+: error: .*{message}"):
        collectives(compiled(f"x = f32[4] parameter(0)\nr = {line}"))


@pytest.mark.parametrize(
    "change",
    [{"groups": ((0, 1), (2, 4))}, {"groups": ((0, 1),)}, {"opcode": "reduce-scatter"}, {"overlapped": False}],
    ids=str,
)
def test_a_program_whose_collective_does_not_fit_is_refused(change):
    executable = compiled(f"x = f32[4] parameter(0)\nr = f32[4] all-reduce(x), {SUM}").executable
    start, wait = executable.thunks
    hlocc.load(format_program(executable))
    with pytest.raises(hlocc.InputError, match="malformed"):
        hlocc.load(format_program(replace(executable, thunks=(replace(start, **change), wait))))
