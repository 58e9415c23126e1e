"""Small PyTorch modules, and a comparison of their results with ours."""

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import secateur
from secateur.model import trace
from secateur.ops import interpret


class Calls(nn.Module):
    """Applies each function or layer to the inputs. One export then serves many cases."""

    def __init__(self, *cases):
        super().__init__()
        self.cases = cases
        self.layers = nn.ModuleList(case for case in cases if isinstance(case, nn.Module))

    def forward(self, *inputs):
        return [case(*inputs) for case in self.cases]


def randomised(module):
    """In eval mode, with norms that differ per channel."""
    with torch.no_grad():
        for layer in module.modules():
            if "Norm" in type(layer).__name__:
                for x in (*layer.parameters(), *layer.buffers()):
                    if x.is_floating_point():
                        x.uniform_(0.5, 1.5)
    return module.eval()


def interpreted(model, *inputs):
    shapes = {info.name: x.shape for info, x in zip(model.inputs, inputs, strict=True)}
    return interpret(trace(model, shapes).graph, inputs, model.weights)


def compiled(model, *inputs):
    return tree_leaves(secateur.compile(model, threads=1)(*inputs))


def assert_matches(model, module, *inputs, run=interpreted, tolerance=2e-5):
    with torch.no_grad():
        expected = [x.numpy() for x in tree_leaves(module(*(x.clone() for x in inputs))) if x is not None]
    results = run(model, *(x.numpy() for x in inputs))
    for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"output {number}"
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"output {number}")
