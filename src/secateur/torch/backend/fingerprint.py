"""A cheap look at tensors' memory, for the writes that no version counter sees.

Those are the writes through `.data` or NumPy, and to tensors that were made in inference mode.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from secateur.ir import I64, Array

PIECE = 64  #: bytes, which is a cache line
WHOLE_BYTES = 128 << 10  #: the smallest tensors are read in full, up to this much in all
SAMPLES = 8  #: pieces of each other tensor
_LOWEST = 4096  # NumPy refuses a null address
_WIDEST = 4096  # and an array of more than 2**63 bytes


class Fingerprint:
    """Holds addresses, not tensors: ask it only while the same dense tensors lie at the same addresses."""

    def __init__(self, tensors: Sequence[Tensor], thorough: bool) -> None:
        """A thorough one reads every element once, to find those that masking or clipping would change first."""
        starts: dict[int, list[Array]] = defaultdict(list)
        left = WHOLE_BYTES
        for x in sorted((x for x in tensors if x.numel()), key=lambda x: x.nbytes):
            if (left := left - x.nbytes) >= 0 or x.nbytes <= SAMPLES * PIECE:
                width = min(_WIDEST, 1 << (x.nbytes.bit_length() - 1))
                offsets = np.arange(0, x.nbytes, width)
            else:
                width = PIECE
                offsets = np.concatenate([_spread(x.nbytes), _telltales(x)]) if thorough else _spread(x.nbytes)
            starts[width].append(np.minimum(offsets, x.nbytes - width) + (x.data_ptr() - _LOWEST))
        self._places = [(_all_memory(width), np.concatenate(parts)) for width, parts in starts.items()]
        self._seen = self._read()

    def holds(self) -> bool:
        return self._read() == self._seen

    def _read(self) -> list[bytes]:
        return [memory[starts].tobytes() for memory, starts in self._places]


@cache
def _all_memory(width: int) -> Array:
    """The piece that starts at each address, so that one indexing reads from all the tensors."""
    interface = {"version": 3, "data": (_LOWEST, True), "shape": (1 << 50,), "strides": (1,), "typestr": f"|V{width}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@lru_cache(256)
def _spread(size: int) -> Array:
    """Both ends, and a piece from each equal share. Even steps could meet the same few columns in every row."""
    shares = np.arange(SAMPLES) + np.random.default_rng(0).random(SAMPLES)
    return np.array([0, size, *(shares * size / SAMPLES // PIECE * PIECE)], I64)


def _telltales(x: Tensor) -> Array:
    """Where the extremes lie, and the smallest magnitudes with and without zero."""
    values = np.from_dlpack(x.detach().as_strided((x.numel(),), (1,)).resolve_neg())
    places = [values.argmax(), values.argmin()]
    if values.dtype.kind == "f":
        magnitudes = np.abs(values).view(f"u{values.itemsize}")  # whose bits are in the same order
        places.append(magnitudes.argmin())
        magnitudes -= 1  # so that zero wraps around
        places.append(magnitudes.argmin())
    return np.array([place * values.itemsize // PIECE * PIECE for place in places], I64)
