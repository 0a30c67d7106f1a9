"""What benchmarks/optimizers.py measures: parameter sets, our rules, and their rivals."""

import importlib
import inspect
import itertools
import math
from functools import partial

import torch

from steepest import optim


def _layers(*weights):
    return [shape for weight in weights for shape in (weight, weight[:1])]


def _convolutions(*channels):
    return [(after, before, 3, 3) for before, after in itertools.pairwise(channels)]


def _transformer(width, depth, vocabulary, context):
    norm = [(width,), (width,)]
    block = 2 * norm + _layers((3 * width, width), (width, width), (4 * width, width), (width, 4 * width))
    return [(vocabulary, width), (context, width), *(depth * block), *norm]


SIZES = {
    "mlp": _layers((32, 784), (10, 32)),
    "cnn": _layers(*_convolutions(3, 32, 32, 64, 64, 128, 128), (128, 3456), (10, 128)),
    "gpt-tiny": _transformer(128, 4, 65, 64),
    "gpt-mini": _transformer(384, 6, 65, 256),
    "gpt2": _transformer(768, 12, 50257, 1024),
}

_VARIANTS = {
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "amsbound": ("AdaBound", {"amsbound": True}),
    "aadam-revised": ("AAdam", {"variant": "revised"}),
}
RULES = {
    name.lower(): (name, {})
    for name in optim.__all__
    if isinstance(getattr(optim, name), type) and not name.endswith("Optimizer")
} | _VARIANTS
ORTHOGONALISING = ("muon", "normuon", "scion")
FACTORING = ("soap", "klsoap", "shampoo", "kron")
SUMMING = ("adafactor", "lamb", "prodigy", "mars")
WHOLE_TENSOR = (*SUMMING, *ORTHOGONALISING, *FACTORING)
# Steps between refreshes of a preconditioner, for ours and the rivals alike.
CYCLE = 10
RULES |= {rule: (RULES[rule][0], {"precondition_frequency": CYCLE}) for rule in FACTORING}

# pytorch_optimizer's class, and the settings that make it the same rule.
_FIELD = {
    "adabound": ("AdaBound", {}),
    "amsbound": ("AdaBound", {"ams_bound": True}),
    "yogi": ("Yogi", {}),
    "lion": ("Lion", {}),
    "adabelief": ("AdaBelief", {}),
    "adan": ("Adan", {}),
    "adopt": ("ADOPT", {}),
    "ademamix": ("AdEMAMix", {}),
    "schedulefreeadamw": ("ScheduleFreeAdamW", {}),
    "lamb": ("Lamb", {"max_grad_norm": 0.0}),
    "prodigy": ("Prodigy", {}),
    "soap": ("SOAP", {}),
    "mars": ("MARS", {}),
    "normuon": ("NorMuon", {"update_scale": "match_rms", "weight_decay": 0.1}),
    "scion": ("SCION", {"constraint": True}),
    "klsoap": ("KLSOAP", {}),
    "kron": ("Kron", {"pre_conditioner_update_probability": 1 / CYCLE}),
    "shampoo": (
        "ScalableShampoo",
        {
            "preconditioning_compute_steps": CYCLE,
            "start_preconditioning_step": CYCLE,
            "graft_type": 3,
            "block_size": 8192,
            "shape_interpretation": False,
            "use_svd": True,
        },
    ),
}
_AUTHORS = {"schedulefreeadamw": ("schedulefree", "AdamWScheduleFree"), "prodigy": ("prodigyopt", "Prodigy")}


def shapes_for(rule, size):
    """Matrix rules are timed on matrices alone, as torch's Muon takes nothing else, and without GPT-2's embedding."""
    if rule not in (*ORTHOGONALISING, *FACTORING):
        return SIZES[size]
    return [(shape[0], math.prod(shape[1:])) for shape in SIZES[size] if len(shape) > 1 and shape[0] < 10_000]


def ours(rule):
    name, settings = RULES[rule]
    return partial(getattr(optim, name), **settings)


def _as_muon_group(build, params, **options):
    return build([{"params": params, "use_muon": True}], **options)


def rivals(rule):
    """Each setting of each other implementation. Without any, our own tensor path stands in."""
    name, settings = RULES[rule]
    if rule == "muon":
        return {"torch": torch.optim.Muon}
    if rule == "nadamw":  # torch's differs only in its momentum schedule, which costs nothing.
        name, settings = "NAdam", {"weight_decay": 0.01, "decoupled_weight_decay": True}
    if hasattr(torch.optim, name):
        build = partial(getattr(torch.optim, name), **settings)
        found = {"torch": build, "torch foreach": partial(build, foreach=True)}
        if name in ("SGD", "Adagrad", "Adam", "AdamW"):
            found["torch fused"] = partial(build, fused=True)
        return found
    if rule not in _FIELD:
        return {"own foreach": partial(ours(rule), foreach=True)}
    name, settings = _FIELD[rule]
    build = partial(getattr(importlib.import_module("pytorch_optimizer"), name), **settings)
    paths = {"pytorch_optimizer": {}}
    if "foreach" in inspect.signature(build).parameters:  # its default is one of the two
        paths = {"pytorch_optimizer foreach": {"foreach": True}, "pytorch_optimizer loop": {"foreach": False}}
    if rule == "normuon":
        build = partial(_as_muon_group, build)
    found = {label: partial(build, **options) for label, options in paths.items()}
    if rule in _AUTHORS:
        package, name = _AUTHORS[rule]
        found[package] = getattr(importlib.import_module(package), name)
    return found
