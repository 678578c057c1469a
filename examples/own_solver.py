"""A solver of your own, on a device of your own. It is ranked, checked, timed and stored like any other."""

import numpy as np

import minidl as md
from minidl import extend, layers


class Pointwise(extend.Solver):
    """A 1×1 convolution as matrix products. The number of cells in each product is left to the search."""

    engine = "pointwise"
    ops = (extend.ConvForward,)

    def suits(self, problem, context):
        (x, w), geometry = problem.inputs, problem.op.geometry
        return w.shape[2:] == (1, 1) and geometry == type(geometry)() and x.dtype == np.float32

    def candidates(self, problem, context):
        for cells in (1024, 128, 8192):  # the likely best first
            yield extend.Candidate(f"matmul of {cells} cells", workspace_bytes=0, configuration=cells)

    def bind(self, problem, context, candidate, inputs, outputs, workspace):
        arrays = map(extend.as_array, (*inputs, *outputs), (*problem.inputs, *problem.outputs))
        # Memory is channels-last, so these are views with a row for each cell.
        x, w, y = (array.transpose(0, 2, 3, 1).reshape(-1, array.shape[1]) for array in arrays)

        def launch():
            for start in range(0, len(x), candidate.configuration):
                cells = slice(start, start + candidate.configuration)
                np.matmul(x[cells], w.T, out=y[cells])

        return launch


extend.register_device(extend.HostDevice("mine", "this processor", "my kernels 1.0", extend.numpy_solvers()))
extend.register_solver("mine", Pointwise())  # "cpu" would do too

images = np.random.default_rng(0).standard_normal((16, 32, 28, 28), np.float32)
layer = layers.Convolution(64, 1).to_device("mine")
for prefer in ("fastest", "autotune"):
    with md.settings(prefer=prefer):
        result = layer(images).numpy()
    plan = layer.plans()["forward"]
    print(f"{plan.source}: {plan.engine} {plan.algorithm}")
print(f"largest difference: {np.abs(result - layer.to_device('reference')(images).numpy()).max():.1e}")
