"""Loops and conditionals as conditional nodes of the graph that is being captured, so that the host never waits.

A node cannot read memory. A kernel of one thread before it, and at the end of a loop's body, passes the value on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hlocc.runtime.cuda.device import CudaDevice
from hlocc.runtime.cuda.driver import call, cu
from hlocc.runtime.device import KernelCall, Pointer

Work = Callable[[], None]

# The driver supplies the external function.
_HEADER = """
.version 8.0
.target sm_80
.address_size 64
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
"""
_KERNEL = """
.visible .entry {name}(.param .b64 handle, .param .b64 address, .param .b32 most) {{
  .reg .b64 %handle, %address;
  .reg .b32 %value, %most;
  ld.param.b64 %handle, [handle];
  ld.param.b64 %address, [address];
  ld.param.b32 %most, [most];
  ld.global.{type} %value, [%address];
  min.u32 %value, %value, %most;
  call.uni cudaGraphSetConditional, (%handle, %value);
  ret;
}}
"""
_KERNELS = {1: "pass_on_pred", 4: "pass_on_index"}  # By the bytes that they read.
PTX = _HEADER + "".join(_KERNEL.format(name=name, type=f"u{8 * size}") for size, name in _KERNELS.items())


class ConditionalNodes:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self.module = device.load(PTX)
        device.preload(self.module, _KERNELS.values())

    def loop(self, condition: Work, flag: Pointer, body: Work) -> None:
        handle = self._new_handle()

        def decide() -> None:
            condition()
            self._pass_on(flag, handle, most=1)

        def trip() -> None:
            body()
            decide()

        decide()
        self._add_node(handle, cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE, [trip])

    def branch(self, selector: Pointer, branches: Sequence[Work]) -> None:
        """An index is read as unsigned, so that any out of range takes the last branch."""
        handle, kinds = self._new_handle(), cu.CUgraphConditionalNodeType
        self._pass_on(selector, handle, most=len(branches) - 1)
        self._add_node(
            handle, kinds.CU_GRAPH_COND_TYPE_IF if selector.size == 1 else kinds.CU_GRAPH_COND_TYPE_SWITCH, branches
        )

    def _capture_so_far(self) -> tuple[Any, list[Any]]:
        """The graph, and the nodes that the next must follow."""
        _status, _id, graph, last, _edges, _count = call(cu.cuStreamGetCaptureInfo, self._device.stream)
        return graph, last

    def _new_handle(self) -> Any:
        return call(cu.cuGraphConditionalHandleCreate, self._capture_so_far()[0], self._device.context.handle, 0, 0)

    def _pass_on(self, value: Pointer, handle: Any, most: int) -> None:
        arguments = int(handle).to_bytes(8, "little"), value, most.to_bytes(4, "little")
        self._device.launch(self.module, KernelCall(_KERNELS[value.size], (1, 1, 1), (1, 1, 1), arguments))

    def _add_node(self, handle: Any, kind: Any, bodies: Sequence[Work]) -> None:
        parameters = cu.CUgraphNodeParams()
        parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = parameters.conditional
        conditional.handle, conditional.ctx = handle, self._device.context.handle
        conditional.type, conditional.size = kind, len(bodies)
        graph, last = self._capture_so_far()
        node = call(cu.cuGraphAddNode, graph, last, None, len(last), parameters, doing="adding a conditional node")
        replacing = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        call(cu.cuStreamUpdateCaptureDependencies, self._device.stream, [node], None, 1, replacing)
        for inner, body in zip(conditional.phGraph_out, bodies):
            self._device.capture(partial(self._fill, body), into=inner)

    def _fill(self, body: Work) -> None:
        body()
        graph, last = self._capture_so_far()
        if not last:  # The driver's documents do not say that a body may have no node.
            call(cu.cuGraphAddEmptyNode, graph, None, 0)
