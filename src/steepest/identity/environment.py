"""What surrounds a run: the installed packages, and the environment variables that say nothing about it."""

import fnmatch
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from steepest.origins import is_library_file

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
# Reading all the files of these packages would slow every study down, so only the modules that the code names are read.
_KNOWN_BY_VERSION = {"numpy", "steepest", "torch"}


def is_live(name: str) -> bool:
    """Tell whether a variable differs between jobs and terminals. Runs get its present value, and it never counts."""
    return _LIVE.match(name) is not None


def installed(folder: str) -> dict[str, str]:
    """Return the distributions behind each import name in one site-packages folder, as in `{"yaml": "pyyaml-6.0"}`."""
    try:
        return _installed(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return {}


@lru_cache(maxsize=64)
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


@cache
def module_stamp(name: str) -> str:
    """Return a hash of a loaded module of an installed package, and of that package."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    source = _read(file) if file.suffix == ".py" else b""
    return f"{name} {hashlib.sha256(source).hexdigest()} {package_stamp(name.partition('.')[0])}"


@cache
def package_stamp(name: str) -> str:
    """Return a hash of an installed package's code, configuration files and requirements, without importing it.

    `name` is the top-level import name. The hash of a package of the user's own is "".
    """
    if name in sys.stdlib_module_names:
        return name
    if name in _KNOWN_BY_VERSION:
        return f"{name} {_metadata(name)[0]}"
    found: list[str] = []
    with suppress(ImportError, ValueError):  # A module may have been made up at run time.
        if spec := importlib.util.find_spec(name):
            found += map(str, spec.submodule_search_locations or [spec.origin or ""])
    if not (places := [Path(place) for place in found if os.path.isabs(place) and is_library_file(place)]):
        return ""
    digest = hashlib.sha256(ascii(_required_versions(name)).encode())
    for place in places:
        for file in sorted(place.rglob("*")) if place.is_dir() else [place]:
            if file.suffix in (".py", ".json", ".yaml", ".yml", ".toml"):
                digest.update(_read(file))
            elif file.suffix in (".so", ".pyd") and file.is_file():
                digest.update(str(file.stat().st_size).encode())
    return digest.hexdigest()


def _required_versions(name: str) -> list[tuple[str, str]]:
    """Return the distributions behind an import name, and those that they require, however indirectly."""
    own = next(filter(None, (installed(folder or ".").get(name) for folder in sys.path)), "")
    waiting = [distribution.partition("-")[0] for distribution in own.split(", ") if distribution]
    versions: dict[str, str] = {}
    while waiting:
        if (required := waiting.pop()) not in versions:
            versions[required], requirements = _metadata(required)
            waiting += [] if required in _KNOWN_BY_VERSION else requirements
    return sorted(versions.items())


@cache
def _metadata(distribution: str) -> tuple[str, list[str]]:
    """Return a distribution's version, and the names of those that it needs without extras."""
    try:
        metadata = importlib.metadata.metadata(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "", []
    requirements = [line for line in metadata.get_all("Requires-Dist") or () if "extra" not in line.partition(";")[2]]
    return metadata["Version"], [re.split(r"[^\w.-]", line)[0] for line in requirements]
