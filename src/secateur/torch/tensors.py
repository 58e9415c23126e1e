"""Finds a module's tensors by name, and the ones that stand for them in a copy."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

from torch import Tensor, nn

from secateur.errors import OptionError

#: Another holder of a module's weights: a module, tensors by name, or tensors in the order of `parameters()`.
Copy: TypeAlias = nn.Module | Mapping[str, Tensor] | Iterable[Tensor]

#: What data-parallel wrappers, weight averagers and `torch.compile` put before every name.
PREFIXES = "module.", "_orig_mod."


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, under each of their names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def identity(tensor: Tensor) -> Hashable:
    """What aliases have in common, be they one object or two on the same memory."""
    if nn.parameter.is_lazy(tensor) or tensor.is_sparse or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def counterparts(module: nn.Module, copy: Copy) -> dict[str, Tensor]:
    """The copy's tensors under the module's names. It must have every parameter that is trained."""
    own, everything = named_tensors(module), dict(module.named_parameters())
    trained = [name for name, parameter in everything.items() if parameter.requires_grad]
    if isinstance(copy, nn.Module | Mapping):
        given = named_tensors(copy) if isinstance(copy, nn.Module) else copy
        found = {_bare(str(name), own): tensor for name, tensor in given.items()}
    elif isinstance(copy, Iterable) and not isinstance(copy, Tensor | str):
        tensors = list(copy)
        if len(tensors) not in (len(everything), len(trained)):
            raise OptionError(f"the copy has {len(tensors)} tensors, but the module has {len(everything)} parameters")
        found = dict(zip(everything if len(tensors) == len(everything) else trained, tensors))
    else:
        raise OptionError(f"a copy is a module, a mapping of tensors or a list of them, not a {type(copy).__name__}")

    for name in [*trained, *(found.keys() & own.keys())]:
        if not isinstance(found.get(name), Tensor) or found[name].shape != own[name].shape:
            raise OptionError(f"the copy has no tensor {name!r} of shape {list(own[name].shape)}, as the module has")
    return {name: tensor for name, tensor in found.items() if name in own}


def _bare(name: str, known: Mapping[str, Tensor]) -> str:
    while name not in known and name.startswith(PREFIXES):
        name = name.partition(".")[2]
    return name
