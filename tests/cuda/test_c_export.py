"""`--emit c`, compiled strictly and run over the stand-in driver."""

import ctypes
import json
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hlocc
import tests.cuda.driver  # noqa: F401 (It fills EXPORTS, which the manual's tests read without any conftest.)
from hlocc.cli import main
from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.program.thunks import Memset
from hlocc.tools.arrays import read_in_order
from hlocc.tools.c_export import format_c
from hlocc.tools.compare import Tolerance, difference
from tests.cuda.exports import EXPORTS
from tests.cuda.test_dependent_launch import THREE_KERNELS, starts_early
from tests.kernels.test_box_writes import BY_TMA, in_tiles, product
from tests.kernels.test_hopper import check
from tests.support import ROOT, SHARED, graph_of, needs_shared

SAMPLES, WORKLOADS = ROOT / "samples", SHARED / "workloads"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-O1"]

# The stand-in exports only cuGetProcAddress, and C links by name. No driver function takes a float by value.
WORDS = [f"a{n}" for n in range(12)]
FORWARDER = f"""
int cuGetProcAddress_v2(const char *, void **, int, unsigned long long, int *);
#define FORWARD(symbol, name) int symbol(long {", long ".join(WORDS)}) {{ \\
  void *found; cuGetProcAddress_v2(#name, &found, 0, 0, 0); \\
  return ((int (*)({", ".join(["long"] * len(WORDS))}))found)({", ".join(WORDS)}); }}
""" + "".join(f"FORWARD({name}, {name}) FORWARD({name}_v2, {name})\n" for name in EXPORTS)


def export(text, *flags, status=0):
    done = CliRunner().invoke(main.hlocc, ["compile", "-", "--emit", "c", *flags], input=text, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stderr if status else done.stdout


@pytest.fixture
def build(driver, tmp_path, monkeypatch):
    """Links C files against nothing but the driver, and loads them. The test fails if they leak."""
    wheels = find_spec("nvidia")
    headers = [
        h for folder in (wheels.submodule_search_locations if wheels else ()) for h in Path(folder).glob("*/*/cuda.h")
    ]
    if not headers:
        pytest.skip("cuda.h is absent (the extra 'dev')")
    monkeypatch.chdir(tmp_path)
    driver.retained = 1  # Releasing the context must not be what frees the memory.
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)

    def build(*words):
        Path("forward.c").write_text(FORWARDER)
        command = ["cc", *STRICT, "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I.", f"-I{headers[0].parent}", "forward.c"]
        subprocess.run([*command, *words, "-o", "built.so"], check=True)
        return ctypes.CDLL(str(tmp_path / "built.so"))

    yield build
    assert driver.retained == 1


@pytest.fixture
def sample(build):
    """The `main` of samples/run_export.c around a module."""

    def sample(text, *flags, is_c=False):
        Path("model.c").write_text(text if is_c else export(text, *flags))
        library = build(SAMPLES / "run_export.c")

        def run(*words):
            return library.main(1 + len(words), (ctypes.c_char_p * (1 + len(words)))(b"", *map(str.encode, words)))

        return run

    return sample


def results_of(run, arrays, like):
    names = [f"{n}.bin" for n in range(len(arrays) + len(like))]
    for name, array in zip(names, arrays):
        Path(name).write_bytes(array.tobytes())
    assert run(*names) == 0
    return [np.fromfile(name, x.dtype).reshape(x.shape) for name, x in zip(names[len(arrays) :], like)]


@needs_shared
@pytest.mark.parametrize("name", ["mlp_block", "lstm", "fft_filter"])
def test_small_workload(sample, name):
    case = WORKLOADS / "small" / name
    text, arrays = case.with_suffix(".hlo").read_text(), read_in_order(f"{case}.in.npz")
    results = results_of(sample(text), arrays, hlocc.compile(text).run(arrays, "reference"))
    bounds = json.loads((WORKLOADS / "tolerances.json").read_text())[name]
    for got, want, bound in zip(results, read_in_order(f"{case}.out.npz"), bounds, strict=True):
        assert difference(got, want, Tolerance(0, bound * abs(want.view(got.dtype).astype(float)).max())) is None


def test_tensor_maps_and_large_shared_memory(sample, driver):
    text = """HloModule m ENTRY e { a = f16[512,640] parameter(0)  b = f16[512,512] parameter(1)
      s = f16[512,512] slice(a), slice={[0:512], [128:640]}
      ROOT d = f32[512,512] dot(s, b), lhs_contracting_dims={1}, rhs_contracting_dims={1} }"""
    a, b = (np.random.default_rng(n).integers(-3, 4, (512, n)).astype(np.float16) for n in (640, 512))
    want = a[:, 128:].astype(np.float32) @ b.T.astype(np.float32)
    np.testing.assert_array_equal(results_of(sample(text), [a, b], [want])[0], want)
    assert "cuTensorMapEncodeTiled" in driver.calls and max(call.shared_bytes for call in driver.launches) > 48 << 10


def test_a_loop_that_reads_its_condition(sample):
    assert results_of(sample((SAMPLES / "collatz.hlo").read_text()), [], [np.int32(0)]) == [111]


