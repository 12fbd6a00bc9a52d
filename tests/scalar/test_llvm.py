"""From LLVM IR to PTX: the text, the workers and the cache."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hlocc.codegen import llvm, workers
from hlocc.codegen.builder import Builder
from hlocc.codegen.llvm import KernelSource, llvm_text, to_ptx
from hlocc.codegen.workers import compile_in_workers, compile_modules
from hlocc.diagnostics import InternalError
from hlocc.ir.dtypes import DType
from hlocc.options import Options
from hlocc.support.store import FOLDERS, Store
from hlocc.target import TARGETS
from tests.scalar.harness import assemble, needs_ptxas

UNCACHED = Options(cache=False)


def kernel(name, trips=10, instruction="st.shared.u32 [$0], $1;"):
    builder = Builder(UNCACHED)
    shared = builder.emit("ptrtoint ptr addrspace(3) @shared to i32", DType.U32)
    with builder.loop(trips) as step:
        builder.asm(instruction, [], shared, step, ordered=True)
    return KernelSource(name, 2, 128, builder.body(), min_blocks=3)


def modules(*sources):
    return {source.name: llvm_text([source]) for source in sources}


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path))
    return lambda: [path for path in tmp_path.rglob("*") if path.is_file()]


@needs_ptxas
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("count", [0, 2])
def test_one_valid_text(arch, count):
    ptx = to_ptx([kernel(f"k{i}") for i in range(count)], Options(target=TARGETS[arch], cache=False))
    assert ptx.isascii() and "//" not in ptx and ptx.count(".version") == 1
    assert ptx.count(".reqntid 128") == ptx.count(".minnctapersm 3") == count
    assemble(ptx, arch)


def test_a_kernel_does_not_depend_on_its_company():
    alone, together = to_ptx([kernel("b")], UNCACHED), to_ptx([kernel("a", 5), kernel("b")], UNCACHED)
    assert together.endswith(alone[alone.index(".visible") :])


def test_workers_give_the_same_text():
    batch = modules(*(kernel(f"k{i}", i + 2) for i in range(5)))
    assert compile_in_workers(batch, "sm_80", 2) == compile_modules(batch, "sm_80")


def test_workers_need_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from hlocc.codegen.workers import compile_in_workers\n"
        f"print(*compile_in_workers({modules(kernel('only'))!r}, 'sm_80', 1))"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, script], text=True, env=environment) == "only\n"


def reproducer_of(error):
    path = Path(re.search(r"in (\S+\.ll)", str(error.value))[1])
    text = path.read_text()
    path.unlink()
    return text


def test_a_dead_worker_leaves_a_reproducer():
    batch = modules(kernel("good"), kernel("fatal", instruction="st.shared.u32 [$0], $7;"))
    with pytest.raises(InternalError, match="kernel 'fatal'") as error:
        compile_in_workers(batch, "sm_80", 1)
    assert reproducer_of(error) == batch["fatal"]


def test_a_fatal_fault_in_a_small_job_spares_the_process():
    with pytest.raises(InternalError, match="kernel 'fatal'") as error:
        to_ptx([kernel("fatal", instruction="st.shared.u32 [$0], $7;")], UNCACHED)
    assert "$7" in reproducer_of(error) and error.value.exit_status == 3
    assert ".entry good(" in to_ptx([kernel("good")], UNCACHED)


def test_an_idle_worker_that_died_is_replaced():
    first = to_ptx([kernel("a")], UNCACHED)
    for worker in workers._idle:
        worker.process.kill()
        worker.process.wait()
    assert to_ptx([kernel("a")], UNCACHED) == first


def test_invalid_ir_is_an_internal_error():
    with pytest.raises(InternalError, match="kernel 'broken'") as error:
        to_ptx([KernelSource("broken", 0, 32, "nonsense")], UNCACHED)
    assert "nonsense" in reproducer_of(error)


def test_a_cached_kernel_is_not_compiled_again(entries, monkeypatch):
    first = to_ptx([kernel("a")], Options())
    compiled = []
    monkeypatch.setattr(
        llvm, "compile_modules", lambda batch, arch: compiled.extend(batch) or compile_modules(batch, arch)
    )
    assert to_ptx([kernel("a")], Options()) == first
    assert compiled == []
    assert to_ptx([kernel("renamed")], Options()) == to_ptx([kernel("renamed")], UNCACHED)
    assert compiled.pop() == "renamed" and compiled == []
    to_ptx([kernel("a"), kernel("b", 12)], Options())
    to_ptx([kernel("a", 11)], Options())
    to_ptx([kernel("a")], Options(target=TARGETS["sm_80"]))
    assert compiled == ["b", "a", "a"]
    assert len(entries()) == 4


def test_no_cache_writes_nothing(entries):
    to_ptx([kernel("a")], UNCACHED)
    assert entries() == []


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-9], lambda data: data.replace(b"128", b"\xff64")]
)
def test_a_damaged_entry_is_made_again(entries, damage):
    first = to_ptx([kernel("a")], Options())
    [entry] = entries()
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert to_ptx([kernel("a")], Options()) == first
    assert entry.read_bytes() == intact


def test_a_cache_out_of_reach_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path / "file"))
    assert to_ptx([kernel("a")], Options()) == to_ptx([kernel("a")], UNCACHED)


def test_an_entry_that_cannot_fit_displaces_nothing(tmp_path):
    store = Store(tmp_path, size_limit=1000, folders=1)
    store.put("small", "x")
    store.put("large", "x" * 2000)
    assert (store.get("small"), store.get("large")) == ("x", None)


def test_the_store_keeps_to_its_limit(tmp_path, entries):
    store = Store(tmp_path, size_limit=FOLDERS * 2500)
    for i in range(500):
        store.put(f"recipe {i}", "x" * 1000)
    assert store.size_limit / 2 < sum(path.stat().st_size for path in entries()) <= store.size_limit
    assert store.get("recipe 0") is None
    assert store.get("recipe 499") == "x" * 1000
