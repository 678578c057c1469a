"""The conditional nodes of CUDA's graphs."""

from collections.abc import Callable

from cuda.bindings import driver

from minidl.devices.cuda.runtime import CAPTURE_MODE, NO_EDGE_DATA, CudaRuntime, checked, driver_version
from minidl.devices.gpu.runtime import Conditions, Handle


def has_conditions() -> bool:
    """Whether the driver and its bindings have conditional nodes that nest, which came with CUDA 12.4."""
    return driver_version() >= (12, 4) and driver.CUDA_VERSION >= 12040


class CudaConditions(Conditions):
    setter = """extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);
__device__ inline void set_condition(u64 condition, bool value) { cudaGraphSetConditional(condition, value); }"""

    def __init__(self, runtime: CudaRuntime) -> None:
        self._runtime, self._stream = runtime, runtime.stream

    def is_capturing(self) -> bool:
        return bool(checked(driver.cuStreamIsCapturing(self._stream)))

    def _graph(self) -> Handle:
        return checked(driver.cuStreamGetCaptureInfo(self._stream))[2]

    def new(self) -> int:
        context = checked(driver.cuCtxGetCurrent())
        return int(checked(driver.cuGraphConditionalHandleCreate(self._graph(), context, 0, 0)))

    def capture(self, condition: int, record: Callable[[], None], repeats: bool) -> None:
        """Every launch is bound to the one stream, so that leaves the outer graph while it captures the node's own."""
        graph, earlier, kinds = self._graph(), self._runtime.captured_last(), driver.CUgraphConditionalNodeType
        node = driver.CUgraphNodeParams()
        node.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle, node.conditional.size = driver.CUgraphConditionalHandle(condition), 1
        node.conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if repeats else kinds.CU_GRAPH_COND_TYPE_IF
        node.conditional.ctx = checked(driver.cuCtxGetCurrent())
        added = checked(driver.cuGraphAddNode(graph, earlier, *NO_EDGE_DATA, len(earlier), node))
        self._runtime.capture_after([added])
        try:
            self._capture_instead(node.conditional.phGraph_out[0], [])
            record()
        finally:
            self._capture_instead(graph, [added])

    def _capture_instead(self, graph: Handle, after: list[Handle]) -> None:
        checked(driver.cuStreamEndCapture(self._stream))
        checked(driver.cuStreamBeginCaptureToGraph(self._stream, graph, after, None, len(after), CAPTURE_MODE))
