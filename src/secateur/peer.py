"""ONNX Runtime, where it is installed, as something to compare with."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from secateur.errors import ModelError
from secateur.frontends.onnx import OnnxSource
from secateur.ir import Array
from secateur.model import Model, replaced_weights, signature, source_of


class RefusedError(ModelError):
    """ONNX Runtime cannot load or run a model."""


def can_try(model: Model) -> bool:
    return isinstance(source_of(model), OnnxSource) and find_spec("onnxruntime") is not None


def runner(
    model: Model,
    feeds: Mapping[str, Array],
    outputs: Sequence[str] | None,
    *,
    level: str = "ORT_ENABLE_ALL",
    threads: int = 0,
    settings: Mapping[str, str] = {},
) -> Callable[[], list[Array]]:
    """A function that runs the model, cut at `outputs`, on these feeds. It and this raise RefusedError."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with _refusals():
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    for setting in settings.items():
        options.add_session_config_entry(*setting)
    source, (inputs, results) = source_of(model), signature(model, outputs)
    assert isinstance(source, OnnxSource)
    names, needed = [info.name for info in results], {info.name: feeds[info.name] for info in inputs}
    with tempfile.TemporaryDirectory(prefix="secateur-") as folder:
        source.save_part(path := Path(folder, "model.onnx"), replaced_weights(model), names)
        with _refusals():
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run() -> list[Array]:
        with _refusals():
            return list(session.run(names, needed))

    return run


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors have no other base in common.
        raise RefusedError(f"ONNX Runtime cannot run the model: {error}") from error
