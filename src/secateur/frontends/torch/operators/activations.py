"""Activations."""

from typing import Literal

from secateur.frontends.compose import pointwise
from secateur.frontends.compose.norms import along
from secateur.frontends.compose.pointwise import clip, less, select
from secateur.frontends.torch.schema import operator
from secateur.ir import Node
from secateur.ops.build import reshape

operator("relu", promotes=True)(pointwise.relu)
operator("sigmoid", promotes=True)(pointwise.sigmoid)
operator("tanh", promotes=True)(pointwise.tanh)
operator("hardswish", promotes=True)(pointwise.hard_swish)
operator("mish", promotes=True)(pointwise.mish)
operator("leaky_relu", "_prelu_kernel", promotes=True)(pointwise.leaky_relu)
operator("hardtanh", "clamp", "clamp.Tensor", promotes=True)(pointwise.clip)


@operator("relu6", promotes=True)
def relu6(x: Node) -> Node:
    return clip(x, 0, 6)


@operator("silu", promotes=True)
def silu(x: Node) -> Node:
    return pointwise.swish(x)


@operator("hardsigmoid", promotes=True)
def hard_sigmoid(x: Node) -> Node:
    return pointwise.hard_sigmoid(x, 1 / 6, 0.5)


@operator("prelu", promotes=True)
def prelu(x: Node, slopes: Node) -> Node:
    return pointwise.leaky_relu(x, along(slopes, 1, x) if x.rank > 1 else reshape(slopes, ()))


@operator("rrelu_with_noise_functional", promotes=True)
def random_relu(x: Node, noise: Node, lower: float, upper: float, training: Literal[False]) -> list[Node]:
    return [pointwise.leaky_relu(x, (lower + upper) / 2), noise]


@operator("gelu", promotes=True)
def gelu(x: Node, *, approximate: Literal["none", "tanh"]) -> Node:
    return pointwise.gelu_by_tanh(x) if approximate == "tanh" else pointwise.gelu(x)


@operator("elu", promotes=True)
def elu(x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    y = pointwise.elu(x, alpha, 1 / input_scale)
    return y if scale == 1 else y * scale


@operator("softplus", promotes=True)
def softplus(x: Node, beta: float, threshold: float) -> Node:
    scaled = x if beta == 1 else x * beta
    smooth = pointwise.softplus(scaled)
    return select(less(threshold, scaled), x, smooth if beta == 1 else smooth / beta)
