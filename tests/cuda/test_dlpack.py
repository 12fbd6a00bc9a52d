"""Arrays on the GPU, in and out through DLPack, over the stand-in driver."""

import ctypes
import gc
import threading
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

import hlocc
from hlocc.devices import open_device

X = np.arange(24, dtype=np.float32).reshape(4, 6)
ADD = """
HloModule add
ENTRY main {
  x = f32[4,6] parameter(0)
  y = f32[4,6] parameter(1)
  ROOT sum = f32[4,6] add(x, y)
}
"""
ACCUMULATE = ADD.replace("HloModule add", "HloModule add, input_output_alias={ {}: (0, {}, may-alias) }")
CODES = {"i": 0, "u": 1, "f": 2}  # DLDataTypeCode
READ_ONLY = 1


class Tensor(ctypes.Structure):
    """DLManagedTensorVersioned, written out here so that the exchange has a second party besides cuda.core."""

    _fields_ = (
        *(("version", ctypes.c_uint32 * 2), ("context", ctypes.c_void_p)),
        *(("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)), ("flags", ctypes.c_uint64)),
        *(("data", ctypes.c_uint64), ("device", ctypes.c_int32 * 2), ("rank", ctypes.c_int32)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64))),
        ("byte_offset", ctypes.c_uint64),
    )


def capsule_function(name, *types):
    return ctypes.PYFUNCTYPE(*types)((f"PyCapsule_{name}", ctypes.pythonapi))