def test_branches_constants_copies_and_random_numbers(sample):
    text = """HloModule m
    same { ROOT x = f32[3] parameter(0) }
    negated { x = f32[3] parameter(0)  ROOT n = f32[3] negate(x) }
    table { x = f32[3] parameter(0)  ROOT c = f32[3] constant({1, 0.1, 48}) }
    ENTRY e { p = pred[] parameter(0)  i = s32[] parameter(1)  x = f32[3] parameter(2)  none = f32[0] parameter(3)
      a = f32[3] conditional(p, x, x), true_computation=negated, false_computation=same
      b = f32[3] conditional(i, x, x, x), branch_computations={same, negated, table}
      zero = f32[] constant(0)  zeros = f32[300] broadcast(zero), dimensions={}
      c = f32[3] constant({7, -0.5, 1e-20})  scaled = f32[3] multiply(x, c)
      low = s32[] constant(0)  high = s32[] constant(1000000)
      r = s32[4] rng(low, high), distribution=rng_uniform  s = s32[4] rng(low, high), distribution=rng_uniform
      ROOT t = (f32[3], f32[3], f32[300], f32[3], f32[3], s32[4], s32[4], f32[0])
        tuple(a, b, zeros, scaled, x, r, s, none) }"""
    run, program = sample(text), hlocc.compile(text)
    for flag, index in ((True, 0), (False, 1), (True, 2), (False, -1), (True, 256)):
        arrays = [np.bool_(flag), np.int32(index), np.float32([1, 2, 3]), np.float32([])]
        want = program.run(arrays, "reference")
        np.testing.assert_equal(results_of(run, arrays, want), want)


def test_failures_have_a_message_and_leak_nothing(sample, driver, capfd):
    run = sample((SAMPLES / "axpy.hlo").read_text())
    np.ones(1, np.float32).tofile("a")
    np.ones(4096, np.float32).tofile("x")
    assert run("x", "x", "x", "out") == 1 and "x: cannot read f32[]" in capfd.readouterr().err
    driver.memory_bytes = 20_000
    assert run("a", "x", "x", "out") == 1 and "allocating memory failed: out of memory" in capfd.readouterr().err
    assert not Path("out").exists()


def test_two_programs_in_one_binary_and_state_on_the_device(build):
    count = "HloModule m, input_output_alias={ {}: (0, {}, may-alias) } ENTRY e { x = s32[] parameter(0) %s }"
    for name, step in (("twice", "ROOT y = s32[] add(x, x)"), ("square", "ROOT y = s32[] multiply(x, x)")):
        Path(f"{name}.c").write_text(f"#define HLOCC_PREFIX {name}\n{export(count % step)}")
    Path("both.c").write_text("""
        #define HLOCC_DECLARATIONS_ONLY
        #include "twice.c"
        #undef HLOCC_PREFIX
        #include "square.c"
        int both(void) {
          int three = 3, a = 0, b = 0;
          const void *in[] = {&three};
          void *out[] = {&a};
          twice_program *p; square_program *q;
          if (twice_open(&p, 0) || square_open(&q, 0) || twice_run(p, in, NULL, 0) || square_run(q, in, NULL, 0) ||
              twice_run(p, NULL, out, 0) || square_run(q, NULL, NULL, 0)) return -1;
          CUcontext context;
          cuDevicePrimaryCtxRetain(&context, 0), cuCtxPushCurrent(context);
          cuMemcpyDtoH(&b, square_address(q, &square_results[0]), square_results[0].bytes);
          cuCtxPopCurrent(&context), cuDevicePrimaryCtxRelease(0);
          twice_close(p), square_close(q);
          return 1000 * a + b;
        }""")
    assert build("both.c", "twice.c", "square.c").both() == 12_081


def test_names_stay_text(build):
    name = 'x"}; */ /* SCHEDULE */ ??/\n#error \\1 é%s'
    plain = Compilation(graph_of("HloModule m ENTRY e { ROOT x = f32[] parameter(0) }"), Options()).executable
    (parameter,) = plain.parameters
    fill = Memset(name, parameter.buffer, 0)
    named = replace(parameter, spec=replace(parameter.spec, name=name))
    Path("model.c").write_text(format_c(replace(plain, name=name, parameters=(named,), thunks=(fill,))), "ascii")
    assert ctypes.c_char_p.in_dll(build("model.c"), "hlocc_parameters").value.decode() == name


@pytest.mark.parametrize(
    ("rest", "flags", "cure"),
    [
        ('ENTRY e { ROOT c = f32[] custom-call(), custom_call_target="mine" }', [], "without that call"),
        ("ENTRY e { t = token[] after-all()  ROOT i = (f32[], token[]) infeed(t) }", [], "as parameters"),
        ("ENTRY e { ROOT c = f32[20] constant({...}) }", [], "in full"),
        (", replica_count=2 ENTRY e { ROOT r = u32[] replica-id() }", [], "single device"),
        ("ENTRY e { ROOT x = f32[] parameter(0) }", ["--cublas"], "--cublas"),
    ],
)
def test_what_c_cannot_run_is_refused(rest, flags, cure):
    assert cure in export(f"HloModule m {rest}", *flags, status=2)


@pytest.mark.parametrize(("arch", "early"), [("sm_90a", [False, True, True]), ("sm_80", [False] * 3)])
def test_a_kernel_that_follows_another_starts_early(driver, sample, arch, early):
    x = np.arange(8, dtype=np.int32)
    np.testing.assert_equal(results_of(sample(THREE_KERNELS, "--arch", arch), [x], [x]), [x * x + x])
    assert starts_early(driver) == early


def test_a_tensor_map_of_a_result(sample):
    body = product(136, 72, "ROOT y = f16[M,N] convert(c)")
    outcome = check(body, **in_tiles(body, 128, 64))
    assert BY_TMA in outcome.ptx
    run = sample(format_c(outcome.compilation.executable), is_c=True)
    np.testing.assert_equal(results_of(run, outcome.arrays, outcome.results), outcome.results)
