"""A model as `prune` and `permute` see it: traced, and with its calibration at hand."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from secateur.errors import InputError, ModelError, OptionError, SecateurWarning
from secateur.frontends.source import TensorInfo, Trace, ValueNeededError
from secateur.ir import Array, Shape, TensorType
from secateur.model import Loadable, Model, check, checked_shapes, load, resolve_shapes, signature, trace
from secateur.pruning.calibration import Calibration, calibration_runs
from secateur.pruning.series import Samples, Series, Space


@dataclass(frozen=True)
class Subject:
    model: Model
    outputs: Sequence[str] | None
    shapes: Mapping[str, Shape]
    values: Mapping[str, Array]  #: for the inputs that decide a shape or a branch
    trace: Trace
    samples: Samples | None  #: to fit on
    held_out: Samples | None = None  #: to judge on, if there were enough

    def with_weights(self, changes: Mapping[str, Array]) -> "Subject":
        """The trace still holds, since the weights that shaped it are never changed."""
        return replace(self, model=self.model.with_weights(changes))

    def other_traces(self) -> list[Trace]:
        """At other sizes of the free axes: all doubled, halved and 1, or else each doubled alone.

        Sizes that the model refuses are no concern, so they are passed over.
        """
        inputs, _ = signature(self.model, self.outputs)
        symbols = {info.name: _symbols(info, len(self.shapes[info.name])) for info in inputs}
        free = list(dict.fromkeys(symbol for axes in symbols.values() for symbol in axes if symbol is not None))
        tried, traces = [self.shapes], []

        def attempt(changing: Sequence[object], factor: float) -> bool:
            shapes = {
                name: tuple(max(1, int(n * factor)) if s in changing else n for n, s in zip(self.shapes[name], axes))
                for name, axes in symbols.items()
            }
            if shapes in tried:
                return False
            tried.append(shapes)
            values = _ones(inputs, shapes) | {name: x for name, x in self.values.items() if x.shape == shapes[name]}
            with suppress(ModelError), warnings.catch_warnings(action="ignore", category=SecateurWarning):
                traces.append(trace(self.model, shapes, values, self.outputs))
                return True
            return False

        if not attempt(free, 2):
            for symbol in free:
                attempt([symbol], 2)
        attempt(free, 0.5)
        attempt(free, 0)
        return traces


def examine(
    model: Loadable,
    calibration: Calibration | None,
    preprocess: str | None,
    shapes: Mapping[str, Sequence[int]] | None,
    outputs: Sequence[str] | None,
) -> Subject:
    if calibration is None and preprocess is not None:
        raise OptionError("preprocess is for a folder of calibration images, and none was given")
    model, outputs = load(model), [outputs] if isinstance(outputs, str) else outputs
    check(model, outputs)
    inputs, _ = signature(model, outputs)
    if calibration is None:
        sizes = resolve_shapes(inputs, shapes)
        return Subject(model, outputs, sizes, {}, _trace_blind(model, sizes, outputs), None)

    runs = calibration_runs(calibration, _narrowed(inputs, shapes), preprocess)
    if (first := next(runs, None)) is None:
        raise InputError("the calibration has no samples")
    sizes = resolve_shapes(inputs, {name: array.shape for name, array in first.items()} | dict(shapes or {}))
    traced = trace(model, sizes, first, outputs)
    return Subject(model, outputs, sizes, first, traced, _record(first, runs, traced))


def _trace_blind(model: Model, shapes: Mapping[str, Shape], outputs: Sequence[str] | None) -> Trace:
    """An input that picks a branch is taken as 1. Any value will do, as the trace lists what other values need."""
    try:
        return trace(model, shapes, {}, outputs)
    except ValueNeededError as needed:
        try:
            return trace(model, shapes, _ones(signature(model, outputs)[0], shapes), outputs)
        except ModelError as error:
            raise InputError(f"{needed}: give it in the calibration") from error


def _ones(inputs: Sequence[TensorInfo], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    return {info.name: np.broadcast_to(np.ones((), info.dtype), shapes[info.name]) for info in inputs}


def _symbols(info: TensorInfo, rank: int) -> list[object]:
    """For each axis: None if it is fixed, and otherwise a name for its size."""
    declared = (None,) * rank if info.shape is None else info.shape
    return [None if isinstance(size, int) else size or ("unnamed", axis) for axis, size in enumerate(declared)]


def _narrowed(inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]] | None) -> list[TensorInfo]:
    given = checked_shapes(inputs, shapes)
    return [replace(info, shape=given.get(info.name, info.shape)) for info in inputs]


def _record(first: Mapping[str, Array], rest: Iterator[Mapping[str, Array]], traced: Trace) -> Samples:
    """Stores the runs, which must all be ones that the trace holds for."""
    space = Space()
    recorded = {name: Series(node.type, space) for name, node in zip(first, traced.graph.inputs, strict=True)}
    for feeds in chain([first], rest):
        for name, series in recorded.items():
            if (found := TensorType.of(feeds[name])) != series.type:
                raise InputError(f"every calibration sample for {name!r} must be {series.type}, but one is {found}")
            if name in traced.decisive and not np.array_equal(feeds[name], first[name]):
                raise InputError(f"input {name!r} decides what the model computes, so it must not vary in calibration")
            series.append(feeds[name].copy())
    return Samples(tuple(recorded.values()))
