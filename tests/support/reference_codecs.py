"""A chunk decoder written from docs/reference/format/codecs.md.

It shares no code with the library.
"""

from functools import partial
from itertools import islice, pairwise

import numpy as np
import zstandard

BLOCK_SIZE = 131072


def decode(codec: int, stored: bytes, raw_size: int) -> bytes:
    """The raw bytes of a chunk, or ValueError. Checksums are left to the caller."""
    require(codec in (0, 1, 2), f"unknown codec {codec}")
    if codec == 0:
        raw = bytes(stored)
    elif codec == 1:
        raw = _zstd(stored)
    else:
        raw = _planes(Reader(stored), raw_size)
    require(len(raw) == raw_size, "wrong raw size")
    return raw


def apply_delta(stored: bytes, previous: bytes) -> bytes:
    """The raw bytes of a chunk of codec 3, or ValueError. Checksums are left to the caller."""
    reader = Reader(stored)
    width, exponent_bits, pivot, classes = reader.take(4).tolist()
    require(width in (1, 2, 4) and len(previous) % width == 0, "bad width")
    bits = 8 * width
    require(exponent_bits <= min(8, bits - 1) and classes <= 4, "bad model")
    elements = np.frombuffer(previous, f"<u{width}").astype(np.int64)

    def exponent(value):
        return value % 2 ** (bits - 1) >> (bits - 1 - exponent_bits)

    def smallest_of_each_group():
        groups = elements[: len(elements) // 32 * 32].reshape(-1, 32)
        return 32 * np.arange(len(groups)) + (groups % 2**15 // 32).argmin(axis=1)

    if classes == 0:
        require(width == 2, "bad width")
        listers = [smallest_of_each_group, partial(np.arange, len(elements))]
    else:
        bounds = [0, *reader.take(classes - 1).tolist(), 256]
        require(bounds == sorted(set(bounds)), "bad limits")
        old = exponent(elements)
        listers = [partial(np.flatnonzero, (a <= old) & (old < b)) for a, b in pairwise(bounds)]
    changes = 0
    for list_members in listers:
        members = iter(list_members().tolist())
        for run, step in _nudges(reader):
            elements[_after(run, members)] += step
            changes += 1
        members = iter(list_members().tolist())
        for run, symbol, differences in _jumps(reader):
            index = _after(run, members)
            extra = max(0, pivot - exponent(int(elements[index])))
            z = differences.number(1 + (symbol + extra) % bits)
            elements[index] += z // 2 if z % 2 else -(z // 2)
            changes += 1
    require(changes <= len(elements), "more changes than elements")
    reader.finish()
    return (elements % 2**bits).astype(f"<u{width}").tobytes()


def _after(run, members):
    index = next(islice(members, run, None), None)
    require(index is not None, "a run leaves its class")
    return index


def _nudges(reader):
    if (n := reader.integer(4)) == 0:
        return
    shift = reader.integer(1)
    require(shift <= 7, "bad shift")
    quotients = Bits(reader.take(reader.integer(4)))
    remainders = Bits(reader.take(-(-n * (shift + 1) // 8)))
    require(quotients.text.count("1") == n, "wrong number of quotients")
    for _ in range(n):
        quotient = 0
        while quotients.take(1) == "0":
            quotient += 1
        step = 1 if remainders.take(1) == "1" else -1
        yield quotient * 2**shift + remainders.number(shift) - 2**shift, step
    quotients.finish()


def _jumps(reader):
    if (n := reader.integer(4)) == 0:
        return
    sizes = reader.integer(4), reader.integer(4)
    code = _code(reader)
    tokens, differences = (Bits(reader.take(size)) for size in sizes)
    for _ in range(n):
        word = tokens.take(1)
        while word not in code:
            word += tokens.take(1)
        symbol, bucket = code[word]
        yield tokens.number(bucket - 1) if bucket else 0, symbol, differences
    tokens.finish()
    differences.finish()


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


class Reader:
    def __init__(self, data):
        self.rest = np.frombuffer(data, np.uint8)

    def take(self, size):
        require(size <= len(self.rest), "cut short")
        piece, self.rest = self.rest[:size], self.rest[size:]
        return piece

    def integer(self, size):
        return int.from_bytes(self.take(size).tobytes(), "little")

    def finish(self):
        require(len(self.rest) == 0, "bytes left over")


class Bits:
    def __init__(self, data):
        self.text = (np.unpackbits(data, bitorder="little") + ord("0")).tobytes().decode()
        self.used = 0

    def take(self, count):
        self.used += count
        require(self.used <= len(self.text), "too few bits")
        return self.text[self.used - count : self.used]

    def number(self, length):
        return int("1" + self.take(length)[::-1], 2)

    def finish(self):
        require(len(self.text) - self.used < 8, "bits left over")


def _code(reader):
    """Each token's (symbol, bucket), by its code as a string of bits."""

    def read_nibbles():
        while True:
            yield from reversed(divmod(reader.integer(1), 16))

    present, nibbles, tokens = reader.integer(4), read_nibbles(), []
    for symbol in (s for s in range(32) if present >> s & 1):
        for bucket, length in enumerate(iter(nibbles.__next__, 15)):
            require(bucket <= 20 and length <= 10, "bad code length")
            if length:
                tokens.append((length, symbol, bucket))
    code, start = {}, 0
    for length, symbol, bucket in sorted(tokens):
        code[f"{start:010b}"[:length]] = symbol, bucket
        start += 2 ** (10 - length)
    require(start == 1024, "the code is not complete")
    return code


def _zstd(stored):
    require(stored[:4] == zstandard.FRAME_HEADER, "not a zstd frame")
    frame = zstandard.ZstdDecompressor().decompressobj()
    try:
        raw = frame.decompress(stored)
    except zstandard.ZstdError as error:
        raise ValueError("bad zstd frame") from error
    require(frame.eof and not frame.unused_data, "not exactly one zstd frame")
    return raw


def _planes(reader, raw_size):
    width, rotation = reader.integer(1), reader.integer(1)
    require(width in (1, 2, 4, 8) and raw_size % width == 0, "bad width")
    require(rotation <= (7 if width > 1 else 0), "bad rotation")
    blocks = []
    for start in range(0, raw_size, BLOCK_SIZE):
        n = min(BLOCK_SIZE, raw_size - start) // width
        block = Reader(reader.take(reader.integer(4)))
        elements = np.stack([_stream(block, n, 0) for _ in range(width)], axis=1)
        block.finish()
        if width > 1:
            pairs = elements.view("<u2")
            pairs[:, -1] = _rotate_right(pairs[:, -1], rotation, 16)
        blocks.append(elements.tobytes())
    reader.finish()
    return b"".join(blocks)


def _rotate_right(values, by, bits):
    wide = values.astype(np.uint32)
    return ((wide >> by) | (wide << (bits - by))).astype(values.dtype)


def _stream(reader, n, depth):
    require(depth <= 8, "nested too deep")
    method = reader.integer(1)
    if method == 0:
        return reader.take(n)
    if method == 1:
        return np.repeat(reader.take(1), n)
    if method == 2:
        return _field(reader, n, depth)
    if method == 3:
        return _tier(reader, n, depth)
    require(method == 4, "unknown method")
    return _rans(reader, n)


def _codes(reader, n, bits):
    """With their padding."""
    groups = -(-n // 256)
    rows = reader.take(groups * 32 * bits).reshape(groups, bits, 32).astype(np.int64)
    lanes = sum(rows[:, k] << (8 * k) for k in range(bits))
    slots = [(lanes >> (s * bits)) % 2**bits for s in range(8)]
    return np.stack(slots, axis=1).astype(np.uint8).ravel()


def _field(reader, n, depth):
    bits, turn = reader.integer(1), reader.integer(1)
    require(1 <= bits <= 7 and turn <= 7, "bad field")
    codes = _codes(reader, n, bits)[:n]
    rest = _stream(reader, n, depth + 1)
    return _rotate_right((rest << bits) | codes, turn, 8)


def _tier(reader, n, depth):
    bits, m = reader.integer(1), reader.integer(4)
    require(1 <= bits <= 4 and m <= n, "bad tier")
    table = np.insert(reader.take(2**bits - 1), 0, 0)
    codes = _codes(reader, n, bits)
    require(np.count_nonzero(codes == 0) == m, "wrong escape count")
    values = table[codes]
    values[codes == 0] = _stream(reader, m, depth + 1)
    return values[:n]


def _rans(reader, n):
    slots = []  # For each slot: its value, that value's frequency, and slot - start.
    for value in np.flatnonzero(np.unpackbits(reader.take(32), bitorder="little")):
        frequency = reader.integer(1)
        if frequency >= 128:
            frequency += 128 * reader.integer(1) - 128
        require(1 <= frequency <= 8192 - len(slots), "bad frequency")
        slots += [(value, frequency, offset) for offset in range(frequency)]
    require(len(slots) == 8192, "bad sum of frequencies")
    word_count = reader.integer(4)
    states = [reader.integer(4) for _ in range(8)]
    require(min(states) >= 65536, "bad first state")
    words = np.frombuffer(reader.take(2 * word_count).tobytes(), "<u2").tolist()[::-1]
    values = []
    for i in range(n):
        value, frequency, offset = slots[states[i % 8] % 8192]
        x = frequency * (states[i % 8] // 8192) + offset
        if x < 65536:
            require(words, "too few words")
            x = x * 65536 + words.pop()
        states[i % 8] = x
        values.append(value)
    require(not words and states == [65536] * 8, "bad last state")
    return np.array(values, np.uint8)
