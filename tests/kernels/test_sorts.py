import numpy as np
import pytest

from hlocc.ir.dtypes import DTYPES
from hlocc.reference.evaluator import evaluate
from hlocc.tiling.plan import plan_alike
from tests.kernels.harness import Outcome, check, compiled

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def shape(dtype, dims):
    return f"{dtype}[{','.join(map(str, dims))}]"


def comparator(types, body):
    lines = [f"{side}{i} = {t}[] parameter({2 * i + j})" for i, t in enumerate(types) for j, side in enumerate("ab")]
    return "less {\n" + "\n".join([*lines, body]) + "\n}"


def argsort(dtype, dims, axis, compare="direction=LT", body=None):
    x, i = shape(dtype, dims), shape("s32", dims)
    return {
        "before": comparator([dtype, "s32"], body or f"ROOT r = pred[] compare(a0, b0), {compare}"),
        "body": f"""x = {x} parameter(0)
            i = {i} iota(), iota_dimension={axis}
            ROOT s = ({x}, {i}) sort(x, i), dimensions={{{axis}}}, is_stable=true, to_apply=less""",
    }


def top_k(dtype, dims, k, largest="true"):
    out = (*dims[:-1], k)
    return f"""x = {shape(dtype, dims)} parameter(0)
        ROOT t = ({shape(dtype, out)}, {shape("s32", out)}) topk(x), k={k}, largest={largest}"""


def with_ties(dtype, dims):
    generator = np.random.default_rng(1)
    x = generator.integers(-120, 120, dims)
    if DTYPES[dtype].is_float:
        x = np.where(generator.random(dims) < 0.02, generator.choice(SPECIAL, dims), x / 4)
    return [x.astype(DTYPES[dtype].numpy)]


@pytest.mark.parametrize(
    ("dtype", "dims", "axis", "compare"),
    [
        ("f32", (2,), 0, "direction=LT, type=TOTALORDER"),
        ("f32", (5, 77), 1, "direction=GT, type=TOTALORDER"),
        ("f32", (3, 100), 1, "direction=LT"),
        ("bf16", (3, 33, 5), 1, "direction=LT, type=TOTALORDER"),
        ("f64", (300, 9), 0, "direction=LT, type=TOTALORDER"),
        ("s8", (200, 3), 1, "direction=GT"),
        ("u32", (3000,), 0, "direction=LT"),
        ("pred", (40,), 0, "direction=LT"),
        ("s64", (2, 130), 1, "direction=GT"),
    ],
)
def test_a_sort_is_stable_and_one_kernel(dtype, dims, axis, compare):
    assert check(**argsort(dtype, dims, axis, compare), arrays=with_ties(dtype, dims)).kinds == ["sort"]


def test_a_comparator_may_use_several_operands():
    body = """lt = pred[] compare(a0, b0), direction=LT
        eq = pred[] compare(a0, b0), direction=EQ
        gt = pred[] compare(a1, b1), direction=GT
        ROOT r = pred[] select(eq, gt, lt)"""
    check(**argsort("s32", (3, 50), 1, body=body))


