import pytest

from hlocc.options import TIMED
from hlocc.tiling.tuning import contractions, summary
from tests.kernels.harness import Outcome, check, compiled


def split(body):
    outcome = check(body)
    *_, first, last = outcome.launches  # Operands that need padding may be worth a launch of their own.
    assert first.shape.size >= 2 * last.shape.size
    return outcome


@pytest.mark.parametrize(
    ("left", "right", "result", "numbers"),
    [
        ("c64[40000]", "c64[40000]", "c64[]", "lhs_contracting_dims={0}, rhs_contracting_dims={0}"),
        (
            "f32[7,2,8,9,10,7]",
            "f32[7,8,9,10,7,2]",
            "f32[2]",
            "lhs_batch_dims={1}, rhs_batch_dims={5}, "
            "lhs_contracting_dims={0,2,3,4,5}, rhs_contracting_dims={0,1,2,3,4}",
        ),
        (
            "f32[3,12,13,14,5]",
            "f32[14,4,12,13]",
            "f32[3,5,4]",
            "lhs_contracting_dims={1,3,2}, rhs_contracting_dims={2,0,3}",
        ),
    ],
)
def test_complex_dots_and_those_over_many_short_dimensions(left, right, result, numbers):
    split(f"a = {left} parameter(0)\n b = {right} parameter(1)\n ROOT c = {result} dot(a, b), {numbers}")


@pytest.mark.parametrize(
    ("image", "kernel", "result", "attributes", "kind"),
    [
        ("8,16,16,3", "8,16,16,16", "3,3,3,16", "dim_labels=f01b_i01o->01bf", "matmul"),
        ("7,3,16,16", "7,16,16,16", "16,3,3,3", "dim_labels=fb01_io01->fb01", "matmul"),
        ("16,16,16,8", "16,16,16,16", "3,3,4,16", "dim_labels=f01b_i01o->01bf, batch_group_count=2", "matmul"),
        (
            "8,16,16,12",
            "8,16,16,12",
            "3,3,1,12",
            "dim_labels=f01b_i01o->01bf, batch_group_count=12",
            "column reduction",
        ),
        ("1,16,16,20", "16,16,20,8", "1,3,3,8", "dim_labels=b01f_01io->b01f", "matmul"),
    ],
)
def test_convolutions_with_few_results(image, kernel, result, attributes, kind):
    outcome = split(f"""x = f32[{image}] parameter(0)
        w = f32[{kernel}] parameter(1)
        ROOT y = f32[{result}] convolution(x, w), window={{size=16x16 pad=1_1x1_1}}, {attributes}""")
    assert outcome.kinds[-2] == kind


@pytest.mark.parametrize("k", [33 * 4096, 11 * 2**14])
def test_the_parts_of_a_long_product_come_to_whole_waves(k):
    body = f"""a = bf16[{k},384] parameter(0)
        b = bf16[{k},256] parameter(1)
        ROOT c = dot(a, b), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"""
    (part,) = Outcome(compiled(body, arch="sm_90a"), []).schedules[0].parts
    assert 0.95 * 132 <= part.tiling.blocks <= 132


@pytest.mark.parametrize("gathers", [False, True])
def test_a_product_that_gathers_along_k_asks_for_two_blocks_at_once(gathers):
    rows = "gather(table, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, "
    rows = rows + "slice_sizes={1,384}" if gathers else "copy(table)"
    body = f"""table = f32[1000000,384] parameter(0)
        i = s32[1000000] parameter(1)
        g = f32[1000000,128] parameter(2)
        rows = f32[1000000,384] {rows}
        ROOT c = dot(rows, g), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"""
    assert (".minnctapersm 2" in compiled(body, arch="sm_90a").executable.ptx) == gathers


UNEVEN = {
    "one dimension": "a = bf16[64,8216] parameter(0)  b = bf16[8216,64] parameter(1)  "
    "ROOT c = f32[64,64] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
    "two": "a = bf16[1027,8,64] parameter(0)  b = bf16[1027,8,64] parameter(1)  "
    "ROOT c = f32[64,64] dot(a, b), lhs_contracting_dims={0,1}, rhs_contracting_dims={0,1}",
}


@pytest.mark.parametrize("name", UNEVEN)
def test_a_depth_that_does_not_divide_is_split_and_keeps_tma(name):
    outcome = check(UNEVEN[name], arch="sm_90a", multiprocessors=7)
    tiling = outcome.schedules[0].parts[0].tiling
    assert len(outcome.launches) == 2 and tiling.tiles.by_tma
    assert tiling.problem.batch * tiling.problem.products[0].k > 8216


def test_uneven_parts_stay_as_a_tuning_record_has_timed_them():
    def partial_products(**options):
        launches = Outcome(compiled(UNEVEN["two"], arch="sm_90a", **options), []).launches
        return [summary(product) for product in contractions(launches[0])]

    (timed,) = partial_products(multiprocessors=7)
    assert partial_products(tuned=((timed, TIMED),)) == [timed] != partial_products()
