"""A compiled stretch as PyTorch calls it: with the weights as they are now, and under autograd."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from secateur.errors import UnsupportedError
from secateur.runtime.weights import WeightStore
from secateur.torch.backend.programs import Program, Stretch, Training
from secateur.torch.backend.watch import Snapshot, Watches

T = TypeVar("T")


class Part:
    """`steady` are the inputs that are weights, and `written` those that take the last results as new values."""

    def __init__(
        self, stretch: Stretch, steady: Sequence[int], written: Sequence[int], tracked: Sequence[bool], watches: Watches
    ) -> None:
        self.stretch, self.steady, self.written, self.tracked = stretch, steady, written, tracked
        #: Until a backward pass shows otherwise, a call outside no_grad is taken for inference all the same.
        self.is_trained = bool(written) or not steady
        self._watches = watches
        self._watch = watches[tuple(stretch.names[position] for position in steady)]
        self._unfrozen = Snapshot()
        self._compiling = threading.Lock()

    @cached_property
    def sources(self) -> list[frozenset[int]]:
        return self.stretch.sources()[: len(self.tracked)]

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return cast(Sequence[Tensor], _Differentiable.apply(self, *inputs))  # type: ignore[no-untyped-call]
        return self.finish(inputs, self.inference(inputs)(inputs))

    def finish(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Writes the state back, and gives the outputs."""
        count = len(self.tracked)
        if self.written:
            with torch.no_grad():
                for position, value in zip(self.written, results[count:]):
                    inputs[position].copy_(value)
        return results[:count]

    def inference(self, inputs: Sequence[Tensor]) -> Program:
        snapshot = self._watch.snapshot([inputs[position] for position in self.steady])
        return self._program(snapshot, self.steady, inputs, None, self.stretch.inference)

    def training(self, inputs: Sequence[Tensor], wrt: tuple[int, ...]) -> Training:
        """Weights that need no gradient are packed, as for inference."""
        fixed = sorted(set(self.steady).difference(wrt))
        watch = self._watches[tuple(self.stretch.names[position] for position in fixed)]

        def build(weights: Mapping[int, Tensor], store: WeightStore) -> Training:
            return self.stretch.training(weights, store, self.steady, wrt, len(self.tracked))

        return self._program(watch.snapshot([inputs[position] for position in fixed]), fixed, inputs, wrt, build)

    def _program(
        self,
        snapshot: Snapshot | None,
        frozen: Sequence[int],
        inputs: Sequence[Tensor],
        key: Hashable,
        build: Callable[[Mapping[int, Tensor], WeightStore], T],
    ) -> T:
        """Without a snapshot, all weights arrive with each run."""
        home = snapshot or self._unfrozen
        if (program := home.programs.get(self, {}).get(key)) is None:
            with self._compiling:
                programs = home.programs.setdefault(self, {})
                if (program := programs.get(key)) is None:
                    weights = {position: inputs[position] for position in frozen} if snapshot else {}
                    program = programs[key] = build(weights, home.store)
        return cast(T, program)


def _forward(training: Training, inputs: Sequence[Tensor], count: int) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The `count` results, and the arguments of the backward pass that are known by now."""
    results = training.forward(inputs)
    known = [*inputs, *results[count:]]
    return results[:count], {position: known[position] for position in training.backward.reads if position < len(known)}


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Part, *inputs: Tensor) -> tuple[Tensor, ...]:
        wrt = tuple(position for position, x in enumerate(inputs) if x.requires_grad)
        context.part, context.wrt, context.training = part, wrt, None
        # Checkpointing runs the forward pass again, and expects it to save the same.
        if part.is_trained or torch._C._autograd._top_saved_tensors_default_hooks(True):
            context.training = part.training(inputs, wrt)
            results, saved = _forward(context.training, inputs, len(part.stretch.results))
            private = set(part.written)
        else:
            results, saved = part.inference(inputs)(inputs), dict(enumerate(inputs))
            private = saved.keys() - part.steady
        context.positions = list(saved)
        context.save_for_backward(*(x.clone() if n in private or x.is_inference() else x for n, x in saved.items()))
        context.set_materialize_grads(False)
        outputs = part.finish(inputs, results)
        context.mark_non_differentiable(
            *(y for y, tracked, xs in zip(outputs, part.tracked, part.sources) if not tracked and xs.isdisjoint(wrt))
        )
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "the secateur back end has no double backward (create_graph=True): "
                "compute this term with the module itself, not the compiled one"
            )
        part, training = context.part, context.training
        known, layouts = dict(zip(context.positions, context.saved_tensors)), part.stretch.results
        if training is None:
            part.is_trained, inputs = True, list(known.values())
            training = part.training(inputs, context.wrt)
            _, known = _forward(training, inputs, len(layouts))
        for position, (dy, layout) in enumerate(zip(cotangents, layouts), training.first_cotangent):
            known[position] = layout.empty().zero_() if dy is None else dy
        # As in PyTorch, what the loss does not depend on has no gradient, and so no weight decay.
        reached = frozenset().union(*(xs for xs, dy in zip(part.sources, cotangents) if dy is not None))
        gradients = {n: dx for n, dx in zip(context.wrt, training.backward(known)) if n in reached}
        return None, *map(gradients.get, range(len(part.stretch.inputs)))
