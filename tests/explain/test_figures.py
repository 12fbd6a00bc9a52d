"""Launches and memory, against figures worked out by hand and against the compiler's own totals."""

import pytest

from hlocc.tools.explain.diffs import diff
from tests.explain.support import ALL_REDUCE, LOOP, MATMUL, TWO_LAYERS, explained, module
from tests.support import ROOT, SHARED, needs_shared

MIB = 1 << 20


def test_a_product():
    first, second = explained(TWO_LAYERS).launches
    assert (first.flops, first.traffic_bytes, first.runs) == (2 * 256**3, 3 * 4 * 256**2, 1)
    assert (list(first.ops), first.results, second.source) == (["dot", "tanh"], ("f32[256,256]",), "model.py:5")


def test_a_launch_in_a_counted_loop_runs_on_each_trip():
    launches = explained(LOOP, disabled_passes=("fuse-loops",)).launches
    assert sum(launch.runs * launch.ops.get("sine", 0) for launch in launches) == 101


def test_a_collective_sends_what_a_ring_would():
    (launch,) = [launch for launch in explained(ALL_REDUCE).launches if launch.kind == "all-reduce"]
    assert (launch.communicated_bytes, launch.bound, launch.results) == (6 * MIB, "network", ("f32[1024,1024]",))
    assert launch.us > 6 * MIB / 450e3  # An H100's NVLink carries 450 GB/s each way.


def test_without_metadata_the_source_is_the_line_of_the_hlo():
    text = module("x = f32[64] parameter(0)\n\n ROOT y = f32[64] sine(x)")
    line = next(number for number, line in enumerate(text.splitlines(), 1) if "sine" in line)
    assert explained(text).launches[0].source == f"<input>:{line}"


def test_the_peak_of_a_chain_of_products():
    text = module(f"""x = f32[1024,1024] parameter(0)
      up = f32[1024,4096] parameter(1)
      down = f32[4096,1024] parameter(2)
      wide = f32[1024,4096] dot(x, up), {MATMUL}, metadata={{source_file="m.py" source_line=1}}
      narrow = f32[1024,1024] dot(wide, down), {MATMUL}, metadata={{source_file="m.py" source_line=1}}
      ROOT y = f32[1024,1024] dot(narrow, x), {MATMUL}""")
    memory = explained(text, disabled_passes=("split-folds",)).memory
    assert [size // MIB for size in memory.live_bytes] == [36 + 16, 36 + 16 + 4, 36 + 4 + 4]
    assert [(buffer.name, buffer.role) for buffer in memory.at_peak[2:]] == [
        ("wide", "temporary"),
        ("x", "parameter"),
        ("narrow", "temporary"),
    ]
    assert memory.by_source()[0] == ("m.py:1", 20 * MIB, 2)


@pytest.mark.parametrize(("header", "arrays"), [("", 2), (", input_output_alias={ {}: (0, {}, may-alias) }", 1)])
def test_a_donated_parameter_and_its_result_are_counted_once(header, arrays):
    text = module("x = f32[1024] parameter(0)\n ROOT y = f32[1024] sine(x)", header=header)
    assert explained(text).memory.live_bytes == (arrays * 4096,)


def check_against_the_compiler(explanation):
    memory, stats = explanation.memory, explanation.compilation.stats
    assert explanation.summary["cost_model_us"] == pytest.approx(stats["cost_model_us"], abs=0.3)
    assert explanation.summary["flops"] == stats["executed"]["flops"]
    assert sum(buffer.bytes for buffer in memory.at_peak) == max(memory.live_bytes)
    assert max(memory.live_bytes) <= sum(memory.allocated_bytes.values())
    for boundary in explanation.boundaries:
        assert len(boundary.reason.split()) >= 8 and boundary.advice and "fusible" not in boundary.reason
        assert {boundary.producer, boundary.consumer} <= set(memory.steps)


@pytest.mark.parametrize("name", ["collatz", "embedding", "softmax"])
def test_a_sample(name):
    check_against_the_compiler(explained((ROOT / "samples" / f"{name}.hlo").read_text()))


@needs_shared
def test_the_full_train_step():
    explanation = explained((SHARED / "workloads/full/train_step.hlo").read_text())
    check_against_the_compiler(explanation)
    sizes = [buffer.bytes for buffer in explanation.memory.at_peak]
    assert len(sizes) >= 5 and sizes == sorted(sizes, reverse=True)
    assert explanation.memory.at_peak[0].shape.endswith("32000]")  # The logits.
    assert len(explanation.boundaries) > len(explanation.launches)


def test_a_diff_shows_changes_in_place_and_no_reordering():
    def lines(text):
        return [("f {", word) for word in text.split()]

    assert diff(lines("a b c d"), lines("d c b a")) == []
    assert diff(lines("a b c d e f g"), lines("a b c D e f g")) == ["@ f", " b", " c", "-d", "+D", " e", " f"]
    assert diff(lines("a b"), lines("b")) == ["@ f", "-a", " b"]