def test_sides_that_are_not_the_same_function_are_not_packed():
    body = "n = s32[] negate(a0)\n m = s32[] not(b0)\n ROOT r = pred[] compare(n, m), direction=LT"
    check(**argsort("s32", (20,), 0, body=body), arrays=[np.arange(20, dtype=np.int32)[::-1] // 3 * 2])


TOTAL = "direction=LT, type=TOTALORDER"
# As JAX compares floats: the zeros are equal, and so are all NaNs, which come last.
CANONICAL = "zero = f32[] constant(0)\n nan = f32[] constant(nan)\n" + "".join(
    f"""z{x} = pred[] compare({x}, zero), direction=EQ
    n{x} = pred[] compare({x}, {x}), direction=NE
    p{x} = f32[] select(z{x}, zero, {x})
    k{x} = f32[] select(n{x}, nan, p{x})
    """
    for x in ("a0", "b0")
)
BY_DIFFERENCE = "d = s32[] subtract(a0, b0)\n zero = s32[] constant(0)\n ROOT r = pred[] compare(d, zero), direction=LT"


def any_bits(dtype, dims):
    """Every byte varies, and there are ties and extremes."""
    generator, numpy = np.random.default_rng(2), DTYPES[dtype].numpy
    raw = generator.integers(0, 256, (dims[-1] // 2, DTYPES[dtype].bytes), dtype=np.uint8)
    raw[0], raw[1] = 0, 255
    return [generator.choice(raw.view(numpy).ravel(), dims)]


def assert_same_bits(outcome):
    """The harness takes any NaN for any other, and -0 for 0."""
    for got, want in zip(outcome.results, evaluate(outcome.compilation.module, outcome.arrays), strict=True):
        assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("dtype", "dims", "compare", "values"),
    [
        ("f32", (3, 385), TOTAL, with_ties),
        ("f32", (2, 1001), "direction=GT, type=TOTALORDER", any_bits),
        ("bf16", (5, 513), TOTAL, any_bits),
        ("f64", (777,), TOTAL, any_bits),
        ("u64", (400,), "direction=GT", any_bits),
        ("u32", (8193,), "direction=LT", any_bits),
        ("s8", (2, 2049), "direction=GT", any_bits),
        ("pred", (640,), "direction=LT", with_ties),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_line_with_one_key_is_sorted_by_radix(dtype, dims, compare, values):
    outcome = check(**argsort(dtype, dims, len(dims) - 1, compare), arrays=values(dtype, dims))
    assert_same_bits(outcome)
    assert outcome.kinds == ["sort"] and "by radix" in outcome.compilation.emit("schedule")


def test_values_with_equal_keys_keep_their_order_and_their_bits():
    case = argsort("f32", (3, 700), 1, body=f"{CANONICAL} ROOT r = pred[] compare(ka0, kb0), {TOTAL}")
    outcome = check(**case, arrays=with_ties("f32", (3, 700)))
    assert_same_bits(outcome)
    assert "by radix" in outcome.compilation.emit("schedule")


def test_columns_are_sorted_by_radix_too():
    outcome = check(**argsort("s16", (2, 450, 3), 1), arrays=with_ties("s16", (2, 450, 3)))
    assert "by radix" in outcome.compilation.emit("schedule")


@pytest.mark.parametrize(
    ("dtype", "dims", "body"),
    [("u32", (17001,), None), ("u16", (2, 16385), None), ("s64", (13000,), None), ("s32", (9001, 2), BY_DIFFERENCE)],
)
def test_a_long_line_is_sorted_in_runs_and_merged(dtype, dims, body):
    values = with_ties if body else any_bits
    case = argsort(dtype, dims, int(np.argmax(dims)), body=body)
    assert 2 <= len(check(**case, arrays=values(dtype, dims), arch="sm_86").launches) <= 8


@pytest.mark.parametrize("body", [None, BY_DIFFERENCE])
def test_one_key_past_a_power_of_two_costs_little_more(body):
    def price(length):
        outcome = Outcome(compiled(**argsort("s32", (1024, length), 1, body=body), arch="sm_90a"), [])
        return sum(plan_alike(node, outcome.compilation.options).us for node in outcome.launches)

    assert price(8193) < 1.5 * price(8192)


def test_a_network_is_free_of_bank_conflicts():
    outcome = check(**argsort("s32", (256, 256), 1), arrays=with_ties("s32", (256, 256)))
    assert outcome.kinds == ["sort"]
    assert outcome.total("shared_accesses") > 0 == outcome.total("bank_conflicts")


def test_a_sort_works_without_the_optimiser():
    check(**argsort("s32", (3, 20), 1), passes=())
    check(top_k("f32", (3, 200), 2), passes=())


@pytest.mark.parametrize(
    ("dtype", "dims", "k", "largest"),
    [
        ("f32", (3, 5001), 40, "true"),
        ("f32", (2, 2, 700), 1, "false"),
        ("f16", (900,), 7, "true"),
        ("f64", (2, 1000), 9, "true"),
        ("f8e4m3fnuz", (2, 200), 5, "false"),
        ("u8", (5, 300), 3, "false"),
        ("s32", (4, 37), 37, "true"),
    ],
)
def test_top_k_orders_special_values_and_ties(dtype, dims, k, largest):
    check(top_k(dtype, dims, k, largest), arrays=with_ties(dtype, dims))


@pytest.mark.parametrize(
    "values", [np.arange(2000), np.zeros(2000), np.arange(2000) % 128 == 5, np.full(2000, -(2**31))]
)
def test_top_k_finds_winners_wherever_they_gather(values):
    check(top_k("s32", (2000,), 12), arrays=[values.astype(np.int32)])


@pytest.mark.parametrize(
    ("dtype", "dims", "k"),
    [("f32", (2, 30001), 20), ("f64", (3, 1500), 2), ("s32", (5, 9000), 3), ("bf16", (3, 9000), 4)],
)
def test_top_k_selects_by_a_threshold(dtype, dims, k):
    """With five short lines, the last block has a team with none."""
    outcome = check(top_k(dtype, dims, k), arrays=with_ties(dtype, dims))
    assert_same_bits(outcome)
    assert "selecting" in outcome.compilation.emit("schedule")


def test_top_k_has_room_for_all_that_can_pass_the_threshold():
    """The best are gathered in as few classes as can be, for any number of classes."""
    position = np.arange(16384)
    x = np.stack([-(position % period) * 16384 - position for period in (16, 32, 64, 128, 256)]).astype(np.int32)
    assert "selecting" in check(top_k("s32", x.shape, 16), arrays=[x]).compilation.emit("schedule")


def test_top_k_of_many_rows_is_one_kernel_that_reads_little_twice():
    outcome = check(top_k("f32", (2, 40000), 20), arrays=with_ties("f32", (2, 40000)), multiprocessors=1)
    assert outcome.kinds == ["sort"]
    assert outcome.total("global_bytes_read") <= 1.1 * 2 * 40000 * 4


def test_a_huge_sort_takes_few_launches():
    doublings = 10
    outcome = Outcome(compiled(**argsort("s32", (4096 << doublings,), 0)), [])
    assert len(outcome.launches) <= 3 * doublings


def test_a_sort_fuses_with_what_reads_its_own_lines_only():
    case = argsort("s32", (6, 6), 1)
    start = case["body"].replace("ROOT ", "") + "\n y = s32[6,6] get-tuple-element(s), index=0\n"
    mirrored = start + "z = s32[6,6] reverse(y), dimensions={1}\n ROOT d = s32[6,6] subtract(y, z)"
    assert check(mirrored, before=case["before"]).kinds == ["sort"]
    transposed = start + "z = s32[6,6] transpose(y), dimensions={1,0}\n ROOT d = s32[6,6] subtract(y, z)"
    assert len(check(transposed, before=case["before"]).kinds) == 2
