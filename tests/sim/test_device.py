"""The simulator as a device: memory, limits, counters, scheduling and bad PTX."""

import _thread
import contextlib
import random
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

from hlocc.diagnostics import CompileError, DeviceError, Error, SanitizerError
from hlocc.runtime.device import KernelCall
from hlocc.sim.simulator import Simulator
from tests.sim.kernels import HEADER, kernel, place, run
from tests.support import ROOT

CALL = KernelCall("k", (1, 1, 1), (32, 1, 1), ())
FOREVER = "again: bra again;"


def launch(text, call=CALL, simulator=None):
    simulator = simulator or Simulator()
    simulator.launch(simulator.load(text), call)


def test_memory_is_checked():
    simulator = Simulator()
    before = simulator.free_bytes()
    empty, address = simulator.allocate(0), simulator.allocate(100)
    assert address % 256 == empty % 256 == 0
    assert simulator.free_bytes() == before - 100
    assert simulator.download(empty, 0).size == 0
    with pytest.raises(DeviceError, match="not inside"):
        simulator.fill(address + 1, 0, 100)
    with pytest.raises(DeviceError, match="out of memory"):
        simulator.allocate(1 << 60)
    simulator.free(address)
    with pytest.raises(DeviceError, match="not inside"):
        simulator.download(address, 1)
    with pytest.raises(DeviceError, match="cannot free"):
        simulator.free(address)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"block": (32, 33, 1)}, "1056 threads"),
        ({"block": (1, 1, 65)}, "the block"),
        ({"grid": (1, 65536, 1)}, "the grid"),
        ({"grid": (0, 1, 1)}, "the grid"),
        ({"shared_bytes": 227 * 1024 + 1}, "shared memory"),
        ({"arguments": ()}, "1 parameters"),
        ({"arguments": (bytes(4),)}, "has 8 bytes"),
        ({"kernel": "kk"}, "did you mean 'k'"),
    ],
)
def test_launch_limits(change, words):
    largest = KernelCall("k", (1, 2, 1), (32, 32, 1), (bytes(8),), 227 * 1024)
    launch(kernel("", 1), largest)
    with pytest.raises(DeviceError, match=words):
        launch(kernel("", 1), replace(largest, **change))


@pytest.mark.parametrize(
    ("text", "call", "words"),
    [
        (kernel("", 0, attributes=".reqntid 64"), CALL, "reqntid"),
        (kernel("", 0, attributes=".reqnctapercluster 2"), CALL, "clusters"),
        (kernel("", 0, attributes=".maxntid 16, 1, 1"), CALL, "limit is 16"),
        (kernel(".shared .b8 big[49153];", 0), CALL, "static shared"),
        (kernel("", 0).replace("sm_90a", "sm_86"), replace(CALL, shared_bytes=100 * 1024), "sm_86"),
        (HEADER + ".entry k(.param .b8 p[32765]) {}", replace(CALL, arguments=(bytes(32765),)), "limit is 32764"),
        (kernel("trap;", 0), CALL, "traps"),
    ],
    ids=["reqntid", "cluster", "maxntid", "static", "target", "parameters", "trap"],
)
def test_kernel_limits(text, call, words):
    with pytest.raises(DeviceError, match=words):
        launch(text, call)


def test_parameter_sizes():
    simulator = Simulator()
    text = HEADER + ".entry k(.param .u32 a, .param .align 64 .b8 b[128], .param .u64 .ptr .global .align 1 c) {}"
    assert simulator.parameter_sizes(simulator.load(text), "k") == (4, 128, 8)


@pytest.mark.parametrize(
    ("stride", "vector", "sectors", "conflicts"),
    [
        (0, False, 1, 0),
        (4, False, 4, 0),
        (8, False, 8, 1),
        (128, False, 32, 31),
        (132, False, 32, 0),
        (16, True, 16, 0),
        (32, True, 32, 4),
    ],
)
def test_counters(stride, vector, sectors, conflicts):
    access, value = ("v4.b32", "{%r1, %r2, %r3, %r4}") if vector else ("b32", "%r1")
    body = f"""mad.wide.u32 %d0, %t, {stride}, %a0; ld.global.{access} {value}, [%d0];
        mad.lo.u32 %r0, %t, {stride}, %s; st.shared.{access} [%r0], {value};"""
    simulator = Simulator(profile=True)
    run(body, np.zeros(2048, "u4"), blocks=3, shared=8192, simulator=simulator)
    (profile,) = simulator.profiles
    assert (profile.kernel, profile.label, profile.instructions) == ("k", "fusion.7", 3 * 9)
    assert (profile.global_bytes_read, profile.global_bytes_written) == (3 * 32 * (16 if vector else 4), 0)
    assert (profile.global_sectors_read, profile.shared_accesses, profile.bank_conflicts) == (
        3 * sectors,
        3,
        3 * conflicts,
    )


