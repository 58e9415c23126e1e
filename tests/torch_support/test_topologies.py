"""Permutation keeps a module's outputs, moves the channels that can move, and is followed by valid 2:4."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from secateur import SecateurWarning
from secateur.torch import ASP, Pruner

pytestmark = pytest.mark.filterwarnings("error::secateur.SecateurWarning")
IMAGE = 2, 16, 3, 3


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def conv(inputs=16, outputs=16, **options):
    return nn.Conv2d(inputs, outputs, 1, **options)


def bare(*shape):
    return nn.Parameter(torch.randn(shape))


def normed(norm):
    return Net(lambda m, x: m.b(m.norm(m.a(x)).relu()), a=conv(), norm=norm, b=conv())


def already_sparse():
    net = normed(nn.Identity())
    net.b.weight.data[:, ::2] = 0
    return net


def attention(m, x):
    x = m.a(x, x, x)[0]
    return m.b(x, x, x)[0]


def nested_concat(m, x):
    x = m.a(x)
    return m.d(torch.cat([m.c(torch.cat([m.b(x), x], 1)), x], 1))


def grouped_sibling(m, x):
    x = torch.cat([m.a(x), m.b(x)], dim=1)
    return m.c(x) + m.d(x)


def siblings(m, x):
    x = m.a(x)
    return m.d(m.b(x) + m.c(x))


#: For each: the module, the layers whose input channels must move, and the input's shape.
TOPOLOGIES = {
    "batch norm": lambda: (normed(nn.BatchNorm2d(16)), "b"),
    "batch norm without statistics": lambda: (normed(nn.BatchNorm2d(16, track_running_stats=False)), "b"),
    "synchronised batch norm": lambda: (normed(nn.SyncBatchNorm(16)), "b"),
    "instance norm": lambda: (normed(nn.InstanceNorm2d(16, affine=True)), "b"),
    "layer norm over space": lambda: (normed(nn.LayerNorm([3, 3])), "b"),
    "layer norm over all": lambda: (normed(nn.LayerNorm([16, 3, 3])), "b"),
    "group norm": lambda: (normed(nn.GroupNorm(2, 16)), "b"),
    "local response norm": lambda: (normed(nn.LocalResponseNorm(4, alpha=1)), ""),
    "1-D with 2-D": lambda: (
        Net(
            lambda m, x: m.d(m.b((y := m.a(x)).flatten(2)).view_as(y) + m.c(y)),
            a=conv(), b=nn.Conv1d(16, 16, 3, padding=1), c=conv(), d=conv(),
        ),
        "bcd",
    ),
    "siblings with different groups": lambda: (
        Net(siblings, a=conv(16, 64), b=conv(64, 32, groups=2), c=conv(64, 32, groups=4), d=conv(32)), "bcd",
    ),
    "forks and joins": lambda: (
        Net(lambda m, x: m.d(m.c(y := (z := m.a(x)) + m.b(z).relu()) + y), a=conv(), b=conv(), c=conv(), d=conv()),
        "bcd",
    ),
    "pinned sibling": lambda: (
        Net(lambda m, x: m.d(m.b(y := m.a(x)) + m.c(y.cumsum(1))), a=conv(), b=conv(), c=conv(), d=conv()), "d",
    ),
    "pinned co-parent": lambda: (Net(lambda m, x: m.c(m.b(m.a(x)) + x), a=conv(), b=conv(), c=conv()), "b"),
    "depthwise sibling": lambda: (Net(siblings, a=conv(), b=conv(), c=conv(groups=16), d=conv()), "bd"),
    "one sparse sibling": lambda: (
        Net(siblings, a=conv(), b=conv(), c=nn.Sequential(conv(16, 3), conv(3, 16)), d=conv()), "bd",
    ),
    "bare parameter": lambda: (Net(lambda m, x: m.b(m.a(x) + m.p), p=bare(16, 3, 3), a=conv(), b=conv()), "b"),
    "reused parameter": lambda: (
        Net(lambda m, x: m.c(m.b(m.a(x) + m.p) + m.p), p=bare(16, 3, 3), a=conv(), b=conv(), c=conv()), "bc",
    ),
    "square parameter": lambda: (
        Net(lambda m, x: m.b(m.a(x) + m.p.T), p=bare(16, 16), a=nn.Linear(16, 16), b=nn.Linear(16, 16)),
        "b", (2, 16, 16),
    ),
    "attention": lambda: (
        Net(attention, **{name: nn.MultiheadAttention(16, 2, 0.1, batch_first=True) for name in "ab"}), "b", (2, 5, 16),
    ),
    "concat on the batch": lambda: (
        Net(lambda m, x: m.c(torch.cat([m.a(x), m.b(x)])), a=conv(), b=conv(), c=conv()), "c",
    ),
    "uneven and nested concat": lambda: (
        Net(nested_concat, a=conv(), b=conv(16, 32), c=conv(48, 32), d=conv(48)), "bcd",
    ),
    "concat into a grouped sibling": lambda: (
        Net(grouped_sibling, a=conv(16, 24), b=conv(16, 40), c=conv(64, groups=2), d=conv(64)), "cd",
    ),
    "flatten over space": lambda: (Net(lambda m, x: m.b(m.a(x).flatten(1)), a=conv(), b=nn.Linear(144, 16)), "b"),
    "flatten of one pixel": lambda: (
        Net(lambda m, x: m.b(m.a(x).flatten(1)), a=conv(), b=nn.Linear(16, 16)), "b", (2, 16, 1, 1),
    ),
    "already sparse": lambda: (already_sparse(), ""),
}  # fmt: skip


def randomised(module):
    """Norms start with one value for every channel, which would hide a wrong order."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.uniform_(0.5, 1.5)
    return module


