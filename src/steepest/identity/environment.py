"""What surrounds a run: the installed distributions, and the environment variables that say nothing about it."""

import fnmatch
import functools
import hashlib
import os
import re
import sys
from pathlib import Path

LIVE_VARIABLES = (
    # The job and the machine.
    *("SLURM*", "SRUN_*", "SBATCH_*", "SUBMITIT_*", "PBS_*", "LSB_*", "PMI*", "JOB_ID", "ENVIRONMENT", "HOST*NAME"),
    *("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "MASTER_ADDR", "MASTER_PORT", "TMPDIR", "TMP", "TEMP"),
    # The terminal and the login.
    *("TERM", "TERM_*", "TERMCAP", "TERMINFO*", "*COLOR", "COLORTERM", "LS_COLORS", "COLUMNS", "LINES", "TMUX*"),
    *("STY", "WINDOW", "WINDOWID", "*DISPLAY", "SSH_*", "XDG_SESSION_*", "XDG_RUNTIME_DIR", "DBUS_*", "VSCODE_*"),
    *("KRB5CCNAME", "PS1", "PWD", "OLDPWD", "SHLVL", "_"),
    # Credentials that expire.
    *("HF_TOKEN", "WANDB_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
_LIVE = re.compile("|".join(map(fnmatch.translate, LIVE_VARIABLES)))
_TOP_LEVEL_NAME = re.compile(rb"^\w+", re.MULTILINE)


def is_live(name: str) -> bool:
    """Whether a variable differs between jobs and terminals, so that runs get its present value and it never counts."""
    return _LIVE.match(name) is not None


def installed(folder: str) -> dict[str, str]:
    """Return the distributions behind each import name in one site-packages folder, as in `{"yaml": "pyyaml-6.0"}`."""
    try:
        return _installed(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return {}


def installed_versions() -> dict[str, str]:
    """Return the distributions behind each name that this process can import."""
    return {name: version for folder in reversed(sys.path) for name, version in installed(folder or ".").items()}


@functools.lru_cache(maxsize=64)
def _installed(folder: str, changed: int) -> dict[str, str]:
    """Installing anything changes the folder's time, which is here to renew the cache."""
    versions: dict[str, list[str]] = {}
    for metadata in sorted(Path(folder).glob("*.*-info")):
        version = metadata.stem
        if origin := _read(metadata / "direct_url.json"):  # Two commits of a repository may have one version.
            version += f" ({hashlib.sha256(origin).hexdigest()[:8]})"
        for name in set(_TOP_LEVEL_NAME.findall(_read(metadata / "RECORD") or _read(metadata / "top_level.txt"))):
            versions.setdefault(name.decode(), []).append(version)
    return {name: ", ".join(found) for name, found in versions.items()}


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
