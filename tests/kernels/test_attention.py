"""Attention in many spellings, run under the sanitizer and compared with the reference in f32."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

from hlocc.compiler import Compilation
from hlocc.ir.printer import format_module
from hlocc.options import Options
from hlocc.reference.evaluator import evaluate
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.target import TARGETS
from hlocc.tiling.metrics import flops
from hlocc.tiling.tuning import tilings
from hlocc.tools.explain.explanation import Explanation
from tests.kernels.harness import Outcome
from tests.kernels.test_hopper import needs_nvdisasm, sass_of
from tests.support import graph_of, needs_ptxas

CASES = Path(__file__).with_name("attention")
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 8e-3}  # The last is TF32's.


def source(name):
    return (CASES / f"{name}.hlo").read_text()


def compiled(text, arch="sm_90a", multiprocessors=2, **options):
    target = TARGETS[arch].with_multiprocessors(multiprocessors)
    return Compilation(graph_of(text), Options(target=target, **options), verify_each=True)


def inputs(compilation, *last):
    """Random arrays, but for the last parameters."""
    generator, arrays = np.random.default_rng(0), []
    for parameter in compilation.module.entry.parameters:
        values, dtype = generator.normal(size=parameter.shape.dims), parameter.shape.dtype.numpy
        arrays.append(np.asarray(values > -1 if dtype.kind == "b" else values).astype(dtype))
    given = [np.asarray(value, array.dtype) for value, array in zip(last, arrays[len(arrays) - len(last) :])]
    return arrays[: len(arrays) - len(last)] + given


def assert_close(results, text, arrays):
    """Each row is held to its own size, so that a key dropped from a long row shows."""
    wide = [x.astype(np.float32) if x.dtype.name in TOLERANCES else x for x in arrays]
    for got, want in zip(results, evaluate(graph_of(re.sub(r"\bb?f16\[", "f32[", text)), wide), strict=True):
        np.testing.assert_array_equal(np.isnan(got.astype(np.float32)), np.isnan(want))
        size = np.abs(np.nan_to_num(want)).max(-1, keepdims=True)
        error = np.nan_to_num(np.abs(got.astype(np.float32) - want))
        assert (error / (size + size.mean() + 1e-30)).max() < TOLERANCES[got.dtype.name]


def run(compilation, arrays):
    with Executor(compilation.executable, Simulator(sanitize=True)) as executor:
        return executor.run(arrays, Host())


def profiled(text, *last, **options):
    compilation = compiled(text, **options)
    return Outcome(compilation, inputs(compilation, *last))


def check(text, *last, **options):
    outcome = profiled(text, *last, **options)
    assert_close(run(outcome.compilation, outcome.arrays), text, outcome.arrays)
    return outcome


def attentions(outcome):
    return [part for schedule in outcome.schedules for part in schedule.parts if part.title == "attention"]


def resized(name, **sizes):
    """The case with other dimensions, given as `_40=64`."""
    return re.sub(r"(?<=[\[,])\d+(?=[\d,]*\])", lambda size: str(sizes.get(f"_{size[0]}", size[0])), source(name))


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *itertools.product(["textbook", "library_grouped", "capped_window"], ["sm_80", "sm_90a"]),
        ("biased_and_padded", "sm_86"),
        ("normalised_last", "sm_90a"),
        ("reshaped_between", "sm_90a"),
        ("repeated_heads", "sm_90a"),
        pytest.param("masked_softmax", "sm_120a", marks=pytest.mark.simulator_only),  # No other GPU runs it.
    ],
)
def test_forward_is_one_kernel(name, arch):
    outcome = check(source(name), arch=arch)
    assert outcome.kinds == ["attention"]
    assert outcome.compilation.buffers.temp_bytes == 0
    assert outcome.total("bank_conflicts") == 0


@needs_ptxas
@needs_nvdisasm
@pytest.mark.parametrize(("arch", "instructions"), [("sm_90a", ["HGMMA", "UTMALDG"]), ("sm_80", ["HMMA", "LDGSTS"])])
def test_full_size_kernels_use_the_tensor_cores_and_do_not_spill(arch, instructions):
    compilation = compiled(resized("backward", _270=4096, _2=16, _64=128), arch, TARGETS[arch].multiprocessors)
    kernels = [sass for sass in sass_of(Outcome(compilation, [])) if "MUFU.EX2" in sass]
    assert len(kernels) == 3
    assert all(instruction in sass for sass in kernels for instruction in instructions)
    assert compilation.buffers.temp_bytes < 2**25  # The scores would take 2**30.


@pytest.mark.parametrize(
    ("name", "arch", "kernels"),
    [
        ("backward", "sm_80", 3),
        ("backward", "sm_90a", 3),
        ("backward_grouped", "sm_90a", 3),
        ("backward_dropout", "sm_86", 2),
        ("dropout", "sm_90a", 1),
        ("causal_dropout", "sm_90a", 1),
        ("difference", "sm_80", 1),
        ("through_logarithm", "sm_80", 1),
        ("over_queries", "sm_80", 2),  # Its dot does not fold the softmax's axis, so it must wait for the sums.
    ],
)
def test_scores_are_recomputed_and_never_written(name, arch, kernels):
    outcome = check(source(name), arch=arch)
    parts = attentions(outcome)
    assert len(parts) == kernels
    problem = parts[0].tiling.problem
    scores = problem.batch * problem.m * problem.n
    assert all(array.size < scores for launch in outcome.launches for array in launch.shape.arrays())


def arrays_of_scores(outcome):
    """How many the launches write."""
    problem = attentions(outcome)[0].tiling.problem
    sizes = [array.size for launch in outcome.launches for array in launch.shape.arrays()]
    return sum(size >= problem.batch * problem.m * problem.n for size in sizes)


@pytest.mark.parametrize(
    ("name", "arch", "written"),
    [
        ("backward_through_maximum", "sm_90a", 0),
        ("maximum_in_the_loss", "sm_80", 0),
        ("backward_sinks", "sm_80", 0),
        ("backward_head_mask", "sm_80", 0),
        ("backward_temperature", "sm_80", 0),
        ("backward_bias", "sm_80", 1),
        ("weights_returned", "sm_90a", 1),
    ],
)
def test_only_scores_that_are_asked_for_are_written(name, arch, written):
    assert arrays_of_scores(check(source(name), arch=arch)) == written


@pytest.mark.parametrize("name", ["over_heads", "logsumexp_returned"])
def test_near_misses_stay_apart(name):
    assert not attentions(check(source(name)))


@pytest.mark.parametrize("engine", ["tma", "ping-pong", "ping-pong-once"])
@pytest.mark.parametrize("name", ["capped_window", "backward"])
def test_tuning_can_try_persistent_blocks_and_ping_pong(name, engine):
    schedules = [schedule for schedule in profiled(source(name)).schedules if schedule.parts[0].title == "attention"]
    options, forced = compiled(source(name)).options, []
    for schedule in schedules:
        choices = [text for text in tilings(schedule, options) if text.split()[0] == engine]
        forced += [(str(part.tiling.problem), text) for part in schedule.parts for text in choices[:1]]
    parts = attentions(check(source(name), tiles=tuple(forced)))
    assert any(str(part.tiling.tiles).split()[0] == engine for part in parts)


def test_a_row_with_only_sinks_gives_zeros():
    assert len(attentions(check(source("leading_sinks"), np.tri(70, k=-5)))) == 1


def test_a_random_mask_is_kept_as_bits():
    assert arrays_of_scores(check(source("backward_random_dropout"), (7, 8), arch="sm_80", multiprocessors=40)) == 0


def test_dropout_of_a_whole_row_of_nan_gives_zeros():
    compilation = compiled(source("dropout"))
    arrays = inputs(compilation)
    arrays[0][0, :2], arrays[3][0, 0] = np.nan, False
    (got,) = run(compilation, arrays)
    assert not got[0, 0].any() and np.isnan(got[0, 1].astype(np.float32)).all()


def test_an_infinite_value_stays_so_against_weights_in_pieces():
    """Equal scores make weights of 1, which one piece holds whole."""
    narrow = "v.0 = bf16[2,210,12] parameter(2)\n v.1 = f32[2,210,12] convert(v.0)"
    outcome = profiled(source("normalised_last").replace("v.1 = f32[2,210,12] parameter(2)", narrow))
    assert attentions(outcome)[0].tiling.problem.products[1].pieces == 2
    queries, _, values = outcome.arrays
    queries[0, :9], values[0, 3, 2], values[1, 200, 5] = 0, np.inf, -np.inf
    (got,), (want,) = run(outcome.compilation, outcome.arrays), evaluate(outcome.compilation.module, outcome.arrays)
    np.testing.assert_allclose(got, want, atol=TOLERANCES["float32"])


def test_scores_that_are_compared_with_their_maximum_are_compared_exactly():
    text = source("normalised_last").replace("ROOT div.11", "div.11")
    ending = """is_top = pred[2,45,210] compare(div.7, sub.6), direction=EQ
        ROOT both = (f32[2,45,12], pred[2,45,210]) tuple(div.11, is_top)}"""
    outcome = profiled("HloModule m\n" + text.split("\n", 1)[1].rstrip().removesuffix("}") + ending)
    outcome.arrays[0] *= 1e-5
    _, is_top = run(outcome.compilation, outcome.arrays)
    assert (is_top.sum(-1) == 1).all()


def test_an_int8_cache():
    assert attentions(check(source("int8_cache"), *np.random.default_rng(1).integers(-128, 128, (2, 2, 300, 64))))


def test_segments_skip_tiles_forward_and_backward():
    segments = np.repeat([1, 2, 3, 4, 0], [128, 120, 136, 125, 3])
    outcome = check(source("backward_segments"), segments, arch="sm_80", multiprocessors=40)
    assert outcome.total("tensor_flops") < 0.6 * sum(map(flops, outcome.launches))


@pytest.mark.parametrize(("fill", "arch"), [(-np.inf, "sm_80"), (-1e9, "sm_90a")])
def test_a_mask_in_an_array_skips_tiles_but_keeps_empty_rows(fill, arch):
    is_seen = abs(np.arange(640)[:, None] - np.arange(640)) < 30
    is_seen[600] = False
    outcome = check(source("added_mask"), np.where(is_seen, 0, fill), arch=arch, multiprocessors=40)
    assert outcome.total("tensor_flops") < 0.8 * sum(map(flops, outcome.launches))


def explained(text, **options):
    return Explanation(compiled(text, multiprocessors=132, **options))


def test_explain_prices_the_tiles_that_a_causal_mask_skips():
    launches = explained(resized("backward", _270=4096, _2=16)).launches
    forward = next(launch for launch in launches if launch.kind == "attention")
    assert 40 < int(forward.skipping.removesuffix("%")) <= 50
    assert forward.us < forward.flops / TARGETS["sm_90a"].tensor_flops_per_us


def test_explain_says_that_data_decides_what_is_skipped():
    assert any("the data" in (launch.skipping or "") for launch in explained(source("added_mask")).launches)


def test_explain_says_why_attention_was_not_fused():
    reasons = [x.reason for x in explained(resized("backward", _270=512).replace("bf16", "f32"), tf32=False).boundaries]
    assert any("not fused as attention, since its products are not for tensor cores" in reason for reason in reasons)


def test_full_precision_is_kept():
    assert not attentions(check(source("normalised_last"), tf32=False))


@pytest.mark.parametrize(
    ("name", "share"), [("capped_window", 0.45), ("backward", 0.7), ("float_mask_of_positions", 0.7)]
)
def test_masked_tiles_are_skipped(name, share):
    outcome = profiled(resized(name, _270=512), arch="sm_80")
    assert outcome.total("tensor_flops") < share * sum(map(flops, outcome.launches))


@pytest.mark.parametrize("lengths", [(1040, 700), (3, 0), (-(2**31), 2**31 - 1)])
def test_decoding_splits_the_keys(lengths):
    outcome = check(source("decoding"), lengths, multiprocessors=16)
    assert [part.blocks for part in attentions(outcome)] == [8]


def test_decoding_reads_only_the_keys_so_far():
    short, long = (
        profiled(source("decoding"), (n, n), multiprocessors=1).total("global_bytes_read") for n in (100, 1040)
    )
    assert short < long / 6


@pytest.mark.parametrize(("name", "arch"), [("finite_fill", "sm_80"), ("backward_offset", "sm_90a")])
def test_fully_masked_rows_are_as_written(name, arch):
    """A whole block's rows are masked. They are uniform under a finite fill, and NaN under -inf."""
    assert attentions(check(source(name), -135, arch=arch))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("name", "length"), [("float_mask", 320), ("integer_mask", 128)])
