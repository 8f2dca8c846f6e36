"""Tells from its content what a file is, whatever its name."""

from __future__ import annotations

import io
import re
import zipfile
from typing import Literal

from ckptfast.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    corrupt,
    problem_of,
)
from ckptfast.format.container import END_MAGIC, MAGIC, ByteSource, damaged
from ckptfast.records import Problem

FileKind = Literal["ckptfast", "torch", "safetensors", "safetensors-index"]

ZIP_MAGIC = b"PK\x03\x04"
SAFETENSORS_HEADER_LIMIT = 100_000_000
_ZIP_END = b"PK\x05\x06"
_ZIP_TAIL = 22 + 0xFFFF  # The end record and the longest comment.
_TORCH_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")  # Ends a TensorFlow .index file.
_HEAD = 4096
# json.loads takes a byte order mark, and UTF-16 and UTF-32, which pad ASCII with zero bytes.
_JSON_OBJECT = rb"(\xef\xbb\xbf|\xff\xfe|\0*\xfe\xff)?[\s\0]*\{[\s\0]*\""

_READS = "ckptfast reads its own checkpoints, torch.save files and safetensors files."
_UNFINISHED = "the save, copy or download that made it did not finish"
_UNPACK = "Unpack it, and use the file inside."
_SIGNATURES: tuple[tuple[bytes, str, str], ...] = (
    (
        rb"version https://(git-lfs|hawser)\.",
        "a Git LFS pointer, not the file that it stands for",
        "Run `git lfs pull` in its repository.",
    ),
    (
        rb"/annex/objects/",
        "a git-annex pointer, not the file that it stands for",
        "Run `git annex get` in its repository.",
    ),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*)?(<!--.*?-->\s*)?<(!doctype\s+html|html|head|body)",
        "an HTML page, probably the error or sign-in page of a download that failed",
        "Download the file again from its direct link.",
    ),
    (
        rb"\s*<(\?xml|Error>)",
        "an XML document, probably a server's answer to a download that failed",
        "Read the error in it, and download the file again.",
    ),
    (
        rb"model_checkpoint_path:",
        "TensorFlow's list of checkpoints",
        "Read them with TensorFlow.",
    ),
    (rb"\x89HDF\r\n", "an HDF5 file, as Keras writes", "Read it with h5py or Keras."),
    (rb"GGUF", "a GGUF model", "Read it with the gguf package or Transformers."),
    (rb"\x93NUMPY", "a NumPy .npy array", "Read it with numpy.load."),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh[1-9]", "a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (rb"(?s).{257}ustar", "a tar archive", _UNPACK),
    (
        rb"(?s)\x80[\x02-\x05].{0,16}torch\.distributed\.checkpoint",
        "the .metadata file of a torch.distributed.checkpoint folder",
        "Use the path of that folder.",
    ),
    (
        rb"\x80[\x02-\x05]",
        "a plain pickle, which torch.save did not write",
        "If you trust it, read it with pickle.load.",
    ),
    (_JSON_OBJECT, "a JSON document", _READS),
)


class CutOffArchiveError(CorruptCheckpointError):
    """A zip archive has lost its directory. Its first members may still be whole."""


def identify(source: ByteSource) -> FileKind:
    """Return the format of a file by its content, or raise an error that says what else it is."""
    name, size = source.name, source.size
    if size == 0:
        raise _incomplete(name, f"is an empty file (0 bytes): {_UNFINISHED}")
    head = source.read(0, min(size, _HEAD))
    if MAGIC.startswith(head[: len(MAGIC)]):
        return "ckptfast"
    if ZIP_MAGIC.startswith(head[: len(ZIP_MAGIC)]):
        _check_zip(source, head)
        return "torch"
    if starts_safetensors(head):
        if 8 + int.from_bytes(head[:8], "little") > size:
            raise cut_off(name, "a safetensors file", size)
        return "safetensors"
    if head[:1] == b"\x80" and _TORCH_LEGACY_MAGIC in head[:24]:
        return "torch"
    tail = head[-8:] if size <= _HEAD else source.read(size - 8, 8)
    if tail == END_MAGIC:
        return "ckptfast"  # With a damaged header, which its reader reports.
    if re.match(_JSON_OBJECT, head) and _has_weight_map(source):
        return "safetensors-index"
    raise _unsupported(name, size, head, tail)


