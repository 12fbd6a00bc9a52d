"""`hlocc bench` over the stand-in driver, whose times say nothing about speed. XLA's side runs on the CPU."""

import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from hlocc.diagnostics import DeviceError
from hlocc.tools import xla
from hlocc.tools.measure import deviation
from tests.cuda.abi import BYTES_PER_US
from tests.cuda.test_graphs import LOOP
from tests.support import ROOT

AXPY, DENSE = (ROOT / "samples" / f"{name}.hlo" for name in ("axpy", "dense_relu"))


class AxpyXla:
    """Stands in for XLA on the sample."""

    version, error = "0", 0

    def time(self, text, arrays, runs, before_each):
        before_each()
        a, x, y = arrays
        return [a * x + y + np.float32(self.error)], [1000.0, 9000.0, 2000.0]


def test_without_a_gpu_it_says_so_and_fails(hlocc, monkeypatch):
    monkeypatch.setattr("hlocc.runtime.cuda.gpus.DRIVER_LIBRARY", "libabsent.so.1")
    done = hlocc("bench", AXPY, status=3)
    assert "needs a GPU" in done.stderr and not done.stdout


def test_every_timed_run_is_a_graph_on_a_cold_cache(hlocc, driver):
    done = hlocc("bench", AXPY, "--runs", 4, "--json")
    timed = ["cuMemsetD8Async", "cuEventRecord", "cuGraphLaunch", "cuEventRecord", "cuCtxSynchronize"]
    assert " ".join(driver.calls).count(" ".join(timed)) >= 4
    figures = json.loads(done.stdout)
    assert list(figures) == ["gpu", "copy_bytes_per_us", "jax", "files"]
    (file,) = figures["files"]
    (kernel,) = file["kernels"]
    assert figures["copy_bytes_per_us"] == pytest.approx(BYTES_PER_US)
    assert file["median_us"] == pytest.approx(kernel["us"]) and kernel["bytes"] == 4 + 3 * 4 * 4096
    assert kernel["share_of_bandwidth"] == pytest.approx(kernel["bytes"] / kernel["us"] / BYTES_PER_US)
    assert file["xla"] is None and "not timed with XLA" in done.stderr


def test_loops_and_library_calls_are_counted(hlocc, cublas, tmp_path):
    cublas.microseconds = 8
    (tmp_path / "loop.hlo").write_text(LOOP.replace("TRIPS", "41"))
    flags = "--runs", 1, "--cublas", "--disable-pass", "fuse-loops", "--json"
    loop, dense = json.loads(hlocc("bench", "loop.hlo", DENSE, *flags).stdout)["files"]
    assert max(kernel["runs"] for kernel in loop["kernels"]) > 10
    assert sum(kernel["us"] for kernel in loop["kernels"]) == pytest.approx(loop["median_us"], rel=0.01)
    (gemm,) = [kernel for kernel in dense["kernels"] if kernel["flops"]]
    assert gemm["share_of_peak"] == pytest.approx(2 * 128 * 128 * 256 / 8 / 798e6)


def test_results_are_compared_with_xlas(hlocc, driver, monkeypatch):
    monkeypatch.setattr(xla, "Xla", AxpyXla)
    (file,) = json.loads(hlocc("bench", AXPY, "--runs", 1, "--json").stdout)["files"]
    assert file["xla"]["agrees"] and file["xla"]["speedup"] == pytest.approx(2000 / file["median_us"])
    monkeypatch.setattr(AxpyXla, "error", 0.01)
    done = hlocc("bench", AXPY, AXPY, "--runs", 1, status=1)
    assert "DIFFER" in done.stdout and "geometric mean" in done.stdout and "differ from XLA's by" in done.stderr
    assert "agree" in hlocc("bench", AXPY, "--runs", 1, "--rtol", 0.1).stdout


def test_a_file_that_fails_leaves_the_figures_before_it(hlocc, driver, tmp_path):
    (tmp_path / "loop.hlo").write_text(LOOP.replace("TRIPS", "2"))
    done = hlocc("bench", "loop.hlo", AXPY, "--runs", 1, "--json", "--draw", "integers 0 9", status=2)
    assert len(json.loads(done.stdout)["files"]) == 1 and "1 given, 3 needed" in done.stderr


@pytest.mark.parametrize("distribution", ["normal 0", "poisson 1 2", "normal 0 -1", "integers 0.5 2"])
def test_a_bad_distribution_is_refused(hlocc, driver, distribution):
    assert "cannot draw" in hlocc("bench", AXPY, "--runs", 1, *["--draw", distribution] * 3, status=2).stderr


@pytest.mark.parametrize(
    ("got", "want", "dtype", "expected"),
    [
        ([1, 3, np.nan, np.inf], [2, 4, np.nan, np.inf], ml_dtypes.bfloat16, 0.25),
        ([1j], [2j], np.complex64, 0.5),
        *[([0], [0], np.float32, 0), ([], [], np.float32, 0), (3, 4, np.float64, 0.25)],
        *[([np.nan], [1], np.float32, np.inf), ([-np.inf], [np.inf], np.float32, np.inf)],
        *[([1], [0], np.float32, np.inf), ([1000], [1001], np.int32, np.inf)],
    ],
)
def test_deviation(got, want, dtype, expected):
    assert deviation([np.array(got, dtype)], [np.array(want, dtype)]) == expected


def test_xlas_time_counts_overlapping_kernels_once_and_no_gaps():
    def line(name, *spans):
        return SimpleNamespace(name=name, events=[SimpleNamespace(start_ns=a, duration_ns=b - a) for a, b in spans])

    lines = [line("Stream #1", (0, 3000), (9000, 10000)), line("Stream #2", (1000, 2000), (2500, 4000))]
    gpu = SimpleNamespace(name="/device:GPU:0", lines=[*lines, line("XLA Modules", (0, 10000))])
    assert xla.busy_us([SimpleNamespace(name="/host:CPU", lines=[line("python", (0, 10**6))]), gpu]) == 5
    with pytest.raises(DeviceError, match="saw no work"):
        xla.busy_us([SimpleNamespace(name="/device:GPU:0", lines=[])])


def test_xla_runs_tuples_copies_wide_types_and_donated_arrays():
    pytest.importorskip("jax")
    text = """HloModule m, input_output_alias={ {0}: (0, {}, may-alias) }
    ENTRY main {
      x = f64[4] parameter(0)
      pair = (f64[4], bf16[2]) parameter(1)
      y = f64[4] get-tuple-element(pair), index=0
      z = bf16[2] get-tuple-element(pair), index=1
      sum = f64[4] add(x, y)
      same = bf16[2] copy(z)
      ROOT both = (f64[4], bf16[2]) tuple(sum, same)
    }"""
    x, z, flushes = np.arange(4) + 1e-12, np.ones(2, ml_dtypes.bfloat16), []
    results, times = xla.Xla("cpu").time(text, [x, x, z], 2, lambda: flushes.append(1))
    assert deviation(results, [2 * x, z]) == 0 and len(times) == len(flushes) == 2 and min(times) > 0
    with pytest.raises(DeviceError, match="XLA failed"):
        xla.Xla("cpu").time("HloModule", [], 1, print)


def test_beside_the_real_xla(hlocc, driver, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr(xla.Xla.__init__, "__defaults__", ("cpu",))
    files = json.loads(hlocc("bench", AXPY, DENSE, "--runs", 1, "--json").stdout)["files"]
    assert [file["xla"]["agrees"] for file in files] == [True, True]
