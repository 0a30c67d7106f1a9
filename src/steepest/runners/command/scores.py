"""Finds the scores in what a script printed."""

import re
from difflib import get_close_matches
from typing import NamedTuple

_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_NUMBER = r"[-+−]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)\b"
_WRAPPED = re.compile(rb"(\w: *)\n(?= {20,}-?\d)")  # by Lightning's progress bar, between a name and its value
# What may stand between a name and its value. Other words may not: "val loss has not fallen for 3 epochs".
_BETWEEN = r"""(?:
    [\s:=,'"|│┃*>→≈~()\[\]] | -+[\s>] | \.{2,}\s | \((?:%|[A-Za-z]+)\) | \b(?:is|was|of)\b
    | [\w.]*(?:[Tt]ensor|[Aa]rray|float\d+)\(
)*?"""
_WORD = r"\b[A-Za-z][\w/@.-]{0,40}"
_NAMED = re.compile(rf"({_WORD}(?:\ {_WORD})?)(?![\w@]){_BETWEEN}(?:{_NUMBER})", re.VERBOSE)


class Printed(NamedTuple):
    value: float
    offset: int  # of the end of its line in the output


def find_scores(output: bytes, label: str) -> list[Printed]:
    """Each number that follows `label`. A progress bar that shows the same value over and over counts once."""
    words = r"\s+".join(map(re.escape, label.split()))
    # `loss` is neither `val_loss`, `val/loss` nor `loss2`.
    before = r"(?<![A-Za-z_/])" if re.match(r"\w", label.strip()) else ""
    after = r"(?![\w@])(?!-\w)" if re.search(r"\w$", label.strip()) else ""
    pattern = re.compile(rf"{before}{words}{after}{_BETWEEN}({_NUMBER})", re.VERBOSE)
    output = _WRAPPED.sub(rb"\1 ", output)
    found: list[Printed] = []
    for line in re.finditer(rb"(\r?)([^\r\n]+)(?=(\r(?!\n))?)", output):
        is_redrawn = bool(line[1] or line[3]) or b"\x1b[2K" in line[2]
        for number in pattern.findall(plain_text(line[2])):
            value = float(number.replace(",", "").replace("−", "-"))
            if not (is_redrawn and found and found[-1].value == value):
                found.append(Printed(value, line.end()))
    return found


def plain_text(output: bytes) -> str:
    return _ESCAPE.sub("", output.decode(errors="replace"))


def likely_labels(output: bytes, label: str) -> list[str]:
    """The names that were printed before numbers, nearest to `label` first."""
    names = {name.lower(): name for name in _NAMED.findall(plain_text(output[-100_000:]))}
    return [names[name] for name in get_close_matches(label.lower(), names, n=3, cutoff=0.4)]


def ending(output: bytes, lines: int = 25) -> str:
    """The last lines, as a terminal would show them."""
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in plain_text(output[-20_000:]).rstrip().split("\n"))
    return "\n".join(list(shown)[-lines:])
