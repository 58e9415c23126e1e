"""How far a model's outputs are from the dense model's.

Outputs mix units: a detector's coordinates run to hundreds, and its scores lie between 0 and 1. So
each channel of each output is measured in units of its own spread, and every channel counts alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from operator import mul

import numpy as np

from secateur.channels.ports import axis_map
from secateur.errors import InputError
from secateur.ir import Array, Graph, Node
from secateur.ir.axes import RESULT
from secateur.ops import Reshape
from secateur.pruning.report import Fidelity

#: A channel that barely varies on the samples is measured against this share of its output's median spread.
LEAST_SPREAD = 0.25


@dataclass(frozen=True)
class Gauge:
    """For one output. `mean` and `spread` broadcast against it."""

    axis: int | None  #: of its channels
    mean: Array
    spread: Array

    @property
    def channels(self) -> int:
        return self.spread.size


@dataclass(frozen=True)
class Yardstick:
    gauges: Mapping[int, Gauge]  #: by the number of each real, non-empty output

    @staticmethod
    def of(graph: Graph, runs: Iterable[Sequence[Array]]) -> Yardstick:
        """From the dense model's outputs in some runs."""
        axes = _channel_axes(graph)
        real = {n: axes.get(y) for n, y in enumerate(graph.outputs) if y.dtype.kind == "f" and y.type.size}
        means: dict[int, list[Array]] = {n: [] for n in real}
        variances: dict[int, list[Array]] = {n: [] for n in real}
        for outputs in runs:
            for n, axis in real.items():
                if not np.isfinite(y := outputs[n]).all():
                    raise InputError(f"the calibration samples drive the model's output {n} to infinity or NaN")
                others = tuple(a for a in range(y.ndim) if a != axis)
                means[n].append(y.mean(others, np.float64, keepdims=True))
                variances[n].append(y.var(others, np.float64, keepdims=True))
        gauges = {}
        for n, axis in real.items():
            mean, spread = np.mean(means[n], 0), np.sqrt(np.mean(variances[n], 0) + np.var(means[n], 0))
            floor = LEAST_SPREAD * np.median(spread) or spread.max() or np.abs(mean).max() or 1
            gauges[n] = Gauge(axis, np.asarray(mean, np.float32), np.asarray(np.maximum(spread, floor), np.float32))
        return Yardstick(gauges)

    def weight(self, number: int, size: int) -> Array:
        """The squared error is the sum over all outputs of (weight * difference)^2. The output has `size` elements."""
        gauge, channels = self.gauges[number], sum(gauge.channels for gauge in self.gauges.values())
        return np.asarray((gauge.channels / channels / size) ** 0.5 / gauge.spread, np.float32)

    def squared_error(self, dense: Sequence[Array], other: Sequence[Array]) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            misses = (np.subtract(other[n], dense[n], dtype=float) * self.weight(n, dense[n].size) for n in self.gauges)
            return float(sum(np.square(miss).sum() for miss in misses))

    def classes(self, outputs: Sequence[Array]) -> Array | None:
        """The winner at each position of the first output that has a choice: of channels, or of integers."""
        for n, y in enumerate(outputs):
            if (gauge := self.gauges.get(n)) is None and y.size:
                return y
            if gauge and gauge.channels > 1:
                return np.asarray(y.argmax(gauge.axis))
        return None

    def compare(
        self, dense: Iterable[Sequence[Array]], other: Iterable[Sequence[Array]], labels: Iterable[Array] | None = None
    ) -> Fidelity:
        """Takes each model's outputs in the same runs."""
        errors, agreements, known, hits = [], [], 0, np.zeros(2)
        for before, after, label in zip(dense, other, labels or repeat(None)):
            errors.append(self.squared_error(before, after))
            if (wanted := self.classes(before)) is None:
                continue
            agreements.append(np.mean((found := self.classes(after)) == wanted))
            if label is not None and label.size == wanted.size:
                label = label.reshape(wanted.shape)
                known += np.count_nonzero(label >= 0)
                hits += [np.count_nonzero((answer == label) & (label >= 0)) for answer in (wanted, found)]
        top1 = (hits / known).tolist() if known else (None, None)
        agreement = float(np.mean(agreements)) if agreements else None
        return Fidelity(len(errors), agreement, float(np.sqrt(np.mean(errors))), *top1)


def _channel_axes(graph: Graph) -> dict[Node, int]:
    """The axis of each tensor along which the filters of the layers before it lie, as far as that can be followed."""
    axes: dict[Node, int] = {}
    for node in graph.nodes:
        if node.static:
            continue
        facts = axis_map(node)
        found = [summed.result.axis for summed in facts.contractions]
        if isinstance(node.op, Reshape) and (operand := node.inputs[0]) in axes:
            found += _reshaped_axis(operand, axes[operand], node)
        for tie in facts.ties:
            for source, result in (tie.coarse, tie.fine), (tie.fine, tie.coarse):
                if result.tensor == RESULT != source.tensor and axes.get(node.inputs[source.tensor]) == source.axis:
                    found.append(result.axis)
        if found:
            axes[node] = found[0]
    return axes


def _reshaped_axis(operand: Node, axis: int, result: Node) -> list[int]:
    """The one that ends where the channels did. A head that packs several anchors puts their fields there."""
    end = [*accumulate(operand.shape, mul)][axis]
    ending = [a for a, total in enumerate(accumulate(result.shape, mul)) if total == end]
    return [a for a in ending if 1 < result.shape[a] <= operand.shape[axis]]
