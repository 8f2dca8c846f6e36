"""Reads checkpoints as docs/reference/format specifies, without ckptfast."""

import base64
import hashlib
import json
import math
import re
import struct
from collections import defaultdict

import numpy as np
import xxhash
import zstandard

from tests.support.reference_codecs import apply_delta, decode

ROW = struct.Struct("<QIIQQQIBBH")
LINK = struct.Struct("<III16s")
BASE = struct.Struct("<16sQ16s")
EXTENT = struct.Struct("<QIII")
SLOT = struct.Struct("<QQIiB")
DELTA = 3


def digest(data):
    return hashlib.blake2b(data, digest_size=16).digest()


def read_manifest(data):
    """The summary, the sections by name, and the offset at which they begin."""
    header, footer = data[:48], data[-40:]
    assert header[:10] == b"\x89CKPTF\r\n\x01\x00"
    assert digest(header[:32]) == header[32:]
    offset, size = struct.unpack_from("<QQ", footer)
    assert offset + size + 40 == len(data)
    assert footer[16:] == digest(header + data[offset:-40] + footer[:16]) + b"CKPTFEND"
    summary = json.loads(data[offset:-40])
    assert set(summary["features"]) <= {
        "large_tree",
        "incremental",
        "stretches",
        "box_sets",
        "tables",
        "table_lists",
    }

    at = start = offset - sum(n for s in summary["sections"].values() for n, _ in s["frames"])
    sections = {}
    for name, section in summary["sections"].items():
        sections[name] = b""
        for stored_size, checksum in section["frames"]:
            assert len(sections[name]) % 196_608 == 0
            frame, at = data[at : at + stored_size], at + stored_size
            assert digest(frame).hex() == checksum
            sections[name] += zstandard.decompress(frame)
        assert len(sections[name]) == section["size"]
    return summary, sections, start


def read_additions(data):
    """The strides of the permuted tensors by path, and the keys that the save left out."""
    _, sections, _ = read_manifest(data)
    index = json.loads(sections["tensors"])
    rows = json.loads(sections.get("strides", "[]"))
    strides = {tuple(index[id_][0]): tuple(steps) for id_, steps in rows}
    return strides, [tuple(path) for path in json.loads(sections.get("left_out", "[]"))]


def read_links(data):
    """The parts of the record of links, each by key path."""

    def items(node):
        return dict(zip(node["k"], node["v"], strict=True))

    def parse(path):
        return json.loads(f"[{path}]")

    def value(part, node):
        if part != "attributes":
            return json.loads(node) if part == "views" else parse(node)
        return {name: attribute["v"] for name, attribute in items(node).items()}

    links = items(json.loads(read_manifest(data)[1]["extra"]))["links"]
    return {
        name: {tuple(parse(path)): value(name, node) for path, node in items(part).items()}
        for name, part in items(links).items()
    }


def _item_size(dtype):
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def read(data):
    """The summary, the tree, {path: (dtype, shape, device, raw bytes)}, and the codecs met."""
    assert data[10] == 0
    summary, sections, end = read_manifest(data)
    unread = np.frombuffer(data[:end], np.uint8).copy()
    rows, tensors, codecs = ROW.iter_unpack(sections["chunks"]), {}, set()
    for path, dtype, shape, device, _kind, _flags in json.loads(sections["tensors"]):
        size = int(np.prod(shape)) * _item_size(dtype)
        raw = b""
        while len(raw) < size:
            offset, stored_size, raw_size, checksum, low, high, file, codec, _, zero = next(rows)
            assert (raw_size, file, zero) == (min(1 << 20, size - len(raw)), 0, 0)
            stored = data[offset : offset + stored_size]
            assert checksum == (xxhash.xxh3_64_intdigest(stored) if codec else low)
            chunk = decode(codec, stored, raw_size)
            assert xxhash.xxh3_128_intdigest(chunk) == high << 64 | low
            raw += chunk
            codecs.add(codec)
            unread[offset : offset + stored_size] = 0
        tensors[tuple(path)] = dtype, tuple(shape), device, raw
    assert next(rows, None) is None
    assert not unread[48:].any()
    hook = _without_table if "tables" in summary["features"] else None
    return summary, json.loads(sections["tree"], object_hook=hook), tensors, codecs


def _without_table(node):
    if node.get("t") not in ("list", "tuple", "deque") or type(node["v"]) is list:
        return node
    groups = [(keys, [iter(_column(c)) for c in columns]) for keys, columns in node["v"]["groups"]]
    rows = [
        {"t": "dict", "k": keys, "v": [next(column) for column in columns]}
        for keys, columns in (groups[number] for number in bytes.fromhex(node["v"]["rows"]))
    ]
    assert not any(list(column) for _, columns in groups for column in columns)
    return node | {"v": rows}


