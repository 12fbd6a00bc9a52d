"""The driver API's statuses, limits and structures, and what the stand-in keeps behind each kind of handle."""

import ctypes
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from enum import IntEnum


class Status(IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_PTX = 218
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    LAUNCH_FAILED = 719
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_IMPLICIT = 906
    STREAM_CAPTURE_WRONG_THREAD = 908
    UNKNOWN = 999


MEANINGS = {status: ctypes.create_string_buffer(status.name.lower().replace("_", " ").encode()) for status in Status}
NEWEST_PTX = (9, 0)  # Of CUDA 13.0.
MAX_GRID, MAX_BLOCK, MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
DEFAULT_SHARED_BYTES, OPT_IN_SHARED_BYTES = 48 << 10, 227 << 10
CACHE_SIZE, CAPABILITY_MAJOR, CAPABILITY_MINOR = 38, 75, 76  # CUdevice_attribute
CACHE_BYTES = 64 << 10
BYTES_PER_US, INSTRUCTIONS_PER_US = 4096, 100  # For its clock.
NON_BLOCKING, LEGACY_STREAM, RELAXED_CAPTURE = 1, 1, 2
POINTER_MEMORY_TYPE, POINTER_IS_MANAGED, POINTER_ORDINAL, DEVICE_MEMORY = 2, 8, 9, 2
CONDITIONAL_NODE, IF, WHILE, SWITCH = 13, 0, 1, 2
SET_DEPENDENCIES = 1
PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
ERROR_LOG, ERROR_LOG_SIZE = 5, 6  # CUjit_option
TENSOR_MAP_ENUMS = {
    "data_type": "UINT8 UINT16 UINT32 INT32 UINT64 INT64 FLOAT16 FLOAT32 FLOAT64 BFLOAT16 FLOAT32_FTZ TFLOAT32",
    "interleave": "NONE 16B 32B",
    "swizzle": "NONE 32B 64B 128B",
    "l2_promotion": "NONE L2_64B L2_128B L2_256B",
    "oob_fill": "NONE NAN_REQUEST_ZERO_FMA",
}


class LaunchAttribute(ctypes.Structure):
    """With the first word of its union."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int), ("rest", c_int * 15))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_void_p)),
        *(("attributes", POINTER(LaunchAttribute)), ("attribute_count", c_uint)),
    )


class NodeParameters(ctypes.Structure):
    """CUgraphNodeParams, with the conditional member of its union."""

    _fields_ = (
        *(("type", c_int), ("reserved", c_int * 3), ("handle", c_uint64), ("kind", c_int), ("size", c_uint)),
        *(("bodies", POINTER(c_void_p)), ("context", c_void_p)),
    )


class Refusal(Exception):
    def __init__(self, status):
        self.status = status


def require(condition, status=Status.INVALID_VALUE):
    if not condition:
        raise Refusal(status)


@dataclass
class Module:
    loaded: int  # The simulator's handle.
    waiting: frozenset = frozenset()  # The kernels that have a griddepcontrol.wait.


@dataclass
class Function:
    module: Module
    name: str
    parameter_sizes: tuple
    attributes: dict = field(default_factory=dict)


@dataclass
class Event:
    recorded_at: float | None = None
    waits_before: int = 0


@dataclass
class Graph:
    nodes: list = field(default_factory=list)  # Functions that do the work.
    kernels: set = field(default_factory=set)  # The numbers of its kernel nodes.
    is_spoilt: bool = False
    unused_conditions: set = field(default_factory=set)  # Handles that have no node yet.
    bodies: list = field(default_factory=list)  # Handles of its conditional nodes' graphs.
    is_body: bool = False
    held: list = field(default_factory=list)  # Arrays that the caller has been given.


@dataclass
class GraphInstance:
    nodes: list


@dataclass
class Stream:
    is_blocking: bool
    capture: Graph | None = None
    graph_handle: int = 0
    followed: int = 0  # The node that the next follows. They are numbered from 1.
    thread: int | None = None  # The one that the capture binds, unless its mode is relaxed.
