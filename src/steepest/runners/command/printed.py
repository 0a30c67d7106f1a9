"""Finds every reading of the score in what a script printed."""

import math
import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from functools import partial
from typing import NamedTuple

from steepest.runners.command.series import NUMBER, WRAPPER, Series, Timeline, parse_number

_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_LINE = re.compile(rb"(\r?)([^\r\n]+)(?=(\r(?!\n))?)")
_WRAPPED = re.compile(rb"(\w: *)\n(?= {20,}-?\d)")  # Lightning's progress bar may break a line after a name.
# This may stand between a name and its value. Other words may not: "val loss has not fallen for 3 epochs".
_BETWEEN = rf"""(?:[\s:=,'"|│┃*>→≈~()\[\]]|-+[\s>]|\.{{2,}}\s|\((?:%|[A-Za-z]+)\)|\b(?:is|was|of)\b|{WRAPPER})*?"""
_WORD = r"\b[A-Za-z][\w/@.-]{0,40}"
_NAMED = re.compile(rf"({_WORD}(?: {_WORD})?)(?![\w@]){_BETWEEN}(?:{NUMBER})")
_NEXT_NUMBER = re.compile(rf"((?:\W|avg|average|mean|{WRAPPER}){{1,40}}?)({NUMBER})")
_JOINS = re.compile(r"[(\[/>→]|[\])]\s*[:=]|^,$")  # After these, a second number may be the one that is meant.
_IS_OTHER = re.compile(r"[\w:]| [A-Za-z]+[)\]]")  # A number such as 12s, 00:01 or (3 epochs) is no score.
_IN_FILE_NAME = re.compile(r"[^\s,;]{0,200}\.(?:ckpt|pth?|safetensors|bin|h5|keras|pkl|tar)\b")
_BAR = re.compile(r"%\||━|it/s|s/it|\[[=>.]{5,}\]")
_WHOLE_BAR = re.compile(r".*(?:it/s|s/it)[^\]]*\]")
_CALENDAR = "Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|AM|PM"
_SHAPING_WORD = re.compile(rf"\b(?!(?:{_CALENDAR})\b)[^\W\d]+\b")
_SUMMING_UP = re.compile(
    r"(?<![a-z])(best|lowest|highest|min|max|minimum|maximum|improved|saved|saving|previous|ema|avg|average|mean"
    r"|running|smoothed)(?![a-z])"
)
_ALL_OF_A_LIST = -1


class _Line(NamedTuple):
    text: str
    end: int  # It ends at this byte of the output.
    is_redrawn: bool


class _Match(NamedTuple):
    """The label in one line, and the numbers that follow it with no other name between."""

    start: int  # The text that leads up to the label begins here.
    label: re.Match[str]
    numbers: list[tuple[int, int]]
    is_list: bool


def find_by_label(output: bytes, label: str, timeline: Timeline) -> list[Series]:
    """Return a series for each shape of line in which a number follows `label`, and for each such number."""
    # `loss` is neither `val_loss`, `val/loss` nor `loss2`.
    before = r"(?<![A-Za-z_/])" if re.match(r"\w", label.strip()) else ""
    after = r"(?![\w@])(?!-\w)" if re.search(r"\w$", label.strip()) else ""
    words = r"\s+".join(map(re.escape, label.split()))
    pattern = re.compile(rf"{before}(?P<label>{words}){after}(?P<between>{_BETWEEN})(?P<number>{NUMBER})")
    found: dict[tuple[object, ...], Series] = {}
    for line in _lines(output, label.split()[0].encode()):
        if line.text.startswith("wandb: "):  # W&B's summary is rounded, and --score-from wandb reads the real values.
            continue
        for match in _matches(pattern, line.text):
            shape = _shape(line.text, match)
            for index in (0, _ALL_OF_A_LIST) if match.is_list else range(len(match.numbers)):
                series = found.setdefault((*shape, index), Series(role=_role(line.text, match, index)))
                series.option = partial(_option, output, timeline, series, line.text, match, index)
                _add(series, line, match.numbers if index == _ALL_OF_A_LIST else [match.numbers[index]], timeline)
    return [series for series in found.values() if series.values]


def find_by_pattern(output: bytes, pattern: str, timeline: Timeline) -> list[Series]:
    """Return the series of numbers with which the pattern's group begins. A group in brackets is a list of them."""
    series = Series("", partial(_pattern_option, pattern))
    expression, number = re.compile(pattern), re.compile(rf"(?<![\w.])(?:{NUMBER})")
    leading = re.compile(rf"""(?:[\s'"(]|{WRAPPER})*({NUMBER})""")
    for line in _lines(output):
        for match in expression.finditer(line.text):
            if (match[1] or "").startswith("["):
                _add(series, line, [found.span() for found in number.finditer(line.text, *match.span(1))], timeline)
            elif match[1] and (first := leading.match(line.text, *match.span(1))):
                _add(series, line, [first.span(1)], timeline)
    return [series] if series.values else []


