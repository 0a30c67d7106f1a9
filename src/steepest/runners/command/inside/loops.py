"""Tells a training loop of a fixed length from one that may stop early, which one run's scores cannot."""

import ast
import linecache
import re
import sys
import traceback
from collections import Counter

from steepest.origins import is_library_file

_TRAINER_METHODS = {("transformers", "train"), ("lightning", "fit"), ("pytorch_lightning", "fit")}


def is_in_fixed_loops() -> bool:
    """Tell whether the loops that led to this call have a fixed length.

    The user's own do if only a count can end them, and a `Trainer` does if no callback may stop it.
    """
    may_stop: list[bool] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        package, code = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code
        if (package, code.co_name) in _TRAINER_METHODS:
            trainer = frame.f_locals.get("self")
            if (callbacks := getattr(getattr(trainer, "callback_handler", trainer), "callbacks", None)) is not None:
                return not any(_may_stop_trainer(type(callback), package) for callback in callbacks)
        elif package != "steepest" and not is_library_file(code.co_filename):
            try:
                loops = _loops_in(ast.parse("".join(linecache.getlines(code.co_filename))))
            except (SyntaxError, ValueError):  # The code was compiled from something else, such as a notebook.
                return False
            around = [loop for loop in loops if loop.lineno <= (line or 0) <= (loop.end_lineno or 0)]
            may_stop += map(may_stop_early, reversed(around))
    # The innermost of several loops goes over the batches, and leaving it ends only an epoch.
    return bool(may_stop) and not any(may_stop[1:] or may_stop)


def _may_stop_trainer(callback: type, package: str) -> bool:
    """Any callback may that is not the library's own."""
    return callback.__module__.partition(".")[0] != package or bool(re.search("Stop|Timer", callback.__name__))


def may_stop_early(outer: ast.For | ast.While) -> bool:
    """Tell whether a loop has a way out besides its end and a test of a count, such as `if step > max_steps: break`."""
    loops, assigned = _loops_in(outer), Counter(_names(outer, ast.Store))
    statements = [statement for loop in loops for statement in loop.body]
    targets = [loop.target for loop in loops if isinstance(loop, ast.For)]
    targets += [each.target for each in statements if isinstance(each, ast.AugAssign) and _is_constant(each.value)]
    counters = {name for target in targets for name in _names(target, ast.Store) if assigned[name] == 1}

    def tests_a_count(test: ast.expr) -> bool:
        if isinstance(test, ast.BoolOp):  # A flag that the loop never sets is an option, such as `eval_only`.
            parts = [part for part in test.values if not isinstance(part, ast.Name) or part.id in assigned]
            return bool(parts) and all(map(tests_a_count, parts))
        changing = assigned.keys() & _names(test, ast.Load)
        is_plain = not any(isinstance(node, ast.Call | ast.Subscript) for node in ast.walk(test))
        return isinstance(test, ast.Compare) and is_plain and bool(changing) and changing <= counters

    if isinstance(outer, ast.While) and not (_is_constant(outer.test) or tests_a_count(outer.test)):
        return True
    branches = [each for each in statements if isinstance(each, ast.If) and tests_a_count(each.test)]
    harmless = {statement for branch in branches for statement in branch.body}
    harmless |= {node for inner in loops[1:] for node in ast.walk(inner) if isinstance(node, ast.Break)}
    return any(_is_way_out(node) and node not in harmless for node in ast.walk(outer))


def _is_way_out(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(("exit", "quit"))
    return isinstance(node, ast.Break | ast.Return | ast.Raise)


def _is_constant(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant)


def _loops_in(tree: ast.AST) -> list[ast.For | ast.While]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]


def _names(tree: ast.AST, use: type[ast.expr_context]) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)]
