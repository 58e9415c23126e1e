"""`secateur demo`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from secateur.cli import options
from secateur.cli.terminal import counted, print_json, print_table, progress_bar, say
from secateur.errors import OptionError, SecateurError, SecateurWarning
from secateur.runtime.timing import cpu_name, latencies

if TYPE_CHECKING:
    from secateur.ir import Array
    from secateur.model import Model

#: How many crops to refit on, so that either network takes about as long.
CROPS = {"resnet18": 256, "resnet50": 128}
SPEED_ONLY_SPARSITY = 0.9
TIMING_SECONDS = 2.0


class Network(StrEnum):
    resnet18 = "resnet18"
    resnet50 = "resnet50"


def demo(
    network: Annotated[Network, Option("--network", help="Which trained network to download.")] = Network.resnet18,
    sparsity: Annotated[float, Option("--sparsity", metavar="0.5", help="The fraction of zeros in each layer.")] = 0.5,
    calibration: Annotated[
        Path | None, Option("--calibration", metavar="FOLDER", help="Your own photographs to refit on.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Save the pruned network.")] = None,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Prune a trained ResNet, and compare its answers and its speed."""
    if not all(map(find_spec, ("huggingface_hub", "safetensors", "skimage"))):
        raise SecateurError('the demo needs an extra: in a clone of secateur, run pip install ".[demo]"')
    from secateur.engine import compile
    from secateur.pruning import prune
    from secateur.samples import PRESETS
    from secateur.zoo.photographs import HELD_OUT, crops, photograph

    if not 0 < sparsity < 1:
        raise OptionError(f"--sparsity is the fraction of zeros, between 0 and 1, not {sparsity}")
    if output:
        options.check_destination(output)
    dense, classes = _fetch(network)
    prepare = partial(PRESETS["imagenet"].prepare, info=dense.inputs[0])

    if classes is None:
        pruned = _by_magnitude(dense, sparsity)
    else:
        say(f"Pruning to {sparsity:.0%} zeros, refitting on {calibration or 'crops of a dozen photographs'}")
        with progress_bar() as progress:
            pruned = prune(
                dense,
                sparsity=sparsity,
                calibration=calibration or map(prepare, crops(CROPS[network], 224)),
                preprocess="imagenet" if calibration else None,
                threads=threads,
                progress=progress,
            )
    if output:
        pruned.save(output)

    say("Compiling and timing")
    models = [(0.0, dense), (sparsity, pruned), (SPEED_ONLY_SPARSITY, _by_magnitude(dense, SPEED_ONLY_SPARSITY))]
    engines, image = [compile(model, threads=threads) for _, model in models], prepare(photograph(HELD_OUT))
    times = latencies([partial(engine, image) for engine in engines], TIMING_SECONDS)
    results: list[dict[str, Any]] = [
        {"sparsity": zeros, "median_ms": 1e3 * median(record), "answers": None}
        for (zeros, _), record in zip(models, times, strict=True)
    ]
    if classes:
        for result, engine in zip(results[:2], engines):
            result["answers"] = _answers(engine.run({dense.inputs[0].name: image})[0][0], classes)

    if json:
        machine = {"threads": engines[0].threads, "cpu": cpu_name()}
        print_json({"network": network.value, "trained": classes is not None, **machine, "results": results})
        return
    weights = "trained" if classes else "seeded random"
    print(f"\n{network} with {weights} weights, on {cpu_name()}, {counted(engines[0].threads, 'thread')}\n")
    _print_results(results)
    if classes and not calibration:
        print("\nThe cat was kept out of calibration. A dozen photographs are thin calibration:")
        print("for a network that you mean to use, give --calibration a folder of several hundred.")


def _fetch(network: str) -> tuple[Model, list[str] | None]:
    """The trained network and the names of its classes or, offline, a seeded one and None."""
    from secateur.model import load
    from secateur.zoo import hub, resnet

    say(f"Fetching {hub.repository(network)}")
    try:
        parameters, classes = resnet.stored(hub.checkpoint(network)), hub.imagenet_classes()
    except hub.UnreachableError as error:
        say(f"Offline: {error}. Timing seeded random weights instead, whose answers mean nothing.")
        return load(resnet.resnet(network, resnet.seeded())), None
    return load(resnet.resnet(network, parameters)), classes


def _by_magnitude(model: Model, sparsity: float) -> Model:
    from secateur.pruning import prune

    with warnings.catch_warnings(action="ignore", category=SecateurWarning):  # The table says "speed only".
        return prune(model, sparsity=sparsity)


def _answers(logits: Array, classes: Sequence[str]) -> list[dict[str, Any]]:
    import numpy as np

    odds = np.exp(logits - logits.max())
    return [{"class": classes[n], "probability": float(odds[n] / odds.sum())} for n in np.argsort(-odds)[:3]]


def _print_results(results: Sequence[dict[str, Any]]) -> None:
    rows = [
        [
            f"{result['sparsity']:.0%}" if result["sparsity"] else "dense",
            f"{result['median_ms']:.1f} ms",
            f"{results[0]['median_ms'] / result['median_ms']:.2f}x",
            ", ".join(f"{answer['class']} {answer['probability']:.0%}" for answer in result["answers"] or ())
            or "(speed only)",
        ]
        for result in results
    ]
    print_table([">zeros", ">latency", ">speed-up", "answers on a photograph of a cat"], rows)
