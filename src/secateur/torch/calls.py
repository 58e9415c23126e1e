"""Finds arguments for a module, and calls it without leaving a trace."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from secateur.errors import InputError

#: An example is cut down to so many samples, which tell a batch from a broadcast.
BATCH = 2

#: The sizes to try for a guess: the usual ones first, and then all the small ones, which cost little.
SIZES = tuple(dict.fromkeys((32, 28, 64, *range(8, 64), *range(7, 0, -1), 224, 96, 112, 128, 227, 256, 299)))

DROPOUTS = {getattr(functional, name) for name in dir(functional) if "dropout" in name}


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(example: object) -> "Call":
        """From a tensor, a tuple of arguments or a mapping of keywords."""
        given: Any = tree_map_only(np.ndarray, torch.tensor, example)
        if isinstance(given, Mapping):
            return Call((), dict(given))
        return Call(tuple(given) if type(given) in (tuple, list) else (given,), {})

    def map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return Call(*tree_map_only(Tensor, function, (self.args, self.kwargs)))


class FirstCall:
    """Keeps the arguments of a module's next call, and then takes itself off the module."""

    def __init__(self, module: nn.Module) -> None:
        self.call: Call | None = None
        self._handle = module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
            self.call = Call(args, kwargs).map(lambda x: x.detach().to("cpu", copy=True))
            self.stop()

    def stop(self) -> None:
        self._handle.remove()


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in DROPOUTS else func(*args, **(kwargs or {}))


class Log(TorchFunctionMode):
    """Notes each operation, with its settings and the parameters that it reads."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[object, list[object]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = [x for x in tree_leaves((args, kwargs)) if isinstance(x, nn.Parameter) or not isinstance(x, Tensor)]
        self.steps.append((func, [id(x) if isinstance(x, Tensor) else repr(x) for x in leaves]))
        return func(*args, **kwargs)


@contextmanager
def mode(module: nn.Module, training: bool) -> Iterator[None]:
    """In training, the layers that only add noise or keep statistics still run as in evaluation.

    They meet the same channels either way. It is the code around them that may take another path.
    """
    before = {layer: layer.training for layer in module.modules()}
    for layer in before:
        is_stock = isinstance(layer, _NormBase) or type(layer).forward.__module__.startswith("torch.nn.")
        layer.training = training and not is_stock and (layer is module or any(True for _ in layer.parameters()))
    try:
        with WithoutDropout():
            yield
    finally:
        for layer, was in before.items():
            layer.training = was


def tensors_in(value: object) -> list[Tensor]:
    """Through containers, and through the objects that libraries return."""
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            found += [x for x in tree_leaves(vars(leaf)) if isinstance(x, Tensor)]
    return found


@torch.no_grad()
def rehearse(module: nn.Module, call: Call, training: bool) -> tuple[list[Tensor], Log]:
    """The outputs. The module's mode and buffers, the arguments and the random state are as they were."""
    like = next(module.parameters())
    args, kwargs = call.map(lambda x: x.to(like.device, like.dtype if x.is_floating_point() else x.dtype, copy=True))
    buffers = [(layer, dict(layer._buffers)) for layer in module.modules()]
    values = [(x, x.clone()) for x in module.buffers() if x.dtype != torch.bool and not nn.parameter.is_lazy(x)]
    devices = [] if like.device.type == "cpu" else [like.device]
    try:
        with torch.random.fork_rng(devices, device_type=like.device.type), Log() as log, mode(module, training):
            outputs = module(*args, **kwargs)
        return [x.clone() for x in tensors_in(outputs)], log
    finally:
        for layer, own in buffers:
            layer._buffers.update(own)
        for buffer, value in values:
            buffer.copy_(value)


def example_for(module: nn.Module, known: Call | None) -> Call:
    """A small call that the module accepts: from the one that is known, or else from the shape of its first layer."""
    failures = []
    for call, samples in _guesses(module) if known is None else _excerpts(known):
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs, _ = rehearse(module, call, training=False)
        except Exception as error:  # whatever the module's own code makes of a wrong input
            failures.append(f"{type(error).__name__}: {error}")
            continue
        # A `view(-1, n)` takes many wrong sizes, and passes the excess on as further samples.
        if samples is None or all(x.shape[:1] in ((), (samples,)) for x in outputs):
            return call
    if known is not None:
        raise InputError(f"the module does not run on the example input ({failures[-1]})")
    reason = f" ({failures[0]})" if failures else ""
    raise InputError(f"no input could be inferred from the first layer{reason}: give one as `example_inputs`")


def _excerpts(call: Call) -> Iterator[tuple[Call, int | None]]:
    batch = next((len(x) for x in tensors_in(call) if x.ndim > 1), 0)
    if batch > BATCH:
        yield call.map(lambda x: x[:BATCH] if x.shape[:1] == (batch,) else x), BATCH
    yield call, None


def _guesses(module: nn.Module) -> Iterator[tuple[Call, int]]:
    kinds = nn.modules.conv._ConvNd, nn.Linear, nn.MultiheadAttention, nn.Embedding
    first, generator = next((x for x in module.modules() if isinstance(x, kinds)), None), torch.Generator()
    shapes: list[tuple[int, ...]] = []
    if isinstance(first, nn.modules.conv._ConvNd):
        rank = len(first.kernel_size)
        shapes = [(BATCH, first.in_channels, *(size,) * rank) for size in SIZES if size**rank < 1 << 19]
    elif isinstance(first, nn.Linear | nn.MultiheadAttention):
        width = first.in_features if isinstance(first, nn.Linear) else first.embed_dim
        shapes = [(size, width) for size in (BATCH, *SIZES) if isinstance(first, nn.Linear)]
        shapes += [(BATCH, size, width) for size in SIZES]
    elif isinstance(first, nn.Embedding):
        for size in SIZES:
            yield Call.of(torch.randint(first.num_embeddings, (BATCH, size), generator=generator, device="cpu")), BATCH
    for shape in shapes:
        yield Call.of(torch.randn(shape, generator=generator, device="cpu")), shape[0]
