"""Gradients as a pass of their own, for a caller who learns the cotangents only after the forward pass."""

from collections.abc import Sequence

from secateur.autodiff import pullback
from secateur.ir import Kind, Node, ancestry


def split_passes(
    outputs: Sequence[Node], cotangents: Sequence[Node], wrt: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    """The nodes that the forward pass must keep, and the gradients, which read those and the leaves.

    Views and functions of the weights alone are not kept, since they cost little to make again.
    """
    gradients = pullback(outputs, cotangents, wrt)
    computed = {node for node in ancestry(outputs) if not node.static and node.op.kind not in (Kind.LEAF, Kind.VIEW)}
    return [node for node in ancestry(gradients, stop=computed.__contains__) if node in computed], gradients
