"""Which tensors get a matrix rule."""

import copy
import pickle

import pytest
import torch
from optim_catalog import CLASSES, MATRIX, assert_close, assert_equal, make_params, noise, train, trajectory, values
from torch import nn

from steepest import optim
from steepest.optim import groups


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.ones(part)) if isinstance(part, tuple) else part)


class GraphLayer(Holder):
    def propagate(self):
        """What torch_geometric's layers have."""


def graph_layer(inputs, outputs, kind=Holder):
    return kind(lin_l=Holder(weight=(outputs, inputs), bias=(outputs,)), lin_r=Holder(weight=(outputs, inputs)))


def block():
    return Holder(up=nn.Linear(4, 8), down=nn.Linear(8, 4))


def mixed():
    return Holder(
        table=nn.Embedding(5, 4),
        stem=nn.Conv2d(2, 3, 2),
        conv=nn.Conv1d(3, 3, 2),
        norm=nn.LayerNorm((2, 2)),
        scale=Holder(gamma=(1, 3, 1, 1), row=(1, 4), positions=(1, 6, 4)),
        mixture=Holder(w=(3, 4, 4)),
        hidden=nn.Linear(4, 4),
        last=nn.Linear(4, 2),
    )


HIDDEN = {"conv.weight", "mixture.w", "hidden.weight"}
MODELS = {
    "mixed": (mixed, HIDDEN),
    "one layer": (lambda: nn.Linear(4, 3), set()),
    "square layers": (lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {"0.weight"}),
    "one output": (lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), {"0.weight"}),
    "two heads": (lambda: Holder(a=nn.Linear(3, 8), policy=nn.Linear(8, 4), value=nn.Linear(8, 1)), {"a.weight"}),
    "head first": (lambda: Holder(head=nn.Linear(8, 2), body=nn.Linear(4, 8)), {"body.weight"}),
    "no head": (
        lambda: Holder(table=nn.Embedding(9, 4), blocks=nn.ModuleList([block(), block()])),
        {f"blocks.{i}.{part}.weight" for i in (0, 1) for part in ("up", "down")},
    ),
    "generator": (
        lambda: nn.Sequential(nn.Linear(4, 8), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 3, 1)),
        {"0.weight", "1.weight"},
    ),
    "graph": (lambda: Holder(a=graph_layer(5, 8), b=graph_layer(8, 3)), {"a.lin_l.weight", "a.lin_r.weight"}),
    "graph of many classes": (
        lambda: Holder(a=graph_layer(5, 8, GraphLayer), b=graph_layer(8, 40, GraphLayer)),
        {"a.lin_l.weight", "a.lin_r.weight"},
    ),
    "weight norm": (
        lambda: nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)) for _ in range(3))),
        {"1.parametrizations.weight.original1"},
    ),
}
WAYS = {
    "model": lambda build, model: build(model),
    "named": lambda build, model: build(model.named_parameters()),
    "bare": lambda build, model: build(model.parameters()),
    "groups": lambda build, model: build([{"params": [param]} for param in reversed(list(model.parameters()))]),
    "groups and model": lambda build, model: build(optim.parameter_groups(model), model=model),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", MODELS)
def test_only_hidden_matrices_are_orthogonalised(case, way):
    make, expected = MODELS[case]
    model = make()
    optimizer = WAYS[way](optim.Muon, model)
    train(optimizer, list(model.parameters()), 1)
    assert {name for name, p in model.named_parameters() if "momentum_buffer" in optimizer.state[p]} == expected
    assert set(optimizer.choice().matrices) == expected


@pytest.mark.parametrize("name", MATRIX)
def test_every_matrix_rule_makes_the_same_choice_and_shows_it(name):
    model = mixed()
    choice = CLASSES[name](model).choice()
    assert CLASSES[name].takes_model
    assert set(choice.matrices) == HIDDEN
    assert choice.matrix_share == (18 + 48 + 16) / sum(param.numel() for param in model.parameters())
    assert ["mixture.w", "3×4×4", "stack", name] in [line.split() for line in str(choice).splitlines()]
    assert CLASSES[name](nn.Linear(3, 2)).choice().matrix_share == 0


def test_the_models_of_transformers_and_peft():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 50, "num_key_value_heads": 2}

    def roles(model):
        return {tensor.name: tensor.role for tensor in optim.Muon(model.named_parameters()).choice().tensors}

    found = roles(transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)))
    assert (found["lm_head.weight"], found["model.embed_tokens.weight"]) == ("output", "embedding")
    assert {role for name, role in found.items() if "experts" in name} == {"stack"}
    assert {role for name, role in found.items() if "self_attn" in name} == {"matrix"}

    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["down_proj", "embed_tokens"])
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**sizes))
    found = roles(peft.get_peft_model(model, adapters))
    for part, role in {"score": "output", "embed_tokens": "embedding", "down_proj": "matrix"}.items():
        assert {own for name, own in found.items() if part in name} == {role}


def test_without_a_model_names_and_shapes_decide():
    shapes = {"wte.weight": (5, 4), "a.weight": (4, 4), "experts.w": (2, 4, 4), "b": (2, 32, 32), "c": (4, 4, 3)}
    optimizer = optim.Muon(zip(shapes, make_params(shapes.values()), strict=True))
    assert [tensor.role for tensor in optimizer.choice().tensors] == ["embedding", "matrix", "stack", "stack", "matrix"]


def test_a_plain_list_of_matrices_is_taken_as_torch_takes_it():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    assert optim.Muon([layer.weight for layer in model]).choice().matrix_share == 1


