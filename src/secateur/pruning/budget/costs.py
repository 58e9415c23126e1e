"""What layers will take once they are pruned, by the compiler's own cost model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from secateur.compiler import Options, plan_graph
from secateur.ir import Array, Graph, Node, ancestry
from secateur.kernels.sliding import Filter
from secateur.kernels.task import Proposal, Task
from secateur.kernels.zeros import Scattered
from secateur.ops import Weight
from secateur.plan.choice import Choice, Chooser
from secateur.plan.offers import offers_for
from secateur.plan.planner import Planner
from secateur.plan.schedule import schedule
from secateur.plan.storage import Storage
from secateur.pruning.layers import Product
from secateur.rewrite import simplify
from secateur.runtime.profile import Profile

TYPICAL = Scattered(1, 0.15)  # a layer's neighbours, in a network that is pruned for speed


class Costs:
    """Seconds, for zeros that are described and not yet made. A layer's own zeros of today are ignored.

    Sparse kernels want another layout than dense ones, so what a layer saves depends on its neighbours.
    `layer` takes the mean of its saving in the dense network and in a pruned one. A lone sparse layer
    then pays for turning, a run of them shares that, and savings add up to about what `model` finds.
    """

    def __init__(self, graph: Graph, weights: Mapping[str, Array], layers: Sequence[Product], profile: Profile) -> None:
        self._profile = profile
        graph = simplify(graph)
        storage = Storage(graph)
        tasks = [task for run in schedule(graph, storage) if isinstance(run, list) for task in run]
        self._tasks, self._chooser = tasks_of(layers, tasks), Chooser(tasks, storage)
        self._offered: dict[tuple[Task, Scattered | None], list[Proposal]] = {}
        self._order = tasks
        self._dense = self._choose({})
        self._settings = [self._setting(self._dense), self._setting(self._choose(dict.fromkeys(layers, TYPICAL)))]
        cycles = sum(Planner(weights, profile.context, Options(1, "never")).plan(graph).step_cycles)
        self._loops = cycles - sum(self._dense.cycles.values())
        self.total = profile.seconds(cycles)  #: the whole dense model, with all that is no layer

    def dense(self, layer: Product) -> float:
        return self._profile.seconds(sum(self._dense.cycles[task] for task in self._tasks[layer]))

    def layer(self, layer: Product, height: int, density: float) -> float:
        """With this fraction of its `height` by 1 blocks left. It is exactly `dense` where zeros gain nothing."""
        zeros = Scattered(height, density)
        return self._profile.seconds(sum(self._cycles(task, zeros) for task in self._tasks[layer]))

    def model(self, pruned: Mapping[Product, tuple[int, float]]) -> float:
        """The whole model, with a height and a density for these layers, and its layouts chosen afresh."""
        choice = self._choose({layer: Scattered(*blocks) for layer, blocks in pruned.items()})
        return self._profile.seconds(self._loops + sum(choice.cycles.values()))

    def _proposals(self, task: Task, zeros: Scattered | None) -> list[Proposal]:
        if (task, zeros) not in self._offered:
            self._offered[task, zeros] = offers_for(task, zeros, self._profile.context, Options()).proposals
        return self._offered[task, zeros]

    def _choose(self, pruned: Mapping[Product, Scattered]) -> Choice:
        zeros = {task: zeros for layer, zeros in pruned.items() for task in self._tasks[layer]}
        return self._chooser.choose([self._proposals(task, zeros.get(task)) for task in self._order])

    def _setting(self, choice: Choice) -> dict[Task, dict[Node, Array]]:
        """For each task and each of its buffers, what each layout of that costs the other tasks."""
        own = {task: self._chooser.penalties(task, proposal) for task, proposal in choice.proposals.items()}
        sums: dict[Node, Array] = {}
        for rows in own.values():
            sums |= {root: sums.get(root, 0) + row for root, row in rows.items()}
        return {task: {root: sums[root] - row for root, row in rows.items()} for task, rows in own.items()}

    def _cycles(self, task: Task, zeros: Scattered) -> float:
        def placed(proposal: Proposal) -> float:
            rows = self._chooser.penalties(task, proposal).items()
            turning = sum((others[task][root] + row).min() for others in self._settings for root, row in rows)
            return proposal.cycles + float(turning) / len(self._settings)

        proposals = self._proposals(task, zeros)
        best, best_dense = min(map(placed, proposals)), min(placed(p) for p in proposals if not p.sparse)
        return self._dense.cycles[task] - (best_dense - best)


def estimate(graph: Graph, weights: Mapping[str, Array], profile: Profile, sparse: str = "auto") -> float:
    """The seconds of a whole model with the zeros that it has, as it would be planned."""
    plan = plan_graph(graph, weights, profile.context, Options(profile.threads, sparse))
    return profile.seconds(sum(plan.step_cycles))


def tasks_of(layers: Sequence[Product], tasks: Iterable[Task]) -> dict[Product, list[Task]]:
    """The tasks that do each layer's multiplying: several if it is transposed, and none if it was simplified away.

    A weight's name survives every rewrite. Nodes' names, which may be empty or alike, only settle
    which of the layers that share a weight a task belongs to.
    """
    by_weight: dict[str | None, list[Product]] = defaultdict(list)
    for layer in layers:
        by_weight[layer.stored.name if layer.stored else None].append(layer)
    found: dict[Product, list[Task]] = {layer: [] for layer in layers}
    for task in dict.fromkeys(tasks):
        if isinstance(task.work, Filter):
            statics = [task.weights] if task.weights else [x for source in task.inputs for x in source.operands]
            leaves = ancestry(node for node in statics if node.static)
            users = [layer for x in leaves if isinstance(x.op, Weight) for layer in by_weight[x.op.name]]
            named = [layer for layer in users or by_weight[None] if layer.name in task.origin]
            if candidates := named or users:
                found[min(candidates, key=lambda layer: len(found[layer]))].append(task)
    return found
