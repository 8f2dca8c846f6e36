"""This machine's record of the multipart uploads that its processes have open.

A store does not say who began an upload, and its age proves nothing. So each writer holds a locked
file here that names its upload: when the lock is free, the writer is gone.
"""

from __future__ import annotations

import json
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass

from ckptfast.storage.host import mount_of
from ckptfast.storage.posix import Descriptor


@dataclass(frozen=True)
class Upload:
    """Identifies one multipart upload."""

    store: str
    """A digest of the endpoint and the bucket."""
    key: str
    upload_id: str


class Entry:
    """The locked journal file of one upload."""

    def __init__(self, upload: Upload, path: str, file: Descriptor) -> None:
        self.upload, self._path, self._file = upload, path, file

    def release(self, *, finished: bool) -> None:
        """Unlock the entry, and delete it if the upload is ``finished``.

        Else a later sweep finds it.
        """
        if finished:
            with suppress(OSError):
                os.unlink(self._path)
        self._file.discard()


def record(upload: Upload) -> Entry | None:
    """Write a locked entry for ``upload``, or return ``None`` if this machine has nowhere to."""
    try:
        path = os.path.join(_folder(), secrets.token_hex(8))
        file = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        return None
    entry = Entry(upload, path, file)
    with suppress(OSError):
        if file.lock():  # first: an entry that can be read is one whose lock was taken
            os.write(file.fd, json.dumps(asdict(upload)).encode())
            return entry
    entry.release(finished=True)
    return None


def orphans(store: str) -> list[Entry]:
    """Return the entries of uploads to ``store`` whose writers are gone, locked for the caller."""
    found = []
    with suppress(OSError):
        folder = _folder()
        for name in os.listdir(folder):
            with suppress(OSError, TypeError, ValueError):
                path = os.path.join(folder, name)
                with open(path, "rb") as file:
                    upload = Upload(**json.load(file))
                if upload.store == store:
                    held = Descriptor(path, os.O_RDWR)
                    if held.lock():
                        found.append(Entry(upload, path, held))
                    else:
                        held.discard()
    return found


def _folder() -> str:
    """Return this user's journal folder, made if need be. Raise ``OSError`` if it is not safe."""
    temporary = os.path.realpath(tempfile.gettempdir())
    folder = os.path.join(temporary, f"ckptfast-uploads-{os.geteuid()}")
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    private = stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o022
    if not private or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not this user's own folder")
    if not mount_of(temporary, status.st_dev).global_locks:
        raise OSError(f"the locks in {folder} prove nothing")
    return folder
