"""Results go to standard output, and all else to standard error.

Names come from model files, so no text is read as markup, and control characters are spelled out.
"""

import json
import math
import sys
from collections.abc import Iterable, Sequence

from secateur.report.words import counted, printable, shape_text, table

__all__ = ["counted", "print_json", "print_lines", "print_table", "printable", "say", "shape_text"]


def say(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def print_json(document: object) -> None:
    """JSON has no NaN or infinity, so those become null."""

    def finite(value: object) -> object:
        match value:
            case dict():
                return {key: finite(item) for key, item in value.items()}
            case list() | tuple():
                return [finite(item) for item in value]
            case float() if not math.isfinite(value):
                return None
        return value

    print(json.dumps(finite(document)))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print_lines(table(headings, rows))


def print_lines(lines: Iterable[str]) -> None:
    print(*lines, sep="\n")