def _column(text):
    if type(text) is dict:
        items = iter(_column(text["items"]))
        return [
            {"t": "list", "v": [next(items) for _ in range(n)]} for n in _column(text["lengths"])
        ]
    if text.startswith("["):
        return json.loads(text)
    return [
        number if math.isfinite(number) else {"t": "float", "p": [struct.pack(">d", number).hex()]}
        for (number,) in struct.iter_unpack("<d", base64.b64decode(text))
    ]


def shard_paths(folder):
    """Where the root in a folder says that its own shards and its bases are."""
    root = (folder / "root.ckpt").read_bytes()
    summary = read_manifest(root)[0]
    own = root[16:32].hex(), None, [[0, summary["world_size"]]]
    return [
        (folder if step is None else folder.resolve().parent / f"step-{step:08}.ckpt")
        / f"{save_id}-{rank:05}.shard"
        for save_id, step, ranks in [own, *summary.get("bases", [])]
        for start, stop in ranks
        for rank in range(start, stop)
    ]


class _Shard:
    def __init__(self, path):
        self.data = path.read_bytes()
        summary, self.sections, _ = read_manifest(self.data)
        assert ("incremental" in summary["features"]) == ("bases" in self.sections)
        self.rows = list(ROW.iter_unpack(self.sections["chunks"]))
        self.links = list(LINK.iter_unpack(self.sections.get("links", b"")))
        own = self.data[16:32], len(self.data), self.data[-24:-8]
        self.files = [own, *BASE.iter_unpack(self.sections.get("bases", b""))]


def _chunk(shards, shard, row, codecs):
    """``shards`` has a rank's files, by what the table of bases says of each."""
    offset, stored_size, raw_size, checksum, low, high, file, codec, _, _ = shard.rows[row]
    home = shards[shard.files[file]]
    if file:
        original = home.rows[shard.links[row][0]]
        assert original == (*shard.rows[row][:6], 0, *shard.rows[row][7:])
    stored = home.data[offset : offset + stored_size]
    assert checksum == (xxhash.xxh3_64_intdigest(stored) if codec else low)
    if codec == DELTA:
        _, parent_file, parent_row, parent_hash = shard.links[row]
        old = _chunk(shards, shards[shard.files[parent_file]], parent_row, codecs)
        assert xxhash.xxh3_128_intdigest(old).to_bytes(16, "little") == parent_hash
        chunk = apply_delta(stored, old)
    else:
        chunk = decode(codec, stored, raw_size)
    assert (len(chunk), xxhash.xxh3_128_intdigest(chunk)) == (raw_size, high << 64 | low)
    codecs.add(codec)
    return chunk


def read_incremental(folder):
    """{path: raw bytes} and the codecs met, if each box of the checkpoint is one stretch."""
    paths = shard_paths(folder)
    summary = read_manifest((folder / "root.ckpt").read_bytes())[0]
    size, chunks, codecs = summary["world_size"], defaultdict(dict), set()
    assert sum(path.stat().st_size for path in paths[size:]) == summary.get("base_bytes", 0)
    for rank in range(size):
        files = [_Shard(path) for path in paths if path.name.endswith(f"-{rank:05}.shard")]
        shard, shards = files[0], {file.files[0]: file for file in files}
        assert set(shard.files) == shards.keys()
        index, rows = json.loads(shard.sections["tensors"]), iter(range(len(shard.rows)))
        for origin, tensor, first, count in EXTENT.iter_unpack(shard.sections["extents"]):
            for at in range(first, first + count):
                path, dtype = index[tensor][:2]
                start = origin * _item_size(dtype) + (at << 20)
                chunks[tuple(path)][start] = _chunk(shards, shard, next(rows), codecs)
    tensors = dict.fromkeys(chunks, b"")
    for path, own in chunks.items():
        while own:
            tensors[path] += own.pop(len(tensors[path]))
    return tensors, codecs


def read_boxes(folder):
    """By path, the cuts of each tensor that has stretches, and each rank's origins of its boxes."""
    root = read_manifest((folder / "root.ckpt").read_bytes())[1]
    index, layouts = json.loads(root["tensors"]), json.loads(root["layouts"])
    cuts, origins = {}, defaultdict(lambda: defaultdict(list))
    for _, _, layout, tensor, _ in SLOT.iter_unpack(root["slots"]):
        runs = layouts[layout]["stretches"]
        cuts[tuple(index[tensor][0])] = [
            a + n * step for a, count, step in runs for n in range(count)
        ]
    for rank, path in enumerate(shard_paths(folder)):
        sections = _Shard(path).sections
        for origin, tensor, _, _ in EXTENT.iter_unpack(sections["extents"]):
            origins[tuple(json.loads(sections["tensors"])[tensor][0])][rank].append(origin)
    return cuts, origins
