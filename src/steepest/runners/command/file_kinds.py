"""What a file's name says about its part in a study. docs/your-script.md has the same lists."""

import fnmatch
import os
import re
from collections.abc import Callable
from pathlib import Path

from steepest.files import DEFAULT_FOLDER, STUDY_FILE, SUITE_FILE

OUTPUTS, SNAPSHOTS = "run-outputs", "snapshots"  # These are in a study's folder, and only its owner may open them.
LARGE_BYTES = 10_000_000

_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "WANDB_CACHE_DIR", "MPLCONFIGDIR"),
)
_HOME_VARIABLES = "XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"
_CACHES_WITHIN = "hub", "modules", "xet", "huggingface", "torch", "wandb", "matplotlib", "triton", "steepest"
_CACHES_AT_HOME = (
    *(".cache", ".triton", ".nv", ".keras", ".matplotlib", ".netrc", ".config/wandb", ".config/Ultralytics"),
    *(".local/share/wandb", "Library/Caches"),
)


def _matcher(patterns: str) -> Callable[[str], bool]:
    expression = re.compile("|".join(map(fnmatch.translate, patterns.split())))
    return lambda path: expression.match(path.rpartition(os.sep)[2]) is not None


is_code = _matcher("*.py *.sh *.bash *.zsh *.sbatch *.slurm *.bat *.ps1 Makefile")
is_python = _matcher("*.py")
is_configuration = _matcher("*.yaml *.yml *.toml *.json *.ini *.cfg *.conf *.gin *.env .env.* .envrc")
is_document = _matcher("README* LICENSE* *.md *.rst *.ipynb")
is_checkpoint = _matcher("*.pt *.pth *.pth.tar *.ckpt *.safetensors *.keras *.onnx *model*.* *best*.* *weights*.*")
is_log = _matcher(f"*.log *.out *.err *tfevents* .*.sw? .DS_Store .steepest.lock {STUDY_FILE}*")
_is_left_out = _matcher(f"wandb mlruns lightning_logs __pycache__ .ipynb_checkpoints {DEFAULT_FOLDER}")
_is_tooling = _matcher(".git .hg .cache .*_cache node_modules site-packages")


def is_script(path: str) -> bool:
    """Whether a file is code or configuration."""
    return is_code(path) or is_configuration(path)


def is_left_out(folder: str) -> bool:
    """Whether a folder belongs to a tracker or to a study, so that runs do not see it."""
    return _is_left_out(folder) or _holds_any(folder, OUTPUTS, STUDY_FILE, SUITE_FILE)


def is_shared(folder: str) -> bool:
    """Whether a folder is an environment, a cache or a repository's history, which runs use where it is."""
    return _is_tooling(folder) or _holds_any(folder, "pyvenv.cfg", "conda-meta")


def cache_folders(variables: dict[str, str]) -> list[str]:
    """Return the places where libraries keep what they can make or fetch again."""
    places = [os.path.expanduser(f"~/{name}") for name in _CACHES_AT_HOME]
    places += filter(os.path.isabs, (variables.get(name, "") for name in _CACHE_VARIABLES))
    for place in filter(os.path.isabs, (variables.get(name, "") for name in _HOME_VARIABLES)):
        # People point these variables at a whole scratch disk, which holds their checkpoints too.
        is_only_cache = re.search("cache|hf|hugging|torch", Path(place).name.lower())
        places += [place] if is_only_cache else [os.path.join(place, name) for name in _CACHES_WITHIN]
    return [*{*map(os.path.normpath, places), *map(os.path.realpath, places)}]


def _holds_any(folder: str, *names: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in names)
