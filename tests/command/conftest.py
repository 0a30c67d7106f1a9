import sys
import textwrap
from itertools import count

import pytest

from steepest.execution.shipping import pack_whole
from steepest.runners.command.inside.orders import Orders, Swap
from steepest.runners.command.launching import Launcher


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's working folder, with a way to write their files."""
    folder = (tmp_path / "project").resolve()
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def write(project):
    def write(name, text):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(textwrap.dedent(text), "utf-8")
        return project / name

    return write


@pytest.fixture
def launcher(project):
    return Launcher(project, project / "study" / "outputs")


@pytest.fixture
def launch(launcher):
    """Start a command once. With `own_rate`, `factory` or else its own optimizer steps at `settings`."""
    numbers = count()

    def launch(*arguments, shift=0, seed=0, factory=None, own_rate=None, variables=None, **settings):
        swap = own_rate and Swap(factory and pack_whole(factory), pack_whole(settings), own_rate)
        arguments = [sys.executable if word == "python" else str(word) for word in arguments]
        home = launcher.outputs / str(next(numbers))
        return launcher.launch(arguments, variables or {}, Orders(seed, shift, swap), home)

    return launch
