import itertools
import operator

import numpy as np
import pytest

from hlocc.diagnostics import CompileError, InputError, InternalError
from hlocc.ir import build, queries
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Module
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes import pipeline
from hlocc.passes.driver import apply_rules, rule, rule_in_context
from hlocc.passes.inline import INLINE
from hlocc.passes.loops.counting import proven_trips
from hlocc.passes.manager import Pass, run_passes
from hlocc.passes.simplify import SIMPLIFY
from hlocc.syntax.parser import parse_module

VECTOR = Shape(DType.F32, (4,))
DEEP = 3000  # Past Python's recursion limit.


def module_of(body, shape=VECTOR):
    return Module("m", build.computation("main", [shape], body))


def negate(x):
    return build.elementwise(Op.NEGATE, x)


def names(passes):
    return [pass_.name for pass_ in passes]


def test_the_observer_sees_each_pass_and_its_rules():
    module, steps = module_of(lambda x: negate(negate(x))), []
    after = run_passes(module, [SIMPLIFY, SIMPLIFY], Options(), observe=steps.append)
    assert [(step.before, step.after, step.changed, step.fired) for step in steps] == [
        (module, after, True, {"twice_inverted": 1}),
        (after, after, False, {}),
    ]


def test_a_pass_runs_again_only_if_it_may_have_something_to_do():
    runs = []

    def watched(name, changes, is_idempotent=False):
        return Pass(name, lambda m, _: runs.append(name) or (m.replace() if changes else m), "", is_idempotent)

    idle, settling, restless = watched("idle", False), watched("settling", True, True), watched("restless", True)
    run_passes(module_of(negate), [idle, idle, settling, idle, settling, restless, restless, settling], Options())
    assert runs == ["idle", "settling", "idle", "restless", "restless", "settling"]


def test_a_pass_that_breaks_the_module_is_named():
    broken = module_of(lambda x: negate(x).replace(shape=Shape(DType.F32, (5,))))
    with pytest.raises(InternalError, match="the pass 'careless' left an invalid module"):
        run_passes(module_of(negate), [Pass("careless", lambda *_: broken, "")], Options(), verify_each=True)


def test_rules_that_never_finish_are_reported():
    @rule(Op.NEGATE)
    def restless(node):
        return node.replace()

    with pytest.raises(InternalError, match="restless"):
        apply_rules(module_of(negate), [restless], Options())


def test_use_counts_follow_the_rewrites():
    seen = []

    @rule(Op.ADD)
    def keep_first(node):
        return node.operands[0]

    @rule_in_context(Op.ABS)
    def look(node, context):
        seen.append(context.has_one_use(node.operands[0]))

    def body(x, also_returned):
        shared = negate(x)
        result = build.elementwise(Op.ABS, build.elementwise(Op.ADD, shared, build.elementwise(Op.SIN, shared)))
        return build.tuple_([result, shared]) if also_returned else result

    for also_returned in (False, True):
        seen.clear()
        apply_rules(module_of(lambda x, both=also_returned: body(x, both)), [keep_first, look], Options())
        assert set(seen) == {not also_returned}


def test_new_instructions_keep_the_place_and_the_metadata():
    module = parse_module("""HloModule m
        ENTRY e {
          x = f32[4] parameter(0)
          c = f32[] constant(2)
          b = f32[4] broadcast(c), dimensions={}
          ROOT half = f32[4] divide(x, b), metadata={op_name="halve"}
        }""")
    root = SIMPLIFY.run(module, Options()).entry.root
    assert (root.op, root.name) == (Op.MULTIPLY, "half")
    for node in (root, root.operands[1]):
        assert (node.span.line, node.extra("metadata")) == (6, '{op_name="halve"}')


def test_elided_constants_are_neither_folded_nor_merged():
    module = parse_module("""HloModule m
        ENTRY e {
          a = f32[4] constant({...})
          b = f32[4] constant({...})
          ROOT sum = f32[4] add(a, b)
        }""")
    options = Options(passes=("simplify", "fold-constants", "cse"))
    assert run_passes(module, pipeline.optimising(options), options) is module


def test_long_chains_do_not_recurse():
    def chain(x):
        x = build.transpose(x, (1, 0))
        for _ in range(DEEP):
            x = build.elementwise(Op.SIN, negate(negate(x)))
        return build.transpose(x, (1, 0))

    options = Options(passes=("cse", "dce", "fold-constants", "merge-dots", "reshape-mover", "simplify"))
    after = run_passes(module_of(chain, Shape(DType.F32, (2, 3))), pipeline.optimising(options), options)
    assert [node.op for node in after.entry.instructions] == [Op.PARAMETER] + [Op.SIN] * DEEP


