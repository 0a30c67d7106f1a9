"""Objects of the libraries that people train with."""

import torch
from common import LATE, Net, changed_late, cross_entropy, fixed, kind, with_term


@kind()
def torchmetrics_accuracy_weighs_the_loss():
    from torchmetrics.classification import MulticlassAccuracy

    running = MulticlassAccuracy(3, average=None)

    def term(model, x, y):
        running.update(logits := model.head(model.features(x)), y)
        return cross_entropy(logits, y, weight=1.1 - running.compute())

    return with_term(term)


@kind()
def scikit_learn_scaler_fitted_on_the_way():
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler()
    return with_term(lambda model, x, y: model.features(x - float(scaler.partial_fit(x.numpy()).mean_[0])).mean())


@kind()
def lightning_module_with_a_warm_up():
    from lightning import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.3 * (self.net.steps > LATE))

    return {"model": Module, "batch_loss": Module.training_step}


@kind()
def peft_adapter_on_a_shared_base_merged_late():
    from peft import LoraConfig, get_peft_model

    base = Net()

    def model():
        return fixed(get_peft_model(base, LoraConfig(r=2, target_modules=["first"], modules_to_save=["head"])))

    return changed_late(lambda model: model.merge_adapter(), model)


@kind()
def transformer_whose_config_changes():
    from transformers import GPT2Config, GPT2Model

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 1, "vocab_size": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

    class Encoder(Net):
        def features(self, x):
            output = self.middle(inputs_embeds=self.first(x)[:, None])
            return torch.tanh((output.hidden_states or [output.last_hidden_state])[0][:, 0])

    return changed_late(
        lambda model: config.update({"output_hidden_states": True}), lambda: Encoder(middle=GPT2Model(config))
    )
