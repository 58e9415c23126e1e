"""From a functional ATen graph to a Program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

from secateur.errors import UnsupportedError
from secateur.frontends.torch.operators import OPERATORS
from secateur.frontends.torch.program import Declared, Program, Ref, Step
from secateur.frontends.torch.schema import PLACEMENT, Operator
from secateur.frontends.torch.sizes import Formula
from secateur.frontends.torch.state import DTYPES, array_of
from secateur.ir import Array

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_NUMBER = _SYMBOLIC | int | float
#: They have no result. What they demand of sizes is among the guards too.
_ASSERTIONS = ("aten._assert_", "aten.sym_constrain_range")
#: Core operators that PyTorch can express by others at no loss.
_ALSO_DECOMPOSED = "addmv", "linalg_vector_norm", "native_dropout", "_batch_norm_no_update"


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table that takes an ATen graph to the operators that we import, and no further."""
    table = torch.export.default_decompositions().materialize()
    table = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED]) | table
    return {op: decompose for op, decompose in table.items() if str(op) not in OPERATORS}


def unsupported(node: fx.Node) -> str | None:
    """Why a node of a decomposed graph cannot be imported, beginning with its operator. None if it can."""
    if node.op in ("placeholder", "get_attr", "output") or _is_assertion(node):
        return None
    if node.target is getitem:
        return unsupported(node.all_input_nodes[0])
    name, value = _operator_name(node), node.meta.get("val")
    operator = OPERATORS.get(name)
    if operator is None and not isinstance(value, _NUMBER):
        return name + ", which draws random numbers" * _is_random(node)
    values = tree_leaves([value, *(x.meta.get("val") for x in node.all_input_nodes)])
    if free_unbacked_symbols([x for x in values if isinstance(x, torch.Tensor | _SYMBOLIC)]):
        return f"{name} with a size or a number that depends on the data"
    if operator is None:
        return None
    for x in values:
        if isinstance(x, torch.Tensor) and (x.dtype not in DTYPES or x.layout != torch.strided):
            return f"{name} on {x.layout if x.dtype in DTYPES else x.dtype}"
    arguments, objections = _arguments(node, operator)
    if operator.objection and (objection := operator.objection(arguments)):
        objections.append(objection)
    if operator.results and (last := max(_results(node), default=0)) >= operator.results:
        objections.append(f"its result {last} in use")
    return f"{name} with {' and '.join(objections)}" if objections else None


def read_graph(
    module: fx.GraphModule,
    weights: Mapping[str, str],
    constants: Mapping[str, Array] = {},
    effects: Collection[int] = (),
) -> Program:
    """`weights` and `constants` go by placeholder. The results at the positions in `effects` are no outputs."""
    tensors: dict[str, Declared] = {}
    inputs, steps, known = [], [], dict(constants)
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.op == "get_attr" and isinstance(value := _attribute(module, node.target), torch.Tensor):
            if value.dtype in DTYPES:
                known[node.name] = array_of(node.name, value)
        elif node.op == "placeholder":
            if isinstance(value, torch.Tensor) and node.name not in weights and node.name not in known:
                inputs.append(node.name)
        elif _is_step(node):
            steps.append(step := _step(node))
            steps += (_copy(name, step.results[n]) for n, name in _picks(node) if name != step.results[n])
        if isinstance(value, torch.Tensor):
            tensors[node.name] = Declared(DTYPES.get(value.dtype), tuple(map(_argument, value.shape)))

    results = list(enumerate(tree_leaves(module.graph.output_node().args)))
    returned = [x for position, x in results if position not in effects and x is not None]
    outputs = {}
    for position, x in enumerate(returned):
        name = "output" if len(returned) == 1 else f"output_{position}"
        while name in tensors:
            name += "_"
        if isinstance(x, fx.Node) and x.name in tensors:
            outputs[name] = x.name
        else:
            outputs[name] = name
            steps.append(_number(name, x, tensors))
    changed = tuple(x.name for position, x in results if position in effects)
    return Program(tensors, tuple(steps), tuple(inputs), weights, known, outputs, changed, (), _layers(module.graph))


def formula(expression: Any) -> Formula:
    return Formula(PythonPrinter().doprint(expression))


