"""Autotuning over the stand-in driver, whose clock counts simulated instructions, and the record that it keeps."""

import json
from pathlib import Path

import numpy as np
import pytest

from hlocc import InputError, compile
from hlocc.compiler import Compilation
from hlocc.ir.ops import Op
from hlocc.options import Options
from hlocc.program.tuning import read_record
from hlocc.tiling.plan import plan_fusion
from hlocc.tiling.tuning import fusion_key, products_of
from hlocc.tools import autotune
from tests.support import graph_of

FORMAT_1 = Path(__file__).with_name("tuning_format_1.json")
DENSE = """
HloModule dense
ENTRY main {
  x = bf16[32,64] parameter(0)
  w = bf16[64,32] parameter(1)
  product = bf16[32,32] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  zero = bf16[] constant(0)
  zeros = bf16[32,32] broadcast(zero), dimensions={}
  ROOT y = bf16[32,32] maximum(product, zeros)
}
"""
# As the fusion pass would leave it, so that its key depends on no pass.
FUSED = (
    DENSE.replace("ENTRY main", "fused")
    + """
ENTRY main {
  a = bf16[32,64] parameter(0)
  b = bf16[64,32] parameter(1)
  ROOT f = bf16[32,32] fusion(a, b), kind=kInput, calls=fused
}
"""
)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "RUNS", 1)
    monkeypatch.setattr(autotune, "MOST_TILINGS", 3)
    (tmp_path / "m.hlo").write_text(DENSE)


def key_of(text, **options):
    return fusion_key(graph_of(text).entry.root, Options(**options))


def record_with(path, **changes):
    record = json.loads(FORMAT_1.read_text())
    record["entries"] = [record["entries"][0] | changes]
    Path(path).write_text(json.dumps(record))
    return path


def assert_right(program):
    generator = np.random.default_rng(0)
    arrays = [generator.integers(-2, 3, spec.shape).astype(spec.dtype) for spec in program.parameters]
    assert (program.run(arrays, "sim", sanitize=True)[0] == program.run(arrays, "reference")[0]).all()


def test_the_fastest_tiling_is_kept_and_followed(hlocc, driver):
    tuned = hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json", "--no-libraries").stdout
    (entry,) = read_record("t.json")
    assert (entry.arch, entry.gpu) == ("sm_90a", "Stand-in GPU") and entry.nanoseconds < entry.untuned_nanoseconds
    assert tuned == hlocc("compile", "m.hlo", "--tuning", "t.json").stdout != hlocc("compile", "m.hlo").stdout

    options = Options(tuned=((entry.fusion, entry.choice),))
    (fusion,) = [x for x in Compilation(graph_of(DENSE), options).optimised.entry.instructions if x.op is Op.FUSION]
    assert [str(product.tiles) for product in products_of(plan_fusion(fusion, options)[1])] == [entry.choice]
    (file,) = json.loads(hlocc("bench", "m.hlo", "--tuning", "t.json", "--runs", 1, "--json").stdout)["files"]
    assert file["median_us"] == pytest.approx(entry.nanoseconds / 1000, abs=0.01)
    assert_right(compile(DENSE, tuning="t.json"))

    driver.launches.clear()
    assert hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json").stdout == tuned and not driver.launches


@pytest.mark.parametrize(("microseconds", "wins"), [(0.1, True), (1000, False)])
def test_the_library_is_used_where_it_is_faster(hlocc, cublas, microseconds, wins):
    cublas.microseconds = microseconds
    thunks = hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json", "--emit", "thunks").stdout
    assert ("cublaslt" in thunks) == (read_record("t.json")[0].choice == "cublas") == wins
    assert (
        "cublaslt" not in hlocc("compile", "m.hlo", "--tuning", "t.json", "--no-libraries", "--emit", "thunks").stdout
    )
    assert_right(compile(DENSE, tuning="t.json"))


@pytest.mark.parametrize(
    ("fault", "message"), [({"bias": 0.05}, "rejecting 'cublas'"), ({"has_algorithms": False}, "not trying 'cublas'")]
)
def test_a_candidate_that_is_wrong_or_fails_never_wins(hlocc, cublas, fault, message):
    vars(cublas).update(fault, microseconds=0)
    done = hlocc("run", "m.hlo", "--autotune", "--tuning", "t.json")
    assert message in done.stderr and read_record("t.json")[0].choice != "cublas"


