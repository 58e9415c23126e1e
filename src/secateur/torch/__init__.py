"""Pruning inside a PyTorch training loop, and the back end for `torch.compile`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from secateur.torch.asp import ASP
    from secateur.torch.pruner import Pruner

__all__ = ["ASP", "Pruner"]

if find_spec("torch") is None:
    raise ModuleNotFoundError("secateur.torch needs PyTorch: pip install 'secateur[torch]'", name="torch")


def __getattr__(name: str) -> object:
    """Names are imported on first use, so that the back end does not wait for the pruning code."""
    if name not in __all__:
        raise AttributeError(f"module 'secateur.torch' has no attribute {name!r}")
    return getattr(import_module(f"secateur.torch.{name.lower()}"), name)
