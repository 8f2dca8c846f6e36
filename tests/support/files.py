"""File objects and helpers for tests of single files."""

import io
import threading


class GatedFile(io.BytesIO):
    """Holds every write but the first ``after`` until ``gate`` is set."""

    def __init__(self, after=0):
        super().__init__()
        self.gate, self.reached, self._free = threading.Event(), threading.Event(), after

    def write(self, data):
        self._free -= 1
        if self._free < 0:
            self.reached.set()
            assert self.gate.wait(60)
        return super().write(data)


class CountingFile(io.BytesIO):
    """Counts the bytes that are read from it."""

    count = 0

    def readinto(self, buffer):
        size = super().readinto(buffer)
        self.count += size
        return size

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1 << bit]))
