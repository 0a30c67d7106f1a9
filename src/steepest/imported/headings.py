"""What a column's name says about it, in the spellings of W&B, MLflow, Optuna and people."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from steepest.errors import SteepestError, unknown

# "unsure": mostly a measurement, as "train_loss" is, but "train_size" and "loss_function" are not.
Role = Literal[
    "optimizer", "seed", "state", "step", "identity", "problem", "setting", "record", "measure", "unsure", "unknown"
]

_CHOSEN = re.compile(r"(params?|parameters|config|hparams|hyperparameters)[._/:]", re.IGNORECASE)
_MEASURED = re.compile(r"(metrics|summary)[._/:]|values?_", re.IGNORECASE)
_ATTACHED = re.compile(r"(tags|user_attrs|system_attrs)[._]", re.IGNORECASE)


def _whole(names: str) -> re.Pattern[str]:
    return re.compile(f"^({names})$")


def _within(names: str) -> re.Pattern[str]:
    return re.compile(rf"\b({names})\b")


# The first that matches decides. They are matched against lower-case words with single spaces between them.
_ROLES: list[tuple[Role, re.Pattern[str]]] = [
    ("optimizer", _whole(r"(.* )?(optimi[sz]er|optim|opt)( (name|type|class|cls|target))?")),
    ("seed", _whole(r"(.* )?(seed|random state)( (id|no|number|value))?|repeat|repetition|replicate|rep|fold")),
    ("state", _whole(r"(run |trial )?(state|status)")),
    ("step", _whole(r"(trainer |train )?(global )?(step|epoch|iter|iteration)")),
    ("identity", _whole(r"(run |trial )?(id|uuid|number|no)|run|trial|created|start time|datetime start|timestamp")),
    ("problem", _whole(r"(data ?set|task|benchmark|env|model|arch|architecture)( (name|id|name or path))?")),
    ("record", _whole(r"|unnamed \d+|index|n|(run |display |experiment |exp |job )?name|group|job type|source \w+")),
    ("record", _within(r"dir|path|file|uri|url|id|notes?|comments?|remarks?|description|tags?|user|sweep|agent|wandb")),
    ("unsure", _within(r"best|final|last|current")),
    ("setting", _within(r"lr|learning ?rate|step ?size|weight ?decay|wd|decay|momentum|nesterov|amsgrad|betas? ?\d?")),
    ("setting", _within(r"eps|epsilon|batch ?size|bs|warm ?up|schedule|scheduler|dropout|clip|clipping|smoothing")),
    ("measure", _within(r"runtime|duration|time|seconds?|elapsed|memory|mem|throughput|flops?|flos")),
    ("setting", _within(r"epochs(?! to| trained| run)|max (steps|iters|grad norm)|accumulation|rho|alpha|gamma")),
    ("record", _within(r"host|hostname|gpu|device|pid|port|commit|git|date|datetime|created|updated|mlflow|version")),
    ("measure", _within(r"acc|accuracy|error|err|score|f1|auc|auroc|ppl|perplexity|bleu|rouge\w*|mse|rmse|mae")),
    ("measure", _within(r"recall|top ?\d|wer|iou|map|r2|mean|average|avg|std|result|reward|value")),
    ("unsure", _within(r"loss|metric|val|valid|validation|test|eval|train|norm|epochs")),
]
_LOGGED = re.compile(r"(train|val|valid|eval|test|system|gradients|charts)/|_|lr-", re.IGNORECASE)
_RATE = _whole(r"((optimi[sz]er|optim|opt|train|training|base|peak|max|init|initial) )?(lr|learning ?rate)")


def bare(name: str) -> str:
    """Without the prefix that a tracker gives it."""
    prefix = _CHOSEN.match(name) or _MEASURED.match(name) or _ATTACHED.match(name)
    return name[prefix.end() :] if prefix else name


def words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@lru_cache(maxsize=4096)
def role(name: str) -> Role:
    found: Role = next((role for role, pattern in _ROLES if pattern.search(words(bare(name)))), "unknown")
    if _CHOSEN.match(name):
        return "setting" if found in ("measure", "unsure", "unknown", "step", "state") else found
    if _MEASURED.match(name) or _LOGGED.match(name):  # such as the rate that a schedule ended at
        return "step" if found == "step" else "measure"
    is_attached_state = _ATTACHED.match(name) and found == "state"
    return "record" if is_attached_state or name.startswith("system_attrs") else found


def is_rate(name: str) -> bool:
    return bool(_RATE.match(words(bare(name))))


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """The columns called `wanted`: exactly, or else but for case, punctuation and a tracker's prefix."""
    names = list(names)
    exact = [name for name in names if name == wanted or name.startswith(f"{wanted} (column ")]
    return exact or [name for name in names if words(wanted) in (words(name), words(bare(name)))]


def find(wanted: str, names: Iterable[str]) -> str:
    names = list(names)
    found = matching(wanted, names)
    if not found:
        raise unknown("column", wanted, names)
    if len(found) > 1:
        raise SteepestError(f"{wanted!r} could be {' or '.join(map(repr, found))}. Name one in full.")
    return found[0]
