"""The stand-in driver's conditional nodes. A handle is the address of a word of the simulator's memory."""

import re
from ctypes import POINTER, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from tests.cuda import abi
from tests.cuda.abi import Graph, NodeParameters, Status, Stream, require
from tests.cuda.exports import exported

SIZES = {abi.IF: range(1, 3), abi.WHILE: range(1, 2), abi.SWITCH: range(1, 2**32)}
UNSET = 0xDEAD  # With no default, a handle's value is undefined at the start of a launch.


def linked(ptx):
    """With the one function that the driver supplies."""
    declaration = r"\.extern \.func cudaGraphSetConditional\(\.param \.b64 \w+, \.param \.b32 \w+\);"
    ptx, declared = re.subn(declaration, "", ptx)
    call = r"call\.uni cudaGraphSetConditional, \((%\w+), (%\w+)\);"
    return re.sub(call, r"st.global.u32 [\1], \2;", ptx) if declared else ptx


class ConditionalNodes:
    """A part of `Driver`. Graphs are chains, so a node's handle is its number in its graph."""

    def is_complete(self, handle):
        graph = self._get(handle, Graph)
        has_nodes = graph.nodes or not graph.is_body
        return has_nodes and not graph.unused_conditions and all(map(self.is_complete, graph.bodies))

    def destroy_with_bodies(self, handle):
        for body in self.handles.pop(handle).bodies:
            self.destroy_with_bodies(body)

    def _capturing(self, handle):
        stream = self._get(handle, Stream)
        require(stream.capture, Status.ILLEGAL_STATE)
        return stream

    @exported(c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_int)
    def cuStreamBeginCaptureToGraph(self, stream, graph, dependencies, edges, count, mode):
        require(count == 0 and not self._get(graph, Graph).nodes)
        self.cuStreamBeginCapture(stream, mode, graph)

    @exported(
        c_void_p,
        POINTER(c_int),
        POINTER(c_uint64),
        POINTER(c_void_p),
        *[POINTER(POINTER(c_uint64))] * 2,
        POINTER(c_size_t),
    )
    def cuStreamGetCaptureInfo(self, handle, status, number, graph, dependencies, edges, count):
        stream = self._capturing(handle)
        status[0], number[0], graph[0], count[0] = 1, handle, stream.graph_handle, min(stream.followed, 1)
        dependencies[0], edges[0] = arrays = (c_uint64 * 1)(stream.followed), (c_uint64 * 1)(0)
        stream.capture.held += arrays

    @exported(c_void_p, POINTER(c_uint64), c_void_p, c_size_t, c_uint)
    def cuStreamUpdateCaptureDependencies(self, handle, dependencies, edges, count, flags):
        require(count == 1 and flags == abi.SET_DEPENDENCIES)
        self._capturing(handle).followed = dependencies[0]

    @exported(POINTER(c_uint64), c_void_p, c_void_p, c_uint, c_uint)
    def cuGraphConditionalHandleCreate(self, handle, graph, context, default, flags):
        require(context == self.context and flags == 0)
        handle[0] = self.simulator.allocate(4)
        self._set_condition(handle[0], UNSET)
        self._get(graph, Graph).unused_conditions.add(handle[0])

    @exported(POINTER(c_void_p), c_void_p, c_void_p, c_size_t)
    def cuGraphAddEmptyNode(self, node, handle, dependencies, count):
        graph = self._get(handle, Graph)
        graph.nodes.append(lambda: None)
        node[0] = len(graph.nodes)

    @exported(POINTER(c_void_p), c_void_p, POINTER(c_uint64), c_void_p, c_size_t, POINTER(NodeParameters))
    def cuGraphAddNode(self, node, handle, dependencies, edges, count, parameters):
        graph, wanted = self._get(handle, Graph), parameters[0]
        condition, kind = wanted.handle, wanted.kind
        require(wanted.type == abi.CONDITIONAL_NODE and not any(wanted.reserved) and wanted.context == self.context)
        require(wanted.size in SIZES.get(kind, ()) and condition in graph.unused_conditions)
        assert count == 1 and dependencies[0] == len(graph.nodes), "this node would run beside the last one"
        graph.unused_conditions.remove(condition)
        bodies = [Graph(is_body=True) for _ in range(wanted.size)]
        wanted.bodies = handles = (c_void_p * len(bodies))(*map(self._new, bodies))
        graph.held.append(handles)
        graph.bodies += handles
        graph.nodes.append(lambda: self._run_conditional(kind, condition, bodies))
        node[0] = len(graph.nodes)

    def _run_conditional(self, kind, condition, bodies):
        while True:
            (value,) = self.simulator.download(condition, 4).view(np.uint32)
            assert value != UNSET, "no kernel has given the node a value"
            self._set_condition(condition, UNSET)
            chosen = value if kind == abi.SWITCH else int(value == 0)
            if chosen >= len(bodies):
                return
            for node in bodies[chosen].nodes:
                node()
            if kind != abi.WHILE:
                return

    def _set_condition(self, condition, value):
        self.simulator.upload(condition, np.array([value], np.uint32).view(np.uint8))
