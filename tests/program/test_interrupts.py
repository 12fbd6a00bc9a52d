"""Ctrl-C must get through, wherever in a simulated run it strikes."""

import itertools
import signal
import sys

import numpy as np
import pytest

import hlocc
from tests.support import ROOT


def run_interrupted(run, position):
    """Raises KeyboardInterrupt as Python would, on entry to the function at that position. Says what became of it."""
    entries, struck = itertools.count(), []

    def strike(frame, event, argument):
        is_resumed = frame.f_code.co_flags & 0x20  # A generator is also entered to be closed, where nothing strikes.
        if not is_resumed and next(entries) == position:
            struck.append(f"{frame.f_code.co_qualname}, called from {frame.f_back}")
            raise KeyboardInterrupt

    sys.settrace(strike)
    try:
        run()
    except KeyboardInterrupt:
        return "raised"
    finally:
        sys.settrace(None)
    return f"lost in {struck[0]}" if struck else "finished"


def test_ctrl_c_is_never_lost():
    x = np.ones(4096, np.float32)
    with hlocc.compile((ROOT / "samples/axpy.hlo").read_text()).open("sim") as run:
        run([x[0], x, x])
        outcomes = (run_interrupted(lambda: run([x[0], x, x]), position) for position in itertools.count())
        seen = list(itertools.takewhile(lambda outcome: outcome != "finished", outcomes))
        assert len(seen) > 100 and set(seen) == {"raised"}
        assert (run([x[0], x, x])[0] == 2).all()


ENDLESS = """HloModule m
more { s = f32[] parameter(0)  top = f32[] constant(9)  ROOT m = pred[] compare(s, top), direction=LT }
trip { s = f32[] parameter(0)  ROOT n = f32[] negate(s) }
ENTRY main { x = f32[] parameter(0)  ROOT w = f32[] while(x), condition=more, body=trip }"""


def test_ctrl_c_stops_a_kernel_that_never_ends():
    program = hlocc.compile(ENDLESS)
    assert '"While"' not in str(program)
    with program.open("sim") as run:
        assert run([np.float32(-10)]) == [10]
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1.5)
        try:
            with pytest.raises(KeyboardInterrupt):
                run([np.float32(1)])
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
