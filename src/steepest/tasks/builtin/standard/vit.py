"""A vision transformer on CIFAR-10, which reads patches of 4×4 pixels and averages over them at the end."""

from functools import partial

from torch import Tensor, nn

from steepest.tasks.builtin.standard.data import cifar10_task
from steepest.tasks.builtin.transformer import Block
from steepest.tasks.task import Task

PATCH = 4


class VisionTransformer(nn.Module):
    """Turns square RGB images into logits for ten classes."""

    def __init__(self, side: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Linear(3 * PATCH**2, width)
        self.positions = nn.Embedding((side // PATCH) ** 2, width)
        self.blocks = nn.Sequential(*(Block(width, heads, causal=False) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, images: Tensor) -> Tensor:
        patches = nn.functional.pixel_unshuffle(images, PATCH).flatten(2).transpose(1, 2)
        return self.head(self.blocks(self.patches(patches) + self.positions.weight).mean(1))


def task(small: bool) -> Task:
    """Build the task of the `standard` suite, or with `small` that of `standard-small`."""
    if small:
        model = partial(VisionTransformer, side=16, width=32, heads=2, depth=2)
        return cifar10_task(model, small, steps=400, batch_size=32, clip=1.0, name="vit")
    model = partial(VisionTransformer, side=32, width=192, heads=3, depth=6)
    return cifar10_task(model, small, epochs=15, batch_size=256, clip=1.0, name="vit")
