"""Loops and conditionals inside kernels."""

import numpy as np
import pytest

import hlocc
from hlocc.compiler import Compilation
from hlocc.diagnostics import InternalError
from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Module
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_module
from hlocc.ir.queries import reason_outside
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.kernel.steps import Barrier, While, steps_of, with_bodies
from hlocc.kernel.verifier import verify
from hlocc.lowering.launches import launching
from hlocc.options import Options
from hlocc.passes.legalise.linear_algebra.matrices import first_largest, loop
from hlocc.reference.evaluator import evaluate
from tests.kernels.harness import Outcome, check, small_integers
from tests.support import graph_of


def run(function, *dims, arrays=None):
    """Of s32 arrays, which no order of summation changes."""

    def results(*parameters):
        return build.one_or_tuple([x.node for x in function(*map(Term, parameters))])

    module = Module("m", build.computation("main", [Shape(DType.S32, x) for x in dims], results))
    compilation = Compilation(graph_of(format_module(module)), Options(), verify_each=True)
    arrays = arrays or small_integers(module)
    got = hlocc.load(compilation.emit("program")).run(arrays, "sim", sanitize=True)
    for ours, wanted in zip(got, evaluate(module, arrays), strict=True):
        np.testing.assert_array_equal(ours, wanted)
    return Outcome(compilation, arrays)


def while_(state, goes_on, step):
    start = build.tuple_([x.node for x in state])

    def on_state(name, function):
        return build.computation(name, [start.shape], lambda x: function(*map(Term, build.elements(x))))

    condition = on_state("condition", lambda *x: goes_on(*x).node)
    body = on_state("body", lambda *x: build.tuple_([y.node for y in step(*x)]))
    return [Term(x) for x in build.elements(build.while_(start, condition, body))]


def reasons(outcome):
    nodes = (x for computation in outcome.compilation.schedule.module.computations for x in computation.instructions)
    return " ".join(filter(None, map(reason_outside, nodes)))


def centred(x):
    return x - x.sum([1]).repeat(1, x.dims[1])


def spread(flags, like):
    return flags.broadcast(like.dims, [0])


def any_of(flags):
    return flags.reduce(Op.OR, False, [0])


@pytest.mark.parametrize(("dims", "kind"), [((300, 3), "thread"), ((5, 700), "block"), ((3, 70, 9), "block")])
def test_a_loop_with_a_reduction_is_one_kernel(dims, kind):
    outcome = run(lambda x: loop("l", 20, [x + 1], lambda i, x: [centred(x) + x.reverse(1) + i]), dims)
    assert outcome.kinds == [f"loop in a {kind}"]


@pytest.mark.parametrize("dims", [(20, 70), (20, 3, 200)])
@pytest.mark.parametrize("trips", [20, 18])
def test_a_scan_writes_its_stack_straight_to_memory(dims, trips):
    def step(i, total, stack, xs):
        total = (centred(total) if total.rank > 1 else total) * 3 + xs.at(0, 19 - i)
        return [total, stack.updated(0, 19 - i, total)]

    outcome = run(lambda xs: loop("l", trips, [xs.at(0, 0), xs.lift(7).broadcast(dims)], step, [xs]), dims)
    (part,) = outcome.schedules[0].parts
    assert len(outcome.launches) == 1
    assert len(outcome.schedules[0].writers[1]) == (1 if trips == 20 else 2)  # No fill, if the trips cover it.
    assert part.memory.bytes < outcome.arrays[0].nbytes / 4


def test_nested_loops_conditionals_products_and_large_constants():
    table = np.arange(100 * 100).reshape(100, 100) % 5 - 2

    def product(x):
        return build.dot(x, build.constant(table, DType.S32), attrs.Dot((), (1,), (), (0,)))

    def rotated(x):
        return loop("inner", 17, [Term(x)], lambda j, x: [x.updated(1, j, x.at(1, j + 1) + first_largest(x, 1))])[
            0
        ].node

    def step(i, x):
        branches = [build.computation("branch", [x.node.shape], f) for f in (product, rotated, lambda x: x)]
        return [Term(build.conditional((i % 4).node, [x.node] * 3, branches))]

    assert run(lambda x: loop("outer", 6, [x], step), (4, 100)).kinds == ["loop in a block"]


def collatz(masked=True, counts_trips=False):
    def step(trips, x, steps):
        following = (x / 2).where((x % 2).equals(0), x * 3 + 1).where(x > 1, x)
        return [trips + 1, following, (steps + 1).where(x > 1, steps) if masked else steps + 1]

    def function(x):
        state = [x.lift(0), abs(x) * 9, x * 0]
        trips, _, steps = while_(state, lambda trips, x, _: any_of(x > 1) & (trips < 50), step)
        return [steps, trips] if counts_trips else [steps]

    return function


