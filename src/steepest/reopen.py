"""`steepest.load`, which reads results from a folder."""

import os
from pathlib import Path

from steepest.files import STUDY_FILE
from steepest.papers import reproduction_class
from steepest.results import Results, Suite
from steepest.study.loading import load_study, load_suite, of_latest_command
from steepest.study.storage.folders import suite_tasks


def load(folder: str | os.PathLike[str]) -> Results | Suite:
    """Read the results of a study or a suite, as far as it has come. It may still be running.

    Args:
        folder: The folder that `compare` wrote, which holds study.db or suite.json.

    Example:
        `print(steepest.load("my-study").verdict)`
    """
    path = Path(folder).expanduser()
    if (path / STUDY_FILE).is_file():
        return load_study(path)
    # A reproduction must come back as one, or saving it would replace its report with a plain suite's.
    return load_suite(path, reproduction_class(suite_tasks(path)) or of_latest_command)
