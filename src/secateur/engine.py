"""An Engine runs a model, compiling it anew for each shape that it meets.

`Engine` and `compile` are public. The other functions serve pruning and the command line.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from secateur import model as models
from secateur.codegen import llvm
from secateur.compiler import Executable, Options, compile_graph, optimise
from secateur.errors import InputError, OptionError, UnsupportedError
from secateur.frontends.source import TensorInfo, ValueNeededError
from secateur.ir import Array, Graph, Shape, graph_text
from secateur.model import Loadable, Model
from secateur.plan.plan import Plan, Summary
from secateur.runtime.weights import WeightStore

STAGES = ("traced", "simplified", "plan", "llvm", "assembly")
MOST_SPECIALISATIONS = 16


class Specialisation(NamedTuple):
    shapes: dict[str, Shape]
    values: dict[str, Array]  #: of the inputs that decide a shape
    graph: Graph
    executable: Executable


class Specialisations:
    """The most recently used programs for one set of weights. Compiling one never holds up runs of another."""

    def __init__(self, model: Model, store: WeightStore, outputs: Sequence[str] | None, options: Options) -> None:
        self.model, self.store, self.outputs, self.options = model, store, outputs, options
        self.latest: Specialisation | None = None
        self._decisive: tuple[str, ...] = ()
        self._known: OrderedDict[object, Specialisation] = OrderedDict()
        self._looking, self._compiling = threading.Lock(), threading.Lock()

    def get(self, shapes: dict[str, Shape], values: Mapping[str, Array]) -> Specialisation:
        if (found := self._find(shapes, values)) is None:
            with self._compiling:
                found = self._find(shapes, values) or self._compile(shapes, values)
        self.latest = found
        return found

    def _key(self, shapes: dict[str, Shape], values: Mapping[str, Array]) -> object:
        return *shapes.values(), *((name, values[name].tobytes()) for name in self._decisive if name in values)

    def _find(self, shapes: dict[str, Shape], values: Mapping[str, Array]) -> Specialisation | None:
        with self._looking:
            if found := self._known.get(key := self._key(shapes, values)):
                self._known.move_to_end(key)
            return found

    def _compile(self, shapes: dict[str, Shape], values: Mapping[str, Array]) -> Specialisation:
        models.resolve_shapes(models.signature(self.model, self.outputs)[0], shapes)
        trace = models.trace(self.model, shapes, values, self.outputs)
        executable = compile_graph(trace.graph, self.store, self.options)
        new = Specialisation(shapes, {name: values[name].copy() for name in trace.decisive}, trace.graph, executable)
        with self._looking:
            self._decisive = tuple(sorted({*self._decisive, *trace.decisive}))
            self._known[self._key(shapes, values)] = new
            if len(self._known) > MOST_SPECIALISATIONS:
                self._known.popitem(last=False)
        return new


class Engine:
    """A compiled model, as `compile` makes it. Several threads may run one at once."""

    def __init__(self, model: Model, outputs: Sequence[str] | None, options: Options) -> None:
        self._inputs, self._outputs = models.signature(model, outputs)
        self._programs = Specialisations(model, WeightStore(model.weights), outputs, options)
        self._default_shapes: Mapping[str, Sequence[int]] | None = None
        self._replacing = threading.Lock()

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The name, dtype and declared shape of each input."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The name, dtype and declared shape of each output."""
        return self._outputs

    @property
    def threads(self) -> int:
        """How many threads share one run."""
        return self._programs.options.thread_count

    @property
    def kernels(self) -> list[Summary]:
        """What runs for the latest shapes, in order."""
        return list(self._latest().executable.summaries)

    def run(self, feeds: Mapping[str, ArrayLike]) -> list[Array]:
        """The outputs, in order, as new arrays."""
        program, arrays = self._select(feeds)
        return program.executable.run(arrays)

    def __call__(self, *inputs: ArrayLike) -> Array | tuple[Array, ...]:
        """Takes the inputs in order. Gives one array, or a tuple if there are several outputs."""
        if len(inputs) != len(self._inputs):
            raise InputError(
                f"the model takes {len(self._inputs)} input(s), {self._names()}, but was given {len(inputs)}"
            )
        results = self.run({info.name: value for info, value in zip(self._inputs, inputs)})
        return results[0] if len(results) == 1 else tuple(results)

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces named weights. What depends on them is folded and packed again; runs in flight keep the old."""
        with self._replacing:
            old = self._programs
            model = old.model.with_weights(weights)
            new = Specialisations(model, old.store.successor(model.weights, weights), old.outputs, old.options)
            if old.latest:
                new.get(old.latest.shapes, old.latest.values)
            self._programs = new

    def __repr__(self) -> str:
        return f"<Engine ({self._names()}) -> ({', '.join(repr(info.name) for info in self._outputs)})>"

    def _names(self) -> str:
        return ", ".join(repr(info.name) for info in self._inputs)

    def _latest(self) -> Specialisation:
        programs = self._programs
        return programs.latest or programs.get(models.resolve_shapes(self._inputs, self._default_shapes), {})

    def _select(self, feeds: Mapping[str, ArrayLike]) -> tuple[Specialisation, list[Array]]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"run takes a mapping from input names ({self._names()}) to arrays")
        arrays = {info.name: _array(info, feeds[info.name]) for info in self._inputs if info.name in feeds}
        if len(arrays) != len(feeds):
            # Those that only the part beyond `outputs` reads do no harm.
            known = {info.name for info in self._programs.model.inputs}
            if strangers := [name for name in feeds if name not in known]:
                raise InputError(f"the model has no input named {strangers[0]!r}; it takes {self._names() or 'none'}")
        if len(arrays) != len(self._inputs):
            raise InputError(f"the input {next(i.name for i in self._inputs if i.name not in arrays)!r} is missing")
        return self._programs.get({name: array.shape for name, array in arrays.items()}, arrays), list(arrays.values())


def _array(info: TensorInfo, value: ArrayLike) -> Array:
    """Arrays must have the right type already. Python's own numbers have no width, so they take the input's."""
    try:
        array = np.asarray(value)
        if info.dtype is not None and not hasattr(value, "dtype") and array.dtype.kind in "biu" + info.dtype.kind:
            array = np.asarray(value, info.dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"the value for the input {info.name!r} is no array of {info.dtype}: {error}") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype != info.dtype:
        raise InputError(f"the input {info.name!r} takes {info.dtype}, but was given {array.dtype}")
    return array


def compile(
    model: Loadable,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    device: str = "cpu",
    sparse: str = "auto",
    sparse_block: tuple[int, int] | None = None,
    sparse_threshold: float | None = None,
    winograd: bool = True,
    tune: float | None = None,
) -> Engine:
    """Compiles a model for this machine: at once if its shapes are fixed or given, or else on its first run.

    `outputs` cuts the model at named tensors. `sparse` is "auto", "always" or "never". `sparse_block`, a
    (height, width), and `sparse_threshold`, a fraction of all-zero blocks, override the cost model's
    choice. `winograd=False` rules that algorithm out. `tune` is how many seconds may go on timing kernels.
    """
    if device != "cpu":
        raise UnsupportedError(f"the only device is 'cpu', not {device!r}")
    options = Options(threads, sparse, sparse_block, sparse_threshold, winograd, tune)
    outputs = models.output_names(outputs)
    model = models.load(model)
    models.check(model, outputs)
    engine = Engine(model, outputs, options)
    engine._default_shapes = shapes
    fixed = all(i.shape is not None and all(isinstance(size, int) for size in i.shape) for i in engine.inputs)
    if fixed or shapes is not None:
        with suppress(ValueNeededError):  # then only a run can tell
            engine._latest()
    return engine


def profile(engine: Engine, feeds: Mapping[str, ArrayLike], runs: int = 20) -> list[float]:
    """The median seconds of each of the engine's kernels, within whole runs."""
    program, arrays = engine._select(feeds)
    times = [program.executable.time(arrays) for _ in range(runs + 1)]
    return [float(seconds) for seconds in np.median(times[1:], axis=0)]


def plan_of(engine: Engine) -> Plan:
    """For the latest shapes."""
    return engine._latest().executable.plan


def stage_text(engine: Engine, stage: str) -> str:
    """One of STAGES, for the latest shapes."""
    if stage not in STAGES:
        raise OptionError(f"the stages are {', '.join(STAGES)}; there is no {stage!r}")
    _, _, graph, executable = engine._latest()
    programs = engine._programs
    if stage in ("traced", "simplified"):
        return graph_text(graph if stage == "traced" else optimise(graph, programs.store.weights, programs.options))
    if stage == "plan":
        return executable.plan.text()
    parts = []
    for step in {step.kernel: step for step in executable.plan.steps}.values():
        text, target = step.kernel.text(), step.kernel.site.target
        parts += [f"; {step.summary.algorithm} {list(step.summary.nodes)}"]
        parts += [text if stage == "llvm" else llvm.assembly(text, target)]
    return "\n".join(parts)
