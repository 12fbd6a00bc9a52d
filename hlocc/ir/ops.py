"""The opcode table."""

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

from hlocc.ir import attrs
from hlocc.support.frozen import frozen

F = TypeVar("F")


class Kind(Enum):
    SOURCE = auto()
    ELEMENTWISE = auto()
    REINDEX = auto()  # Each element is the operand's at an index known at compile time.
    MOVE = auto()  # Each element is some operand's, chosen by its position or by data.
    REDUCTION = auto()
    CONTRACTION = auto()
    ALGORITHM = auto()  # Has a parallel algorithm of its own.
    COMPOSITE = auto()  # Is expanded into other operations.
    STRUCTURE = auto()  # Names its operands' buffers again, and costs no launch.
    CONTROL = auto()
    ASYNC = auto()
    EFFECT = auto()
    COLLECTIVE = auto()

    __hash__ = object.__hash__  # Enum's own hashes the name, in Python.


@frozen
class OpSpec:
    spelling: str
    arity: int | None  # None: any number of operands.
    kind: Kind
    attrs_type: type[attrs.Attrs] = attrs.Attrs
    calls: tuple[str, ...] = ()  # The attributes that name computations, in the order of `Instruction.calls`.


class Op(Enum):
    PARAMETER = OpSpec("parameter", 0, Kind.SOURCE, attrs.Parameter)
    CONSTANT = OpSpec("constant", 0, Kind.SOURCE, attrs.Literal)
    IOTA = OpSpec("iota", 0, Kind.SOURCE, attrs.Iota)

    ABS = OpSpec("abs", 1, Kind.ELEMENTWISE)
    ACOS = OpSpec("acos", 1, Kind.ELEMENTWISE)
    ACOSH = OpSpec("acosh", 1, Kind.ELEMENTWISE)
    ASIN = OpSpec("asin", 1, Kind.ELEMENTWISE)
    ASINH = OpSpec("asinh", 1, Kind.ELEMENTWISE)
    ATANH = OpSpec("atanh", 1, Kind.ELEMENTWISE)
    CBRT = OpSpec("cbrt", 1, Kind.ELEMENTWISE)
    CEIL = OpSpec("ceil", 1, Kind.ELEMENTWISE)
    CONVERT = OpSpec("convert", 1, Kind.ELEMENTWISE)
    COPY = OpSpec("copy", 1, Kind.ELEMENTWISE)
    COSH = OpSpec("cosh", 1, Kind.ELEMENTWISE)
    COS = OpSpec("cosine", 1, Kind.ELEMENTWISE)
    CLZ = OpSpec("count-leading-zeros", 1, Kind.ELEMENTWISE)
    ERF = OpSpec("erf", 1, Kind.ELEMENTWISE)
    EXP2 = OpSpec("exp2", 1, Kind.ELEMENTWISE)
    EXP = OpSpec("exponential", 1, Kind.ELEMENTWISE)
    EXPM1 = OpSpec("exponential-minus-one", 1, Kind.ELEMENTWISE)
    FLOOR = OpSpec("floor", 1, Kind.ELEMENTWISE)
    IMAG = OpSpec("imag", 1, Kind.ELEMENTWISE)
    IS_FINITE = OpSpec("is-finite", 1, Kind.ELEMENTWISE)
    LOG = OpSpec("log", 1, Kind.ELEMENTWISE)
    LOG2 = OpSpec("log2", 1, Kind.ELEMENTWISE)
    LOG1P = OpSpec("log-plus-one", 1, Kind.ELEMENTWISE)
    LOGISTIC = OpSpec("logistic", 1, Kind.ELEMENTWISE)
    NEGATE = OpSpec("negate", 1, Kind.ELEMENTWISE)
    NOT = OpSpec("not", 1, Kind.ELEMENTWISE)
    POPCNT = OpSpec("popcnt", 1, Kind.ELEMENTWISE)
    REAL = OpSpec("real", 1, Kind.ELEMENTWISE)
    ROUND_NEAREST_AFZ = OpSpec("round-nearest-afz", 1, Kind.ELEMENTWISE)
    ROUND_NEAREST_EVEN = OpSpec("round-nearest-even", 1, Kind.ELEMENTWISE)
    RSQRT = OpSpec("rsqrt", 1, Kind.ELEMENTWISE)
    SIGN = OpSpec("sign", 1, Kind.ELEMENTWISE)
    SIN = OpSpec("sine", 1, Kind.ELEMENTWISE)
    SINH = OpSpec("sinh", 1, Kind.ELEMENTWISE)
    SQRT = OpSpec("sqrt", 1, Kind.ELEMENTWISE)
    TAN = OpSpec("tan", 1, Kind.ELEMENTWISE)
    TANH = OpSpec("tanh", 1, Kind.ELEMENTWISE)
    REDUCE_PRECISION = OpSpec("reduce-precision", 1, Kind.ELEMENTWISE, attrs.ReducePrecision)
    BITCAST_CONVERT = OpSpec("bitcast-convert", 1, Kind.ELEMENTWISE)  # Between widths, it adds or drops a dimension.
    ADD = OpSpec("add", 2, Kind.ELEMENTWISE)
    AND = OpSpec("and", 2, Kind.ELEMENTWISE)
    ATAN2 = OpSpec("atan2", 2, Kind.ELEMENTWISE)
    COMPLEX = OpSpec("complex", 2, Kind.ELEMENTWISE)
    DIVIDE = OpSpec("divide", 2, Kind.ELEMENTWISE)
    MAXIMUM = OpSpec("maximum", 2, Kind.ELEMENTWISE)
    MINIMUM = OpSpec("minimum", 2, Kind.ELEMENTWISE)
    MULHI = OpSpec("mulhi", 2, Kind.ELEMENTWISE)
    MULTIPLY = OpSpec("multiply", 2, Kind.ELEMENTWISE)
    OR = OpSpec("or", 2, Kind.ELEMENTWISE)
    POWER = OpSpec("power", 2, Kind.ELEMENTWISE)
    REMAINDER = OpSpec("remainder", 2, Kind.ELEMENTWISE)
    SHIFT_LEFT = OpSpec("shift-left", 2, Kind.ELEMENTWISE)
    SHIFT_RIGHT_ARITHMETIC = OpSpec("shift-right-arithmetic", 2, Kind.ELEMENTWISE)
    SHIFT_RIGHT_LOGICAL = OpSpec("shift-right-logical", 2, Kind.ELEMENTWISE)
    STOCHASTIC_CONVERT = OpSpec("stochastic-convert", 2, Kind.ELEMENTWISE)
    SUBTRACT = OpSpec("subtract", 2, Kind.ELEMENTWISE)
    XOR = OpSpec("xor", 2, Kind.ELEMENTWISE)
    COMPARE = OpSpec("compare", 2, Kind.ELEMENTWISE, attrs.Comparison)
    CLAMP = OpSpec("clamp", 3, Kind.ELEMENTWISE)
    FMA = OpSpec("fma", 3, Kind.ELEMENTWISE)
    SELECT = OpSpec("select", 3, Kind.ELEMENTWISE)

    BROADCAST = OpSpec("broadcast", 1, Kind.REINDEX, attrs.Dims)
    RESHAPE = OpSpec("reshape", 1, Kind.REINDEX)
    REVERSE = OpSpec("reverse", 1, Kind.REINDEX, attrs.Dims)
    SLICE = OpSpec("slice", 1, Kind.REINDEX, attrs.Slice)
    TRANSPOSE = OpSpec("transpose", 1, Kind.REINDEX, attrs.Dims)

    CONCATENATE = OpSpec("concatenate", None, Kind.MOVE, attrs.Dims)
    DYNAMIC_SLICE = OpSpec("dynamic-slice", None, Kind.MOVE, attrs.DynamicSlice)
    DYNAMIC_UPDATE_SLICE = OpSpec("dynamic-update-slice", None, Kind.MOVE)
    GATHER = OpSpec("gather", 2, Kind.MOVE, attrs.Gather)
    PAD = OpSpec("pad", 2, Kind.MOVE, attrs.Padding)

    REDUCE = OpSpec("reduce", None, Kind.REDUCTION, attrs.Dims, calls=("to_apply",))
    REDUCE_WINDOW = OpSpec("reduce-window", None, Kind.REDUCTION, attrs.Windowed, calls=("to_apply",))
    CONVOLUTION = OpSpec("convolution", 2, Kind.CONTRACTION, attrs.Convolution)
    DOT = OpSpec("dot", 2, Kind.CONTRACTION, attrs.Dot)

    FFT = OpSpec("fft", 1, Kind.ALGORITHM, attrs.Fft)
    SCAN = OpSpec("scan", None, Kind.ALGORITHM, attrs.Scan, calls=("to_apply",))
    SCATTER = OpSpec("scatter", None, Kind.ALGORITHM, attrs.Scatter, calls=("to_apply",))
    SORT = OpSpec("sort", None, Kind.ALGORITHM, attrs.Sort, calls=("to_apply",))
    TOPK = OpSpec("topk", 1, Kind.ALGORITHM, attrs.TopK)

    BATCH_NORM_GRAD = OpSpec("batch-norm-grad", 5, Kind.COMPOSITE, attrs.BatchNorm)
    BATCH_NORM_INFERENCE = OpSpec("batch-norm-inference", 5, Kind.COMPOSITE, attrs.BatchNorm)
    BATCH_NORM_TRAINING = OpSpec("batch-norm-training", 3, Kind.COMPOSITE, attrs.BatchNorm)
    CHOLESKY = OpSpec("cholesky", 1, Kind.COMPOSITE, attrs.Cholesky)
    DYNAMIC_RESHAPE = OpSpec("dynamic-reshape", None, Kind.COMPOSITE)
    GET_DIMENSION_SIZE = OpSpec("get-dimension-size", 1, Kind.COMPOSITE, attrs.Dims)
    MAP = OpSpec("map", None, Kind.COMPOSITE, attrs.Dims, calls=("to_apply",))
    RAGGED_DOT = OpSpec("ragged-dot", 3, Kind.COMPOSITE, attrs.RaggedDot)
    RNG = OpSpec("rng", 2, Kind.COMPOSITE, attrs.Rng)
    RNG_BIT_GENERATOR = OpSpec("rng-bit-generator", 1, Kind.COMPOSITE, attrs.RngBits)
    SCALED_DOT = OpSpec("scaled-dot", 4, Kind.COMPOSITE, attrs.Dot)
    SELECT_AND_SCATTER = OpSpec("select-and-scatter", 3, Kind.COMPOSITE, attrs.Windowed, calls=("select", "scatter"))
    SET_DIMENSION_SIZE = OpSpec("set-dimension-size", 2, Kind.COMPOSITE, attrs.Dims)
    TRIANGULAR_SOLVE = OpSpec("triangular-solve", 2, Kind.COMPOSITE, attrs.TriangularSolve)

    ADD_DEPENDENCY = OpSpec("add-dependency", 2, Kind.STRUCTURE)
    AFTER_ALL = OpSpec("after-all", None, Kind.STRUCTURE)
    BITCAST = OpSpec("bitcast", 1, Kind.STRUCTURE)
    DOMAIN = OpSpec("domain", 1, Kind.STRUCTURE)
    GET_TUPLE_ELEMENT = OpSpec("get-tuple-element", 1, Kind.STRUCTURE, attrs.TupleIndex)
    OPT_BARRIER = OpSpec("opt-barrier", 1, Kind.STRUCTURE)
    TUPLE = OpSpec("tuple", None, Kind.STRUCTURE)

    CALL = OpSpec("call", None, Kind.CONTROL, calls=("to_apply",))
    CONDITIONAL = OpSpec("conditional", None, Kind.CONTROL, calls=("branch_computations",))  # On a pred: true, false.
    CUSTOM_CALL = OpSpec("custom-call", None, Kind.CONTROL, attrs.CustomCall, calls=("called_computations",))
    FUSION = OpSpec("fusion", None, Kind.CONTROL, attrs.Fusion, calls=("calls",))
    WHILE = OpSpec("while", 1, Kind.CONTROL, calls=("condition", "body"))

    ASYNC_START = OpSpec("async-start", None, Kind.ASYNC, calls=("calls",))
    ASYNC_UPDATE = OpSpec("async-update", None, Kind.ASYNC)
    ASYNC_DONE = OpSpec("async-done", 1, Kind.ASYNC)
    COPY_START = OpSpec("copy-start", 1, Kind.ASYNC)
    COPY_DONE = OpSpec("copy-done", 1, Kind.ASYNC)

    INFEED = OpSpec("infeed", 1, Kind.EFFECT)
    OUTFEED = OpSpec("outfeed", 2, Kind.EFFECT, attrs.Outfeed)
    RNG_GET_AND_UPDATE_STATE = OpSpec("rng-get-and-update-state", 0, Kind.EFFECT, attrs.RngState)
    RECV = OpSpec("recv", 1, Kind.EFFECT, attrs.Transfer)
    RECV_DONE = OpSpec("recv-done", 1, Kind.EFFECT, attrs.Transfer)
    SEND = OpSpec("send", 2, Kind.EFFECT, attrs.Transfer)
    SEND_DONE = OpSpec("send-done", 1, Kind.EFFECT, attrs.Transfer)

    ALL_GATHER = OpSpec("all-gather", None, Kind.COLLECTIVE, attrs.Collective)
    ALL_GATHER_START = OpSpec("all-gather-start", None, Kind.COLLECTIVE, attrs.Collective)
    ALL_REDUCE = OpSpec("all-reduce", None, Kind.COLLECTIVE, attrs.Collective, calls=("to_apply",))
    ALL_REDUCE_START = OpSpec("all-reduce-start", None, Kind.COLLECTIVE, attrs.Collective, calls=("to_apply",))
    ALL_TO_ALL = OpSpec("all-to-all", None, Kind.COLLECTIVE, attrs.Collective)
    COLLECTIVE_BROADCAST = OpSpec("collective-broadcast", None, Kind.COLLECTIVE, attrs.Collective)
    COLLECTIVE_PERMUTE = OpSpec("collective-permute", None, Kind.COLLECTIVE, attrs.Collective)
    COLLECTIVE_PERMUTE_START = OpSpec("collective-permute-start", None, Kind.COLLECTIVE, attrs.Collective)
    RAGGED_ALL_TO_ALL = OpSpec("ragged-all-to-all", None, Kind.COLLECTIVE, attrs.Collective)
    REDUCE_SCATTER = OpSpec("reduce-scatter", None, Kind.COLLECTIVE, attrs.Collective, calls=("to_apply",))
    ALL_GATHER_DONE = OpSpec("all-gather-done", 1, Kind.COLLECTIVE)
    ALL_REDUCE_DONE = OpSpec("all-reduce-done", 1, Kind.COLLECTIVE)
    COLLECTIVE_PERMUTE_DONE = OpSpec("collective-permute-done", 1, Kind.COLLECTIVE)
    PARTITION_ID = OpSpec("partition-id", 0, Kind.COLLECTIVE)
    REPLICA_ID = OpSpec("replica-id", 0, Kind.COLLECTIVE)

    def __init__(self, spec: OpSpec) -> None:
        self.spelling, self.kind, self.arity = spec.spelling, spec.kind, spec.arity

    __hash__ = object.__hash__  # Enum's own hashes the name, in Python.

    def __str__(self) -> str:
        return self.spelling

    __repr__ = __str__


OPS = {op.spelling: op for op in Op}


def ops_of(*kinds: Kind) -> frozenset[Op]:
    return frozenset(op for op in Op if op.kind in kinds)


class OpTable(dict[Op, F]):
    """A function for each opcode, entered by the decorator `of`."""

    def of(self, *ops: Op) -> Callable[[F], F]:
        def enter(function: F) -> F:
            self.update(dict.fromkeys(ops, function))
            return function

        return enter
