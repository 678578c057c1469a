"""Finding the user's line, for an error that names it."""

import contextlib
import linecache
import logging
import os
import sys
from types import FrameType

import numpy as np

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PACKAGES = [os.path.dirname(str(module.__file__)) + os.sep for module in (np, logging)]
_LIBRARIES = (PACKAGE_FOLDER, *_PACKAGES, contextlib.__file__)


def users_line() -> str:
    """Return the file, number and text of the innermost running line outside minidl and the libraries it calls."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{file}, line {number} (`{linecache.getline(file, number, frame.f_globals).strip()}`)"
