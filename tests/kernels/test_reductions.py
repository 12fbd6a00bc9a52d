import re

import numpy as np
import pytest

from hlocc.kernel.steps import Compute
from hlocc.tools.ptxas import assemble
from tests.kernels.harness import check, compiled
from tests.support import needs_ptxas

ARGMAX = """argmax {
  a = f32[] parameter(0)
  i = s32[] parameter(1)
  b = f32[] parameter(2)
  j = s32[] parameter(3)
  more = pred[] compare(a, b), direction=GT
  same = pred[] compare(a, b), direction=EQ
  earlier = pred[] compare(i, j), direction=LT
  tie = pred[] and(same, earlier)
  first = pred[] or(more, tie)
  value = f32[] select(first, a, b)
  index = s32[] select(first, i, j)
  ROOT best = (f32[], s32[]) tuple(value, index)
}"""


def listed(numbers):
    return ",".join(map(str, numbers))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s8", "c64"])
@pytest.mark.parametrize(
    ("dims", "reduced", "kind"),
    [
        ((37, 3), (1,), "loop"),
        ((37, 9), (1,), "row reduction"),
        ((37, 200), (1,), "row reduction"),
        ((3, 17001), (1,), "row reduction"),
        ((5, 7, 96), (0, 2), "row reduction"),
        ((101, 203), (0, 1), "row reduction"),
        ((517, 75), (0,), "column reduction"),
        ((3, 100, 264), (1,), "column reduction"),
        ((900, 3), (0,), "column reduction"),
        ((5, 300), (0,), "loop"),
    ],
)
def test_a_sum_counts_its_initial_value_once(dtype, dims, reduced, kind):
    kept = [size for d, size in enumerate(dims) if d not in reduced]
    outcome = check(
        f"""x = {dtype}[{listed(dims)}] parameter(0)
        start = {dtype}[] parameter(1)
        ROOT sum = {dtype}[{listed(kept)}] reduce(x, start), dimensions={{{listed(reduced)}}}, to_apply=add_{dtype}""",
        disabled_passes=("split-folds",),
    )
    assert outcome.kinds == [kind]
    assert outcome.total("bank_conflicts") == 0


@pytest.mark.parametrize(("dims", "reduced"), [((2, 70001), (1,)), ((4099, 40), (0,)), ((60, 2, 1024), (0, 2))])
def test_few_long_folds_are_split(dims, reduced):
    kept = [size for d, size in enumerate(dims) if d not in reduced]
    outcome = check(f"""x = f32[{listed(dims)}] parameter(0)
        start = f32[] parameter(1)
        ROOT sum = f32[{listed(kept)}] reduce(x, start), dimensions={{{listed(reduced)}}}, to_apply=add_f32""")
    first, _ = outcome.schedules
    assert first.blocks >= 16


@pytest.mark.parametrize(("dims", "axis"), [((13, 5003), 1), ((300, 20), 0), ((1, 200001), 1)])
def test_argmax_takes_the_first_of_equals(dims, axis):
    kept = dims[1 - axis]
    check(
        f"""x = f32[{listed(dims)}] parameter(0)
        i = s32[{listed(dims)}] iota(), iota_dimension={axis}
        low = f32[] constant(-inf)
        zero = s32[] constant(0)
        ROOT best = (f32[{kept}], s32[{kept}]) reduce(x, i, low, zero), dimensions={{{axis}}}, to_apply=argmax""",
        before=ARGMAX,
    )


def softmax(rows, columns, axis):
    t, line = f"f32[{rows},{columns}]", f"f32[{(columns, rows)[axis]}]"
    return f"""x = {t} parameter(0)
        low = f32[] constant(-inf)
        zero = f32[] constant(0)
        top = {line} reduce(x, low), dimensions={{{axis}}}, to_apply=maximum_f32
        tops = {t} broadcast(top), dimensions={{{1 - axis}}}
        shifted = {t} subtract(x, tops)
        e = {t} exponential(shifted)
        sum = {line} reduce(e, zero), dimensions={{{axis}}}, to_apply=add_f32
        sums = {t} broadcast(sum), dimensions={{{1 - axis}}}
        ROOT y = {t} divide(e, sums)"""


