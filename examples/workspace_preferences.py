"""The four preferences side by side: what each chooses for one convolution's three directions, and its workspace."""

import numpy as np

import minidl as md
from minidl import layers

LIMITS = {"fastest": None, "limited_workspace": "256KiB", "no_workspace": None, "autotune": None}
x = np.random.default_rng(0).normal(size=(8, 16, 28, 28)).astype(np.float32)

print(f"{'prefer':<18} {'direction':<16} {'bytes':>10}  {'source':<10} {'engine':<7} algorithm")
outputs = []
for prefer, limit in LIMITS.items():
    md.seed(0)  # the same weights each time
    conv = layers.CudnnConvolution(32, 3, padding=1, prefer=prefer, workspace_byte_limit=limit)
    y = conv.to_device(md.device()).forward(x)
    conv.backward(y)
    outputs.append(y.numpy())
    for direction, plan in conv.plans().items():
        choice = f"{plan.source:<10} {plan.engine:<7} {plan.algorithm}"
        print(f"{prefer:<18} {direction:<16} {plan.workspace_bytes:>10}  {choice}")
print(f"largest difference: {np.ptp(outputs, axis=0).max():.7f}")