NAME = b"dltensor_versioned"
new_capsule = capsule_function("New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
capsule_pointer = capsule_function("GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


class Foreign:
    """Another library's array. Like one with work under way, it has its values only once a stream asks for them."""

    def __init__(self, device, values, *, offset=0, ordinal=0, flags=0, code=None):
        self.device, self.values, self.ordinal = device, values, ordinal
        self.address, self.streams, self.borrowers = device.allocate(offset + values.nbytes) + offset, [], 0
        sizes = ctypes.c_int64 * values.ndim
        self.tensor = Tensor(
            version=(1, 0),
            deleter=dict(Tensor._fields_)["deleter"](self._release),
            flags=flags,
            data=self.address - offset,
            byte_offset=offset,
            device=(2, ordinal),
            rank=values.ndim,
            code=CODES[values.dtype.kind] if code is None else code,
            bits=8 * values.itemsize,
            lanes=1,
            shape=sizes(*values.shape),
            strides=sizes(*(stride // values.itemsize for stride in values.strides)),
        )

    def _release(self, _):
        self.borrowers -= 1

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, max_version):
        if not self.streams:
            self.device.upload(self.address, self.values.ravel("K").view(np.uint8))
        self.streams.append(stream)
        self.borrowers += 1
        return new_capsule(ctypes.addressof(self.tensor), NAME, None)

    def read(self):
        return self.device.download(self.address, self.values.nbytes).view(self.values.dtype).reshape(self.values.shape)


def exported(array):
    """The capsule, which keeps the tensor valid, and the tensor."""
    capsule = array.__dlpack__(stream=7, max_version=(1, 0))
    return capsule, Tensor.from_address(capsule_pointer(capsule, NAME))


def addresses(launch):
    return [int.from_bytes(argument, "little") for argument in launch.arguments]


@pytest.fixture
def other(driver):
    with closing(open_device("cuda")) as device:
        yield device


def test_arrays_go_in_and_out_with_no_copy(driver, other):
    x, y = Foreign(other, X), Foreign(other, 2 * X, offset=16)
    (total,) = hlocc.compile(ADD).run([x, y], "cuda", device_results=True)
    _capsule, tensor = exported(total)
    assert addresses(driver.launches[0]) == [x.address, y.address, tensor.data + tensor.byte_offset]
    assert [name for name in driver.calls if "Memcpy" in name] == ["cuMemcpyHtoD"] * 2  # Those of `Foreign` itself.
    assert (x.streams, x.borrowers) == ([1], 0)
    assert (tensor.shape[:2], tuple(tensor.device), tensor.code, tensor.bits) == ([4, 6], (2, 0), 2, 32)
    assert (total.__dlpack_device__(), total.shape, total.dtype) == ((2, 0), (4, 6), np.float32)
    assert (np.asarray(total) == 3 * X).all()


def test_a_borrowed_weight_is_held_while_it_is_in_use_and_never_written(other):
    weight = Foreign(other, X)
    with hlocc.compile(ADD).open("cuda") as run:
        run([weight, X])
        for scale in range(3):
            assert (run([None, scale * X])[0] == (1 + scale) * X).all() and weight.borrowers == 1
        assert (run([5 * X, None])[0] == 7 * X).all() and weight.borrowers == 0
    assert (weight.read() == X).all()


def test_borrowed_parameters_get_no_memory_of_their_own(driver, other):
    x = Foreign(other, X)
    driver.memory_bytes = 2 * X.nbytes + 8
    assert (hlocc.compile(ADD).run([x, x], "cuda")[0] == 2 * X).all()


def test_results_that_are_kept_are_never_overwritten(driver):
    with hlocc.compile(ADD).open("cuda", device_results=True) as run:
        kept = [run([X, scale * X])[0] for scale in range(12)]
    assert all((np.asarray(total) == (1 + scale) * X).all() for scale, total in enumerate(kept))


def test_a_loop_over_results_settles_on_two_graphs(driver):
    with hlocc.compile(ADD).open("cuda", device_results=True) as run:
        (total,) = run([X, X])
        for step in range(10):
            if step == 6:
                driver.calls.clear()
            (total,) = run([total, None])
        assert driver.calls == ["cuGraphLaunch", "cuCtxSynchronize"] * 4
    assert (np.asarray(total) == 12 * X).all()


def test_a_capsule_keeps_a_result_alive_and_any_thread_may_free_it(driver):
    holder = [exported(hlocc.compile(ADD).run([X, X], "cuda", device_results=True)[0])]
    gc.collect()
    assert list(driver.allocations) == [holder[0][1].data]
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()
    assert not driver.allocations


def test_a_donated_array_is_updated_where_it_is(other):
    state = Foreign(other, X)
    with hlocc.compile(ACCUMULATE).open("cuda", device_results=True) as run:
        run([state, X])
        (total,) = run([None, None])
    assert exported(total)[1].data == state.address and (state.read() == 3 * X).all()
    del total
    assert state.borrowers == 0


@pytest.mark.parametrize("device_results", [False, True])
def test_a_donated_array_that_is_read_only_or_on_the_host_is_copied(other, device_results):
    state = Foreign(other, X, flags=READ_ONLY)
    with hlocc.compile(ACCUMULATE).open("cuda", device_results=device_results) as run:
        (first,) = run([state, X])
        run([10 * X, None])
        (second,) = run([None, None])
    assert (np.asarray(first) == 2 * X).all() and (np.asarray(second) == 12 * X).all() and (state.read() == X).all()


def test_a_donated_array_must_not_be_another_input_too(other):
    x = Foreign(other, X)
    with pytest.raises(hlocc.InputError, match=r"input 0 is donated.* shares memory with input 1"):
        hlocc.compile(ACCUMULATE).run([x, x], "cuda")


@pytest.mark.parametrize(
    ("values", "how", "message"),
    [
        (X.astype(np.int32), {}, r"must be f32\[4,6\], but is int32\[4,6\]"),
        (X.reshape(6, 4), {}, r"but is float32\[6,4\]"),
        (np.asfortranarray(X), {}, r"strides \(1, 4\)"),
        (X, {"offset": 4}, "multiple of 16 bytes"),
        (X, {"ordinal": 1}, "on GPU 1"),
        (X, {"code": 3}, "DLPack cannot pass it"),
    ],
)
def test_an_unfit_array_is_refused_and_the_program_carries_on(other, values, how, message):
    with hlocc.compile(ADD).open("cuda") as run:
        run([Foreign(other, X), X])
        with pytest.raises(hlocc.InputError, match=rf"input 1 \('y'\).*{message}"):
            run([Foreign(other, 9 * X), Foreign(other, values, **how)])
        assert (run([None, None])[0] == 2 * X).all()


def test_narrow_types_scalars_and_empty_arrays(other):
    text = """ENTRY main {
      x = bf16[3] parameter(0)
      y = f8e4m3fn[3] parameter(1)
      z = s32[] parameter(2)
      nothing = f32[0,2] parameter(3)
      ROOT all = (bf16[3], f8e4m3fn[3], s32[], f32[0,2]) tuple(x, y, z, nothing)
    }"""
    wanted = [np.array([1, 2, -3], dtype) for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)]
    wanted += [np.array(7, np.int32), np.zeros((0, 2), np.float32)]
    given = [Foreign(other, wanted[0], code=4), *(Foreign(other, x) for x in (wanted[1].view(np.uint8), *wanted[2:]))]
    results = hlocc.compile(f"HloModule m\n{text}").run(given, "cuda", device_results=True)
    assert [(x.dtype, x.tolist()) for x in map(np.asarray, results)] == [(x.dtype, x.tolist()) for x in wanted]
    described = [(tensor.code, tensor.bits, tuple(tensor.device)) for _, tensor in map(exported, results)]
    assert described == [(4, 16, (2, 0)), (1, 8, (2, 0)), (0, 32, (2, 0)), (2, 32, (2, 0))]
    unversioned = results[0].__dlpack__()
    assert Tensor.from_address(capsule_pointer(unversioned, b"dltensor") - Tensor.data.offset).code == 4


@pytest.mark.parametrize("device", ["sim", "reference"])
def test_only_a_gpu_keeps_results(device):
    with pytest.raises(hlocc.InputError, match="needs a GPU"):
        hlocc.compile(ADD).run([X, X], device, device_results=True)
