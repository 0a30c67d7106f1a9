"""What a column's name says about it, in the spellings of W&B, MLflow, Optuna, Ray Tune and people."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from steepest.errors import SteepestError, unknown

# A "problem", such as the data set, is what the optimizers are compared on. A "record" has no bearing on the score.
Role = Literal["optimizer", "seed", "state", "length", "run", "problem", "setting", "record", "measure", "unknown"]

_CHOSEN = re.compile(r"(params?|parameters|config|hparams|hyperparameters)[._/:]", re.IGNORECASE)
_MEASURED = re.compile(r"(metrics|summary)[._/:]|values?_", re.IGNORECASE)
_ATTACHED = re.compile(r"(tags|user_attrs|system_attrs)[._]", re.IGNORECASE)
_LOGGED = re.compile(r"(train|val|valid|eval|test|system|gradients|charts)/|_|lr-", re.IGNORECASE)
_LEARNING_RATE = re.compile(
    r"((optimi[sz]er|optim|opt|train|training|base|peak|max|init|initial) )?(lr|learning ?rate)"
)
_QUALIFIER = r"best|final|last|mean|average|avg|std|min|max|train|training|val|valid|validation|test|eval|top ?\d"

# The first that matches the whole name decides. Names are matched as lower-case words, with one space between them.
_ROLES: dict[Role, str] = {
    "optimizer": r"(.* )?(optimi[sz]er|optim|opt)( (name|type|class|cls|target))?",
    "seed": r"(.* )?(seed|random state)( (id|no|number|value))?|repeat|repetition|replicate|rep|fold",
    "state": r"(run |trial )?(state|status)",
    "length": r"(trainer |train |training )?(global )?(step|epoch|iter|iteration)( num)?|tokens|.* seen",
    "run": r"(run|trial)( (id|uuid|number|no|name))?|id|uuid|number|(display )?name",
    "problem": r"(data ?set|task|benchmark|env|model|arch|architecture)( (name|id|name or path))?|metric|key|split",
    "record": r"|unnamed \d+|index|no|done|group|job type|(experiment|exp|job) (name|id|tag)|source \w+|mlflow .*|"
    r"notes?|comments?|remarks?|description|tags|user|sweep|agent|wandb.*|host ?(name)?|pid|git .*|commit|"
    r"(.* )?(dir|logdir|uri|url|port|date|timestamp|created|updated|run name)|datetime.*|(out|output|save|log) path",
    "setting": r"(.* )?(lr|learning ?rate|step ?size|wd|decay|momentum|nesterov|amsgrad|betas? ?\d?|eps|epsilon|bs|"
    r"batch ?size|warm ?up|schedule|scheduler|dropout|clip|smoothing|epochs|steps|iters|depth|layers|width)",
    "measure": r"((.* )?(loss|acc ?\d?|accuracy|error|err|score|f1|auc|auroc|ppl|perplexity|bleu|mse|rmse|mae|wer|"
    r"reward|runtime|duration|time|seconds|memory|throughput|(?<!max )grad norm)|value|"
    rf"{_QUALIFIER})( ({_QUALIFIER}|s|ms|mb|gb))*",
}


def bare(name: str) -> str:
    """The name without the prefix that a tracker gives it."""
    prefix = _CHOSEN.match(name) or _MEASURED.match(name) or _ATTACHED.match(name)
    return name[prefix.end() :] if prefix else name


def words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@lru_cache(maxsize=4096)
def role(name: str) -> Role:
    text = words(bare(name))
    found: Role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, text)), "unknown")
    if _CHOSEN.match(name):
        return "setting" if found in ("measure", "unknown", "length", "state") or text in ("name", "id") else found
    if _MEASURED.match(name) or _LOGGED.match(name):  # Such as the learning rate that a schedule ended at.
        return "length" if found == "length" else "measure"
    is_attached_state = _ATTACHED.match(name) and found == "state"
    return "record" if is_attached_state or name.startswith(("system_attrs", "tags.mlflow.")) else found


def roles(names: list[str]) -> dict[str, Role]:
    """Each column's role. Ray Tune gives a prefix to its settings alone, so its other columns are known too."""
    found = {name: role(name) for name in names}
    if "training_iteration" in names and any(name.startswith("config/") for name in names):
        found |= {name: "measure" for name in names if found[name] in ("setting", "unknown") and bare(name) == name}
    return found


def is_learning_rate(name: str) -> bool:
    return bool(_LEARNING_RATE.fullmatch(words(bare(name))))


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