def _operator_name(node: fx.Node) -> str:
    target = node.target
    return str(target) if isinstance(target, OpOverload | str) else getattr(target, "__name__", str(target))


def _is_assertion(node: fx.Node) -> bool:
    return _operator_name(node).startswith(_ASSERTIONS)


def _is_step(node: fx.Node) -> bool:
    """Arithmetic on sizes is none, because PyTorch states its result as a formula."""
    if node.op != "call_function" or node.target is getitem or _is_assertion(node):
        return False
    return not isinstance(node.meta.get("val"), _NUMBER) or bool(unsupported(node))


def _is_random(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def _attribute(module: object, path: str) -> object:
    for name in path.split("."):
        module = getattr(module, name)
    return module


def _arguments(node: fx.Node, operator: Operator) -> tuple[dict[str, object], list[str]]:
    """The value of each parameter, and the arguments that none takes."""
    assert isinstance(node.target, OpOverload)
    arguments, refused, parameters = {}, [], iter(operator.positional)
    for position, formal in enumerate(node.target._schema.arguments):
        if formal.name in PLACEMENT:
            continue
        default = _argument(formal.default_value)
        value = _argument(node.args[position] if position < len(node.args) else node.kwargs.get(formal.name, default))
        name = formal.name if formal.kwarg_only else next(parameters, "")
        if isinstance(value, int) and isinstance(formal.type, torch.ListType):
            value = (value,)
        if name in operator.parameters and operator.admits(name, value):
            arguments[name] = value
        elif name in operator.parameters or value != default:
            refused.append(formal.name if isinstance(value, Ref) else f"{formal.name}={value!r}")
        if isinstance(value, complex):
            refused.append("a complex number")
    return arguments, refused


def _argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return _argument(value.meta["val"]) if isinstance(value.meta.get("val"), _NUMBER) else Ref(value.name)
    if isinstance(value, list | tuple):
        return tuple(map(_argument, value))
    if isinstance(value, _SYMBOLIC):
        size = formula(value.node.expr)
        return size if value.node.expr.free_symbols else size.at({})
    return value


def _picks(node: fx.Node) -> list[tuple[int, str]]:
    """The tensors that stand for a node's results. A graph may pick one result several times."""
    if not isinstance(node.meta.get("val"), list | tuple):
        return [(0, node.name)]
    picks = [(user.args[1], user) for user in node.users if user.target is getitem and user.users]
    return [(position, user.name) for position, user in picks if isinstance(position, int)]


def _results(node: fx.Node) -> dict[int, str]:
    return dict(_picks(node))


def _step(node: fx.Node) -> Step:
    name, lack = _operator_name(node), unsupported(node)
    arguments = {} if lack else _arguments(node, OPERATORS[name])[0]
    reads = tuple(x.name for x in node.all_input_nodes if not isinstance(x.meta.get("val"), _NUMBER) or unsupported(x))
    return Step(node.name, name, arguments, _results(node), reads, lack)


def _copy(name: str, of: str) -> Step:
    return Step(name, "aten.alias.default", {"x": Ref(of)}, {0: name}, (of,), None)


def _number(name: str, result: object, tensors: dict[str, Declared]) -> Step:
    """A number among the outputs becomes a tensor with no axes."""
    value = result.meta.get("val") if isinstance(result, fx.Node) else result
    if not isinstance(value, _NUMBER):
        raise UnsupportedError(f"{name} is a {type(value).__name__}, not a tensor")
    kind = bool if isinstance(value, bool | torch.SymBool) else int if isinstance(value, int | torch.SymInt) else float
    tensors[name] = Declared(np.dtype(kind), ())
    reads = (result.name,) if isinstance(result, fx.Node) and unsupported(result) else ()
    return Step(name, "aten.scalar_tensor.default", {"value": _argument(value)}, {0: name}, reads, None)


def _layers(graph: fx.Graph) -> dict[str, str]:
    """The submodules from which just one tensor escapes, each with that tensor."""

    def callers(node: fx.Node) -> Sequence[str]:
        return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]

    escapes = [
        (path, node.name)
        for node in graph.nodes
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
        for path in callers(node)
        if any(path not in callers(user) for user in node.users)
    ]
    counts = Counter(path for path, _ in escapes)
    return {path: name for path, name in escapes if counts[path] == 1}