def starts_safetensors(head: bytes) -> bool:
    """Return whether these first bytes of a file look like a safetensors header."""
    header = int.from_bytes(head[:8], "little")
    return head[8:9] == b"{" and 2 <= header <= SAFETENSORS_HEADER_LIMIT


def cut_off(name: str, what: str, size: int) -> CorruptCheckpointError:
    """Return the error for a truncated file. ``what`` names its format, as in "a zip archive"."""
    return _incomplete(name, f"is {what} that was cut off after {size} bytes: {_UNFINISHED}")


def _incomplete(name: str, fact: str) -> CorruptCheckpointError:
    """Return the error for a file whose data never all arrived. ``fact`` describes the file."""
    text = f"{fact}. Copy it again, or use an earlier checkpoint."
    return corrupt(f"{name} {text}", Problem(file=name, cause=f"it {text}"))


def _has_weight_map(source: ByteSource) -> bool:
    """Return whether a JSON file mentions ``weight_map``, as an index of shards does."""
    return b'"weight_map"' in source.read(0, min(source.size, 1 << 20)).replace(b"\0", b"")


def _unsupported(name: str, size: int, head: bytes, tail: bytes) -> CheckpointError:
    """Return the error for a file that ckptfast cannot read, naming its format if known."""
    if tail == _TABLE_MAGIC:
        return UnsupportedFormatError(
            f"{name} is the index of a TensorFlow checkpoint. Read it with "
            "tf.train.load_checkpoint, giving the path without `.index`."
        )
    for pattern, what, remedy in _SIGNATURES:
        if re.match(pattern, head):
            return UnsupportedFormatError(f"{name} is {what}. {remedy}")
    if re.search(r"\.data-\d{5}-of-\d{5}$", name):
        return UnsupportedFormatError(
            f"{name} is named like the data of a TensorFlow checkpoint. Read it with "
            "tf.train.load_checkpoint, giving the path without its suffix."
        )
    if not any(head):
        fact = f"begins with {len(head)} zero bytes"
        return _incomplete(name, f"{fact}: space was reserved for it, but its data never arrived")
    text = re.fullmatch(rb"[\t\n\r -~]+", head) is not None
    what = "a text file" if text else f"{size} bytes in no known format"
    return UnsupportedFormatError(f"{name} is {what}, beginning {head[:32]!r}. {_READS}")


def _check_zip(source: ByteSource, head: bytes) -> None:
    """Raise unless a zip archive is complete and was written by ``torch.save``."""
    first = head[30:][: int.from_bytes(head[26:28], "little")]
    from_torch = first.endswith(b"/data.pkl")
    start = max(0, source.size - _ZIP_TAIL)
    end = source.read(start, source.size - start)
    if _ZIP_END not in end[:-18]:
        what = "a torch.save file" if from_torch else "a zip archive"
        error = cut_off(source.name, what, source.size)
        raise corrupt(str(error), problem_of(error), CutOffArchiveError)
    if from_torch:
        return
    names = [member.filename for member in list_zip(source)]
    if any(name.endswith("/constants.pkl") for name in names):
        what, remedy = "a TorchScript program", "Read it with torch.jit.load."
    elif any(name.partition("/")[2] == "data.pkl" for name in names):
        return
    elif any(
        name.endswith(("archive_format", "serialized_exported_program.json")) for name in names
    ):
        what, remedy = "a torch.export program", "Read it with torch.export.load."
    elif names and all(name.endswith(".npy") for name in names):
        what, remedy = "a NumPy .npz archive", "Read it with numpy.load."
    elif "model.weights.h5" in names:
        what, remedy = "a Keras model", "Read it with keras.saving.load_model."
    else:
        what, remedy = "a zip archive, which torch.save did not write", _UNPACK
    raise UnsupportedFormatError(f"{source.name} is {what}. {remedy}")


def list_zip(source: ByteSource) -> list[zipfile.ZipInfo]:
    """Return the members of a zip archive. Raise if its directory is damaged."""
    try:
        with zipfile.ZipFile(SourceFile(source)) as archive:
            return archive.infolist()
    except CheckpointError:
        raise
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
        if isinstance(error.__context__, CheckpointError):  # zipfile rewraps storage failures.
            raise error.__context__ from None
        raise damaged(source.name, f"its zip directory cannot be read ({error})") from None


class SourceFile(io.RawIOBase):
    """A ``ByteSource`` as a seekable file, for parsers that want one."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("it points before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(self._source.size)

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._source.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        data = self._source.read(self._position, size) if size else b""
        self._position += size
        return data

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
