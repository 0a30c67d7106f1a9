"""State and temporary memory follow the weights. The models are on the meta device, which has shapes and no values."""

import pytest
import torch
from optim_catalog import CLASSES, MATRIX, without_a_model
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steepest import optim
from steepest.optim.engine import batches

SMALL = 256e6
FACTORED = ["SOAP", "KLSOAP", "Shampoo", "Kron"]


def layers(count, **shapes):
    return {f"{layer}.{name}.weight": shape for layer in range(count) for name, shape in shapes.items()}


MODELS = {
    "GPT-2": {"wte.weight": (50257, 768)}
    | layers(12, qkv=(2304, 768), out=(768, 768), up=(3072, 768), down=(768, 3072), norm=(768,)),
    "LoRA": layers(32, qa=(8, 4096), qb=(4096, 8), va=(8, 4096), vb=(4096, 8)),
    "experts": layers(8, out=(2048, 2048), router=(64, 2048), experts_up=(64, 512, 2048), experts_down=(64, 2048, 256)),
}


def named_params(shapes):
    return [(name, nn.Parameter(torch.empty(shape, device="meta"))) for name, shape in shapes.items()]


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in operation._schema.returns):
            self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    self.live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


class Kernel:
    """Stands in for the fused kernels, which take no memory."""

    def __init__(self, program, dtype, device, lengths):
        self.sums = torch.empty(len(program.sums), len(lengths), device="meta")

    @staticmethod
    def supports(dtype, device):
        return True

    def __call__(self, addresses, coefficients):
        return self.sums


def measure(name, shapes, **options):
    """Bytes of weights, of state and of temporary tensors, over steps that include a new preconditioner."""
    named = named_params(shapes)
    for _, param in named:
        param.grad = torch.empty_like(param)
    options |= {"precondition_frequency": 1} if name in FACTORED else {}
    optimizer = without_a_model(CLASSES[name], named, **options)
    with PeakMemory() as memory, pytest.MonkeyPatch.context() as patch:
        patch.setitem(batches.LAUNCHERS, "meta", Kernel)
        for _ in range(2):
            optimizer.step()
    state = sum(value.nbytes for own in optimizer.state.values() for value in own.values() if value.is_meta)
    return sum(param.nbytes for _, param in named), state, memory.peak - state


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", MATRIX)
def test_state_is_at_most_ten_times_the_weights_and_temporaries_are_less(name, model):
    weights, state, temporary = measure(name, MODELS[model])
    assert weights <= state <= max(SMALL, 10 * weights)
    assert 0 < temporary <= max(SMALL, state)


def test_a_limit_that_the_user_gives_is_kept_whatever_it_costs():
    weights, state, _ = measure("SOAP", layers(4, a=(8, 4096)), max_precondition_dim=10_000)
    assert state > 1000 * weights
    with pytest.raises(ValueError, match="not a number, 'auto' or 'short'"):
        optim.SOAP([torch.ones(2, 2)], max_precondition_dim="long")


@pytest.mark.parametrize("name", FACTORED)
def test_choice_shows_the_long_sides_that_are_left_out_and_no_others(name):
    def choice(shapes):
        return without_a_model(CLASSES[name], named_params(shapes)).choice()

    assert not any(tensor.skipped_axes for tensor in choice(MODELS["GPT-2"]).tensors)
    assert not any(tensor.skipped_axes for tensor in choice({"small.weight": (8, 4096)}).tensors)
    mixed = choice({"square.weight": (4096, 4096), "experts.weight": (4, 4096, 8)} | MODELS["LoRA"])
    assert [tensor.skipped_axes for tensor in mixed.tensors[:4]] == [(), (1,), (1,), (0,)]
    assert "no square preconditioner for axis 1 (4096 long)" in str(mixed).splitlines()[2]


def test_a_group_keeps_its_factors_when_a_later_one_makes_the_state_large():
    optimizer = without_a_model(optim.SOAP, named_params({"first.weight": (2, 64)}))
    for later in [named_params(layers(4, a=(8, 4096))), None]:
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.empty_like(param)
        optimizer.step()
        if later:
            optimizer.add_param_group({"params": later})
    assert [tensor.skipped_axes for tensor in optimizer.choice().tensors[:2]] == [(), (1,)]
    assert ["gram_1" in own for own in optimizer.state.values()][:2] == [True, False]
