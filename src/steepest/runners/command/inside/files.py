"""Keeps a script from changing the user's files, and notes what it reads."""

import json
import os
import re
import shutil
import stat
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from steepest.runners.command.inside.orders import Journal
from steepest.runners.command.inside.patching import when_imported, wrap
from steepest.runners.command.remedies import OVERWRITES, RESUMES

GUARD_CONFIG, ACCESSES = "guard.json", "accesses"  # These files are in the channel.
MOST_ALIKE = 10  # Once a process has read so many files of one type in one folder, all such files count as one input.
MOST_ACCESS_BYTES = 30_000_000  # A DataLoader's new workers note the same files again in each epoch.

_LOADERS = {"torch": "load", "safetensors.torch": "load_file", "numpy": "load", "pickle": "load"}
_NATIVE_SAVERS = {"torch.serialization": "save", "torch.jit._serialization": "save", "safetensors": "serialize_file"}
_CHECKPOINTS = ".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".bin", ".pkl"
_SYSTEM_FOLDERS = (
    *("/proc/", "/sys/", "/etc/", "/run/", "/dev/fd/", "/var/lib/", "/var/run/", "/var/spool/"),
    *("/usr/bin/", "/usr/lib/", "/usr/share/", "/usr/local/cuda"),
)
# Logins and tools' settings, in the home folder, change without a bearing on any run.
_SETTINGS_AT_HOME = ".aws", ".azure", ".config", ".gitconfig", ".kube", ".ssh", ".databrickscfg", ".comet.config"
_GIT, _PYCACHE, _INDUCTOR = (os.sep + name for name in (".git" + os.sep, "__pycache__", "torchinductor_"))
_WRITING, _NOT_READING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC, os.O_WRONLY | os.O_TRUNC | os.O_EXCL
_LIBRARY = re.compile(r"(site|dist)-packages[/\\][^/\\]*")
_PATH_TYPES = str, bytes, os.PathLike


class GuardConfig(NamedTuple):
    folder: str  # the user's working folder
    copy: str  # the run's copy of it
    unmoved: list[str]  # the parts of the working folder that are used where they are, such as environments
    private: list[str]  # the folders that are the run's own
    caches: list[str]
    began: int  # the file system's time when the run began, in nanoseconds
    ledger: str  # the file that lists what this run has made elsewhere
    ledger_folders: list[str]  # where the ledgers of other runs are