@pytest.mark.parametrize("columns", [5, 781, 4096])
def test_softmax_reads_a_row_that_fits_in_registers_once(columns):
    outcome = check(softmax(9, columns, 1), rtol=1e-5, multiprocessors=1)
    assert outcome.kinds == ["row reduction"]
    assert outcome.total("global_bytes_read") == 9 * columns * 4


@pytest.mark.parametrize(("dims", "axis", "kind"), [((2, 20000), 1, "row"), ((90, 72), 0, "column")])
def test_softmax_sweeps_again_over_what_does_not_fit(dims, axis, kind):
    assert check(softmax(*dims, axis), rtol=1e-5, multiprocessors=1).kinds == [f"{kind} reduction"]


@pytest.mark.parametrize(("rows", "columns"), [(45, 200), (64, 64), (2048, 512)])
def test_rows_and_columns_are_reduced_in_one_pass(rows, columns):
    t = f"f32[{rows},{columns}]"
    outcome = check(
        f"""x = {t} parameter(0)
        zero = f32[] constant(0)
        across = f32[{rows}] reduce(x, zero), dimensions={{1}}, to_apply=add_f32
        spread = {t} broadcast(across), dimensions={{0}}
        y = {t} subtract(x, spread)
        down = f32[{columns}] reduce(y, zero), dimensions={{0}}, to_apply=add_f32
        ROOT all = ({t}, f32[{rows}], f32[{columns}]) tuple(y, across, down)""",
        multiprocessors=8,
    )
    assert outcome.kinds[0] == "row and column reduction"
    assert outcome.profiles[0].global_bytes_read == rows * columns * 4


def test_padding_is_left_out_of_a_window():
    x = -np.arange(1, 2 * 9 * 11 * 8 + 1, dtype=np.float32).reshape(2, 9, 11, 8)
    check(
        """x = f32[2,9,11,8] parameter(0)
        low = f32[] constant(-inf)
        ROOT pooled = f32[2,5,6,8] reduce-window(x, low), to_apply=maximum_f32,
            window={size=1x3x3x1 stride=1x2x2x1 pad=0_0x1_1x1_1x0_0}""",
        arrays=[x],
    )


@pytest.mark.parametrize("columns", [600, 20000])
def test_a_row_is_overwritten_once_its_label_has_been_gathered(columns):
    t = f"f32[12,{columns}]"
    outcome = check(
        f"""p = {t} parameter(0)
        labels = s32[12,1] parameter(1)
        negated = {t} negate(p)
        x = {t} opt-barrier(negated)
        zero = f32[] constant(0)
        sum = f32[12] reduce(x, zero), dimensions={{1}}, to_apply=add_f32
        sums = {t} broadcast(sum), dimensions={{0}}
        y = {t} subtract(x, sums)
        picked = f32[12] gather(y, labels), offset_dims={{}}, collapsed_slice_dims={{1}}, start_index_map={{1}},
            operand_batching_dims={{0}}, start_indices_batching_dims={{0}}, index_vector_dim=1, slice_sizes={{1,1}}
        z = {t} multiply(y, x)
        ROOT both = ({t}, f32[12]) tuple(z, picked)""",
        multiprocessors=1,
    )
    assert outcome.kinds == ["loop", "row reduction"]
    (launch,) = [thunk for thunk in outcome.compilation.plan.thunks if len(thunk.writes) == 2]
    assert set(launch.reads) & set(launch.writes)


@pytest.mark.parametrize("columns", [600, 20000])
@pytest.mark.parametrize(
    ("update", "folded", "last", "in_place"),
    [
        ("add(x, g)", "multiply(new, x)", "sum", (600, 20000)),
        ("abs(g)", "multiply(new, x)", "sum", ()),  # The fold would load `x` after the store.
        (
            "add(x, g)",
            "multiply(new, new)",
            "again",
            (600,),
        ),  # So would the second fold, unless registers hold the row.
    ],
)
def test_an_update_that_is_also_folded_takes_its_inputs_place(columns, update, folded, last, in_place):
    t = f"f32[12,{columns}]"
    outcome = check(
        f"""p = {t} parameter(0)
        g = {t} parameter(1)
        negated = {t} negate(p)
        x = {t} opt-barrier(negated)
        new = {t} {update}
        folded = {t} {folded}
        zero = f32[] constant(0)
        sum = f32[12] reduce(folded, zero), dimensions={{1}}, to_apply=add_f32
        sums = {t} broadcast(sum), dimensions={{0}}
        shifted = {t} subtract(x, sums)
        again = f32[12] reduce(shifted, zero), dimensions={{1}}, to_apply=maximum_f32
        ROOT both = ({t}, f32[12]) tuple(new, {last})""",
        multiprocessors=1,
    )
    assert outcome.kinds == ["loop", "row reduction"]
    launch = outcome.compilation.plan.thunks[-1]
    assert bool(set(launch.reads) & set(launch.writes)) == (columns in in_place)


