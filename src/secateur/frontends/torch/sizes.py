"""Symbolic sizes, and the conditions on them under which a program holds."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any, TypeAlias

from secateur.errors import InputError, ModelError, UnsupportedError
from secateur.ir import Shape

Size: TypeAlias = "int | Formula"

_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (abs, float, int, max, min, round, math.ceil, math.floor, math.log2, math.sqrt, math.trunc)
}
_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.IfExp, ast.Load, ast.Name, ast.UnaryOp),
    *(ast.boolop, ast.cmpop, ast.operator, ast.unaryop),
)


class SizeError(InputError, ModelError):
    """The program does not hold for inputs of these sizes."""


@dataclass(frozen=True)
class Formula:
    """Arithmetic on symbols, in Python's notation."""

    text: str

    @property
    def symbols(self) -> frozenset[str]:
        """Raises UnsupportedError if the text is anything but arithmetic."""
        return frozenset(_compiled(self.text).co_names).difference(_FUNCTIONS)

    def at(self, symbols: Mapping[str, int]) -> Any:
        return eval(_compiled(self.text), {"__builtins__": _FUNCTIONS}, symbols)

    def renamed(self, names: Mapping[str, str]) -> str:
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), self.text)


@lru_cache(4096)
def _compiled(text: str) -> CodeType:
    problem = f"the size {text!r} is not plain arithmetic"
    try:
        tree = ast.parse(re.sub(r"\b(math\.|torch\._?sym_)", "", text), mode="eval")
    except (SyntaxError, ValueError) as error:
        raise UnsupportedError(problem) from error
    for node in ast.walk(tree):
        number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
        foreign = isinstance(node, ast.Call) and getattr(node.func, "id", None) not in _FUNCTIONS
        if foreign or not (number or isinstance(node, _ARITHMETIC)):
            raise UnsupportedError(problem)
    return compile(tree, "<size>", "eval")


def evaluated(shape: Iterable[Size], symbols: Mapping[str, int]) -> Shape:
    return tuple(size if isinstance(size, int) else size.at(symbols) for size in shape)


def symbols_of(shapes: Iterable[Iterable[Size]]) -> list[str]:
    """In order of appearance."""
    formulas = (size for shape in shapes for size in shape if isinstance(size, Formula))
    return list(dict.fromkeys(symbol for formula in formulas for symbol in sorted(formula.symbols)))


def solve(
    declared: Mapping[str, Sequence[Size]],
    given: Mapping[str, Shape],
    guards: Iterable[Formula],
    names: Mapping[str, str],
) -> dict[str, int]:
    """The symbols' values for tensors of the given shapes. `names` are what a message calls the symbols."""
    symbols: dict[str, int] = {}
    pairs = [pair for name, shape in given.items() for pair in zip(declared[name], shape)]
    formulas = [(size, value) for size, value in pairs if isinstance(size, Formula)]
    for formula, value in sorted(formulas, key=lambda pair: not pair[0].text.isidentifier()):
        if len(unknown := formula.symbols.difference(symbols)) == 1:  # Export derives one size from another linearly.
            (symbol,) = unknown
            first, second = (formula.at({**symbols, symbol: n}) for n in (1, 2))
            if first != second:
                symbols[symbol] = 1 + (value - first) // (second - first)
    for name, shape in given.items():
        if missing := set(symbols_of([declared[name]])).difference(symbols):
            raise UnsupportedError(f"the size {min(missing)} of {name!r} does not follow from the inputs' shapes")
        if (wanted := evaluated(declared[name], symbols)) != tuple(shape):
            spelled = ", ".join(str(size) if isinstance(size, int) else size.renamed(names) for size in declared[name])
            here = f", which here is {list(wanted)}" if symbols_of([declared[name]]) else ""
            raise SizeError(f"the input {name!r} has the shape [{spelled}]{here}, but was given {list(shape)}")
    for guard in guards:
        if guard.symbols <= symbols.keys() and not _holds(guard, symbols):
            values = " and ".join(f"{names.get(s, s)} is {symbols[s]}" for s in sorted(guard.symbols))
            raise SizeError(
                f"the exported program holds only where {guard.renamed(names)}, but {values}: "
                "export the module with an example of this size"
            )
    return symbols


def _holds(guard: Formula, symbols: Mapping[str, int]) -> bool:
    try:
        return bool(guard.at(symbols))
    except ZeroDivisionError:
        return False
