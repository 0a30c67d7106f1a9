"""Models and losses that change as they train."""

import copy

import torch
from common import STEPS, Net, changed_late, cross_entropy, fixed, kind, scored_by, with_term
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

TEACHER = None


@kind({"stacks": True})
def batch_norm_frozen_late():
    return changed_late(lambda model: model.middle.eval(), lambda: Net(middle=nn.BatchNorm1d(8)))


@kind()
def batch_norm_with_a_plain_mean():
    return {"model": lambda: Net(middle=nn.BatchNorm1d(8, momentum=None))}


@kind({"stacks": False})
def layer_frozen_late():
    return changed_late(lambda model: model.first.requires_grad_(False))


@kind()
def layer_unfrozen_late():
    return changed_late(lambda model: model.requires_grad_(), lambda: Net(nn.Linear(6, 8).requires_grad_(False)))


@kind({"stacks": True})
def activation_swapped_late():
    return changed_late(lambda model: setattr(model, "middle", nn.Softsign()))


@kind()
def head_reset_late():
    return changed_late(lambda model: nn.init.constant_(model.head.weight, 0.1))


@kind()
def weights_shrunk_through_data():
    return changed_late(lambda model: [each.data.mul_(0.5) for each in model.parameters()])


@kind()
def weights_rebound_through_data():
    return changed_late(lambda model: setattr(model.head.weight, "data", model.head.weight.data.clamp(-0.2, 0.2)))


@kind({"workers": True}, workers=1)
def model_instance_pruned_late():
    return changed_late(lambda model: prune.l1_unstructured(model.first, "weight", 0.5), Net())


@kind()
def model_instance_parametrized_late():
    return changed_late(lambda model: parametrize.register_parametrization(model.first, "weight", nn.Tanh()), Net())


@kind()
def spectral_norm():
    def model():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return Net(parametrizations.spectral_norm(nn.Linear(6, 8)))

    return {"model": model}


@kind()
def weight_norm():
    return {"model": lambda: Net(parametrizations.weight_norm(nn.Linear(6, 8)))}


@kind({"stacks": True})
def forward_hooks_added_late():
    def hook(model):
        model.first.register_forward_hook(lambda layer, inputs, output: output * 0.5)
        model.head.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 0.1)

    return changed_late(hook, Net())


@kind()
def hook_on_every_module_added_late():
    register = nn.modules.module.register_module_forward_hook
    return changed_late(lambda model: register(lambda layer, inputs, output: 0.9 * output))


@kind()
def backward_hook_added_late():
    return changed_late(lambda model: model.head.register_full_backward_hook(lambda _, into, out: (into[0] * 3,)))


@kind({"stacks": False})
def gradient_hook_added_late():
    return changed_late(lambda model: model.head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01)), Net())


@kind({"stacks": False})
def activation_gradients_clipped_only_when_large():
    class Clipped(Net):
        def features(self, x):
            hidden = super().features(x)
            if hidden.requires_grad and self.is_late:
                hidden.register_hook(lambda grad: grad.clamp(-0.07, 0.07))
            return hidden

    return {"model": Clipped}


@kind()
def features_caught_by_a_hook():
    caught = {}

    def model():
        net = Net()
        net.middle.register_forward_hook(lambda layer, inputs, output: caught.update(hidden=output))
        return net

    return with_term(lambda *_: caught["hidden"].abs().mean(), model)


@kind()
def gradient_reversal():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x, strength):
            context.strength = strength
            return x.view_as(x)

        @staticmethod
        def backward(context, grad):
            return -context.strength * grad, None

    return with_term(lambda model, x, y: Reverse.apply(model.features(x), model.steps / 10).square().mean())


@kind({"stacks": False})
def gradient_penalty():
    @torch.enable_grad()
    def term(model, x, y):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model.features(x).sum(), x, create_graph=True)[0].square().mean()

    return with_term(term)


@kind()
def checkpointing_turned_on_late():
    class Checkpointed(Net):
        def features(self, x):
            return checkpoint(super().features, x, use_reentrant=False) if self.is_late else super().features(x)

    return {"model": lambda: Checkpointed(middle=nn.BatchNorm1d(8))}


@kind({"stacks": False})
def branch_on_the_size_of_weights():
    return with_term(lambda model, *_: model.head.weight.square().mean() if model.head.weight.norm() > 2.2 else 0)


@kind({"stacks": True})
def hard_examples_mined_late():
    return with_term(lambda model, x, y: cross_entropy(model(x), y, reduction="none").topk(3).values.mean())


@kind()
def ema_teacher_made_late_in_a_global():
    def term(model, x, y):
        global TEACHER
        if not model.is_late:
            return 0
        TEACHER = TEACHER or copy.deepcopy(model).requires_grad_(False)
        with torch.no_grad():
            for ours, theirs in zip(TEACHER.parameters(), model.parameters(), strict=True):
                ours.lerp_(theirs, 0.1)
        return (model.features(x) - TEACHER.features(x)).square().sum(1).mean()

    return with_term(term)


@kind()
def averaged_model_is_the_one_scored():
    average = torch.optim.swa_utils.AveragedModel(Net())

    def term(model, *_):
        if model.is_late and model.training:
            average.update_parameters(model)
        return 0

    return with_term(term) | scored_by(lambda model, x: average(x))


