"""`prune` and `permute`: trace the model, choose layers, give them new weights, and say what was done."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from secateur.errors import OptionError, SecateurWarning
from secateur.ir import Array
from secateur.model import Loadable, Model, with_report
from secateur.pruning.annealing import Budget
from secateur.pruning.calibration import Calibration
from secateur.pruning.layers import Layer, Locked, Product, find_layers
from secateur.pruning.narrowing import settle_channels
from secateur.pruning.patterns import Masker, Tiled, minds_order, parse_tiled
from secateur.pruning.permutation import reorder
from secateur.pruning.refit import Refit
from secateur.pruning.report import LayerPermutation, LayerReport, PermutationReport, Report
from secateur.pruning.selection import Names, Scope, Selection, parse_request, require_integer, select
from secateur.pruning.subject import examine

Progress = Callable[[float, str], object]


def prune(
    model: Loadable,
    *,
    sparsity: float | Mapping[str, float] | None = None,
    speedup: None = None,
    pattern: str | Masker = "unstructured",
    include: Names = None,
    exclude: Names = None,
    permute: bool = True,
    calibration: Calibration | None = None,
    preprocess: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Model:
    """A new model with zeros in its weights. Its `report` says what happened to each layer.

    Args:
        sparsity: The fraction of zeros in each layer, or a mapping from the names of just those
            layers (or of their weights) that are to be pruned. N:M patterns need none.
        speedup: Reserved. It must be None.
        pattern: "unstructured", N:M such as "2:4", "2:4-transposable", blocks of output by input channels such
            as "block4x1", "channel", or a function from scores [groups, filters, depth, taps] to a mask of what stays.
        include: Names or globs of the only layers (or weights) to prune. An exact name overrides the defaults.
        exclude: Names or globs of layers to leave dense.
        permute: Whether to reorder channels first, for the patterns that gain by it: N:M and blocks.
        calibration: Unlabelled samples, on which the remaining weights are refitted: an array, a mapping
            of arrays by input name, an iterable of batches, a .npy or .npz file, or a folder of images.
            Without it the smallest weights are dropped, and accuracy suffers.
        preprocess: How to crop and scale a folder's images: "imagenet".
        shapes: The inputs' shapes in one run, where neither the model nor the calibration fixes them.
        outputs: Cut the model at these tensors. What follows them is not pruned, and `save` keeps it.
        threads: For running the samples through the model. NumPy's BLAS keeps its own setting.
        seed: Seeds the permutation and the sampling of patches.
        progress: Called with the fraction of the work that is done, and a description of the next step.
    """
    if speedup is not None:
        raise OptionError("pruning to a speed-up is not supported yet: give a sparsity, or an N:M pattern")
    require_integer("seed", seed, least=0)
    require_integer("threads", 1 if threads is None else threads, least=1)
    request, progress = parse_request(pattern, sparsity), progress or (lambda *_: None)
    title = pattern if isinstance(pattern, str) else getattr(pattern, "__name__", "custom")

    if calibration is not None:
        progress(0.0, "reading the calibration")
    subject = examine(model, calibration, preprocess, shapes, outputs)
    layers = find_layers(subject.trace, subject.model.weights)
    selection = select(layers, request, Scope.of(layers, include, exclude), subject.model.weights)
    selection = settle_channels(subject, selection, threads)

    permutation = None
    tiled: dict[Product, Tiled] = {x: p for x, p in selection.patterns.items() if minds_order(p)}
    if permute and tiled:
        progress(0.0, "permuting channels")
        moved, outcomes = reorder(subject, layers, tiled, Budget(), threads, seed)
        subject, permutation = subject.with_weights(moved), PermutationReport(title, tuple(outcomes.values()))
        layers = find_layers(subject.trace, subject.model.weights)  # their chains hold scales, which have moved
        selection = selection.transferred(layers)

    dense = subject.model
    changes: dict[str, Array] = {}
    errors: dict[Layer | Locked, float] = {}
    if not selection.patterns:
        reasons = "; ".join(dict.fromkeys(selection.reasons.values())) or "the model has no layers with weights"
        warnings.warn(f"no layer was pruned ({reasons})", SecateurWarning, stacklevel=2)
    elif subject.samples is None:
        message = "without calibration data the smallest weights are dropped with no refit, so accuracy will suffer"
        warnings.warn(message, SecateurWarning, stacklevel=2)
        for layer, wanted in selection.patterns.items():
            changes |= layer.masked(dense.weights, wanted.keep(np.abs(layer.read(dense.weights))))
    else:
        refit = Refit(subject.trace.graph, dense.weights, [*selection.patterns], subject.samples.inputs, threads, seed)
        efforts = [refit.effort(layer) for layer in refit.order]
        for number, layer in enumerate(refit.order):
            progress(sum(efforts[:number]) / sum(efforts), f"refitting {layer.name}")
            errors[layer] = refit.prune(layer, selection.patterns[layer])
        changes = refit.changes

    pruned = dense.with_weights(changes)
    progress(1.0, "done")
    report = _report(title, layers, selection, errors, pruned.weights)
    return with_report(pruned, replace(report, permutation=permutation))


def permute(
    model: Loadable,
    *,
    pattern: str = "2:4",
    sparsity: float | None = None,
    include: Names = None,
    exclude: Names = None,
    calibration: Calibration | None = None,
    preprocess: str | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Model:
    """A new model that computes the same, with its channels in an order that loses less to the pattern.

    It makes no zeros. Its `report` says what each layer gained, and which nodes pinned its channels.

    Args:
        pattern: N:M such as "2:4", its transposable forms, or blocks such as "block4x1".
        sparsity: The fraction of blocks that will go. By default, half.
        include: Names or globs of the only layers to search for. Others still move with their channels.
        exclude: Names or globs of layers not to search for.
        calibration: Samples, as for `prune`. With them weights count by saliency, and otherwise by magnitude.
        seconds: A time limit for the search. Without one, the result depends only on `seed` and `steps`.
        steps: How many swaps to try in all. By default, up to 4,096 for each channel.

    The other keywords are those of `prune`.
    """
    wanted, budget = parse_tiled(pattern, sparsity), Budget(seconds, steps)
    require_integer("seed", seed, least=0)
    require_integer("threads", 1 if threads is None else threads, least=1)
    subject = examine(model, calibration, preprocess, shapes, outputs)
    weights = subject.model.weights
    layers = find_layers(subject.trace, weights)
    scope = Scope.of(layers, include, exclude)

    reasons = {x: scope.omission(x) or wanted.obstacle(x.shape) or _futility(x, wanted, weights) for x in layers}
    changes, outcomes = reorder(subject, layers, {x: wanted for x in layers if not reasons[x]}, budget, threads, seed)
    rows = tuple(outcomes.get(x) or LayerPermutation(x.name, None, None, 0, (), reasons[x]) for x in layers)
    return with_report(subject.model.with_weights(changes), PermutationReport(pattern, rows))


def _futility(layer: Product, pattern: Tiled, weights: Mapping[str, Array]) -> str | None:
    if layer.is_stacked:
        return "its weight differs along the batch"
    if not np.isfinite(weight := layer.read(weights)).all():
        return "its weight is not finite"
    return "it already has the zeros" if pattern.conforms(weight) else None


def _report(
    pattern: str,
    layers: Sequence[Layer | Locked],
    selection: Selection,
    errors: Mapping[Layer | Locked, float],
    weights: Mapping[str, Array],
) -> Report:
    rows = []
    for layer in layers:
        zeros = layer.read(weights) == 0
        reason = selection.reasons.get(layer)
        rows.append(LayerReport(layer.name, zeros.size, float(zeros.mean()), errors.get(layer), reason))
    total = sum(row.size for row in rows)
    return Report(pattern, sum(row.sparsity * row.size for row in rows) / (total or 1), tuple(rows))
