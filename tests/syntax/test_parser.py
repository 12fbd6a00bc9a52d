"""What valid text means."""

import gc
from pathlib import Path

import pytest

from hlocc.ir import attrs
from hlocc.ir.metadata import op_name, source_location
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_module
from hlocc.ir.shapes import Layout
from hlocc.ir.verifier import verify
from hlocc.syntax.parser import parse_module

TEXT = Path(__file__).with_name("every_form.hlo").read_text()
MODULE = parse_module(TEXT)
NODES = {node.name: node for node in MODULE.entry.instructions}


def test_the_sample_is_valid():
    verify(MODULE)


def test_header():
    assert (MODULE.name, MODULE.replica_count, MODULE.extras) == ("every_form", 4, (("is_scheduled", "true"),))
    assert MODULE.aliases == (attrs.Alias((0,), 0, (), "may-alias"),)


def test_shapes():
    assert NODES["x"].shape.layout == Layout((0, 1), "T(2,128)S(1)")
    assert str(NODES["bounded"].shape) == "(s32[<=3], (pred[], token[]))"
    assert str(NODES["total"].shape) == "f32[]"


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("dot", attrs.Dot((), (1,), (), (1,), ("high", "default"))),
        ("padded", attrs.Padding((attrs.PadDim(1, 1, 0), attrs.PadDim(-1, 1, 1)))),
        ("cut", attrs.Slice((range(1), range(1, 4, 2)))),
        ("pooled", attrs.Windowed((attrs.WindowDim(2, 1), attrs.WindowDim(2, 2)))),
        ("picked", attrs.Gather((1,), (0,), (0,), 1, (1, 4))),
        ("sorted", attrs.Sort((1,), is_stable=True)),
        ("moved", attrs.Collective(source_target_pairs=((0, 1), (1, 0)))),
        ("called", attrs.CustomCall("café", output_to_operand_aliasing=(attrs.Alias((), 0),))),
        (
            "convolved",
            attrs.Convolution(
                attrs.DimLabels((0, 1, 2), (0, 1, 2), (0, 2, 1)), (attrs.WindowDim(4, 2, 0, 1, reversed=True),)
            ),
        ),
    ],
)
def test_typed_attributes(name, record):
    assert NODES[name].attrs == record


def test_other_attributes_stay_as_text():
    assert NODES["called"].extras == (("backend_config", '{"a":{"b":["}"]}}'),)


def test_control_predecessors_and_spans():
    padded = NODES["padded"]
    assert padded.after == (NODES["dot"], NODES["at"])
    assert TEXT.splitlines()[padded.span.line - 1][padded.span.column - 1 :].startswith("padded = ")
    assert all(node.span for computation in MODULE.computations for node in computation.instructions)


def test_instructions_and_computations_written_in_place():
    assert [operand.op for operand in NODES["total"].operands] == [Op.NEGATE, Op.CONSTANT]
    assert NODES["total"].calls[0].root.op is Op.MAXIMUM


def test_async_shorthand():
    begun = NODES["begun"]
    assert (begun.op, NODES["ended"].op, begun.calls[0].root.op) == (Op.ASYNC_START, Op.ASYNC_DONE, Op.NEGATE)
    assert begun.extra("async_execution_thread") == '"side"'


@pytest.mark.parametrize(
    ("spelling", "groups"),
    [
        ("{}", ()),
        ("{{0, 2}, {1,3}}", ((0, 2), (1, 3))),
        ("[2,3]<=[6]", ((0, 1, 2), (3, 4, 5))),
        ("[3,2]<=[2,3]T(1,0)", ((0, 3), (1, 4), (2, 5))),
        ("mesh['a'=2,'b'=3] {'b'}", ((0, 1, 2), (3, 4, 5))),
        ("mesh['a'=2,'b'=3] {'a'}", ((0, 3), (1, 4), (2, 5))),
        ("mesh['a'=2,'b'=2] {'b','a'}", ((0, 2, 1, 3),)),
        ("mesh['a'=1,'b'=2] {'a'}", ((0,), (1,))),
        ("mesh['a'=4] {'a':(1)2}", ((0, 2), (1, 3))),
        ("mesh['a'=4] {'a':(2)2}", ((0, 1), (2, 3))),
        ("mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {'b'}", ((3, 1), (2, 0))),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", ((0, 2), (1, 3))),
    ],
)
def test_replica_groups(spelling, groups):
    text = f"x = f32[6] parameter(0)\ny = f32[6] all-to-all(x), replica_groups={spelling}, dimensions={{0}}"
    assert parse_module(text).entry.root.attrs == attrs.Collective(replica_groups=groups, dimensions=(0,))


@pytest.mark.parametrize(("order", "total"), [("type=TOTALORDER", True), ("order=TOTAL", True), ("type=FLOAT", False)])
def test_comparison_order(order, total):
    root = parse_module(f"x = f32[] parameter(0)\ny = pred[] compare(x, x), direction=GE, {order}").entry.root
    assert root.attrs == attrs.Comparison("GE", total)


def test_the_one_token_route_and_the_part_by_part_route_agree():
    assert format_module(parse_module(TEXT.replace("(x", "( /* no longer plain */ x"))) == format_module(MODULE)


def test_a_line_cut_from_a_dump_gets_parameters():
    entry = parse_module("%c = f32[2]{0} subtract(f32[2]{0} %b, f32[2]{0} %a)").entry
    assert [node.name for node in entry.parameters] == ["b", "a"]
    assert entry.root.operands == entry.parameters


def test_a_long_chain():
    lines = ["v0 = f32[] parameter(0)", *(f"v{i + 1} = f32[] negate(v{i})" for i in range(3000))]
    assert format_module(parse_module("\n".join(lines))).count("negate") == 3000


def test_the_collector_is_left_running():
    parse_module(TEXT)
    assert gc.isenabled()


def test_metadata():
    assert op_name(NODES["dot"]) == 'jit(f)/dot"}'
    assert source_location(MODULE, NODES["dot"]) == "model.py:12"  # The innermost frame is a library's.
    assert source_location(MODULE, NODES["cut"]) == "net.py:5"
    assert (op_name(NODES["x"]), source_location(MODULE, NODES["x"])) == (None, None)


def test_frames_whose_parents_are_numbered_as_they_are():
    text = TEXT
    for number in (1, 2, 3):
        text = text.replace(f"parent_frame_id={number}", f"parent_frame_id={number - 1}")
    assert source_location(parse_module(text), NODES["dot"]) == "model.py:12"


@pytest.mark.parametrize(
    "attributes",
    [
        ', dimensions={0}, to_apply=%sum, metadata={op_name="a}, b={(" source_line=3}',
        ', to_apply=sum, backend_config={"a":{"b":"\\""}}, dimensions={0}',
        ", dimensions={0}, to_apply={a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b)}",
    ],
)
def test_attributes_read_the_same_inside_an_instruction_token_and_after_it(attributes):
    def parsed(gap):
        return parse_module(f"""
sum {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}}
ENTRY main {{
  x = f32[4] parameter(0){gap}, metadata={{op_name="x"}}
  zero = f32[] constant(0)
  ROOT y = f32[] reduce(x, zero){gap}{attributes}
}}""")

    assert format_module(parsed("")) == format_module(parsed(" "))
    assert parsed("").entry.root.calls[0].root.op.spelling == "add"
