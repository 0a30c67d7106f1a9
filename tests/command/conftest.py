import sys
import textwrap
from itertools import count

import pytest

from steepest import Contender
from steepest.runners.command.inside.protocol import ChildConfig
from steepest.runners.command.launching import Launcher, Start
from steepest.runners.command.replacement import make_swap
from steepest.runners.command.snapshot import Snapshot
from steepest.runners.command.supervisor import Limits


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's working folder, with a way to write their files."""
    folder = (tmp_path / "project").resolve()
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each start would compile steepest again.
    return folder


@pytest.fixture
def write(project):
    def write(name, text):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(textwrap.dedent(text), "utf-8")
        return (project / name).resolve()

    return write


@pytest.fixture
def launcher(project):
    """Makes a launcher on a new snapshot of the project."""
    return lambda: Launcher(Snapshot.take(project, project / "study", {}), [project / "study" / "ledgers"])


@pytest.fixture
def launch(launcher, project):
    """Start a command once, on a new snapshot unless one is given `on`.

    With `own_rate`, `factory` or else the script's own optimizer steps at `settings`. A `swap` says the same directly.
    """
    numbers = count()

    def launch(*arguments, shift=0, seed=0, factory=None, own_rate=None, variables=None, on=None, **settings):
        swap, probe_steps, label = (settings.pop(name, None) for name in ("swap", "probe_steps", "label"))
        limits = settings.pop("limits", Limits())
        if own_rate:
            swap = make_swap(Contender("rival" if factory else "yours", factory or "adamw"), settings, own_rate)
        arguments = [sys.executable if word == "python" else str(word) for word in arguments]
        home = project / "study" / "run-outputs" / "yours" / str(next(numbers))
        config = ChildConfig(seed, shift, swap, probe_steps, label=label)
        start = Start((), arguments=arguments, variables=variables or {}, config=config, home=home, limits=limits)
        return (on or launcher()).launch(start)

    return launch