def nested_calls(depth, calls_per_level):
    callee = build.computation("leaf", [VECTOR], negate)
    for level in range(depth):
        parameter = x = build.parameter(0, VECTOR)
        for _ in range(calls_per_level):
            x = build.make(Op.CALL, [x], calls=[callee])
        callee = Computation.of(f"level{level}", [parameter], negate(x))
    return Module("m", callee)


def test_deep_calls_are_inlined():
    assert len(INLINE.run(nested_calls(DEEP, 1), Options()).entry.instructions) == DEEP + 2


def test_calls_that_multiply_are_refused():
    with pytest.raises(CompileError, match="over 2,000,000 instructions"):
        INLINE.run(nested_calls(60, 2), Options())


def test_passes_are_chosen_and_disabled():
    assert names(pipeline.optimising(Options(passes=("cse", "inline", "cse")))) == ["cse", "inline", "cse"]
    assert "simplify" not in names(pipeline.pipeline(Options(disabled_passes=("simplify",))))
    assert pipeline.pipeline(Options(passes=())) == [*pipeline.PREPARING, *pipeline.FINISHING]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(passes=("simplfy",)), "unknown pass 'simplfy'; did you mean 'simplify'"),
        (Options(disabled_passes=("zzz",)), "unknown pass 'zzz'; 'hlocc dump-passes --list'"),
        (Options(disabled_passes=("inline",)), "'inline' cannot be disabled"),
    ],
)
def test_bad_choices_of_passes(options, message):
    with pytest.raises(InputError, match=message):
        pipeline.pipeline(options)


def counted_loop(dtype, start, direction, stop, op, step):
    scalar = [Shape(dtype)]
    condition = build.computation("c", scalar, lambda i: build.compare(direction, i, build.constant(stop, dtype)))
    body = build.computation("b", scalar, lambda i: build.elementwise(op, i, build.constant(step, dtype)))
    return build.while_(build.constant(start, dtype), condition, body)


@pytest.mark.parametrize("dtype", [DType.S8, DType.U8], ids=str)
@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE", "EQ", "NE"])
def test_a_trip_count_is_found_exactly_when_the_counter_does_not_wrap(dtype, direction):
    info, holds = np.iinfo(dtype.numpy), getattr(operator, direction.lower())
    values = [info.min, 1, 7, 8, info.max - 1, info.max]
    for start, stop, step, op in itertools.product(values, values, [0, 1, 3], [Op.ADD, Op.SUBTRACT]):
        counters = [start + trip * (step if op is Op.ADD else -step) for trip in range(257)]
        in_range = itertools.takewhile(lambda i: info.min <= i <= info.max, counters)
        expected = next((trip for trip, i in enumerate(in_range) if not holds(i, stop)), None)
        assert proven_trips(counted_loop(dtype, start, direction, stop, op, step)) == expected


@pytest.mark.parametrize(
    ("config", "trips"),
    [
        ('{"known_trip_count":{"n":"8"}}', 8),
        ('{"known_init_step":{"init":"0"}, "known_trip_count": {"n": 12}}', 12),
        (r'"{\"known_trip_count\":{\"n\":\"3\"}}"', 3),
        ('{"n":"8"}', None),
    ],
)
def test_trip_count_spellings(config, trips):
    loop = counted_loop(DType.S32, 0, "LT", 8, Op.ADD, 1)
    assert queries.trip_count(loop.with_extra("backend_config", config)) == trips


def test_scalar_constant_through_a_fusion_parameter():
    body = build.computation("f", [VECTOR], lambda p: build.reshape(build.make(Op.COPY, [p]), (2, 2)))
    fusion = build.fusion([build.full(3, VECTOR)], body)
    assert queries.scalar_constant(body.root, fusion) == 3
    assert queries.scalar_constant(body.root) is None
    assert queries.scalar_constant(build.constant([1, 2], DType.F32)) is None


def test_reducers_are_recognised_and_compared():
    def reducer(name, body):
        return build.computation(name, [Shape(DType.F32)] * 2, body)

    plus = reducer("plus", lambda a, b: build.elementwise(Op.ADD, a, b))
    twice = reducer("twice", lambda a, b: build.elementwise(Op.ADD, a, a))
    minus = build.reducer(Op.SUBTRACT, DType.F32)
    assert [queries.reducer_op(x) for x in (plus, twice, minus)] == [Op.ADD, None, None]
    assert queries.structural_key(plus) == queries.structural_key(build.reducer(Op.ADD, DType.F32))
    others = (plus, twice, minus, build.reducer(Op.ADD, DType.F64))
    assert len({queries.structural_key(x) for x in others}) == 4
