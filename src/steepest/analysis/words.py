"""Writes counts and lists for use inside sentences."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """Write a number with its noun, such as "1 repeat" or "2,000 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[str], most: int | None = None) -> str:
    """Join items as "a, b and c", or as "a, b and 7 others" if there are more than `most`."""
    if most is not None and len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} others"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)
