"""Refuses a command whose script the guard of the user's files would not reach."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from steepest.errors import SteepestError

_ELSEWHERE = "starts the script somewhere else. Start steepest itself there, or give it --cluster slurm"
_FORGETFUL = "drops PYTHONPATH, by which steepest is loaded. Keep what is there, as in PYTHONPATH=.:$PYTHONPATH"
_PROGRAM = r"(?<![\w.=-])"  # What follows is a program's name.
_UNGUARDED = {
    rf"{_PROGRAM}(docker|podman|nerdctl|kubectl)(-compose| compose| container)? (run|exec|up)\b": _ELSEWHERE,
    rf"{_PROGRAM}(ssh|sbatch|qsub|bsub)(?= .*(python|torchrun|\.(py|sh|sbatch|slurm)\b))": _ELSEWHERE,
    rf"{_PROGRAM}(apptainer|singularity) (exec|run) (\S+ )*?(-e|-C|--cleanenv|--containall)(?= .*\.sif)": _FORGETFUL,
    rf"{_PROGRAM}srun (\S+ )*?--export[= ](?!ALL)": _FORGETFUL,
    rf"{_PROGRAM}env (-i|-u PYTHONPATH)\b|{_PROGRAM}unset PYTHONPATH": _FORGETFUL,
    rf"{_PROGRAM}python[\d.]* (-[A-Za-z]+ )*-[BOqsuv]*[EIS]\b": "does not load steepest. Drop Python's -E, -I or -S",
    rf"{_PROGRAM}PYTHONPATH=(?!.*PYTHONPATH)": _FORGETFUL,
}


def check_launcher(words: Sequence[str], named_paths: Iterable[Path]) -> None:
    """Raise an error if such a launcher is in a command's `words`, or in a shell script among its `named_paths`."""
    for place, line in _lines(words, named_paths):
        for pattern, fault in _UNGUARDED.items():
            if found := re.search(pattern, " ".join(line.split())):
                raise SteepestError(f"steepest could not reach the script. {place} has `{found[0]}`, which {fault}.")


def uses_srun(words: Sequence[str], named_paths: Iterable[Path]) -> bool:
    """Return whether Slurm starts the script, so that it is no child of the command and may be on another machine."""
    return any(re.search(rf"{_PROGRAM}srun\s", line) for _, line in _lines(words, named_paths))


def _lines(words: Sequence[str], named_paths: Iterable[Path]) -> list[tuple[str, str]]:
    lines = [("The command", shlex.join(words))]
    for script in named_paths:
        if script.suffix in (".sh", ".bash") and script.is_file():
            text = script.read_text("utf-8", "replace").replace("\\\n", " ")
            lines += [(script.name, re.sub(r"(^|\s)(#|echo [^;&|]*$).*", "", line)) for line in text.splitlines()]
    return lines
