"""Keeps a training script from changing the user's files, by a Python audit hook in each of its processes.

It also logs what the script reads, so that a stored run is reused only while those inputs are unchanged.
"""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from steepest.identity.watching import watch_variables
from steepest.runners.command.inside.patching import wrap_when_imported
from steepest.runners.command.inside.protocol import ACCESSES, GuardConfig, Journal
from steepest.runners.command.inside.reads import INDUCTOR_CACHE, AccessLog

# These functions write from C++ or Rust, which the audit hook does not see, so they are wrapped.
_NATIVE_SAVERS = {"torch.serialization": "save", "torch.jit._serialization": "save", "safetensors": "serialize_file"}
_CHECKPOINTS = ".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".bin", ".pkl"
_WRITING, _NOT_READING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC, os.O_WRONLY | os.O_TRUNC | os.O_EXCL
_PATH_TYPES = str, bytes, os.PathLike


def guard(journal: Journal, config: GuardConfig, began: int) -> None:
    """Guard and watch this process until it ends. Its run `began` at this time of the file system, in nanoseconds."""
    _import_from_copy(config)
    folders = map(_prefixes, ([journal.channel, *config.ledger_folders], config.caches, config.private))
    log = AccessLog(os.path.join(journal.channel, ACCESSES), *folders)
    writes = _WriteGuard(journal, config, log, began)

    def opened(path: Any, mode: str | None, flags: int) -> None:
        if isinstance(path, _PATH_TYPES):
            if not flags & _NOT_READING:
                log.note_read(path if type(path) is str else os.fsdecode(path))
            if flags & _WRITING:
                writes.before_write(path, keeps_content=not flags & os.O_TRUNC)

    def renamed(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        writes.claim_all_at(source, source_folder)
        writes.claim_all_at(target, target_folder)

    handlers: dict[str, Callable[..., None]] = {
        "open": opened,
        "import": lambda module, native_file, *_: log.note_read(native_file) if native_file else None,
        "os.listdir": log.note_listing,
        "os.scandir": log.note_listing,
        "os.truncate": lambda path, length: writes.before_write(path, keeps_content=True),
        "os.mkdir": lambda path, mode, folder: None if os.path.lexists(path) else writes.claim_all_at(path),
        "os.remove": writes.claim_all_at,
        "os.rename": renamed,
        "shutil.rmtree": lambda path, *_: writes.claim_all_at(os.path.realpath(path)),
    }

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        writes.before_write(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")), keeps_content=False)
        return original(*args, **kwargs)

    def open_tensors(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        log.note_read(os.fsdecode(filename))
        return original(filename, *args, **kwargs)

    wrap_when_imported("safetensors", "safe_open", open_tensors)
    for module, function in _NATIVE_SAVERS.items():
        wrap_when_imported(module, function, save)
    watch_variables(partial(log.note, "variable"))
    sys.addaudithook(lambda event, arguments: handlers[event](*arguments) if event in handlers else None)


def _import_from_copy(config: GuardConfig) -> None:
    """Point imports at the run's copy, since an editable install leads to files that the user may be editing."""
    inside, unmoved = _prefixes([config.folder]), _prefixes([*config.unmoved, *config.private])

    def moved(path: str) -> str:
        is_moved = (path + os.sep).startswith(inside) and not (path + os.sep).startswith(unmoved)
        return config.copy + path[len(config.folder) :] if is_moved else path

    sys.path[:] = map(moved, sys.path)
    for name, module in sys.modules.items():
        if name.startswith("__editable__") and hasattr(module, "MAPPING"):  # setuptools installs these.
            module.MAPPING.update({package: moved(path) for package, path in module.MAPPING.items()})


class _WriteGuard:
    """Stops a run before it changes a file that no run has made.

    Each run lists what it makes outside its own folders in a ledger, and the ledger's time is when that run ended. So a
    file that the user has written since then is theirs again.
    """

    def __init__(self, journal: Journal, config: GuardConfig, log: AccessLog, began: int) -> None:
        self.journal, self.config, self.log, self.began = journal, config, log, began
        self.private, self.caches = _prefixes(config.private), _prefixes(config.caches)
        self.claimed: set[str] = set()
        self.made_until: dict[str, int] = {}  # Runs have made these paths, and the last of them ended at this time.

    def before_write(self, path: Any, keeps_content: bool) -> None:
        """Log a write. If the run's copy only links to the user's file, replace the link with a file first."""
        if not isinstance(path, _PATH_TYPES):
            return
        entry, real = _entry(path), os.path.realpath(os.fsdecode(path))
        is_file_in_copy = entry.startswith(self.private) and os.path.isfile(real)
        if real.startswith(self.private):
            is_link_to_users_file = is_file_in_copy and os.stat(real).st_nlink > 1
        elif self._is_cache(real) or (os.path.exists(real) and not os.path.isfile(real)):
            return
        elif not (is_link_to_users_file := is_file_in_copy and self._is_users(real)):
            self._claim(real)
        if is_link_to_users_file:
            real, own = entry, f"{entry}.{os.getpid()}.tmp"
            shutil.copyfile(entry if keeps_content else os.devnull, own)
            os.replace(own, entry)
        self.log.note("write", real, os.path.getsize(real) if keeps_content and os.path.isfile(real) else 0)

    def claim_all_at(self, path: Any, folder_descriptor: int = -1) -> None:
        """Claim every file at or under a path that is about to be removed, replaced or first made."""
        if folder_descriptor >= 0:
            path = os.path.join(f"/proc/self/fd/{folder_descriptor}", os.fsdecode(path))
        entry = _entry(path)
        if (entry + os.sep).startswith(self.private) or self._is_cache(entry):
            return
        if os.path.isdir(entry) and not os.path.islink(entry):
            for folder, _, names in os.walk(entry):
                for name in names:
                    self._claim(os.path.join(folder, name))
        else:
            self._claim(entry)

    def _claim(self, path: str) -> None:
        """Stop the run if the file is the user's. Otherwise add it to the ledger, so that runs may overwrite it."""
        if self._is_users(path):
            self.journal.refuse(
                f"The script was about to change {path}, which is outside the working folder and was not made by a run "
                "of this study. It was stopped first, and the file is unharmed. Give the script {out} or a relative "
                "path inside the working folder for what it saves, or move that file away."
            )
        if path not in self.claimed:
            self.claimed.add(path)
            with open(os.open(self.config.ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab", 0) as ledger:
                ledger.write(os.fsencode(path) + b"\0")

    def _is_cache(self, path: str) -> bool:
        is_named_so = f"{os.sep}__pycache__" in path or INDUCTOR_CACHE in path
        return is_named_so or (path + os.sep).startswith(self.caches) or path == self.config.ledger

    def _is_users(self, path: str) -> bool:
        if path in self.claimed or not (os.path.isfile(path) or os.path.islink(path)):
            return False
        status = os.lstat(path)
        # Native code may have made it during this run. But a run's checkpoints are all in its ledger, so any other
        # fresh one is from a job that the user has running beside the study.
        is_fresh = self.began < status.st_mtime_ns <= status.st_ctime_ns
        if status.st_size == 0 or (is_fresh and not path.endswith(_CHECKPOINTS)):
            return False
        changed = self.began if is_fresh else max(status.st_mtime_ns, status.st_ctime_ns)
        if self._made_until(path) < changed:
            self._read_ledgers()
        return self._made_until(path) < changed

    def _made_until(self, path: str) -> int:
        """Return when the last run that made this path or a folder above it ended, or 0 if none did."""
        parent = os.path.dirname(path)
        return max(self.made_until.get(path, 0), self._made_until(parent) if parent != path else 0)

    def _read_ledgers(self) -> None:
        self.made_until = {}
        for folder in filter(os.path.isdir, self.config.ledger_folders):
            for ledger in os.scandir(folder):
                with suppress(FileNotFoundError), open(ledger, "rb") as file:  # Its run may remove it.
                    for path in os.fsdecode(file.read()).split("\0")[:-1]:
                        self.made_until[path] = max(ledger.stat().st_mtime_ns, self.made_until.get(path, 0))


def _entry(path: Any) -> str:
    """Return the real path, except that a link at its end is not followed."""
    folder, name = os.path.split(os.fsdecode(path).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _prefixes(folders: list[str]) -> tuple[str, ...]:
    return tuple(os.path.join(folder, "") for folder in folders)
