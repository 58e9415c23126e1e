"""From a stretch of Dynamo's calls, by way of functional ATen, to a Graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from secateur.errors import ModelError
from secateur.frontends.torch import TorchSource, decompositions, unsupported
from secateur.ir import Graph
from secateur.torch.backend.layout import Layout
from secateur.torch.backend.survey import name_of


class Refusal(Exception):
    """These calls must run in PyTorch. Each has its reason, or None if the user would not care."""

    def __init__(self, reasons: Mapping[fx.Node, str | None]) -> None:
        self.reasons = reasons


class Lowered(NamedTuple):
    graph: Graph  #: gives the outputs, and then the new values of the inputs that are written to
    written: list[int]  #: the positions of those inputs


def lower(
    module: fx.GraphModule,
    members: Sequence[fx.Node],
    constants: Mapping[fx.Node, object],
    inputs: Mapping[fx.Node, Layout],
    outputs: Sequence[fx.Node],
) -> Lowered:
    """Raises a Refusal of one or more members."""
    written: list[int] = []
    sources: dict[fx.Node, fx.Node] = {}

    def stretch(*tensors: Tensor) -> list[Any]:
        interpreter = fx.Interpreter(module, garbage_collect_values=False)
        interpreter.env = {**constants, **dict(zip(inputs, tensors))}
        made = get_proxy_mode().tracer.graph.nodes  # type: ignore[union-attr]
        for member in members:
            try:
                interpreter.env[member] = interpreter.run_node(member)
            except Exception as error:  # It runs as it is, then. If it is at fault, the user sees PyTorch's own error.
                raise Refusal({member: f"{name_of(member)}, which PyTorch cannot trace ({error!r:.80})"}) from error
            for node in reversed(made):
                if node in sources:
                    break
                sources[node] = member
        written.extend(position for position, x in enumerate(tensors) if has_data_mutation(x))
        return [*(interpreter.env[node] for node in outputs), *(tensors[position] for position in written)]

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True),
        enable_python_dispatcher(),
    ):
        fakes = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="cpu") for x in inputs.values()]
        aten = make_fx(dispatch_functionalize(stretch, FunctionalTensorMode()), _decompositions())(*fakes)
    aten.graph.eliminate_dead_code()
    # What no member made brings a tensor up to date after a write through a view.
    lacks = {sources.get(node, members[-1]): why for node in reversed(aten.graph.nodes) if (why := unsupported(node))}
    if lacks:
        raise Refusal({x: why if name_of(x) in why else f"{name_of(x)} ({why})" for x, why in lacks.items()})
    source = TorchSource.of_graph(aten, {})
    shapes = {info.name: layout.shape for info, layout in zip(source.signature()[0], inputs.values(), strict=True)}
    try:
        return Lowered(source.trace({}, shapes, {}).graph, written)
    except ModelError as error:
        blamed = [member for node, member in sources.items() if str(error).startswith(f"node {node.name!r}")]
        raise Refusal(dict.fromkeys(blamed or members, str(error))) from error


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    aten, table = torch.ops.aten, decompositions()
    roots = aten.linalg_vector_norm.default, aten.std.correction, aten.std_mean.correction
    return table | {op: partial(_flat_at_zero, table[op]) for op in roots} | {aten.as_strided.default: _restrided}


def _flat_at_zero(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A norm or a deviation of 0 has the gradient 0 in PyTorch, though its root has an infinite slope there."""
    results = decompose(*args, **kwargs)
    root, *others = results if isinstance(results, tuple) else [results]
    root = torch.where(root == 0, 0, root)
    return (root, *others) if others else root


def _restrided(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Any:
    """Global pooling marks its result as channels-last by changing the strides of axes of size 1."""
    same = tuple(shape) == x.shape and all(n == 1 or a == b for n, a, b in zip(shape, strides, x.stride()))
    return torch.ops.aten.alias(x) if same and offset in (None, x.storage_offset()) else NotImplemented
