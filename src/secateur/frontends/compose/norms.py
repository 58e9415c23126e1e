"""Means, softmax and the normalisations. Channels are axis 1."""

from collections.abc import Sequence
from math import inf, prod

from secateur.errors import GraphError
from secateur.ir import Node
from secateur.ops import ReduceWindow
from secateur.ops.build import axis_of, cast, elementwise, reduce, reshape


def along(values: Node, axis: int, x: Node) -> Node:
    """Shapes `values`, of which there is one or one per index of x's axis, to broadcast against x."""
    axis = axis_of(x, axis)
    if values.type.size not in (1, x.shape[axis]):
        raise GraphError(f"{values.type} does not have one value for each index of axis {axis} of {x.type}")
    return reshape(values, (values.type.size if n == axis else 1 for n in range(x.rank)))


def per_channel(values: Node, x: Node) -> Node:
    return along(cast(values, x.dtype), 1, x)


def mean(x: Node, axes: Sequence[int]) -> Node:
    """The reduced axes stay, with size 1."""
    count = prod(x.shape[axis] for axis in {axis_of(x, axis) for axis in axes})
    total = reduce("add", x, axes)
    return total if count == 1 else total / count


def moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The mean and the variance. Two passes, since E[x²] - E[x]² cancels where the mean is large."""
    centre = mean(x, axes)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes)


def softmax(x: Node, axes: Sequence[int]) -> Node:
    powers = elementwise("exp", x - reduce("max", x, axes))
    return powers / reduce("add", powers, axes)


def safe_softmax(x: Node, axes: Sequence[int]) -> Node:
    """Gives zeros, not NaN, where all is -inf. The selects come first, so that the gradient has no NaN either."""
    largest = reduce("max", x, axes)
    empty = elementwise("eq", largest, -inf)
    powers = elementwise("exp", x - elementwise("select", empty, 0, largest))
    return powers / elementwise("select", empty, 1, reduce("add", powers, axes))


def log_softmax(x: Node, axes: Sequence[int]) -> Node:
    shifted = x - reduce("max", x, axes)
    return shifted - elementwise("log", reduce("add", elementwise("exp", shifted), axes))


def standardised(x: Node, centre: Node, variance: Node, scale: Node, shift: Node, epsilon: float) -> Node:
    """(x - centre) / sqrt(variance + epsilon) * scale + shift, with one multiply-add for each element of x."""
    factor = scale / elementwise("sqrt", variance + epsilon)
    return x * factor + (shift - centre * factor)


def instance_norm(x: Node, scale: Node, shift: Node, epsilon: float) -> Node:
    return standardised(x, *moments(x, range(2, x.rank)), per_channel(scale, x), per_channel(shift, x), epsilon)


def group_norm(x: Node, groups: int, scale: Node, shift: Node, epsilon: float) -> Node:
    """`scale` and `shift` have a value for each channel, or for each group."""
    batch, channels, *sizes = x.shape
    if groups < 1 or channels % groups:
        raise GraphError(f"{channels} channels do not divide into {groups} groups")
    grouped = reshape(x, (batch, groups, channels // groups, *sizes))
    scale, shift = (reshape(v, (1, groups, v.type.size // groups, *(1 for _ in sizes))) for v in (scale, shift))
    return reshape(standardised(grouped, *moments(grouped, range(2, grouped.rank)), scale, shift, epsilon), x.shape)


def local_response_norm(x: Node, size: int, alpha: float, beta: float, bias: float) -> Node:
    ones = (1,) * x.rank
    pads = ((0, 0), ((size - 1) // 2, size // 2), *((0, 0) for _ in x.shape[2:]))
    energy = ReduceWindow("add", (1, size, *ones[2:]), ones, pads, ones)(x * x) * (alpha / size) + bias
    if beta == 0.75:  # nearly every network's choice, and two roots are far cheaper than a power
        root = elementwise("sqrt", energy)
        return x / (root * elementwise("sqrt", root))
    return x / elementwise("pow", energy, beta)
