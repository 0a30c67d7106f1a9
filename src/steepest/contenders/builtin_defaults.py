"""What a `Study` must know of the classes in steepest.optim, written out so that it need not import torch.

tests/optim/test_contenders.py holds every entry to the class itself.
"""

import math
from typing import Any

_COUPLED = {"weight_decay": 0, "decoupled_weight_decay": False}
_DECOUPLED = {"weight_decay": 0, "decoupled_weight_decay": True}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_ADAMW = _DECOUPLED | _ADAM | {"weight_decay": 0.01}
_ADAMW_PART = {"adamw_lr_ratio": 1.0, "adamw_betas": (0.9, 0.95), "adamw_eps": 1e-8}
_MUON = _DECOUPLED | _ADAMW_PART | {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True, "ns_steps": 5}
_SOAP = _ADAMW | {"precondition_frequency": 10, "max_precondition_dim": "auto"}

MATRIX_DEFAULTS: dict[str, dict[str, Any]] = {
    "Muon": _MUON | {"ns_coefficients": (3.4445, -4.775, 2.0315), "eps": 1e-7, "adjust_lr_fn": None},
    "NorMuon": _MUON | {"beta2": 0.95, "eps": 1e-10, "adjust_lr_fn": "match_rms_adamw"},
    "SOAP": _SOAP | {"lr": 3e-3, "betas": (0.95, 0.95)},
    "KLSOAP": _SOAP | {"betas": (0.9, 0.98)},
    "Shampoo": _ADAMW | {"precondition_frequency": 20, "max_precondition_dim": "auto", "damping": 1e-6},
    "Kron": _DECOUPLED
    | _ADAMW_PART
    | {"lr": 3e-4, "momentum": 0.9}
    | {"precondition_lr": 0.1, "precondition_frequency": None, "max_precondition_dim": "auto"},
    "Scion": _DECOUPLED
    | {"lr": 2**-12, "weight_decay": 1.0, "momentum": 0.9, "radius": 50.0, "sign_radius": 3000.0, "ns_steps": 5},
}

DEFAULTS: dict[str, dict[str, Any]] = MATRIX_DEFAULTS | {
    "SGD": {"lr": 1e-3, "weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False},
    "Adagrad": {"lr": 0.01, "weight_decay": 0, "lr_decay": 0, "initial_accumulator_value": 0, "eps": 1e-10},
    "Adadelta": {"lr": 1.0, "weight_decay": 0, "rho": 0.9, "eps": 1e-6},
    "RMSprop": {"lr": 0.01, "weight_decay": 0, "alpha": 0.99, "eps": 1e-8, "momentum": 0, "centered": False},
    "Adam": _COUPLED | _ADAM | {"amsgrad": False},
    "AdamW": _ADAMW | {"amsgrad": False},
    "Adamax": _ADAM | {"lr": 2e-3, "weight_decay": 0},
    "NAdam": _COUPLED | _ADAM | {"lr": 2e-3, "momentum_decay": 4e-3},
    "NAdamW": _ADAMW,
    "RAdam": _COUPLED | _ADAM,
    "AAdam": _COUPLED | _ADAM | {"variant": "paper"},
    "AdaBound": _COUPLED | _ADAM | {"final_lr": 0.1, "gamma": 1e-3, "amsbound": False},
    "Eve": _COUPLED | _ADAM | {"beta3": 0.999, "c": 10.0, "lowest_loss": 0.0, "synchronize": True},
    "NosAdam": _COUPLED | {"lr": 1e-3, "beta1": 0.9, "eps": 1e-8, "gamma": 0.0, "sqrt_decay": False},
    "SCAdagrad": _COUPLED | {"lr": 0.01, "xi1": 0.1, "xi2": 0.1},
    "SCRMSprop": _COUPLED | {"lr": 0.01, "xi1": 0.1, "xi2": 0.1, "gamma": 0.9},
    "Yogi": _COUPLED | _ADAM | {"lr": 0.01, "eps": 1e-3, "initial_accumulator_value": 1e-6},
    "ESGD": _COUPLED | {"lr": 0.01, "damping": 1e-4, "probe_every": 20, "synchronize": True},
    "Adafactor": _DECOUPLED | {"lr": 0.01, "beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0},
    "Lion": _DECOUPLED | {"lr": 1e-4, "betas": (0.9, 0.99)},
    "AdaBelief": _DECOUPLED | _ADAM | {"eps": 1e-16},
    "LAMB": _DECOUPLED | _ADAM | {"eps": 1e-6},
    "Adan": _DECOUPLED | _ADAM | {"betas": (0.98, 0.92, 0.99)},
    "ADOPT": _COUPLED | _ADAM | {"betas": (0.9, 0.9999), "eps": 1e-6},
    "AdEMAMix": _DECOUPLED | _ADAM | {"betas": (0.9, 0.999, 0.9999), "alpha": 2.0, "warmup_steps": 0},
    "MARS": _DECOUPLED
    | _ADAM
    | {"lr": 3e-3, "betas": (0.95, 0.99), "gamma": 0.025}
    | {"optimize_1d": False, "adamw_lr_ratio": 1.0, "adamw_betas": (0.9, 0.95)},
    "ScheduleFreeAdamW": _DECOUPLED | _ADAM | {"lr": 0.0025, "warmup_steps": 0, "r": 0.0, "weight_lr_power": 2.0},
    "Prodigy": _DECOUPLED
    | _ADAM
    | {"lr": 1.0, "beta3": None, "use_bias_correction": False, "safeguard_warmup": False}
    | {"d0": 1e-6, "d_coef": 1.0, "growth_rate": math.inf},
}
