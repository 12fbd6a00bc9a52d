"""Replaying a schedule as CUDA graphs, over the stand-in driver."""

from contextlib import closing

import numpy as np
import pytest

import hlocc
from hlocc.devices import open_device
from hlocc.runtime import replay
from hlocc.tools.ptxas import assemble
from tests.cuda.abi import GraphInstance
from tests.support import ROOT, needs_ptxas

X = np.arange(8, dtype=np.int32)
OUTSIDE = ["fuse-loops"]
BRANCHES = (ROOT / "samples" / "branches.hlo").read_text()
STRAIGHT = """
HloModule straight
ENTRY main {
  x = s32[8] parameter(0)
  table = s32[3] constant({3, 1, 4})
  zero = s32[] constant(0)
  zeros = s32[1000] broadcast(zero), dimensions={}
  square = s32[8] multiply(x, x)
  ROOT all = (s32[8], s32[8], s32[3], s32[1000]) tuple(square, x, table, zeros)
}
"""
LOOP = """
HloModule counted
more {
  state = (s32[], s32[8]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  trips = s32[] constant(TRIPS)
  ROOT more = pred[] compare(i, trips), direction=LT
}
step {
  state = (s32[], s32[8]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  x = s32[8] get-tuple-element(state), index=1
  one = s32[] constant(1)
  next = s32[] add(i, one)
  each = s32[8] broadcast(i), dimensions={}
  sum = s32[8] add(x, each)
  ROOT state.1 = (s32[], s32[8]) tuple(next, sum)
}
ENTRY main {
  x = s32[8] parameter(0)
  zero = s32[] constant(0)
  start = (s32[], s32[8]) tuple(zero, x)
  loop = (s32[], s32[8]) while(start), condition=more, body=step
  ROOT y = s32[8] get-tuple-element(loop), index=1
}
"""
AROUND_THE_HOST = """
HloModule around
ENTRY main {
  x = s32[8] parameter(0)
  square = s32[8] multiply(x, x)
  moved = s32[8] custom-call(square), custom_call_target="roll"
  ROOT y = s32[8] negate(moved)
}
"""


def calls_during(driver, run, *arguments, **keywords):
    driver.calls.clear()
    return run(*arguments, **keywords), list(driver.calls)


def graph_sizes(driver):
    return [len(thing.nodes) for thing in driver.handles.values() if isinstance(thing, GraphInstance)]


def test_a_program_that_comes_round_again_is_one_graph(driver):
    with hlocc.compile(STRAIGHT).open("cuda") as run:
        for attempt in range(4):
            (square, same, table, zeros), calls = calls_during(driver, run, [X + attempt])
            assert (square == (X + attempt) ** 2).all() and (same == X + attempt).all()
            assert table.tolist() == [3, 1, 4] and not zeros.any()
            assert calls.count("cuStreamBeginCapture") == (attempt == 1)
            assert calls.count("cuGraphLaunch") == (attempt > 0)
    assert set(calls) == {"cuMemcpyHtoD", "cuGraphLaunch", "cuCtxSynchronize", "cuMemcpyDtoH"}
    assert calls.count("cuMemcpyHtoD") == 1


