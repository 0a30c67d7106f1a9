"""The data folder, and fetching what it lacks. A file or folder gets its final name only once it is complete."""

import os
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
import pooch
import requests
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from steepest.errors import SteepestError

RETRIES = 2  # Each address is tried again so many times, after pauses of one and two seconds.


@dataclass(frozen=True)
class Download:
    """A published file: its place in the data folder, its addresses in order of preference, and its checksum."""

    path: str
    urls: Sequence[str]
    sha256: str


def data_folder() -> Path:
    """Return `STEEPEST_DATA`, or else steepest/data in the user's cache folder."""
    chosen = os.environ.get("STEEPEST_DATA")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("steepest") / "data"


def located(path: str | Path) -> Path:
    """Return the place of `path` in the data folder. Unpacking can double its first folder, as in mnist/mnist."""
    usual, deeper = data_folder() / path, data_folder() / Path(path).parts[0] / path
    return deeper if not usual.exists() and deeper.exists() else usual


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file if it turns out to be cut short or of another kind."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, tarfile.TarError) as error:
        raise SteepestError(
            f"Cannot read {path}: {error}. If it is damaged, remove it and it will be downloaded afresh."
        ) from error


def _stream(url: str, destination: str, _: object) -> None:
    console = Console(stderr=True)
    with (
        requests.get(url, stream=True, timeout=30) as response,
        open(destination, "wb") as file,
        Progress(*Progress.get_default_columns(), DownloadColumn(), console=console) as progress,
    ):
        response.raise_for_status()
        bar = progress.add_task(f"Downloading {url}", total=int(response.headers.get("content-length", 0)) or None)
        for chunk in response.iter_content(1 << 16):
            progress.advance(bar, file.write(chunk))


def _why_not_fetched(download: Download) -> str | None:
    path = data_folder() / download.path
    store = pooch.Pooch(path.parent, "", registry={path.name: download.sha256}, retry_if_failed=RETRIES)
    for url in download.urls:
        store.urls[path.name] = url
        try:
            store.fetch(path.name, downloader=_stream)
        except requests.RequestException as error:
            cause = f"the download failed ({type(error).__name__})"
        except ValueError:
            cause = "the downloaded file had the wrong checksum"
        except OSError as error:
            raise SteepestError(f"Cannot write {path}: {error}. STEEPEST_DATA names another data folder.") from error
        else:
            return None
    return cause


def fetch_all(downloads: Sequence[Download]) -> None:
    """Download those that the data folder lacks. If one fails, the error names all that are still missing."""
    folder = data_folder()
    missing = [download for download in downloads if not located(download.path).exists()]
    for done, download in enumerate(missing):
        if cause := _why_not_fetched(download):
            wanted = "; ".join(f"get {file.urls[0]} and save it as {folder / file.path}" for file in missing[done:])
            raise SteepestError(
                f"{Path(download.path).name} is not in the data folder, and {cause}. Try again, or {wanted}. "
                "STEEPEST_DATA names another data folder."
            )


def fetch(download: Download) -> Path:
    """Download a file to the data folder, and return its path. One that is already there is used as it is."""
    fetch_all([download])
    return located(download.path)


def create_folder(folder: Path, fill: Callable[[Path], object]) -> None:
    """Create `folder` whole or not at all: `fill(scratch)` makes `scratch / folder.name`, which is then moved."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".unpacking-") as scratch:
            fill(Path(scratch))
            if not folder.exists():  # Another process may have finished first.
                (Path(scratch) / folder.name).rename(folder)
    except OSError as error:
        raise SteepestError(f"Cannot create {folder}: {error}") from error


def unnested(folder: Path) -> Path:
    """Find the folder with the data, which unpacking into a folder of the archive's name puts one level down."""
    inside = [path.name for path in folder.glob("[!._@]*") if path.is_dir()]  # This skips .git, __MACOSX and @eaDir.
    return folder / folder.name if inside == [folder.name] else folder


def fetch_unpacked(archive: Download, name: str) -> Path:
    """Download a tar archive and unpack its folder `name` beside it, unless that exists. Return the folder."""
    folder = located(Path(archive.path).with_name(name))
    if not folder.is_dir():
        path = fetch(archive)

        def unpack(scratch: Path) -> None:
            with reading(path):
                pooch.Untar(extract_dir=str(scratch))(str(path), "download", None)

        create_folder(folder, unpack)
    return unnested(folder)
