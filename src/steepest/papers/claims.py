"""What the papers say about final scores, in a form that our runs can support or contradict."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from steepest.papers.measured import Measured, higher_is_better
from steepest.papers.protocols import SOYDANER, TATO, Column, pick_columns


@dataclass(frozen=True)
class Claim:
    """In each of `columns`, `subject` beats every rival by `measure`; or trails every one, if not `ahead`."""

    text: str
    columns: Sequence[Column]
    measure: str
    subject: str
    rivals: Sequence[str]
    ahead: bool

    def finding(self, measured: Measured) -> str | None:
        """Say how the claim fares in one column, or return None unless all the optimizers that it names were run."""
        names = [self.subject, *self.rivals]
        if not {*measured.values[self.measure], *measured.failed} >= set(names):
            return None
        if failed := [name for name in names if name in measured.failed]:
            return f"not tested, as {', '.join(failed)} failed"
        means = {name: fmean(values) for name, values in measured.paired(self.measure, names).items()}
        sign = 1 if self.ahead == higher_is_better(self.measure) else -1
        against = [rival for rival in self.rivals if sign * (means[self.subject] - means[rival]) <= 0]
        seen = f"not so against {', '.join(against)}" if against else "as claimed"
        verdict = measured.verdict(self.measure, names, baseline=self.subject)
        if verdict is None:
            return f"too few repeats to test; {seen}"
        margins = {rival: (-sign * verdict.gaps[rival].low, -sign * verdict.gaps[rival].high) for rival in self.rivals}
        if refuters := [rival for rival, limits in margins.items() if max(limits) < 0]:
            return f"contradicted by {', '.join(refuters)}"
        return "holds" if all(min(limits) > 0 for limits in margins.values()) else f"within noise; on average {seen}"


def _tables(*tables: int, but: Sequence[str] = ()) -> list[Column]:
    """Return the columns of these tables, except those in which the paper's own figures go against the claim."""
    return [column for column in pick_columns(SOYDANER, {"table": tables}) if column.name not in but]


def _named(*names: str) -> list[Column]:
    return [column for column in SOYDANER.columns if column.name in names]


def _all_but(*group: str) -> list[str]:
    return [name for name in SOYDANER.optimizers if name not in group]


def _best(text: str, columns: Sequence[Column], subject: str, *peers: str) -> Claim:
    """Where the paper names several as the best, each is tested against those outside that group."""
    return Claim(text, columns, columns[0].measures[0], subject, _all_but(subject, *peers), ahead=True)


_ADAM_FAMILY = ["adam", "adamax", "nadam", "amsgrad"]
_OUTSIDE_THE_FAMILY = _all_but(*_ADAM_FAMILY)
_ADAM_LEADS = _tables(7, 8, 9, 10, but=["table7-mnist-cae2-denoising", "table10-flowers-cae1-denoising"])
_ADAGRAD_TRAILS = _tables(3, but=["table3-mnist-cnn2"])

CLAIMS = [
    Claim("Momentum improves on SGD", _tables(3, 4, 5, 6), "accuracy", "sgd", ["momentum", "nesterov"], ahead=False),
    Claim("Nesterov edges out momentum", _tables(3, 4, 5), "accuracy", "nesterov", ["momentum"], ahead=True),
    Claim("AdaGrad is worst on MNIST", _ADAGRAD_TRAILS, "accuracy", "adagrad", _all_but("adagrad"), ahead=False),
    _best("AdaDelta is best on MNIST, AdaMax aside", _tables(3, but=["table3-mnist-cnn3"]), "adadelta", "adamax"),
    _best("AdaMax is best on MNIST, AdaDelta aside", _tables(3), "adamax", "adadelta"),
    _best("AdaMax is best on CIFAR-10", _tables(4), "adamax"),
    _best("Adam is best for CNN-1 on LFW, RMSProp aside", _named("table5-lfw-cnn1"), "adam", "rmsprop"),
    _best("RMSProp is best for CNN-1 on LFW, Adam aside", _named("table5-lfw-cnn1"), "rmsprop", "adam"),
    _best("AdaDelta is best for CNN-2 on LFW", _named("table5-lfw-cnn2"), "adadelta"),
    _best("Adam is best for CNN-3 on LFW", _named("table5-lfw-cnn3"), "adam"),
    _best("AdaMax is best on Flowers, AMSGrad aside", _tables(6, but=["table6-flowers-cnn1"]), "adamax", "amsgrad"),
    _best("AMSGrad is best on Flowers, AdaMax aside", _tables(6, but=["table6-flowers-cnn3"]), "amsgrad", "adamax"),
    Claim("SGD is worst on LFW and Flowers", _tables(5, 6), "accuracy", "sgd", _all_but("sgd"), ahead=False),
    Claim(
        "AdaDelta and the Adam family beat momentum on LFW",
        _tables(5),
        "accuracy",
        "momentum",
        ["adadelta", *_ADAM_FAMILY],
        ahead=False,
    ),
    _best("Adam is best for CAE-1 on MNIST", _named("table7-mnist-cae1"), "adam"),
    _best("AdaMax is best for CAE-2 on MNIST, NAdam aside", _named("table7-mnist-cae2"), "adamax", "nadam"),
    _best("NAdam is best for CAE-2 on MNIST, AdaMax aside", _named("table7-mnist-cae2"), "nadam", "adamax"),
    _best("NAdam is best at denoising MNIST", pick_columns(SOYDANER, {"table": [7], "kind": ["denoising"]}), "nadam"),
    Claim("SGD is worst for autoencoders", _tables(7, 8, 9, 10), "loss", "sgd", _all_but("sgd"), ahead=False),
    Claim(
        "AdaGrad trails the other adaptive methods for MNIST autoencoders",
        _tables(7),
        "loss",
        "adagrad",
        ["adadelta", "rmsprop", *_ADAM_FAMILY],
        ahead=False,
    ),
    Claim("Adam beats all outside its family for autoencoders", _ADAM_LEADS, "loss", "adam", _OUTSIDE_THE_FAMILY, True),
    Claim("AAdam reaches a higher accuracy than Adam", TATO.columns, "best accuracy", "aadam", ["adam"], ahead=True),
    Claim("AAdam reaches a higher accuracy than NAdam", TATO.columns, "best accuracy", "aadam", ["nadam"], ahead=True),
    Claim("AAdam ends with the lowest test loss", TATO.columns, "loss", "aadam", ["adam", "nadam"], ahead=True),
    Claim("AAdam ends with the lowest training loss", TATO.columns, "training loss", "aadam", ["adam", "nadam"], True),
    Claim("NAdam ends with the highest test loss", TATO.columns, "loss", "nadam", ["adam", "aadam"], ahead=False),
    Claim(
        "The revised AAdam reaches a higher accuracy than Adam (its authors' later rule)",
        TATO.columns,
        "best accuracy",
        "aadam-revised",
        ["adam"],
        ahead=True,
    ),
]