@kind()
def queue_of_keys_in_buffers():
    def model():
        net = Net()
        net.register_buffer("keys", torch.zeros(48, 8))
        net.register_buffer("place", torch.zeros(1, dtype=torch.long))
        return net

    def term(model, x, y):
        hidden, place = model.features(x), int(model.place)
        contrast = (hidden @ model.keys.clone().T).logsumexp(1).mean()
        model.keys[place : place + len(x)], model.place[0] = hidden.detach(), (place + len(x)) % 48
        return 0.1 * contrast

    return with_term(term, model)


@kind({"stacks": False})
def large_bank_of_prototypes_written_through_data():
    bank = torch.zeros(6_000, 8)

    def term(model, x, y):
        hidden = model.features(x)
        bank.data.index_add_(0, y, 0.02 * hidden.detach())
        return (hidden - bank[y]).square().mean()

    return with_term(term)


@kind()
def centre_rebound_in_a_loss_module():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, logits, y):
            self.centre = 0.9 * self.centre + 0.1 * logits.detach().mean(0)
            return cross_entropy(logits - self.centre, y)

    return {"loss": Centred()}


@kind()
def critic_with_an_optimizer_of_its_own():
    critic = fixed(nn.Linear(8, 1)).requires_grad_(False)
    optimizer = torch.optim.Adam(critic.parameters(), 0.05)

    def term(model, x, y):
        if model.training:
            optimizer.zero_grad()
            (critic.requires_grad_()(model.features(x).detach()) - x[:, :1]).square().mean().backward()
            optimizer.step()
        return -0.1 * (critic.requires_grad_(False)(model.features(x)) - x[:, :1]).square().mean()

    return with_term(term)


@kind({"stacks": False})
def stateful_rnn():
    class Stateful(Net):
        state = None

        def features(self, x):
            output, state = self.first(x, self.state)
            self.state = tuple(part.detach() for part in state)
            return output

    return {"model": lambda: Stateful(nn.LSTM(6, 8))}


@kind()
def embedding_with_max_norm():
    class Binned(Net):
        def features(self, x):
            return self.first((4 * x + 10).long().clamp(0, 29)).mean(1)

    return {"model": lambda: Binned(nn.Embedding(30, 8, max_norm=1.0))}


@kind({"stacks": False})
def lora_that_merges_on_eval():
    class Lora(nn.Linear):
        def __init__(self):
            super().__init__(6, 8)
            self.weight.requires_grad = self.is_merged = False
            self.down, self.up = nn.Parameter(torch.empty(2, 6)), nn.Parameter(torch.empty(8, 2))

        def train(self, mode=True):
            if self.is_merged == mode:
                self.weight.data += (-1 if mode else 1) * self.up @ self.down
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.is_merged else x @ self.down.T @ self.up.T)

    return {"model": lambda: Net(Lora())}


@kind({"stacks": True})
def shared_backbone():
    backbone = fixed(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh()))
    return {"model": lambda: nn.Sequential(backbone, fixed(nn.Linear(8, 3)))}


@kind({"stacks": False})
def penalty_over_parameters_listed_at_the_start():
    def model():
        net = Net()
        net.decayed = [net.first.weight, net.head.weight]
        return net

    return {"model": model, "penalty": lambda net: net.is_late * sum(each.square().mean() for each in net.decayed)}


@kind({"stacks": False})
def penalty_beyond_a_bound_that_only_high_rates_reach():
    def model():
        net = Net()
        net.bounded = [net.head.bias]
        net.start = net.head.bias.detach().clone()
        return net

    return {"model": model, "penalty": lambda net: ((net.bounded[0] - net.start).abs() - 0.15).relu().sum()}


@kind()
def quantization_observers_turned_on_late():
    from torch.ao import quantization

    def model():
        observer = quantization.MovingAveragePerChannelMinMaxObserver
        quantizer = quantization.FakeQuantize(observer, 0, 255, ch_axis=1)
        return Net(middle=quantizer).apply(quantization.disable_observer).apply(quantization.disable_fake_quant)

    return changed_late(
        lambda net: net.apply(quantization.enable_observer).apply(quantization.enable_fake_quant), model
    )


@kind({"stacks": True})
def adaptation_at_test_time():
    def predict(model, x):
        model.middle.train()
        model(x)
        return model.eval()(x)

    return {"model": lambda: Net(middle=nn.BatchNorm1d(8))} | scored_by(predict)


@kind({"stacks": True})
def metric_that_remembers_its_best():
    class Best:
        value = 9.0

        def __call__(self, logits, y):
            self.value = min(self.value, float(cross_entropy(logits, y)))
            return self.value

    return {"metric": Best(), "higher_is_better": False}


def _pooling(between):
    class Convolutional(Net):
        def features(self, x):
            maps = between(self, self.first(x.view(-1, 2, 3, 1)).tanh())
            return nn.functional.max_pool2d(maps, (2, 1)).view(-1, 8)

    return {"model": lambda: Convolutional(nn.Conv2d(2, 8, (2, 1)))}


@kind({"channels-last": True})
def feature_maps_centred_late():
    return _pooling(lambda model, maps: maps - model.is_late * maps.mean((2, 3), keepdim=True))


@kind({"channels-last": False})
def feature_maps_viewed_in_the_last_step():
    return _pooling(lambda model, maps: maps.view(-1, 16).softmax(1).view_as(maps) if model.steps == STEPS else maps)
