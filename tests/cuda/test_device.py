"""The CUDA device, through the real `cuda.bindings`, over the stand-in driver."""

import struct
from contextlib import closing, nullcontext

import numpy as np
import pytest

from hlocc.devices import default_arch, open_device
from hlocc.diagnostics import DeviceError, InputError
from hlocc.runtime.cuda.gpus import find_gpu
from hlocc.runtime.device import KernelCall, Pointer, TensorMap

ONE = (1, 1, 1)
PTX = """
.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 128 .b8 dynamic[];

// out[thread] = value + thread, by way of the shared memory at `offset`.
.visible .entry store(.param .u64 out, .param .u32 value, .param .u32 offset)
{
    .reg .b32 %thread, %x, %shared, %offset;
    .reg .b64 %out;
    ld.param.u64 %out, [out];
    ld.param.u32 %x, [value];
    ld.param.u32 %offset, [offset];
    mov.u32 %thread, %tid.x;
    mov.u32 %shared, dynamic;
    add.u32 %shared, %shared, %offset;
    mad.lo.u32 %shared, %thread, 4, %shared;
    add.u32 %x, %x, %thread;
    st.shared.u32 [%shared], %x;
    ld.shared.u32 %x, [%shared];
    mad.wide.u32 %out, %thread, 4, %out;
    st.global.u32 [%out], %x;
    ret;
}

// Stores a box of 2 by 4 words, each its thread's number, at column 4 of row 1.
.visible .entry store_box(.param .align 64 .b8 map[128])
{
    .reg .pred %other;
    .reg .b32 %thread, %shared, %mine, %row, %column;
    .reg .b64 %map;
    mov.u32 %thread, %tid.x;
    mov.u32 %shared, dynamic;
    mad.lo.u32 %mine, %thread, 4, %shared;
    st.shared.u32 [%mine], %thread;
    fence.proxy.async.shared::cta;
    bar.sync 0;
    setp.ne.u32 %other, %thread, 0;
    @%other ret;
    mov.b64 %map, map;
    cvta.param.u64 %map, %map;
    mov.u32 %column, 4;
    mov.u32 %row, 1;
    cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {%column, %row}], [%shared];
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;
    ret;
}
"""


@pytest.fixture
def device(driver):
    with closing(open_device("cuda")) as device:
        yield device


def store(address, *, offset=0, block=(4, 1, 1), shared_bytes=16):
    arguments = (Pointer(address, 16), struct.pack("I", 10), struct.pack("I", offset))
    return KernelCall("store", ONE, block, arguments, shared_bytes, label="stored")


def words(device, address, count):
    return device.download(address, 4 * count).view(np.uint32).tolist()


def test_copies_and_fills(device):
    first, second, empty = device.allocate(8), device.allocate(8), device.allocate(0)
    device.upload(first, np.arange(16, dtype=np.uint8)[::2])
    device.fill(second, 255, 8)
    device.copy(second + 2, first + 1, 3)
    assert device.download(second, 8).tolist() == [255, 255, 2, 4, 6, 255, 255, 255]
    assert device.download(empty, 0).size == 0
    with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
        device.copy(second + 1, first, 8)


def test_a_launch_passes_pointers_and_values(device):
    out = device.allocate(16)
    device.launch(device.load(PTX), store(out))
    assert words(device, out, 4) == [10, 11, 12, 13]


def test_large_shared_memory_is_opted_in_to(device):
    out, module = device.allocate(16), device.load(PTX)
    device.launch(module, store(out))
    device.launch(module, store(out, offset=200_000, shared_bytes=200_016))
    assert words(device, out, 4) == [10, 11, 12, 13]
    with pytest.raises(DeviceError, match="'stored' with 300,000 bytes of shared memory"):
        device.launch(module, store(out, shared_bytes=300_000))


@pytest.mark.parametrize(("rows", "flags"), [(2048, 0xDF), (2049, 0xFF)])
def test_an_old_drivers_flag_is_cleared_in_the_map_of_a_small_tensor(device, monkeypatch, rows, flags):
    from hlocc.runtime.cuda.driver import encode_tensor_map

    monkeypatch.setattr("tests.cuda.driver.encode_tensor_map", lambda description: b"\xff" * 128)
    base = Pointer(device.allocate(64 * rows), 64 * rows)
    with device.context:
        encoded = encode_tensor_map(TensorMap("UINT16", base, (32, rows), (64,), (32, 8), (1, 1)))
    assert encoded == b"\xff" * 10 + bytes([flags]) + b"\xff" * 117


def test_tensor_maps(device):
    out, module = device.allocate(4 * 32), device.load(PTX)
    device.fill(out, 0, 4 * 32)

    def launch(row_bytes):
        tensor = TensorMap("UINT32", Pointer(out, 4 * 32), (8, 4), (row_bytes,), (4, 2), (1, 1), l2_promotion="L2_128B")
        device.launch(module, KernelCall("store_box", ONE, (8, 1, 1), (tensor,), shared_bytes=32))

    launch(32)
    want = np.zeros((4, 8), int)
    want[1:3, 4:] = np.arange(8).reshape(2, 4)
    assert words(device, out, 32) == want.ravel().tolist()
    with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
        launch(36)


