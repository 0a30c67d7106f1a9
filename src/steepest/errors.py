"""The error for anything that a user can put right."""

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path

from steepest.origins import is_library_file

# Python 3.15 writes the command's repr, and earlier versions put it in quotes.
_COMMAND_LINE = re.compile(r"Command \w*[\[('\"].*?(?= (returned non-zero|died with|timed out after))", re.DOTALL)


class SteepestError(ValueError):
    """Bad input or surroundings. The message names the cause; the command line shows it with no traceback."""


def describe(error: BaseException) -> str:
    """Return a traceback that can be shared. It lacks a failed subprocess's command line, as it may hold a token."""
    return _COMMAND_LINE.sub("The command", "".join(traceback.format_exception(error)))


def is_our_bug(error: BaseException) -> bool:
    """Tell whether steepest's own code raised it by mistake. What torch refuses is a `RuntimeError`."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_relayed = last.name == "__torch_function__"  # This passes on the user's own call to torch.
    is_ours = Path(last.filename).is_relative_to(Path(__file__).parent) and not is_relayed
    return is_ours and not isinstance(error, SteepestError | RuntimeError)


def unknown(kind: str, name: str, known: Iterable[str]) -> SteepestError:
    """Return the error for a name that is not one of `known`, with its nearest matches."""
    names = list(known)
    if nearest := get_close_matches(str(name).lower(), names, n=3, cutoff=0.5):
        return SteepestError(f"Unknown {kind} {name!r}. Did you mean {' or '.join(nearest)}?")
    return SteepestError(f"Unknown {kind} {name!r}. Choose from: {', '.join(names)}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SteepestError(f"{name} must be a whole number of at least {least}, not {value!r}.")


@contextmanager
def blame(activity: str) -> Iterator[None]:
    """Say what was going on, and on which of the user's lines, if their code raises."""
    try:
        yield
    except SteepestError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library_file(frame.filename)]
        line = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise SteepestError(f"{activity} raised {type(error).__name__}{line}: {error}") from error