def permuted_copy(module, **options):
    """A dense copy that has only been permuted."""
    dense = copy.deepcopy(module)
    ASP.init_model_for_pruning(module, verbosity=0, **options)
    ASP.compute_sparse_masks()
    ASP.pruner.permutation.apply(dense)
    return dense


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_topology(name):
    torch.manual_seed(0)
    module, moving, shape = (*TOPOLOGIES[name](), IMAGE)[:3]
    original = copy.deepcopy(randomised(module)).eval()
    dense = permuted_copy(module, example_inputs=torch.randn(shape)).eval()
    assert module.training
    x = torch.randn(shape)
    torch.testing.assert_close(dense(x), original(x), rtol=1e-4, atol=1e-5)

    moved = ""
    assert ASP.pruner.masks
    for key, mask in ASP.pruner.masks.items():
        weight, new, old = (net.get_parameter(key) for net in (module, dense, original))
        assert (mask.unflatten(1, (-1, 4)).sum(2) == 2).all() and torch.equal(weight, new * mask)
        if not torch.equal(new.sort(0).values, old.sort(0).values):
            moved += key[0]
    assert set(moving) <= set(moved) if name == "attention" else moved == moving


def test_a_head_that_only_trains_moves_too():
    def run(m, x):
        x = F.dropout(m.norm(m.a(x)), 0.5, m.training)
        return (m.b(x), m.aux(x)) if m.training else m.b(x)

    torch.manual_seed(0)
    module = randomised(Net(run, a=conv(), norm=nn.BatchNorm2d(16), b=conv(), aux=conv(16, 3))).eval()
    original, state = copy.deepcopy(module), torch.get_rng_state()
    dense = permuted_copy(module)
    assert torch.equal(state, torch.get_rng_state()) and module.norm.num_batches_tracked == 0
    assert not torch.equal(dense.aux.weight, original.aux.weight)
    x = torch.randn(IMAGE)
    torch.testing.assert_close(*(net.aux(net.norm(net.a(x))) for net in (dense, original)))


def test_aliases_move_once_in_any_precision():
    torch.manual_seed(0)
    module = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(16, 16), nn.Tanh()))).double()
    module[4].weight = module[2].weight
    module[6].weight = nn.Parameter(module[2].weight.data)
    x = torch.randn(3, 16).double()
    expected = module(x)
    ASP.init_model_for_pruning(module, verbosity=0, allow_recompute_mask=True)
    ASP.compute_sparse_masks()
    assert ASP.pruner.permutation and (module[6].weight == 0).sum() == 128
    ASP.restore_pruned_weights()
    torch.testing.assert_close(module(x), expected)


def hidden_from_export(m, x):
    return m.b(m.a(x) if torch.compiler.is_exporting() else m.a(x).flip(1).cumsum(1))


@pytest.mark.parametrize(
    ("run", "extra", "reason"),
    [
        (lambda m, x: m.b(m.a(x)) if x.sum() < 1e9 else x, {}, "PyTorch cannot export the Net"),
        (lambda m, x: m.b(m.a(x)), {"spare": conv()}, "no output depends on 'spare.weight'"),
        (lambda m, x: m.b(m.a(x["image"])), {}, "no input could be inferred.*example_inputs"),
        (hidden_from_export, {}, "changed the module's outputs, so it was undone"),
    ],
)
def test_a_permutation_that_is_not_sure_is_skipped_aloud(run, extra, reason):
    torch.manual_seed(0)
    module = Net(run, a=conv(), b=conv(), **extra)
    before = module.b.weight.detach().clone()
    pruner = Pruner(module, pattern="2:4", include=["a", "b"])
    with pytest.warns(SecateurWarning, match=f"(?s)permutation was skipped.*{reason}"):
        pruner.prune()
    assert not pruner.permutation and pruner.sparsity == 0.5
    assert torch.equal(module.b.weight, before * pruner.masks["b.weight"])


def test_the_first_call_serves_as_the_example():
    torch.manual_seed(0)
    module = Net(lambda m, x: {"y": m.b(m.a(x["image"])) * x["gain"]}, a=conv(), b=conv())
    pruner = Pruner(module, pattern="2:4", include="b")
    module(x={"image": torch.randn(5, 16, 2, 2), "gain": 2})
    assert not module._forward_pre_hooks
    pruner.prune()
    assert pruner.permutation


def test_a_guess_is_not_fooled_by_a_view_that_takes_wrong_sizes():
    torch.manual_seed(0)
    module = Net(lambda m, x: m.b(m.a(x).view(-1, 144)), a=conv(), b=nn.Linear(144, 16))
    x = torch.randn(IMAGE)
    expected = module(x)
    torch.testing.assert_close(permuted_copy(module)(x), expected)
    assert ASP.pruner.permutation