def _lines(output: bytes, holding: bytes = b"") -> Iterator[_Line]:
    for line in _LINE.finditer(_WRAPPED.sub(rb"\1 ", output)):
        if holding in line[2] or b"\x1b" in line[2]:
            yield _Line(plain_text(line[2]), line.end(), bool(line[1] or line[3]) or b"\x1b[2K" in line[2])


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[_Match]:
    start = 0
    for label in pattern.finditer(text):
        if _IN_FILE_NAME.match(text, label.end()):
            continue
        numbers, gaps = [label.span("number")], []
        is_in_brackets = label["between"].rstrip().endswith(("[", "("))
        while (more := _NEXT_NUMBER.match(text, numbers[-1][1])) and not _IS_OTHER.match(text, more.end()):
            is_in_brackets = is_in_brackets and not re.search(r"[\])]", more[1])
            if "+/" in more[1] or "±" in more[1] or not (is_in_brackets or _JOINS.search(more[1])):
                break
            numbers.append(more.span(2))
            gaps.append(more[1])
        is_list = "[" in label["between"] and bool(gaps) and not re.search(r"[/\]]", "".join(gaps))
        bar = _WHOLE_BAR.match(text, start, label.start())  # A line may be printed right behind a progress bar.
        yield _Match(bar.end() if bar else start, label, numbers, is_list)
        start = numbers[-1][1]


def _shape(text: str, match: _Match) -> tuple[str, ...]:
    """Return what tells one kind of line from another: the words before the label, and the punctuation after it."""
    lead = text[match.start : match.label.start()]
    words = _SHAPING_WORD.findall(lead)
    if _BAR.search(lead):  # The fields of a progress bar come and go.
        words = words[:1] + re.findall(r"([^\W\d]+) $", lead)
    return (*words, "".join(match.label["between"].split()))


def _role(text: str, match: _Match, index: int) -> tuple[object, ...]:
    """Return the number's place after the label, and the words that set it apart, as in "best val loss"."""
    return index, *sorted({*_SUMMING_UP.findall(text[match.start : match.label.start()].lower())})


def _add(series: Series, line: _Line, spans: list[tuple[int, int]], timeline: Timeline) -> None:
    for start, end in spans:
        number, rounding = parse_number(line.text[start:end])
        # A progress bar shows the same value over and over.
        last = series.values[-1].number if line.is_redrawn and series.values else None
        is_repeated = last is not None and (last == number or (math.isnan(last) and math.isnan(number)))
        if not is_repeated and (value := timeline.value(number, line.end, rounding=rounding)):
            series.values.append(value)
            shown = line.text[max(0, start - 100) : start].lstrip()
            series.where = f"{shown}«{line.text[start:end]}»{line.text[end : end + 40].rstrip()}"


def _option(output: bytes, timeline: Timeline, series: Series, text: str, match: _Match, index: int) -> str:
    """Return the shortest pattern, modelled on the series' last line, that finds just its numbers."""
    label_start, label_end = match.label.span("label")
    if index == _ALL_OF_A_LIST:
        rest = _template(text[label_end : text.index("[", label_end)]) + r"(\[.*?\])"
    else:
        rest = _template(text[label_end : match.numbers[index][0]]).removesuffix(" +") + r" *(\S+)"
    words = [word.start() for word in _SHAPING_WORD.finditer(text, match.start, label_start)]
    leads = [_template(text[start:label_start]) for start in (label_start, *reversed(words))]
    leads += ["^" + _template(text[:label_start])]
    leads += [f"^{_template(text[: words[0]] + text[words[0] :].split()[0])}.*"] if words else []
    patterns = [lead + _escaped(match.label["label"]) + rest for lead in leads]

    fallback = ""
    for pattern in patterns:
        values = [value for found in find_by_pattern(output, pattern, timeline) for value in found.values]
        if values == series.values:
            return _pattern_option(pattern)
        if not fallback and values[-1:] == series.values[-1:]:
            fallback = pattern
    return _pattern_option(fallback or patterns[0])


def _pattern_option(pattern: str) -> str:
    return f"--score-pattern {shlex.quote(pattern)}"


def _template(text: str) -> str:
    """Return a pattern for text like this, with any numbers and any padding."""
    parts = re.split(r"\s*(?<![A-Za-z_@])[-+]?\d[\w.:,+-]*(?<![,:])", text)
    return r" *\S+".join(map(_escaped, parts))


def _escaped(text: str) -> str:
    return re.sub(r"\s+", " +", re.sub(r"([][(){}.*+?^$|\\])", r"\\\1", text))


def plain_text(output: bytes) -> str:
    """Return the output as text, without colours."""
    return _ESCAPE.sub("", output.decode(errors="replace"))


def likely_labels(output: bytes, label: str) -> list[str]:
    """Return the names that were printed before numbers, nearest to `label` first."""
    lines = (line.text for line in _lines(output[-100_000:]) if not line.text.startswith("wandb: "))
    names = {name.lower(): name for line in lines for name in _NAMED.findall(line)}
    return [names[name] for name in get_close_matches(label.lower(), names, n=3, cutoff=0.4)]


def ending(output: bytes, lines: int = 25) -> str:
    """Return the last lines, as a terminal would show them."""
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in plain_text(output[-20_000:]).rstrip().split("\n"))
    return "\n".join(list(shown)[-lines:])
