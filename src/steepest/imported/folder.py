"""Writing a report without replacing the table, or any file that is not as an earlier report left it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steepest.errors import SteepestError
from steepest.files import STUDY_FILE, SUITE_FILE, write_atomically
from steepest.report.study import FIGURE_NAMES
from steepest.results import EXPORTS

_RECEIPT = ".steepest-judged"  # the hash of each file that was written here
_WRITTEN = [*(name for name in EXPORTS if name != "figures"), *(f"figures/{name}.svg" for name in FIGURE_NAMES)]


@contextmanager
def claimed(folder: Path, source: Path | None) -> Iterator[None]:
    fix = "Choose another folder with --out."
    if folder.exists() and not folder.is_dir():
        raise SteepestError(f"{folder} is a file, not a folder. {fix}")
    receipt, present = folder / _RECEIPT, _hashes(folder)
    ours = receipt.read_text("ascii").split() if receipt.exists() else []
    taken = [name for name in (STUDY_FILE, SUITE_FILE) if (folder / name).exists()]
    if taken := taken or [name for name, digest in present.items() if digest not in ours]:
        raise SteepestError(f"{folder} already holds {', '.join(taken)}, which judge did not write. {fix}")
    if source and source.exists() and any(source.samefile(folder / name) for name in present):
        raise SteepestError(f"The report in {folder} would replace {source}. {fix}")
    try:
        yield
    finally:
        write_atomically(receipt, "\n".join(_hashes(folder).values()))


def _hashes(folder: Path) -> dict[str, str]:
    paths = {name: folder / name for name in _WRITTEN}
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in paths.items() if path.exists()}
