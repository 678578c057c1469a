"""CUDA graphs: many launches recorded once, and replayed with one call."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from minidl.core.device import Launch, OnHost, Step, in_order
from minidl.devices.cuda.gpu import Gpu, checked
from minidl.devices.hazards import dependencies

FILLS_THE_GPU = 16 * 2**20  # bytes touched by one step
# From CUDA 13 on, the calls on a capture's dependencies also take and return data about each edge.
_NO_EDGE_DATA = (None,) if driver.CUDA_VERSION >= 13000 else ()


class CudaGraph:
    def __init__(self, gpu: Gpu, record: Callable[[], None]) -> None:
        self._gpu, self._record = gpu, record  # a graph keeps nothing alive, so this holds its kernels and plans
        gpu.activate()
        checked(driver.cuStreamBeginCapture(gpu.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            record()
        finally:
            ended = driver.cuStreamEndCapture(gpu.stream)
        graph = checked(ended)
        try:
            self._executable = checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        self._release = weakref.finalize(self, driver.cuGraphExecDestroy, self._executable)
        self._release.atexit = False
        gpu.graphs.add(self)

    def destroy(self) -> None:
        """Free the graph now. Launching it afterwards is an error that the driver reports."""
        self._executable = driver.CUgraphExec(0)
        self._release()

    def __call__(self) -> None:
        self._gpu.activate()
        checked(driver.cuGraphLaunch(self._executable, self._gpu.stream))


def _continue_after(gpu: Gpu, nodes: Sequence[Any]) -> None:
    replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    checked(driver.cuStreamUpdateCaptureDependencies(gpu.stream, list(nodes), *_NO_EDGE_DATA, len(nodes), replace))


def _last_nodes(gpu: Gpu) -> list[Any]:
    _, _, _, nodes, *_, count = checked(driver.cuStreamGetCaptureInfo(gpu.stream))
    return [driver.CUgraphNode(int(node)) for node in nodes[:count]]


def capture_steps(gpu: Gpu, steps: Sequence[Step]) -> Launch:
    """A graph for each run of steps that do not need the host: normally, one for them all."""
    launches: list[Launch] = []
    for on_host, group in itertools.groupby(steps, lambda step: isinstance(step.launch, OnHost)):
        run = list(group)
        launches += [step.launch for step in run] if on_host else [_graph_of(gpu, run)]
    return launches[0] if len(launches) == 1 else in_order(launches)


def _graph_of(gpu: Gpu, steps: Sequence[Step]) -> CudaGraph:
    """Each step waits only for those whose memory it shares, so that independent ones can run side by side."""
    waits = dependencies(steps, FILLS_THE_GPU)

    def record() -> None:
        ends: list[list[Any]] = []
        for step, earlier in zip(steps, waits, strict=True):
            _continue_after(gpu, [node for number in earlier for node in ends[number]])
            step.launch()
            ends.append(_last_nodes(gpu))
        awaited = set(itertools.chain(*waits))
        _continue_after(gpu, [node for number, nodes in enumerate(ends) if number not in awaited for node in nodes])

    return CudaGraph(gpu, record)


def time_each(gpu: Gpu, launches: Sequence[Launch]) -> list[float]:
    """Timed inside a graph, so that Python's own time for a launch does not count."""
    gpu.activate()
    events = [checked(driver.cuEventCreate(0)) for _ in range(len(launches) + 1)]
    in_graph = not any(isinstance(launch, OnHost) for launch in launches)
    flags = driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL if in_graph else 0

    def record() -> None:
        for event, launch in itertools.zip_longest(events, launches):
            checked(driver.cuEventRecordWithFlags(event, gpu.stream, flags))
            if launch is not None:
                launch()

    try:
        graph = CudaGraph(gpu, record) if in_graph else record
        graph()
        gpu.synchronize()
        return [checked(driver.cuEventElapsedTime(*pair)) / 1000 for pair in itertools.pairwise(events)]
    finally:
        for event in events:
            driver.cuEventDestroy(event)
