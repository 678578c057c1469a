"""Captured graphs: many launches recorded once, and replayed with one call."""

import itertools
import weakref
from collections.abc import Callable, Sequence

from minidl.core.device import Launch, OnHost, Step, in_order
from minidl.devices.gpu.hazards import dependencies
from minidl.devices.gpu.runtime import Handle, Runtime
from minidl.support.errors import DeviceError

FILLS_THE_GPU = 16 * 2**20  # bytes touched by one step


class CapturedGraph:
    """A launch that replays the work that `record` put on the stream."""

    def __init__(self, runtime: Runtime, record: Callable[[], None]) -> None:
        # The driver's graph keeps nothing alive, so `record` is kept for the kernels and plans that it refers to.
        self._runtime, self._record = runtime, record
        runtime.activate()
        self._handle = runtime.capture_graph(record)
        self._release = weakref.finalize(self, runtime.destroy_graph, self._handle)
        self._release.atexit = False

    def destroy(self) -> None:
        """Free the graph now. Launching it afterwards is an error."""
        self._handle = None
        self._release()

    def __call__(self) -> None:
        if self._handle is None:
            raise DeviceError("a compiled function was called after its GPU had been shut down.")
        self._runtime.activate()
        self._runtime.launch_graph(self._handle)


class Recorder:
    """Makes the graphs of one GPU, and knows those that are alive."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.graphs: weakref.WeakSet[CapturedGraph] = weakref.WeakSet()

    def capture(self, steps: Sequence[Step]) -> Launch:
        """Return a launch of the steps, with a graph for each run of them that does not need the host."""
        launches: list[Launch] = []
        for on_host, group in itertools.groupby(steps, lambda step: isinstance(step.launch, OnHost)):
            run = list(group)
            launches += [step.launch for step in run] if on_host else [self._concurrent_graph(run)]
        return launches[0] if len(launches) == 1 else in_order(launches)

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        """Return each launch's seconds. They are timed inside a graph, so that Python's own time does not count."""
        runtime = self.runtime
        runtime.activate()
        events = [runtime.new_event(timed=True) for _ in range(len(launches) + 1)]
        in_graph = not any(isinstance(launch, OnHost) for launch in launches)

        def record() -> None:
            for event, launch in itertools.zip_longest(events, launches):
                runtime.record_event(event, capturing=in_graph)
                if launch is not None:
                    launch()

        try:
            run = self._graph(record) if in_graph else record
            run()
            runtime.synchronize()
            return [runtime.seconds_between(first, second) for first, second in itertools.pairwise(events)]
        finally:
            for event in events:
                runtime.destroy_event(event)

    def _graph(self, record: Callable[[], None]) -> CapturedGraph:
        graph = CapturedGraph(self.runtime, record)
        self.graphs.add(graph)
        return graph

    def _concurrent_graph(self, steps: Sequence[Step]) -> CapturedGraph:
        """Return a graph in which each step waits only for those whose memory it shares."""
        runtime, waits = self.runtime, dependencies(steps, FILLS_THE_GPU)

        def record() -> None:
            ends: list[list[Handle]] = []
            for step, earlier in zip(steps, waits, strict=True):
                runtime.capture_after([node for number in earlier for node in ends[number]])
                step.launch()
                ends.append(runtime.captured_last())
            awaited = set(itertools.chain(*waits))
            runtime.capture_after(
                [node for number, nodes in enumerate(ends) if number not in awaited for node in nodes]
            )

        return self._graph(record)
