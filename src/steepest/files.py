"""Writing files that are whole or absent, under names that every system accepts."""

import hashlib
import os
import re
import secrets
from pathlib import Path
from typing import Any

from steepest.errors import SteepestError

# Windows reserves the names that are excluded first.
_PLAIN_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,63}")

STUDY_FILE = "study.db"
SUITE_FILE = "suite.json"
DEFAULT_FOLDER = Path("steepest-runs")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step: after a crash or a full disk it holds the old content or the new."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner can read.
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def existing_paths(paths: Any) -> tuple[Path, ...]:
    """Return the path or paths that were given as `reads`, and refuse one that does not exist."""
    found = tuple(Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths))
    if missing := [str(path) for path in found if not path.exists()]:
        raise SteepestError(f"reads names {missing[0]}, which does not exist.")
    return found


def safe_name(text: str) -> str:
    """Return a portable file name with no dot. Different texts get different names, even where case is ignored."""
    if _PLAIN_NAME.fullmatch(text):
        return text
    readable = re.sub(r"[^a-z0-9_]+", "-", text.lower())[:48].strip("-") or "name"
    digest = hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:12]
    return f"{readable}~{digest}"  # A plain name never has a tilde.
