"""The kernel that runs before cuFFT's inverse real transform, which is undefined unless its input is Hermitian.

Half a spectrum is stored, so only its first and its middle frequency can break the symmetry. XLA and NumPy ignore
the part of those that does. This removes that part, in place: X[j] becomes (X[j] + conj(X[-j])) / 2. It is the
runtime's work, so that it serves programs that were compiled by any release.
"""

import math
import struct

from hlocc.program.thunks import Fft
from hlocc.runtime.device import Argument, KernelCall, Pointer

THREADS = 256

# The array is [batch, planes, rows, width]. A thread takes one element in an edge column, and its mirror image.
_KERNEL = """
.visible .entry hermitian_FLOAT(.param .u64 spectra, .param .u64 count, .param .u64 edges, .param .u64 planes,
                                .param .u64 rows, .param .u64 width)
{
    .reg .pred %idle, %alone;
    .reg .b32 %block, %thread;
    .reg .b64 %base, %count, %edges, %planes, %rows, %width, %i, %last, %column, %row, %plane, %here, %there;
    .reg .FLOAT %a, %b, %c, %d;
    ld.param.u64 %base, [spectra];
    ld.param.u64 %count, [count];
    ld.param.u64 %edges, [edges];
    ld.param.u64 %planes, [planes];
    ld.param.u64 %rows, [rows];
    ld.param.u64 %width, [width];
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %i, %thread;
    mad.wide.u32 %i, %block, THREADS, %i;
    setp.ge.u64 %idle, %i, %count;
    @%idle ret;

    rem.u64 %column, %i, %edges;
    sub.u64 %last, %width, 1;
    mul.lo.u64 %column, %column, %last;
    div.u64 %here, %i, %edges;
    rem.u64 %row, %here, %rows;
    div.u64 %there, %here, %rows;
    rem.u64 %plane, %there, %planes;
    sub.u64 %there, %there, %plane;
    sub.u64 %plane, %planes, %plane;
    rem.u64 %plane, %plane, %planes;
    add.u64 %there, %there, %plane;
    sub.u64 %row, %rows, %row;
    rem.u64 %row, %row, %rows;
    mad.lo.u64 %there, %there, %rows, %row;
    setp.lt.u64 %idle, %there, %here;
    @%idle ret;

    setp.eq.u64 %alone, %there, %here;
    cvta.to.global.u64 %base, %base;
    mad.lo.u64 %here, %here, %width, %column;
    mad.lo.u64 %here, %here, 2*BYTES, %base;
    mad.lo.u64 %there, %there, %width, %column;
    mad.lo.u64 %there, %there, 2*BYTES, %base;
    @%alone st.global.FLOAT [%here+BYTES], 0.0;
    @%alone ret;
    ld.global.v2.FLOAT {%a, %b}, [%here];
    ld.global.v2.FLOAT {%c, %d}, [%there];
    mul.rn.FLOAT %a, %a, 0.5;
    mul.rn.FLOAT %b, %b, 0.5;
    fma.rn.FLOAT %a, %c, 0.5, %a;
    fma.rn.FLOAT %b, %d, -0.5, %b;
    neg.FLOAT %d, %b;
    st.global.v2.FLOAT [%here], {%a, %b};
    st.global.v2.FLOAT [%there], {%a, %d};
    ret;
}
"""


def _kernel(size: int) -> str:
    text = _KERNEL.replace("FLOAT", f"f{8 * size}").replace("THREADS", str(THREADS))
    return text.replace("2*BYTES", str(2 * size)).replace("BYTES", str(size))


PTX = f".version 8.0\n.target sm_80\n.address_size 64\n{_kernel(4)}{_kernel(8)}"


def edges(fft: Fft) -> list[int]:
    """The frequencies along the last dimension that are their own mirror images."""
    length = fft.lengths[-1]
    return [0] if length % 2 else [0, length // 2]


def kernel_call(fft: Fft, address: int) -> KernelCall:
    spec = fft.operand.spec
    planes, rows = (1, 1, *fft.lengths[:-1])[-2:]
    count = math.prod(spec.dims[:-1]) * len(edges(fft))
    sizes = (struct.pack("<Q", size) for size in (count, len(edges(fft)), planes, rows, spec.dims[-1]))
    grid = (max(1, -(-count // THREADS)), 1, 1)
    arguments: tuple[Argument, ...] = (Pointer(address, spec.bytes), *sizes)
    return KernelCall(f"hermitian_{spec.dtype.real}", grid, (THREADS, 1, 1), arguments, label=fft.label)
