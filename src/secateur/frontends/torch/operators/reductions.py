"""Reductions and sorting."""

from collections.abc import Sequence
from functools import partial
from math import prod

from secateur.frontends.compose import norms
from secateur.frontends.compose.movement import arg_extreme, without_axes
from secateur.frontends.torch.schema import Ints, operator
from secateur.ir import BOOL, Node
from secateur.ops import CumSum, Gather, Sort
from secateur.ops.build import axis_of, cast, reduce, reshape, sliced


def _axes(x: Node, axes: Ints | int | None) -> list[int]:
    """No axes mean all."""
    if axes is None or axes == () or not x.rank:
        return list(range(x.rank))
    return [axis_of(x, axis) for axis in ((axes,) if isinstance(axes, int) else axes)]


def _kept(y: Node, axes: Sequence[int], keep: bool) -> Node:
    return y if keep else without_axes(y, axes)


def combine(function: str, x: Node, axes: Ints | int | None = None, keep: bool = False) -> Node:
    return _kept(reduce(function, x, _axes(x, axes)), _axes(x, axes), keep)


operator("sum", "sum.dim_IntList", promotes=True)(partial(combine, "add"))
operator("prod", "prod.dim_int", promotes=True)(partial(combine, "mul"))
operator("amax", "max", promotes=True)(partial(combine, "max"))
operator("amin", "min", promotes=True)(partial(combine, "min"))


@operator("any", "any.dim", "any.dims")
def any_of(x: Node, axes: Ints | int | None = None, keep: bool = False) -> Node:
    """Here alone, an empty list of axes means none."""
    truths = cast(x, BOOL)
    return truths if axes == () else combine("max", truths, axes, keep)


@operator("mean", "mean.dim", promotes=True)
def mean(x: Node, axes: Ints | None = None, keep: bool = False) -> Node:
    return _kept(norms.mean(x, _axes(x, axes)), _axes(x, axes), keep)


@operator("var.correction", "prims.var.default", promotes=True)
def variance(x: Node, axes: Ints | None, correction: float | None = None, *, keepdim: bool = False) -> Node:
    chosen = _axes(x, axes)
    deviation = x - norms.mean(x, chosen)
    count = prod(x.shape[axis] for axis in chosen) - (1 if correction is None else correction)
    return _kept(reduce("add", deviation * deviation, chosen) / max(count, 0), chosen, keepdim)


@operator("var_mean.correction", promotes=True)
def variance_and_mean(x: Node, axes: Ints | None, *, correction: float | None, keepdim: bool) -> list[Node]:
    return [variance(x, axes, correction, keepdim=keepdim), mean(x, axes, keepdim)]


def place_of(function: str, x: Node, axis: int | None, keep: bool) -> Node:
    if axis is None or not x.rank:
        return reshape(arg_extreme(function, reshape(x, (x.type.size,)), 0), (1,) * x.rank if keep else ())
    return _kept(arg_extreme(function, x, axis_of(x, axis)), _axes(x, axis), keep)


def extreme(function: str, x: Node, axis: int, keep: bool) -> list[Node]:
    return [combine(function, x, axis, keep), place_of(function, x, axis, keep)]


for _name in ("max", "min"):
    operator(f"arg{_name}")(partial(place_of, _name))
    operator(f"{_name}.dim")(partial(extreme, _name))


@operator("cumsum", promotes=True)
def cumulative_sum(x: Node, axis: int) -> Node:
    return CumSum(axis_of(x, axis))(x) if x.rank else x


@operator("sort", "sort.stable")
def sort(x: Node, dim: int, descending: bool, *, stable: bool | None = None) -> list[Node]:
    """It is always stable."""
    order = Sort(axis_of(x, dim), descending)(x)
    return [Gather(axis_of(x, dim))(x, order), order]


@operator("topk")
def top(x: Node, count: int, axis: int, largest: bool, in_order: bool) -> list[Node]:
    """The results are always in order."""
    order = sliced(Sort(axis_of(x, axis), largest)(x), axis, slice(count))
    return [Gather(axis_of(x, axis))(x, order), order]
