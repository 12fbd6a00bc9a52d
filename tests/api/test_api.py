import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hlocc

DEVICES = ["sim", "reference"]
X = np.arange(6, dtype=np.float32).reshape(2, 3)
ADD = """
ENTRY main {
  x = f32[2,3] parameter(0)
  y = bf16[2,3] parameter(1)
  wide = f32[2,3] convert(y)
  ROOT sum = f32[2,3] add(x, wide)
}
"""
FEEDS = """
ENTRY main {
  start = token[] after-all()
  fed = ((f32[2,3], s32[]), token[]) infeed(start)
  data = (f32[2,3], s32[]) get-tuple-element(fed), index=0
  later = token[] get-tuple-element(fed), index=1
  x = f32[2,3] get-tuple-element(data), index=0
  y = f32[2,3] negate(x)
  first = token[] outfeed(y, later)
  second = token[] outfeed(data, first)
  ROOT n = s32[] get-tuple-element(data), index=1
}
"""
CUSTOM = """
ENTRY main {
  x = f32[2,3] parameter(0)
  y = f32[2,3] negate(x)
  ROOT both = (f32[3,2], f32[2,3]) custom-call(x, y), custom_call_target="mine"
}
"""
ACCUMULATE = """
HloModule m, input_output_alias={ {}: (0, {}, may-alias) }
ENTRY main {
  total = f32[2,3] parameter(0)
  step = f32[2,3] parameter(1)
  ROOT sum = f32[2,3] add(total, step)
}
"""


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, hlocc; hlocc.Error; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_reference_generates_no_code():
    code = """
import sys, hlocc
hlocc.compile("ROOT x = f32[] constant(1)", arch="sm_80").run([], "reference")
sys.exit(any(name.startswith(("llvmlite.binding", "hlocc.codegen")) for name in sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("device", DEVICES)
def test_arrays_may_be_void_big_endian_or_in_fortran_order(device):
    arrays = [np.asfortranarray(X.astype(">f4")), np.asfortranarray(X.astype(ml_dtypes.bfloat16)).view("V2")]
    np.testing.assert_array_equal(hlocc.compile(hlocc.parse(ADD)).run(arrays, device)[0], 2 * X, strict=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([X], "1 given, 2 needed; missing: 'y' bf16[2,3]"),
        ([X] * 3, "3 given, 2 needed"),
        (X, "must be a list of arrays"),
        ([X.T, X], "input 0 ('x') must be f32[2,3], but is float32[3,2]"),
        ([X.astype(float), X], "is float64[2,3]; convert it with .astype('float32')"),
        ([X, X.view("V4")], "input 1 ('y') must be bf16[2,3]"),
        ([[[1], []], X], "is not an array"),
    ],
)
def test_wrong_arrays_are_named(device, arrays, message):
    with pytest.raises(hlocc.InputError) as refusal:
        hlocc.compile(ADD).run(arrays, device)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: hlocc.compile(ADD, arch="sm_90"), "did you mean 'sm_90a'"),
        (lambda: hlocc.compile(ADD, passes=["simplfy"]), "did you mean 'simplify'"),
        (lambda: hlocc.compile(ADD, disable_passes="csee"), "did you mean 'cse'"),
        (lambda: hlocc.compile(Path("m.hlo")), "text of HLO is needed"),
        (lambda: hlocc.compile(hlocc.parse(ADD.replace("add(x, wide)", "add(x)"), verify=False)), "add"),
        (lambda: hlocc.compile(ACCUMULATE).run([X, X], "refrence"), "did you mean 'reference'"),
        (lambda: hlocc.compile(ACCUMULATE).run([X, X], None), "not None"),
        (lambda: hlocc.compile(ACCUMULATE).run([X, X], seed=-1), "seed"),
        (lambda: hlocc.load(str(hlocc.compile(ACCUMULATE))).run([X, X], "reference"), "compiled program"),
        (lambda: hlocc.compile(ADD, fastmath=True), "unexpected keyword argument 'fastmath'"),
        (lambda: hlocc.parse(), "missing a required argument"),
        (lambda: hlocc.compile(ADD).run([X, X], devise="sim"), "'devise'"),
        (lambda: hlocc.compile(ADD).open("sim", seed=1), "'seed'"),
        (lambda: hlocc.compile(ADD, passes=True), "list of names"),
        (lambda: hlocc.compile(ADD, cublas=True, libraries=False), "exclude each other"),
        (lambda: hlocc.compile(ACCUMULATE).run([X, X], "reference", sanitize=True), "sanitize needs the simulator"),
        (lambda: hlocc.compile(ADD).open("reference").__enter__(), "one of auto, cuda, sim, not"),
        (lambda: hlocc.compile(FEEDS).run([], "sim"), "give data with --infeed"),
    ],
)
def test_bad_usage_is_an_input_error(action, message):
    with pytest.raises(hlocc.InputError, match=message):
        action()


def test_a_fault_of_ours_is_an_internal_error(monkeypatch):
    monkeypatch.setattr("hlocc.lowering.schedule.order", lambda flow: 1 / 0)
    with pytest.raises(hlocc.InternalError, match="ZeroDivisionError"):
        str(hlocc.compile(ADD))


@pytest.mark.parametrize("device", DEVICES)
def test_feeds_keep_their_order(device):
    given = []
    results = hlocc.compile(FEEDS).run([], device, infeed=iter([X, np.int32(7)]), outfeed=given.append)
    np.testing.assert_equal((results, given), ([7], [[-X], [X, 7]]))


@pytest.mark.filterwarnings("ignore:(?s).*custom call")
@pytest.mark.parametrize("device", DEVICES)
def test_a_handler_computes_a_custom_call(device):
    program = hlocc.compile(CUSTOM)
    np.testing.assert_equal(program.run([X], device, custom_calls={"mine": lambda x, y: (x.T, y)}), [X.T, -X])
    with pytest.raises(hlocc.InputError, match=r"'mine' result.* 0 .*f32\[3,2\]"):
        program.run([X], device, custom_calls={"mine": lambda x, y: (x, y)})
    with pytest.raises(hlocc.InputError, match="handler of 'mine' raised KeyError"):
        program.run([X], device, custom_calls={"mine": lambda x, y: {}[0]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CUSTOM, "custom call 'mine'"),
        ("x = f32[2,3] parameter(0)\nw = f32[2,3] constant({...})\ny = f32[2,3] add(x, w)", "elided constant"),
    ],
)
def test_what_cannot_run_compiles_with_a_warning(text, cause, monkeypatch):
    with pytest.warns(UserWarning, match=cause):
        program = hlocc.load(str(hlocc.compile(text)))
    monkeypatch.delattr("hlocc.api.open_device")
    with pytest.raises(hlocc.InputError, match=cause):
        program.run([X], "sim")


@pytest.mark.filterwarnings("error")
def test_a_custom_call_with_a_handler_runs_without_a_warning():
    results = hlocc.compile(CUSTOM).run([X], "sim", custom_calls={"mine": lambda x, y: (y.T, x)})
    np.testing.assert_equal(results, [-X.T, X])


def test_open_without_a_with_statement_is_an_error():
    run = hlocc.compile(ACCUMULATE).open("sim")
    with pytest.raises(hlocc.InputError, match="needs a with statement"):
        run([X, X])


def test_an_open_program_keeps_inputs_and_donated_results_on_the_device():
    with hlocc.compile(ACCUMULATE).open("sim", sanitize=True) as run:
        with pytest.raises(hlocc.InputError, match="no earlier array"):
            run([X, None])
        results = [run(arrays)[0] for arrays in ([X, X], [None, None], [None, -X], [0 * X, None])]
    np.testing.assert_equal(results, [2 * X, 3 * X, 2 * X, -X])
    with pytest.raises(hlocc.InputError, match="no longer on the device"):
        run([X, X])


def test_tokens_empty_arrays_and_nested_tuples_cost_no_launch():
    text = """
    HloModule m, input_output_alias={ {1}: (0, {1,0}, may-alias) }
    ENTRY main {
      state = (f32[0,3], (f32[2,3], token[])) parameter(0)
      empty = f32[0,3] get-tuple-element(state), index=0
      inner = (f32[2,3], token[]) get-tuple-element(state), index=1
      x = f32[2,3] get-tuple-element(inner), index=0
      done = token[] after-all()
      ROOT all = (f32[0,3], f32[2,3], token[]) tuple(empty, x, done)
    }"""
    program = hlocc.compile(text)
    assert [(p.name, p.shape, p.dtype) for p in program.parameters] == [
        ("state.0", (0, 3), X.dtype),
        ("state.1.0", (2, 3), X.dtype),
    ]
    np.testing.assert_equal(program.run([X[:0], X], "sim"), [X[:0], X])
    assert json.loads(str(program).splitlines()[2].removeprefix("//|"))["thunks"] == []


def test_a_collective_among_several_ranks_is_recorded():
    text = """
    HloModule m, replica_count=4
    sum {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT c = f32[] add(a, b)
    }
    ENTRY main {
      x = f32[2,3] parameter(0)
      ROOT y = f32[2,3] all-reduce(x), replica_groups={{0,1},{2,3}}, to_apply=sum
    }"""
    thunk, _ = json.loads(str(hlocc.compile(text)).splitlines()[2].removeprefix("//|"))["thunks"]
    assert (thunk["opcode"], thunk["reducer"], thunk["groups"]) == ("all-reduce", "add", [[0, 1], [2, 3]])


def test_the_name_of_a_file_is_not_taken_for_its_text():
    with pytest.raises(hlocc.InputError, match="the name of a file"):
        hlocc.compile("dumps/model.hlo")
