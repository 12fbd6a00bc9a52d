"""A tile comes in by TMA, goes through wgmma and leaves by TMA. Each step of the protocol is needed."""

from dataclasses import replace

import numpy as np
import pytest

from hlocc.diagnostics import DeviceError, LaunchError, SanitizerError
from hlocc.runtime.device import Access, KernelCall, Pointer, TensorMap
from hlocc.sim.simulator import Simulator
from hlocc.sim.tensor_map import encode_tensor_map
from tests.sim.kernels import HEADER, fetch, place

WAIT_FOR_LOAD = "wait: mbarrier.try_wait.parity.shared.b64 %done, [%s+4096], 0; @!%done bra wait;"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f0, %f1, %f2, %f3}, %tile, %tile, 0, 1, 1, 0, 0;"
WAIT_FOR_WGMMA, WAIT_FOR_STORE = "wgmma.wait_group.sync.aligned 0;", "cp.async.bulk.wait_group.read 0;"
# The product of a 64x16 tile with the transpose of its own first 8 rows.
KERNEL = f"""{HEADER}.extern .shared .align 1024 .b8 shared[];
.entry k(.param .align 64 .b8 source[128], .param .align 64 .b8 result[128]) {{
.reg .pred %first, %done; .reg .b32 %t, %s, %r<4>; .reg .f32 %f<4>; .reg .b64 %map, %tile;
mov.u32 %t, %tid.x; mov.u32 %s, shared; setp.eq.u32 %first, %t, 0;
@%first mbarrier.init.shared.b64 [%s+4096], 1;
bar.sync 0;
@%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+4096], 2048;
cvta.param.u64 %map, source;
@%first cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%map, {{0, 0}}], [%s+4096];
{WAIT_FOR_LOAD}
cvt.u64.u32 %tile, %s; shr.u64 %tile, %tile, 4; or.b64 %tile, %tile, 0xC000001000010000;
wgmma.fence.sync.aligned;
{WGMMA}
wgmma.commit_group.sync.aligned;
{WAIT_FOR_WGMMA}
and.b32 %r0, %t, 31; shr.u32 %r1, %t, 5; mad.lo.u32 %r0, %r0, 8, %s; mad.lo.u32 %r0, %r1, 512, %r0;
st.shared.v2.f32 [%r0+2048], {{%f0, %f1}}; st.shared.v2.f32 [%r0+2304], {{%f2, %f3}};
fence.proxy.async;
bar.sync 1;
cvta.param.u64 %map, result;
@%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {{0, 0}}], [%s+2048];
cp.async.bulk.commit_group;
{WAIT_FOR_STORE}
}}"""
TILE = np.random.default_rng(0).integers(-4, 5, (64, 16)).astype("f2")
PRODUCT = TILE.astype("f4") @ TILE[:8].T.astype("f4")


def multiply(text=KERNEL, simulator=None, encode=lambda tensor: tensor, rows=64):
    simulator = simulator or Simulator(sanitize=True)
    source, result = place(simulator, TILE, Access.READ), place(simulator, np.zeros_like(PRODUCT), Access.WRITE)
    maps = (
        TensorMap("FLOAT16", source, (16, rows), (32,), (16, 64), (1, 1), swizzle="32B"),
        TensorMap("FLOAT32", result, (8, 64), (32,), (8, 64), (1, 1)),
    )
    simulator.launch(simulator.load(text), KernelCall("k", (1, 1, 1), (128, 1, 1), tuple(map(encode, maps)), 4104))
    return fetch(simulator, result, PRODUCT)


def test_product_and_counters():
    simulator = Simulator(sanitize=True, profile=True)
    np.testing.assert_array_equal(multiply(simulator=simulator), PRODUCT)
    (profile,) = simulator.profiles
    assert (profile.global_bytes_read, profile.global_sectors_written, profile.tensor_flops) == (
        2048,
        64,
        2 * 64 * 8 * 16,
    )


def test_maps_may_come_as_raw_bytes():
    np.testing.assert_array_equal(multiply(encode=encode_tensor_map), PRODUCT)
    with pytest.raises(SanitizerError, match="bad_copy"):
        multiply(encode=lambda tensor: bytes(128))


def test_rows_past_the_tensor_are_zero_but_the_tensor_must_fit_its_buffer():
    np.testing.assert_array_equal(multiply(rows=50), PRODUCT * (np.arange(64) < 50)[:, None])
    with pytest.raises(SanitizerError, match="global_oob_read"):
        multiply(encode=lambda tensor: replace(tensor, base=replace(tensor.base, size=2000)))


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("async_hazard", WAIT_FOR_LOAD, "bar.sync 2;"),
        ("barrier_deadlock", "4096], 2048;", "4096], 2064;"),
        ("uninitialised_shared_read", "@%first mbarrier.init", "// mbarrier.init"),
        ("shared_race", "bar.sync 0;", ""),
        ("missing_wgmma_fence", "wgmma.fence.sync.aligned;", ""),
        ("missing_wgmma_fence", WGMMA, f"add.f32 %f2, %f2, %f2; {WGMMA}"),
        ("accumulator_in_flight", WAIT_FOR_WGMMA, "wgmma.wait_group.sync.aligned 1;"),
        ("async_hazard", WAIT_FOR_WGMMA, f"bar.sync 2; @%first st.shared.u32 [%s], 5; bar.sync 2; {WAIT_FOR_WGMMA}"),
        ("missing_proxy_fence", "fence.proxy.async;", ""),
        ("missing_proxy_fence", WAIT_FOR_LOAD, f"{WAIT_FOR_LOAD} @%first st.shared.u32 [%s], 5; bar.sync 2;"),
        ("async_hazard", WAIT_FOR_STORE, ""),
        ("async_hazard", WAIT_FOR_STORE, f"@%first st.shared.u32 [%s+2048], 5; {WAIT_FOR_STORE}"),
        ("bad_copy", "[%s+2048];", "[%s+2064];"),
    ],
)
def test_broken_protocol(kind, old, new):
    with pytest.raises(SanitizerError) as caught:
        multiply(KERNEL.replace(old, new))
    assert caught.value.kind == kind