def test_a_column_output_waits_for_a_row_fold_of_the_array_that_it_overwrites():
    outcome = check(
        """x = f32[64,2048] parameter(0)
        p = f32[2048] parameter(1)
        negated = f32[2048] negate(p)
        v = f32[2048] opt-barrier(negated)
        zero = f32[] constant(0)
        rows = f32[64] reduce(x, zero), dimensions={1}, to_apply=add_f32
        wide = f32[64,2048] broadcast(rows), dimensions={0}
        scaled = f32[64,2048] multiply(x, wide)
        columns = f32[2048] reduce(scaled, zero), dimensions={0}, to_apply=add_f32
        total = f32[] reduce(v, zero), dimensions={0}, to_apply=add_f32
        totals = f32[2048] broadcast(total), dimensions={}
        ROOT y = f32[2048] add(columns, totals)""",
        multiprocessors=1,
    )
    assert outcome.kinds == ["loop", "row and column reduction"]


@pytest.mark.parametrize(("dtype", "length"), [("f32", 3), ("bf16", 5), ("s8", 3), ("f64", 7)])
def test_a_thread_folds_tiny_rows_alone_and_loads_them_as_vectors(dtype, length):
    body = f"""x = {dtype}[2000,{length}] parameter(0)
        zero = {dtype}[] constant(0)
        ROOT r = {dtype}[2000] reduce(x, zero), dimensions={{1}}, to_apply=add_{dtype}"""
    outcome = check(body, multiprocessors=1)
    assert outcome.kinds == ["loop"]
    assert set(re.findall(r"ld\.global\S*", outcome.ptx)) == {"ld.global.nc.v4.b32"}


@pytest.mark.parametrize("padding", ["0_0x0_1", "2_2x0_0", "4_-4x1_0", "-1_1x0_0"])
def test_vectors_across_tiny_rows_stop_at_the_padding(padding):
    (low, high), (left, right) = (map(int, part.split("_")) for part in padding.split("x"))
    rows = 2000 + low + high
    body = f"""x = f32[2000,3] parameter(0)
        one = f32[] constant(1)
        p = f32[{rows},{3 + left + right}] pad(x, one), padding={padding}
        ROOT r = f32[{rows}] reduce(p, one), dimensions={{1}}, to_apply=add_f32"""
    check(body, multiprocessors=1)


def test_differences_between_all_pairs_are_never_stored():
    """Forces between points in a periodic box."""
    body = """x = f32[96,3] parameter(0)
        zero = f32[] constant(0)
        side = f32[] constant(5)
        sides = f32[96,96,3] broadcast(side), dimensions={}
        zeros = f32[96,96,3] broadcast(zero), dimensions={}
        a = f32[96,96,3] broadcast(x), dimensions={0,2}
        b = f32[96,96,3] broadcast(x), dimensions={1,2}
        apart = f32[96,96,3] subtract(a, b)
        rest = f32[96,96,3] remainder(apart, sides)
        wraps = pred[96,96,3] compare(rest, zeros), direction=LT
        wrapped = f32[96,96,3] add(rest, sides)
        d = f32[96,96,3] select(wraps, wrapped, rest)
        squares = f32[96,96,3] multiply(d, d)
        distance = f32[96,96] reduce(squares, zero), dimensions={2}, to_apply=add_f32
        strength = f32[96,96,3] broadcast(distance), dimensions={0,1}
        pull = f32[96,96,3] multiply(strength, d)
        push = f32[96,96,3] negate(pull)
        force = f32[96,96,3] select(wraps, pull, push)
        down = f32[96,3] reduce(force, zero), dimensions={0}, to_apply=add_f32
        across = f32[96,3] reduce(force, zero), dimensions={1}, to_apply=add_f32
        ROOT t = (f32[96,3], f32[96,3]) tuple(down, across)"""
    launches = check(body, multiprocessors=1, arch="sm_86").launches
    assert max(shape.size for node in launches for shape in node.shape.arrays()) <= 96 * 96


