"""Parameter groups that keep weight decay off biases and normalisation layers."""

from torch import nn

from steepest.optim.base import Group
from steepest.optim.engine import layout

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


def is_bias_or_norm(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    is_vector = param.ndim < 2 and not nn.parameter.is_lazy(param)  # a lazy one has one axis until the first batch
    return is_vector or isinstance(module, _NORMS) or "bias" in name.split("_")


def parameter_groups(model: nn.Module) -> list[Group]:
    """The trainable parameters: first the weights, then biases and norms with `weight_decay=0`.

    Any parameter with fewer than two axes counts as a bias or a norm's scale. An empty group is left out.
    """
    if any(map(layout.is_flattened, model.parameters())):
        raise TypeError(
            "weights cannot be told from biases once FullyShardedDataParallel has flattened them: "
            "make the groups before wrapping the model, or use fully_shard"
        )
    spared = {
        param
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if is_bias_or_norm(module, name, param)
    }
    trainable = [param for param in model.parameters() if param.requires_grad]
    groups: list[Group] = [
        {"params": [param for param in trainable if param not in spared]},
        {"params": [param for param in trainable if param in spared], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
