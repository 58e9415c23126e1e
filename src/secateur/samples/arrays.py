"""Reads .npy and .npz files, whole or a piece at a time. Nothing is unpickled."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np

from secateur.errors import InputError
from secateur.ir import Array

ARRAY_SUFFIXES = frozenset({".npy", ".npz"})


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array in a .npy file, or the named ones in a .npz file."""
    with _reading(path):
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return np.asarray(content)
        with content:
            return {name: np.asarray(content[name]) for name in content}


class StoredArray:
    """A .npy file that is mapped afresh for each piece, since the pages of a lasting map pile up in memory."""

    def __init__(self, path: Path) -> None:
        whole = np.lib.format.open_memmap(path, "r")
        self.path, self.shape, self.dtype = path, whole.shape, whole.dtype

    def __getitem__(self, index: Any) -> Array:
        with _reading(self.path):
            return np.array(np.lib.format.open_memmap(self.path, "r")[index])


@contextmanager
def open_arrays(
    path: Path, wanted: Collection[str] = (), scratch: Path | None = None
) -> Iterator[StoredArray | Mapping[str, StoredArray | None]]:
    """Like `read_arrays`, for files of any size. Of a .npz, only the `wanted` arrays are unpacked, under `scratch`."""
    with ExitStack() as stack:
        with _reading(path):
            content = np.load(path, mmap_mode="r")
            if isinstance(content, np.ndarray):
                arrays: StoredArray | dict[str, StoredArray | None] = StoredArray(path)
            else:
                archive = stack.enter_context(content).zip
                folder = Path(stack.enter_context(TemporaryDirectory(prefix="secateur-", dir=scratch)))
                arrays = dict.fromkeys(content)
                for number, member in enumerate(archive.namelist()):
                    if (name := member.removesuffix(".npy")) in wanted:
                        with archive.open(member) as packed:
                            arrays[name] = StoredArray(_unpacked(packed, folder / f"{number}.npy"))
        yield arrays


def _unpacked(packed: Any, path: Path) -> Path:
    try:
        with path.open("wb") as file:
            copyfileobj(packed, file)
    except OSError as error:
        raise InputError(
            f"cannot unpack {packed.name} in {path.parents[1]}: {error.strerror or error}. "
            "Set workdir (--workdir) to a folder on a larger disk"
        ) from error
    return path


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, SyntaxError, TokenError, BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole .npy or .npz file of numbers") from error