@pytest.mark.parametrize(("trips", "most_steps"), [(40, 2048), (203, 16), (192, 16)])
def test_a_counted_loop_never_waits_and_its_graphs_are_bounded(driver, monkeypatch, trips, most_steps):
    monkeypatch.setattr(replay, "MOST_STEPS", most_steps)
    with hlocc.compile(LOOP.replace("TRIPS", str(trips))).open("cuda") as run:
        for _ in range(3):
            (y,), calls = calls_during(driver, run, [X])
            assert (y == X + sum(range(trips))).all()
        assert 0 < max(graph_sizes(driver)) <= most_steps and len(graph_sizes(driver)) <= 4
    first, count = calls.index("cuGraphLaunch"), calls.count("cuGraphLaunch")
    assert calls[first : first + count] == ["cuGraphLaunch"] * count and "cuLaunchKernelEx" not in calls
    assert count <= (1 if most_steps > 4 * trips else trips // 4)


def test_the_stretches_around_a_host_call_are_graphs_of_their_own(driver):
    with hlocc.compile(AROUND_THE_HOST).open("cuda") as run:
        for shift in range(3):
            handlers = {"roll": lambda x, shift=shift: np.roll(x, shift)}
            (y,), calls = calls_during(driver, run, [X], custom_calls=handlers)
            assert (y == -np.roll(X**2, shift)).all()
    assert calls.count("cuGraphLaunch") == 2 and "cuLaunchKernelEx" not in calls


def outside_kernels(text, **options):
    return hlocc.compile(text, disable_passes=OUTSIDE, **options)


def test_the_host_never_waits_for_a_choice(driver):
    program = outside_kernels(BRANCHES)
    with program.open("cuda") as run:
        for attempt, size in enumerate([1, 0, 2, 4, 0.001]):  # Both branches of the if, and no trip at all.
            arrays = [np.linspace(-size, size / 3, 64, dtype=np.float32)]
            results, calls = calls_during(driver, run, arrays)
            np.testing.assert_equal(results, program.run(arrays, "reference"))
            assert calls.count("cuGraphLaunch") == (1 if attempt else 2)
            assert max(i for i, name in enumerate(calls) if "Launch" in name) < calls.index("cuMemcpyDtoH")


@pytest.mark.parametrize("obstacle", ["too many steps", "a library", "the host"])
def test_a_loop_that_no_node_can_hold_replays_its_body(driver, monkeypatch, request, obstacle):
    text, options = BRANCHES, {}
    last = "ROOT result = (s32[], f32[64]) tuple(next, y)"
    if obstacle == "too many steps":
        monkeypatch.setattr(replay, "MOST_STEPS", 8)
    elif obstacle == "the host":
        call = 'z = f32[64] custom-call(y), custom_call_target="same"'
        text = text.replace(last, f"{call}  {last.replace('y)', 'z)')}")
    else:
        request.getfixturevalue("cublas")
        square = """m = f32[8,8] reshape(y)
            p = f32[8,8] dot(m, m), lhs_contracting_dims={1}, rhs_contracting_dims={0}
            flat = f32[64] reshape(p)
            z = f32[64] clamp(y, flat, y)"""
        text, options = text.replace(last, f"{square}  {last.replace('y)', 'z)')}"), {"cublas": True}
    arrays = [np.linspace(-1, 1, 64, dtype=np.float32)]
    results = outside_kernels(text, **options).run(arrays, "cuda", custom_calls={"same": lambda x: x})
    np.testing.assert_equal(results, hlocc.compile(BRANCHES).run(arrays, "reference"))
    assert driver.calls.count("cuMemcpyDtoH") > results[0] and driver.calls.count("cuGraphLaunch") > results[0]


@needs_ptxas
def test_ptxas_knows_the_function_that_sets_a_condition(driver):
    from hlocc.runtime.cuda.control import PTX

    assert len(assemble(PTX).kernels) == 2


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda device, address: device.allocate(8),
        lambda device, address: device.upload(address, np.zeros(8, np.uint8)),
        lambda device, address: device.download(address, 8),
    ],
)
def test_a_capture_that_fails_leaves_the_device_usable(driver, forbidden):
    with closing(open_device("cuda")) as device:
        address = device.allocate(8)
        device.fill(address, 1, 8)
        failure = pytest.raises(hlocc.DeviceError, match="STREAM_CAPTURE_UNSUPPORTED")
        with failure, device.record(lambda: forbidden(device, address)):
            pass
        with device.record(lambda: device.fill(address, 2, 8)) as again:
            assert device.download(address, 1) == [1]
            again()
        assert device.download(address, 1) == [2]


def test_an_interrupted_capture_leaves_no_graph(driver):
    def interrupted():
        raise KeyboardInterrupt

    with closing(open_device("cuda")) as device:
        with pytest.raises(KeyboardInterrupt), device.record(interrupted):
            pass
        assert driver.open_handles() == []
