"""Convolution, pooling, matrix products and attention."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Literal

import numpy as np

from secateur.frontends.compose import products, windows
from secateur.frontends.compose.movement import repeat
from secateur.frontends.compose.norms import per_channel, safe_softmax, softmax
from secateur.frontends.compose.pointwise import select
from secateur.frontends.compose.windows import Window
from secateur.frontends.torch.schema import Ints, Site, operator, require
from secateur.ir import BOOL, Node
from secateur.ops.build import cast, constant, conv, reshape, with_rank


def _window(rank: int, shape: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)) -> Window:
    """One number stands for all axes."""
    shape, stride, padding, dilation = (x * rank if len(x) == 1 else x for x in (shape, stride, padding, dilation))
    return Window(shape, stride or shape, tuple(zip(padding, padding)), dilation)


@operator("convolution", promotes=True)
def convolution(
    x: Node,
    w: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Node:
    rank = w.rank - 2
    window = _window(rank, w.shape[2:], stride, padding, dilation)
    if transposed:
        extra = output_padding * rank if len(output_padding) == 1 else output_padding
        window = replace(window, pads=tuple((lo, hi - more) for (lo, hi), more in zip(window.pads, extra)))
        y = windows.transposed_conv(x, w, window, groups)
    else:
        y = conv(x, w, strides=window.strides, pads=window.pads, dilations=window.dilations, groups=groups)
    return y if bias is None else y + per_channel(bias, y)


def _unbatched(y: Node, like: Node) -> Node:
    return reshape(y, y.shape[y.rank - like.rank :])


def max_pool(
    rank: int, x: Node, shape: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool, *, site: Site
) -> list[Node]:
    images, window = with_rank(x, rank + 2), _window(rank, shape, stride, padding, dilation)
    window = window.rounded_up(images.shape[2:]) if ceil_mode else window
    results = [windows.pool("max", images, window)]
    if 1 in site.used:
        results.append(windows.max_pool_places(images, results[0], window))
    return [_unbatched(y, x) for y in results]


def average_pool(
    rank: int,
    x: Node,
    shape: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Node:
    images, stated = with_rank(x, rank + 2), _window(rank, shape, stride, padding)
    window = stated.rounded_up(images.shape[2:]) if ceil_mode else stated
    if divisor:
        return _unbatched(windows.pool("add", images, window) / divisor, x)
    return _unbatched(windows.average_pool(images, window, stated.pads if count_include_pad else ((0, 0),) * rank), x)


def adaptive_pool(function: Literal["mean", "max"], rank: int, x: Node, sizes: Ints) -> Node:
    sizes = sizes * rank if len(sizes) == 1 else sizes
    return _unbatched(windows.adaptive_pool(function, with_rank(x, rank + 2), sizes), x)


for _rank in (1, 2, 3):
    operator(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    operator(f"avg_pool{_rank}d")(partial(average_pool, _rank))
    operator(f"adaptive_avg_pool{_rank}d")(partial(adaptive_pool, "mean", _rank))
for _rank in (2, 3):
    operator(f"_adaptive_avg_pool{_rank}d")(partial(adaptive_pool, "mean", _rank))
    operator(f"adaptive_max_pool{_rank}d", results=1)(partial(adaptive_pool, "max", _rank))


@operator("mm", "bmm", "matmul", promotes=True)
def matmul(a: Node, b: Node) -> Node:
    return products.matmul(a, b)


@operator("linear", promotes=True)
def linear(x: Node, w: Node, bias: Node | None) -> Node:
    y = products.matmul(x, products.transposed(w))
    return y if bias is None else y + bias


@operator("addmm", "baddbmm", promotes=True)
def addmm(c: Node, a: Node, b: Node, *, beta: float, alpha: float) -> Node:
    y = products.matmul(a, b) if alpha == 1 else products.matmul(a, b) * alpha
    return y if beta == 0 else y + (c if beta == 1 else c * beta)


@operator("einsum", promotes=True)
def einsum(equation: str, operands: tuple[Node, ...], *, path: Ints | None) -> Node:
    """`path` only advises an order of contraction."""
    return products.einsum(equation, operands)


def _drops(arguments: Mapping[str, Any]) -> str | None:
    return "dropout, as in training mode" if arguments["dropout"] else None


@operator("scaled_dot_product_attention", objection=_drops)
def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    """A query that may attend to nothing gives zeros."""
    if enable_gqa:
        key, value = (repeat(x, x.rank - 3, query.shape[-3] // x.shape[-3]) for x in (key, value))
    require(query.shape[-1] or scale is not None, "the queries are empty")
    scores = products.matmul(query, products.transposed(key)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = select(constant(np.tri(*scores.shape[-2:], dtype=bool)), scores, -inf)
    if mask is None:
        return products.matmul(softmax(scores, [-1]), value)
    scores = select(mask, scores, -inf) if mask.dtype == BOOL else scores + cast(mask, scores.dtype)
    return products.matmul(safe_softmax(scores, [-1]), value)
