"""The reorderings of channels that change a graph's weights and none of its results.

Take positions as vertices and ties as edges, so that the classes are the connected parts. Two classes
can trade places if matching their positions, in order, keeps every edge and crosses no boundary between
axes, sheets or groups. Classes that can are a cell, and each cell can be put in any order.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from secateur.channels.coupling import couple
from secateur.channels.ports import Axis, axis_map
from secateur.ir import Array, Graph, Node, Shape, with_inputs
from secateur.ops import Input, Reshape, Weight, build, reshaped_runs

PINNED = -1


class Fence(NamedTuple):
    """Positions on an axis must stay within their aligned run of `width`, for the sake of the node named `by`."""

    tensor: Node
    axis: int
    width: int
    by: str


class Move(NamedTuple):
    """A new order along one axis. The array is cut along `across` into a slab for each row of `picks`."""

    axis: int
    across: int
    picks: Array  #: [slabs, positions]: the position whose contents each one gets

    def apply(self, value: Array) -> Array:
        if len(self.picks) == 1:
            return np.asarray(value.take(self.picks[0], self.axis))
        slabs = np.split(value, len(self.picks), self.across)
        return np.concatenate([slab.take(row, self.axis) for slab, row in zip(slabs, self.picks)], self.across)


def sources(classes: Array, order: Array) -> Array:
    """For each position with these classes, the one whose contents it gets when class c gets those of order[c]."""
    result = np.empty(len(classes), np.intp)
    result[np.argsort(order[classes], kind="stable")] = np.argsort(classes, kind="stable")
    return result


def name_of(node: Node) -> str:
    """What the source calls a node."""
    return node.op.name if isinstance(node.op, Input | Weight) else next(iter(node.origin), "a constant")


class Symmetry:
    """The cells of graphs that read the same named weights, such as traces of one program.

    Inputs and outputs keep their order. So do the tensors in `held`, each for the node that it names,
    and the weights in `frozen`. Those in `uniform` hold one value throughout, so they couple nothing.
    An order is an array that permutes the classes within their cells.
    """

    def __init__(
        self,
        graphs: Sequence[Graph],
        held: Mapping[Node, str],
        frozen: Iterable[str],
        fences: Sequence[Fence] = (),
        uniform: Container[str] = (),
    ) -> None:
        inputs, outputs = [x for g in graphs for x in g.inputs], [y for g in graphs for y in g.outputs]
        self.nodes, self._weights = _prepared(Graph(tuple(inputs), (*outputs, *held)), uniform)
        kept = [self.nodes[y] for y in (*outputs, *held)]
        kept += [self._weights[name] for name in sorted(self._weights.keys() & set(frozen))]
        self._graph = Graph(tuple(inputs), tuple(kept))
        self._coupling = couple(self._graph, reordering=True)

        names = {self.nodes[node]: name for node, name in held.items()}
        self._holds = [(names.get(node) or name_of(node), classes) for node, classes in self._coupling.pins]
        self._holds += [(fence.by, self.classes(fence.tensor, fence.axis)) for fence in fences]
        runs = [(Axis.of(self.nodes[tensor], axis), width) for tensor, axis, width, _ in fences]
        #: By class: a number that those of one cell share, or PINNED for one that can trade with no other.
        self.cells = self._cells([*self._boundaries(), *runs])
        alone = (self.cells == PINNED) & ~self._coupling.pinned
        self._holds += [(name_of(node), classes[alone[classes]]) for node, classes in self._divisions()]

    def classes(self, tensor: Node, axis: int) -> Array:
        """The class of each position, in the first sheet."""
        return self._classes(self.nodes[tensor], axis)[: tensor.shape[axis]]

    def holders(self, tensor: Node, axis: int) -> list[str]:
        """The names of the nodes that pin or fence any position of this axis."""
        present = np.zeros(len(self.cells), bool)
        present[self.classes(tensor, axis)] = True
        return sorted({name for name, classes in self._holds if present[classes].any()})

    def weight_moves(self, order: Array) -> dict[str, list[Move]]:
        """For the weights that change."""
        return {name: moves for name, node in self._weights.items() if (moves := self.moves(node, order))}

    def reordered_weights(self, weights: Mapping[str, Array], order: Array) -> dict[str, Array]:
        """Those that change."""
        return {name: self.reordered(self._weights[name], weights[name], order) for name in self.weight_moves(order)}

    def moves(self, node: Node, order: Array) -> list[Move]:
        """What the order does to one of the values of `nodes`, an axis at a time."""
        moves = []
        for axis, size in enumerate(node.shape):
            if (order[classes := self._classes(node, axis)] != classes).any():
                sheets = self._coupling.sheets.get(Axis.of(node, axis))
                picks = sources(classes, order).reshape(-1, size) % size
                moves.append(Move(axis, sheets.across if sheets else axis, picks))
        return moves

    def reordered(self, node: Node, value: Array, order: Array) -> Array:
        """What one of the values of `nodes` holds under the order, if it held `value` before."""
        for move in self.moves(node, order):
            value = move.apply(value)
        return value

    def _classes(self, node: Node, axis: int) -> Array:
        return self._coupling.labels[self._coupling.spans[Axis.of(node, axis)]]

    def _boundaries(self) -> Iterator[tuple[Axis, int]]:
        """Axes, each with the width of the runs that its positions must stay in."""
        yield from ((axis, axis.size) for axis in self._coupling.spans)
        for axis, (across, blocks) in self._coupling.sheets.items():
            yield Axis.of(axis.node, across), axis.node.shape[across] // blocks
        for node in self._graph.nodes:
            for data, _, _, result, groups in axis_map(node).contractions:
                axes = Axis.shared(node, data), Axis.shared(node, result)
                yield from ((axis, axis.size // groups) for axis in axes)

    def _divisions(self) -> Iterator[tuple[Node, Array]]:
        """The nodes that cut an axis into groups or segments, and so may leave a class of it with no peer."""
        for node in self._graph.nodes:
            axes = axis_map(node)
            cut = [port for c in axes.contractions if c.groups > 1 for port in (c.data, c.result)]
            for tie in axes.ties:
                ends = (tie.coarse, tie.coarse_span), (tie.fine, tie.fine_span)
                cut += [port for port, span in ends if 0 < len(span) < Axis(node, port).size]
            yield from ((node, self._coupling.classes(node, port)) for port in cut)

    def _cells(self, runs: Iterable[tuple[Axis, int]]) -> Array:
        coupling = self._coupling
        labels, count = coupling.labels, len(coupling.labels)
        starts = np.zeros(count, bool)
        for first, last, width in {(coupling.spans[x].start, coupling.spans[x].stop, width) for x, width in runs}:
            starts[first : last : width or 1] = True

        free = np.flatnonzero(~coupling.pinned[labels])
        free = free[np.argsort(labels[free], kind="stable")]
        rank = np.zeros(count, np.intp)  # of a position within its class
        rank[free] = np.arange(len(free)) - np.searchsorted(labels[free], labels[free])

        # A class is described by rows: one for each position, with its run, and one for each edge, with its tie.
        rows = [np.stack([labels[free], np.full(len(free), -1), rank[free], np.cumsum(starts)[free]], axis=1)]
        for number, edges in enumerate(coupling.edges):
            coarse, fine = edges[:, ~coupling.pinned[labels[edges[0]]]]
            rows.append(np.stack([labels[coarse], np.full(len(coarse), number), rank[coarse], rank[fine]], axis=1))
        table = np.concatenate(rows)
        table = table[np.lexsort(table.T[::-1])]
        classes, firsts = np.unique(table[:, 0], return_index=True)

        known: dict[bytes, int] = {}
        stretches = pairwise([*firsts, len(table)])
        found = np.array([known.setdefault(table[a:b, 1:].tobytes(), len(known)) for a, b in stretches], np.intp)
        cells = np.full(count, PINNED)
        cells[classes] = np.where(np.bincount(found)[found] > 1, found, PINNED)
        return cells


def _prepared(graph: Graph, uniform: Container[str]) -> tuple[dict[Node, Node], dict[str, Node]]:
    """What stands for each node once each weight is one node, and no reshape both splits and merges an axis.

    A uniform weight is instead a node for each use, since exporters store equal biases and scales only once.
    """
    new: dict[Node, Node] = {}
    weights: dict[str, Node] = {}

    def prepare(node: Node, inputs: tuple[Node, ...]) -> Node:
        inputs = tuple(copy(x) if isinstance(x.op, Weight) and x.op.name in uniform else x for x in inputs)
        if isinstance(node.op, Reshape) and node.type.size:
            inputs = (build.reshape(inputs[0], _halfway(inputs[0].shape, node.shape)),)
        is_shared = isinstance(node.op, Weight) and node.op.name not in uniform
        new[node] = weights.setdefault(name_of(node), node) if is_shared else with_inputs(node, inputs)
        return new[node]

    graph.rebuilt(prepare)
    return new, weights


def _halfway(old: Shape, new: Shape) -> Shape:
    """[C, H, W] becomes [G, C/G * H * W] by way of [G, C/G, H, W]."""
    shape: list[int] = []
    for before, after in reshaped_runs(old, new):
        sides = [set(accumulate(sizes, mul, initial=1)) for sizes in (old[before], new[after])]
        steps = list(pairwise(sorted(sides[0] | sides[1])))
        tangled = min(map(len, sides)) > 2 and all(b % a == 0 for a, b in steps)
        shape += [b // a for a, b in steps] if tangled else old[before]
    return tuple(shape)
