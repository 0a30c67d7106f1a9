"""Traces a rule into a program that every backend can run."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from steepest.optim.engine.layout import COMPENSATION
from steepest.optim.engine.symbols import OPERATIONS, Instruction, Kind, Symbol, Tape, expression_of, is_number

Group = dict[str, Any]


class Rule(NamedTuple):
    """What is traced: an update of one element, its weight decay, and the names of its counters."""

    update: Callable[..., Any]
    decay: Callable[..., Any]
    counters: tuple[str, ...]
    partial: bool = False  # If so, it is one pass of several, and need not move the parameter.


@dataclass(frozen=True, eq=False)
class Program:
    """A rule with its branches decided.

    Instructions call the operands x0 (the parameter), x1, x2… (the buffers) and last the gradient, and the
    coefficients c0, c1…. `evaluate(group, counters, convert)` gives this step's coefficients and the new
    counters, or None if the rule would now branch another way. A buffer named in brackets is one number for each
    tensor.
    """

    buffers: tuple[str, ...]
    coefficients: int
    instructions: tuple[Instruction, ...]
    results: dict[int, str]  # This names the value to store in each operand that changes.
    sums: dict[str, str]  # This names the value to sum over each tensor, for each sum.
    evaluate: Callable[[Group, Sequence[Any], Callable[[Any], Any]], tuple[tuple[Any, ...], tuple[Any, ...]] | None]

    @property
    def operands(self) -> int:
        """The number of operands: the parameter, its buffers and its gradient."""
        return len(self.buffers) + 2

    @property
    def per_tensor(self) -> list[int]:
        """The operands that are one number for each tensor."""
        return [index for index, name in enumerate(self.buffers, 1) if is_per_tensor(name)]


def is_per_tensor(buffer: str) -> bool:
    """Tell whether the buffer of this name is one number for each tensor."""
    return buffer.startswith("[")


class _Hyperparameters:
    """The `h` of a rule: a parameter group's entries as attributes."""

    def __init__(self, tape: Tape, group: Group) -> None:
        self._tape, self._group = tape, group

    def __getattr__(self, name: str) -> Any:
        if name not in self._group:
            raise AttributeError(f"the rule reads h.{name}, which is not among the optimizer's defaults")
        value = self.get(name)
        setattr(self, name, value)
        return value

    def get(self, name: str) -> Any:
        return self._read(f"group.get({name!r})", self._group.get(name))

    def _read(self, expression: str, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            self._tape.assume(f"{expression} is {value}")
            return value
        if isinstance(value, str):
            self._tape.assume(f"{expression} == {str(value)!r}")
            return value
        self._tape.assume(f"{expression} is not None")
        if is_sequence(value):
            self._tape.assume(f"len({expression}) == {len(value)}")
            return tuple(self._read(f"{expression}[{index}]", item) for index, item in enumerate(value))
        return self._tape.number(f"convert({expression})", _as_float(value))


class _State:
    """The `s` of a rule. Reading or setting an attribute that is not a counter declares a buffer."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._sums: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Symbol:
        return getattr(self, f"[{name}]")

    def __setitem__(self, name: str, value: Any) -> None:
        self._sums[name] = value

    def __getattr__(self, name: str) -> Symbol:
        symbol = Symbol(self._tape, f"s.{name}", Kind.ELEMENT)
        setattr(self, name, symbol)
        return symbol


def is_sequence(value: Any) -> bool:
    """Tell whether a hyperparameter is several values: a tuple, an array, or a configuration library's list."""
    if hasattr(value, "shape"):
        return math.prod(value.shape) > 1
    return isinstance(value, Sequence) and not isinstance(value, str)


def _as_float(value: Any) -> float:
    return float(value.detach() if hasattr(value, "detach") else value)


def _run(rule: Rule, tape: Tape, s: Any, h: Any, sixteen_bit: bool) -> Any:
    """Run the rule inside what all rules share: the sign of the gradient, weight decay, and 16-bit rounding."""
    stored, g = Symbol(tape, "p", Kind.ELEMENT), Symbol(tape, "g", Kind.ELEMENT)
    p = stored
    if sixteen_bit:
        # A remainder that does not round away was taken from a weight that has since been overwritten.
        p = stored + getattr(s, COMPENSATION)
        p = tape.record("where", tape.record("round", p) == stored, p, stored)
    if h.maximize:
        g = -g
    if h.weight_decay != 0:
        p, g = rule.decay(p, g, h)
    p = rule.update(p, g, s, h)
    if p is None and rule.partial:
        return stored
    if not isinstance(p, Symbol):
        raise TypeError("a rule's update must return the new value of the parameter")
    if sixteen_bit:
        exact, p = p, tape.record("round", p)
        setattr(s, COMPENSATION, tape.record("where", abs(p) < math.inf, exact - p, 0))
    return p


def _trace(rule: Rule, group: Group, counters: Sequence[Any], sixteen_bit: bool) -> Program:
    tape = Tape()
    state = _State(tape)
    for index, (name, value) in enumerate(zip(rule.counters, counters, strict=True)):
        advance = int(name == "step")
        setattr(state, name, tape.number(f"counters[{index}] + {advance}", _as_float(value) + advance))
    new_param = _run(rule, tape, state, _Hyperparameters(tape, group), sixteen_bit)

    new_counters = [getattr(state, name) for name in rule.counters]
    if not all(map(is_number, new_counters)):
        raise TypeError(f"the counters {rule.counters} hold one number for a tensor, and cannot depend on its elements")
    buffers = {name: value for name, value in vars(state).items() if name not in ("_tape", "_sums", *rule.counters)}
    inputs = ["p", *(f"s.{name}" for name in buffers), "g"]
    results = {}
    for index, value in enumerate([new_param, *buffers.values()]):
        name = tape.operand(value)
        if name != inputs[index]:
            # A copy of another operand is taken before that one is overwritten.
            results[index] = (value * 1).name if name in inputs else name
    sums = {name: (value * 1).name for name, value in state._sums.items()}

    operand_names = {name: f"x{index}" for index, name in enumerate(inputs)}
    instructions = tuple(
        Instruction(result, operation, tuple(operand_names.get(name, name) for name in arguments))
        for result, operation, arguments in tape.instructions
    )
    returned = [tape.coefficients, map(expression_of, new_counters)]
    body = [*tape.lines, "return " + ", ".join(f"({''.join(f'{name}, ' for name in names)})" for names in returned)]
    scope: dict[str, Any] = {**OPERATIONS, "inf": math.inf, "nan": math.nan}
    exec("\n    ".join(["def evaluate(group, counters, convert):", *body]), scope)
    return Program(tuple(buffers), len(tape.coefficients), instructions, results, sums, scope["evaluate"])


@functools.cache
def _traced(rule: Rule, sixteen_bit: bool) -> list[Program]:
    return []


def program_for(rule: Rule, group: Group, counters: Sequence[Any], sixteen_bit: bool) -> Program:
    """Give the program for the coming step, traced now unless an earlier one branches the same way."""
    programs = _traced(rule, sixteen_bit)
    for program in programs:
        if program.evaluate(group, counters, keep_tensor if works_on_tensors(group) else float) is not None:
            return program
    programs.append(program := _trace(rule, group, counters, sixteen_bit))
    return program


def works_on_tensors(group: Group) -> bool:
    """Tell whether hyperparameters and counters must stay tensors, for autograd or a CUDA graph to follow them."""
    return bool(group.get("capturable") or group.get("differentiable"))


def keep_tensor(value: Any) -> Any:
    """Convert a hyperparameter for a recorded step: a tensor stays one, and anything else becomes a float."""
    return value.squeeze() if hasattr(value, "detach") else float(value)
