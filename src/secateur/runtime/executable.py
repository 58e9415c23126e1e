"""A Plan with its code loaded and its weights packed."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from secateur.codegen import CACHE_LINE, llvm
from secateur.errors import CompilerError
from secateur.ir import I64, Array, TensorType
from secateur.kernels.frame import ENTRY, SCRATCH_BYTES
from secateur.kernels.sizes import round_up
from secateur.plan.plan import Plan, Prepared
from secateur.runtime.memory import allocate
from secateur.runtime.pool import workers
from secateur.runtime.program import prepared_buffers, tabulate
from secateur.runtime.weights import WeightStore


class Call(NamedTuple):
    """What one run in flight has to itself."""

    memory: Array  #: the launcher's workspace, and then the arena
    buffers: Array  #: addresses
    arguments: tuple[int, int, int]


class Executable:
    """Several threads may run it at once."""

    def __init__(self, plan: Plan, store: WeightStore, threads: int) -> None:
        self.plan, self.threads = plan, threads
        self._code = {
            step: llvm.load(step.kernel.spec, step.kernel.site.target, step.kernel.text, (ENTRY, SCRATCH_BYTES))
            for step in plan.steps
        }
        scratch = (ctypes.c_int64.from_address(code.address(SCRATCH_BYTES)).value for code in self._code.values())
        entries = {step: code.address(ENTRY) for step, code in self._code.items()}
        self._table = tabulate(plan, entries, max(scratch, default=0))
        self._packed = store.prepare(prepared_buffers(plan))
        self._idle: list[Call] = []
        self.summaries = [
            replace(
                step.summary,
                weight_bytes=sum(
                    self._packed[a.buffer].nbytes for a in step.arguments if isinstance(a.buffer, Prepared)
                ),
            )
            for step in plan.steps
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """New arrays, from one native call. An input is copied first only if it is not row-major and aligned."""
        return self._launch(inputs, None)

    def run_into(self, inputs: Sequence[Array], outputs: list[Array]) -> list[Array]:
        """Overwrites the results of an earlier run, which spares their page faults. None may be among the inputs."""
        assert [TensorType.of(array) for array in outputs] == [buffer.type for buffer in self.plan.outputs]
        return self._launch(inputs, None, outputs)

    def run_at(self, addresses: Sequence[int], stamps: int | None = None) -> None:
        """Takes the addresses of the inputs and then the outputs, which it trusts to be row-major and to fit."""
        pool, call = workers(self.threads), self._call()
        call.buffers[: len(self.plan.inputs) + len(self.plan.outputs)] = addresses
        pool.run(*call.arguments, pool.address, self.threads, stamps)
        self._idle.append(call)

    def time(self, inputs: Sequence[Array]) -> Array:
        """The seconds that each step takes in one run."""
        stamps = np.zeros((len(self._table.steps) + 1, 2), I64)
        self._launch(inputs, stamps.ctypes.data)
        return np.bincount(self._table.steps, np.diff(stamps, axis=0) @ [1, 1e-9], len(self.summaries))

    def _launch(self, inputs: Sequence[Array], stamps: int | None, outputs: list[Array] | None = None) -> list[Array]:
        if [TensorType.of(array) for array in inputs] != [buffer.type for buffer in self.plan.inputs]:
            raise CompilerError("a plan was run on inputs that it was not made for")
        arrays = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in inputs]
        outputs = outputs or [np.empty(buffer.type.shape, buffer.type.dtype) for buffer in self.plan.outputs]
        self.run_at([array.ctypes.data for array in (*arrays, *outputs)], stamps)
        return outputs

    def _call(self) -> Call:
        try:
            return self._idle.pop()
        except IndexError:
            arena = round_up(self._table.workspace_bytes(self.threads), CACHE_LINE)
            memory = allocate(arena + self.plan.arena_bytes)
            external = [0] * (len(self.plan.inputs) + len(self.plan.outputs))
            packed = (self._packed[buffer].ctypes.data for buffer in self._table.prepared)
            buffers = np.array([*external, memory.ctypes.data + arena, *packed], I64)
            return Call(memory, buffers, (self._table.words.ctypes.data, buffers.ctypes.data, memory.ctypes.data))
