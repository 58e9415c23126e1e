"""Normalisations and softmax."""

from collections.abc import Mapping
from math import prod
from typing import Any, Literal

from secateur.frontends.compose import norms
from secateur.frontends.compose.norms import moments, per_channel, standardised
from secateur.frontends.torch.schema import Ints, operator
from secateur.ir import Node
from secateur.ops.build import elementwise, full, reshape


def _affine(x: Node, scale: Node | None, shift: Node | None) -> tuple[Node, Node]:
    return scale or full(x.shape[1:2], 1, x.dtype), shift or full(x.shape[1:2], 0, x.dtype)


def _normed(x: Node, centre: Node, variance: Node, scale: Node | None, shift: Node | None, epsilon: float) -> Node:
    scale, shift = (per_channel(values, x) for values in _affine(x, scale, shift))
    return standardised(x, centre, variance, scale, shift, epsilon)


def _inverse_deviation(variance: Node, epsilon: float) -> Node:
    return 1 / elementwise("sqrt", variance + epsilon)


@operator("_native_batch_norm_legit_no_training", promotes=True)
def batch_norm(
    x: Node, scale: Node | None, shift: Node | None, mean: Node, variance: Node, momentum: float, epsilon: float
) -> list[Node]:
    """`momentum` plays no part in inference, and no statistics are saved."""
    y = _normed(x, per_channel(mean, x), per_channel(variance, x), scale, shift, epsilon)
    return [y, *[full((0,), 0, x.dtype)] * 2]


@operator("_native_batch_norm_legit.no_stats", promotes=True)
def batch_norm_by_batch(
    x: Node, scale: Node | None, shift: Node | None, training: Literal[True], momentum: float, epsilon: float
) -> list[Node]:
    centre, variance = moments(x, [0, *range(2, x.rank)])
    saved = (reshape(values, x.shape[1:2]) for values in (centre, _inverse_deviation(variance, epsilon)))
    return [_normed(x, centre, variance, scale, shift, epsilon), *saved]


@operator("_native_batch_norm_legit_functional", promotes=True)
def batch_norm_with_update(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node,
    variance: Node,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Node]:
    """The last two results are the new running statistics."""
    if not training:
        return [*batch_norm(x, scale, shift, mean, variance, momentum, epsilon), mean, variance]
    centre, spread = moments(x, [0, *range(2, x.rank)])
    y, count = _normed(x, centre, spread, scale, shift, epsilon), x.shape[0] * prod(x.shape[2:])
    centre, spread = reshape(centre, mean.shape), reshape(spread, mean.shape)
    unbiased = spread * (count / max(count - 1, 1))
    running = (old * (1 - momentum) + new * momentum for old, new in ((mean, centre), (variance, unbiased)))
    return [y, centre, _inverse_deviation(spread, epsilon), *running]


def _updates_statistics(arguments: Mapping[str, Any]) -> str | None:
    return "an update of its statistics, as in training mode" if arguments["by_input"] and arguments["mean"] else None


@operator("instance_norm", promotes=True, objection=_updates_statistics)
def instance_norm(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node | None,
    variance: Node | None,
    by_input: bool,
    momentum: float,
    epsilon: float,
    cudnn_enabled: bool,
) -> Node:
    if mean and variance:
        return batch_norm(x, scale, shift, mean, variance, momentum, epsilon)[0]
    return norms.instance_norm(x, *_affine(x, scale, shift), epsilon)


@operator("native_group_norm", promotes=True)
def group_norm(
    x: Node, scale: Node | None, shift: Node | None, batch: int, channels: int, area: int, groups: int, epsilon: float
) -> list[Node]:
    centre, variance = moments(reshape(x, (batch, groups, channels // groups * area)), [2])
    saved = (reshape(values, (batch, groups)) for values in (centre, _inverse_deviation(variance, epsilon)))
    return [norms.group_norm(x, groups, *_affine(x, scale, shift), epsilon), *saved]


@operator("native_layer_norm", promotes=True)
def layer_norm(x: Node, shape: Ints, scale: Node | None, shift: Node | None, epsilon: float) -> list[Node]:
    centre, variance = moments(x, range(x.rank - len(shape), x.rank))
    factor = _inverse_deviation(variance, epsilon)
    y = (x - centre) * factor
    y = y * scale if scale else y
    return [y + shift if shift else y, centre, factor]


@operator("_softmax", promotes=True)
def softmax(x: Node, axis: int, half_to_float: bool) -> Node:
    return norms.softmax(x, [axis] if x.rank else [])


@operator("_safe_softmax", promotes=True)
def safe_softmax(x: Node, axis: int) -> Node:
    return norms.safe_softmax(x, [axis] if x.rank else [])


@operator("_log_softmax", promotes=True)
def log_softmax(x: Node, axis: int, half_to_float: bool) -> Node:
    return norms.log_softmax(x, [axis] if x.rank else [])
