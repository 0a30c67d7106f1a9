"""Writes reference.md from the docstrings. A test fails while the page is out of date."""

import inspect
import re
from functools import cached_property
from pathlib import Path

import steepest
from steepest import papers
from steepest.results import Results, Suite
from steepest.runners.run import FunctionRun

PAGE = Path(__file__).with_name("reference.md")
FUNCTIONS = ["compare", "Command", "Function", "Task", "Contender", "Study", "judge", "load", "schedule", "decoupled"]
MEMBERS = {
    "Study": (steepest.Study, ["ask", "tell", "results"]),
    "run": (FunctionRun, ["steps", "length", "name", "settings", "seed", "optimizer", "log"]),
    "Results": (Results, None),
    "Suite": (Suite, None),
}


def one_line(text):
    return " ".join(text.split()).replace("|", r"\|")


def entry(name, function):
    text = inspect.getdoc(function).partition("\n>>>")[0]
    summary, *sections = re.split(r"\n(Args|Returns|Raises|Examples?):\n", text)
    lines = [f"## `{name}`", "", summary.strip(), ""]
    defaults = {each.name: each.default for each in inspect.signature(function).parameters.values()}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title.startswith("Example"):
            continue
        if title != "Args":
            lines += [f"{title}: {one_line(body)}", ""]
            continue
        lines += ["| Argument | Meaning |", "|---|---|"]
        for names, meaning in re.findall(r"^    (\w[\w, ]*): (.*(?:\n        .*)*)", body, re.MULTILINE):
            default = defaults.get(names)
            shown = f"={default!r}" if isinstance(default, str | int | float) and default != "" else ""
            lines.append(f"| `{names}{shown}` | {one_line(meaning)} |")
        lines.append("")
    return lines


def members(owner, kind, names):
    lines = [f"## Members of `{owner}`", "", "| Member | Meaning |", "|---|---|"]
    own = (name for base in kind.__mro__ if base.__module__.startswith("steepest") for name in vars(base))
    for name in names or [name for name in dict.fromkeys(own) if not name.startswith("_")]:
        member, call = getattr(kind, name), ""
        if not isinstance(member, property | cached_property):
            arguments = list(inspect.signature(member).parameters.values())[1:]
            call = "(" + ", ".join(str(each.replace(annotation=each.empty)) for each in arguments) + ")"
        text = re.split(r"\n(?:Examples?:|>>>)", inspect.getdoc(member))[0].replace("\nArgs:", "")
        text = re.sub(r"^    (\w+):", r"`\1`:", text, flags=re.MULTILINE)
        lines.append(f"| `{name}{call}` | {one_line(text)} |")
    return [*lines, ""]


def page():
    lines = ["# Reference", "", "Made from the docstrings. `steepest compare --help` lists the same options.", ""]
    for name in FUNCTIONS:
        lines += entry(name, getattr(steepest, name))
    lines += entry("papers.reproduce", papers.reproduce)
    for owner, (kind, names) in MEMBERS.items():
        lines += members(owner, kind, names)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