def test_lanes_of_a_vmapped_while_stop_on_their_own():
    assert run(collatz(), (70_001,)).kinds == ["loop in a thread"]


@pytest.mark.parametrize("function", [collatz(masked=False), collatz(counts_trips=True)])
def test_lanes_go_on_together_if_stopping_would_show(function):
    assert "a lane that has finished might still change" in reasons(run(function, (70_001,)))


def test_lanes_go_on_together_if_the_number_of_trips_chooses_a_branch():
    def function(x):
        state = [Term.constant(False, DType.PRED), abs(x)]
        is_odd, x = while_(state, lambda _, x: any_of(x > 0), lambda is_odd, x: [~is_odd, (x - 1).where(x > 0, x)])
        branches = [build.computation("branch", [x.node.shape], lambda y, n=n: (Term(y) + n).node) for n in (1, 2)]
        return [Term(build.conditional(is_odd.node, [x.node] * 2, branches))]

    assert "a lane that has finished might still change" in reasons(run(function, (70_000,)))


@pytest.mark.parametrize(("first_limit", "is_proved"), [(0, True), (2, False)])
def test_a_carried_flag_must_be_the_condition(first_limit, is_proved):
    def step(going, x):
        return [going & (x - 1 > 0), (x - 1).where(going, x)]

    def function(x):
        state = [x.lift(0), x > first_limit, x]
        return while_(state, lambda i, _, x: any_of(x > 0) & (i < 9), lambda i, *rest: [i + 1, *step(*rest)])[2:]

    assert (not reasons(run(function, (70_000,)))) == is_proved


def test_a_loop_that_mixes_a_large_state_says_why_it_stays_outside():
    outcome = run(lambda x: loop("l", 20, [x], lambda i, x: [x + x.reverse(0)]), (70_000,))
    assert "mixes the 70000 parts of the state" in reasons(outcome)


def test_the_verifier_sees_a_race_between_trips():
    outcome = run(lambda x: loop("l", 20, [x], lambda i, x: [x + x.reverse(1)]), (2, 700))
    (part,) = outcome.schedules[0].parts
    assert "repeat:" in outcome.compilation.emit("schedule")
    barriers = steps_of(Barrier, steps_of(While, part.lowered))
    assert len(barriers) == 2
    for barrier in barriers:

        def without(steps, barrier=barrier):
            return tuple(with_bodies(step, without) for step in steps if step is not barrier)

        with pytest.raises(InternalError, match=r"race|still be in use"):
            verify(without(part.lowered), part.threads, part.memory, Options().target)


def test_the_counter_of_a_loop_that_stays_outside_takes_no_launch():
    def step(i, x, stack):
        once = (x + x.reverse(0) + i).reshape((300, 300))
        twice = (once + once.sum([1]).repeat(0, 300)).reshape(x.dims)
        return [twice.reverse(0) - i, stack.updated(0, i, twice)]

    outcome = run(lambda x: loop("l", 3, [x, x.lift(0).broadcast((3, 90_000))], step), (90_000,))
    (body,) = (node.calls[1] for node in outcome.compilation.schedule.module.entry.callers if node.op is Op.WHILE)
    launches = [node for node, _ in launching(body)]
    assert len(launches) > 1 and all(node.shape.bytes > 8 for node in launches)


def test_a_loop_that_starts_from_a_scan_leaves_its_carry_unused():
    state = "(s32[], f32[65], s32[])"
    parts = (
        f"s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] get-tuple-element(s), index=2"
    )
    before = f"""goes_on {{ {parts}  ROOT c = pred[] compare(i, n), direction=LT }}
    step {{ {parts}  y = f32[65] get-tuple-element(s), index=1  z = f32[65] add(y, y)
      one = s32[] constant(1)  j = s32[] add(i, one)  ROOT t = {state} tuple(j, z, n) }}"""
    body = f"""x = bf16[65] parameter(0)  n = s32[] parameter(1)  lowest = bf16[] constant(-inf)
      peaks = bf16[65] reduce-window(x, lowest), window={{size=65 pad=64_0}}, to_apply=maximum_bf16
      y = f32[65] convert(peaks)  first = s32[] constant(-4)  s = {state} tuple(first, y, n)
      w = {state} while(s), condition=goes_on, body=step
      last = f32[65] get-tuple-element(w), index=1
      ROOT r = f32[65] negate(last)"""
    assert not reasons(check(body, before=before))
