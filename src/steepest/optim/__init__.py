"""Fused optimizers that go wherever those of torch.optim do."""

from steepest.optim import ops
from steepest.optim.base import BaseOptimizer
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.groups import parameter_groups
from steepest.optim.matrix import MatrixOptimizer
from steepest.optim.rules.aadam import AAdam
from steepest.optim.rules.adabelief import AdaBelief
from steepest.optim.rules.adabound import AdaBound
from steepest.optim.rules.adadelta import Adadelta
from steepest.optim.rules.adafactor import Adafactor
from steepest.optim.rules.adagrad import Adagrad
from steepest.optim.rules.adam import Adam, AdamW
from steepest.optim.rules.adamax import Adamax
from steepest.optim.rules.adan import Adan
from steepest.optim.rules.ademamix import AdEMAMix
from steepest.optim.rules.adopt import ADOPT
from steepest.optim.rules.esgd import ESGD
from steepest.optim.rules.eve import Eve
from steepest.optim.rules.klsoap import KLSOAP
from steepest.optim.rules.kron import Kron
from steepest.optim.rules.lamb import LAMB
from steepest.optim.rules.lion import Lion
from steepest.optim.rules.mars import MARS
from steepest.optim.rules.muon import Muon
from steepest.optim.rules.nadam import NAdam, NAdamW
from steepest.optim.rules.normuon import NorMuon
from steepest.optim.rules.nosadam import NosAdam
from steepest.optim.rules.prodigy import Prodigy
from steepest.optim.rules.radam import RAdam
from steepest.optim.rules.rmsprop import RMSprop
from steepest.optim.rules.schedulefree import ScheduleFreeAdamW
from steepest.optim.rules.scion import Scion
from steepest.optim.rules.sgd import SGD
from steepest.optim.rules.shampoo import Shampoo
from steepest.optim.rules.soap import SOAP
from steepest.optim.rules.strongly_convex import SCAdagrad, SCRMSprop
from steepest.optim.rules.yogi import Yogi
from steepest.optim.wholetensor import WholeTensorOptimizer

__all__ = [
    "ADOPT",
    "ESGD",
    "KLSOAP",
    "LAMB",
    "MARS",
    "SGD",
    "SOAP",
    "AAdam",
    "AdEMAMix",
    "AdaBelief",
    "AdaBound",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "BaseOptimizer",
    "ElementwiseOptimizer",
    "Eve",
    "Kron",
    "Lion",
    "MatrixOptimizer",
    "Muon",
    "NAdam",
    "NAdamW",
    "NorMuon",
    "NosAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "SCAdagrad",
    "SCRMSprop",
    "ScheduleFreeAdamW",
    "Scion",
    "Shampoo",
    "WholeTensorOptimizer",
    "Yogi",
    "ops",
    "parameter_groups",
]