def test_tables_local_memory_and_partial_warps():
    body = """.local .align 4 .b8 mine[4]; st.local.u32 [mine], %t; bar.sync 0;
        and.b32 %r0, %t, 3; mov.u64 %d0, table; mad.wide.u32 %d0, %r0, 4, %d0; ld.const.f32 %r1, [%d0];
        ld.local.u32 %r2, [mine]; cvt.rn.f32.u32 %r2, %r2; ld.global.s8 %r3, [bias+1]; cvt.rn.f32.s32 %r3, %r3;
        fma.rn.f32 %r1, %r1, %r2, %r3; mad.wide.u32 %d1, %t, 4, %a0; st.global.f32 [%d1], %r1;"""
    tables = ".const .align 4 .f32 table[4] = {0f3F800000, 2.5, -1.0}; .global .b8 bias[] = {0, 254};"
    (got,) = run(body, np.zeros(45, "f4"), threads=45, declarations=tables)
    np.testing.assert_array_equal(got, np.resize([1, 2.5, -1, 0], 45) * np.arange(45) - 2)


def test_jump_tables_and_guarded_calls():
    body = """rem.u32 %r0, %t, 3; table: .branchtargets\n two, one,\n two; brx.idx %r0, table;
        one: mov.u32 %r1, 1; bra done; two: mov.u32 %r1, 2; done: setp.lt.u32 %p0, %t, 4;
        { .param .b32 x; st.param.b32 [x], %r1; @%p0 call (x), twice, (x); ld.param.b32 %r1, [x]; }
        mad.wide.u32 %d0, %t, 4, %a0; st.global.u32 [%d0], %r1;"""
    twice = """.func (.param .b32 y) twice(.param .b32 x) {
        .reg .b32 r; ld.param.b32 r, [x]; add.u32 r, r, r; st.param.b32 [y], r; ret; trap; }"""
    assert run(body, np.zeros(6, "u4"), threads=6, declarations=twice)[0].tolist() == [4, 2, 4, 4, 1, 2]


def test_calls_that_multiply_are_refused():
    functions = "".join(f".func f{n + 1}() {{ call f{n}; call f{n}; }}\n" for n in range(40))
    with pytest.raises(CompileError, match="more than 4096 calls"):
        launch(kernel("call f40;", 0, ".func f0() {}\n" + functions))


def test_copies_fill_with_zeros_past_their_source_size():
    body = """mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %a0; mad.wide.u32 %d1, %t, 16, %a1;
        mad.lo.s32 %r1, %t, -16, 37; max.s32 %r1, %r1, 0; min.s32 %r1, %r1, 16;
        cp.async.cg.shared.global [%r0], [%d0], 16, %r1; cp.async.wait_all;
        ld.shared.v2.b64 {%d2, %d3}, [%r0]; st.global.v2.b64 [%d1], {%d2, %d3};"""
    source = np.arange(1, 38, dtype="u1")
    _, got = run(body, source, np.ones(512, "u1"), shared=512)
    np.testing.assert_array_equal(got, np.pad(source, (0, 512 - 37)))


@pytest.mark.parametrize(("backwards", "last"), [(False, 2), (True, 0)])
def test_warps_can_take_turns_in_either_order(backwards, last):
    body = "mov.u32 %r0, %warpid; st.global.u32 [%a0], %r0;"
    assert run(body, np.ones(1, "u4"), threads=96, simulator=Simulator(backwards=backwards))[0] == last


def test_lanes_that_contend_for_a_lock_all_get_it():
    body = """again: atom.global.cas.b32 %r0, [%a0], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra again;
        membar.gl; ld.global.u32 %r1, [%a0+4]; add.u32 %r1, %r1, 1; st.global.u32 [%a0+4], %r1; membar.gl;
        atom.global.exch.b32 %r0, [%a0], 0;"""
    assert run(body, np.zeros(2, "u4"), threads=64, blocks=2)[0].tolist() == [0, 128]


def test_blocks_on_several_threads_lose_no_update_and_no_count():
    simulator = Simulator(profile=True, cores=3)
    body = "red.global.add.u32 [%a0], 1; atom.global.add.f64 %d0, [%a1], 0.5;"
    count, total = run(body, np.zeros(1, "u4"), np.zeros(1, "f8"), blocks=50_000, simulator=simulator)
    assert (count[0], total[0]) == (1_600_000, 800_000)
    assert simulator.profiles[0].instructions == 8 * 50_000


def test_a_fault_on_any_thread_stops_the_others():
    body = f"setp.eq.u32 %p0, %b, 1; @%p0 st.global.u32 [%a0+4], 1; {FOREVER}"
    with pytest.raises(SanitizerError, match=r"block \(1, 0, 0\)"):
        run(body, np.zeros(1, "u4"), blocks=2, simulator=Simulator(cores=2))


