"""The functions that an elementwise rule may use, beside arithmetic, comparisons and `abs`.

Each also works on plain numbers and on tensors, so a rule can be called directly to debug it.
"""

from typing import Any, TypeAlias

from steepest.optim.engine.symbols import apply

__all__ = ["Value", "average", "clip", "exp", "log", "maximum", "minimum", "sign", "sqrt", "where"]

Value: TypeAlias = Any
"""An element or a number inside a rule."""


def sqrt(x: Value) -> Value:
    """Take the square root of x."""
    return apply("sqrt", x)


def exp(x: Value) -> Value:
    """Raise e to the power x."""
    return apply("exp", x)


def log(x: Value) -> Value:
    """Take the natural logarithm of x."""
    return apply("log", x)


def sign(x: Value) -> Value:
    """Give −1, 0 or 1, by the sign of x."""
    return apply("sign", x)


def maximum(a: Value, b: Value) -> Value:
    """Take the larger of a and b."""
    return apply("maximum", a, b)


def minimum(a: Value, b: Value) -> Value:
    """Take the smaller of a and b."""
    return apply("minimum", a, b)


def clip(x: Value, low: Value, high: Value) -> Value:
    """Limit x to the range from low to high."""
    return minimum(maximum(x, low), high)


def where(condition: Value, a: Value, b: Value) -> Value:
    """Give `a` where the condition holds, else `b`. Both are computed."""
    return apply("where", condition, a, b)


def average(old: Value, new: Value, beta: Value) -> Value:
    """Take one step of an exponential moving average: beta·old + (1 − beta)·new."""
    return beta * old + (1 - beta) * new
