"""Parameter groups that keep weight decay off biases, normalisation layers and other gains."""

from collections.abc import Callable

from torch import Tensor, nn

from steepest.optim.arguments import Group
from steepest.optim.base import ModelGroups
from steepest.optim.engine import layout

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)
_WEIGHT_NORM_GAINS = ("weight_g", "original0")


def parameter_groups(model: nn.Module) -> list[Group]:
    """Group a model's trainable parameters: first the weights, then biases, norms and gains with `weight_decay=0`.

    For example, `torch.optim.AdamW(parameter_groups(model), weight_decay=0.1)`. A parameter with at most one axis
    longer than 1 counts as a bias or a gain, unless it is a layer's weight. An empty group is left out.

    Args:
        model: The model, before `FullyShardedDataParallel` has wrapped it.
    """
    return split_groups(model, lambda weights: [weights])


def split_groups(model: nn.Module, split: Callable[[list[Tensor]], list[list[Tensor]]]) -> list[Group]:
    """Make `parameter_groups(model)`, with the weights in the groups that `split(weights)` gives."""
    if any(map(layout.is_flattened, model.parameters())):
        raise TypeError(
            "weights cannot be told from biases once FullyShardedDataParallel has flattened them: "
            "make the groups before wrapping the model, or use fully_shard"
        )
    owned = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    vectors = {param for module, name, param in owned if is_bias_or_norm(module, name, param)}
    gains = {param for module, name, param in owned if _is_gain(module, name, param)}
    trainable = [param for param in model.parameters() if param.requires_grad]

    def groups_sparing(spared: set[nn.Parameter]) -> list[Group]:
        groups: list[Group] = [{"params": part} for part in split([p for p in trainable if p not in spared])]
        groups.append({"params": [param for param in trainable if param in spared], "weight_decay": 0.0})
        return [group for group in groups if group["params"]]

    groups = ModelGroups(groups_sparing(vectors | gains))
    groups.former = [group["params"] for group in groups_sparing(vectors)]
    return groups


def is_bias_or_norm(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    """Tell whether `module`'s parameter of this name is a vector, a bias or part of a normalisation layer."""
    is_vector = param.ndim < 2 and not nn.parameter.is_lazy(param)  # A lazy one has one axis until the first batch.
    return is_vector or isinstance(module, _NORMS) or "bias" in name.split("_")


def _is_gain(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    """A gain may have extra axes of length one, but so may the weight of a layer with one input or output."""
    if nn.parameter.is_lazy(param) or sum(size > 1 for size in param.shape) > 1:
        return False
    holds_weights = isinstance(module, nn.modules.conv._ConvNd | nn.utils.parametrize.ParametrizationList)
    return name in _WEIGHT_NORM_GAINS or not (holds_weights or (param.ndim == 2 and "weight" in name.split("_")))
