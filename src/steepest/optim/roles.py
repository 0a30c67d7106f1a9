"""What each of a model's tensors is for, which decides whether it gets a matrix rule."""

import gc
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor, nn

from steepest.optim.groups import is_bias_or_norm

Role: TypeAlias = Literal["matrix", "stack", "embedding", "input", "output", "vector", "other"]
MATRIX_ROLES = ("matrix", "stack")

# Adapters, parametrisations and wrappers put these parts between a layer's name and its tensor's.
_WRAPPING = re.compile(
    r"\.(modules_to_save|lora_\w+|ia3_l|trainable_tokens_\w+)\.\w+"
    r"|\.(base_layer|original_module|token_adapter|parametrizations\.\w+|_orig_mod|_\w+_wrapped_module)\b"
)
_EMBEDDING = re.compile(r"embed\w*$|(^|_)(embs?|tokens?)$|^(wte|wpe)$", re.IGNORECASE)
_HEAD = re.compile(r"^(head|lm_head|classifier|score|logits|readout|qa_outputs|embed_out)$", re.IGNORECASE)
_CONVOLUTION = nn.modules.conv._ConvNd
# Images have this many channels at most, and a convolution's window is shorter than an expert's side.
_COLOURS, _EXPERT_SIDE = 4, 32


class NamedRole(NamedTuple):
    """A parameter's name and role in its model."""

    name: str
    role: Role


Finding = NamedRole  # Optimizers that release 0.2 pickled whole refer to this name.


class _Weight(NamedTuple):
    """A tensor that may be a layer's matrix."""

    param: Tensor
    layer: str
    convolves: bool

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths of the layer's output and input. A lazy layer has none yet."""
        return (0, 0) if nn.parameter.is_lazy(self.param) else tuple(self.param.shape[:2])


def role_by_name(param: Tensor, name: str, convolves: bool | None = None) -> Role:
    """Give a tensor's role as far as its name and shape tell it. The name may be empty."""
    *_, layer, own = ["", *_WRAPPING.sub("", f".{name}").split(".")]
    label = layer if own.startswith(("weight", "original")) else own
    lazy = nn.parameter.is_lazy(param)
    if not lazy and (param.ndim < 2 or not param.numel()):
        return "vector"
    if param.is_complex() or own == "A_log":  # `A_log` holds a state-space layer's rates of decay.
        return "other"
    if _HEAD.search(label):
        return "output"
    if _EMBEDDING.search(label):
        return "embedding"
    if lazy:
        return "matrix"
    if len(param) == 1 or sum(size > 1 for size in param.shape) < 2:
        return "vector"
    if param.ndim != 3 or convolves or "conv" in label.lower():
        return "matrix"
    return "stack" if convolves is False or "expert" in name or min(param.shape[1:]) >= _EXPERT_SIDE else "matrix"


def survey(model: nn.Module) -> dict[Tensor, NamedRole]:
    """Find the role of each of the model's parameters, frozen ones too."""
    modules = dict(model.named_modules(prefix="model", remove_duplicate=False))
    found: dict[Tensor, NamedRole] = {}
    weights: list[_Weight] = []
    for path, module in modules.items():
        for own, param in module.named_parameters(recurse=False):
            layer = _WRAPPING.sub("", f"{path}.{own}.").rstrip(".")
            layer = layer if layer in modules else layer.rpartition(".")[0]
            owners = (module, modules.get(layer), getattr(modules.get(layer), "base_layer", None))
            convolves = any(isinstance(owner, _CONVOLUTION) for owner in owners)
            name = f"{path}.{own}".removeprefix("model.")
            role = role_by_name(param, name, convolves)
            if is_bias_or_norm(module, own, param):
                role = "vector"
            elif any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners):
                role = "embedding"
            elif role in ("matrix", "output") or isinstance(module, nn.Linear | _CONVOLUTION):
                weights.append(_Weight(param, layer, convolves))
            if param not in found or (found[param].role in MATRIX_ROLES and role not in MATRIX_ROLES):  # It is tied.
                found[param] = NamedRole(name, role)

    heads = [weight for weight in weights if found[weight.param].role == "output"]
    ends: dict[str, Role] = dict.fromkeys(_input_layers(weights), "input")
    ends |= dict.fromkeys(_output_layers(weights, heads, modules), "output")
    for param, layer, _ in weights:
        if layer in ends and found[param].role != "embedding":
            found[param] = found[param]._replace(role=ends[layer])
    return found


def _input_layers(weights: list[_Weight]) -> list[str]:
    """Find the first convolution, unless it comes after other layers and is too wide to be reading an image."""
    first = next((weight for weight in weights if weight.convolves), None)
    if first is None:
        return []
    reads_image = 0 < first.widths[1] <= _COLOURS and first.param.ndim > 3
    return [first.layer] if first is weights[0] or reads_image else []


def _output_layers(weights: list[_Weight], heads: list[_Weight], modules: dict[str, nn.Module]) -> list[str]:
    """Find the last layer defined and those that stand beside it, unless it is plainly inside the model."""
    firsts: dict[str, _Weight] = {}
    for weight in weights:  # An adapter's matrices follow their layer's own.
        firsts.setdefault(weight.layer, weight)
    if not firsts:
        return []
    *earlier, last = firsts.values()
    outputs, inputs = last.widths
    parent = last.layer.rpartition(".")[0]
    if hasattr(modules.get(parent), "propagate"):  # A graph convolution sums several linear maps.
        return [layer for layer in firsts if layer.startswith(f"{parent}.")]
    if all(head.layer != last.layer for head in heads):
        feeds_a_head = any(head.widths[1] == outputs for head in heads)
        repeats = any(_in_any_block(own) == _in_any_block(last) for own in earlier)
        if outputs and (feeds_a_head or repeats):
            return []
    read = {weight.widths[1] for weight in earlier}
    layers = [last.layer]
    for weight in reversed(earlier):  # Other heads are narrow maps of the same features that no layer reads.
        width, features = weight.widths
        if features != inputs or width >= features or width in read or weight.convolves != last.convolves:
            break
        layers.append(weight.layer)
    return layers


def _in_any_block(weight: _Weight) -> tuple[str, tuple[int, ...]]:
    return re.sub(r"\.\d+\.", ".*.", weight.layer), weight.widths


def models_holding(params: Collection[Tensor]) -> list[nn.Module]:
    """Find the outermost living modules that hold any of the parameters, from the smallest to the largest.

    A tensor does not know its module, and trainers hand over bare tensors. The garbage collector knows all modules.
    """
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    modules = [item for item in objects if type(item) in kinds and "_modules" in vars(item)]
    parents = defaultdict(list)
    for module in modules:
        for part in _parts(module):
            parents[id(part)].append(module)
    reached: dict[int, nn.Module] = {}
    waiting = [module for param in params for module in parents[id(param)]]
    while waiting:
        if id(module := waiting.pop()) not in reached:
            reached[id(module)] = module
            waiting += parents[id(module)]
    roots = [module for key, module in reached.items() if not parents[key]]
    return sorted(roots, key=lambda root: len(list(root.parameters())))


def _parts(module: nn.Module) -> Iterable[object]:
    return [*vars(module)["_parameters"].values(), *vars(module)["_modules"].values()]
