"""Prunes layer after layer, fitting each to undo the harm done so far.

Two wavefronts cross the graph together. The pruned one gives a layer the input that it will really
get, and the dense one gives the result that it ought to have. Before a residual sum, the layer is
also asked to make up for the drift of the shortcut.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from math import ceil, prod

import numpy as np

from secateur.compiler import Options
from secateur.errors import InputError
from secateur.ir import Array, Graph, Node
from secateur.pruning.activations import Wavefront
from secateur.pruning.layers import Layer
from secateur.pruning.moments import accumulate, sample_patches
from secateur.pruning.patterns import Pattern
from secateur.pruning.series import Series
from secateur.pruning.solver import fit

#: How many patches a layer is fitted on, if the samples have so many.
PATCHES = 1 << 16

#: A channel that its norm scales to under this share of the strongest is switched off, and mends no drift.
MUTED = 1e-3


class Refit:
    """The state of one sweep. `prune` must be called on the layers in `order`."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        layers: Sequence[Layer],
        inputs: Sequence[Series],
        threads: int | None,
        seed: int,
    ) -> None:
        self.changes: dict[str, Array] = {}
        self._original = weights
        self._current = ChainMap(self.changes, weights)  # type: ignore[arg-type]
        self._runs = len(inputs[0])
        self._rng = np.random.default_rng(seed)

        # By depth, a projection shortcut comes before the longer branch, which can best make up for it.
        depth = _depths(graph, {layer.node for layer in layers})
        self.order = sorted(layers, key=lambda layer: depth[layer.node])
        self._shortcuts = {
            layer: [layer.shortcut] if layer.shortcut and depth[layer.shortcut] < depth[layer.node] else []
            for layer in layers
        }

        options = Options(threads=threads, sparse="never")
        shortcuts = [node for nodes in self._shortcuts.values() for node in nodes]
        results, data = [layer.node for layer in layers], [layer.node.inputs[0] for layer in layers]
        self._dense = Wavefront(Graph(graph.inputs, (*results, *shortcuts)), inputs, options)
        self._pruned = Wavefront(Graph(graph.inputs, (*data, *shortcuts)), inputs, options)

    def effort(self, layer: Layer) -> float:
        """Roughly the arithmetic that a layer's refit takes, as a measure of progress."""
        groups, filters, depth, taps = layer.shape
        inputs, patches = depth * taps, self._runs * layer.node.type.size / (groups * filters)
        running = 4 * patches * (prod(layer.shape) + 100 * groups * filters)
        return running + groups * inputs**2 * (min(patches, PATCHES) + 4 * inputs + 80 * filters)

    def prune(self, layer: Layer, pattern: Pattern) -> float:
        """Adds to `changes`, and returns the layer's relative error on the samples."""
        gains = layer.gains
        patches = sample_patches(layer, self._examples(layer, gains), ceil(PATCHES / self._runs), self._rng)
        with np.errstate(invalid="ignore", over="ignore"):
            moments = accumulate(patches, centred=layer.offset is not None)
        if not (np.isfinite(moments.xx).all() and np.isfinite(moments.yy).all()):
            raise InputError(f"the calibration samples drive layer {layer.name!r} to infinity or NaN")

        result = fit(layer.read(self._original), moments, pattern, gains)
        self.changes |= layer.refitted(self._original, result.matrix, result.shift)
        return result.error

    def _examples(self, layer: Layer, gains: Array) -> Iterator[tuple[Array, Array]]:
        """For each run, what the layer gets and what it should give."""
        shortcuts = self._shortcuts[layer]
        pruned = self._pruned.advance([layer.node.inputs[0], *shortcuts], self._current)
        dense = self._dense.advance([layer.node, *shortcuts], self._original)
        audible = layer.spread(gains > MUTED * gains.max())
        for (data, *drifted), (target, *true) in zip(zip(*pruned), zip(*dense), strict=True):
            yield data, target + audible * layer.tail.pull(true[0] - drifted[0]) if shortcuts else target


def _depths(graph: Graph, counted: set[Node]) -> dict[Node, int]:
    """The most counted nodes on any path to each node, itself included."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = (node in counted) + max((depth[operand] for operand in node.inputs), default=0)
    return depth
