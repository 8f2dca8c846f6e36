"""Measures work by counting, which a busy machine does not disturb."""

import os
import sys

import ckptfast

_HOME = os.path.dirname(ckptfast.__file__)


def lines_run(function):
    """How many lines of ckptfast a call runs on this thread."""
    count = 0

    def line(frame, event, argument):
        nonlocal count
        count += 1
        return line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: line if frame.f_code.co_filename.startswith(_HOME) else None)
    try:
        function()
    finally:
        sys.settrace(before)
    return count
