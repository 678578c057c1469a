import os

# NumPy's and PyTorch's idle threads would spin on other tests' cores. They read this as they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