def test_a_candidates_fault_ends_tuning_and_the_next_process_skips_it(hlocc, cublas, driver):
    cublas.faults = True
    done = hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json", status=3)
    assert "'cublas' faulted" in done.stderr and "restarted" in done.stderr
    assert read_record("t.json")[0].choice != "cublas"
    driver.launches.clear()
    hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json")
    assert not driver.launches


def test_a_stale_entry_is_tuned_again_and_those_of_other_gpus_stay(hlocc, driver):
    record = json.loads(FORMAT_1.read_text())
    record["entries"].append(record["entries"][0] | {"gpu": "Stand-in GPU", "choice": "a tiling that is gone"})
    Path("t.json").write_text(json.dumps(record))
    hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json", "--no-libraries")
    (new,) = set(read_record("t.json")) - set(read_record(FORMAT_1))
    assert "gone" not in new.choice and set(read_record(FORMAT_1)) < set(read_record("t.json"))


@pytest.mark.parametrize(
    "change", [{"gpu": "another"}, {"arch": "sm_80"}, {"fusion": "0"}, {"choice": "tma 128x256x64 in 4 stages"}]
)
def test_an_entry_that_does_not_apply_changes_nothing(driver, tmp_path, change):
    applies = {"gpu": "Stand-in GPU", "choice": "cublas"}
    untuned = str(compile(DENSE))
    assert str(compile(DENSE, tuning=record_with(tmp_path / "t.json", **applies))) != untuned
    assert str(compile(DENSE, tuning=record_with(tmp_path / "t.json", **applies | change))) == untuned


def test_a_record_of_format_1_still_opens_and_its_keys_still_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("hlocc.devices.usable_gpu", lambda: None)
    assert {entry.fusion for entry in read_record(FORMAT_1)} == {key_of(FUSED)}
    program = compile(DENSE, arch="sm_90a", tuning=FORMAT_1)
    assert '"type":"Gemm"' in str(program)
    assert_right(program)
    (tmp_path / "t.json").write_bytes(FORMAT_1.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_record(tmp_path / "t.json") == read_record(FORMAT_1)


def test_the_key_follows_structure_and_precision_but_not_names_or_constants():
    assert key_of(FUSED.replace("product", "p").replace("constant(0)", "constant(1)")) == key_of(FUSED)
    wide = FUSED.replace("bf16", "f32")
    others = [FUSED, wide, FUSED.replace("64", "128"), FUSED.replace("maximum", "minimum")]
    assert len({*map(key_of, others), key_of(wide, tf32=False)}) == 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FORMAT_1.read_bytes()[:99], "is damaged: .*line"),
        (b"\xff\x00\xfe", "is damaged"),
        (b"[" * 100_000, "is damaged"),
        (FORMAT_1.read_bytes().ljust((16 << 20) + 1), "is past the size limit of 16 MiB"),
        (b"[]", "is not a tuning record"),
        (b'{"hlocc_tuning_format": 2}', "has format 2.*upgrade hlocc"),
        (b'{"hlocc_tuning_format": 1, "entries": [{"arch": "sm_80"}]}', "is damaged: Entry lacks its field 'gpu'"),
    ],
    ids=["truncated", "binary", "deep", "huge", "other", "newer", "incomplete"],
)
def test_a_record_that_cannot_be_read_is_refused_and_left_alone(hlocc, data, message):
    Path("t.json").write_bytes(data)
    with pytest.raises(InputError, match=rf"t\.json {message}"):
        compile(DENSE, tuning="t.json")
    hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json", status=2)
    assert Path("t.json").read_bytes() == data


def test_a_missing_record_or_gpu_is_named(hlocc, monkeypatch):
    monkeypatch.setattr("hlocc.runtime.cuda.gpus.DRIVER_LIBRARY", "libabsent.so.1")
    assert "cannot read the tuning record" in hlocc("compile", "m.hlo", "--tuning", "t.json", status=2).stderr
    assert "--autotune needs a GPU" in hlocc("compile", "m.hlo", "--autotune", "--tuning", "t.json", status=3).stderr
    assert not Path("t.json").exists()
