"""Rebuilds Dynamo's graph with one Part for each stretch of calls that can be compiled.

Calls keep their order, so effects keep theirs. A part gives only tensors that own their memory. A view that
is needed later is made again by PyTorch, at no cost, and so has the strides and the aliases that it should.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import fx

from secateur.compiler import Options
from secateur.torch.backend.lowering import Refusal, lower
from secateur.torch.backend.part import Part
from secateur.torch.backend.programs import Stretch
from secateur.torch.backend.survey import Call, Role
from secateur.torch.backend.watch import Watches


def partition(
    module: fx.GraphModule,
    calls: Mapping[fx.Node, Call],
    weights: Collection[fx.Node],
    options: Options,
    watches: Watches | None,
) -> tuple[Callable[..., Any], list[str]]:
    """A function to call in the graph's place, and why some of it runs in PyTorch."""
    cutter = _Cutter(module, calls, weights, options, watches)
    pending = [node for node in reversed(module.graph.nodes) if node not in cutter.constants]
    while pending:
        members = cutter.take_stretch(pending)
        try:
            if members:
                cutter.replace(members)
            else:
                cutter.keep(pending.pop())
        except Refusal as refusal:
            cutter.refused |= refusal.reasons
            pending += reversed(members)
    reasons = (cutter.refused[node] for node in module.graph.nodes if node in cutter.refused)
    return fx.GraphModule(module, cutter.graph).forward, list(dict.fromkeys(filter(None, reasons)))


class _Cutter:
    def __init__(
        self,
        module: fx.GraphModule,
        calls: Mapping[fx.Node, Call],
        weights: Collection[fx.Node],
        options: Options,
        watches: Watches | None,
    ) -> None:
        self._module, self._calls, self._options, self._watches = module, calls, options, watches
        self.constants = {node: call.constant for node, call in calls.items() if call.role is Role.CONSTANT}
        self.refused = {node: call.reason for node, call in calls.items() if call.role is Role.FOREIGN}
        written = {memory for call in calls.values() for memory in call.writes}
        self._state = {memory for node in weights for memory in calls[node].memory}
        self._steady = {node for node in weights if written.isdisjoint(calls[node].memory)}
        self.graph = fx.Graph()
        self._new: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._new[node] = self.graph.create_node(node.op, node.target, name=node.name)
        self._new |= self.constants

    def take_stretch(self, pending: list[fx.Node]) -> list[fx.Node]:
        """Takes from the end of the list for as long as the calls can be compiled together."""
        members: dict[fx.Node, None] = {}
        born: set[int] = set()
        while True:
            if (node := pending[-1]) in self._new:
                pending.pop()
                continue
            if node.op == "output" or node in self.refused:
                return list(members)
            call = self._calls[node]
            if not all(x in members or x in call.reads or x in self.constants for x in node.all_input_nodes):
                return list(members)
            # A tensor from elsewhere may have aliases that we cannot see. A module's own state is written back.
            if (outside := call.writes - born) and (call.writes_tracked or not outside <= self._state):
                return list(members)
            if call.role is Role.WORK:
                born |= call.memory.difference(*(self._calls[x].memory for x in node.all_input_nodes))
            members[pending.pop()] = None

    def keep(self, node: fx.Node) -> None:
        arguments, keywords = fx.map_arg((node.args, node.kwargs), self._new.__getitem__)
        self._new[node] = self.graph.create_node(node.op, node.target, arguments, keywords, node.name)

    def replace(self, members: list[fx.Node]) -> None:
        calls, inside = self._calls, set(members)
        needed = {node for node in members if any(x not in inside and x not in self.constants for x in node.users)}
        outputs, aliases = [], []
        for node in reversed(members):
            if node not in needed:
                continue
            call = calls[node]
            if call.writes and call.returns:
                aliases.append(node)
                needed.add(call.returns)
            elif self._is_view(node):
                aliases.append(node)
                needed.update(node.all_input_nodes)
            elif call.layout and call.memory.isdisjoint(call.writes):
                outputs.append(node)
            else:
                raise Refusal({node: None})
        outputs.reverse()
        if any(calls[node].role is Role.WORK and not self._is_view(node) for node in members):
            self._add_part(members, outputs)
        for node in reversed(aliases):
            if calls[node].writes and (same := calls[node].returns):
                self._new[node] = self._new[same]
            else:
                self.keep(node)

    def _is_view(self, node: fx.Node) -> bool:
        """One of a tuple of views is one too."""
        picks = node.target is operator.getitem and not self._calls[node].reads
        return self._calls[node.all_input_nodes[0] if picks else node].role is Role.VIEW

    def _add_part(self, members: list[fx.Node], outputs: list[fx.Node]) -> None:
        calls, inside = self._calls, set(members)
        inputs = {x: layout for node in members for x, layout in calls[node].reads.items() if x not in inside}
        graph, written = lower(self._module, members, self.constants, inputs, outputs)
        nodes = list(inputs)
        for target in (nodes[position] for position in written):
            if any(x is not target and calls[x].memory == calls[target].memory for x in inputs):
                raise Refusal({node: None for node in members if target in calls[node].reads})
        if not graph.outputs:
            return
        steady = tuple(
            position
            for position, (x, layout) in enumerate(inputs.items())
            if self._watches is not None and x in self._steady and position not in written and layout.packed is layout
        )
        layouts = [layout for node in outputs if (layout := calls[node].layout)]
        layouts += [inputs[nodes[position]] for position in written]
        stretch = Stretch(graph, [x.name for x in inputs], list(inputs.values()), layouts, self._options)
        part = Part(
            stretch,
            steady,
            written,
            [calls[node].tracked for node in outputs],
            Watches() if self._watches is None else self._watches,
        )
        results = self.graph.call_function(part.run, tuple(self._new[x] for x in inputs))
        for position, node in enumerate(outputs):
            self._new[node] = self.graph.call_function(operator.getitem, (results, position))
