"""An executable with every kind of thunk."""

import hashlib

from hlocc.ir.dtypes import DType
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.signature import ArraySpec
from hlocc.program.thunks import Allocation, BufferSlice, DeviceArray

EMPTY_PTX = ".version 8.0\n.target sm_80\n.address_size 64\n"
HOSTILE_NAME = 'x\n.entry "é" */ \\ \x00 '


def sealed(data, ptx=EMPTY_PTX):
    """A program file whose checksum is right, whatever it holds."""
    body = f"//|{data}\n{ptx}".strip()
    digest = hashlib.sha256(body.encode(errors="replace")).hexdigest()
    return f"// hlocc program, format 1\n// sha256 {digest}\n{body}\n"


def array(allocation, dtype, *dims, name="x"):
    spec = ArraySpec(name, dtype, dims)
    return DeviceArray(spec, BufferSlice(allocation, 0, spec.bytes))


def every_thunk():
    x, y, spectrum = array(1, DType.F32, 4, name=HOSTILE_NAME), array(2, DType.F32, 4), array(0, DType.C64, 3)
    launch = thunks.Launch("k", "kernel", (2, 1, 1), (32, 1, 1), (x.buffer,), (y.buffer,), 64)
    copy = thunks.Copy("c", y.buffer, x.buffer)
    square = thunks.Matrices(2, 2, 2, 4)
    matrix = array(2, DType.F32, 1, 2, 2)
    steps = (
        launch,
        thunks.While("w", (launch,), BufferSlice(0, 256, 1), (copy,)),
        thunks.Repeat("r", 3, (thunks.Memset("m", y.buffer, 255),)),
        thunks.Conditional("if", BufferSlice(0, 256, 4), ((copy,), ())),
        thunks.Upload("u", y.buffer, bytes(range(16))),
        thunks.Infeed("in", (y,)),
        thunks.Outfeed("out", (y,)),
        thunks.RngState("rng", y.buffer, 2),
        thunks.Fft("fft", "RFFT", 1, x, spectrum),
        thunks.Gemm("gemm", x, x, y, square, square, square),
        thunks.LibraryCall("factor", "cusolver", "potrf", (matrix,), (matrix, array(0, DType.S32, 1))),
        thunks.HostCall("call", HOSTILE_NAME, (x,), (y,)),
        thunks.Collective("sum", "all-reduce", (x,), (y,), ((0, 1),), "add", overlapped=True),
        thunks.Wait("summed", "sum"),
        thunks.Transfer("send", "send", (y,), 1, ((0, 1),)),
        thunks.RankId("id", BufferSlice(0, 256, 4), "replica"),
    )
    allocations = (
        Allocation("temporary", 512),
        Allocation("parameter", 16),
        Allocation("result", 16),
        Allocation("constant", 5120, bytes(range(256)) * 20),
    )
    return Executable("m", "sm_80", (x,), (y,), allocations, steps, replica_count=2, ptx=EMPTY_PTX)