def test_the_user_can_overrule_the_choice():
    model = mixed()
    chosen = optim.SOAP(model, roles={"last.*": "matrix", "conv.weight": "other"}).choice().matrices
    assert set(chosen) == HIDDEN - {"conv.weight"} | {"last.weight"}
    for key in ("matrix_rule", "use_muon"):
        own = [{"params": model.last.parameters(), key: True}, {"params": model.hidden.parameters(), key: False}]
        assert optim.Muon(own).choice().matrices == ("last.weight",)
    with pytest.raises(ValueError, match="matches no parameter"):
        optim.Muon(model, roles={"lsat.*": "matrix"})
    with pytest.raises(ValueError, match="Invalid role"):
        optim.Muon(model, roles={"last.*": "muon"})


def test_parameters_added_later_are_judged_by_their_place_in_the_model():
    model = mixed()
    optimizer = optim.Muon(model.hidden.parameters())
    optimizer.add_param_group({"params": [model.table.weight, model.conv.weight]})
    optimizer.param_groups[0]["params"].append(model.last.weight)
    assert optimizer.choice().matrices == ("hidden.weight", "conv.weight")


@pytest.mark.parametrize("name", MATRIX)
def test_stacked_experts_step_as_separate_matrices(name, float64):
    stack, apart = nn.Parameter(noise((3, 4, 4), 0)), [nn.Parameter(part) for part in noise((3, 4, 4), 0)]
    optimizers = [CLASSES[name]([("experts", stack)]), CLASSES[name](apart)]
    for step in range(1, 23):
        stack.grad = noise(stack.shape, step) * torch.tensor([1, 10, 0.1]).view(3, 1, 1)
        for param, grad in zip(apart, stack.grad, strict=True):
            param.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    assert_close(stack, torch.stack(apart), 1e-9)


def test_a_groups_betas_and_eps_reach_adamw(float64):
    settings = {"betas": (0.5, 0.6), "eps": 0.1}
    ours = trajectory(lambda params: optim.Muon([{"params": params, **settings}]), shapes=[(5,)])
    assert_close(ours, trajectory(torch.optim.AdamW, shapes=[(5,)], weight_decay=0.1, **settings), 1e-12)


@pytest.mark.parametrize(
    ("name", "written_down"), [*((name, True) for name in MATRIX), ("Muon", False), ("SOAP", False)]
)
def test_a_checkpoint_keeps_its_choice(name, written_down):
    model = mixed()
    saver = CLASSES[name](model, roles={"stem.weight": "matrix", "mixture.w": "matrix", "hidden.weight": "other"})
    train(saver, list(model.parameters()), 3)
    twin, saved = copy.deepcopy(model), saver.state_dict()
    if not written_down:  # as in release 0.1
        for group in saved["param_groups"]:
            del group["roles"]
    loader = CLASSES[name](twin)
    loader.load_state_dict(saved)
    assert loader.choice() == saver.choice() == pickle.loads(pickle.dumps(saver)).choice()
    train(saver, list(model.parameters()), 2, start=3)
    assert_equal(train(loader, list(twin.parameters()), 2, start=3), values(model.parameters()))


def test_muon_groups_a_model_as_the_checkpoints_of_release_01_do():
    model = mixed()
    names = {param: name for name, param in model.named_parameters()}
    first, second, _ = ([names[param] for param in group["params"]] for group in optim.Muon(model).param_groups)
    assert (first[:2], second) == (["stem.weight", "conv.weight"], ["table.weight", "last.weight"])


def test_gains_with_axes_of_length_one_are_spared_decay_and_narrow_layers_are_not():
    model = Holder(
        scale=Holder(gamma=(1, 3, 1, 1), row=(1, 4), weight=(3, 1, 1)),
        normed=nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 1)),
        narrow=nn.Sequential(nn.Linear(1, 4, bias=False), nn.Conv1d(4, 1, 1, bias=False)),
    )
    names = {param: name for name, param in model.named_parameters()}
    decayed, _ = ([names[param] for param in group["params"]] for group in optim.parameter_groups(model))
    assert decayed == ["normed.parametrizations.weight.original1", "narrow.0.weight", "narrow.1.weight"]


@pytest.mark.parametrize("build", [optim.Muon, optim.SOAP, lambda model: optim.AdamW(optim.parameter_groups(model))])
def test_a_checkpoint_from_before_gains_were_spared_goes_on_with_its_own_groups(build, monkeypatch):
    model = mixed()
    with monkeypatch.context() as patch:
        patch.setattr(groups, "_is_gain", lambda *_: False)
        saver = build(model)
    train(saver, list(model.parameters()), 3)
    twin = copy.deepcopy(model)
    loader = build(twin)
    assert len(loader.param_groups[-1]["params"]) == len(saver.param_groups[-1]["params"]) + 2
    loader.load_state_dict(saver.state_dict())
    assert_equal(train(loader, list(twin.parameters()), 2, start=3), train(saver, list(model.parameters()), 2, start=3))


def test_copies_of_a_models_weights_are_matched_by_name_or_refused():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    copies = {name: param.detach().clone() for name, param in model.named_parameters()}
    assert optim.Muon(copies.items(), model=model).choice().matrices == ("1.weight",)
    with pytest.raises(ValueError, match=r"model= does not hold the parameter of shape \(9, 4\)"):
        optim.Muon(copies.values(), model=model)

    optimizer = optim.Muon([*model.parameters(), torch.ones(())], model=model)  # A loss may have a scale of its own.
    with pytest.raises(ValueError, match="does not hold"):
        optimizer.add_param_group({"params": [torch.ones(4, 4)]})
    optimizer.add_param_group({"params": [torch.ones(4, 4)], "matrix_rule": False})
    optimizer.add_param_group({"params": model.append(nn.Embedding(3, 4))[-1].parameters()})
    assert [tensor.role for tensor in optimizer.choice().tensors[-3:]] == ["vector", "other", "embedding"]
