import math

import numpy as np
import pytest

from hlocc.ir.dtypes import DTYPES
from hlocc.reference.evaluator import evaluate
from hlocc.tiling.metrics import estimate_us
from tests.kernels.harness import Outcome, check, compiled
from tests.kernels.test_sorts import SPECIAL, shape

OVERWRITE = "overwrite {\n a = f32[] parameter(0)\n ROOT b = f32[] parameter(1)\n}"


def rows(dtype, combiner):
    return f"""x = {dtype}[3,40] parameter(0)
        i = s32[50,1] parameter(1)
        u = {dtype}[50,40] parameter(2)
        ROOT y = {dtype}[3,40] scatter(x, i, u), update_window_dims={{1}}, inserted_window_dims={{0}},
            scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply={combiner}"""


@pytest.mark.parametrize("combiner", ["add_f32", "add_f64", "add_c64", "add_s32", "maximum_s32"])
def test_atomics_apply_repeated_indices_and_skip_bad_ones(combiner):
    assert "red.global" in check(rows(combiner.split("_")[1], combiner)).ptx


@pytest.mark.parametrize("combiner", ["add_s8", "add_bf16", "multiply_s32", "subtract_f32"])
def test_other_combiners_go_run_by_run(combiner):
    assert "red.global" not in check(rows(combiner.split("_")[1], combiner)).ptx


def test_the_last_of_several_overwrites_wins():
    i = (np.arange(50, dtype=np.int32) % 3).reshape(50, 1)
    u = np.arange(2000, dtype=np.float32).reshape(50, 40)
    check(rows("f32", "overwrite"), before=OVERWRITE, arrays=[np.zeros((3, 40), np.float32), i, u])


def test_deterministic_sums_use_no_atomics():
    assert "red.global" not in check(rows("f32", "add_f32"), deterministic=True).ptx


def test_overlapping_windows_are_applied_whole_or_not_at_all():
    check("""x = f32[5,4] parameter(0)
        i = s32[30,2] parameter(1)
        u = f32[3,30,2] parameter(2)
        ROOT y = f32[5,4] scatter(x, i, u), update_window_dims={0,2}, inserted_window_dims={},
            scatter_dims_to_operand_dims={1,0}, index_vector_dim=1, to_apply=subtract_f32""")


def test_an_array_can_be_scattered_into_itself():
    check("""p = f32[40] parameter(0)
        i = s32[40] parameter(1)
        x = f32[40] negate(p)
        ROOT y = f32[40] scatter(x, i, x), update_window_dims={}, inserted_window_dims={0},
            scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add_f32""")


def test_one_element_for_each_row_of_a_constant_needs_no_scatter():
    outcome = check("""i = s32[6,1] parameter(0)
        u = f32[6] parameter(1)
        two = f32[] constant(2)
        x = f32[6,3] broadcast(two), dimensions={}
        ROOT y = f32[6,3] scatter(x, i, u), update_window_dims={}, inserted_window_dims={1}, input_batching_dims={0},
            scatter_indices_batching_dims={0}, scatter_dims_to_operand_dims={1}, index_vector_dim=1,
            to_apply=subtract_f32""")
    assert outcome.kinds == ["loop"]


def segments(dtype, op, bins, count, width=(), batch=(), flags=""):
    """`segment_sum` and its kin, perhaps under `vmap`, as arguments of `check`."""
    target, first = shape(dtype, (*batch, bins, *width)), len(batch)
    window = ",".join(str(first + 1 + d) for d in range(len(width)))
    batching = "input_batching_dims={0}, scatter_indices_batching_dims={0}, " * first
    return {
        "before": f"f {{\n a = {dtype}[] parameter(0)\n b = {dtype}[] parameter(1)\n ROOT r = {dtype}[] {op}(a, b)\n}}",
        "body": f"""x = {target} parameter(0)
            i = {shape("s32", (*batch, count, 1))} parameter(1)
            u = {shape(dtype, (*batch, count, *width))} parameter(2)
            ROOT y = {target} scatter(x, i, u), update_window_dims={{{window}}}, inserted_window_dims={{{first}}},
                {batching}scatter_dims_to_operand_dims={{{first}}}, index_vector_dim={first + 1}, {flags}to_apply=f""",
    }


def segment_arrays(dtype, bins, count, width=(), batch=(), is_sorted=False):
    """Some ids are out of bounds. Few updates are not zero, so that sums are exact in any type."""
    generator = np.random.default_rng(0)
    ids = generator.integers(-1, bins + 1, (*batch, count, 1), np.int32)
    updates = generator.integers(-2, 3, (*batch, count, *width))
    updates *= generator.random(updates.shape) < 50 * bins / count
    target = generator.integers(-3, 4, (*batch, bins, *width))
    kind = DTYPES[dtype].numpy
    return [target.astype(kind), np.sort(ids, -2) if is_sorted else ids, updates.astype(kind)]


def steps(outcome):
    return outcome.compilation.emit("schedule")


@pytest.mark.parametrize("op", ["maximum", "minimum"])
@pytest.mark.parametrize(("dtype", "bins"), [("f32", 1000), ("f32", 216), ("f64", 1000), ("bf16", 1000), ("f16", 216)])
def test_float_extremes_keep_nans_and_the_order_of_zeros(dtype, bins, op):
    """Every choice of a target and two updates, straight to memory or, with many more updates, through bins."""
    values = [np.nan, -np.nan, 0.0, -0.0, 1.5, -1.5] if bins == 216 else [*SPECIAL, 1.5, -1.5, 2, -2]
    target, *updates = (x.ravel().astype(DTYPES[dtype].numpy) for x in np.meshgrid(values, values, values))
    repeats = 40 if bins == 216 else 1
    ids = np.tile(np.arange(bins, dtype=np.int32), 2 * repeats)[:, None]
    arrays = [target, ids, np.tile(np.concatenate(updates), repeats)]
    outcome = check(**segments(dtype, op, bins, len(ids)), arrays=arrays, multiprocessors=2, deterministic=True)
    assert outcome.kinds[-1] == "scatter" and "sort" not in steps(outcome)
    assert ("bins" in steps(outcome)) == (bins == 216)
    (got,), (wanted,) = outcome.results, evaluate(outcome.compilation.module, arrays)
    assert np.array_equal(np.signbit(got[got == got]), np.signbit(wanted[wanted == wanted]))


