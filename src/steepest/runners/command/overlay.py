"""Covers the real working folder with a layer that takes all writes, and that only one run's processes see.

A run reaches large data in that folder through links, and native code writes unseen by Python. Only Linux has overlays,
and most containers forbid them. Run as a program, this module shows whether they work.
"""

import ctypes
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
UPPER = "upper"  # This folder in `scratch` takes the writes.


@functools.cache
def can_cover(folder: str, spared: tuple[str, ...]) -> bool:
    """Return whether `cover` works here with these folders. It is tried in another process, as it cannot be undone."""
    if sys.platform != "linux":
        return False
    with tempfile.TemporaryDirectory(prefix="steepest-") as scratch:
        trial = [sys.executable, "-I", "-S", __file__, folder, scratch, *spared]
        return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def cover(folder: str, scratch: str, *spared: str) -> None:
    """Send what this process and its children write under `folder` to `scratch`, but for the `spared` folders in it."""
    is_privileged = _leave_shared_mounts()
    _mount("none", "/", flags=_RECURSIVE | _SLAVE)
    disks = [place for place in _mount_points() if _is_within(place, folder) and not _is_within(place, *spared)]
    # Everything is opened before any of it is covered.
    layers = {}
    for index, place in enumerate(sorted({folder, *disks})):
        upper, work = Path(scratch, f"{UPPER}{index or ''}"), Path(scratch, f"work{index}")
        upper.mkdir()
        work.mkdir()
        layers[place] = f"lowerdir={_handle(place)},upperdir={_handle(upper)},workdir={_handle(work)}"
    real = {place: _handle(place) for place in sorted(spared) if os.path.isdir(place)}
    for place, options in layers.items():
        _mount("overlay", place, "overlay", options=f"{options},{'redirect_dir=on' if is_privileged else 'userxattr'}")
    for place, handle in real.items():
        _mount(handle, place, flags=_BIND | _RECURSIVE)


def _leave_shared_mounts() -> bool:
    """Get mounts of this process's own. Return False if that took a user namespace, as an ordinary user needs."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_MOUNTS) == 0:
        return True
    user, group = os.geteuid(), os.getegid()
    _check(libc.unshare(_NEW_USER | _NEW_MOUNTS))
    for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
        Path("/proc/self", name).write_text(text)
    return False


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(ctypes.CDLL(None, use_errno=True).mount(*names, ctypes.c_ulong(flags), options.encode() or None))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _handle(place: str | Path) -> str:
    """Return a name that outlasts mounts over it, and has no comma to escape."""
    return f"/proc/self/fd/{os.open(place, os.O_RDONLY)}"


def _mount_points() -> list[str]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), name)) for name in escaped]


def _is_within(place: str, *folders: str) -> bool:
    return any(map(Path(place).is_relative_to, folders))


if __name__ == "__main__":
    cover(*sys.argv[1:])