SET_A = "mov.b32 %r0, 0; mov.b32 %r1, 0; mov.b32 %r2, 0; mov.b32 %r3, 0;"
FROM_REGISTERS = KERNEL.replace("wgmma.fence", f"{SET_A} wgmma.fence").replace(
    "%tile, %tile, 0, 1, 1, 0, 0;", "{%r0, %r1, %r2, %r3}, %tile, 0, 1, 1, 0;"
)


@pytest.mark.parametrize(
    ("kind", "before", "instruction"),
    [
        ("accumulator_in_flight", WAIT_FOR_WGMMA, "add.u32 %r3, %t, 1;"),
        ("accumulator_in_flight", WAIT_FOR_WGMMA, "mov.b32 %r0, %t;"),
        ("accumulator_in_flight", WAIT_FOR_WGMMA, "mov.b32 %r1, 7;"),
        ("accumulator_in_flight", WAIT_FOR_WGMMA, "mov.b32 %f1, 0;"),
        ("missing_wgmma_fence", "wgmma.mma_async", "add.u32 %r2, %t, 1;"),
    ],
)
def test_the_registers_of_a_are_watched_like_the_accumulators(kind, before, instruction):
    assert not multiply(FROM_REGISTERS).any()
    with pytest.raises(SanitizerError) as caught:
        multiply(FROM_REGISTERS.replace(before, f"{instruction} {before}"))
    assert caught.value.kind == kind


def test_what_cp_async_wrote_needs_a_proxy_fence_after_its_wait():
    def with_copy(ending):
        copy = "mov.u64 %map, zeros; @%first cp.async.cg.shared.global [%s+2032], [%map], 16;"
        text = KERNEL.replace(".entry", ".global .align 16 .b8 zeros[16];\n.entry")
        return text.replace(WAIT_FOR_LOAD, f"{WAIT_FOR_LOAD} {copy} {ending} bar.sync 2;")

    np.testing.assert_array_equal(multiply(with_copy("cp.async.wait_all; fence.proxy.async;"))[:63], PRODUCT[:63])
    for ending in ("cp.async.wait_all;", "fence.proxy.async; cp.async.wait_all;"):
        with pytest.raises(SanitizerError, match="missing_proxy_fence"):
            multiply(with_copy(ending))


def test_the_proxy_fence_may_follow_the_barrier():
    np.testing.assert_array_equal(
        multiply(KERNEL.replace("fence.proxy.async;", "bar.sync 2; fence.proxy.async;")), PRODUCT
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"base": Pointer(8, 0)}, "address"),
        ({"dims": (0, 4)}, "sizes"),
        ({"byte_strides": (136,)}, "strides"),
        ({"byte_strides": ()}, "rank 2"),
        ({"box": (64, 257)}, "box sizes"),
        ({"box": (4, 4)}, "not a multiple of 16"),
        ({"swizzle": "64B"}, "swizzle"),
        ({"element_strides": (1, 9)}, "element strides"),
        ({"data_type": "UINT16", "oob_fill": "NAN_REQUEST_ZERO_FMA"}, "NaN"),
        ({"data_type": "FLOAT7"}, "data type"),
    ],
)
def test_tensor_map_rules(change, words):
    good = TensorMap("BFLOAT16", Pointer(256, 0), (64, 4), (128,), (64, 4), (1, 1), swizzle="128B")
    assert len(encode_tensor_map(good)) == 128
    with pytest.raises(DeviceError, match=words):
        encode_tensor_map(replace(good, **change))


def test_copies_that_are_never_waited_for_do_not_pile_up_without_end(monkeypatch):
    monkeypatch.setattr("hlocc.sim.requests.MAX_HELD_BYTES", 2048)
    np.testing.assert_array_equal(multiply(), PRODUCT)  # A load and a store of that size, one after the other.
    endless = KERNEL.replace("cvta.param.u64 %map, result;", "again: cvta.param.u64 %map, result;")
    with pytest.raises(SanitizerError, match="copies in flight"):
        multiply(endless.replace(WAIT_FOR_STORE, "@%first bra again;"))


def test_a_descriptor_with_a_base_offset_is_refused():
    with pytest.raises(LaunchError, match="base offset"):
        multiply(KERNEL.replace("0xC000001000010000", "0xC002001000010000"))
