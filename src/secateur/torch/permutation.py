"""Puts tensors in a new order of channels, with their gradients and what optimizers know of them."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from secateur.channels.symmetry import Move
from secateur.errors import OptionError, SecateurWarning
from secateur.torch.optimizers import nested
from secateur.torch.tensors import Copy, counterparts, identity

#: By name, the moves of each tensor that changes.
Moves = Mapping[str, Sequence[Move]]

Work = list[tuple[Tensor, Sequence[Move]]]


class Permutation:
    """The order that a module's channels were given. It is false if none moved."""

    def __init__(self, module: nn.Module, moves: Moves) -> None:
        self._module, self._moves = module, moves

    def __bool__(self) -> bool:
        return bool(self._moves)

    def apply(self, copy: Copy, optimizer: Optimizer | None = None) -> None:
        """Reorders in place, and once, a copy that was made before the module was permuted.

        Args:
            copy: A module such as an EMA, a state dict, or a master copy in the order of `parameters()`.
            optimizer: One that steps the copy, and whose state is to follow.
        """
        if copy is self._module:
            raise OptionError("the module is in this order already: the permutation is for copies of it")
        permute(self._moves, [counterparts(self._module, copy)], [] if optimizer is None else [optimizer])


def permute(moves: Moves, holders: Iterable[Mapping[str, Tensor]], optimizers: Iterable[Optimizer] = ()) -> None:
    """Reorders the holders' tensors, their gradients and their state in the optimizers."""
    work = _work(moves, holders)
    gradients: Work = [(x.grad, own) for x, own in work if x.is_leaf and x.grad is not None]
    _rewrite([*work, *gradients, *(item for optimizer in optimizers for item in _state(optimizer, work))])


def permute_state(moves: Moves, holders: Iterable[Mapping[str, Tensor]], optimizer: Optimizer) -> None:
    """For an optimizer whose parameters have been reordered without it."""
    _rewrite(_state(optimizer, _work(moves, holders)))


def _work(moves: Moves, holders: Iterable[Mapping[str, Tensor]]) -> Work:
    return [(tensors[name], own) for tensors in holders for name, own in moves.items() if name in tensors]


def _state(optimizer: Optimizer, work: Work) -> Work:
    """State that is laid out like its parameter, or averaged along some axes, moves. Any other is dropped."""
    moves, dropped = {id(tensor): own for tensor, own in work}, 0
    found: Work = []
    for state in (
        x.state for x in nested(optimizer) if any(id(p) in moves for g in x.param_groups for p in g["params"])
    ):
        for parameter, entry in list(state.items()):
            tensors = [x for x in tree_leaves(entry) if isinstance(x, Tensor) and x.numel() > 1]
            own = moves.get(id(parameter), ())
            if all(_can_follow(tensor, parameter, own) for tensor in tensors):
                found += [(tensor, [move for move in own if tensor.shape[move.axis] > 1]) for tensor in tensors if own]
            else:
                del state[parameter]
                dropped += 1
    if dropped:
        message = f"the state of {type(optimizer).__name__} has no axes to permute, so it starts afresh"
        warnings.warn(f"{message} for {dropped} parameter(s)", SecateurWarning, stacklevel=5)
    return found


def _can_follow(state: Tensor, parameter: Tensor, moves: Sequence[Move]) -> bool:
    if state.ndim != parameter.ndim or any(size not in (1, full) for size, full in zip(state.shape, parameter.shape)):
        return False
    return all(len(x.picks) == 1 or min(state.shape[x.axis], state.shape[x.across]) > 1 for x in moves)


@torch.no_grad()
def _rewrite(work: Work) -> None:
    """Everything is read before anything is written, so that views of one memory move once."""
    distinct: dict[Hashable, tuple[Tensor, Sequence[Move]]] = {identity(x): (x, own) for x, own in work}
    for tensor, value in [(x, _moved(x, own)) for x, own in distinct.values()]:
        tensor.copy_(value)


def _moved(tensor: Tensor, moves: Sequence[Move]) -> Tensor:
    for axis, across, picks in moves:
        slabs = zip(tensor.chunk(len(picks), across), torch.tensor(picks, device=tensor.device), strict=True)
        tensor = torch.cat([slab.index_select(axis, row) for slab, row in slabs], across)
    return tensor