@pytest.mark.parametrize(
    ("dtype", "op", "bins", "count", "width", "batch"),
    [
        ("f32", "add", 4, 9001, (), ()),
        ("s32", "add", 700, 20000, (), ()),
        ("s64", "minimum", 3, 9000, (3,), ()),
        ("bf16", "add", 2, 3000, (40,), ()),
        ("u32", "xor", 5, 9000, (), (3,)),
    ],
)
def test_few_bins_are_combined_in_the_block(dtype, op, bins, count, width, batch):
    arrays = segment_arrays(dtype, bins, count, width, batch)
    outcome = check(**segments(dtype, op, bins, count, width, batch), arrays=arrays, arch="sm_90a", multiprocessors=2)
    assert f"in {bins * math.prod(width)} bins" in steps(outcome)


@pytest.mark.parametrize(("width", "is_sorted"), [((), True), ((3,), True), ((), False)])
def test_neighbours_that_meet_are_joined_whether_or_not_the_ids_are_as_sorted_as_promised(width, is_sorted):
    case = segments("f32", "add", 13000, 20000, width, flags="indices_are_sorted=true, ")
    arrays = segment_arrays("f32", 13000, 20000, width, is_sorted=is_sorted)
    arrays[1] = arrays[1] // 100 if is_sorted else arrays[1] % 3 - 1
    assert "joining lanes" in steps(check(**case, arrays=arrays, multiprocessors=1))


@pytest.mark.parametrize(
    ("dtype", "width", "arch", "instruction"),
    [
        ("f32", 136, "sm_90a", "red.global.add.v4.f32"),
        ("f32", 6, "sm_90a", "red.global.add.v2.f32"),
        ("c64", 6, "sm_90a", "red.global.add.v4.f32"),
        ("bf16", 24, "sm_90a", "red.global.add.noftz.v4.bf16x2"),
        ("f16", 24, "sm_80", "red.global.add.noftz.f16x2"),
        ("f16", 5, "sm_90a", "red.global.add.noftz.f16 "),
        ("f32", 8, "sm_80", "red.global.add.f32"),
    ],
)
def test_atomics_are_as_wide_as_the_row_and_the_target_allow(dtype, width, arch, instruction):
    arrays = segment_arrays(dtype, 100, 500, (width,), is_sorted=True)
    outcome = check(**segments(dtype, "add", 100, 500, (width,)), arrays=arrays, arch=arch, multiprocessors=1)
    assert instruction in outcome.ptx


def test_a_window_that_may_start_anywhere_gets_no_vector_atomics():
    outcome = check(
        """x = f32[11] parameter(0)
        i = s32[30,1] parameter(1)
        u = f32[30,8] parameter(2)
        ROOT y = f32[11] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={},
            scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add_f32""",
        arch="sm_90a",
    )
    assert "red.global.add.f32" in outcome.ptx


@pytest.mark.parametrize(("dtype", "width", "is_sorted"), [("f32", (), False), ("bf16", (5,), True)])
def test_long_runs_of_a_deterministic_sum_are_scanned(dtype, width, is_sorted):
    case = segments(dtype, "add", 3, 600, width, flags="indices_are_sorted=true, " * is_sorted)
    outcome = check(**case, arrays=segment_arrays(dtype, 3, 600, width, is_sorted=is_sorted), deterministic=True)
    assert "custom scan" in steps(outcome) and ("custom sort" in steps(outcome)) != is_sorted
    assert "red.global" not in outcome.ptx


@pytest.mark.parametrize("target", ["x", "zeros"])
def test_gathered_messages_are_never_stored(target):
    body = f"""x = f32[40,16] parameter(0)
        i = s32[900,1] parameter(1)
        j = s32[900,1] parameter(2)
        zero = f32[] constant(0)
        zeros = f32[40,16] broadcast(zero), dimensions={{}}
        g = f32[900,16] gather(x, j), offset_dims={{1}}, collapsed_slice_dims={{0}}, start_index_map={{0}},
            index_vector_dim=1, slice_sizes={{1,16}}
        u = f32[900,16] multiply(g, g)
        ROOT y = f32[40,16] scatter({target}, i, u), update_window_dims={{1}}, inserted_window_dims={{0}},
            scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=add_f32"""
    outcome = check(body, multiprocessors=1)
    assert outcome.kinds == ["loop", "scatter"] and all(node.shape.bytes == 40 * 16 * 4 for node in outcome.launches)


def test_the_cost_model_charges_for_queues_and_for_long_runs():
    def scatter_us(dtype, op, bins):
        outcome = Outcome(
            compiled(**segments(dtype, op, bins, 100_000, flags="indices_are_sorted=true, " * (op != "add"))), []
        )
        return estimate_us(outcome.launches[-1], outcome.compilation.options)

    assert scatter_us("c64", "add", 4) > 10 * scatter_us("c64", "add", 100_000)
    assert scatter_us("f32", "subtract", 4) > 10 * scatter_us("f32", "subtract", 100_000)
    assert scatter_us("f32", "add", 4) < 2 * scatter_us("f32", "add", 100_000)
