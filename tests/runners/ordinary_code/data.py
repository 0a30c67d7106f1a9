"""Data that changes as training goes on. A bare data set is one batch, so its order does not matter."""

import torch
from common import LATE, Net, blobs, cross_entropy, kind
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

READ_ONCE = "reading the data once"
SCALE = 1.0


class Scaled(Dataset):
    def __init__(self):
        (self.x, self.y), self.scale = blobs(12, 4), 1.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.scale * self.x[row], self.y[row]


@kind({READ_ONCE: True, "stacks": True})
def data_set_with_a_cache():
    class Cached(Scaled):
        cache = {}  # noqa: RUF012

        def __getitem__(self, row):
            return self.cache.setdefault(row, super().__getitem__(row))

    return {"train": Cached()}


@kind({READ_ONCE: False, "stacks": True})
def curriculum_by_set_epoch():
    class Curriculum(Scaled):
        def set_epoch(self, epoch):
            self.scale = 1 + (epoch >= LATE)

    return {"train": Curriculum()}


@kind({READ_ONCE: False})
def data_set_that_counts_its_readings():
    class Counting(Scaled):
        readings = 0

        def __getitem__(self, row):
            self.scale, self.readings = 1 + (self.readings >= LATE * len(self)), self.readings + 1
            return super().__getitem__(row)

    return {"train": Counting()}


def _relabelling(change):
    data = Scaled()

    def batch_loss(model, batch):
        if model.steps >= LATE:
            change(model, data)
        return cross_entropy(model(batch[0]), batch[1])

    return {"train": data, "model": Net, "batch_loss": batch_loss}


@kind({READ_ONCE: False})
def pseudo_labels_written_into_the_data_set():
    return _relabelling(lambda model, data: data.y.copy_(model.head(model.features(data.x)).argmin(1)))


@kind(trials=10)
def curriculum_that_only_good_runs_reach():
    def harden(model, data):
        if cross_entropy(model.head(model.features(data.x)), data.y) < 0.25:
            data.scale = 0.5

    return _relabelling(harden)


@kind(trials=10, workers=1)
def the_same_curriculum_in_workers():
    return curriculum_that_only_good_runs_reach()


@kind(trials=10)
def the_same_curriculum_in_a_global():
    class Levelled(Scaled):
        def __getitem__(self, row):
            return SCALE * self.x[row], self.y[row]

    def harden(model, copy):
        global SCALE
        if cross_entropy(model.head(model.features(copy.x)), copy.y) < 0.25:
            SCALE = 0.5

    return _relabelling(harden) | {"train": Levelled()}


@kind({READ_ONCE: True})
def model_that_asks_the_data_set_for_its_size():
    data = Scaled()
    return {"train": data, "model": lambda: Net(torch.nn.Linear(len(data[0][0]), 8))}


@kind({"stacks": True})
def sampler_that_widens():
    class Widening:
        passes = 0

        def __len__(self):
            return 12

        def __iter__(self):
            self.passes += 1
            return (row % (4 + self.passes) for row in range(12))

    return {"train": DataLoader(Scaled(), batch_size=6, sampler=Widening())}


@kind({"stacks": False})
def sampler_that_follows_the_losses():
    data, losses = Scaled(), torch.arange(12.0)

    class Hardest:
        def __len__(self):
            return 6

        def __iter__(self):
            return iter(losses.topk(6).indices.tolist())

    def batch_loss(model, batch):
        if model.is_late:
            losses.copy_(cross_entropy(model.head(model.features(data.x)), data.y, reduction="none").detach())
        return cross_entropy(model(batch[0]), batch[1])

    return {"train": DataLoader(data, batch_size=6, sampler=Hardest()), "batch_loss": batch_loss}


@kind({"stacks": True, "workers": True}, workers=1)
def collator_that_masks_more_and_more():
    class Masking:
        calls = 0

        def __call__(self, examples):
            self.calls += 1
            x, y = default_collate(examples)
            return x * (torch.arange(6) >= self.calls - LATE), y

    return {"train": DataLoader(Scaled(), batch_size=4, collate_fn=Masking())}


@kind({"stacks": True})
def stream_that_keeps_its_place():
    class Stream(IterableDataset):
        place, data = 0, TensorDataset(*blobs(50, 5))

        def __iter__(self):
            while True:
                self.place += 1
                yield self.data[self.place % 50]

    return {"train": DataLoader(Stream(), batch_size=6)}


@kind({"stacks": True})
def batches_changed_in_place():
    batches = [blobs(12, 4), blobs(12, 5)]
    return {"train": lambda seed: batches, "augment": lambda batch, _: (batch[0].mul_(1.1), batch[1])}


@kind({"stacks": True})
def running_normaliser_in_prepare():
    mean = torch.zeros(6)
    return {"prepare": lambda batch: (batch[0] - mean.lerp_(batch[0].mean(0), 0.2), batch[1])}
