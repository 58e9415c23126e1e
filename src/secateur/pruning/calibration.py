"""Turns calibration data, in whatever form it came, into the feeds of one run after another."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from secateur.errors import InputError, OptionError, SecateurWarning
from secateur.frontends.source import TensorInfo
from secateur.ir import F32, Array
from secateur.pruning.labels import as_classes
from secateur.samples import ARRAY_SUFFIXES, find_images, find_preset, read_arrays, read_image

Calibration: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Iterable[Any] | str | os.PathLike[str]
Preprocessing: TypeAlias = str
Labels: TypeAlias = ArrayLike | Mapping[str, int] | str | os.PathLike[str]


class Run(NamedTuple):
    """Its arrays are its own, so a generator may go on to reuse its buffer."""

    feeds: dict[str, Array]
    labels: Array | None
    samples: int  #: without those that only fill up a fixed batch


def calibration_runs(
    calibration: Calibration,
    inputs: Sequence[TensorInfo],
    preprocess: Preprocessing | None,
    labels: Labels | None = None,
) -> Iterator[Run]:
    """A run holds one sample, or as many as the model's batch is fixed to."""
    batch_names = {info.shape[0] for info in inputs if info.shape and isinstance(info.shape[0], str)}
    for batch in _batches(calibration, inputs, preprocess):
        arrays = _by_name(batch, inputs)
        parts = {info.name: _split(_converted(arrays[info.name], info), info, batch_names) for info in inputs}
        counts = {len(part) for part in parts.values()}
        if len(counts - {1}) > 1:
            found = ", ".join(f"{len(part)} of {name!r}" for name, part in parts.items())
            raise InputError(f"the calibration has different numbers of samples: {found}")
        total = max(counts - {1}, default=1)
        given = batch[len(inputs)] if isinstance(batch, tuple | list) and len(batch) > len(inputs) else labels
        classes = as_classes(given)
        for run in range(total):
            own = None if classes is None or classes.shape[:1] != (total,) else classes[run : run + 1]
            yield Run({name: part[run % len(part)].copy() for name, part in parts.items()}, own, 1)


def _batches(calibration: Calibration, inputs: Sequence[TensorInfo], preprocess: str | None) -> Iterable[object]:
    if isinstance(calibration, str | os.PathLike):
        path = Path(calibration)
        if path.is_dir():
            return _images(path, inputs, preprocess)
        if path.suffix.lower() not in ARRAY_SUFFIXES:
            problem = "is neither a folder of images nor a .npy or .npz file" if path.exists() else "does not exist"
            raise InputError(f"the calibration {path} {problem}")
        calibration = read_arrays(path)
    if preprocess is not None:
        raise OptionError("preprocess is for a folder of images; arrays go to the model as they are")
    if isinstance(calibration, Mapping) or hasattr(calibration, "__array__"):
        return [calibration]
    if not isinstance(calibration, Iterable):
        raise OptionError(f"calibration is an array, a mapping, an iterable or a path, not {calibration!r}")
    return calibration


def _images(folder: Path, inputs: Sequence[TensorInfo], preprocess: str | None) -> Iterator[Array]:
    preset = find_preset(preprocess)
    if len(inputs) != 1:
        raise InputError(f"a folder of images feeds one input, and the model has {len(inputs)}: give arrays by name")
    (info,), batch = inputs, []
    for path in find_images(folder):
        try:
            picture = read_image(path)
        except InputError as error:
            warnings.warn(f"skipped a calibration image: {error}", SecateurWarning, stacklevel=2)
            continue
        batch.append(preset.prepare(picture, info))
        if len(batch) == _batch_size(info, 0):
            yield np.concatenate(batch)
            batch = []
    if batch:
        yield np.concatenate(batch)


def _by_name(batch: object, inputs: Sequence[TensorInfo]) -> Mapping[str, object]:
    """A tuple or list is positional. What follows the inputs in it, such as labels, is not needed."""
    names = [info.name for info in inputs]
    if not isinstance(batch, Mapping):
        batch = dict(zip(names, batch if isinstance(batch, tuple | list) else [batch]))
    if missing := [name for name in names if name not in batch]:
        raise InputError(f"the calibration has {list(batch)} but lacks {missing}: give the arrays by input name")
    return batch


def _converted(value: object, info: TensorInfo) -> Array:
    """Precision may change, but integers are not taken for reals: they are likely to be unscaled pixels."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the calibration for {info.name!r} is not an array: {error}") from error
    dtype = info.dtype or F32
    if array.dtype.kind != dtype.kind and not {array.dtype.kind, dtype.kind} <= set("iu"):
        raise InputError(f"input {info.name!r} takes {dtype}, but its calibration is {array.dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=False)
    if not (np.isfinite(converted).all() if dtype.kind == "f" else np.array_equal(converted, array)):
        raise InputError(f"the calibration for {info.name!r} has values that are not finite {dtype} numbers")
    return converted


def _batch_size(info: TensorInfo, axis: int) -> int:
    size = info.shape[axis] if info.shape else None
    return size if isinstance(size, int) and size > 0 else 1


def _split(array: Array, info: TensorInfo, batch_names: set[str]) -> list[Array]:
    """This input's value in each run. The last run of a fixed batch is filled up from the first samples."""
    shape = (None,) * array.ndim if info.shape is None else info.shape
    if array.ndim == len(shape) + 1:
        return [array[run, ...] for run in range(len(array))]
    if array.ndim == len(shape) - 1:
        array = array[None]
    if array.ndim != len(shape):
        raise InputError(f"input {info.name!r} has the shape {list(shape)}, but its calibration {list(array.shape)}")
    if not shape:
        return [array]

    # A recurrent state is often [layers, batch, width].
    axis = next((axis for axis, size in enumerate(shape) if size in batch_names), 0)
    size, count = _batch_size(info, axis), array.shape[axis]
    return [
        array[(*(slice(None),) * axis, slice(first, first + size))]
        if first + size <= count
        else array.take(range(first, first + size), axis, mode="wrap")
        for first in range(0, count, size)
    ]
