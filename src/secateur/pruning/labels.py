"""The classes that calibration samples may come with."""

from math import prod

import numpy as np

from secateur.ir import I64, Array, TensorType

UNKNOWN = -1


def as_classes(value: object) -> Array | None:
    """None unless these are integers. Any negative one, such as PyTorch's -100, says that the class is not known."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return np.asarray(np.maximum(array.astype(I64), UNKNOWN)) if array.dtype.kind in "iu" else None


def misfit(labels: Array, output: TensorType) -> str | None:
    """Why one run's labels cannot be the classes of this output, which holds either scores or the winners."""
    shape, given = [n for n in output.shape if n != 1], [n for n in labels.shape if n != 1]
    if output.dtype.kind != "f":
        choices = [np.inf] if prod(shape) == labels.size else []
    else:
        choices = [n for axis, n in enumerate(shape) if shape[:axis] + shape[axis + 1 :] == given]
    if not choices:
        return f"one run has labels of shape {list(labels.shape)}, which are not classes of the first output, {output}"
    if (highest := labels.max(initial=UNKNOWN)) >= max(choices):
        return f"a label is {highest}, but the first output's classes are 0 to {max(choices) - 1}; use -1 for none"
    return None
