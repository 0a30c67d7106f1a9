"""Writes a program's instructions as Python statements, for Numba and Triton to compile."""

import hashlib
import linecache
import platform
from collections.abc import Callable
from typing import Any

from steepest.optim.engine.program import Program
from steepest.optim.engine.symbols import INFIX

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

_SHARED = {**{name: f"{{0}} {symbol} {{1}}" for name, symbol in INFIX.items()}, "neg": "-{0}"}


def statements(program: Program, templates: dict[str, str]) -> list[str]:
    """Write an assignment for each instruction. `templates` spells the operations that are not Python operators."""
    spelling = _SHARED | templates
    return [f"{result} = {spelling[name].format(*arguments)}" for result, name, arguments in program.instructions]


def indent(lines: list[str], depth: int) -> str:
    """Join lines for a place in a template that is `depth` levels deep."""
    return ("\n" + "    " * depth).join(lines)


def define_kernel(source: str, scope: dict[str, Any]) -> Callable[..., None]:
    """Define the source's function `kernel`, so that `inspect` and tracebacks can show it."""
    filename = f"<steepest kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {**scope, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return scope["kernel"]
