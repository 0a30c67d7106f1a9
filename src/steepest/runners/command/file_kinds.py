"""What a file's name says about its part in a study. docs/your-script.md has the same lists."""

import fnmatch
import os
import re
from collections.abc import Callable

from steepest.files import DEFAULT_FOLDER, STUDY_FILE, SUITE_FILE

OUTPUTS, SNAPSHOTS = "run-outputs", "snapshots"  # These are in a study's folder, and only its owner may open them.


def _matcher(patterns: str) -> Callable[[str], bool]:
    expression = re.compile("|".join(map(fnmatch.translate, patterns.split())))
    return lambda path: expression.match(path.rpartition(os.sep)[2]) is not None


_SHELL = "*.sh *.bash *.zsh *.sbatch *.slurm *.bat *.ps1 Makefile"
_CONFIGURATION = "*.yaml *.yml *.toml *.json *.ini *.cfg *.conf *.gin *.env .env.* .envrc"
is_shell_script = _matcher(_SHELL)
is_configuration = _matcher(_CONFIGURATION)
is_code = _matcher(f"*.py {_SHELL}")
is_code_or_configuration = _matcher(f"*.py {_SHELL} {_CONFIGURATION}")
is_document = _matcher("README* LICENSE* *.md *.rst *.ipynb")
is_checkpoint = _matcher("*.pt *.pth *.pth.tar *.ckpt *.safetensors *.keras *.onnx *model*.* *best*.* *weights*.*")
is_log = _matcher(f"*.log *.out *.err *tfevents* .*.sw? .DS_Store .steepest.lock {STUDY_FILE}*")
_is_left_out = _matcher(f"wandb mlruns lightning_logs __pycache__ .ipynb_checkpoints {DEFAULT_FOLDER}")
_is_tooling = _matcher(".git .hg .cache .*_cache node_modules site-packages")


def is_left_out(folder: str) -> bool:
    """Return whether a folder belongs to a tracker or to a study, so that runs do not see it."""
    return _is_left_out(folder) or _holds_any(folder, OUTPUTS, STUDY_FILE, SUITE_FILE)


def is_shared(folder: str) -> bool:
    """Return whether a folder is an environment, a cache or a repository's history, which runs use where it is."""
    return _is_tooling(folder) or _holds_any(folder, "pyvenv.cfg", "conda-meta")


def _holds_any(folder: str, *names: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in names)