def test_a_mask_that_is_compared_with_zero_keeps_its_data(name, length, arch):
    assert attentions(check(source(name), np.arange(length) % 3 > 0, arch=arch))


def test_a_softmax_that_masks_its_weights_gives_zeros_for_an_empty_row():
    assert check(source("masked_softmax"), np.tri(80, k=-5)).kinds == ["attention"]


def test_padding_of_a_whole_sequence_gives_nan():
    present = np.arange(150) < np.array([[0], [77]])
    assert check(source("biased_and_padded"), present).kinds == ["attention"]


@pytest.mark.parametrize(
    "passes", [("simplify", "attention"), ("simplify", "attention", "simplify", "cse", "dce", "fusion")]
)
def test_other_pipelines(passes):
    assert attentions(check(resized("textbook", _530=70), passes=passes))


@pytest.mark.parametrize("name", ["masked_softmax", "decoding", "backward_offset"])
def test_the_fusions_are_plain_hlo(name):
    """The reference gives the same for them, and so does compiling them again."""
    compilation = compiled(source(name), multiprocessors=16)
    arrays = inputs(compilation, *{"decoding": [(500, 0)], "backward_offset": [-3]}.get(name, []))
    text = format_module(compilation.schedule.module)
    assert_close(evaluate(graph_of(text), arrays), source(name), arrays)
    assert_close(run(compiled(text), arrays), source(name), arrays)
