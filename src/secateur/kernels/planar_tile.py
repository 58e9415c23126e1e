"""The planar kernel's register tile, and what it costs."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from secateur.codegen import Target
from secateur.ir import F32, Shape
from secateur.kernels.boxes import box_count
from secateur.kernels.product import LATENCY
from secateur.kernels.rates import Rates
from secateur.kernels.rows import Slabs
from secateur.kernels.sizes import ceil_div
from secateur.kernels.sliding import Filter

TYPICAL_DENSITY = 0.15

#: Kernels that are bound by loads lose more to busy caches and sibling threads than those bound by
#: arithmetic. Without this allowance, layers with 40% zeros went sparse and ran an eighth slower.
CONTENTION = 1.3
MARGIN = 1 - 1.1 / CONTENTION  # most of the time, they lose only a tenth


class Tile(NamedTuple):
    """`height` filters, by `rows` of `vectors` of pixels."""

    height: int
    rows: int
    vectors: int

    @staticmethod
    @lru_cache(maxsize=256)
    def best(work: Filter, space: Shape, height: int, target: Target) -> Tile:
        """It is chosen for a typical density, so that other zeros need no other code."""
        room = target.registers - 2 if height == 1 else (target.registers - 1) // (height + 1)
        rows, vectors = (1, *space)[-2], ceil_div(space[-1], target.lanes(F32))
        tiles = {
            Tile(height, ceil_div(rows, ceil_div(rows, tall)), ceil_div(vectors, ceil_div(vectors, wide)))
            for wide in range(1, room + 1)
            for tall in range(1, room // wide + 1)
        }
        return min(sorted(tiles), key=lambda tile: tile.cycles(work, space, TYPICAL_DENSITY, target, Rates()))

    @property
    def size(self) -> int:
        """Vectors for each filter."""
        return self.rows * self.vectors

    def box(self, space: Shape, lanes: int) -> Shape:
        return (*(1 for _ in space), self.rows, self.vectors * lanes)[-len(space) :]

    def slabs(self, work: Filter, target: Target) -> Slabs:
        return Slabs.of(work, self.rows, self.vectors * target.vector_bytes, target.l1 * 7 // 8)

    def cycles(self, work: Filter, space: Shape, density: float, target: Target, rates: Rates) -> float:
        """Each row of filters visits each panel, at the price of loading and storing its partial sums."""
        slabs, sums = self.slabs(work, target), self.size * self.height
        steps, rows = work.depth * prod(work.window), ceil_div(work.filters, self.height)
        nonzero = max((self.size + self.height) * rates.load, sums / 2, LATENCY) + 0.4
        visit = 4 + 1.8 * sums
        ragged = 1 + 0.5 / self.vectors  # short runs of pixels use only part of the lines that they touch
        packing = slabs.count * (4 + 1.3 * ragged * slabs.lines * self.vectors * work.slides[-1].stride)
        tile = rows * (steps * density * nonzero + slabs.blocks * visit + sums * ragged) + packing
        streaming = rows * steps * density * (4 * self.height + 2) * rates.memory
        return (
            CONTENTION
            * work.groups
            * float(tile * box_count(space, self.box(space, target.lanes(F32))) + 0.5 * streaming)
        )
