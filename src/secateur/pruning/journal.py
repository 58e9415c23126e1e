"""Keeps the finished parts of a long job on disk, so that the same job, started again, goes on from them."""

from __future__ import annotations

import os
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from io import BytesIO
from pathlib import Path

import numpy as np

from secateur import __version__
from secateur.codegen import cache
from secateur.errors import OptionError, SecateurWarning
from secateur.files import atomic_write
from secateur.ir import Array

#: A job that was left in the cache for so many seconds is taken as given up.
ABANDONED = 7 * 24 * 3600

PREFIX = "secateur-job-"


def digest(parts: Iterable[object]) -> str:
    """Arrays count by their contents, and all else by its repr."""
    total = sha256(__version__.encode())
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"{part.dtype}{part.shape}".encode())
            total.update(part.ravel().view(np.uint8).data)
        else:
            total.update(repr(part).encode() + b"\0")
    return total.hexdigest()[:32]


def working_folder(workdir: str | os.PathLike[str] | None) -> Path | None:
    """The folder that the user chose, made if need be."""
    if workdir is None:
        return None
    try:
        Path(workdir).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise OptionError(f"cannot use {workdir} as the workdir: {getattr(error, 'strerror', error)}") from error
    return Path(workdir)


class Journal:
    """Named entries, each some named arrays. All can be made again, so one that is damaged is just missing.

    Each starts with a digest of the rest, as a damaged .npz can raise almost any error, or none.
    """

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder, self._prefix = folder, prefix
        self._writable = True

    def part(self, *description: object) -> Journal:
        """Entries of its own for a part of the job."""
        return Journal(self.folder, digest([self._prefix, *description]))

    def load(self, name: str) -> dict[str, Array] | None:
        try:
            with self._path(name).open("rb") as file:
                seal, content = file.read(sha256().digest_size), file.read()
        except OSError:
            return None
        if sha256(content).digest() != seal:
            return None
        with np.load(BytesIO(content)) as entry:
            return {str(key): entry[f"arr_{n}"] for n, key in enumerate(entry["names"])}

    def save(self, name: str, arrays: Mapping[str, Array]) -> None:
        if not self._writable:
            return
        np.savez(content := BytesIO(), *arrays.values(), names=np.array([*arrays], str))
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._path(name)) as file:
                file.write(sha256(content.getbuffer()).digest())
                file.write(content.getbuffer())
        except OSError as error:
            self._writable = False
            message = f"cannot write to {self.folder} ({error.strerror}), so an interruption would lose the work"
            warnings.warn(message, SecateurWarning, stacklevel=2)

    def _path(self, name: str) -> Path:
        return self.folder / digest([self._prefix, name])


@contextmanager
def journal_of(job: Iterable[object], workdir: Path | None) -> Iterator[Journal]:
    """The journal of the job that these values describe in full. It is removed once the block ends without error."""
    if workdir is None:
        workdir = cache.folder() / "jobs"
        for folder in workdir.glob(f"{PREFIX}*"):
            with suppress(OSError):  # Another process may be removing it too.
                if time.time() - folder.stat().st_mtime > ABANDONED:
                    shutil.rmtree(folder)
    journal = Journal(workdir / f"{PREFIX}{digest(job)}")
    yield journal
    shutil.rmtree(journal.folder, ignore_errors=True)
