"""Masks in a training loop: ASP's interface, the Pruner behind it, and what they must survive."""

import copy
import io
import json
import runpy
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn, optim

from secateur import SecateurError, SecateurWarning
from secateur.runtime.profile import Profile
from secateur.torch import ASP, Pruner

pytestmark = pytest.mark.filterwarnings("error::secateur.SecateurWarning", "error:.*lr_scheduler")
X = torch.randn(4, 16, 3, 3, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 8))


def train(module, optimizer, steps=2, after=lambda: None):
    def closure():
        optimizer.zero_grad()
        loss = (module(X.to(module[0].weight)) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        after()


def assert_masked(module, pruner, sparsity=0.5):
    assert pruner.sparsity == pytest.approx(sparsity, abs=0.005)
    for name, mask in pruner.masks.items():
        assert torch.equal(module.get_parameter(name) != 0, mask != 0)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_an_apex_script(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(ASP, "pruner", None)
    monkeypatch.setattr(ASP, "_folder", None)
    module = network()
    optimizer = optim.SGD(module.parameters(), 0.1, momentum=0.9)
    assert not ASP.already_init_asp_model()
    with pytest.raises(SecateurError, match="init_model_for_pruning before"):
        ASP.init_optimizer_for_pruning(optimizer)
    ASP.init_model_for_pruning(module, "m4n2_1d", 2, [nn.Linear, nn.Conv2d], None, ["0"], True)
    ASP.set_permutation_saving_params(True, True, str(tmp_path))
    ASP.init_optimizer_for_pruning(optimizer)
    train(module, optimizer)
    assert ASP.already_init_asp_model() and not ASP.is_sparsity_enabled()
    expected = module.eval()(X)

    ASP.compute_sparse_masks()
    ASP.compute_sparse_masks()
    assert ASP.is_sparsity_enabled() and capsys.readouterr().out.count("[ASP] permuted the channels") == 1
    assert "3.weight" in json.loads((tmp_path / "model_offline_permutation_graph.json").read_text())
    keys = {f"{layer}.__weight_mma_{kind}" for layer in "36" for kind in ("mask", "pruned_p")}
    assert module.state_dict().keys() - network().state_dict().keys() == keys
    ASP.restore_pruned_weights()
    assert not ASP.is_sparsity_enabled()
    torch.testing.assert_close(module(X), expected)


def test_a_checkpoint_of_apex_loads_and_trains_on():
    state = network().state_dict()
    for layer in "036":
        mask = torch.zeros_like(state[f"{layer}.weight"], dtype=torch.bool)
        mask[:, ::2] = True
        state |= {f"{layer}.__weight_mma_mask": mask, f"{layer}.weight": state[f"{layer}.weight"] * mask}
    module = network()
    ASP.init_model_for_pruning(module, verbosity=0)
    module.load_state_dict(state, assign=True)
    ASP.init_optimizer_for_pruning(optimizer := optim.Adam(module.parameters()))
    train(module, optimizer)
    assert ASP.is_sparsity_enabled() and not module[3].weight[:, 1::2].any()
    with pytest.raises(SecateurError, match="allow_recompute_mask"):
        ASP.restore_pruned_weights()


@pytest.mark.parametrize("calculator", ["m4n2_2d_best", "m4n2_2d_greedy"])
def test_transposable_calculators(calculator):
    ASP.init_model_for_pruning(module := network(), calculator, 0, allow_permutation=False)
    ASP.compute_sparse_masks()
    kept = module[3].weight != 0
    assert kept.unflatten(0, (-1, 4)).sum(1).max() == kept.unflatten(1, (-1, 4)).sum(2).max() == 2


def test_a_calculator_gets_the_parameter_of_a_custom_layer():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.randn(8, 16))

    module, seen = nn.ModuleList([Table(), nn.Linear(8, 8), nn.Linear(16, 8).requires_grad_(False)]), []
    options = {"custom_layer_dict": {Table: ["rows"]}, "allow_permutation": False}
    ASP.init_model_for_pruning(module, lambda p: seen.append(p) or p > 0, 0, **options)
    ASP.compute_sparse_masks()
    assert len(seen) == 1 and seen[0] is module[0].rows and module[0].rows.min() == 0
    assert [name for name, _ in module.named_buffers()] == ["0.__rows_mma_mask"]


@pytest.mark.parametrize(("kind", "late"), [(optim.Adam, False), (optim.Adafactor, True)])
def test_permutation_leaves_the_course_of_training_alone(kind, late):
    """With masks that keep everything, the module and its copies go on as an unpermuted twin does."""
    module, twin = network().double(), network().double()
    optimizer, other = kind(module.parameters(), 0.01), kind(twin.parameters(), 0.01)
    train(module, optimizer)
    train(twin, other)
    ema, masters = optim.swa_utils.AveragedModel(module), [p.detach().clone() for p in module.parameters()]
    ASP.init_model_for_pruning(module, torch.ones_like, 0)
    ASP.pruner.attach(masters)
    if not late:
        ASP.init_optimizer_for_pruning(optimizer)
    ASP.compute_sparse_masks()
    ASP.init_optimizer_for_pruning(optimizer)
    ASP.pruner.permutation.apply(ema)
    assert ASP.pruner.permutation
    assert all(map(torch.equal, [*masters, *ema.parameters()], [*module.parameters()] * 2))
    optimizer.step()
    other.step()
    torch.testing.assert_close(module.eval()(X.double()), twin.eval()(X.double()))


def test_state_without_axes_starts_afresh():
    module = network()
    train(module, optimizer := optim.LBFGS(module.parameters(), 0.1, max_iter=2))
    with pytest.warns(SecateurWarning, match="LBFGS.*afresh"):
        ASP.prune_trained_model(module, optimizer)
    train(module, optimizer)
    assert_masked(module, ASP.pruner)


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.zero_grad = inner, inner.param_groups, {}, inner.zero_grad

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, foreach=True),
        lambda p: optim.AdamW(p, weight_decay=0.1, fused=True),
        lambda p: Wrapper(optim.RMSprop(p, momentum=0.9)),
    ],
)
def test_masks_survive_optimizers_scalers_and_schedulers(make):
    module = network()
    optimizer, scaler = make(module.parameters()), torch.amp.GradScaler("cpu")
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]
    pruner = Pruner(module, optimizer, sparsity=0.5)
    schedulers.append(optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    for step in range(5):
        if step == 1:
            pruner.prune()
        version = module[3].weight._version
        optimizer.zero_grad()
        scaler.scale(module(X).square().mean() * (torch.inf if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
    assert_masked(module, pruner)
    assert module[3].weight._version > version and not module[3].weight.grad[~pruner.masks["3.weight"]].any()


def test_two_models_and_a_copy_keep_their_own_masks():
    sets = []
    for sparsity in 0.25, 0.75:
        optimizer = optim.Adam((module := network()).parameters())
        sets.append((module, optimizer, Pruner(module, optimizer, sparsity=sparsity)))
        sets[-1][2].prune()
    for (module, optimizer, pruner), sparsity in zip([*sets, copy.deepcopy(sets[0])], (0.25, 0.75, 0.25)):
        train(module, optimizer)
        assert_masked(module, pruner, sparsity)
    assert Pruner(copy.deepcopy(module), sparsity=0.9).sparsity == 0.25
    pruner.remove()
    network().load_state_dict(module.state_dict())
    train(module, optimizer)
    assert module[3].weight.all()


def test_masks_follow_the_module():
    pruner = Pruner(module := network(), sparsity=0.5)
    pruner.prune()
    module.type(torch.float64).to(memory_format=torch.channels_last)
    pruner.attach(optimizer := optim.SGD(module.parameters(), 0.1))
    train(module, optimizer)
    assert_masked(module, pruner)
    module.to("meta")
    pruner.apply_masks()
    assert all(mask.is_meta for mask in pruner.masks.values())
    with pytest.raises(SecateurError, match="meta device"):
        pruner.prune()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_export_has_the_zeros_and_not_the_masks():
    pruner = Pruner(module := network().eval(), sparsity=0.75)
    pruner.prune()
    torch.onnx.export(module, (X,), file := io.BytesIO(), dynamo=False)
    arrays = [onnx.numpy_helper.to_array(x) for x in onnx.load_from_string(file.getvalue()).graph.initializer]
    assert [(x == 0).mean() for x in arrays if x.ndim == 4] == [0.75, 0.75]


@pytest.mark.parametrize(("pattern", "final"), [("unstructured", 0.875), ("block4x1", 0.75), ("2:4", 0.5)])
def test_the_schedule_is_cubic_and_resumes(pattern, final):
    def start():
        optimizer = optim.Adam((module := network()).parameters())
        return module, optimizer, Pruner(module, optimizer, pattern=pattern, sparsity=final, schedule=range(2, 9, 2))

    module, optimizer, pruner = whole = start()
    seen = []
    train(module, optimizer, 5, lambda: (pruner.step(), seen.append(pruner.sparsity)))
    checkpoint = reloaded([part.state_dict() for part in whole])
    train(module, optimizer, 5, lambda: (pruner.step(), seen.append(pruner.sparsity)))
    assert seen == pytest.approx([final * (1 - (1 - min(n // 2, 4) / 4) ** 3) for n in range(1, 11)], abs=0.005)
    assert_masked(module, pruner, final)
    assert bool(pruner.permutation) == (pattern != "unstructured")

    for part, state in zip(resumed := start(), checkpoint):
        part.load_state_dict(state)
    train(*resumed[:2], 5, resumed[2].step)
    torch.testing.assert_close(resumed[0].state_dict(), module.state_dict(), rtol=0, atol=0)


def test_whole_channels_go_gradually_and_from_a_copy():
    optimizer = optim.Adam((module := network()).parameters())
    pruner = Pruner(module, optimizer, pattern="channel", sparsity=0.5, schedule=range(1, 5), include="3")
    pruner.attach(ema := copy.deepcopy(module))
    gone = []
    train(module, optimizer, 4, lambda: (pruner.step(), gone.append((module[3].weight == 0).all((0, 2, 3)).sum())))
    assert gone == [5, 7, 8, 8]
    assert_masked(ema, pruner)
    assert torch.equal(ema.get_buffer("3.__weight_mma_mask"), pruner.masks["3.weight"])


def test_a_transposed_convolution_is_pruned_along_its_inputs():
    layer = nn.ConvTranspose2d(16, 6, 2, groups=2)
    Pruner(layer, pattern="2:4", include="weight", permute=False).prune()
    assert ((layer.weight != 0).unflatten(0, (-1, 4)).sum(1) == 2).all()


def test_the_schedule_heads_for_a_speed_budget(tmp_path):
    def start():
        torch.manual_seed(0)
        module = nn.Sequential(
            nn.Conv2d(64, 128, 1), nn.ReLU(), nn.Conv2d(128, 128, 1), nn.ReLU(), nn.Conv2d(128, 8, 1)
        )
        example = torch.randn(1, 64, 28, 28)
        return module, Pruner(module, speedup=1.3, schedule=range(1, 3), example_inputs=example, profile=profile)

    Profile.host(1).write(profile := tmp_path / "profile.json")
    module, pruner = start()
    pruner.step()
    state, part = reloaded(pruner.state_dict()), pruner.sparsity
    pruner.step()
    assert state["budget"] and part == pytest.approx(0.875 * pruner.sparsity, abs=0.005)
    for name, (_, _, sparsity) in state["budget"].items():
        assert (module.get_parameter(name) == 0).float().mean() == pytest.approx(sparsity, abs=0.005)
    _, resumed = start()
    resumed.load_state_dict(state)
    resumed.step()
    assert resumed.sparsity == pruner.sparsity


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a sparsity"),
        ({"sparsity": 0.5, "speedup": 2}, "only one"),
        ({"sparsity": 0.5, "schedule": 100}, "rising range"),
        ({"sparsity": 0.5, "include": "9"}, "no layer '9'"),
        ({"pattern": "2:5", "include": "3"}, "do not divide by 5"),
        ({"sparsity": 0.5, "calibration": X}, "only to budget a speedup"),
        ({"sparsity": 0.5, "optimizer": nn.Linear(2, 2)}, "has no tensor"),
    ],
)
def test_a_wrong_request_leaves_the_module_alone(options, message):
    with pytest.raises(SecateurError, match=message):
        Pruner(module := network(), **options)
    assert module.state_dict().keys() == network().state_dict().keys() and not module._forward_pre_hooks


def test_the_digits_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "digits.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    scores = {line.split(":")[0]: float(line.split()[-1][:-1]) for line in lines if not line.startswith("[ASP]")}
    assert scores["compiled"] == scores["retrained"] > 95 and ASP.pruner.permutation and ASP.pruner.sparsity == 0.5
