"""Typed attributes. A field is named as its key in HLO text, and its default is what leaving it out means."""

from typing import Any

from numpy.typing import NDArray

from hlocc.ir.shapes import Shape, ShapeIndex
from hlocc.support.frozen import frozen

Ints = tuple[int, ...]
Array = NDArray[Any]


@frozen
class Attrs:
    """The base of all attribute records, and the record of an opcode that has none."""


NO_ATTRS = Attrs()


@frozen
class Parameter(Attrs):
    number: int


@frozen(eq=False)
class Literal(Attrs):
    """A constant's arrays, depth first and never written to. None where the text left them out, as `{...}`."""

    arrays: tuple[Array, ...] | None

    def _bits(self) -> tuple[tuple[object, Ints, bytes], ...] | int:
        if self.arrays is None:
            return id(self)  # Unknown values equal no others.
        return tuple([(array.dtype, array.shape, array.tobytes()) for array in self.arrays])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._bits() == other._bits()

    def __hash__(self) -> int:
        return hash(self._bits())


@frozen
class Dims(Attrs):
    dimensions: Ints = ()


@frozen
class TupleIndex(Attrs):
    index: int


@frozen
class Iota(Attrs):
    iota_dimension: int


@frozen
class Comparison(Attrs):
    direction: str  # EQ, NE, LT, LE, GT or GE.
    total_order: bool = False  # Written `type=TOTALORDER` or `order=TOTAL`.


@frozen
class ReducePrecision(Attrs):
    exponent_bits: int
    mantissa_bits: int


@frozen
class Slice(Attrs):
    slice: tuple[range, ...]


@frozen
class DynamicSlice(Attrs):
    dynamic_slice_sizes: Ints


@frozen
class PadDim:
    low: int = 0
    high: int = 0
    interior: int = 0


@frozen
class Padding(Attrs):
    padding: tuple[PadDim, ...] = ()


@frozen
class WindowDim:
    size: int = 1
    stride: int = 1
    pad_low: int = 0
    pad_high: int = 0
    base_dilation: int = 1  # `lhs_dilate`
    window_dilation: int = 1  # `rhs_dilate`
    reversed: bool = False  # `rhs_reversal`


@frozen
class Windowed(Attrs):
    window: tuple[WindowDim, ...] = ()


@frozen
class DimLabels:
    """Where each role's dimension is. Each tuple ends with the spatial dimensions, in the window's order."""

    lhs: Ints  # Batch, feature, ...
    rhs: Ints  # Output feature, input feature, ...
    result: Ints  # Batch, feature, ...


@frozen
class Convolution(Attrs):
    dim_labels: DimLabels
    window: tuple[WindowDim, ...] = ()
    feature_group_count: int = 1
    batch_group_count: int = 1
    operand_precision: tuple[str, ...] = ()  # Lower case: default, high, highest.
    algorithm: str = ""


@frozen
class Dot(Attrs):
    lhs_batch_dims: Ints = ()
    lhs_contracting_dims: Ints = ()
    rhs_batch_dims: Ints = ()
    rhs_contracting_dims: Ints = ()
    operand_precision: tuple[str, ...] = ()
    algorithm: str = ""


@frozen
class RaggedDot(Dot):
    lhs_ragged_dims: Ints = ()
    rhs_group_dims: Ints = ()


@frozen
class Gather(Attrs):
    offset_dims: Ints
    collapsed_slice_dims: Ints
    start_index_map: Ints
    index_vector_dim: int
    slice_sizes: Ints
    operand_batching_dims: Ints = ()
    start_indices_batching_dims: Ints = ()
    indices_are_sorted: bool = False


@frozen
class Scatter(Attrs):
    update_window_dims: Ints
    inserted_window_dims: Ints
    scatter_dims_to_operand_dims: Ints
    index_vector_dim: int
    input_batching_dims: Ints = ()
    scatter_indices_batching_dims: Ints = ()
    indices_are_sorted: bool = False
    unique_indices: bool = False


@frozen
class Sort(Attrs):
    dimensions: Ints
    is_stable: bool = False


@frozen
class TopK(Attrs):
    k: int
    largest: bool = True


@frozen
class Scan(Attrs):
    dimensions: Ints
    num_carries: int
    is_reverse: bool = False
    is_associative: bool = False


@frozen
class Fft(Attrs):
    fft_type: str  # FFT, IFFT, RFFT or IRFFT.
    fft_length: Ints = ()


@frozen
class BatchNorm(Attrs):
    epsilon: float
    feature_index: int


@frozen
class Cholesky(Attrs):
    lower: bool = False


@frozen
class TriangularSolve(Attrs):
    left_side: bool = False
    lower: bool = False
    unit_diagonal: bool = False
    transpose_a: str = "NO_TRANSPOSE"


@frozen
class Rng(Attrs):
    distribution: str


@frozen
class RngBits(Attrs):
    algorithm: str


@frozen
class RngState(Attrs):
    delta: int


@frozen
class Alias:
    """A part of a result that is the same buffer as a part of an operand or a parameter."""

    output: ShapeIndex
    operand: int
    index: ShapeIndex = ()
    kind: str = ""  # In a module's header: may-alias or must-alias.


@frozen
class Fusion(Attrs):
    kind: str = "kLoop"
    output_to_operand_aliasing: tuple[Alias, ...] = ()


@frozen
class CustomCall(Attrs):
    custom_call_target: str
    custom_call_has_side_effect: bool = False
    output_to_operand_aliasing: tuple[Alias, ...] = ()
    window: tuple[WindowDim, ...] = ()
    dim_labels: DimLabels | None = None
    feature_group_count: int = 1
    batch_group_count: int = 1


@frozen
class Outfeed(Attrs):
    outfeed_shape: Shape | None = None


@frozen
class Collective(Attrs):
    channel_id: int | None = None
    replica_groups: tuple[Ints, ...] = ()  # Written out, whichever way the text spelt them.
    use_global_device_ids: bool = False
    dimensions: Ints = ()
    source_target_pairs: tuple[Ints, ...] = ()


@frozen
class Transfer(Attrs):
    channel_id: int | None = None
    is_host_transfer: bool = False
