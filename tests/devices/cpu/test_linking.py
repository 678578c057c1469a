import subprocess
import sys

import pytest

# Leaves no room for a new mapping but single pages, 4 GiB apart.
PROGRAM = """
import ctypes, mmap, numpy as np, minidl as md
x = md.tensor(np.ones(2**16, np.float32))
md.ops.tanh(x)
libc, word, page = ctypes.CDLL(None), ctypes.c_long, mmap.PAGESIZE
libc.mmap.restype, libc.mmap.argtypes, libc.munmap.argtypes = word, [word] * 6, [word] * 2
reserve = lambda size: libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
start = reserve(2**38)
while reserve(page) > start > 0:
    pass
for hole in range(start + page, start + 2**38, 2**32):
    libc.munmap(hole, page)
print(md.ops.exp(x).numpy()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts a mapping")
def test_a_kernel_reaches_its_constants_in_a_fragmented_address_space():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).startswith("2.71828")
