"""The standard suite, on small files made here and an untrained BERT."""

import pickle
import string
import struct
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from steepest.errors import SteepestError
from steepest.tasks.builtin.standard import data, finetune, resnet, tabular
from steepest.tasks.catalog import SUITES, builtin_task


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("STEEPEST_DATA", str(tmp_path))
    random = np.random.default_rng(0)
    (cifar := tmp_path / "cifar10" / "cifar-10-batches-bin").mkdir(parents=True)
    for name in "test_batch", *(f"data_batch_{number}" for number in range(1, 6)):
        records = random.integers(256, size=(20, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(cifar / f"{name}.bin")
    (tmp_path / "mnist").mkdir()
    for split in "train", "t10k":
        (tmp_path / "mnist" / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, 100, 28, 28) + random.bytes(100 * 784)
        )
        (tmp_path / "mnist" / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 100) + bytes(100))
    # Each speaker says only their own letter, and the later ones talk more.
    speeches = [f"{letter.upper()}:\n{f'{letter} ' * (44 + n)}" for n, letter in enumerate("abcdefghijkl")] * 3
    (tmp_path / "tinyshakespeare.txt").write_text("\n\n".join(speeches))


@pytest.fixture
def bert(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase]))
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=40, initializer_range=1.0, **sizes)).save_pretrained(
        tmp_path
    )
    monkeypatch.setattr(finetune, "SMALL_ENCODER", tmp_path)
    monkeypatch.setattr(finetune, "ENCODER", tmp_path)


@pytest.mark.usefixtures("files", "bert")
@pytest.mark.parametrize("suite", SUITES)
def test_every_weight_of_every_task_takes_part(suite):
    builders = builtin_task(suite)
    assert list(builders) == ["gpt", "resnet", "vit", "autoencoder", "tabular", "finetune"]
    for name, build in builders.items():
        task = build()
        assert task.name == name
        assert min(len(split[0]) for split in (task.train, task.val, task.test)) > 0
        batch = (task.prepare or tuple)([column[:2] for column in task.train])
        inputs, targets = task.augment(batch, torch.Generator()) if task.augment else batch
        model = pickle.loads(pickle.dumps(task.model))()  # as a worker gets it
        gradients = torch.autograd.grad(task.loss(model(inputs), targets), list(model.parameters()))
        assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.usefixtures("files", "bert")
def test_the_small_encoders_stored_outputs_are_those_of_the_whole():
    def outputs(task):
        torch.manual_seed(0)
        return task.model().eval()(task.test[0])

    torch.testing.assert_close(outputs(finetune.task(small=True)), outputs(finetune.task(small=False)))


@pytest.mark.usefixtures("files", "bert")
def test_passages_are_of_the_ten_who_say_most_and_never_name_them():
    task = finetune.task(small=False)
    tokens, labels = task.train
    assert labels.unique().tolist() == list(range(10))
    assert (tokens[:, 1:-1] == labels[:, None] + 6).all()  # the letters c to l
    assert (tokens[:, [0, -1]] == torch.tensor([2, 3])).all()
    assert set(task.model().parameters()).isdisjoint(task.model().parameters())


def test_a_missing_library_is_named_before_any_task_is_built(monkeypatch, files):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SteepestError, match=r"standard extra.*transformers"):
        builtin_task("standard-small")


def test_splits_share_no_row_and_keep_their_labels():
    splits = data.split_off((torch.arange(50), -torch.arange(50)), 5, 10)
    inputs, targets = map(torch.cat, zip(*splits, strict=True))
    assert [len(split[0]) for split in splits] == [35, 5, 10]
    assert (sorted(inputs.tolist()), (-targets).tolist()) == (list(range(50)), inputs.tolist())


def test_an_augmented_image_is_a_crop_of_the_padded_one_or_its_mirror():
    image = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))
    padded = functional.pad(image, (4, 4, 4, 4))
    crops = torch.stack([padded[:, y : y + 8, x : x + 8] for y in range(9) for x in range(9)])
    drawn, _ = data.shift_and_flip((image.expand(2000, -1, -1, -1), None), torch.Generator().manual_seed(0))
    assert drawn.unique(dim=0).equal(torch.cat([crops, crops.flip(3)]).unique(dim=0))


def test_the_full_resnet_has_the_weights_of_resnet_18(files):
    # torchvision's has 11,689,512, with a 7×7 first layer and 1,000 classes.
    expected = 11_689_512 - 64 * 3 * (49 - 9) - 513 * (1000 - 10)
    assert sum(weight.numel() for weight in resnet.task(small=False).model().parameters()) == expected


def test_a_diamonds_price_follows_from_its_columns():
    task = tabular.task(small=True)
    weights = torch.linalg.pinv(task.train[0].double(), rtol=1e-5).float() @ task.train[1]
    assert functional.mse_loss(task.test[0] @ weights, task.test[1]) < 0.03 * task.test[1].var()
