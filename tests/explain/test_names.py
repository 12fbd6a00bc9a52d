"""Instructions and arrays go by the names in the user's file, whatever the passes did to them."""

import json

import pytest

from tests.explain.support import LOOP, MATMUL, explain, module, pack

TEXT = module(
    f"""x = f32[256,256] parameter(0)
  first = f32[256,256] dot(x, x), {MATMUL}
  again = f32[256,256] dot(x, x), {MATMUL}
  apart = f32[256,256] custom-call(again), custom_call_target="mine"
  idle = f32[256,256] sine(x)
  once = f32[256,256] call(apart), to_apply=bend, metadata={{op_name="f/bend" source_file="m.py" source_line=7}}
  turned = f32[256,256] transpose(once), dimensions={{1,0}}
  back = f32[256,256] transpose(turned), dimensions={{1,0}}
  held = f32[256,256] custom-call(back), custom_call_target="mine"
  twice = f32[256,256] call(held), to_apply=bend, metadata={{op_name="f/bend" source_file="m.py" source_line=8}}
  ROOT both = (f32[256,256], f32[256,256]) tuple(first, twice)""",
    before='bend { v = f32[256,256] parameter(0)  ROOT bent = f32[256,256] tanh(v), metadata={op_name="tanh"} }',
)


@pytest.fixture(scope="module")
def page():
    return explain("-", "-o", "-", stdin=TEXT).stdout


@pytest.mark.parametrize(
    ("name", "removed_by", "launches"),
    [
        ("first", None, ["first.fusion"]),
        ("again", "cse", ["first.fusion"]),
        ("x", None, ["first.fusion"]),
        ("bent", None, ["bent.fusion", "bent.fusion.1"]),
        ("once", "inline", ["bent.fusion", "bent.fusion.1"]),
        ("back", "simplify", ["bent.fusion", "bent.fusion.1"]),
        ("held", None, ["held"]),
    ],
)
def test_an_instruction_leads_to_its_launches(page, name, removed_by, launches):
    (found,) = [entry for entry in pack(page, "index") if entry["name"] == name]
    assert (found["removed_by"], found["launches"]) == (removed_by, launches)


def test_what_nothing_uses_leads_nowhere(page):
    (found,) = [entry for entry in pack(page, "index") if entry["name"] == "idle"]
    assert found["removed_by"] and not found["launches"]


def test_each_copy_of_a_function_has_the_line_of_its_call(page):
    report = pack(page, "report")
    calls = [(launch["source"], launch["op_name"]) for launch in report["launches"] if "tanh" in launch["ops"]]
    assert calls == [("m.py:7", "f/bend/tanh"), ("m.py:8", "f/bend/tanh")]
    assert {("bent", "m.py:7"), ("bent-2", "m.py:8")} <= {(b["name"], b["source"]) for b in report["memory"]["buffers"]}


def test_a_loop_of_a_library_has_the_line_of_its_call():
    loop = """more { s = f32[] parameter(0)  top = f32[] constant(9)  ROOT m = pred[] compare(s, top), direction=LT }
      trip { s = f32[] parameter(0)  ROOT grown = f32[] exponential(s), metadata={op_name="while/body/exp"} }
      search { s = f32[] parameter(0)
        ROOT w = f32[] while(s), condition=more, body=trip, metadata={op_name="while"} }"""
    call = (
        'x = f32[] parameter(0)  ROOT y = f32[] call(x), to_apply=search, metadata={source_file="m.py" source_line=3}'
    )
    launches = json.loads(explain("-", "--json", stdin=module(call, before=loop)).stdout)["launches"]
    assert {launch["source"] for launch in launches if "exponential" in launch["ops"]} == {"m.py:3"}


def test_the_condition_of_a_counted_loop_leads_to_the_loop():
    page = explain("-", "-o", "-", "--disable-pass", "fuse-loops", stdin=LOOP).stdout
    (found,) = [entry for entry in pack(page, "index") if entry["name"] == "less"]
    assert found["launches"] == ["loop"]