def test_ctrl_c_stops_a_kernel_that_never_ends(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    simulator = Simulator(cores=2)
    flag = place(simulator, np.zeros(1, "u4"))
    threads_before = set(threading.enumerate())

    def interrupt_once_running():
        while simulator.download(flag.address, 4).view("u4")[0] < 1_000_000:
            pass
        _thread.interrupt_main()

    watcher = threading.Thread(target=interrupt_once_running, daemon=True)
    watcher.start()
    text = kernel(
        "again: red.global.add.u32 [%a0], 1; add.u32 %r0, %r0, 1;" + "mov.u32 %r1, %r0;" * 30 + "bra again;", 1
    )
    with pytest.raises(KeyboardInterrupt):
        launch(text, KernelCall("k", (4, 1, 1), (32, 1, 1), (flag,)), simulator)
    count = simulator.download(flag.address, 4).view("u4")[0]
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(10)
        assert not thread.is_alive()
    assert simulator.download(flag.address, 4).view("u4")[0] == count


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("addd.u32 %r0, %r0, 1;", "did you mean 'add'"),
        ("add.u32.wide %r0, %r0, 1;", "modifier .wide"),
        ("add %r0, %r0, 1;", "needs one of"),
        ("add.u32 %r0, %r0;", "more than 2 operands"),
        ("add.u32 %r0, %r0, 1, 2;", "takes 3 operands"),
        ("add.u32 %r0, %r32, 1;", "'%r32' is not declared"),
        ("add.u64 %d0, %r0, 1;", "32-bit operand is used"),
        ("add.u32 1, %r0, 1;", "cannot be a destination"),
        ("mov.u32 %tid.x, 1;", "cannot be a destination"),
        ("@%r0 ret;", "not a predicate"),
        ("bra %r0;", "label"),
        ("{ inner: } bra inner;", "not declared"),
        ("ld.global.v4.b32 {%r0, %r1}, [%d0];", "needs 4"),
        ("ld.global.b32 %r0, %d0;", "brackets"),
        ("ld.global.b32 %r0, [%d0;", "unclosed"),
        ("mov.u32 %r0, 09;", "number"),
        ("call.uni k;", "only a function"),
        ("cp.async.bulk.global.shared::cta.bulk_group [%d0], [%s], 16;", "only tensor copies"),
        ("barrier.cluster.arrive;", "clusters"),
        (".reg .b7 %x;", "scalar type"),
        ("#include <x>", "expected an instruction"),
        ("{" * 200 + "}" * 200, "nest"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_ptx_is_located(statement, words):
    text = kernel(statement, 0)
    with pytest.raises(CompileError, match=words) as caught:
        launch(text)
    assert statement in text.splitlines()[caught.value.span.line - 1]


def test_an_instruction_that_the_target_lacks_is_refused():
    with pytest.raises(CompileError, match="sm_80 does not have"):
        launch(kernel("elect.sync %r0|%p0, -1;", 0).replace("sm_90a", "sm_80"))


def test_windows_line_ends_a_byte_order_mark_and_comments_change_nothing():
    text = "\ufeff" + kernel("/* } ; */ mov.u32 %r0, 7; // {\n.loc 1 2 3\nst.global.u32 [%a0], %r0;", 1).replace(
        "\n", "\r\n"
    )
    simulator = Simulator()
    result = place(simulator, np.zeros(1, "u4"))
    launch(text, replace(CALL, arguments=(result,)), simulator)
    assert simulator.download(result.address, 4).view("u4") == 7


def test_damaged_text_only_ever_raises_our_errors():
    body = """mad.wide.u32 %d0, %t, 8, %a0; ld.global.v2.b32 {%r0, %r1}, [%d0+0];
        { .reg .pred q; setp.lt.s32 q|%p1, %t, 9;
        @!q bra skip; st.shared.u32 [shared+4], 0x10; skip: } shfl.sync.up.b32 %r2|%p2, %r0, 1, 0, -1;
        ld.const.f32 %r3, [table+4]; fma.rn.f32 %r3, %r3, 0f3F800000, %r2; bar.sync 0; st.global.u32 [%d0], %r3;"""
    text, rng = kernel(body, 1, ".const .f32 table[2] = {1.0, 2.0};"), random.Random(0)
    simulator = Simulator(sanitize=True)
    call = replace(CALL, arguments=(place(simulator, np.zeros(64, "u4")),), shared_bytes=8)
    launch(text, call, simulator)
    survived = 0
    for _ in range(600):
        at = rng.randrange(len(text))
        with contextlib.suppress(Error):
            launch(text[:at] + rng.choice(["", *"{}[](),;.!|+-_9 "]) + text[at + rng.randrange(4) :], call, simulator)
            survived += 1
    assert 0 < survived < 300


def test_a_damaged_cache_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path))
    script = (
        "from hlocc.sim.native.jit import Function; from hlocc.sim.native.values import U32;"
        "assert Function([U32], lambda x: x * 6).from_python(7) == 42"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-40])
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
    assert entry.read_bytes() == whole