def guard(journal: Journal, channel: str) -> None:
    """Guard and watch this process until it ends."""
    with open(os.path.join(channel, GUARD_CONFIG), encoding="utf-8") as file:
        config = GuardConfig(**json.load(file))
    _import_from_copy(config)
    accesses = _Accesses(os.path.join(channel, ACCESSES), config)
    writes = _WriteGuard(journal, config, accesses)

    def opened(path: Any, mode: str | None, flags: int) -> None:
        if isinstance(path, _PATH_TYPES):
            if not flags & _NOT_READING:
                accesses.note_read(path if type(path) is str else os.fsdecode(path))
            if flags & _WRITING:
                writes.before_write(path, keeps_content=not flags & os.O_TRUNC)

    handlers: dict[str, Callable[..., None]] = {
        "open": opened,
        "import": lambda module, native_file, *_: accesses.note_read(native_file) if native_file else None,
        "os.listdir": accesses.note_listing,
        "os.scandir": accesses.note_listing,
        "os.truncate": lambda path, length: writes.before_write(path, keeps_content=True),
        "os.mkdir": lambda path, mode, folder: writes.before_mkdir(path),
        "os.remove": writes.before_removal,
        "os.rename": writes.before_rename,
        "shutil.rmtree": lambda path, *_: writes.before_removal(os.path.realpath(path)),
    }

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*arguments)

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        writes.before_write(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")), keeps_content=False)
        return original(*args, **kwargs)

    def open_tensors(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        accesses.note_read(os.fsdecode(filename))
        return original(filename, *args, **kwargs)

    when_imported("safetensors", partial(wrap, name="safe_open", around=open_tensors))
    for module, function in _NATIVE_SAVERS.items():
        when_imported(module, partial(wrap, name=function, around=save))
    accesses.watch_variables()
    sys.addaudithook(audit)


def _import_from_copy(config: GuardConfig) -> None:
    """An editable install of the working folder leads to the real one, which the user may be editing."""
    inside, unmoved = _prefixes([config.folder]), _prefixes([*config.unmoved, *config.private])

    def moved(path: str) -> str:
        is_moved = (path + os.sep).startswith(inside) and not (path + os.sep).startswith(unmoved)
        return config.copy + path[len(config.folder) :] if is_moved else path

    sys.path[:] = map(moved, sys.path)
    for name, module in sys.modules.items():
        if name.startswith("__editable__") and hasattr(module, "MAPPING"):  # setuptools installs these.
            module.MAPPING.update({package: moved(path) for package, path in module.MAPPING.items()})


class Checkpoints:
    """A script that loads a file before its first step, and later writes it anew, has resumed from it."""

    def __init__(self, journal: Journal, began: int) -> None:
        self.journal, self.began, self.is_early = journal, began, True
        self.loaded: dict[str, int] = {}
        for module, function in _LOADERS.items():
            when_imported(module, partial(wrap, name=function, around=self._load))

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        source = next(iter((*args, *kwargs.values())), None)
        path: Any = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        is_file = self.is_early and isinstance(path, str | os.PathLike) and os.path.isfile(path)
        if is_file and (changed := os.stat(path).st_mtime_ns) < self.began:
            self.loaded[os.path.abspath(path)] = changed
        return original(*args, **kwargs)

    def check(self) -> None:
        for path, changed in self.loaded.items():
            if os.path.isfile(path) and os.stat(path).st_mtime_ns != changed:
                self.journal.refuse(RESUMES.format(f"it loaded {os.path.relpath(path)}, and then saved over it"))


class _Accesses:
    """Appends a record of kind, size, time and name for each thing that is used. The driver makes sense of them."""

    def __init__(self, file: str, config: GuardConfig) -> None:
        self.descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        self.seen: set[str] = set()
        self.alike: Counter[str] = Counter()
        self.is_full = False
        ours = os.path.normpath(os.path.join(__file__, *[os.pardir] * 4))
        self.ignored = _SYSTEM_FOLDERS + _prefixes(
            [os.path.dirname(os.__file__), ours, os.path.dirname(file), *config.ledger_folders]
        )
        self.ignored += tuple(os.path.join(os.path.expanduser("~"), name) for name in _SETTINGS_AT_HOME)
        self.caches, self.private = _prefixes(config.caches), _prefixes(config.private)

    def note(self, kind: str, name: str, size: int = -1, changed: int = 0) -> None:
        os.write(self.descriptor, os.fsencode(f"{kind} {size} {changed} {name}\0"))

    def note_read(self, path: str) -> None:
        path = os.path.abspath(path)
        if path.endswith(".pyc") and "__pycache__" in path:  # A module counts by its source.
            folder, _, name = path.rpartition("__pycache__" + os.sep)
            path = folder + name.partition(".")[0] + ".py"
        pattern = "" if path.endswith((".py", ".so")) else pattern_of(path)
        if pattern and (self.is_full or self.alike[pattern] >= MOST_ALIKE):
            return
        library = _LIBRARY.search(path) if "-packages" in path else None
        key = path[: library.end()] if library else path
        if key in self.seen or (key.endswith("-info") if library else self._is_ignored(path)):
            return
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            if library:
                return
            self.note("read", path)
        else:
            if stat.S_ISREG(status.st_mode):
                self.note("library" if library else "read", path, status.st_size, status.st_mtime_ns)
                self.alike[pattern] += 1
                if pattern and not library and self.alike[pattern] == MOST_ALIKE:
                    self.note("data", pattern)
        self.seen.add(key)
        if len(self.seen) % 100 == 0:
            self.is_full = os.fstat(self.descriptor).st_size > MOST_ACCESS_BYTES

    def note_listing(self, path: Any) -> None:
        if isinstance(path, int) or self.is_full:
            return
        folder = os.path.abspath(os.fsdecode(path or "."))
        if folder in self.seen or self._is_ignored(folder + os.sep) or _LIBRARY.search(folder + os.sep):
            return
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if "importlib" in package or package in ("steepest", "pkg_resources"):  # These search all of `sys.path`.
                return
            if package not in sys.stdlib_module_names:
                break
        self.seen.add(folder)
        self.note("listing", folder)

    def _is_ignored(self, path: str) -> bool:
        if path.startswith(self.ignored) or _GIT in path or _INDUCTOR in path:
            return True
        return path.startswith(self.caches) and not path.startswith(self.private)

    def watch_variables(self) -> None:
        """A copy of all the variables, which asks for each in their order, says nothing about any of them."""
        being_copied: deque[str] = deque()
        noted: set[str] = set()

        def iterate(original: Callable[..., Iterator[Any]], environ: Any) -> Iterator[Any]:
            being_copied.clear()
            being_copied.extend(original(environ))
            return original(environ)

        def read(original: Callable[..., Any], environ: Any, name: Any) -> Any:
            if is_compiling[0]():  # Noting it would break the graph of a compiled model.
                return original(environ, name)
            if being_copied and being_copied[0] == name:
                being_copied.popleft()
            elif isinstance(name, str) and name not in noted:
                noted.add(name)
                self.note("variable", name)
            return original(environ, name)

        is_compiling = [lambda: False]
        when_imported("torch", lambda torch: is_compiling.insert(0, torch.compiler.is_dynamo_compiling))
        wrap(type(os.environ), "__iter__", iterate)
        wrap(type(os.environ), "__getitem__", read)


class _WriteGuard:
    """Stops a run before it changes a file that no run has made.

    Each run lists what it makes outside its own folders in a ledger, and the ledger's time is when that run ended. So a
    file that the user has written since then is theirs again.
    """

    def __init__(self, journal: Journal, config: GuardConfig, accesses: _Accesses) -> None:
        self.journal, self.config, self.accesses = journal, config, accesses
        self.private, self.caches = _prefixes(config.private), _prefixes(config.caches)
        self.claimed: set[str] = set()
        self.made_until: dict[str, int] = {}

    def before_write(self, path: Any, keeps_content: bool) -> None:
        if not isinstance(path, _PATH_TYPES):
            return
        entry, real = _entry(path), os.path.realpath(os.fsdecode(path))
        is_link_in_copy = entry.startswith(self.private) and os.path.isfile(real)
        if real.startswith(self.private):
            is_link_in_copy = is_link_in_copy and os.stat(real).st_nlink > 1
        elif self._is_cache(real) or (os.path.exists(real) and not os.path.isfile(real)):
            return
        elif not (is_link_in_copy := is_link_in_copy and self._is_users(real)):
            self._claim(real)
        if is_link_in_copy:  # The run gets a file of its own in place of the link.
            real, own = entry, f"{entry}.{os.getpid()}.tmp"
            shutil.copyfile(entry if keeps_content else os.devnull, own)
            os.replace(own, entry)
        if f"write {real}" not in self.accesses.seen:
            self.accesses.seen.add(f"write {real}")
            self.accesses.note("write", real, os.path.getsize(real) if keeps_content and os.path.isfile(real) else 0)

    def before_mkdir(self, path: Any) -> None:
        if not os.path.lexists(path):
            self.before_removal(path)

    def before_rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self.before_removal(source, source_folder)
        self.before_removal(target, target_folder)

    def before_removal(self, path: Any, folder_descriptor: int = -1) -> None:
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
        if path in self.claimed:
            return
        if self._is_users(path):
            self.journal.refuse(OVERWRITES.format(path))
        self.claimed.add(path)
        with open(os.open(self.config.ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab", 0) as ledger:
            ledger.write(os.fsencode(path) + b"\0")

    def _is_cache(self, path: str) -> bool:
        is_named_so = _PYCACHE in path or _INDUCTOR in path
        return is_named_so or (path + os.sep).startswith(self.caches) or path == self.config.ledger

    def _is_users(self, path: str) -> bool:
        if path in self.claimed or not (os.path.isfile(path) or os.path.islink(path)):
            return False
        status = os.lstat(path)
        # Native code may have made it during this run. But a run's checkpoints are all in its ledger, so any other
        # fresh one is from a job that the user has running beside the study.
        is_fresh = self.config.began < status.st_mtime_ns <= status.st_ctime_ns
        if status.st_size == 0 or (is_fresh and not path.endswith(_CHECKPOINTS)):
            return False
        changed = self.config.began if is_fresh else max(status.st_mtime_ns, status.st_ctime_ns)
        if self._made_until(path) < changed:
            self.made_until = read_ledgers(self.config.ledger_folders)
        return self._made_until(path) < changed

    def _made_until(self, path: str) -> int:
        """A run that made a folder also made what was put there before it ended."""
        parent = os.path.dirname(path)
        return max(self.made_until.get(path, 0), self._made_until(parent) if parent != path else 0)


def read_ledgers(folders: list[str]) -> dict[str, int]:
    """Return each path that runs have made outside their own folders, with the time when the last of them ended."""
    made_until: dict[str, int] = {}
    for ledger in (entry for folder in filter(os.path.isdir, folders) for entry in os.scandir(folder)):
        try:
            with open(ledger, "rb") as file:
                paths, ended = os.fsdecode(file.read()).split("\0")[:-1], ledger.stat().st_mtime_ns
        except FileNotFoundError:  # Its run has ended, and left nothing.
            continue
        made_until.update({path: max(ended, made_until.get(path, 0)) for path in paths})
    return made_until


def pattern_of(path: str) -> str:
    """Return the pattern for the files of this one's type in its folder, such as cats/*.jpg."""
    name, dot = path.rfind(os.sep) + 1, path.rfind(".")
    return f"{path[:name]}*{path[dot:] if dot > name else ''}"


def _entry(path: Any) -> str:
    """Return the real path, except that a link at its end is not followed."""
    folder, name = os.path.split(os.fsdecode(path).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _prefixes(folders: list[str]) -> tuple[str, ...]:
    return tuple(os.path.join(folder, "") for folder in folders)
