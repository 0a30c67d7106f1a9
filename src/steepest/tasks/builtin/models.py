"""The networks of Soydaner (2020) and of Tato and Nkambou (2018), for images of any size."""

from collections.abc import Sequence

from torch import nn

from steepest.tasks.builtin.layers import Convolution, PooledConvolution, UpsampledConvolution

Shape = tuple[int, int, int]  # channels, height, width


def _classifier(
    shape: Shape, classes: int, blocks: Sequence[Sequence[int]], hidden: Sequence[int], kernel: int, dropout: float
) -> nn.Sequential:
    """Blocks of convolutions, each ended by a max-pool, and then dense layers. The outputs are logits."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for *unpooled, last in blocks:
        for filters in unpooled:
            layers += [Convolution(channels, filters, kernel), nn.ReLU()]
            channels = filters
        layers.append(PooledConvolution(channels, last, kernel))
        channels, height, width = last, height // 2, width // 2
    layers.append(nn.Flatten())
    features = channels * height * width
    for units in hidden:
        layers += [nn.Linear(features, units), nn.ReLU()]
        if dropout:
            layers.append(nn.Dropout(dropout))
        features = units
    return nn.Sequential(*layers, nn.Linear(features, classes))


def _weighted_layers(model: nn.Module) -> list[nn.Conv2d | nn.Linear]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def _initialised_as_in_keras(model: nn.Sequential) -> nn.Sequential:
    for layer in _weighted_layers(model):
        assert layer.bias is not None
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return model


def cnn(depth: int, shape: Shape, classes: int) -> nn.Sequential:
    """CNN-1, CNN-2 or CNN-3 of Soydaner's Table 1."""
    blocks, hidden = {
        1: ([[32], [64], [128]], [128]),
        2: ([[32], [64], [128, 128, 128]], [128, 256]),
        3: ([[32, 32], [64, 64], [128, 128, 128]], [128, 256]),
    }[depth]
    return _initialised_as_in_keras(_classifier(shape, classes, blocks, hidden, kernel=3, dropout=0.5))


def autoencoder(code_channels: int, channels: int) -> nn.Sequential:
    """CAE-1 (4 code channels) or CAE-2 (8) of Soydaner's Table 2. The sides of an image must be multiples of four."""
    encoder = [PooledConvolution(channels, 32), PooledConvolution(32, code_channels)]
    decoder = [
        *(Convolution(code_channels, code_channels), nn.ReLU()),
        *(UpsampledConvolution(code_channels, 32), nn.ReLU()),
        *(UpsampledConvolution(32, channels), nn.Tanh()),
    ]
    return _initialised_as_in_keras(nn.Sequential(*encoder, *decoder))


def tato_cnn(shape: Shape, classes: int) -> nn.Sequential:
    """Tato and Nkambou's CNN. Like TensorFlow's, its truncated normal weights lie within two standard deviations."""
    model = _classifier(shape, classes, [[32], [64]], [1024], kernel=5, dropout=0)
    for layer in _weighted_layers(model):
        assert layer.bias is not None
        nn.init.trunc_normal_(layer.weight, std=0.1, a=-0.2, b=0.2)
        nn.init.constant_(layer.bias, 0.1)
    return model