def updates_with_norms(count, rows, length):
    """An optimiser's step on several arrays, with the squared norms of the old and the new values added up."""
    array, lines, total = f"f32[{rows},{length}]", ["zero = f32[] constant(0)"], None
    for i in range(count):
        lines += [f"{name}{i} = {array} parameter({3 * i + j})" for j, name in enumerate("gmw")]
        lines += [f"n{i} = {array} add(m{i}, g{i})", f"s{i} = {array} multiply(n{i}, g{i})"]
        lines += [f"v{i} = {array} subtract(w{i}, s{i})"]
        for name in (f"g{i}", f"v{i}"):
            lines += [f"q{name} = {array} multiply({name}, {name})"]
            lines += [f"r{name} = f32[{rows}] reduce(q{name}, zero), dimensions={{1}}, to_apply=add_f32"]
            lines += [f"t{name} = f32[{rows}] add(r{name}, {total or 'r' + name})"]
            total = f"t{name}"
    results = [f"{name}{i}" for name in "nsv" for i in range(count)]
    shapes = ", ".join([f"f32[{rows}]", *[array] * len(results)])
    return "\n".join([*lines, f"ROOT all = ({shapes}) tuple({total}, {', '.join(results)})"])


@pytest.mark.parametrize(("count", "rows", "length"), [(1, 2, 16040), (5, 1, 4100)])
def test_many_arrays_pass_through_a_row_reduction(count, rows, length):
    outcome = check(updates_with_norms(count, rows, length), disabled_passes=("split-folds",))
    assert any("row reduction" in kind for kind in outcome.kinds)


@needs_ptxas
@pytest.mark.parametrize(("count", "rows", "length"), [(2, 1024, 16040), (8, 1, 4096)])
def test_many_arrays_in_a_row_reduction_do_not_spill(count, rows, length):
    assembly = assemble(compiled(updates_with_norms(count, rows, length), arch="sm_90a").emit("program"))
    assert {used.spill_bytes for used in assembly.kernels.values()} == {0}


def test_what_a_column_shares_is_computed_before_the_loop():
    outcome = check(
        """x = f32[300,40] parameter(0)
        parts = f32[7,40] parameter(1)
        zero = f32[] constant(0)
        mean = reduce(parts, zero), dimensions={0}, to_apply=add_f32
        wide = f32[300,40] broadcast(mean), dimensions={1}
        centred = subtract(x, wide)
        total = reduce(centred, zero), dimensions={0}, to_apply=add_f32
        ROOT both = tuple(centred, total)""",
        disabled_passes=("split-folds",),
    )
    ((part,),) = [schedule.parts for schedule in outcome.schedules]
    assert [value.node.name for step in part.steps if isinstance(step, Compute) for value in step.values] == ["mean"]


def test_what_a_long_row_shares_is_computed_before_each_sweep():
    outcome = check(
        """x = f32[2,20000] parameter(0)
        s = f32[2] parameter(1)
        zero = f32[] constant(0)
        top = reduce(x, zero), dimensions={1}, to_apply=maximum_f32
        shift = remainder(s, top)
        wide = f32[2,20000] broadcast(shift), dimensions={0}
        moved = subtract(x, wide)
        ROOT total = reduce(moved, zero), dimensions={1}, to_apply=add_f32""",
        disabled_passes=("split-folds",),
    )
    ((part,),) = [schedule.parts for schedule in outcome.schedules]
    assert [value.node.name for step in part.steps if isinstance(step, Compute) for value in step.values] == ["shift"]


@pytest.mark.parametrize("length", [17, 31])
@pytest.mark.parametrize("operand", ["copy(x)", "broadcast(row), dimensions={1}"])
def test_a_short_fold_of_prime_length_has_several_loads_in_flight(length, operand):
    outcome = check(f"""x = f32[{length},165] parameter(0)
        row = f32[165] parameter(1)
        one = f32[] constant(1)
        terms = f32[{length},165] {operand}
        ROOT y = reduce(terms, one), dimensions={{0}}, to_apply=add_f32""")
    assert outcome.kinds == ["loop"]
    assert operand != "copy(x)" or outcome.ptx.count("ld.global") == 4
