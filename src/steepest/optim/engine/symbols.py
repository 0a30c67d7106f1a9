"""Stand-ins for numbers and tensor elements that record the arithmetic done on them."""

import enum
import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch


def _on_numbers_or_tensors(on_numbers: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        return (on_tensors if any(map(torch.is_tensor, args)) else on_numbers)(*args)

    return function


def _bound(side: str) -> Callable[[Any, Any], torch.Tensor]:
    return lambda a, b: a.clamp(**{side: b}) if torch.is_tensor(a) else b.clamp(**{side: a})


def _select(condition: Any, a: Any, b: Any) -> Any:
    if not torch.is_tensor(condition):
        return a if condition else b
    return torch.where(condition.bool(), a, b)


INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "pow": "**",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
    "and_": "&",
    "or_": "|",
}
TESTS = {"lt", "le", "gt", "ge", "eq", "ne", "and_", "or_"}

# This is what each operation means, on Python numbers and on tensors alike.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in INFIX},
    "neg": operator.neg,
    "abs": abs,
    "where": _select,
    "sqrt": lambda x: x.sqrt() if isinstance(x, torch.Tensor) else math.sqrt(x),
    "reciprocal": lambda x: 1 / x if isinstance(x, torch.Tensor) or x else math.inf,
    "exp": _on_numbers_or_tensors(math.exp, torch.exp),
    "log": _on_numbers_or_tensors(math.log, torch.log),
    "sign": _on_numbers_or_tensors(lambda x: (x > 0) - (x < 0), torch.sign),
    "maximum": _on_numbers_or_tensors(max, _bound("min")),
    "minimum": _on_numbers_or_tensors(min, _bound("max")),
}


_USE_OPS = "a rule's values are symbols: use the functions of steepest.optim.ops, not those of math or torch"


class Kind(enum.Enum):
    """What a symbol stands for."""

    NUMBER = enum.auto()  # It is the same for every element, so Python works it out once a step.
    ELEMENT = enum.auto()
    MASK = enum.auto()  # It is the outcome of comparing elements.


class Instruction(NamedTuple):
    """One operation on elements, with the names of its result and its arguments."""

    result: str
    operation: str
    arguments: tuple[str, ...]


def _forward(operation: str) -> Callable[..., Any]:
    return lambda *operands: apply(operation, *operands)


def _reflected(operation: str) -> Callable[..., Any]:
    return lambda right, left: apply(operation, left, right)


class Symbol:
    """A value inside a rule that is being traced."""

    __array_ufunc__ = None  # This makes a NumPy scalar on the left defer to the reflected operators.

    def __init__(self, tape: "Tape", name: str, kind: Kind, value: Any = None) -> None:
        self.tape, self.name, self.kind, self.value = tape, name, kind, value

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("truediv"), _reflected("truediv")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")
    __eq__, __ne__, __and__, __or__ = _forward("eq"), _forward("ne"), _forward("and_"), _forward("or_")
    __neg__, __abs__ = _forward("neg"), _forward("abs")

    def __bool__(self) -> bool:
        if self.kind is not Kind.NUMBER:
            raise TypeError("a rule cannot branch on an element: use where, maximum or minimum of steepest.optim.ops")
        self.tape.assume(self.name if self.value else f"not {self.name}")
        return bool(self.value)

    def __float__(self) -> float:
        raise TypeError(_USE_OPS)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: {_USE_OPS}")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise TypeError(_USE_OPS)


class Tape:
    """One run of a rule: Python source for its numbers, and instructions for its elements."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.instructions: list[Instruction] = []
        self.coefficients: dict[str, str] = {}  # This has the instructions' name for each Python expression.

    def number(self, expression: str, value: Any) -> Symbol:
        """Record a Python expression that is evaluated once a step. `value` is what it gives now."""
        name = f"n{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return Symbol(self, name, Kind.NUMBER, value)

    def assume(self, condition: str) -> None:
        """Note that what follows is the rule only while `condition` holds."""
        self.lines.append(f"if not ({condition}): return None")

    def record(self, operation: str, *operands: Any) -> Symbol:
        """Record an operation on symbols and numbers, and give its result."""
        if all(map(is_number, operands)):
            names = [expression_of(operand) for operand in operands]
            source = f" {INFIX[operation]} ".join(names) if operation in INFIX else f"{operation}({', '.join(names)})"
            values = [operand.value if isinstance(operand, Symbol) else operand for operand in operands]
            return self.number(source, OPERATIONS[operation](*values))
        if (cheaper := self._simplify(operation, *operands)) is not None:
            return cheaper
        conditions = {"where": 1, "and_": 2, "or_": 2}.get(operation, 0)
        arguments = (*map(self._condition, operands[:conditions]), *map(self.operand, operands[conditions:]))
        return self._emit(operation, arguments)

    def operand(self, value: Any) -> str:
        """Give the name by which instructions refer to `value` as a floating-point number."""
        if is_number(value):
            return self.coefficients.setdefault(expression_of(value), f"c{len(self.coefficients)}")
        return str(self.record("where", value, 1, 0).name if value.kind is Kind.MASK else value.name)

    def _condition(self, value: Any) -> str:
        if not is_number(value) and value.kind is Kind.MASK:
            return str(value.name)
        return self._emit("ne", (self.operand(value), self.operand(0))).name

    def _emit(self, operation: str, arguments: tuple[str, ...]) -> Symbol:
        name = f"t{len(self.instructions)}"
        self.instructions.append(Instruction(name, operation, arguments))
        return Symbol(self, name, Kind.MASK if operation in TESTS else Kind.ELEMENT)

    def _simplify(self, operation: str, first: Any, second: Any = None, *_: Any) -> Symbol | None:
        if operation == "truediv" and is_number(second):
            return self.record("mul", first, self.record("reciprocal", second))
        if operation == "pow" and isinstance(second, Real) and second in (0.5, 2):
            return self.record("mul", first, first) if second == 2 else self.record("sqrt", first)
        if operation in ("add", "mul", "maximum", "minimum") and is_number(first):
            return self.record(operation, second, first)  # torch's foreach functions take the number last.
        return None


def is_number(value: Any) -> bool:
    """Tell whether a value is the same for every element."""
    if isinstance(value, Symbol):
        return value.kind is Kind.NUMBER
    if isinstance(value, Real):
        return True
    raise TypeError(f"a rule computes with its arguments and plain numbers, not with {type(value).__name__}")


def expression_of(number: Any) -> str:
    """Write a number, or a symbol that stands for one, as Python source."""
    return number.name if isinstance(number, Symbol) else f"({float(number)!r})"


def apply(operation: str, *operands: Any) -> Any:
    """Record the operation if any operand is a symbol, else just do it."""
    for operand in operands:
        if isinstance(operand, Symbol):
            return operand.tape.record(operation, *operands)
    return OPERATIONS[operation](*operands)
