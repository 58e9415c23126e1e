"""An ATen graph as plain data, which holds nothing of PyTorch's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from secateur.frontends.torch.sizes import Formula, Size, symbols_of
from secateur.ir import Array, DType


@dataclass(frozen=True)
class Declared:
    """A tensor's type, as PyTorch inferred it. The dtype is None if it is not one of ours."""

    dtype: DType | None
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Ref:
    """An argument that is a tensor."""

    name: str


@dataclass(frozen=True, eq=False)
class Step:
    """One call. Its arguments are Refs, Formulas, Python's own values, and tuples of those."""

    name: str
    operator: str
    arguments: Mapping[str, object]  #: by the names of our operator's parameters
    results: Mapping[int, str]  #: the names of those that are used, by position
    reads: tuple[str, ...]
    lack: str | None  #: why it cannot be imported

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator})"

    @property
    def formulas(self) -> Iterator[Formula]:
        return (x for x in leaves(tuple(self.arguments.values())) if isinstance(x, Formula))


@dataclass(frozen=True, eq=False)
class Program:
    """Every tensor has a name, and is an input, a weight, a constant or the result of a step."""

    tensors: Mapping[str, Declared]
    steps: tuple[Step, ...]
    inputs: tuple[str, ...]
    weights: Mapping[str, str]  #: for each tensor that is a weight, the weight's name
    constants: Mapping[str, Array]
    outputs: Mapping[str, str]  #: for each output, its tensor
    effects: tuple[str, ...] = ()  #: tensors that PyTorch would write to a buffer or an input
    guards: tuple[Formula, ...] = ()
    layers: Mapping[str, str] = field(default_factory=dict)  #: for each submodule that runs once, its result

    def needed(self, tensors: Iterable[str]) -> tuple[list[Step], set[str]]:
        """The steps behind these tensors, in order, and all the tensors on the way."""
        wanted, steps = set(tensors), []
        for step in reversed(self.steps):
            if not wanted.isdisjoint(step.results.values()):
                steps.append(step)
                wanted.update(step.reads)
        return steps[::-1], wanted

    @cached_property
    def size_names(self) -> dict[str, str]:
        """What users see in place of PyTorch's symbols, which are arbitrary."""
        names: dict[str, str] = {}
        for name in self.inputs:
            for axis, size in enumerate(self.tensors[name].shape):
                for symbol in symbols_of([[size]]):
                    is_batch = axis == 0 and "batch" not in names.values()
                    names.setdefault(symbol, "batch" if is_batch else f"{name}_{axis}")
        return names


def leaves(argument: object) -> Iterator[object]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument
