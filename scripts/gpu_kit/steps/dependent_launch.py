"""Chains of kernels that start early, beside the same chains launched in turn. Their bits must be the same."""

from collections.abc import Iterator
from functools import partial

import hlocc
from hlocc.compiler import Compilation
from hlocc.devices import default_arch
from hlocc.diagnostics import Source
from hlocc.options import Options
from hlocc.program.signature import parameter_specs
from hlocc.target import find_target
from hlocc.tools.c_export import format_c
from hlocc.tools.inputs import drawn_inputs
from hlocc.tools.measure import deviation
from scripts.gpu_kit.cases import Case, Failed, Figures, NotRun, Setting
from scripts.gpu_kit.exports import run_export
from scripts.gpu_kit.timing import own_rival, timed_case

LAYERS, TRIPS = 4, 8
RUNS, REHEARSED_RUNS = 50, 3  # Call by call, recorded as a graph, and then replayed.
# The rows and the width. Few rows leave room for the next kernel at once; with many, it starts in the last wave.
SIZES = [(8, 2048), (1, 512), (4096, 1024)]
REHEARSED_SIZE = 8, 64
LOOPS = ["straight", "counted", "conditional"]
OUTSIDE_KERNELS = ("fuse-loops", "unroll")


def values(setting: Setting) -> list[Case]:
    sizes, runs = ([REHEARSED_SIZE], REHEARSED_RUNS) if setting.rehearsal else (SIZES, RUNS)
    cases = [
        Case(f"{loop}_{rows}x{width}", partial(_compare, chain(rows, width, loop), _draws(width), runs))
        for rows, width in sizes
        for loop in LOOPS
    ]
    rows, width = sizes[0]
    return [*cases, Case("c-export", partial(_compare_export, setting, chain(rows, width, "counted"), _draws(width)))]


def times(setting: Setting) -> list[Case]:
    cases = []
    for rows, width in [REHEARSED_SIZE] if setting.rehearsal else SIZES:
        hlo = partial(chain, rows, width, "counted")
        rival = own_rival("serial launches", hlo, dependent_launch=False, disabled_passes=OUTSIDE_KERNELS)
        name = f"chain_{rows}x{width}"
        cases.append(timed_case(setting, name, hlo, _draws(width), 0, rival, disabled_passes=OUTSIDE_KERNELS))
    return cases


def chain(rows: int, width: int, loop: str) -> str:
    """Layers of a product and a normalisation, which reuse their buffers: once, or in either kind of loop."""
    x, w = f"bf16[{rows},{width}]", f"bf16[{width},{width}]"
    state, weights = f"(s32[], {x}, {', '.join([w] * LAYERS)})", ", ".join(f"w{n}" for n in range(LAYERS))
    layers = "".join(
        f"""
      w{n} = get-tuple-element(state), index={n + 2}
      y{n} = {x} dot(x{n}, w{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
      size{n} = abs(y{n})
      most{n} = reduce(size{n}, zero), dimensions={{0,1}}, to_apply=larger
      scale{n} = {x} broadcast(most{n}), dimensions={{}}
      x{n + 1} = divide(y{n}, scale{n})"""
        for n in range(LAYERS)
    )
    parameters = "  ".join(f"w{n} = {w} parameter({n + 1})" for n in range(LAYERS))
    first = "start = s32[] constant(0)"
    if loop == "conditional":  # Only the data says that it is 0.
        first = "corner = slice(x), slice={[0:1], [0:1]}  one = bf16[] reshape(corner)"
        first += "  is_nan = compare(one, one), direction=NE  start = s32[] convert(is_nan)"
    whole = "call(state), to_apply=trip" if loop == "straight" else "while(state), condition=more, body=trip"
    return f"""HloModule chain
    larger {{ a = bf16[] parameter(0)  b = bf16[] parameter(1)  ROOT c = maximum(a, b) }}
    more {{
      state = {state} parameter(0)  i = get-tuple-element(state), index=0  trips = s32[] constant({TRIPS})
      ROOT more = compare(i, trips), direction=LT
    }}
    trip {{
      state = {state} parameter(0)  i = get-tuple-element(state), index=0  x0 = get-tuple-element(state), index=1
      zero = bf16[] constant(0)  one = s32[] constant(1)  next = add(i, one){layers}
      ROOT after = tuple(next, x{LAYERS}, {weights})
    }}
    ENTRY main {{
      x = {x} parameter(0)  {parameters}
      {first}
      state = tuple(start, x, {weights})
      end = {state} {whole}
      ROOT y = get-tuple-element(end), index=1
    }}"""


def _draws(width: int) -> list[str]:
    return ["normal 0 1", *[f"normal 0 {width**-0.5}"] * LAYERS]


def _compilations(text: str) -> Iterator[Compilation]:
    """With dependent launch, and without."""
    target = find_target(default_arch())
    if not target.has_dependent_launch:
        raise NotRun(f"{target.arch} has no dependent launch")
    for on in (True, False):
        yield Compilation(Source("chain", text), Options(target, dependent_launch=on, disabled_passes=OUTSIDE_KERNELS))


def _compare_export(setting: Setting, text: str, draws: list[str]) -> None:
    early, serial = _compilations(text)
    arrays = drawn_inputs(parameter_specs(early.module), draws, 0)
    expected = hlocc.load(serial.emit("program")).run(arrays, "cuda")
    if apart := deviation(run_export(setting, format_c(early.executable), arrays, like=expected), expected):
        raise Failed(f"it differs from serial launches by {apart:.2g}")


def _compare(text: str, draws: list[str], runs: int) -> Iterator[Figures]:
    early, serial = _compilations(text)
    # They take turns, so that what the last run left in a buffer is wrong for this one.
    inputs = [drawn_inputs(parameter_specs(early.module), draws, seed) for seed in range(2)]
    expected = [hlocc.load(serial.emit("program")).run(arrays, "cuda") for arrays in inputs]
    with hlocc.load(early.emit("program")).open("cuda") as run:
        for number in range(runs):
            if apart := deviation(run(inputs[number % 2]), expected[number % 2]):
                raise Failed(f"run {number} differs from serial launches by {apart:.2g}")
    yield {"runs": runs}
