"""The passes from a traced graph to something that runs."""

from collections.abc import Mapping
from dataclasses import replace

from secateur.channels import drop_dead_channels
from secateur.codegen import host
from secateur.ir import Array, Graph, verify
from secateur.kernels.task import Context
from secateur.plan.options import Options
from secateur.plan.plan import Plan
from secateur.plan.planner import Planner
from secateur.rewrite import simplify
from secateur.runtime.calibration import host_rates
from secateur.runtime.executable import Executable
from secateur.runtime.tuning import Tuner
from secateur.runtime.weights import WeightStore

__all__ = ["Executable", "Options", "compile_graph", "optimise", "plan_graph"]


def optimise(graph: Graph, weights: Mapping[str, Array], options: Options) -> Graph:
    """The passes that are the same for every machine."""
    graph = simplify(graph)
    # After simplifying, since a channel often dies only once its norm is folded into its filter.
    # A caller's blocks and threshold are about the weights as they are, which dropping would shift and thin.
    automatic = options.sparse != "never" and (options.sparse_block, options.sparse_threshold) == (None, None)
    if automatic and (narrower := drop_dead_channels(graph, weights)) is not graph:
        graph = simplify(narrower)
    verify(graph)
    return graph


def plan_graph(graph: Graph, weights: Mapping[str, Array], context: Context, options: Options) -> Plan:
    """What would run on a machine, which need not be this one. No code is made."""
    return Planner(weights, context, options).plan(optimise(graph, weights, options))


def compile_graph(
    graph: Graph, weights: Mapping[str, Array] | WeightStore, options: Options | None = None
) -> Executable:
    """Executables that are given one WeightStore share their packed weights."""
    options, store = options or Options(), weights if isinstance(weights, WeightStore) else WeightStore(weights)
    graph = optimise(graph, store.weights, options)
    planner = Planner(store.weights, Context(host(), host_rates()), options)
    if options.tune is not None:
        tuner, trials = Tuner(host()), replace(planner, options=replace(options, threads=1), depth_first=False)
        tuner.tune(lambda revise: replace(trials, revise=revise).plan(graph), store, options.tune)
        planner = replace(planner, revise=tuner.revise)
    return Executable(planner.plan(graph), store, options.thread_count)
