"""The optimizers that a study knows by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Builtin(NamedTuple):
    """A built-in name: the class in steepest.optim that it stands for, and the settings that it gives that class."""

    class_name: str
    description: str
    preset: Mapping[str, Any] = {}


OPTIMIZERS = {
    "sgd": Builtin("SGD", "Plain stochastic gradient descent"),
    "momentum": Builtin("SGD", "SGD with momentum 0.9", {"momentum": 0.9}),
    "nesterov": Builtin("SGD", "SGD with Nesterov momentum 0.9", {"momentum": 0.9, "nesterov": True}),
    "adagrad": Builtin("Adagrad", "Divides by the root of the summed squared gradients"),
    "adadelta": Builtin("Adadelta", "Scales each step by the size of recent steps"),
    "rmsprop": Builtin("RMSprop", "Divides by a running root mean square"),
    "adam": Builtin("Adam", "Momentum over a running root mean square"),
    "adamax": Builtin("Adamax", "Adam with a decaying maximum as its scale"),
    "nadam": Builtin("NAdam", "Adam with Nesterov momentum"),
    "amsgrad": Builtin("Adam", "Adam whose scale never shrinks", {"amsgrad": True}),
    "aadam": Builtin("AAdam", "Tato and Nkambou's accelerated Adam, as printed"),
    "adabound": Builtin("AdaBound", "Adam with step sizes clipped ever closer to SGD's"),
    "amsbound": Builtin("AdaBound", "AdaBound on top of AMSGrad", {"amsbound": True}),
    "eve": Builtin("Eve", "Adam slowed or sped up by changes in the loss"),
    "nosadam": Builtin("NosAdam", "Adam with a long memory for squared gradients"),
    "sc-adagrad": Builtin("SCAdagrad", "Adagrad for strongly convex problems"),
    "sc-rmsprop": Builtin("SCRMSprop", "RMSprop for strongly convex problems"),
    "yogi": Builtin("Yogi", "Adam with additive changes to its scale"),
    "esgd": Builtin("ESGD", "SGD equilibrated by Hessian-vector products"),
    "adafactor": Builtin("Adafactor", "Row and column scales in place of Adam's state"),
    "adamw": Builtin("AdamW", "Adam with decoupled weight decay"),
    "radam": Builtin("RAdam", "Adam with a rectified start"),
    "aadam-revised": Builtin("AAdam", "AAdam as its authors later coded it", {"variant": "revised"}),
    "lion": Builtin("Lion", "Steps by the sign of the momentum"),
    "adabelief": Builtin("AdaBelief", "Adam scaled by the gradient's surprise"),
    "lamb": Builtin("LAMB", "Adam with a trust ratio for each tensor"),
    "adan": Builtin("Adan", "Adaptive Nesterov momentum"),
    "adopt": Builtin("ADOPT", "Normalises the gradient before the momentum"),
    "ademamix": Builtin("AdEMAMix", "Adam with a second, very slow momentum"),
    "schedulefree": Builtin("ScheduleFreeAdamW", "AdamW with averaging in place of decay"),
    "prodigy": Builtin("Prodigy", "Adam that estimates its own step size", {"safeguard_warmup": True}),
    "muon": Builtin("Muon", "Orthogonalised momentum for hidden matrices", {"adjust_lr_fn": "match_rms_adamw"}),
    "soap": Builtin("SOAP", "Adam in the eigenbasis of Shampoo"),
    "nadamw": Builtin("NAdamW", "AdamW with Nesterov momentum, as in AlgoPerf"),
    "shampoo": Builtin("Shampoo", "Kronecker-factored preconditioning, at the length of Adam's step"),
    "kron": Builtin("Kron", "PSGD, which learns to whiten the momentum"),
    "klsoap": Builtin("KLSOAP", "SOAP with factors that are fitted together"),
    "normuon": Builtin("NorMuon", "Muon with a scale for each neuron"),
    "scion": Builtin("Scion", "Steps of a fixed size in the norm that suits each layer"),
    "mars": Builtin("MARS", "AdamW on a gradient whose variance is reduced"),
}

_PAPERS = tuple(OPTIMIZERS)[: tuple(OPTIMIZERS).index("aadam") + 1]
_DEFAULT = "adamw", "nesterov", "nadam", "schedulefree", "muon", "soap"
GROUPS = {"papers": _PAPERS, "default": _DEFAULT, "all": tuple(OPTIMIZERS)}
