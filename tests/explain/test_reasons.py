"""Each cause for which two launches stay apart, on a module that has it."""

import re
from itertools import pairwise

import pytest

from hlocc.options import Options
from hlocc.passes.fusion import judge
from hlocc.tiling.cost import LAUNCH_US
from tests.explain.support import ALL_REDUCE, LOOP, MATMUL, explained, module

CHAIN = module("x = f32[4096] parameter(0)\n e = f32[4096] exponential(x)\n ROOT y = f32[4096] sine(e)")


def reasons(text, **options):
    """By the first words of the two names."""
    pairs = explained(text, **options).boundaries
    return {(pair.producer.split(".")[0], pair.consumer.split(".")[0]): pair for pair in pairs}


def test_one_kernel_has_no_boundary():
    assert reasons(CHAIN) == {}


@pytest.mark.parametrize("options", [{"disabled_passes": ("fusion",)}, {"passes": ("cse",)}])
def test_the_pass_is_switched_off(options):
    pair = reasons(CHAIN, **options)["e", "y"]
    assert (pair.cause, pair.bytes) == ("disabled", 4 * 4096)
    together, *apart = map(float, re.findall(r"([\d.]+) us", pair.reason))
    assert together < sum(apart) and pair.gain_us == pytest.approx(sum(apart) - together, abs=0.05)


def test_a_pair_is_found_through_a_bitcast():
    text = module("""x = f32[4096] parameter(0)
      e = f32[4096] exponential(x)
      square = f32[64,64] reshape(e)
      ROOT y = f32[64,64] sine(square)""")
    assert reasons(text, passes=())["e", "y"].cause == "disabled"


def test_a_refusal_names_the_instructions_of_its_own_layer():
    dots = [f"{name} = bf16[512,512] dot({x}, w), {MATMUL}" for x, name in pairwise("xabcd")]
    found = reasons(module("\n".join(["x = bf16[512,512] parameter(0)", "w = bf16[512,512] parameter(1)", *dots])))
    assert list(found) == [("a", "b"), ("b", "c"), ("c", "d")]
    for pair, boundary in found.items():
        named = set(re.findall(r"'(\w)'", boundary.reason))
        assert boundary.cause == "refused" and named and named <= set(pair)


def test_a_third_launch_between_them():
    text = module("""x = f32[64] parameter(0)
      first = f32[64] exponential(x)
      middle = f32[64] custom-call(first), custom_call_target="mine"
      ROOT last = f32[64] add(first, middle)""")
    found = reasons(text)
    assert found["first", "last"].cause == "dependency" and "'middle'" in found["first", "last"].reason
    assert found["first", "middle"].cause == "not a kernel" and '"mine"' in found["first", "middle"].reason


def test_a_barrier_on_a_tuple_keeps_its_parts_apart():
    text = module("""x = f32[64] parameter(0)
      z = f32[64] custom-call(x), custom_call_target="mine"
      e = f32[64] exponential(x)
      both = (f32[64], f32[64]) tuple(e, z)
      fence = (f32[64], f32[64]) opt-barrier(both)
      held = f32[64] get-tuple-element(fence), index=0
      ROOT y = f32[64] sine(held)""")
    found = reasons(text)
    assert list(found) == [("e", "y")]
    assert found["e", "y"].cause == "barrier" and "'fence'" in found["e", "y"].reason


def test_a_limit(monkeypatch):
    monkeypatch.setattr(judge, "MAX_INSTRUCTIONS", 1)
    text = module("x = f32[64] parameter(0)\n e = f32[64] exponential(x)\n ROOT y = f32[64] reverse(e), dimensions={0}")
    assert reasons(text)["e", "y"].reason == "together they have 2 instructions, over the limit of 1"


def test_a_split_reduction_would_leave_multiprocessors_idle():
    text = module("""x = f32[16777216] parameter(0)
      zero = f32[] constant(0)
      ROOT y = f32[] reduce(x, zero), dimensions={0}, to_apply=add""")
    (pair,) = explained(text).boundaries
    assert pair.cause == "slower" and "132 SMs idle" in pair.reason
    assert (pair.gain_us, pair.advice) == (0, "Nothing is to be gained by fusing them.")


def test_a_costly_value_would_be_recomputed():
    costly = "\n".join(f"v{i + 1} = f32[8192] sine(v{i})" for i in range(8))
    text = module(f"""v0 = f32[8192] parameter(0)
      {costly}
      ROOT y = f32[8192,8192] broadcast(v8), dimensions={{0}}""")
    (pair,) = explained(text).boundaries
    assert pair.cause == "slower" and "recomputed" in pair.reason


def test_a_loop_that_is_not_one_kernel_says_why():
    found = reasons(LOOP.replace("4096", "4194304").replace("sine(v)", "reverse(v), dimensions={0}"))
    assert "mixes the 4194304 parts of the state" in found["start", "loop"].reason


def test_loops_and_collectives_are_no_kernels():
    assert "is a loop" in reasons(LOOP, disabled_passes=("fuse-loops",))["start", "loop"].reason
    found = reasons(ALL_REDUCE)
    assert list(found) == [("local", "total"), ("total", "y")]
    assert all("between ranks (all-reduce)" in pair.reason and pair.bytes == 4 << 20 for pair in found.values())


def test_a_reason_has_both_lines_the_gain_and_a_cure():
    text = module("""x = f32[4096,4096] parameter(0)
      e = f32[4096,4096] exponential(x), metadata={source_file="m.py" source_line=1}
      fence = f32[4096,4096] opt-barrier(e)
      n = f32[4096,4096] negate(fence), metadata={source_file="m.py" source_line=2}
      ROOT y = f32[4096,4096] sine(n), metadata={source_file="m.py" source_line=3}""")
    (pair,) = explained(text).boundaries
    assert (pair.array, pair.producer_source, pair.consumer_source) == ("e", "m.py:1", "m.py:2")
    assert pair.gain_us == pytest.approx(LAUNCH_US + 2 * 4 * 4096**2 / Options().target.bytes_per_us, abs=0.01)
    assert pair.advice.startswith("Try to remove it")
