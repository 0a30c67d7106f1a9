"""A ResNet on CIFAR-10. At full size it is ResNet-18, with the 3×3 first layer that small images call for."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from steepest.tasks.builtin.standard.data import cifar10_task
from steepest.tasks.task import Task


def normed_convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    """Build a convolution that is followed by batch normalization."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """Two convolutions and a skip connection. A block that adds channels also halves the image's sides."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first, self.second = normed_convolution(inputs, outputs, 3, stride), normed_convolution(outputs, outputs)
        self.skip = nn.Identity() if stride == 1 else normed_convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.second(self.first(images).relu()) + self.skip(images)).relu()


def resnet(widths: Sequence[int], first_stride: int) -> nn.Module:
    """Build a ResNet for ten classes, with a residual block for each of the `widths`."""
    return nn.Sequential(
        normed_convolution(3, widths[0], stride=first_stride),
        nn.ReLU(),
        *map(Residual, [widths[0], *widths], widths),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 10),
    )


def task(small: bool) -> Task:
    """Build the task of the `standard` suite, or with `small` that of `standard-small`."""
    if small:
        return cifar10_task(partial(resnet, [16, 32], 2), small, steps=400, batch_size=48, name="resnet")
    widths = [64, 64, 128, 128, 256, 256, 512, 512]
    return cifar10_task(partial(resnet, widths, 1), small, epochs=10, batch_size=256, name="resnet")