def test_out_of_memory_says_how_much_is_free(device, driver):
    driver.memory_bytes = 4096
    kept = device.allocate(1024)
    with pytest.raises(DeviceError, match=r"out of memory .* 4,000 bytes needed, 3,072 free"):
        device.allocate(4000)
    device.free(kept)
    assert device.free_bytes() == 4096


def test_a_failed_load_shows_the_jit_log(device):
    with pytest.raises(DeviceError, match=r"(?s)CUDA_ERROR_INVALID_PTX.*\n.+"):
        device.load(PTX.replace(".target", ".tarjet"))


@pytest.mark.parametrize(
    ("capability", "target", "runs"),
    [
        *[(90, "sm_80", True), (90, "sm_90a", True), (103, "sm_100f", True), (120, "sm_90", True)],
        *[(90, "sm_120a", False), (80, "sm_86", False), (100, "sm_90a", False), (120, "sm_100f", False)],
    ],
)
def test_ptx_loads_only_on_a_gpu_that_can_run_it(device, driver, capability, target, runs):
    driver.capability = capability
    with nullcontext() if runs else pytest.raises(DeviceError, match=f"(?s)CUDA_ERROR_INVALID_PTX.*{target}"):
        device.load(PTX.replace("sm_90a", target))


def test_ptx_newer_than_the_driver_is_refused(device):
    with pytest.raises(DeviceError, match="CUDA_ERROR_UNSUPPORTED_PTX_VERSION"):
        device.load(PTX.replace(".version 8.7", ".version 9.1"))


def test_a_refused_launch_leaves_the_device_usable(device):
    out, module = device.allocate(16), device.load(PTX)
    with pytest.raises(DeviceError, match="launching 'stored' failed"):
        device.launch(module, store(out, block=(64, 32, 1)))
    with pytest.raises(DeviceError, match="finding kernel 'absent' failed"):
        device.launch(module, KernelCall("absent", ONE, ONE, ()))
    with pytest.raises(InputError, match=r"parameters of \[8, 4, 4\] bytes, not \[8\]"):
        device.launch(module, KernelCall("store", ONE, ONE, (Pointer(out, 16),)))
    device.launch(module, store(out))
    assert words(device, out, 1) == [10]


def test_after_a_kernels_fault_the_process_must_be_restarted(driver):
    from hlocc.runtime.cuda.driver import call, cu

    faulty = open_device("cuda")
    faulty.launch(faulty.load(PTX), store(0))
    for step in (faulty.synchronize, faulty.close, lambda: open_device("cuda").load(PTX)):
        with pytest.raises(DeviceError, match=r"CUDA_ERROR_LAUNCH_FAILED.*restarted"):
            step()
    assert driver.retained == 1
    call(cu.cuDevicePrimaryCtxRelease, 0)
    with pytest.raises(DeviceError, match="restarted"):
        call(cu.cuDevicePrimaryCtxRetain, 0)


def test_each_call_uses_its_own_gpu_and_leaves_the_threads_context_alone(driver):
    from hlocc.runtime.cuda.device import CudaDevice

    driver.gpus = 2
    with closing(CudaDevice(find_gpu(0))) as first, closing(CudaDevice(find_gpu(1))) as second:
        placed = [(device, device.load(PTX), device.allocate(16)) for device in (first, second)]
        for device, module, out in placed:
            device.launch(module, store(out))
            assert words(device, out, 1) == [10] and driver.context is None
        with pytest.raises(DeviceError):
            words(first, out, 1)


def test_closing_frees_every_handle(driver):
    device = open_device("cuda", profile=True)
    device.launch(device.load(PTX), store(device.allocate(16)))
    assert [(time.label, time.microseconds > 0) for time in device.times] == [("stored", True)]
    assert driver.open_handles()
    device.close()
    assert (driver.open_handles(), driver.retained) == ([], 1)


@pytest.mark.parametrize(
    ("capability", "arch"), [(80, "sm_80"), (87, "sm_86"), (90, "sm_90a"), (100, "sm_100a"), (103, "sm_89")]
)
def test_the_default_architecture_is_one_that_the_gpu_runs(driver, capability, arch):
    driver.capability = capability
    assert default_arch() == arch


@pytest.mark.parametrize(
    ("gpus", "capability", "cause"), [(0, 90, "CUDA_ERROR_NO_DEVICE"), (1, 75, "older than sm_80")]
)
def test_without_a_usable_gpu_auto_simulates_and_cuda_says_why(driver, gpus, capability, cause):
    driver.gpus, driver.capability = gpus, capability
    with closing(open_device("auto")) as device:
        assert "simulator" in device.description
    with pytest.raises(DeviceError, match=cause):
        open_device("cuda")


def test_no_driver_is_a_plain_message(monkeypatch):
    monkeypatch.setattr("hlocc.runtime.cuda.gpus.DRIVER_LIBRARY", "libabsent.so.1")
    with pytest.raises(DeviceError, match="no NVIDIA driver was found"):
        open_device("cuda")
