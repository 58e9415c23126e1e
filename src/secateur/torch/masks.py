"""A weight and its mask. The mask is a buffer beside the weight, under apex's name, so checkpoints carry it."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from secateur.errors import ModelError
from secateur.ir import Array, Shape
from secateur.torch.tensors import identity

#: The buffers of a weight: which values stay, and the values that went.
MASK, STASH = "__{}_mma_mask", "__{}_mma_pruned_p"

TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d

#: The weights that each kind of layer multiplies by.
WEIGHTS: Mapping[type[nn.Module], Iterable[str]] = {
    **dict.fromkeys((nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED), ("weight",)),
    nn.MultiheadAttention: ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
}


@dataclass(frozen=True)
class Place:
    """Where a layer keeps a weight. It holds no tensor, since moving or loading a module may replace them all."""

    layer_name: str
    layer: nn.Module
    path: str

    @property
    def name(self) -> str:
        return f"{self.layer_name}.{self.path}".lstrip(".")

    @property
    def weight(self) -> Tensor:
        return self.layer.get_parameter(self.path)

    def key(self, kind: str) -> str:
        """Of the MASK or the STASH, within the layer."""
        return kind.format(self.path.rpartition(".")[2])

    def buffer_name(self, kind: str) -> str:
        return f"{self.layer_name}.{self.key(kind)}".lstrip(".")


def places(module: nn.Module, kinds: Mapping[type[nn.Module], Iterable[str]]) -> list[Place]:
    """The stored weights of the layers of these kinds, and of their subclasses."""
    found = []
    for name, layer in module.named_modules():
        if paths := next((kinds[kind] for kind in type(layer).__mro__ if kind in kinds), ()):
            stored = dict(layer.named_parameters(remove_duplicate=False))
            found += [Place(name, layer, path) for path in paths if path in stored]
    if lazy := next((place for place in found if nn.parameter.is_lazy(place.weight)), None):
        raise ModelError(f"the lazy weight {lazy.name!r} has no shape yet: call the module once before pruning it")
    return found


@dataclass(frozen=True, eq=False)
class Masked:
    """One weight, in all the layers that share it."""

    places: tuple[Place, ...]

    @staticmethod
    def of(places: Iterable[Place]) -> list["Masked"]:
        sharing: dict[Hashable, list[Place]] = {}
        for place in places:
            sharing.setdefault(identity(place.weight), []).append(place)
        return [Masked(tuple(group)) for group in sharing.values()]

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def names(self) -> set[str]:
        """It answers to its own names and to those of its layers."""
        return {name for place in self.places for name in (place.name, place.layer_name)}

    @property
    def weight(self) -> Tensor:
        return self.places[0].weight

    @property
    def mask(self) -> Tensor:
        return self._buffers(MASK)[0]

    @property
    def is_sparse(self) -> bool:
        return not self.mask.all()

    @property
    def is_restorable(self) -> bool:
        return bool(self._buffers(STASH))

    @property
    def shape(self) -> Shape:
        """As patterns see it: groups, filters, depth and taps."""
        groups, rows, columns, taps = self._stored_shape
        return (groups, columns, rows, taps) if self._is_transposed else (groups, rows, columns, taps)

    def install(self, restorable: bool) -> None:
        """Buffers that are there already, as in a copy of a pruned module, stay."""
        for place in self.places:
            if not hasattr(place.layer, place.key(MASK)):
                place.layer.register_buffer(place.key(MASK), torch.ones_like(place.weight, dtype=torch.bool))
            if restorable and not hasattr(place.layer, place.key(STASH)):
                place.layer.register_buffer(place.key(STASH), torch.zeros_like(place.weight))

    def uninstall(self) -> None:
        for place in self.places:
            for kind in MASK, STASH:
                place.layer._buffers.pop(place.key(kind), None)

    def scores(self) -> Array:
        """The magnitudes, in `shape`."""
        scores = self.weight.detach().abs().to("cpu", torch.float32).numpy().reshape(self._stored_shape)
        if not np.isfinite(scores).all():
            raise ModelError(f"cannot prune {self.name!r}: it holds infinity or NaN")
        return scores.swapaxes(1, 2) if self._is_transposed else scores

    def as_stored(self, values: Array) -> Array:
        """From `shape` to the weight's own."""
        return (values.swapaxes(1, 2) if self._is_transposed else values).reshape(self.weight.shape)

    @torch.no_grad()
    def narrow(self, kept: Tensor) -> None:
        """Takes all but `kept` out of the mask, and out of the weight."""
        gone = (kept.to(self.mask.device) == 0) | (self.mask == 0)
        for stash in self._buffers(STASH):
            stash.add_((self.weight * gone).to(stash))
        for mask in self._buffers(MASK):
            mask.copy_(~gone)
        self.enforce(self.weight)

    @torch.no_grad()
    def restore(self) -> None:
        """Puts back the values that went, and fills the mask."""
        self.weight.add_(self._buffers(STASH)[0].to(self.weight))
        for stash in self._buffers(STASH):
            stash.zero_()
        for mask in self._buffers(MASK):
            mask.fill_(True)

    @torch.no_grad()
    def enforce(self, tensor: Tensor) -> None:
        """Filling, unlike multiplying, also clears infinity and NaN. It counts as a new version of the tensor."""
        tensor.masked_fill_((self.mask == 0).to(tensor.device), 0)

    @property
    def _is_transposed(self) -> bool:
        return isinstance(self.places[0].layer, TRANSPOSED)

    @property
    def _stored_shape(self) -> Shape:
        layer = self.places[0].layer
        groups = layer.groups if isinstance(layer, nn.modules.conv._ConvNd) else 1
        rows, columns, *window = torch.atleast_2d(self.weight).shape  # type: ignore[no-untyped-call]
        return groups, rows // groups, columns, prod(window)

    def _buffers(self, kind: str) -> list[Tensor]:
        found = (place.layer._buffers.get(place.key(kind)) for place in self.places)
        return [buffer for buffer in found if buffer is not None]
