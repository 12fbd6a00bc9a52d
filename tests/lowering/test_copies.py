"""A copy is made only where a value is still needed."""

import numpy as np
import pytest

import hlocc
from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.printer import format_module
from hlocc.program import thunks
from tests.lowering.support import VECTOR, Lowered, choose, filled, flip, loop, mix, module_of, update

RAMP = np.arange(128)


def in_loop(step):
    """The state starts as fresh values, so that any copy is the body's."""
    return lambda a, b: loop(3, [flip(a), flip(b)], step)


def update_if(a, b):
    return [*choose(b, ([a, b], lambda a, b: [update(a, b)]), ([a], lambda a: [a])), b]


CASES = {
    "update of a temporary": (lambda a, b: [update(flip(a), b)], {}, 0),
    "update of a parameter": (lambda a, b: [update(a, b)], {}, 1),
    "update of a donated parameter": (lambda a, b: [update(a, b)], {0: 0}, 0),
    "update of a constant": (lambda a, b: [update(build.constant(RAMP, DType.S32), b)], {}, 1),
    "update from itself": (lambda a, b: [update(*[flip(a)] * 2)], {}, 1),
    "a reader goes before the update": (lambda a, b: [update(a, b), flip(a)], {0: 0}, 0),
    "a reader needs the update": (lambda a, b: [mix(update(a, b), a)], {0: 0}, 1),
    "a result is a parameter": (lambda a, b: [a], {}, 1),
    "a result is its donated parameter": (lambda a, b: [a], {0: 0}, 0),
    "a result is given twice": (lambda a, b: [flip(a)] * 2, {}, 1),
    "an optimiser step": (lambda a, b: [mix(a, b), mix(b, b)], {0: 0, 1: 1}, 0),
    "a reversal into its donated operand": (lambda a, b: [flip(a)], {0: 0}, 1),
    "invariant state": (lambda a, b: loop(3, [flip(a), b], lambda x, w: [mix(x, w), w])[:1], {}, 0),
    "state that starts as a parameter": (lambda a, b: loop(3, [a], lambda x: [mix(x, x)]), {}, 1),
    "state that starts twice as one value": (
        lambda a, b: loop(3, [filled(7)] * 2, lambda x, y: [mix(x, y), mix(y, y)]),
        {},
        1,
    ),
    "state updated in place": (in_loop(lambda x, y: [mix(x, x), update(y, x)]), {}, 0),
    "state shifted": (in_loop(lambda x, y: [mix(x, x), x]), {}, 1),
    "state swapped": (in_loop(lambda x, y: [y, x]), {}, 3),
    "invariant of an inner loop": (in_loop(lambda x, w: loop(2, [x, w], lambda x, w: [update(x, w), w])), {}, 0),
    "state updated in one branch": (in_loop(update_if), {}, 0),
    "a parameter updated in one branch": (lambda a, b: update_if(a, b)[:1], {}, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_number_of_copies(case):
    body, donated, copies = CASES[case]
    assert Lowered(module_of([VECTOR] * 2, body, donated)).check().copies == copies


def test_constants_reach_results_without_a_place_of_their_own():
    constants = [build.constant(RAMP, DType.S32), build.constant(0 * RAMP - 1, DType.S32), filled(0), filled(1)]
    executable = Lowered(module_of([], lambda: constants)).check().executable
    kinds = sorted(type(thunk).__name__ for thunk in executable.thunks)
    assert kinds == ["Launch", "Memset", "Memset", "Upload"]
    assert "constant" not in {allocation.kind for allocation in executable.allocations}


@pytest.mark.parametrize(("counted", "kind"), [(True, thunks.Repeat), (False, thunks.While)])
def test_only_a_loop_of_unknown_length_runs_its_condition(counted, kind):
    lowered = Lowered(module_of([VECTOR], lambda a: loop(3, [flip(a)], lambda x: [mix(x, x)], counted))).check()
    assert isinstance(lowered.executable.thunks[-1], kind)
    assert len(lowered.fusions) == (3 if counted else 4)


@pytest.mark.parametrize("count", [4, 129])
def test_many_small_copies_into_donated_buffers_share_launches(count):
    module = module_of([VECTOR] * count, lambda *arrays: map(flip, arrays), {i: i for i in range(count)})
    assert len(Lowered(module).check().executable.thunks) == count + -(-count // 128)
    arrays = [RAMP.astype(np.int32) + i for i in range(count)]
    results = hlocc.compile(format_module(module), passes=()).run(arrays, "sim", sanitize=True)
    np.testing.assert_equal(results, [array[::-1] for array in arrays])


def test_state_may_rotate_while_it_is_recomputed():
    def rotate(*state):
        return [mix(flip(x), state[i - 2]) for i, x in enumerate(state)]

    def carry(*state):
        return [update(state[i - 1], filled(i)) for i in range(len(state))]

    for step in (rotate, carry):
        Lowered(module_of([VECTOR] * 6, lambda *arrays, step=step: loop(3, arrays, step))).check()
