"""The class of each image in a folder, from a mapping or from a table as people save it."""

import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from secateur.errors import InputError
from secateur.samples.images import IMAGE_SUFFIXES

UNKNOWN = -1

_IMAGE = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_AFTER_NAME = re.compile(rf'{_IMAGE.pattern}"? *([,;|\t])', re.IGNORECASE)
_AFTER_CLASS = re.compile(r'^ *"?-?[0-9]+"? *([,;|\t])', re.MULTILINE)
#: A table with gaps in it comes from pandas with 3.0 for 3.
_CLASS = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]00?)?")


def image_classes(labels: Mapping[Any, Any] | Path, folder: Path, images: Sequence[Path]) -> list[int]:
    """Labels may name more images than the folder has, and fewer, but must give some image a class."""
    classes: dict[str, int] = {}
    for name, label in _rows(labels) if isinstance(labels, Path) else labels.items():
        if not isinstance(name, str | os.PathLike) or not isinstance(label, Integral) or abs(int(label)) >= 1 << 63:
            raise InputError(f"labels map file names to integer classes, not {name!r} to {label!r}")
        if (earlier := classes.setdefault(_canonical(name), int(label))) != label:
            raise InputError(f"the labels give {name} two classes, {earlier} and {label}")
    names = [_canonical(path.relative_to(folder)) for path in images]
    found = [classes.get(name, UNKNOWN) for name in names]
    if max(found) < 0:
        example = next((f", unlike {name!r}" for name, label in classes.items() if label >= 0), "")
        raise InputError(
            f"the labels give a class to no image in {folder}: "
            f"each needs a name within that folder, such as {names[0]!r}{example}, and then its class"
        )
    return found


def _canonical(name: str | os.PathLike[str]) -> str:
    """Windows writes backslashes, and macOS takes accented letters apart."""
    return str(PurePosixPath(normalize("NFC", os.fspath(name)).replace("\\", "/")))


def _rows(path: Path) -> Iterator[tuple[str, int]]:
    """A row that names no image is a title, a header or a total. Unless a header says where, the class ends the row."""
    headed: list[int] = []
    for number, row in enumerate(_table(path), 1):
        cells = [cell.strip() for cell in row]
        if (column := next((n for n, cell in enumerate(cells) if _IMAGE.search(cell)), None)) is None:
            headed = [n for n, cell in enumerate(cells) if cell.lower() in ("class", "label")] or headed
            continue
        places = [n for n in headed if n != column] or range(column + 1, len(cells))
        name, given = cells[column], [cells[n] for n in places if n < len(cells) and cells[n]]
        match = _CLASS.fullmatch(given[0] if given else str(UNKNOWN))
        if match is None or len(given) > 1 or not name.lower().endswith(IMAGE_SUFFIXES):
            raise InputError(f"{path}, row {number}: expected an image's name and the number of its class, not {cells}")
        yield name, int(match[1])


def _table(path: Path) -> list[list[str]]:
    """Columns are parted by what follows a name or a leading class, or else by spaces, as in ImageNet's lists."""
    try:
        text = path.read_text("utf-8-sig")
        lines = text.split("\n")
        if delimiter := _AFTER_NAME.search(text) or _AFTER_CLASS.search(text):
            return list(csv.reader(lines, delimiter=delimiter[1], skipinitialspace=True))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a table in UTF-8 text: save it as CSV UTF-8") from error
    return [[line] if line.strip().lower().endswith(IMAGE_SUFFIXES) else line.rsplit(maxsplit=1) for line in lines]
