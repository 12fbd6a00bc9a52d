"""What each GPU architecture has."""

from dataclasses import replace

from hlocc.diagnostics import InputError, suggestion
from hlocc.support.frozen import frozen

WARP_SIZE = 32
WARPGROUP_SIZE = 128
MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
KIB = 1024
REGISTERS = 64 * KIB  # Of a multiprocessor.
MAX_THREAD_REGISTERS = 256  # As allocated; 255 can be used.

Dim3 = tuple[int, int, int]


@frozen
class Target:
    """An architecture, with the size and speed of its flagship card for the cost model."""

    arch: str
    capability: int  # 10 * major + minor
    shared_bytes: int  # The most that one block can opt in to.
    multiprocessors: int
    bytes_per_us: float
    tensor_flops_per_us: float  # Dense 16-bit products.
    f64_flops_per_us: float  # On the tensor cores.
    scalar_flops_per_us: float  # f32, counting an FMA as two.
    link_bytes_per_us: float  # To another GPU, one way: NVLink, or else PCIe.

    def with_multiprocessors(self, count: int) -> "Target":
        """A card of another size. On a small one, small arrays get the schedules of large ones."""
        share = count / self.multiprocessors
        return replace(
            self,
            multiprocessors=count,
            bytes_per_us=self.bytes_per_us * share,
            tensor_flops_per_us=self.tensor_flops_per_us * share,
            f64_flops_per_us=self.f64_flops_per_us * share,
            scalar_flops_per_us=self.scalar_flops_per_us * share,
        )

    @property
    def has_wgmma(self) -> bool:
        """Later architectures replace it with other instructions."""
        return self.capability == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_stmatrix(self) -> bool:
        return self.capability >= 90


TARGETS = {
    target.arch: target
    for target in (
        Target("sm_80", 80, 163 * KIB, 108, 1.8e6, 312e6, 19.5e6, 19.5e6, 0.3e6),
        Target("sm_86", 86, 99 * KIB, 84, 0.7e6, 150e6, 0.58e6, 37e6, 0.032e6),
        Target("sm_89", 89, 99 * KIB, 142, 0.8e6, 362e6, 1.4e6, 90e6, 0.032e6),
        Target("sm_90a", 90, 227 * KIB, 132, 3.0e6, 798e6, 60e6, 60e6, 0.45e6),
        Target("sm_100a", 100, 227 * KIB, 148, 7.0e6, 1800e6, 37e6, 75e6, 0.9e6),
        Target("sm_120a", 120, 99 * KIB, 170, 1.6e6, 209e6, 1.6e6, 104e6, 0.064e6),
    )
}
DEFAULT_ARCH = "sm_90a"


def find_target(arch: str) -> Target:
    if arch not in TARGETS:
        raise InputError(f"unknown architecture '{arch}' (known: {', '.join(TARGETS)}){suggestion(arch, TARGETS)}")
    return TARGETS[arch]
