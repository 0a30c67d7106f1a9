"""What identifies an installed package: its code, and the versions of all that it requires."""

import hashlib
import importlib.metadata
import importlib.util
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from steepest.identity.environment import installed_versions
from steepest.origins import is_library_file

# Reading all of these would slow every study down, so only the modules that the code names are read.
_KNOWN_BY_VERSION = {"numpy", "steepest", "torch"}
_NATIVE_CODE = ".so", ".pyd"


@cache
def module_stamp(name: str) -> str:
    """Return a hash for a loaded module of an installed package."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    source = file.read_bytes() if file.suffix == ".py" and file.is_file() else b""
    return f"{name} {hashlib.sha256(source).hexdigest()} {package_stamp(name.partition('.')[0])}"


@cache
def package_stamp(name: str) -> str:
    """Return a hash for the package with this top-level import name, without importing it. It is "" for the user's."""
    if name in sys.stdlib_module_names:
        return name
    if name in _KNOWN_BY_VERSION:
        return f"{name} {_metadata(name)[0]}"
    spec = None
    with suppress(ImportError, ValueError):  # it was made up at run time
        spec = importlib.util.find_spec(name)
    found = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    places = [Path(place) for place in found if Path(place).is_absolute() and is_library_file(str(place))]
    if not places:
        return ""
    digest = hashlib.sha256(ascii(_required_versions(name)).encode())
    for place in places:
        for file in sorted(place.rglob("*")) if place.is_dir() else [place]:
            if file.suffix == ".py" and file.is_file():
                digest.update(file.read_bytes())
            elif file.suffix in _NATIVE_CODE and file.is_file():
                digest.update(str(file.stat().st_size).encode())
    return digest.hexdigest()


def _required_versions(name: str) -> list[tuple[str, str]]:
    """The distributions behind an import name, and those that they require, however indirectly."""
    waiting = [each.partition("-")[0] for each in installed_versions().get(name, "").split(", ") if each]
    versions: dict[str, str] = {}
    while waiting:
        if (required := waiting.pop()) not in versions:
            versions[required], requirements = _metadata(required)
            waiting += [] if required in _KNOWN_BY_VERSION else requirements
    return sorted(versions.items())


@cache
def _metadata(distribution: str) -> tuple[str, list[str]]:
    """Its version, and the names of the distributions that it needs without extras."""
    try:
        metadata = importlib.metadata.metadata(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "", []
    requirements = [each for each in metadata.get_all("Requires-Dist") or () if "extra" not in each.partition(";")[2]]
    return metadata["Version"], [re.split(r"[^\w.-]", each)[0] for each in requirements]
