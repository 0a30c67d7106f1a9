"""How much memory is left for this process."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")
# These are the files of cgroup v2 and of v1.
_LIMIT_AND_USE = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")


def free_memory() -> int:
    """Return the bytes that can still be taken, within a container's or a batch job's limit if there is one."""
    free = [psutil.virtual_memory().available]
    for folder in _cgroup_folders():
        for limit_file, use_file in _LIMIT_AND_USE:
            with suppress(OSError, ValueError):  # The file is absent, or the limit is "max".
                limit, used = (int((folder / file).read_text()) for file in (limit_file, use_file))
                lines = (folder / "memory.stat").read_text().splitlines()
                cache = max((int(line.split()[1]) for line in lines if "inactive_file " in line), default=0)
                free.append(limit - used + cache)
    return max(0, min(free))


def _cgroup_folders() -> list[Path]:
    """This process's groups and all above them: Slurm limits a job, not its step, and a container sees only a root."""
    folders = []
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):  # Only v1 names its controllers.
                own = Path(group.lstrip("/"))
                folders += [CGROUP / controllers / part for part in (own, *own.parents)]
    return folders
