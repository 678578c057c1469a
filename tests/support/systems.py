"""What differs between operating systems, and running a script in a process of its own."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals, links, permissions or file names")


def in_use():
    """The error that Windows gives for replacing a file that is open."""
    error = PermissionError(13, "Access is denied")
    error.winerror = 5
    return error


def forbid_page(address):
    """Make any access to the page at this address end the process."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "nt":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def output_of(script, *arguments, **environment):
    """What a script prints. It has `os`, `sys`, `threading`, `time`, `np` and `md`, and must end with status 0."""
    source = "import os, sys, threading, time, numpy as np, minidl as md\n" + textwrap.dedent(script)
    command = [sys.executable, "-c", source, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout
