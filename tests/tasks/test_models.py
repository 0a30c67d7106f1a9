import pytest
import torch
from torch import nn
from torch.nn import functional

from steepest.tasks.builtin import models
from steepest.tasks.builtin.transformer import CharacterTransformer
from steepest.tasks.builtin.vision import image_task, kernel_penalty
from steepest.tasks.image_folder.reading import ImageSet


def from_table(outline, channels, features):
    """Torch's own layers for the words of Soydaner's Tables 1 and 2, initialised as Keras does."""
    layers = []
    for kind, _, size in (word.partition("-") for word in outline.split()):
        if kind == "Conv":
            layers += [nn.Conv2d(channels, channels := int(size), 3, padding=1), nn.ReLU()]
        elif kind == "FC":
            layers += [nn.Flatten(), nn.Linear(features, features := int(size)), nn.ReLU()]
        else:
            layers += [{"MaxPool": nn.MaxPool2d(2), "UpSample": nn.Upsample(None, 2), "Dropout": nn.Dropout()}[kind]]
    for layer in layers:
        if hasattr(layer, "weight"):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers[:-1])


def assert_same_model(ours, theirs, inputs):
    def seeded(build):
        torch.manual_seed(0)
        model = build()
        outputs = model(inputs)
        return list(model.parameters()), [outputs, *torch.autograd.grad(outputs.square().sum(), model.parameters())]

    (weights, found), (expected_weights, expected) = seeded(ours), seeded(theirs)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def images(count=8, side=8, channels=3):
    pixels = torch.randint(256, (count, channels, side, side), generator=torch.Generator().manual_seed(0))
    return pixels.byte(), torch.arange(count) % 2


@pytest.mark.parametrize(
    ("depth", "convolutions", "dense"),
    [
        (1, "Conv-32 MaxPool Conv-64 MaxPool Conv-128 MaxPool", "FC-128 Dropout"),
        (
            2,
            "Conv-32 MaxPool Conv-64 MaxPool Conv-128 Conv-128 Conv-128 MaxPool",
            "FC-128 Dropout FC-256 Dropout",
        ),
        (
            3,
            "Conv-32 Conv-32 MaxPool Conv-64 Conv-64 MaxPool Conv-128 Conv-128 Conv-128 MaxPool",
            "FC-128 Dropout FC-256 Dropout",
        ),
    ],
)
def test_cnns_follow_table_1(depth, convolutions, dense):
    assert_same_model(
        lambda: models.cnn(depth, (1, 28, 28), 10),
        lambda: from_table(f"{convolutions} {dense} FC-10", 1, 128 * 3 * 3),
        images(2, 28, 1)[0] / 255,
    )


@pytest.mark.parametrize(("name", "code", "stated_size"), [("cae1", 4, 1024), ("cae2", 8, 2048)])
def test_autoencoders_follow_table_2(name, code, stated_size):
    build = image_task(ImageSet({"train": images()}, 2), name, name).model
    outline = f"Conv-32 MaxPool Conv-{code} MaxPool Conv-{code} UpSample Conv-32 UpSample Conv-3"
    face = images(1, 64)[0] / 255
    assert_same_model(build, lambda: from_table(outline, 3, 0).append(nn.Tanh()), face)
    assert build()[:2](face).numel() == stated_size


def test_penalty_of_a_new_cnn_is_that_of_glorot_kernels():
    torch.manual_seed(0)
    model = models.cnn(1, (1, 28, 28), 10)
    # A kernel has 9·i·o weights, each of variance 2 / (9i + 9o).
    expected = 1e-4 * sum(2 * i * o / (i + o) for i, o in [(1, 32), (32, 64), (64, 128)])
    assert kernel_penalty(model).item() == pytest.approx(expected, rel=0.02)
    kernel_penalty(model).backward()
    torch.testing.assert_close(model[0].weight.grad, 2e-4 * model[0].weight)
    assert model[0].bias.grad is None
    assert model[-1].weight.grad is None


def test_tato_task_has_the_printed_settings():
    torch.manual_seed(0)
    task = image_task(ImageSet({"train": images(side=28, channels=1)}, 10), "tato", "tato")
    model = task.model()
    assert (task.steps, task.batch_size, task.penalty) == (5000, 250, None)
    assert [tuple(p.shape) for p in model.parameters() if p.ndim > 1] == [
        (32, 1, 5, 5),
        (64, 32, 5, 5),
        (1024, 3136),
        (10, 1024),
    ]
    assert all((p == 0.1).all() for p in model.parameters() if p.ndim == 1)
    weights = model[-3].weight
    assert weights.abs().max() <= 0.2
    assert weights.std().item() == pytest.approx(0.1 * 0.8796, rel=0.01)  # a normal cut at two deviations


def test_denoising_noise_is_fixed_clipped_and_only_in_the_inputs():
    grey = torch.full((300, 1, 16, 16), 128, dtype=torch.uint8), torch.zeros(300)
    first, second = (image_task(ImageSet({"train": grey, "test": grey}, 1), "cae1-denoising", "noisy") for _ in "12")
    noisy, clean = first.prepare(first.train)
    expected = (128 / 255 + 0.25 * torch.randn(10**6, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    assert (clean == 128 / 255).all()
    assert noisy.mean().item() == pytest.approx(expected.mean().item(), abs=0.005)
    assert noisy.std().item() == pytest.approx(expected.std().item(), rel=0.01)
    assert torch.equal(first.test[0], second.test[0])
    assert not torch.equal(first.test[0], first.train[0])


def test_transformer_cannot_see_the_character_it_predicts():
    torch.manual_seed(0)
    model, text = CharacterTransformer(20), torch.randint(20, (2, 64))
    edited = torch.cat([text[:, :40], (text[:, 40:] + 1) % 20], dim=1)
    torch.testing.assert_close(model(text)[:, :40], model(edited)[:, :40])
    assert functional.l1_loss(model(text)[:, 40], model(edited)[:, 40]) > 0.01
