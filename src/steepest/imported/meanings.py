"""What headings and cells mean, in the spellings of W&B, MLflow, Optuna, Ray Tune and people."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

import pandas as pd

from steepest.errors import SteepestError, unknown
from steepest.imported.table import to_number

# A "problem", such as the data set, is what the optimizers are compared on. A "record" has no bearing on the score.
Role = Literal["optimizer", "seed", "state", "length", "run", "problem", "setting", "record", "measure", "unknown"]

_SETTING_PREFIX = r"(params?|parameters|config|hparams|hyperparameters)[._/:]"
_OTHER_PREFIX = r"(metrics|summary)[._/:]|values?_|(tags|user_attrs|system_attrs)[._]"
_LOGGED = r"(metrics|summary)[._/:]|values?_|(train|val|valid|eval|test|system|gradients|charts)/|_|lr-|system_attrs"
_QUALIFIER = r"best|final|last|mean|average|avg|std|min|max|train|training|val|valid|validation|test|eval|top ?\d"
_LEARNING_RATE = r"((optimi[sz]er|optim|opt|train|training|base|peak|max|init|initial) )?(lr|learning ?rate)"

# The first pattern that matches all the `words` of a heading gives its role.
_ROLES: dict[Role, str] = {
    "optimizer": r"(.* )?(optimi[sz]er|optim|opt)( (name|type|class|cls|target))?",
    "seed": r"(.* )?(seed|random state)( (id|no|number|value))?|repeat|repetition|replicate|rep|fold",
    "state": r"(run |trial )?(state|status)",
    "length": r"(trainer |train |training )?(global |current |last |final |stopped )?(step|epoch|iter|iteration)"
    r"( (num|idx|index))?|tokens|.* seen|(step|epoch|iter|iteration)s (done|run|trained|completed)",
    "run": r"(run|trial)( (id|uuid|number|no|name))?|id|uuid|number|(display )?name",
    "problem": r"(data ?set|task|benchmark|env|model|arch|architecture)( (name|id|name or path))?|metric|key|split",
    "setting": r"(.* )?(lr|learning ?rate|step ?size|wd|decay|momentum|nesterov|amsgrad|betas? ?\d?|eps|epsilon|bs|"
    r"batch ?size|warm ?up|schedule|scheduler|dropout|clip|smoothing|epochs|steps|iters|depth|layers|width)",
    "record": r"|unnamed \d+|index|no|done|group|job type|(experiment|exp|job) (name|id|tag)|source \w+|mlflow .*|"
    r"notes?|comments?|remarks?|description|tags|user|sweep|agent|wandb.*|host ?(name)?|pid|git .*|commit|"
    r"(.* )?(dir|logdir|uri|url|port|date|timestamp|created|updated|run name)|datetime.*|(out|output|save|log) path",
    "measure": r"((.* )?(loss|acc ?\d?|accuracy|error|err|score|f1|auc|auroc|ppl|perplexity|bleu|mse|rmse|mae|wer|"
    r"reward|runtime|duration|time|seconds|memory|throughput|(?<!max )grad norm)|value|"
    rf"{_QUALIFIER})( ({_QUALIFIER}|s|ms|mb|gb))*",
}
_STATES = {
    "finished": "finished complete completed done ok success succeeded successful",
    "diverged": "diverged diverges divergent div nan inf -inf +inf infinity -infinity ∞ -∞ #num!",
    "failed": "failed fail failure error errored crashed crash oom",  # Divergence may have been the cause.
    "short": "pruned killed stopped cancelled canceled aborted interrupted",  # It may have been ended for its score.
    "unfinished": "running pending waiting scheduled queued paused todo tbd preempted preempting timeout",
    "blank": "- -- – — ? na n/a #n/a none null nat \\n terminated",  # Ray says terminated of any trial that is over.
}
_STATE_BY_WORD = {word: state for state, words in _STATES.items() for word in words.split()} | {"": "blank"}


def without_prefix(heading: str) -> str:
    """Remove the prefix that a tracker gives a heading, such as "params."."""
    return re.sub(f"(?i)^({_SETTING_PREFIX}|{_OTHER_PREFIX})", "", heading)


def words(heading: str) -> str:
    """Return a heading's words, in lower case and without its prefix: "config/batchSize" gives "batch size"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", without_prefix(heading)).lower()))


def roles_of(table: pd.DataFrame) -> dict[str, Role]:
    """Tell each column's role from its heading."""
    is_ray = "training_iteration" in table and any(name.startswith("config/") for name in table.columns)
    roles: dict[str, Role] = {}
    for name in table.columns:
        role: Role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, words(name))), "unknown")
        if re.match(_SETTING_PREFIX, name, re.IGNORECASE):
            is_setting = role in ("measure", "unknown", "length", "state") or words(name) in ("name", "id")
            role = "setting" if is_setting else role
        elif re.match(_LOGGED, name, re.IGNORECASE) or (is_ray and role in ("setting", "unknown")):
            role = "length" if role == "length" else "measure"  # A logged learning rate is where its schedule ended.
        elif name == "loss" and all(map(is_word, table[name])):
            role = "setting"  # It names the loss function.
        roles[name] = role
    return roles


def having(roles: dict[str, Role], *wanted: Role) -> list[str]:
    """List the columns that have one of the `wanted` roles."""
    return [name for name, role in roles.items() if role in wanted]


def is_learning_rate(heading: str) -> bool:
    """Whether a column holds the learning rate."""
    return bool(re.fullmatch(_LEARNING_RATE, words(heading)))


def matching(wanted: str, headings: Iterable[str]) -> list[str]:
    """List the headings that are `wanted`: exactly, or else but for case, punctuation and a tracker's prefix."""
    exact = [name for name in headings if name == wanted or name.startswith(f"{wanted} (column ")]
    return exact or [name for name in headings if words(wanted) == words(name)]


def find_column(wanted: str, table: pd.DataFrame) -> str:
    """Return the heading of the one column that the user means by `wanted`."""
    if not (found := matching(wanted, table.columns)):
        raise unknown("column", wanted, table.columns)
    if len(found) > 1:
        raise SteepestError(f"{wanted!r} could be {' or '.join(map(repr, found))}. Name one in full.")
    return found[0]


def state_of(cell: str) -> str | None:
    """Return the key of `_STATES` that a cell gives for its run, such as "finished", or None."""
    return _STATE_BY_WORD.get(cell.lower().lstrip("'"))


def is_word(cell: str) -> bool:
    """Whether a cell holds neither a number, nor anything that stands in for a score."""
    return state_of(cell) is None and to_number(cell.replace(",", "")) is None


@lru_cache(maxsize=4096)
def value_of(cell: str) -> Any:
    """Return a setting or a seed, equal however it is spelled: 1e-3 and 0.001, or 7 and 7.0. A blank gives None."""
    if state_of(cell) == "blank" or cell.lower() == "nan":
        return None
    if cell.isdecimal():  # A 64-bit seed has more digits than a float.
        return int(cell)
    if (number := to_number(cell)) is None or not math.isfinite(number):
        return {"true": True, "false": False}.get(cell.lower(), cell)
    # A report shows six digits, and a run that is made from the report must join the one before it.
    return int(number) if number.is_integer() and abs(number) < 1e15 else float(f"{number:.6g}")


def values_of(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Read the `value_of` each cell in these columns."""
    return pd.DataFrame({name: list(map(value_of, table[name])) for name in names}, table.index, dtype=object)
