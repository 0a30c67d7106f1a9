"""Covers the working folder with a layer that takes all writes, and that only one run's processes see. Linux only.

Nothing is copied until it is written, every path stays the same, and the real files are out of reach of any crash.
"""

import ctypes
import errno
import os
import re
import sys
from pathlib import Path

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000


def cover(folder: str, linked: list[str], scratch: str, hidden: list[str], through: list[str], is_proven: bool) -> None:
    """For this process and its children, writes under `folder` and `linked` go to `scratch`, unless to `through`.

    The `hidden` folders look empty. Raises OSError where the system does not allow it. `is_proven`: it has
    worked for this folder before.
    """
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "overlays need Linux")
    is_privileged = _leave_shared_mounts()
    _mount("none", "/", flags=_RECURSIVE | _SLAVE)
    tops, spared = [folder, *linked], [*hidden, *through]
    if not (is_privileged or is_proven):
        for top in tops:
            _check_owners(top, spared)
    below = [place for place in _mount_points() if _is_within(place, tops) and not _is_within(place, spared)]
    # All is opened before any of it is covered.
    layers = []
    for index, place in enumerate(sorted({*tops, *below})):
        upper, work = Path(scratch, f"upper{index}"), Path(scratch, f"work{index}")
        upper.mkdir()
        work.mkdir()
        upper.chmod(os.stat(place).st_mode & 0o7777)
        layers.append((place, f"lowerdir={_handle(place)},upperdir={_handle(upper)},workdir={_handle(work)}"))
    real = {place: _handle(place) for place in through}
    for place, options in layers:
        _mount("overlay", place, "overlay", options=f"{options},{'redirect_dir=on' if is_privileged else 'userxattr'}")
    for place in hidden:
        _mount("tmpfs", place, "tmpfs")
    for place, handle in sorted(real.items()):
        os.makedirs(place, exist_ok=True)
        _mount(handle, place, flags=_BIND | _RECURSIVE)


def _leave_shared_mounts() -> bool:
    """Whether it took no namespace of users, in which an ordinary user may mount."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_MOUNTS) == 0:
        return True
    user, group = os.geteuid(), os.getegid()
    _check(libc.unshare(_NEW_USER | _NEW_MOUNTS))
    for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
        Path("/proc/self", name).write_text(text)
    return False


def _check_owners(folder: str, spared: list[str]) -> None:
    """In a namespace of users, an overlay cannot take over a file of another user or group."""
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if os.path.join(place, name) not in spared]
        for path in (place, *(os.path.join(place, name) for name in files)):
            status = os.lstat(path)
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()) and os.access(path, os.W_OK):
                raise OSError(errno.EOVERFLOW, "it has another owner", path)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(ctypes.CDLL(None, use_errno=True).mount(*names, ctypes.c_ulong(flags), options.encode() or None))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _handle(place: str | Path) -> str:
    """A name that outlasts mounts over it, and has no comma to escape."""
    return f"/proc/self/fd/{os.open(place, os.O_RDONLY)}"


def _mount_points() -> list[str]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), name)) for name in escaped]


def _is_within(place: str, folders: list[str]) -> bool:
    return any(map(Path(place).is_relative_to, folders))
